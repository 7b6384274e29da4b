"""StableHLO's elementwise operations. XLA defines them for every input, also where the IR's ops fail."""

from __future__ import annotations

import operator
from collections.abc import Callable

import ml_dtypes
import numpy as np

from graphport.errors import Unsupported
from graphport.ir import Tensor, constant, op, values, where, widened
from graphport.maths import arithmetic, bits, special, wrapping
from graphport.maths.complex import complex_of, imag, is_complex, modulus, real
from graphport.maths.elementary import round_half_away
from graphport.maths.hlo.reductions import Monoid

_FLOAT_TYPES = {(5, 10): np.float16, (8, 7): ml_dtypes.bfloat16, (8, 23): np.float32, (11, 52): np.float64}


def convert(x: Tensor, dtype: np.dtype) -> Tensor:
    """Floats that an integer type cannot hold become its limits, and NaN becomes 0."""
    if is_complex(x) and dtype.kind != "c":
        x = real(x)
    if not values.is_float(x.dtype) or dtype.kind not in "iu":
        return x.astype(dtype)
    limits = np.iinfo(dtype)
    x = widened(x)
    is_too_large = x >= float(limits.max + 1)
    held = where(x > float(limits.min), x, float(limits.min))
    castable = where(is_too_large | op.IsNaN(x), 0, held)
    return where(is_too_large, limits.max, castable.astype(dtype))


def divide(x: Tensor, y: Tensor) -> Tensor:
    """An integer over 0 has all of its bits set."""
    if not _may_trap(y):
        return x / y
    quotient = x / _harmless(y)
    if y.dtype.kind == "i":
        quotient = where(y.eq(-1), -x, quotient)
    return where(y.eq(0), ~np.zeros((), y.dtype), quotient)


def remainder(x: Tensor, y: Tensor) -> Tensor:
    """It has the sign of x. An integer divided by 0 remains whole."""
    if not _may_trap(y):
        return arithmetic.truncate_mod(x, y)
    return where(y.eq(0), x, arithmetic.truncate_mod(x, _harmless(y)))


def power(x: Tensor, y: Tensor) -> Tensor:
    """An integer to a negative power is rounded toward 0."""
    if x.dtype.kind not in "iu":
        return op.Pow(x, y)
    if x.dtype.kind == "u":
        return wrapping.power(x, y)
    return where((y < 0) & ~abs(x).eq(1), 0, wrapping.power(x, abs(y)))


def maximum(x: Tensor, y: Tensor) -> Tensor:
    if x.rank == 0 and Monoid.MAX.is_neutral(x):
        return y
    is_relu = values.is_float(x.dtype) and y.const is not None and y.rank == 0 and y.const == 0
    return op.Relu(x) if is_relu else Monoid.MAX.combine(x, y)


def clamp(low: Tensor, x: Tensor, high: Tensor) -> Tensor:
    return op.Min(op.Max(x, low), high)


def cbrt(x: Tensor) -> Tensor:
    return op.Sign(x) * abs(x) ** (1 / 3)


def shift_left(x: Tensor, distance: Tensor) -> Tensor:
    is_within, distance = _within_width(distance)
    return _or_zero(is_within, bits.shift_left(x, distance))


def shift_right_logical(x: Tensor, distance: Tensor) -> Tensor:
    is_within, distance = _within_width(distance)
    return _or_zero(is_within, bits.shift_right(_as_kind(x, "u"), distance).astype(x.dtype))


def shift_right_arithmetic(x: Tensor, distance: Tensor) -> Tensor:
    _, distance = _within_width(distance)
    return bits.shift_right(_as_kind(x, "i"), distance).astype(x.dtype)


def count_leading_zeros(x: Tensor) -> Tensor:
    width = 8 * x.dtype.itemsize
    powers = constant([2**bit for bit in range(width)], f"u{x.dtype.itemsize}")
    return (_as_kind(x, "u").unsqueeze(-1) < powers).astype(np.int32).sum(-1).astype(x.dtype)


def reduce_precision(x: Tensor, exponent_bits: int, mantissa_bits: int) -> Tensor:
    dtype = _FLOAT_TYPES.get((exponent_bits, mantissa_bits))
    if dtype is None:
        raise Unsupported(f"no float type has {exponent_bits} bits of exponent and {mantissa_bits} of mantissa")
    rounded = x.astype(dtype).astype(x.dtype)
    if exponent_bits >= ml_dtypes.finfo(x.dtype).nexp:
        return rounded
    return where(abs(rounded) < float(ml_dtypes.finfo(dtype).tiny), 0, rounded)  # it has no subnormal numbers


def _may_trap(divisor: Tensor) -> bool:
    """Processors stop at an integer over 0, and at the lowest one over -1."""
    return divisor.dtype.kind in "iu" and (divisor.const is None or bool((divisor.const < 1).any()))


def _harmless(divisor: Tensor) -> Tensor:
    traps = divisor.eq(0)
    if divisor.dtype.kind == "i":
        traps |= divisor.eq(-1)
    return where(traps, 1, divisor)


def _within_width(distance: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each distance leaves any bits, and the distances with one less than the width for those that do not."""
    last = 8 * distance.dtype.itemsize - 1
    is_within = _as_kind(distance, "u") <= last
    return is_within, where(is_within, distance, last)


def _or_zero(is_kept: Tensor, x: Tensor) -> Tensor:
    return x if is_kept.const is not None and is_kept.const.all() else where(is_kept, x, 0)


def _as_kind(x: Tensor, kind: str) -> Tensor:
    return x.astype(f"{kind}{x.dtype.itemsize}")


# By the name of the operation. These take no attributes.
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "abs": modulus,
    "add": Monoid.ADD.combine,
    "and": operator.and_,
    "atan2": special.atan2,
    "cbrt": cbrt,
    "ceil": op.Ceil,
    "clamp": clamp,
    "complex": complex_of,
    "cosine": op.Cos,
    "count_leading_zeros": count_leading_zeros,
    "divide": divide,
    "exponential": op.Exp,
    "exponential_minus_one": arithmetic.expm1,
    "floor": op.Floor,
    "imag": imag,
    "is_finite": arithmetic.is_finite,
    "log": op.Log,
    "log_plus_one": arithmetic.log1p,
    "logistic": op.Sigmoid,
    "maximum": maximum,
    "minimum": Monoid.MIN.combine,
    "multiply": Monoid.MUL.combine,
    "negate": operator.neg,
    "not": operator.invert,
    "or": operator.or_,
    "power": power,
    "real": real,
    "remainder": remainder,
    "round_nearest_afz": round_half_away,
    "round_nearest_even": op.Round,
    "rsqrt": arithmetic.rsqrt,
    "select": where,
    "shift_left": shift_left,
    "shift_right_arithmetic": shift_right_arithmetic,
    "shift_right_logical": shift_right_logical,
    "sign": op.Sign,
    "sine": op.Sin,
    "sqrt": op.Sqrt,
    "subtract": operator.sub,
    "tan": op.Tan,
    "tanh": op.Tanh,
    "xor": operator.xor,
}

COMPARISONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "EQ": Tensor.eq,
    "NE": lambda x, y: ~x.eq(y),
    "GE": operator.ge,
    "GT": operator.gt,
    "LE": operator.le,
    "LT": operator.lt,
}
