import subprocess
import sys

SCRIPT = """
import sys
from graphport.cli import cli
cli(["convert", sys.argv[1], sys.argv[2]], standalone_mode=False)
assert "sympy" not in sys.modules
import onnx_ir
assert (onnx_ir.SymbolicDim("max(n, 2)") + 1).evaluate({"n": 5}) == 6
"""


def test_a_conversion_does_without_sympy_which_still_works(pytestconfig, tmp_path):
    model = pytestconfig.rootpath / "examples" / "digits"
    subprocess.run([sys.executable, "-c", SCRIPT, model, tmp_path / "model.onnx"], check=True)
