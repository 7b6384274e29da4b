"""The activation functions that need more than `vector` has, within a few units in the last place of 1."""

import functools
import math

import numpy as np

from graphport.maths.polynomials import polynomial
from graphport.runtime.kernels.compiler import Register, like_first, primitive
from graphport.runtime.kernels.powers import quick_exp2
from graphport.runtime.kernels.vector import absolute, exp, maximum, minimum, where

# Near zero, the closed forms subtract nearly equal numbers, so a few terms of the Taylor series stand in.
_TANH_SERIES = [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835]
_ERF_SERIES = [2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(6)]
_TAIL_END = 6  # beyond it, the normal distribution has a billionth of its mass
_ERFC_FIT = [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]  # Abramowitz and Stegun, 7.1.26


@primitive(like_first)
def sigmoid(x: Register) -> Register:
    if x.type.dtype.bitwidth == 64:
        return 1 / (1 + exp(-x))
    return 1 / (1 + quick_exp2(minimum(maximum(x * -math.log2(math.e), -126), 128)))


@primitive(like_first)
def tanh(x: Register) -> Register:
    small = 0.3 if x.type.dtype.bitwidth == 32 else 0.03
    near = x * polynomial(x * x, _TANH_SERIES)
    far = 1 - 2 / (1 + exp(2 * x))
    return where(absolute(x) < small, near, far)


@primitive(like_first)
def normal_cdf(x: Register) -> Register:
    """For float32. The logarithm of its tail is so smooth that one polynomial gives it."""
    tail = quick_exp2(polynomial(minimum(absolute(x), _TAIL_END), _log2_tail_fit()))
    return where(x < 0, where(x < -_TAIL_END, 0, tail), 1 - tail)


@functools.cache
def _log2_tail_fit() -> list[float]:
    """Weighted so that the tail itself has an even error, of about 1e-7."""
    x = np.linspace(0, _TAIL_END, 200)
    tail = np.array([math.erfc(point / math.sqrt(2)) / 2 for point in x])
    return np.polynomial.polynomial.polyfit(x, np.log2(tail), 7, w=tail + 1e-6).tolist()


@primitive(like_first)
def erf(x: Register) -> Register:
    """For float32."""
    size = absolute(x)
    near = x * polynomial(x * x, _ERF_SERIES)
    far = 1 - polynomial(1 / (1 + 0.3275911 * size), _ERFC_FIT) * exp(-x * x)
    return where(size < 0.5, near, where(x < 0, -far, far))
