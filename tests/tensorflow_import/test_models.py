"""Whole models, against TensorFlow."""

import json

import numpy as np
import pytest

import graphport as gp
from tests.tensorflow_import.oracle import as_array, assert_close, run, tf
from tests.tensorflow_import.zoo import ZOO

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Keras's advice on the models

QUICK = {
    "keras3_seq2seq",
    "module_early_exit",
    "module_mutable_tables",
    "module_ragged_rows",
    "module_reloaded",
    "module_routed",
    "module_vocabulary_file",
    "tf1_batch_norm_switch",
    "tf1_partitioned_embedding",
}


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in ZOO])
def test_exported_models_match_tensorflow(name, tmp_path):
    folder = str(tmp_path / "model")
    feeds = {key: as_array(array) for key, array in ZOO[name](folder).items()}
    loaded = tf.saved_model.load(folder)
    want = loaded.signatures["serving_default"](**{key: tf.constant(array) for key, array in feeds.items()})
    graph = gp.load(folder)
    keys = [port.name for port in graph.outputs if "seed_generator_state" not in port.name]
    assert set(keys) == set(want)
    for got in run(graph, feeds):
        assert_close(got[: len(keys)], [as_array(want[key].numpy()) for key in keys], tol=1e-4)


@pytest.mark.parametrize("name", ["tf1_checkpoint_mlp", "tf1_frozen_rnn_loop", "tf1_pbtxt_cnn", "tf1_saved_model_cnn"])
def test_conformance_cases(name, shared):
    folder = shared / "cases" / "models" / name
    case = json.loads((folder / "case.json").read_text())
    graph = gp.load(folder / case["model"], inputs=case["inputs"], outputs=case["outputs"])
    expected = np.load(folder / "expected.npz")
    for got in run(graph, dict(np.load(folder / "inputs.npz"))):
        assert_close(got, [expected[key] for key in case["outputs"]])
