"""Trains the small Keras model in examples/digits. Needs keras, tensorflow and scikit-learn.

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI, CC BY 4.0).
"""

from pathlib import Path

import keras
import numpy as np
from sklearn.datasets import load_digits

keras.utils.set_random_seed(0)
digits = load_digits()
folder = Path(__file__).parent
images = digits.images[..., None].astype("float32") / 16

layers = [keras.Input((8, 8, 1), name="image")]
for width in 8, 16:
    layers += [
        keras.layers.Conv2D(width, 3, padding="same"),
        keras.layers.BatchNormalization(momentum=0.9),
        keras.layers.ReLU(),
    ]
layers += [keras.layers.MaxPool2D(), keras.layers.Flatten(), keras.layers.Dense(10, "softmax")]
model = keras.Sequential(layers, name="digits")
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(images, digits.target, epochs=12, validation_split=0.2, verbose=2)
model.export(folder / "digits")

last_seven = np.flatnonzero(digits.target == 7)[-1]  # from the held-out part
np.save(folder / "seven.npy", images[last_seven][None])
