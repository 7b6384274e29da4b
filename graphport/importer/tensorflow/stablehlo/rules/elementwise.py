"""Elementwise operations."""

import operator
from collections.abc import Callable, Sequence

from graphport.importer.tensorflow.stablehlo.program import TensorType
from graphport.importer.tensorflow.stablehlo.registry import CALL_ATTRIBUTES, ELEMENTWISE, RULES
from graphport.ir import Tensor, op, where
from graphport.ir.values import is_float
from graphport.maths import arithmetic, bits, special
from graphport.maths.complex import complex_of, imag, modulus, real
from graphport.maths.elementary import round_half_away
from graphport.maths.hlo import elementwise
from graphport.maths.hlo.reductions import Monoid, total_order

Function = Callable[..., Tensor]

_FUNCTIONS: dict[str, Function] = {
    "abs": modulus,
    "add": Monoid.ADD.combine,
    "and": operator.and_,
    "atan2": special.atan2,
    "cbrt": elementwise.cbrt,
    "ceil": op.Ceil,
    "complex": complex_of,
    "cosine": op.Cos,
    "count_leading_zeros": elementwise.count_leading_zeros,
    "divide": elementwise.divide,
    "exponential": op.Exp,
    "exponential_minus_one": arithmetic.expm1,
    "floor": op.Floor,
    "imag": imag,
    "is_finite": arithmetic.is_finite,
    "log": op.Log,
    "log_plus_one": arithmetic.log1p,
    "logistic": op.Sigmoid,
    "minimum": Monoid.MIN.combine,
    "multiply": Monoid.MUL.combine,
    "negate": operator.neg,
    "not": operator.invert,
    "or": operator.or_,
    "power": elementwise.power,
    "real": real,
    "remainder": elementwise.remainder,
    "round_nearest_afz": round_half_away,
    "round_nearest_even": op.Round,
    "rsqrt": arithmetic.rsqrt,
    "select": where,
    "shift_left": elementwise.shift_left,
    "shift_right_arithmetic": elementwise.shift_right_arithmetic,
    "shift_right_logical": elementwise.shift_right_logical,
    "sign": op.Sign,
    "sine": op.Sin,
    "sqrt": op.Sqrt,
    "subtract": operator.sub,
    "tan": op.Tan,
    "tanh": op.Tanh,
    "xor": operator.xor,
}

# Composites and custom calls for which the IR has an op of its own.
_NAMED: dict[str, Function] = {
    "@chlo.erf": op.Erf,
    "@mhlo.erf": op.Erf,
    "@mhlo.tan": op.Tan,
}

_COMPARISONS: dict[str, Function] = {
    "EQ": Tensor.eq,
    "NE": lambda x, y: ~x.eq(y),
    "GE": operator.ge,
    "GT": operator.gt,
    "LE": operator.le,
    "LT": operator.lt,
}


def _without_attributes(function: Function) -> Function:
    def rule(*operands: Tensor) -> Tensor:
        return function(*operands)

    return rule


ELEMENTWISE.add({name: _without_attributes(function) for name, function in _FUNCTIONS.items()})
ELEMENTWISE.add(
    {name: _without_attributes(function) for name, function in _NAMED.items()},
    ignores=(*CALL_ATTRIBUTES, "decomposition", "name", "version"),
)


@ELEMENTWISE.on("maximum")
def maximum(x: Tensor, y: Tensor) -> Tensor:
    if x.rank == 0 and Monoid.MAX.is_neutral(x):
        return y
    is_relu = is_float(x.dtype) and y.const is not None and y.rank == 0 and y.const == 0
    return op.Relu(x) if is_relu else Monoid.MAX.combine(x, y)


@ELEMENTWISE.on("clamp")
def clamp(low: Tensor, x: Tensor, high: Tensor) -> Tensor:
    return op.Min(op.Max(x, low), high)


@ELEMENTWISE.on("compare")
def compare(x: Tensor, y: Tensor, *, comparison_direction: str, compare_type: str = "") -> Tensor:
    if compare_type == "TOTALORDER" or x.dtype == bool:
        x = total_order(x)
        y = total_order(y)
    return _COMPARISONS[comparison_direction](x, y)


@ELEMENTWISE.on("convert")
def convert(x: Tensor, *, types: Sequence[TensorType]) -> Tensor:
    return elementwise.convert(x, types[0].dtype)


@ELEMENTWISE.on("popcnt")
def popcnt(x: Tensor) -> Tensor:
    return bits.population_count(x).astype(x.dtype)


@ELEMENTWISE.on("reduce_precision")
def reduce_precision(x: Tensor, *, exponent_bits: int, mantissa_bits: int) -> Tensor:
    return elementwise.reduce_precision(x, exponent_bits, mantissa_bits)


@RULES.on("bitcast_convert")
def bitcast_convert(x: Tensor, *, types: Sequence[TensorType]) -> Tensor:
    return bits.bitcast(x, types[0].dtype)
