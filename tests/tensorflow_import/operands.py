"""Random operands for the tests of TensorFlow's maths."""

import numpy as np

from graphport.schemas.tensorflow.opdefs import find_op
from tests.tensorflow_import.oracle import as_array, tf

FLOATS = ("float32", "float32", "float64", "float16")
INTEGERS = ("int32", "int32", "int64", "int64", "int8", "int16", "uint8", "uint16", "uint32", "uint64")
REALS = FLOATS * 2 + INTEGERS
ANY = (*REALS, "bool", "bool", "object", "object")


def shape_of(dice, least=0, most=4, longest=4):
    return [dice.size(longest) for _ in range(dice.int(least, most))]


def tensor(dice, shape, dtypes=ANY, awkward=False):
    """Small values with many ties. `awkward` mixes in NaNs, infinities, zeros and the ends of an integer's range."""
    dtype = dtypes if isinstance(dtypes, str) else dice.pick(*dtypes)
    if dtype == "object":
        return dice.strings("abé", 2, *shape)
    x = dice.rng.integers(-12, 13, shape) / (1 if "int" in dtype else 12 if dtype == "bool" else 4)
    x = np.asarray(x > 0 if dtype == "bool" else abs(x) if dtype.startswith("u") else x).astype(dtype)
    if not awkward or dtype == "bool":
        return x
    if "int" in dtype:
        odd = [np.iinfo(dtype).max, np.iinfo(dtype).min + 1, np.iinfo(dtype).max // 3]
    else:
        odd = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-3]
    return np.where(dice.rng.random(shape) < 0.25, dice.rng.choice(np.array(odd, dtype), shape), x)


def indices(dice, low, high, shape):
    """`high` is left out."""
    return np.asarray(dice.rng.integers(low, max(high, low + 1), shape)).astype(dice.pick("int32", "int64"))


def axis_of(dice, rank):
    return dice.int(-rank, rank - 1)


def case(dice, function, *data, **parameters):
    """`function(*data, **parameters)` as `sweep` wants it.

    The data are mostly fed. Each parameter is a constant, or else is fed with its shape known.
    """
    given = [as_array(x) for x in data]
    given += [np.array(x, np.int32) if isinstance(x, int | list) else as_array(x) for x in parameters.values()]
    feeds_data = dice.rng.random() < 0.85
    fed = [i for i in range(len(given)) if (feeds_data if i < len(data) else dice.rng.random() < 0.35)]

    def traced(*tensors):
        arguments = [tf.constant(x) for x in given]
        for i, x in zip(fed, tensors):
            arguments[i] = x if i < len(data) else tf.ensure_shape(x, given[i].shape)
        return function(*arguments[: len(data)], **dict(zip(parameters, arguments[len(data) :])))

    return traced, *(given[i] for i in fed)


def raw(name, **attributes):
    """A raw op that takes its inputs by position too."""
    renamed = {"reduction_indices": "axis", "split_dim": "axis"}  # by TensorFlow's Python
    inputs = [renamed.get(arg.name, arg.name) for arg in find_op(name).inputs]
    return lambda *xs, **named: getattr(tf.raw_ops, name)(**dict(zip(inputs, xs)), **named, **attributes)
