"""Arithmetic, tests of numbers, and changes of type."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from graphport.ir import Tensor, full, op, values, where
from graphport.ir.rewrite import inputs_of
from graphport.maths import elementary
from graphport.maths.arithmetic import mean_of, sum_of
from graphport.maths.signs import is_never_negative
from graphport.passes.decompose.registry import DECOMPOSITIONS, decomposition, fixed, plain_form
from graphport.passes.patterns import made_by

DECOMPOSITIONS.add(
    {
        "Acosh": elementary.acosh,
        "Asinh": elementary.asinh,
        "Atanh": elementary.atanh,
        "Cosh": elementary.cosh,
        "Erf": elementary.erf,
        "Expm1": elementary.expm1,
        "Log1p": elementary.log1p,
        "Mean": mean_of,
        "Sinh": elementary.sinh,
        "Sum": sum_of,
        "Tan": elementary.tan,
    }
)


def _is_integer(x: Tensor) -> bool:
    return x.dtype.kind in "iu"


@plain_form("Max")
def maximum_of_two(*xs: Tensor) -> Tensor | None:
    return None if len(xs) == 2 else functools.reduce(op.Max, xs)


@plain_form("Min")
def minimum_of_two(*xs: Tensor) -> Tensor | None:
    return None if len(xs) == 2 else functools.reduce(op.Min, xs)


@decomposition("Clip")
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    if low is not None:
        x = op.Max(x, fixed(low).reshape())
    if high is not None:
        x = op.Min(x, fixed(high).reshape())
    return x


def known_bounds(low: Tensor | None, high: Tensor | None) -> tuple[float, float] | None:
    """The bounds of a Clip, if neither is computed."""
    lower = -np.inf if low is None else low.known
    upper = np.inf if high is None else high.known
    if lower is None or upper is None:
        return None
    return np.asarray(lower).item(), np.asarray(upper).item()


@plain_form("Ceil", "Floor", "Round")
def rounding_of_floats(x: Tensor) -> Tensor | None:
    return None if values.is_float(x.dtype) else x


@plain_form("Abs")
def abs_of_signed(x: Tensor) -> Tensor | None:
    return x if x.dtype.kind == "u" else None


@plain_form("Sign")
def sign_of_signed(x: Tensor) -> Tensor | None:
    return (x > 0).astype(x.dtype) if x.dtype.kind == "u" else None


@plain_form("Reciprocal")
def reciprocal_of_floats(x: Tensor) -> Tensor | None:
    return reciprocal(x) if _is_integer(x) else None


@decomposition("Reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


@plain_form("IsNaN")
def is_nan_of_floats(x: Tensor) -> Tensor | None:
    return full(x.dims(), False, bool) if x.dtype.kind in "iub" else None


@decomposition("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    if x.dtype.kind in "iub" or not (detect_negative or detect_positive):
        return full(x.dims(), False, bool)
    if x.dtype.itemsize == 1:
        x = x.astype(np.float32)
    if detect_negative and detect_positive:
        return abs(x).eq(np.inf)
    return x.eq(np.inf if detect_positive else -np.inf)


@plain_form("Mod")
def floored_modulo(x: Tensor, y: Tensor, *, fmod: int = 0) -> Tensor | None:
    """The result has the divisor's sign."""
    if not fmod:
        return None
    if x.dtype.kind == "u":
        return x % y
    if values.is_float(x.dtype):
        rest = abs(x) % abs(y)
        return where(x < 0, -rest, rest)
    rest = x % y
    has_wrong_sign = ~rest.eq(0) & ((x < 0) ^ (y < 0))
    return where(has_wrong_sign, rest - y, rest)


def safe_divisor(y: Tensor) -> Tensor:
    """For a remainder: that of the lowest integer by -1 would trap, and 1 gives the same."""
    if y.dtype.kind != "i" or is_never_negative(y, depth=0):
        return y
    return where(y.eq(-1), 1, y)


@plain_form("Pow")
def power_in_one_type(x: Tensor, y: Tensor) -> Tensor | None:
    """Both operands have one type, and an integer exponent is not negative."""
    if x.dtype == y.dtype and (not _is_integer(x) or is_never_negative(y)):
        return None
    if not _is_integer(x):
        dtype = x.dtype
        if _is_integer(y) or y.dtype.itemsize > 2:
            dtype = np.result_type(x.dtype, np.float32)
        return (x.astype(dtype) ** y.astype(dtype)).astype(x.dtype)
    if not _is_integer(y):
        return (x.astype(np.float64) ** y.astype(np.float64)).astype(x.dtype)
    base = x.astype(np.int64)
    exponent = y.astype(np.int64)
    is_fraction = (exponent < 0) & (abs(base) > 1)
    return where(is_fraction, 0, base ** abs(exponent)).astype(x.dtype)


@plain_form("Atan")
def atan_of_no_direction(outputs: Sequence[Tensor], slope: Tensor) -> Tensor | None:
    """PyTorch's exporter spells atan2(y, x) with Atan(y / x), which is NaN at the origin, where atan2 is 0.

    Models take the phase of empty STFT bins in this way, and only another runtime's rounding noise spares them.
    """
    operands = made_by(slope, "Div")
    if not operands or not _is_turned_where_negative(outputs[0], operands[1]):
        return None
    y, x = operands
    is_origin = x.eq(0) & y.eq(0)
    return op.Atan(op.Identity(y / where(is_origin, 1, x)))  # the Identity marks it as mended


def _is_turned_where_negative(angle: Tensor, x: Tensor) -> bool:
    """Whether a Where chooses between `angle` and something else by the sign of `x`."""
    conditions = [inputs_of(reader)[0] for reader, _ in angle.value.uses() if reader.op_type == "Where"]
    return any(x in made_by(condition, "Less", "Greater", "GreaterOrEqual") for condition in conditions)


def shifted_out(shifted: Tensor, x: Tensor, count: Tensor, direction: str) -> Tensor:
    """A BitShift's result, from one that is right only for counts within the width. Others shift every bit out."""
    is_beyond = (count < 0) | (count >= 8 * x.dtype.itemsize)
    if direction == "RIGHT" and x.dtype.kind == "i":
        return where(is_beyond, -(x < 0).astype(x.dtype), shifted)
    return where(is_beyond, 0, shifted)


@decomposition("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1) -> Tensor:
    return x if x.dtype == like.dtype else op.Cast(x, to=like.dtype, saturate=saturate)
