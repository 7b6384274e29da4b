"""Checks an imported TensorFlow function against TensorFlow itself."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphport as gp
from tests.models import stock

tf = pytest.importorskip("tensorflow")

TOLERANCES = {
    "float16": 1e-2,
    "bfloat16": 5e-2,
    "float32": 1e-4,
    "complex64": 1e-4,
    "float64": 1e-9,
    "complex128": 1e-9,
}


def check(function, *arrays, shapes=("static", "dynamic"), export=True, tol=None, compare=None):
    """Run `function(*tensors)` in TensorFlow, in a Session and, as exported ONNX, in stock onnxruntime.

    The arrays are fed; what the function closes over is constant. It may return one tensor or a nest of them.
    Each of `shapes` is one trace: "static", "dynamic" (only ranks are known), or a list with a shape for each array.
    `export=False` is for what standard ONNX cannot express. `compare(got, want)` takes two lists of arrays, and
    replaces the comparison of values. Returns the last graph.
    """
    arrays = [as_array(array) for array in arrays]
    want = [
        as_array(x.numpy()) for x in tf.nest.flatten(tf.function(function, autograph=False)(*map(tf.constant, arrays)))
    ]
    for mode in shapes:
        graph = load(function, *arrays, shapes=mode)
        feeds = {port.name: array for port, array in zip(graph.inputs, arrays, strict=True)}
        for got in run(graph, feeds, export=export):
            if compare:
                compare(got, want)
            else:
                assert_close(got, want, tol)
    return graph


def load(function, *arrays, shapes="static"):
    """The graph that graphport imports from a trace of `function`."""
    arrays = [as_array(array) for array in arrays]
    if isinstance(shapes, str):
        shapes = [array.shape if shapes == "static" else [None] * array.ndim for array in arrays]
    specs = [tf.TensorSpec(shape, tf.as_dtype(a.dtype), f"x{k}") for k, (a, shape) in enumerate(zip(arrays, shapes))]
    traced = tf.function(function, autograph=False).get_concrete_function(*specs)
    assert not traced.captured_inputs, "close over NumPy arrays, not eager tensors or variables"
    return load_graph_def(
        traced.graph.as_graph_def(), [x.name for x in traced.inputs], [y.name for y in traced.outputs]
    )


def load_graph_def(graph_def, inputs=None, outputs=None, **options):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.pb")
        path.write_bytes(graph_def.SerializeToString())
        return gp.load(path, inputs=inputs, outputs=outputs, **options)


def run(graph, feeds, export=True):
    """The outputs from a Session, then those from stock onnxruntime, each as a list."""
    results = [list(gp.Session(graph, threads=1).run(feeds).values())]
    if export:
        decoded = {k: np.vectorize(bytes.decode, [object])(v) if v.dtype == object else v for k, v in feeds.items()}
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            gp.save(graph, path)
            onnx.checker.check_model(path, full_check=True)
            results.append(stock(path, decoded).values())
    return [[as_array(x) for x in outputs] for outputs in results]


def assert_close(got, want, tol=None):
    """Equal shapes and dtypes, and values within the dtype's tolerance, both relative and absolute."""
    for ours, theirs in zip(got, want, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if theirs.dtype.name in TOLERANCES:
            limit = TOLERANCES[theirs.dtype.name] if tol is None else tol
            wide = complex if theirs.dtype.kind == "c" else float
            np.testing.assert_allclose(ours.astype(wide), theirs.astype(wide), rtol=limit, atol=limit)
        else:
            np.testing.assert_array_equal(ours, theirs)


def as_array(value):
    """Strings of any kind as an object array of bytes."""
    array = np.asarray(value, object if isinstance(value, bytes | str) else None)
    if array.dtype.kind not in "OSU":
        return array
    return np.array([x.encode() if isinstance(x, str) else bytes(x) for x in array.flat], object).reshape(array.shape)
