"""Random ops: TensorFlow's very values where they are stateless and plain, and else its distributions."""

import numpy as np
import pytest

from tests.tensorflow_import.operands import case, raw, shape_of
from tests.tensorflow_import.oracle import check, load, run, tf
from tests.tensorflow_import.sweep import sweep

COUNT = 3000


@sweep()
def test_stateless_values(dice):
    floats, ints = dice.pick("float32", "float64", "float16"), dice.pick("int32", "int64")
    seed = dice.rng.integers(-(2**31), 2**31, 2).astype(dice.pick("int32", "int64"))
    low, high = np.array([-5, dice.pick(7, np.iinfo(ints).max)], ints)

    def function(seed, shape):
        return [
            tf.random.stateless_uniform(shape, seed, dtype=floats),
            tf.random.stateless_normal(shape, seed, dtype=floats),
            tf.random.stateless_uniform(shape, seed, low, high, ints),
            tf.random.stateless_uniform(shape, seed, None, None, ints),
            raw("StatelessRandomUniform", dtype=floats)(shape, seed),
            raw("StatelessRandomUniformInt")(shape, seed, low, high),
            tf.random.split(seed),
        ]

    return case(dice, function, seed, shape=shape_of(dice, 0, 3))


LOGITS = np.array([[0, 1, -np.inf, 2], [5, 5, 5, 3]], "float32")
DISTRIBUTIONS = {
    "uniform": lambda n, seed: tf.random.uniform([n], -1, 3, seed=1),
    "half": lambda n, seed: tf.random.uniform([n], dtype="float16", seed=1),
    "integers": lambda n, seed: tf.random.uniform([n], -3, 4, "int64", seed=1),
    "normal": lambda n, seed: tf.random.normal([n], 1, 2, "float64", seed=1),
    "truncated": lambda n, seed: tf.random.truncated_normal([n], seed=1),
    "bounded": lambda n, seed: raw("ParameterizedTruncatedNormal", seed=1)([2, n], [0.0, 1], 2.0, [20.0, -1], 30.0),
    "categorical": lambda n, seed: tf.random.categorical(LOGITS, n, seed=1),
    "shuffle": lambda n, seed: tf.random.shuffle(tf.range(3 * n), seed=1)[:n],
    "gamma": lambda n, seed: tf.transpose(tf.random.gamma([n], [0.3, 7], seed=1)),
    "poisson": lambda n, seed: tf.transpose(tf.random.poisson([n], [0.5, 30], seed=1)),
    "stateless_truncated": lambda n, seed: tf.random.stateless_truncated_normal([n], seed),
    "stateless_categorical": lambda n, seed: tf.random.stateless_categorical(LOGITS, n, seed),
    "stateless_shuffle": lambda n, seed: tf.random.experimental.stateless_shuffle(tf.range(3 * n), seed)[:n],
    "stateless_gamma": lambda n, seed: tf.random.stateless_gamma([n], seed, 2.5),
    "stateless_poisson": lambda n, seed: tf.random.stateless_poisson([n], seed, 4.0),
    "stateless_binomial": lambda n, seed: tf.random.stateless_binomial([n], seed, 12.0, 0.3),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_distributions(name):
    def alike(got, want):
        """By the two-sample Kolmogorov-Smirnov test, at a level of about one in a million."""
        assert (got[0].shape, got[0].dtype) == (want[0].shape, want[0].dtype)
        for ours, theirs in zip(*(np.sort(x[0].reshape(-1, COUNT)) for x in (got, want))):
            both = np.concatenate([ours, theirs])
            distance = abs(np.searchsorted(ours, both, "right") - np.searchsorted(theirs, both, "right")).max()
            assert distance / COUNT < 2.7 * np.sqrt(2 / COUNT)

    check(DISTRIBUTIONS[name], np.int32(COUNT), np.array([3, 4], "int32"), shapes=["static"], compare=alike)


def test_two_draws_differ():
    graph = load(lambda x: [tf.random.normal([9]) + x, tf.random.normal([9]) + x], np.float32(0))
    for first, second in run(graph, {"x0:0": np.zeros((), "float32")}):
        assert (first != second).all()
