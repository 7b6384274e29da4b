"""Builds a model in Keras, saves it, and holds graphport to what Keras computes."""

import importlib
import warnings

import numpy as np
import pytest

import graphport as gp
from tests.models import stock

KERAS_3 = ("keras.keras", "keras.h5")
KERAS_2 = ("tf_keras.keras", "tf_keras.h5")
BOTH = (*KERAS_3, *KERAS_2)

BATCH = 3
_FREE_SIZE = 7


def library(writer):
    """`writer` names a library and a suffix, as in "tf_keras.h5"."""
    pytest.importorskip("tensorflow")
    keras = importlib.import_module(writer.partition(".")[0])
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    return keras


def randomize(model, rng):
    """Biases start at 0 and scales at 1, which would hide a mix-up."""
    for weight in model.weights:
        value = np.asarray(weight.numpy()) if hasattr(weight, "numpy") else np.empty(0, int)
        if value.dtype.kind == "f" and value.size and value.min() == value.max():
            spread = rng.uniform(0.5, 1.5, value.shape) if "var" in weight.name else rng.normal(0, 0.3, value.shape)
            weight.assign((value + spread).astype(value.dtype))
    for layer in model._flatten_layers():
        if type(layer).__name__ == "Normalization":
            layer.finalize_state()


def sample(tensor, rng):
    """Floats are normal. Integers are ids below 10, with zeros at the end and in between, to be masked."""
    first, *rest = tensor.shape
    shape = [first or BATCH, *(size or _FREE_SIZE for size in rest)]
    dtype = np.dtype(getattr(tensor.dtype, "name", tensor.dtype))
    if dtype.kind == "f":
        return rng.normal(size=shape).astype(dtype)
    ids = rng.integers(1, 10, shape)
    if len(shape) > 1 and shape[1] > 3:
        ids[0, -2:] = 0
        ids[1, [0, 2]] = 0
    return ids.astype(dtype)


def predict(model, arrays):
    import tensorflow as tf

    tensors = [tf.constant(array) for array in arrays]
    given = tensors[0] if len(tensors) == 1 else tf.nest.pack_sequence_as(model.input, tensors)
    with warnings.catch_warnings(action="ignore"):
        results = model(given, training=False)
    listed = results.values() if isinstance(results, dict) else tf.nest.flatten(results)
    return [result.numpy() for result in listed]


def save(model, writer, folder):
    path = folder / f"model.{writer.partition('.')[2]}"
    with warnings.catch_warnings(action="ignore"):
        model.save(path)
    return path


def check(model, writer, folder, arrays=None, *, tolerance=1e-4, **options):
    """Compare by both routes: graphport's own runtime, and an ONNX file in onnxruntime. Returns the graph."""
    rng = np.random.default_rng(0)
    randomize(model, rng)
    if arrays is None:
        arrays = [sample(tensor, rng) for tensor in model.inputs]
    expected = predict(model, arrays)
    graph = gp.load(save(model, writer, folder), **options)
    names = [tensor._keras_history[0].name for tensor in model.inputs]
    feeds = dict(zip(names, arrays)) if len(names) > 1 else {graph.inputs[0].name: arrays[0]}
    outputs = [port.name for port in graph.outputs][: len(expected)]

    gp.save(graph, folder / "model.onnx")
    for results in (gp.Session(graph, threads=1).run(feeds), stock(folder / "model.onnx", feeds)):
        assert_same([results[name] for name in outputs], expected, tolerance)
    return graph


def assert_same(results, expected, tolerance):
    assert len(results) == len(expected)
    for index, (got, wanted) in enumerate(zip(results, expected)):
        got, wanted = np.asarray(got), np.asarray(wanted)
        label = f"output {index}"
        assert got.shape == wanted.shape, label
        if wanted.dtype == object:
            assert [as_bytes(item) for item in got.flat] == list(wanted.flat), label
            continue
        assert got.dtype == wanted.dtype, label
        scale = np.abs(wanted[np.isfinite(wanted)].astype(float)).max(initial=0)
        np.testing.assert_allclose(got.astype(float), wanted.astype(float), tolerance, tolerance * scale, err_msg=label)


def as_bytes(item):
    return item.encode() if isinstance(item, str) else item
