"""Elementary functions in ops that onnxruntime has for every float type, accurate to a few units in the last place."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from graphport.ir import Tensor, op, where
from graphport.maths.polynomials import polynomial


def lerp(start: Tensor, end: Tensor, fraction: Tensor) -> Tensor:
    """Linear interpolation, in the form that is exact between equal values."""
    return start + (end - start) * fraction


def expm1(x: Tensor) -> Tensor:
    # Dividing by log(u) cancels the rounding error of u = exp(x), which is all there is of u - 1 for small x.
    u = op.Exp(x)
    return where(u.eq(1), x, where(abs(x) < 1, (u - 1) * x / op.Log(u), u - 1))


def log1p(x: Tensor) -> Tensor:
    u = 1 + x
    return where(u.eq(1), x, where(x < 1, op.Log(u) * (x / (u - 1)), op.Log(u)))


def softplus(x: Tensor) -> Tensor:
    return where(x > 0, x, 0) + log1p(op.Exp(-abs(x)))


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
    return where(abs(x) < 20, (expm1(x) - expm1(-x)) / 2, op.Sign(x) * cosh(x))


def cosh(x: Tensor) -> Tensor:
    root = op.Exp(abs(x) / 2)  # exp(x) overflows before cosh(x) does
    return root / 2 * root + 0.5 / root / root


def asinh(x: Tensor) -> Tensor:
    size = abs(x)
    far = op.Log(size) + math.log(2)
    near = log1p(size + x * x / (1 + op.Sqrt(1 + x * x)))
    return op.Sign(x) * where(size > 1e8, far, near)


def acosh(x: Tensor) -> Tensor:
    return where(x > 1e8, op.Log(x) + math.log(2), log1p(x - 1 + op.Sqrt(x - 1) * op.Sqrt(x + 1)))


def atanh(x: Tensor) -> Tensor:
    return op.Sign(x) * log1p(2 * abs(x) / (1 - abs(x))) / 2


def erf(x: Tensor) -> Tensor:
    """1 - exp(-|x|·p), where p is smooth enough for a short polynomial. From 6 on, the result rounds to 1."""
    size = where(abs(x) > 6, 6, abs(x))
    p = polynomial((2 * size - 3) / (size + 3), _erf_polynomial())
    return -op.Sign(x) * expm1(-size * (size + 2) * p)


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
    height = abs(y)
    width = abs(x)
    angle = where(height.eq(width), op.Sign(width) * (math.pi / 4), op.Atan(height / width))  # 0/0 and ∞/∞ too
    angle = where(has_sign_bit(x), math.pi - angle, angle)
    return angle * (1 - 2 * has_sign_bit(y).astype(y.dtype))


def has_sign_bit(x: Tensor) -> Tensor:
    """True for what is negative, and for -0."""
    return x + 1 / x < 0


def round_half_away(x: Tensor) -> Tensor:
    """C's `round`. Adding 0.5 first would carry the largest number below 0.5 up to 1."""
    whole = op.Floor(abs(x))
    return op.Sign(x) * (whole + (abs(x) - whole >= 0.5).astype(x.dtype))
