"""Elementwise arithmetic that the IR has no single op for, on every numeric type that it makes sense for."""

from __future__ import annotations

import functools
import operator

import numpy as np

from graphport.ir import Tensor, op, where
from graphport.ir.values import is_float
from graphport.maths import elementary
from graphport.maths.complex import conj, is_complex
from graphport.maths.signs import is_never_negative


def sum_of(*terms: Tensor) -> Tensor:
    return functools.reduce(operator.add, terms)


def mean_of(*terms: Tensor) -> Tensor:
    return sum_of(*terms) / len(terms)


def floor_div(x: Tensor, y: Tensor) -> Tensor:
    """The quotient, rounded down."""
    quotient = x / y
    if is_float(x.dtype):
        return op.Floor(quotient)
    if _is_size(x) and _is_size(y):
        return quotient
    # Integer division truncates, which is one too many where the exact quotient is negative.
    product = quotient * y
    if _is_size(y):
        return quotient - (product > x).astype(x.dtype)
    is_inexact = ~product.eq(x)
    is_negative = (x < 0) ^ (y < 0)
    return quotient - (is_inexact & is_negative).astype(x.dtype)


def truncate_div(x: Tensor, y: Tensor) -> Tensor:
    """The quotient, rounded toward 0."""
    quotient = x / y
    if not is_float(x.dtype):
        return quotient
    return where(quotient < 0, op.Ceil(quotient), op.Floor(quotient))


def floor_mod(x: Tensor, y: Tensor) -> Tensor:
    """The remainder that has the divisor's sign."""
    if not is_float(x.dtype):
        return x % y
    rest = op.Mod(x, y, fmod=1)
    signs_differ = op.Sign(rest) * op.Sign(y) < 0
    return where(signs_differ, rest + y, rest)


def truncate_mod(x: Tensor, y: Tensor) -> Tensor:
    """The remainder that has the dividend's sign."""
    if is_float(x.dtype):
        return op.Mod(x, y, fmod=1)
    return x - x / y * y


def clip(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The bounds broadcast. Where they cross, the lower one wins; in the IR's Clip, the upper one does."""
    if low.const is not None and high.const is not None and low.rank == high.rank == 0 and low.const <= high.const:
        return op.Clip(x, low, high)
    return op.Max(op.Min(x, high), low)


def round_half_even(x: Tensor) -> Tensor:
    return op.Round(x) if is_float(x.dtype) else x


def square(x: Tensor) -> Tensor:
    return x * x


def squared_difference(x: Tensor, y: Tensor) -> Tensor:
    difference = x - y
    return conj(difference) * difference


def rsqrt(x: Tensor) -> Tensor:
    return op.Reciprocal(op.Sqrt(x))


def expm1(x: Tensor) -> Tensor:
    return op.Exp(x) - 1 if is_complex(x) else elementary.expm1(x)


def log1p(x: Tensor) -> Tensor:
    return op.Log(1 + x) if is_complex(x) else elementary.log1p(x)


def log_add_exp(a: Tensor, b: Tensor) -> Tensor:
    """log(exp(a) + exp(b)), without overflow. On a tie, Max and Min would lose its curvature."""
    high = where(a > b, a, b)
    low = where(a > b, b, a)
    return where(op.IsInf(high), op.Max(a, b), high + elementary.log1p(op.Exp(low - high)))


def is_finite(x: Tensor) -> Tensor:
    return abs(x) < np.inf


def only_nans(x: Tensor) -> Tensor:
    """Zeros but for the NaNs, which subtracting it spreads to another tensor."""
    return where(op.IsNaN(x), np.array(np.nan, x.dtype), np.zeros((), x.dtype))


def divide_no_nan(x: Tensor, y: Tensor) -> Tensor:
    """0 where y is."""
    return where(y.eq(0), 0, x / y)


def multiply_no_nan(x: Tensor, y: Tensor) -> Tensor:
    """0 where y is, even if x is infinite or NaN."""
    return _zero_with(y, x * y)


def xdivy(x: Tensor, y: Tensor) -> Tensor:
    return _zero_with(x, x / y)


def xlogy(x: Tensor, y: Tensor) -> Tensor:
    return _zero_with(x, x * op.Log(y))


def xlog1py(x: Tensor, y: Tensor) -> Tensor:
    return _zero_with(x, x * log1p(y))


def cross(a: Tensor, b: Tensor) -> Tensor:
    """The cross products of the vectors along the last axis."""

    def rolled(x: Tensor, by: int) -> Tensor:
        return op.Gather(x, np.roll(np.arange(3), -by), axis=-1)

    return rolled(a, 1) * rolled(b, 2) - rolled(a, 2) * rolled(b, 1)


def _is_size(x: Tensor) -> bool:
    """Whether nothing is negative. How x was computed is not looked at, since that may have overflowed."""
    return is_never_negative(x, depth=0)


def _zero_with(x: Tensor, result: Tensor) -> Tensor:
    """0 wherever x is. A result that is 0 already stays, and so keeps its slope."""
    return where(x.eq(0) & ~result.eq(0), 0, result)
