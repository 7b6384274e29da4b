"""Elementwise arithmetic, comparisons, logic and selection."""

import functools
import operator
from collections.abc import Callable, Sequence

from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor, constant, dims, op, vector, where
from graphport.ir.rules import op_set
from graphport.maths import arithmetic, special
from graphport.maths.axes import align_front
from graphport.maths.checks import non_negative
from graphport.maths.complex import modulus
from graphport.maths.operands import checked_sizes

_SAME_NAME = op_set(
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseAnd BitwiseOr BitwiseXor Ceil Cos Cosh Div Erf Exp Floor Greater "
    "IsInf Less Log Mul Neg Reciprocal Sigmoid Sign Sin Sinh Sqrt Sub Tan Tanh"
)
_ONE_TO_ONE = {name: name for name in _SAME_NAME} | {
    "AddV2": "Add",
    "RealDiv": "Div",
    "Inv": "Reciprocal",
    "Maximum": "Max",
    "Minimum": "Min",
    "Rint": "Round",
    "IsNan": "IsNaN",
    "LessEqual": "LessOrEqual",
    "GreaterEqual": "GreaterOrEqual",
    "LogicalAnd": "And",
    "LogicalOr": "Or",
    "LogicalNot": "Not",
    "Invert": "BitwiseNot",
    "SelectV2": "Where",
}

_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "Atan2": special.atan2,
    "ClipByValue": arithmetic.clip,
    "DivNoNan": arithmetic.divide_no_nan,
    "Expm1": arithmetic.expm1,
    "FloorDiv": arithmetic.floor_div,
    "FloorMod": arithmetic.floor_mod,
    "IsFinite": arithmetic.is_finite,
    "Log1p": arithmetic.log1p,
    "Mod": arithmetic.truncate_mod,
    "MulNoNan": arithmetic.multiply_no_nan,
    "Round": arithmetic.round_half_even,
    "Rsqrt": arithmetic.rsqrt,
    "Square": arithmetic.square,
    "SquaredDifference": arithmetic.squared_difference,
    "TruncateDiv": arithmetic.truncate_div,
    "TruncateMod": arithmetic.truncate_mod,
    "Xdivy": arithmetic.xdivy,
    "Xlog1py": arithmetic.xlog1py,
    "Xlogy": arithmetic.xlogy,
}


@tf_rule(*_ONE_TO_ONE)
def one_to_one(*inputs: Tensor, op_name: str) -> Tensor:
    return getattr(op, _ONE_TO_ONE[op_name])(*inputs)


@tf_rule(*_FORMULAS)
def formula(*inputs: Tensor, op_name: str) -> Tensor:
    return _FORMULAS[op_name](*inputs)


@tf_rule("Add")
def add(x: Tensor, y: Tensor) -> Tensor:
    """Unlike AddV2, this joins strings too."""
    return op.StringConcat(x, y) if x.dtype.kind == "O" else x + y


@tf_rule("AddN", "AccumulateNV2")
def add_n(terms: Sequence[Tensor]) -> Tensor:
    first, *others = terms
    others = [checked_sizes(x, x.dims(), first.dims(), "the terms must have one shape") for x in others]
    return functools.reduce(operator.add, others, first)


@tf_rule("Pow")
def power(x: Tensor, y: Tensor) -> Tensor:
    if y.dtype.kind == "i":
        y = non_negative(y, "an integer exponent")
    return op.Pow(x, y)


@tf_rule("Cross")
def cross(a: Tensor, b: Tensor) -> Tensor:
    a = checked_sizes(a, a.dims(-1), vector(3), "the vectors must have 3 elements")
    b = checked_sizes(b, b.dims(), a.dims(), "the operands must have one shape")
    return arithmetic.cross(a, b)


@tf_rule("Equal", "NotEqual")
def equal(x: Tensor, y: Tensor, *, op_name: str, incompatible_shape_error: bool) -> Tensor:
    clash = not dims.may_broadcast(x.known_shape or (), y.known_shape or ())
    same = constant(False) if clash and not incompatible_shape_error else x.eq(y)
    return same if op_name == "Equal" else ~same


@tf_rule("ApproximateEqual")
def approximate_equal(x: Tensor, y: Tensor, *, tolerance: float) -> Tensor:
    return modulus(x - y) <= tolerance


@tf_rule("Select")
def select(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Unlike in SelectV2, a vector picks whole rows."""
    if condition.known_shape == ():
        return where(condition, x, y)
    if condition.known_shape is not None:
        rows = x.dims(0, condition.rank)
        condition = checked_sizes(condition, condition.dims(), rows, "the condition must have the choices' shape")
    condition = checked_sizes(condition, x.dims(), y.dims(), "the choices must have one shape")
    return where(align_front(condition, x), x, y)
