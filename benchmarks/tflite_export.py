"""Compares graphport's TFLite files with those of TensorFlow's converter: the time to write each, and to run it.

    python benchmarks/tflite_export.py MODEL...

A MODEL is a SavedModel or an ONNX file, which may be followed by the sizes of its open dimensions after the batch, as
in `minilm.onnx:128`. TensorFlow's converter is given an ONNX model as the SavedModel that graphport makes of it. Each
conversion is a process of its own. The two files then run in turns, on one thread with a batch of 1, in CPU time.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from processes import Process, measure
from timing import duration, in_turns, machine, table

import graphport as gp

RUNS = 2  # of each conversion
ROUNDS = 8  # in which the two files take turns
CONVERTER = """
import sys, pathlib, tensorflow as tf
converter = tf.lite.TFLiteConverter.from_saved_model(sys.argv[1], signature_keys=["serving_default"])
pathlib.Path(sys.argv[2]).write_bytes(converter.convert())
"""

Arrays = dict[str, np.ndarray]


def made_up_inputs(graph: gp.Graph, length: int) -> Arrays:
    rng = np.random.default_rng(0)
    feeds = {}
    for port in graph.inputs:
        sizes = [size if isinstance(size, int) else length for size in port.shape]
        if not isinstance(port.shape[0], int):
            sizes[0] = 1
        feeds[port.name] = rng.uniform(0, 2, sizes).astype(port.dtype)
    return feeds


def runner(path: Path, feeds: Arrays) -> Callable[[], Arrays]:
    signature = Interpreter(str(path), num_threads=1).get_signature_runner("serving_default")
    return lambda: signature(**feeds)


def difference(got: Arrays, wanted: Arrays) -> str:
    """The largest, as a share of the largest value."""
    shares = [np.abs(got[name] - wanted[name]).max() / np.abs(wanted[name]).max() for name in wanted]
    return f"{max(shares):.0e}"


def fastest(*command: object) -> Process:
    return min((measure(*command) for _ in range(RUNS)), key=lambda process: process.cpu_seconds)


def compared(model: str, scratch: Path) -> list[str]:
    name, _, length = model.partition(":")
    source = Path(name)
    graph = gp.load(source)
    saved_model = source
    if source.is_file():
        saved_model = scratch / "saved_model"
        gp.save(graph, saved_model, format="savedmodel")
    files = [scratch / "ours.tflite", scratch / "theirs.tflite"]
    writings = [
        fastest(sys.executable, "-m", "graphport", "convert", source, files[0]),
        fastest(sys.executable, "-c", CONVERTER, saved_model, files[1]),
    ]
    label = source.stem if source.is_file() else source.parent.name
    if any(writing.status for writing in writings):
        return [label, *("failed" if each.status else duration(each.cpu_seconds) for each in writings), *["-"] * 3]
    feeds = made_up_inputs(graph, int(length or 1))
    runs = [runner(file, feeds) for file in files]
    error = difference(runs[0](), gp.Session(graph).run(feeds))
    written_in = [duration(writing.cpu_seconds) for writing in writings]
    return [label, *written_in, *map(duration, in_turns(runs, ROUNDS)), error]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    rows = []
    for model in parser.parse_args().models:
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(compared(model, Path(scratch)))
    header = ["Model", "Write, graphport", "Write, TensorFlow", "Run, graphport", "Run, TensorFlow", "Difference"]
    print(machine("tensorflow", "ai-edge-litert"), table(header, rows), sep="\n\n")


if __name__ == "__main__":
    main()
