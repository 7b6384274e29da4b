"""Whole models."""

import json

import numpy as np
import pytest

import graphport as gp
from tests.models import stock
from tests.tensorflow_export.helper import assert_same, loaded, serve, tf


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
