"""Arithmetic, comparisons, logic and changes of type."""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from graphport.errors import Unsupported
from graphport.exporter.dtypes import wrapped_to_bits
from graphport.exporter.tflite.int8 import is_dequantized
from graphport.exporter.tflite.kernels import same_bits
from graphport.exporter.tflite.ops import again, carrier, emit, lite, narrow_source, operands_of, operator_of
from graphport.exporter.tflite.registry import LATE_RULES, rule
from graphport.exporter.tflite.rules.activations import takes_activation
from graphport.ir import Tensor, constant, op, values
from graphport.ir.own import DOMAIN
from graphport.maths import wrapping
from graphport.passes.decompose.arithmetic import safe_divisor

_SAME_TYPE = {
    "And": "LOGICAL_AND",
    "Ceil": "CEIL",
    "Cos": "COS",
    "Floor": "FLOOR",
    "Log": "LOG",
    "Mul": "MUL",
    "Neg": "NEG",
    "Not": "LOGICAL_NOT",
    "Or": "LOGICAL_OR",
    "Round": "ROUND",
    "Sin": "SIN",
    "Sqrt": "SQRT",
    "Sub": "SUB",
}
_COMPARISONS = {
    "Equal": "EQUAL",
    "Greater": "GREATER",
    "GreaterOrEqual": "GREATER_EQUAL",
    "Less": "LESS",
    "LessOrEqual": "LESS_EQUAL",
    "Xor": "NOT_EQUAL",
}
_DIVISION_ROUNDS = 4  # each finds some 22 more bits of a quotient

LATE_RULES.add({ours: functools.partial(emit, theirs) for ours, theirs in _SAME_TYPE.items()})
LATE_RULES.add({ours: functools.partial(emit, theirs, dtype=bool) for ours, theirs in _COMPARISONS.items()})


def nan_marks(x: Tensor) -> Tensor:
    """NaN where `x` is, and 0 elsewhere, by operators that the default delegate takes.

    Subtracting these mends the result of a kernel that lets NaN lose.
    """
    bounded: Tensor = lite.RELU6(x).assume(x.known_shape)
    return lite.MUL(bounded, constant(0.0)).assume(x.known_shape)


def may_hold_nan(x: Tensor) -> bool:
    if x.dtype != np.float32 or is_dequantized(x):
        return False
    return x.known is None or bool(np.isnan(x.known).any())


@rule("Add")
def add(x: Tensor, y: Tensor) -> Tensor:
    for product, bias in ((x, y), (y, x)):
        if operator_of(product) == "FULLY_CONNECTED" and takes_activation(product) and _is_bias(bias, product):
            inputs, weights, earlier = operands_of(product)
            if earlier is None:
                return again(product, [inputs, weights, constant(np.ravel(np.asarray(bias.known)))])
    return lite.ADD(x, y)


def _is_bias(b: Tensor, product: Tensor) -> bool:
    return b.known is not None and 0 < b.rank <= product.rank and b.known.size == b.shape[-1] == product.shape[-1]


def _extreme(operator: str, outputs: list[Tensor], x: Tensor, y: Tensor) -> Tensor:
    """The kernels keep a NaN only in their second operand."""
    if not may_hold_nan(y):
        return emit(operator, y, x)
    result = emit(operator, x, y).assume(outputs[0].known_shape)
    return result - nan_marks(x) if may_hold_nan(x) else result


LATE_RULES.add({"Max": functools.partial(_extreme, "MAXIMUM"), "Min": functools.partial(_extreme, "MINIMUM")})


@rule("Exp")
def exp(x: Tensor) -> Tensor:
    """The default delegate's exponential of NaN is 0."""
    y: Tensor = lite.EXP(x).assume(x.known_shape)
    return y - nan_marks(x) if may_hold_nan(x) else y


@rule("Abs")
def absolute(x: Tensor) -> Tensor:
    return lite.ABS(x) if x.dtype == np.float32 else op.Max(x, -x)


@rule("Sign")
def sign(x: Tensor) -> Tensor:
    return lite.SIGN(x) if x.dtype == np.float32 else op.Clip(x, -1, 1)


