"""The package works in a fresh environment, with neither TensorFlow nor PyTorch."""

import subprocess
import sys

import pytest

import graphport as gp
from tests.manual.pages import blocks
from tests.paths import DIGITS, EXAMPLES, ROOT

pytestmark = pytest.mark.slow


def output_of(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


def test_the_readmes_first_command(tmp_path):
    output_of("git", "clone", ROOT, tmp_path)
    command = blocks((tmp_path / "README.md").read_text("utf-8"))[0].code
    assert "output_0: float32[1, 10]" in output_of("sh", "-c", command, cwd=tmp_path)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_away_from_the_checkout(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    output_of(sys.executable, "-m", "venv", "env")
    pip = "env/bin/pip"
    graphport = "env/bin/graphport"

    if source == "wheel":
        output_of(pip, "wheel", "--no-deps", ROOT)
        output_of(pip, "install", *tmp_path.glob("*.whl"))
    else:
        output_of(pip, "install", f"git+{ROOT.as_uri()}")
    assert not {"tensorflow", "torch"} & set(output_of(pip, "list").split())
    assert f"Version: {gp.__version__}" in output_of(pip, "show", "graphport")

    output_of(graphport, "convert", DIGITS, "digits.onnx")
    assert "OK" in output_of(graphport, "validate", "digits.onnx", "--to", "savedmodel")
    assert "float32[1, 10]" in output_of(graphport, "execute", "digits.onnx", "-i", EXAMPLES / "seven.npy")
    output_of(graphport, "inspect", "digits.onnx", "--html", "digits.html")
    completing = {"_GRAPHPORT_COMPLETE": "bash_complete", "COMP_WORDS": "graphport con", "COMP_CWORD": "1"}
    assert "convert" in output_of(graphport, env=completing)
