"""Models from TensorFlow's converter, against LiteRT, both run here and written as ONNX."""

import numpy as np
import onnxruntime
import pytest

import graphport as gp
from tests.tflite_import.files import LiteRT, assert_same, load, next_state

pytest.importorskip("tf_keras")

from tests.tflite_import import converted

pytestmark = pytest.mark.slow

STEPS = 4  # of a quantized output, by which LiteRT's own kernels differ from one another on such models


def feeds_for(model, rng):
    return {
        name: converted.example(each["shape_signature"], each["dtype"], rng, 6) for name, each in model.inputs.items()
    }


def tolerance(mode, expected, details):
    peak = float(np.abs(expected).max(initial=0)) if expected.dtype.kind == "f" else 0
    if mode in ("int8", "uint8"):
        return STEPS if details["quantization"][0] else 0
    if mode in ("int8_float", "int4"):
        return STEPS * 2 * peak / 255
    return {"dynamic": 0.02, "16x8": 0.002}.get(mode, 1e-5) * peak


@pytest.mark.parametrize("name", converted.RECIPES)
def test_a_converted_model_computes_what_litert_does(name, rng, tmp_path):
    data = converted.convert(name)
    mode = converted.RECIPES[name].mode
    theirs = LiteRT(data, xnnpack=True)
    feeds = feeds_for(theirs, rng)
    graph = load(data)
    gp.save(graph, tmp_path / "model.onnx")
    written = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    names = [port.name for port in graph.outputs]
    session = gp.Session(graph, threads=1)
    kept = {}
    for _ in range(2):
        # This LiteRT cannot run Flex operators, so those models are compared with their source.
        expected = converted.run_source(name, feeds) if mode in ("flex", "lists") else theirs.run(feeds)
        results = session.run(feeds | kept)
        texts = {key: x.astype(str).astype(object) if x.dtype.kind == "S" else x for key, x in feeds.items()}
        for found in (results, dict(zip(names, written.run(names, texts | kept)))):
            for key, wanted in expected.items():
                assert_same(found, {key: wanted}, tolerance(mode, wanted, theirs.outputs[key]))
        kept = next_state(results)


@pytest.mark.parametrize(
    ("name", "layers"), [("gru-float", ["GRU", "RNN"]), ("lstm_of_any_length-lists", ["LSTM", "GRU"])]
)
def test_a_loop_over_a_cell_becomes_onnx_s_layer(name, layers, tmp_path):
    gp.save(load(converted.convert(name)), tmp_path / "model.onnx")
    ops = [node.op_type for node in gp.load(tmp_path / "model.onnx").nodes()]
    assert [op for op in ops if op in ("Loop", "GRU", "LSTM", "RNN")] == layers
