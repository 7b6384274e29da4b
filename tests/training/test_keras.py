"""A Keras file trains as Keras's `fit` would train it."""

import numpy as np
import pytest

import graphport as gp

pytestmark = pytest.mark.slow


def test_frozen_layers_batch_statistics_and_dropout_are_as_in_keras(tmp_path, rng, engine):
    keras = pytest.importorskip("keras")
    layers = keras.layers
    keras.utils.set_random_seed(0)
    frozen = layers.Conv2D(4, 3, trainable=False), layers.BatchNormalization(trainable=False)
    trained = layers.Conv2D(5, 2), layers.BatchNormalization(momentum=0.7), layers.ReLU()
    head = layers.Flatten(), layers.Dense(6), layers.BatchNormalization(scale=False), layers.Dense(3, "softmax")
    model = keras.Sequential([keras.Input((6, 5, 2), name="x"), *frozen, *trained, *head])
    model.save(tmp_path / "model.keras")
    model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy")
    trainer = gp.Trainer(gp.load(tmp_path / "model.keras"), "cross_entropy", "sgd", 0.1, train_mode=True)
    for _ in range(10):
        x, labels = rng.standard_normal((4, 6, 5, 2), np.float32), rng.integers(3, size=4)
        model.reset_metrics()
        assert trainer.step({"x": x}, labels) == pytest.approx(model.train_on_batch(x, labels), rel=1e-3)
    gp.save(trainer.graph, tmp_path / "tuned.onnx")
    (y,) = gp.Session(gp.load(tmp_path / "tuned.onnx")).run({"x": x}).values()
    np.testing.assert_allclose(y, model.predict_on_batch(x), atol=1e-4)

    keras.Sequential([keras.Input((50,), name="x"), layers.Dropout(0.5), layers.Dense(1)]).save(tmp_path / "d.keras")
    trainer = gp.Trainer(gp.load(tmp_path / "d.keras"), lr=0, train_mode=True)
    assert len({trainer.step({"x": np.ones((1, 50))}, [0]) for _ in range(3)}) == 3
