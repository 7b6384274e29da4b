"""Whole models."""

import json

import numpy as np
import pytest

import graphport as gp
from tests.export_cases.one_op import assert_same
from tests.models import model, stock
from tests.tensorflow_export.helper import loaded, serve, tf


@pytest.mark.parametrize("name", ["keras_cnn_mobile", "keras_gru", "keras_text_vectorization", "module_while_decode"])
def test_round_trip(name, shared, tmp_path):
    folder = shared / "cases" / "models" / name
    saved = loaded(folder / json.loads((folder / "case.json").read_text())["model"], tmp_path)
    assert_same(serve(saved, np.load(folder / "inputs.npz")), dict(np.load(folder / "expected.npz")), 1e-3)


@pytest.mark.slow
def test_minilm_runs_and_trains(hub, rng, tmp_path):
    file = hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    saved = loaded(gp.load(file), tmp_path)
    for shape in [(1, 7), (3, 12)]:
        tokens = rng.integers(1000, 30000, shape)
        feeds = {"input_ids": tokens, "attention_mask": (tokens > 5000).astype(np.int64), "token_type_ids": tokens % 2}
        with tf.GradientTape() as tape:
            results = serve(saved, feeds)
        assert_same(results, stock(file, feeds))
    gradients = tape.gradient(results, saved.variables)
    assert len(gradients) > 100
    assert all(np.isfinite(tf.convert_to_tensor(gradient)).all() for gradient in gradients)


FOR_THE_CONVERTER = """g (float[1, 2, 8, 8] x, int64[3, 2] cells) => (float[3, 2] y, float[m] rest)
    <float root = {1.4142135}, float one = {1}, float half = {0.5}, int64[2] parts = {1, 1}, int64 two = {2}> {
    p = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(x)
    d = Div(p, root)  e = Erf(d)  s = Add(e, one)  m = Mul(p, s)  gelu = Mul(m, half)
    a, b = Split<axis=1>(gelu, parts)  sum = Add(a, b)
    shape = Constant<value_ints=[4, 2, 2]>()  table = Reshape(sum, shape)  y = GatherND(table, cells)
    found = NonZero(cells)  count = Shape<start=1>(found)  halved = Div(count, two)  rest = ConstantOfShape(halved) }"""


def test_tensorflows_converter_needs_only_builtins(rng, tmp_path):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    proto = model(FOR_THE_CONVERTER)
    gp.save(gp.load(proto), tmp_path, format="savedmodel")
    converted = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path)).convert()
    run = litert.Interpreter(model_content=converted).get_signature_runner()
    feeds = {"x": rng.normal(size=(1, 2, 8, 8)).astype("f"), "cells": np.int64([[3, 1], [-1, 0], [2, 1]])}
    assert_same(run(**feeds), stock(proto, feeds))
    assert np.float32(-np.inf).tobytes() not in converted  # as padding, it would ruin the scales of int8
