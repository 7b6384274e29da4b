"""Elementwise arithmetic, comparisons, logic and selection."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor, any_of, constant, dims, loop, ones_like, op, where
from graphport.ir.rules import op_set
from graphport.ir.values import is_float
from graphport.maths import elementary, special
from graphport.maths.axes import align_front
from graphport.maths.complex import conj, is_complex, modulus
from graphport.schemas.nd4j import squaredsubtract


def _zero_with(x: Tensor, result: Tensor) -> Tensor:
    """0 wherever x is. A result that is 0 already stays, and so keeps its slope."""
    return where(x.eq(0) & ~result.eq(0), 0, result)


def _log1p(x: Tensor) -> Tensor:
    return op.Log(1 + x) if is_complex(x) else elementary.log1p(x)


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
    "Add": lambda x, y: op.StringConcat(x, y) if x.dtype.kind == "O" else x + y,
    "Square": lambda x: x * x,
    "SquaredDifference": lambda x, y: conj(x - y) * (x - y) if is_complex(x) else squaredsubtract(x, y),
    "Rsqrt": lambda x: op.Reciprocal(op.Sqrt(x)),
    "Round": lambda x: op.Round(x) if is_float(x.dtype) else x,
    "Expm1": lambda x: op.Exp(x) - 1 if is_complex(x) else elementary.expm1(x),
    "Log1p": _log1p,
    "Atan2": special.atan2,
    "IsFinite": lambda x: abs(x) < np.inf,
    "DivNoNan": lambda x, y: where(y.eq(0), 0, x / y),
    "MulNoNan": lambda x, y: where(y.eq(0), 0, x * y),
    "Xdivy": lambda x, y: _zero_with(x, x / y),
    "Xlogy": lambda x, y: _zero_with(x, x * op.Log(y)),
    "Xlog1py": lambda x, y: _zero_with(x, x * _log1p(y)),
}


@tf_rule(*_ONE_TO_ONE)
def one_to_one(*inputs: Tensor, op_name: str) -> Tensor:
    return getattr(op, _ONE_TO_ONE[op_name])(*inputs)


@tf_rule(*_FORMULAS)
def formula(*inputs: Tensor, op_name: str) -> Tensor:
    return _FORMULAS[op_name](*inputs)


@tf_rule("AddN", "AccumulateNV2")
def add_n(terms: Sequence[Tensor]) -> Tensor:
    return functools.reduce(operator.add, terms)


@tf_rule("FloorDiv")
def floor_div(x: Tensor, y: Tensor) -> Tensor:
    quotient = x / y
    if is_float(x.dtype):
        return op.Floor(quotient)
    if never_negative(x) and never_negative(y):
        return quotient
    # ONNX truncates, which is one too many where the exact quotient is negative.
    product = quotient * y
    return quotient - (product > x if never_negative(y) else ~product.eq(x) & ((x < 0) ^ (y < 0))).astype(x.dtype)


@tf_rule("TruncateDiv")
def truncate_div(x: Tensor, y: Tensor) -> Tensor:
    quotient = x / y
    return where(quotient < 0, op.Ceil(quotient), op.Floor(quotient)) if is_float(x.dtype) else quotient


@tf_rule("FloorMod")
def floor_mod(x: Tensor, y: Tensor) -> Tensor:
    if not is_float(x.dtype):
        return x % y
    rest = op.Mod(x, y, fmod=1)
    return where(op.Sign(rest) * op.Sign(y) < 0, rest + y, rest)


@tf_rule("Mod", "TruncateMod")
def truncate_mod(x: Tensor, y: Tensor) -> Tensor:
    return op.Mod(x, y, fmod=1) if is_float(x.dtype) else x - x / y * y


@tf_rule("Pow")
def power(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype.kind not in "iu":
        return op.Pow(x, y)
    # onnxruntime raises integers as doubles, which neither holds 64 bits nor wraps around. So square and multiply.

    def step(_: Any, result: Tensor, base: Tensor, exponent: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        half = exponent / 2
        return any_of(half > 0), [result * (1 + (base - 1) * (exponent % 2)), base * base, half], []

    state = [ones_like(x * y), x, y]
    if y.const is None:
        return loop(step, state)[0]
    for _ in range(int(y.const.max(initial=0)).bit_length()):
        state = step(None, *state)[1]
    return state[0]


@tf_rule("ClipByValue")
def clip_by_value(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    if low.const is not None and high.const is not None and low.rank == high.rank == 0 and low.const <= high.const:
        return op.Clip(x, low, high)
    return op.Max(op.Min(x, high), low)  # where the bounds cross, ONNX's Clip gives the upper one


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
    return where(condition if condition.known_shape == () else align_front(condition, x), x, y)


@tf_rule("Cross")
def cross(a: Tensor, b: Tensor) -> Tensor:
    def rolled(x: Tensor, by: int) -> Tensor:
        return op.Gather(x, np.roll(np.arange(3), -by), axis=-1)

    return rolled(a, 1) * rolled(b, 2) - rolled(a, 2) * rolled(b, 1)


def never_negative(x: Tensor) -> bool:
    """Whether an integer tensor is known to hold nothing negative, as one of sizes is."""
    if x.const is not None:
        return bool((x.const >= 0).all())
    return x.dtype.kind == "u" or (
        x.items is not None and all(isinstance(item, str) or (item is not None and item >= 0) for item in x.items.flat)
    )
