"""What imported TensorFlow constructs cost in onnxruntime, on one thread: checks, lists in loops, and raw bytes.

    python benchmarks/tensorflow_import.py [MODELS]

MODELS has a folder for each model, as make_saved_models.py writes them. The rest needs TensorFlow.
"""

import argparse
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from timing import duration, in_turns, machine, table

import graphport as gp

ROUNDS = 8
WIDTH = 64  # of a list's elements


def checks(models: Path) -> str:
    rows = []
    for folder in sorted(path.parent for path in models.glob("*/saved_model")):
        graph = gp.load(folder / "saved_model")
        count = sum(node.op_type == "check" for node in graph.nodes())
        if count == 0:
            rows.append([folder.name, "0", "", ""])
            continue
        feeds = dict(np.load(folder / "inputs.npz"))
        sessions = [gp.Session(each, threads=1) for each in (graph, gp.strip_checks(graph))]
        times = in_turns([functools.partial(session.run, feeds) for session in sessions], ROUNDS)
        rows.append([folder.name, str(count), *map(duration, times)])
    return table(["Model", "Checks", "With them", "Stripped"], rows)


def imported(function: Callable, dtype: str, shape: list[int | None]) -> gp.Graph:
    import tensorflow as tf

    traced = tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec(shape, dtype, "x"))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.pb")
        path.write_bytes(traced.graph.as_graph_def().SerializeToString())
        return gp.load(path, outputs=[traced.outputs[0].name])


def lists(counts: list[int]) -> str:
    import tensorflow as tf

    bodies = {
        "backwards": lambda x, i, a: a.write(tf.shape(x)[0] - i, x[i]),
        "reads i, writes i + 1": lambda x, i, a: a.write(i + 1, a.read(i) + x[i]),
        "appends in a branch": lambda x, i, a: tf.cond(x[i, 0] >= 0, lambda: a.write(a.size(), x[i]), lambda: a),
        "reads anywhere": lambda x, i, a: a.write(i + 1, a.read(i // 2) + x[i]),
    }

    def model(body: Callable, x: tf.Tensor) -> tf.Tensor:
        count = tf.shape(x)[0]
        array = tf.TensorArray(tf.float32, count + 1, dynamic_size=True, element_shape=[WIDTH])
        return tf.while_loop(lambda i, a: i < count, lambda i, a: (i + 1, body(x, i, a)), (0, array))[1].stack()

    rows = []
    for name, body in bodies.items():
        session = gp.Session(imported(lambda x, body=body: model(body, x), "float32", [None, WIDTH]), threads=1)
        jobs = [functools.partial(session.run, {"x:0": np.ones((count, WIDTH), np.float32)}) for count in counts]
        rows.append([name, *map(duration, in_turns(jobs, rounds=1))])
    return table(["Loop", *(f"{count:,} steps" for count in counts)], rows)


def raw_bytes(lengths: list[int]) -> str:
    import tensorflow as tf

    graph = imported(lambda x: tf.io.decode_raw(x, tf.uint8), "string", [None])
    rows = []
    for name, each in {"execute": graph, "as ONNX": gp.lower(graph)}.items():
        session = gp.Session(each, threads=1)
        jobs = [functools.partial(session.run, {"x:0": ["x" * length]}) for length in lengths]
        rows.append([name, *map(duration, in_turns(jobs, rounds=1))])
    return table(["DecodeRaw", *(f"{length:,} bytes" for length in lengths)], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="?")
    models = parser.parse_args().models
    print(machine(), end="\n\n")
    if models is not None:
        print(checks(models), end="\n\n")
    print(lists([2_000, 8_000]), raw_bytes([1_000, 10_000]), sep="\n\n")
