"""Names, state, custom layers, dtype policies and what training needs, against Keras."""

import numpy as np
import onnx
import pytest

import graphport as gp
from graphport.ir import op
from tests.keras_import.oracle import BOTH, assert_same, check, library, predict, randomize, save
from tests.keras_import.zoo import ZOO

pytestmark = pytest.mark.filterwarnings("ignore")

EACH_WRITER = pytest.mark.parametrize("writer", [BOTH[0], *(pytest.param(w, marks=pytest.mark.slow) for w in BOTH[1:])])


def zoo_model(name, writer):
    keras = library(writer)
    return ZOO[name][0](keras, keras.layers)


@EACH_WRITER
def test_ports_have_the_names_of_layers_and_keys(writer, tmp_path):
    keras = library(writer)
    x = keras.Input((None, 2), name="series")
    results = keras.layers.LSTM(3, return_state=True, name="memory")(x)
    graph = gp.load(save(keras.Model(x, list(results)), writer, tmp_path))
    assert [str(port) for port in graph.inputs] == ["series: float32[?, ?, 2]"]
    assert [port.name for port in graph.outputs] == ["memory", "memory_1", "memory_2"]
    graph = gp.load(save(keras.Model(x, {"last": results[0], "cell": results[2]}), writer, tmp_path))
    assert {port.name for port in graph.outputs} == {"last", "cell"}


@EACH_WRITER
def test_frozen_layers_stay_frozen_and_inner_tensors_can_be_chosen(writer, tmp_path):
    model = zoo_model("frozen_backbone", writer)
    path = save(model, writer, tmp_path)
    graph = gp.load(path)
    assert len(graph.weights) == len(model.weights)
    assert "backbone/conv2d/kernel" in graph.weights
    assert gp.Trainer(graph, loss="mse").trainable == ["head/kernel", "head/bias"]
    part = gp.load(path, inputs=["backbone/re_lu"], outputs=["backbone"])
    assert [str(port) for port in (*part.inputs, *part.outputs)] == [
        "backbone/re_lu: float32[?, 8, 8, 3]",
        "backbone: float32[?, 8, 8, 3]",
    ]


@EACH_WRITER
def test_a_shared_layer_has_one_set_of_weights(writer, tmp_path):
    model = zoo_model("layer_shared_by_two_models", writer)
    assert len(gp.load(save(model, writer, tmp_path)).weights) == len(model.weights)


@EACH_WRITER
def test_a_training_step_moves_weights_and_statistics_as_in_keras(writer, tmp_path, rng):
    keras = library(writer)
    layers = keras.layers
    model = keras.Sequential([
        keras.Input((4, 3)), layers.Conv1D(2, 2, name="conv"), layers.BatchNormalization(momentum=0.7, name="live"),
        layers.BatchNormalization(trainable=False, name="frozen"), layers.GRU(2, name="gru"),
    ])  # fmt: skip
    randomize(model, rng)
    graph = gp.load(save(model, writer, tmp_path))
    trainer = gp.Trainer(graph, loss="mse", optimizer="sgd", lr=0.1, train_mode=True)
    x, y = rng.normal(size=(8, 4, 3)).astype("f"), rng.normal(size=(8, 2)).astype("f")
    trainer.step({graph.inputs[0].name: x}, y)
    model.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=True)
    model.train_on_batch(x, y)
    tuned = trainer.graph.weights
    names = ["conv/kernel", "live/moving_mean", "live/moving_variance", "frozen/moving_mean", "gru/gru_cell/bias"]
    expected = [model.get_weights()[index] for index in (0, 4, 5, 8, 12)]
    assert_same([tuned[name] for name in names], expected, 1e-4)


@pytest.mark.parametrize("writer", ["keras.keras", "tf_keras.h5"])
def test_dropout_that_is_told_to_train_drops_in_prediction_too(writer, tmp_path):
    keras = library(writer)
    x = keras.Input((4000,))
    model = keras.Model(x, [keras.layers.Dropout(0.25)(x, training=True), keras.layers.Dropout(0.25)(x)])
    ones = np.ones((1, 4000), np.float32)
    graph = gp.load(save(model, writer, tmp_path))
    results = gp.Session(graph).run({graph.inputs[0].name: ones}).values()
    for result, expected in zip(results, predict(model, [ones]), strict=True):
        np.testing.assert_allclose(np.unique(result), np.unique(expected), 1e-6)
        assert (result == 0).mean() == pytest.approx((expected == 0).mean(), abs=0.05)


@EACH_WRITER
def test_state_goes_from_one_run_to_the_next(writer, tmp_path, rng):
    keras = library(writer)
    x = keras.Input((4, 2), batch_size=2, name="x")
    model = keras.Model(x, keras.layers.LSTM(3, stateful=True, name="lstm")(x))
    session = gp.Session(gp.load(save(model, writer, tmp_path)))
    state = {}
    for chunk in rng.normal(size=(3, 2, 4, 2)).astype(np.float32):
        results = session.run({"x": chunk, **state})
        state = {"lstm/h_in": results["lstm/h_out"], "lstm/c_in": results["lstm/c_out"]}
        assert_same([results["lstm"]], predict(model, [chunk]), 1e-4)


@EACH_WRITER
def test_recurrent_layers_become_onnx_ops_even_with_masks(writer, tmp_path):
    keras = library(writer)
    layers = keras.layers
    ids = keras.Input((None,), dtype="int32")
    x = layers.Embedding(10, 4, mask_zero=True)(ids)
    recurrent = [
        layers.Bidirectional(layers.LSTM(2, return_sequences=True)),
        layers.LSTM(2, recurrent_activation="hard_sigmoid"),
        layers.GRU(2, return_sequences=True),
        layers.GRU(2, reset_after=False),
        layers.SimpleRNN(2),
    ]
    check(keras.Model(ids, [layer(x) for layer in recurrent]), writer, tmp_path)
    ops = [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node]
    assert [ops.count(name) for name in ("Loop", "LSTM", "GRU", "RNN")] == [0, 3, 2, 1]