@rule("IsNaN")
def is_nan(x: Tensor) -> Tensor:
    return lite.NOT_EQUAL(x, x, dtype=bool)


@rule("Reciprocal")
def reciprocal_root(x: Tensor) -> Tensor | None:
    """As a normalization has it. The kernel is wrong for 0, which adding an epsilon to a variance never gives."""
    if operator_of(x) != "SQRT":
        return None
    (radicand,) = operands_of(x)
    terms = operands_of(radicand) if operator_of(radicand) == "ADD" else []
    has_epsilon = any(term.known is not None and (term.known > 0).all() for term in terms)
    return lite.RSQRT(radicand) if has_epsilon else None


@rule("Div")
def divide(x: Tensor, y: Tensor) -> Tensor:
    return _divide_int64(x, y) if x.dtype == np.int64 else lite.DIV(x, y)


def _divide_int64(x: Tensor, y: Tensor) -> Tensor:
    """No kernel divides these. Without its remainder `x` is a multiple of `y`, and float quotients close in on that."""
    rest = x - op.Mod(x, y, fmod=1)
    divisor = y.astype(np.float32)
    steps = []
    for _ in range(_DIVISION_ROUNDS):
        estimate = op.Clip(op.Round(rest.astype(np.float32) / divisor), -(2.0**62), 2.0**62)
        steps.append(estimate.astype(np.int64))
        rest = rest - steps[-1] * y
    return op.Sum(*steps)


@rule("Mod")
def modulo(x: Tensor, y: Tensor) -> Tensor:
    return lite.FLOOR_MOD(x, safe_divisor(y))


@rule("Pow")
def power(x: Tensor, y: Tensor) -> Tensor:
    if y.known_shape == () and y.known in (2, 3):  # the default delegate takes products, but no powers
        return x * x if y.known == 2 else x * x * x
    return lite.POW(x, y) if x.dtype == np.float32 else wrapping.power(x, y)


@rule(f"{DOMAIN}.atan2")
def atan2(y: Tensor, x: Tensor) -> Tensor | None:
    """The kernel does not broadcast."""
    if y.dtype != np.float32:
        return None
    return lite.ATAN2(y.expand(x.dims()), x.expand(y.dims()))


@rule("Atan")
def atan(x: Tensor) -> Tensor | None:
    return atan2(x, constant(1.0))


@rule("Asin")
def asin(x: Tensor) -> Tensor | None:
    return atan2(x, op.Sqrt((1 - x) * (1 + x)))


@rule("Acos")
def acos(x: Tensor) -> Tensor | None:
    return atan2(op.Sqrt((1 - x) * (1 + x)), x)


@rule("Where")
def select(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return lite.SELECT_V2(condition, x, y, dtype=x.dtype)


@rule("Cast", ignores=["round_mode", "saturate"])  # which are for types that are refused
def cast(x: Tensor, *, to: int) -> Tensor:
    kind = ir.DataType(to)
    target = kind.numpy()
    if kind == x.value.dtype:
        return x
    if kind.is_integer() and kind.bitwidth < 8:
        return wrapped_to_bits(x, kind)
    if carrier(kind) != target:
        raise Unsupported(f"LiteRT does not compute with {target}")
    if np.uint64 in (x.dtype, target):
        return _cast_uint64(x, kind)
    source = narrow_source(x)
    if source is not None:
        return source.astype(target)
    return lite.CAST(x, dtype=target)


def _cast_uint64(x: Tensor, kind: ir.DataType) -> Tensor:
    """By way of int64, which has the same bits."""
    if values.is_float(x.dtype) or kind.is_floating_point():
        raise Unsupported("LiteRT has no casts between uint64 and floats")
    if x.dtype == np.uint64:
        return same_bits(x, np.int64).astype(kind.numpy())
    return same_bits(x.astype(np.int64), np.uint64)


@rule("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    kind = ir.DataType(to)
    if carrier(kind) != kind.numpy() or carrier(values.data_type(x.dtype)) != x.dtype:
        raise Unsupported(f"LiteRT cannot read the bits of {x.dtype} as {kind.numpy()}")
    return same_bits(x, kind.numpy())
