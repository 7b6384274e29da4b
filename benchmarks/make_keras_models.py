"""Makes six full-size .h5 models with random weights, for convert.py. Needs TensorFlow and tf_keras.

    python benchmarks/make_keras_models.py FOLDER

They are files of Keras 2, so run convert.py with TF_USE_LEGACY_KERAS=1, for tf2onnx to load them.
"""

import sys
from pathlib import Path

import numpy as np
import tf_keras as keras
from make_tflite_models import TOKENS, VOCABULARY, bert, classifier, example
from tf_keras import applications, layers


def text_classifier() -> keras.Model:
    ids = keras.Input((TOKENS,), 1, name="x", dtype="int32")
    x = layers.Embedding(VOCABULARY, 256)(ids)
    x = layers.Bidirectional(layers.LSTM(256, return_sequences=True))(x)
    x = layers.Bidirectional(layers.LSTM(256))(x)
    return keras.Model(ids, layers.Dense(10)(x))


MODELS = {
    "MobileNetV2": lambda: classifier(applications.MobileNetV2),
    "EfficientNetB0": lambda: classifier(applications.EfficientNetB0),
    "DenseNet121": lambda: classifier(applications.DenseNet121),
    "MobileNet": lambda: classifier(applications.MobileNet),
    "BertSmall": bert,
    "BiLSTM": text_classifier,
}


def main(root: Path) -> None:
    for name, build in MODELS.items():
        keras.utils.set_random_seed(0)
        net = build()
        x = example(net)
        folder = root / name
        folder.mkdir(parents=True, exist_ok=True)
        net.save(folder / "model.h5")
        np.savez(folder / "inputs.npz", x=x)
        np.savez(folder / "expected.npz", **{net.output_names[0]: net(x, training=False).numpy()})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
