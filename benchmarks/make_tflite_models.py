"""Makes five full-size TFLite models with random weights, for convert.py. Needs TensorFlow, tf_keras and LiteRT.

python benchmarks/make_tflite_models.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
import tf_keras as keras
from ai_edge_litert.interpreter import Interpreter
from tf_keras import applications, layers

RNG = np.random.default_rng(0)
IMAGE = (224, 224, 3)
TOKENS = 128
VOCABULARY = 30522
# Random weights amplify rounding. LiteRT's own kernels differ from one another by up to about this share.
ERRORS = {"int8": 0.2, "dynamic": 0.03}


def classifier(application) -> keras.Model:
    """Its batch norms take the statistics of one batch, or the activations of random weights would die out."""
    net = application(weights=None, input_tensor=keras.Input(IMAGE, 1, name="x"), classifier_activation=None)
    for layer in net.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    net(example(net), training=True)
    return net


def bert(depth: int = 4, width: int = 512) -> keras.Model:
    """The sizes of BERT-Small."""
    ids = keras.Input((TOKENS,), 1, name="x", dtype="int32")
    x = layers.LayerNormalization()(layers.Embedding(VOCABULARY, width)(ids))
    for _ in range(depth):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(width // 64, 64)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(width)(layers.Dense(4 * width, "gelu")(x)))
    return keras.Model(ids, x)


def example(net: keras.Model) -> np.ndarray:
    if net.input.dtype == tf.int32:
        return RNG.integers(0, VOCABULARY, net.input.shape, np.int32)
    return RNG.uniform(-1, 1, net.input.shape).astype(np.float32)


def converted(net: keras.Model, precision: str) -> bytes:
    converter = tf.lite.TFLiteConverter.from_keras_model(net)
    if precision != "float32":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if precision == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if precision == "int8":
        converter.representative_dataset = lambda: ([example(net)] for _ in range(4))
    return converter.convert()


MODELS = {
    "MobileNetV2-float32": lambda: classifier(applications.MobileNetV2),
    "EfficientNetB0-float16": lambda: classifier(applications.EfficientNetB0),
    "MobileNetV2-int8": lambda: classifier(applications.MobileNetV2),
    "ResNet50-int8": lambda: classifier(applications.ResNet50),
    "BertSmall-dynamic": bert,
}


def main(root: Path) -> None:
    for name, build in MODELS.items():
        keras.backend.clear_session()
        keras.utils.set_random_seed(0)
        net = build()
        precision = name.partition("-")[2]
        data = converted(net, precision)
        feeds = {"x": example(net)}
        expected = Interpreter(model_content=data).get_signature_runner()(**feeds)
        folder = root / name
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "model.tflite").write_bytes(data)
        np.savez(folder / "inputs.npz", **feeds)
        np.savez(folder / "expected.npz", **expected)
        if precision in ERRORS:
            (folder / "error.txt").write_text(str(ERRORS[precision]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
