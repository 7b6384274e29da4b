"""Makes seven full-size SavedModels with random weights, for convert.py and the TensorFlow benchmarks. Needs Keras 3.

python benchmarks/make_saved_models.py FOLDER [MODEL...]
"""

import functools
import sys
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
from keras import applications, layers

RNG = np.random.default_rng(0)
CLASSIFIERS = ["ConvNeXtTiny", "DenseNet121", "EfficientNetB0", "MobileNetV3Small", "ResNet50"]
VOCABULARY = 30522

Example = tuple[keras.Model, np.ndarray]


def classifier(name: str) -> Example:
    """Its batch norms take the statistics of one batch, or the activations of random weights would die out."""
    pixels = keras.Input((224, 224, 3), name="x")
    net = getattr(applications, name)(weights=None, input_tensor=pixels, classifier_activation=None)
    images = RNG.uniform(0, 255, (4, 224, 224, 3)).astype(np.float32)
    for layer in net.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    net(images, training=True)
    return net, images[:1]


def bert_base(width: int = 768) -> Example:
    ids = keras.Input((None,), name="x", dtype="int32")
    x = layers.LayerNormalization()(layers.Embedding(VOCABULARY, width)(ids))
    for _ in range(12):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(12, 64)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(width)(layers.Dense(4 * width, "gelu")(x)))
    return keras.Model(ids, x), RNG.integers(0, VOCABULARY, (1, 128), np.int32)


def bilstm() -> Example:
    frames = keras.Input((None, 80), name="x")
    x = frames
    for _ in range(2):
        x = layers.Bidirectional(layers.LSTM(256, return_sequences=True))(x)
    return keras.Model(frames, layers.Dense(64)(x)), RNG.standard_normal((1, 200, 80), np.float32)


MODELS: dict[str, Callable[[], Example]] = {name: functools.partial(classifier, name) for name in CLASSIFIERS}
MODELS |= {"BertBase": bert_base, "BiLSTM": bilstm}


def main(root: Path, names: list[str]) -> None:
    for name in names or MODELS:
        keras.backend.clear_session()
        keras.utils.set_random_seed(0)
        net, x = MODELS[name]()
        folder = root / name
        net.export(folder / "saved_model", verbose=False)
        np.savez(folder / "inputs.npz", x=x)
        np.savez(folder / "expected.npz", output_0=net(x, training=False).numpy())


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
