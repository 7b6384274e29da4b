"""Elementary functions in ops that onnxruntime has for every float type, accurate to a few units in the last place.

A file that holds these may be differentiated, so they also have the right derivatives where they change formula.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from graphport.ir import Tensor, constant, op, where
from graphport.maths.polynomials import polynomial


def lerp(start: Tensor, end: Tensor, fraction: Tensor) -> Tensor:
    """Linear interpolation, in the form that is exact between equal values."""
    return start + (end - start) * fraction


def sign_and_size(x: Tensor) -> tuple[Tensor, Tensor]:
    """±1 and |x|. Here 0 counts as positive, so that a formula in these keeps its slope there."""
    sign = where(x < 0, constant(-1, x.dtype), 1)
    return sign, x * sign


def expm1(x: Tensor) -> Tensor:
    is_small, small = _near_zero(x)
    terms = 12 if x.dtype == np.float64 else 6
    series = polynomial(small, [1 / math.factorial(n + 1) for n in range(terms)])
    return where(is_small, small * series, op.Exp(x) - 1)


def log1p(x: Tensor) -> Tensor:
    is_small, small = _near_zero(x)
    terms = 10 if x.dtype == np.float64 else 4
    s = small / (2 + small)  # log(1 + x) = 2 · atanh(s)
    series = polynomial(s * s, [2 / (2 * n + 1) for n in range(terms)])
    return where(is_small, s * series, op.Log(1 + x))


def _near_zero(x: Tensor) -> tuple[Tensor, Tensor]:
    """Where a series must take over, and x with zeros elsewhere.

    Formulas that cancel the rounding error of 1 + x are shorter, but TensorFlow's optimizer simplifies them away, and
    LiteRT's logarithm is too coarse for them.
    """
    is_small = abs(x) < 0.25
    return is_small, where(is_small, x, 0)


def softplus(x: Tensor) -> Tensor:
    _, size = sign_and_size(x)
    return where(x < 0, 0, x) + log1p(op.Exp(-size))


def tan(x: Tensor) -> Tensor:
    return op.Sin(x) / op.Cos(x)


def atan(x: Tensor) -> Tensor:
    """One step from float32's answer, which triples its digits."""
    x = where(abs(x) > 1e30, op.Sign(x) * 1e30, x)
    y = op.Atan(x.astype(np.float32)).astype(x.dtype)
    sin = op.Sin(y)
    cos = op.Cos(y)
    return y + (x * cos - sin) / (cos + x * sin)


def asin(x: Tensor) -> Tensor:
    return 2 * atan(x / (1 + op.Sqrt((1 - x) * (1 + x))))


def acos(x: Tensor) -> Tensor:
    return 2 * atan(op.Sqrt((1 - x) / (1 + x)))


def sinh(x: Tensor) -> Tensor:
    near = (expm1(x) - expm1(-x)) / 2
    return where(abs(x) < 20, near, op.Sign(x) * cosh(x))


def cosh(x: Tensor) -> Tensor:
    _, size = sign_and_size(x)
    root = op.Exp(size / 2)  # exp(x) overflows before cosh(x) does
    return root / 2 * root + 0.5 / root / root


def asinh(x: Tensor) -> Tensor:
    sign, size = sign_and_size(x)
    far = op.Log(size) + math.log(2)
    near = log1p(size + x * x / (1 + op.Sqrt(1 + x * x)))
    return sign * where(size > 1e8, far, near)


def acosh(x: Tensor) -> Tensor:
    far = op.Log(x) + math.log(2)
    near = log1p(x - 1 + op.Sqrt(x - 1) * op.Sqrt(x + 1))
    return where(x > 1e8, far, near)


def atanh(x: Tensor) -> Tensor:
    sign, size = sign_and_size(x)
    return sign * log1p(2 * size / (1 - size)) / 2


def erf(x: Tensor) -> Tensor:
    """1 - exp(-|x|·p), where p is smooth enough for a short polynomial. From 6 on, the result rounds to 1."""
    sign, size = sign_and_size(x)
    size = where(size > 6, 6, size)
    p = polynomial((2 * size - 3) / (size + 3), _erf_polynomial())
    return -sign * expm1(-size * (size + 2) * p)


@functools.cache
def _erf_polynomial() -> list[float]:
    def smooth(point: float) -> float:
        x = 3 * (point + 1) / (2 - point)
        log_erfc = math.log1p(-math.erf(x)) if x < 1 else math.log(math.erfc(x))
        return -log_erfc / x / (x + 2)

    return fitted_polynomial(smooth, degree=20)


def fitted_polynomial(function: Callable[[float], float], degree: int) -> list[float]:
    """The coefficients of one that is close to a smooth function from -1 to 1."""
    chebyshev = np.polynomial.chebyshev
    return chebyshev.cheb2poly(chebyshev.chebinterpolate(np.vectorize(function), degree)).tolist()


def atan2(y: Tensor, x: Tensor) -> Tensor:
    y_sign = where(has_sign_bit(y), constant(-1, y.dtype), 1)
    is_left = has_sign_bit(x)
    height = y * y_sign
    width = where(is_left, -x, x)
    is_steep = height > width
    smaller = where(is_steep, width, height)
    larger = where(is_steep, height, width)
    angle = op.Atan(smaller / larger)
    has_no_ratio = smaller.eq(larger) & (larger.eq(0) | op.IsInf(larger))
    angle = where(has_no_ratio, op.Sign(larger) * (math.pi / 4), angle)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    return where(is_left, math.pi - angle, angle) * y_sign


def has_sign_bit(x: Tensor) -> Tensor:
    """True for what is negative, and for -0."""
    return x + 1 / x < 0


def round_half_away(x: Tensor) -> Tensor:
    """C's `round`. Adding 0.5 first would carry the largest number below 0.5 up to 1."""
    whole = op.Floor(abs(x))
    return op.Sign(x) * (whole + (abs(x) - whole >= 0.5).astype(x.dtype))
