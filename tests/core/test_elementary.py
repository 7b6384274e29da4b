"""Formulas that stand in for an op keep their digits on every runtime, whatever its optimizer makes of them."""

import numpy as np
import pytest

import graphport as gp
from graphport.maths import arithmetic
from tests.models import stock


def on_onnxruntime(graph, feeds, folder):
    gp.save(graph, folder / "m.onnx")
    return stock(folder / "m.onnx", feeds)


def on_tensorflow(graph, feeds, folder):
    from tests.tensorflow_export.helper import loaded, serve

    return serve(loaded(graph, folder / "saved"), feeds)


def on_litert(graph, feeds, folder):
    from tests.tflite_export.helper import runner, written

    return runner(written(graph, folder))(feeds)


@pytest.mark.parametrize(
    ("run_on", "dtype"),
    [
        (on_onnxruntime, "float32"),
        (on_onnxruntime, "float64"),
        (on_tensorflow, "float32"),
        (on_tensorflow, "float64"),
        (on_litert, "float32"),
    ],
)
@pytest.mark.parametrize("name", ["expm1", "log1p"])
def test_small_arguments_keep_their_digits(name, run_on, dtype, tmp_path):
    x = np.outer([1, -1], np.geomspace(1e-20, 0.9, 500)).astype(dtype)
    with gp.GraphBuilder() as builder:
        graph = builder.build({"y": getattr(arithmetic, name)(builder.input("x", dtype, x.shape))})
    expected = getattr(np, name)(x.astype("float64"))
    np.testing.assert_allclose(run_on(graph, {"x": x}, tmp_path)["y"], expected, rtol=8 * np.finfo(dtype).eps)
