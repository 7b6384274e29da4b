"""The package works when installed outside the checkout, with neither TensorFlow nor PyTorch."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_install(source, tmp_path):
    def call(program, *arguments, **options):
        command = [tmp_path / "env" / "bin" / program, *arguments]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True, **options).stdout

    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    if source == "wheel":
        call("pip", "wheel", "--no-deps", ROOT)
    call("pip", "install", next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}"))
    assert not {"tensorflow", "torch"} & set(call("pip", "list").split())
    call("graphport", "convert", ROOT / "examples" / "digits", "digits.onnx")
    assert "OK" in call("graphport", "validate", "digits.onnx", "--to", "savedmodel")
    assert "float32[1, 10]" in call("graphport", "execute", "digits.onnx", "-i", ROOT / "examples" / "seven.npy")
    call("graphport", "inspect", "digits.onnx", "--html", "digits.html")
    assert "convert" in call(
        "graphport", env={"_GRAPHPORT_COMPLETE": "bash_complete", "COMP_WORDS": "graphport con", "COMP_CWORD": "1"}
    )
