"""Saves the models of tests/fixtures/keras with the Keras 3 that is installed, and records what it computes.

    python -m tools.make_keras_fixtures

Masks travel differently from one version to the next, so run this once for each that changed them.
"""

import tempfile
import zipfile
from pathlib import Path

import keras
import numpy as np

from tests.keras_import.oracle import predict, randomize

FOLDER = Path(__file__).parents[1] / "tests" / "fixtures" / "keras"


def masked_model() -> keras.Model:
    layers = keras.layers
    ids = keras.Input((6,), dtype="int32", name="ids")
    x = layers.Embedding(10, 4, mask_zero=True)(ids)
    memory, state = layers.GRU(4, return_sequences=True, return_state=True)(x)
    decoded = layers.GRU(4, return_sequences=True)(x, initial_state=state)
    x = layers.Multiply()([memory, decoded])
    for dropout in (0.1, 0.0):
        x = layers.Add()([x, layers.MultiHeadAttention(2, 2, dropout=dropout)(x, x)])
    return keras.Model(ids, [x, layers.GlobalAveragePooling1D()(x)])


def main() -> None:
    keras.utils.set_random_seed(0)
    model = masked_model()
    randomize(model, np.random.default_rng(0))
    ids = np.array([[1, 2, 3, 4, 0, 0], [0, 5, 0, 6, 7, 8]], np.int32)
    stem = f"masks-{keras.__version__}"
    np.savez(FOLDER / f"{stem}.npz", ids, *predict(model, [ids]))
    with tempfile.TemporaryDirectory() as scratch:
        model.save(Path(scratch, "model.keras"))
        with (
            zipfile.ZipFile(Path(scratch, "model.keras")) as saved,
            zipfile.ZipFile(FOLDER / f"{stem}.keras", "w", zipfile.ZIP_DEFLATED) as packed,
        ):
            for name in saved.namelist():
                packed.writestr(name, saved.read(name))


if __name__ == "__main__":
    main()
