"""Compares `convert --optimize` with onnxsim and onnxslim.

Usage: python benchmarks/optimize.py FOLDER [MODEL ...], where make_pretrained_models.py wrote FOLDER. Each tool runs
as a whole process, and its CPU time is reported.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from compression import milliseconds, session_of
from processes import measure

MODELS = ["resnet18", "mobilenetv2", "minilm", "distilbert"]
TOOLS = {"graphport": ["graphport", "convert", "--optimize"], "onnxsim": ["onnxsim"], "onnxslim": ["onnxslim"]}


def cpu_seconds(command):
    process = measure(sys.executable, "-m", *command)
    if process.status:
        sys.exit(f"{command} failed")
    return process.cpu_seconds


def compare(folder, name, scratch):
    source = folder / f"{name}.onnx"
    data = dict(np.load(folder / f"{name}.test.npz"))
    files = [scratch / f"{tool}.onnx" for tool in TOOLS]
    seconds = [cpu_seconds([*command, source, file]) for command, file in zip(TOOLS.values(), files)]
    nodes = [len(onnx.load(file).graph.node) for file in (source, *files)]
    times = milliseconds([session_of(file) for file in (source, *files)], data, rounds=15)
    columns = [" / ".join(f"{number:.3g}" for number in numbers) for numbers in (nodes, times, seconds)]
    print(f"| {name} | {' | '.join(columns)} |", flush=True)


if __name__ == "__main__":
    print(f"| Model | Nodes: source / {' / '.join(TOOLS)} | ms to run, likewise | CPU seconds to optimize |")
    for model in sys.argv[2:] or MODELS:
        with tempfile.TemporaryDirectory() as temporary:
            compare(Path(sys.argv[1]), model, Path(temporary))