@pytest.mark.slow
@pytest.mark.parametrize("writer", BOTH)
@pytest.mark.parametrize("policy", ["mixed_float16", "float16"])
def test_dtype_policies(policy, writer, tmp_path):
    keras = library(writer)
    layers = keras.layers
    image = keras.Input((6, 6, 2))
    x = layers.BatchNormalization(dtype=policy)(layers.Conv2D(3, 3, dtype=policy)(image))
    x = layers.LayerNormalization(dtype=policy)(layers.Reshape((16, 3), dtype=policy)(x))
    x = layers.GRU(3, dtype=policy)(layers.MultiHeadAttention(2, 2, dtype=policy)(x, x))
    check(keras.Model(image, [x, layers.Softmax()(x)]), writer, tmp_path, tolerance=2e-2)


@pytest.mark.slow
def test_bfloat16_weights(tmp_path, rng):
    keras = library("keras.keras")
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, dtype="bfloat16"), keras.layers.Dense(2)])
    check(model, "keras.keras", tmp_path, tolerance=2e-2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["CuDNNLSTM", "CuDNNGRU"])
def test_cudnn_layers_against_keras_own_conversion_of_their_weights(kind, tmp_path, rng):
    """They run only on a GPU, but Keras loads their weights into the usual layers."""
    keras = library("tf_keras.h5")
    from tf_keras.src.layers.rnn import cudnn_gru, cudnn_lstm

    from tests.keras_import.files import layer, sequential, write_h5

    gates = 4 if kind == "CuDNNLSTM" else 3
    shapes = {"kernel": (5, 3 * gates), "recurrent_kernel": (3, 3 * gates), "bias": (6 * gates,)}
    weights = {role: rng.normal(size=shape).astype("f") for role, shape in shapes.items()}
    config = getattr(cudnn_lstm if gates == 4 else cudnn_gru, kind)(3, name="rnn").get_config()
    del config["name"]
    path = write_h5(
        tmp_path / "model.h5", sequential(layer(kind, "rnn", **config), shape=(None, 4, 5)), {"rnn": weights}
    )

    usual = getattr(keras.layers, kind.removeprefix("CuDNN"))(3)
    model = keras.Sequential([keras.Input((4, 5)), usual])
    from tf_keras.src.saving.legacy.hdf5_format import preprocess_weights_for_loading

    usual.set_weights(preprocess_weights_for_loading(usual, list(weights.values())))
    x = rng.normal(size=(2, 4, 5)).astype("f")
    assert_same([gp.Session(gp.load(path)).run({"x": x})["rnn"]], predict(model, [x]), 1e-4)


# Custom layers


def with_custom_layers(keras):
    class Attention(keras.layers.Layer):
        """Named like a built-in layer, as many are."""

        def __init__(self, factor, **options):
            super().__init__(**options)
            self.factor = factor
            self.supports_masking = True

        def build(self, shape):
            self.query = self.add_weight(name="query", shape=(shape[-1],), initializer="normal")
            self.offset = self.add_weight(name="offset", shape=(shape[-1],), initializer="ones")

        def call(self, x):
            return x * self.query * self.factor + self.offset

        def get_config(self):
            return super().get_config() | {"factor": self.factor}

    layers = keras.layers
    inner = keras.Sequential([keras.Input((6, 4)), layers.Dense(4), Attention(3.0), layers.BatchNormalization()])
    ids = keras.Input((6,), dtype="int32")
    x = layers.GRU(2)(inner(layers.Embedding(10, 4, mask_zero=True)(ids)))
    x = layers.Lambda(lambda pair: pair[0] - pair[1], name="gap")([x, layers.Dense(2, squash)(x)])
    return keras.Model(ids, layers.Lambda(lambda x: x * 2, name="double")(x))


def squash(x):
    return x / (1 + x * x)


@EACH_WRITER
def test_custom_layers(writer, tmp_path):
    def attention(x, config, weights):
        query, offset = weights
        return x * query * config["factor"] + offset

    functions = {
        "Attention": attention,
        "gap": lambda pair, config, weights: op.Sub(*pair),
        "Lambda": lambda x, config, weights: x * 2,
        "squash": lambda x, config, weights: squash(x),
    }
    model = with_custom_layers(library(writer))
    path = save(model, writer, tmp_path)
    with pytest.raises(gp.GraphportError, match=r"(?s)Lambda.*custom_layers") as raised:
        gp.load(path)
    assert "ttention" in str(raised.value)
    with pytest.raises(gp.Unsupported, match="supports_masking"):
        gp.load(path, custom_layers=functions)
    attention.supports_masking = True
    check(model, writer, tmp_path, custom_layers=functions)


def test_a_max_pool_passes_over_missing_values(tmp_path):
    keras = library("keras.keras")
    x = keras.Input((4, 6, 1))
    gaps = np.where(np.eye(4, 6), np.nan, np.arange(24, dtype=np.float32).reshape(4, 6))
    check(keras.Model(x, keras.layers.MaxPooling2D()(x)), "keras.keras", tmp_path, [gaps.reshape(1, 4, 6, 1)])


@pytest.mark.parametrize("kind", ["MaxPooling1D", "AveragePooling1D"])
def test_a_series_shorter_than_the_pool_has_no_window(kind, tmp_path):
    keras = library("keras.keras")
    x = keras.Input((None, 2))
    check(keras.Model(x, getattr(keras.layers, kind)(4)(x)), "keras.keras", tmp_path, [np.ones((1, 3, 2), np.float32)])
