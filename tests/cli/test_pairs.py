"""Trained models go from every written format to every other, and each file is run by its format's own runtime."""

import itertools
from pathlib import Path

import numpy as np
import pytest

import graphport as gp
from graphport import formats
from tests.models import stock
from tests.paths import DIGITS
from tests.tensorflow_export.helper import run_graphdef, serve, tf
from tests.tflite_export.helper import runner

NAMES = {"onnx": "m.onnx", "graphdef": "m.pb", "savedmodel": "m", "tflite": "m.tflite", "gport": "m.gport"}


def results_of(path, format, feeds, outputs):
    """A GraphDef calls the tensor `x` also `x:0`, and a model that was read from one keeps that spelling."""
    graph = gp.load(path)
    feeds = {port.name: feeds[port.name.removesuffix(":0")] for port in graph.inputs}
    runtimes = {
        "onnx": lambda: stock(path, feeds),
        "graphdef": lambda: run_graphdef(path, feeds, outputs),
        "savedmodel": lambda: serve(tf.saved_model.load(str(path)), feeds),
        "tflite": lambda: runner(path)(feeds),
        "gport": lambda: gp.Session(graph).run(feeds),
    }
    return {name.removesuffix(":0"): result for name, result in runtimes[format]().items()}


def check_every_pair(run, source, feeds, expected):
    for first in formats.WRITABLE:
        run("convert", source, Path("first", NAMES[first]), "--to", first)
    for first, second in itertools.product(formats.WRITABLE, repeat=2):
        path = Path("second", NAMES[second])
        run("convert", Path("first", NAMES[first]), path, "--to", second)
        found = results_of(path, second, feeds, list(expected))
        assert found.keys() == expected.keys()
        for name, wanted in expected.items():
            np.testing.assert_allclose(found[name], wanted, rtol=1e-4, atol=1e-4, err_msg=f"{first} to {second}")


def test_digits(run):
    seven = np.load(DIGITS.with_name("seven.npy"))
    feeds = {"image": np.concatenate([seven, seven[:, ::-1]])}
    expected = serve(tf.saved_model.load(str(DIGITS)), feeds)
    check_every_pair(run, DIGITS, feeds, expected)


@pytest.mark.slow
def test_minilm(run, hub, rng):
    source = hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = rng.integers(1000, 30_000, (2, 12))
    mask = (np.arange(12) < [[12], [7]]).astype(np.int64)
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    check_every_pair(run, source, feeds, stock(source, feeds))
