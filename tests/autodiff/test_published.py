"""Real models, from the Hugging Face Hub."""

import numpy as np
import pytest

import graphport as gp
from tests.autodiff.helper import check_differences, with_weights_as_inputs


@pytest.mark.slow
def test_minilm(hub, rng):
    graph = gp.load(hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    assert {port.name for port in gp.grad(graph).outputs[1:]} == {f"{name}_grad" for name in graph.weights}
    ids = rng.integers(1000, 5000, (2, 7))
    feeds = {"input_ids": ids, "attention_mask": np.int64(np.arange(7) < [[7], [4]]), "token_type_ids": 0 * ids}
    fed, weights = with_weights_as_inputs(graph)
    moving = [name for name in weights if not name.endswith("key.bias")]  # softmax cancels those, leaving only noise
    check_differences(fed, feeds | weights, moving, rng, of="last_hidden_state", step=5e-4, tolerance=2e-2)
