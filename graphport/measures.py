"""How close a lossy model's output is to the original's. Both arrays have one shape."""

from __future__ import annotations

import math

import numpy as np

from graphport.ir import Array


def relative_error(expected: Array, actual: Array) -> float:
    """The root mean square of the difference, over that of `expected`. Infinite if NaNs or infinities differ."""
    expected = _wide(expected)
    actual = _wide(actual)
    finite = np.isfinite(expected) & np.isfinite(actual)
    if not np.array_equal(expected[~finite], actual[~finite], equal_nan=True):
        return math.inf
    error = float(np.linalg.norm(actual[finite] - expected[finite]))
    scale = float(np.linalg.norm(expected[finite]))
    if not scale:
        return math.inf if error else 0.0
    return error / scale


def cosine(expected: Array, actual: Array) -> float | None:
    """The cosine of the angle between the two as vectors. None if either is zero or not finite."""
    expected = _wide(expected)
    actual = _wide(actual)
    lengths = float(np.linalg.norm(expected) * np.linalg.norm(actual))
    if not 0 < lengths < math.inf:
        return None
    return float(np.vdot(expected, actual).real) / lengths


def top1_agreement(expected: Array, actual: Array) -> float | None:
    """The share of rows whose largest value is in the same place. None if the last axis offers no choice."""
    if expected.ndim == 0 or expected.shape[-1] < 2 or expected.size == 0:
        return None
    return float(np.mean(expected.argmax(-1) == actual.argmax(-1)))


def _wide(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64).ravel()
