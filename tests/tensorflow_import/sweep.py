"""Seeded random cases for the import rules. A few seeds of each run by default, and many more with `-m slow`."""

import numpy as np
import pytest

from tests.tensorflow_import.oracle import check, tf

_WIDE = 20


def sweep(quick=1, **options):
    """Make a test of `draw(dice) -> (function, *arrays)`. Cases that TensorFlow's CPU refuses are drawn again."""

    def decorate(draw):
        @pytest.mark.parametrize(
            "seed", [pytest.param(seed, marks=() if seed < quick else pytest.mark.slow) for seed in range(_WIDE)]
        )
        def test(seed):
            dice = Dice(seed)
            for _ in range(40):
                function, *arrays = draw(dice)
                try:
                    tf.function(function, autograph=False)(*map(tf.constant, arrays))
                except (tf.errors.OpError, ValueError, TypeError) as error:
                    refusal = error
                else:
                    check(function, *arrays, **options)
                    return
            raise refusal

        return test

    return decorate


class Dice:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def flag(self):
        return self.pick(False, True)

    def int(self, low, high):
        """Both bounds are included."""
        return int(self.rng.integers(low, high + 1))

    def ints(self, low, high, count):
        return [self.int(low, high) for _ in range(count)]

    def size(self, most):
        """Now and then 0."""
        return 0 if self.rng.random() < 0.1 else self.int(1, most)

    def normal(self, *shape, dtype="float32"):
        spread = 5 if "int" in dtype else 1
        return np.asarray(self.rng.standard_normal(shape) * spread).astype(dtype)

    def uniform(self, low, high, *shape, dtype="float32"):
        return np.asarray(self.rng.uniform(low, high, shape)).astype(dtype)

    def strings(self, pieces, most, *shape):
        texts = ["".join(self.pick(*pieces) for _ in range(self.size(most))) for _ in range(int(np.prod(shape)))]
        return np.array([text.encode() for text in texts], object).reshape(shape)


def with_gradients(function):
    """The result, and the gradients of a weighted sum of it. TensorFlow builds those from its gradient ops."""

    def both(*inputs):
        floats = [x for x in inputs if x.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(floats)
            results = tf.nest.flatten(function(*inputs))
        y = results[0]
        weights = tf.cast(tf.reshape(tf.range(tf.size(y)) * 5 % 7 - 3, tf.shape(y)), y.dtype)
        return [*results, *(g for g in tape.gradient(y, floats, weights) if g is not None)]

    return both
