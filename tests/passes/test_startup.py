import subprocess
import sys

from tests.paths import DIGITS

SCRIPT = """
import sys
from graphport.cli import cli
cli(["convert", sys.argv[1], sys.argv[2]], standalone_mode=False)
assert "sympy" not in sys.modules
import onnx_ir
assert (onnx_ir.SymbolicDim("max(n, 2)") + 1).evaluate({"n": 5}) == 6
"""


def test_a_conversion_does_without_sympy_which_still_works(tmp_path):
    subprocess.run([sys.executable, "-c", SCRIPT, DIGITS, tmp_path / "model.onnx"], check=True)
