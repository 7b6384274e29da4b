"""Converts the models of tests/fixtures/tfjs with TensorFlow.js's own converter (the package `tensorflowjs`).

python -m tools.make_tfjs_fixtures
node tools/make_tfjs_fixtures.js  # adds the models that TensorFlow.js builds itself, and records all results
"""

import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
import tf_keras as keras
from tensorflowjs.converters import convert_tf_saved_model, save_keras_model
from tf_keras import layers

from tests.keras_import.oracle import randomize

FOLDER = Path(__file__).parents[1] / "tests" / "fixtures" / "tfjs"


def cnn() -> keras.Model:
    """Each layer becomes one of the converter's fused ops."""
    image = keras.Input((8, 8, 3), name="image")
    x = layers.ReLU(6)(layers.BatchNormalization()(layers.Conv2D(4, 3, padding="same")(image)))
    x = layers.DepthwiseConv2D(3, 2, activation="relu")(x)
    x = layers.PReLU(shared_axes=[1, 2])(layers.Conv2D(4, 1)(x))
    x = layers.PReLU()(layers.MaxPooling2D()(layers.LeakyReLU(0.1)(layers.Conv2D(4, 2)(x))))
    x = layers.Dense(5, "elu")(layers.Flatten()(x))
    return keras.Model(
        image, [layers.Dense(3, "softmax", name="label")(x), layers.Dense(1, "sigmoid", name="score")(x)]
    )


def recurrent() -> keras.Model:
    ids = keras.Input((5,), dtype="int32", name="ids")
    encoder = keras.Sequential([layers.Embedding(10, 4), layers.Bidirectional(layers.LSTM(3, return_sequences=True))])
    x = layers.TimeDistributed(layers.Dense(4, "relu"))(encoder(ids))
    return keras.Model(ids, layers.GRU(2, reset_after=False)(x))


class Loop(tf.Module):
    """Its body has constants and a product with a bias and an activation."""

    @tf.function(input_signature=[tf.TensorSpec([2, 3], name="x")])
    def __call__(self, x: tf.Tensor) -> dict[str, tf.Tensor]:
        for _ in tf.range(3):
            x = tf.nn.relu(tf.nn.bias_add(x @ np.linspace(-1, 1, 9, dtype="f").reshape(3, 3), [0.5, -0.1, 0.2]))
        return {"y": x}


class Table(tf.Module):
    def __init__(self) -> None:
        entries = tf.lookup.KeyValueTensorInitializer(["1", "3", "7"], [0.5, 1.5, 2.5])
        self.table = tf.lookup.StaticHashTable(entries, -1.0)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, name="words")])
    def __call__(self, words: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"values": self.table.lookup(words)}


def save_graph(model: tf.Module, name: str, **options: object) -> None:
    with tempfile.TemporaryDirectory() as saved:
        tf.saved_model.save(model, saved)
        convert_tf_saved_model(saved, str(FOLDER / name), **options)


def main() -> None:
    keras.utils.set_random_seed(0)
    models = {"cnn": cnn(), "recurrent": recurrent()}
    for model in models.values():
        randomize(model, np.random.default_rng(0))
    save_graph(models["cnn"], "graph_fused", weight_shard_size_bytes=1001)
    save_graph(models["cnn"], "graph_uint8", quantization_dtype_map={"uint8": True})
    save_graph(models["recurrent"], "graph_recurrent", control_flow_v2=True)
    save_graph(Loop(), "graph_loop", control_flow_v2=True)
    save_graph(Loop(), "graph_loop_v1")
    save_graph(Table(), "graph_table")
    save_keras_model(models["cnn"], str(FOLDER / "layers_uint16"), quantization_dtype_map={"uint16": True})
    save_keras_model(models["recurrent"], str(FOLDER / "layers_recurrent"), quantization_dtype_map={"float16": True})


if __name__ == "__main__":
    main()
