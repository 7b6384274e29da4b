"""Arithmetic, comparisons, logic and activations."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphport.exporter.tensorflow.ops import emit, tf
from graphport.exporter.tensorflow.registry import PRIMITIVES, composite, primitive, setting
from graphport.ir import Tensor, constant, dims, full, op, values, where

_SAME_NAME = (
    "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Expm1 Log Log1p Neg Relu Sigmoid Sin Sinh Softplus Softsign "
    "Sqrt Tan Tanh"
)
_UNARY = {name: name for name in _SAME_NAME.split()} | {"BitwiseNot": "Invert", "Not": "LogicalNot"}
_BINARY = {
    "Add": "AddV2",
    "And": "LogicalAnd",
    "BitwiseAnd": "BitwiseAnd",
    "BitwiseOr": "BitwiseOr",
    "BitwiseXor": "BitwiseXor",
    "Equal": "Equal",
    "Greater": "Greater",
    "GreaterOrEqual": "GreaterEqual",
    "Less": "Less",
    "LessOrEqual": "LessEqual",
    "Mul": "Mul",
    "Or": "LogicalOr",
    "StringConcat": "Add",
    "Sub": "Sub",
    "Xor": "NotEqual",
}

_MOST_RUNS = 5  # of neighboring axes that broadcast alike; TensorFlow's kernels take no more
_STEPS = ("Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Round")
_PASSING = ("Add", "Clip", "Identity", "Max", "Min", "Mul", "Neg", "Reshape", "Sub", "Transpose", "Unsqueeze", "Where")


def binary(op_type: str, x: Tensor, y: Tensor) -> Tensor:
    return emit(op_type, *_within_reach(x, y))


def _within_reach(*operands: Tensor) -> Sequence[Tensor]:
    """The operands, broadcast in full beforehand if their pattern is too intricate for TensorFlow to do it."""
    shapes = [x.known_shape for x in operands]
    if None in shapes or max(x.rank for x in operands) <= _MOST_RUNS:
        return operands
    result = dims.broadcast(*(x.shape for x in operands))
    columns = zip(result[::-1], itertools.zip_longest(*(x.shape[::-1] for x in operands), fillvalue=1))
    patterns = [tuple(dim == whole or dim for dim in column) for whole, column in columns if whole != 1]
    if len(list(itertools.groupby(map(repr, patterns)))) <= _MOST_RUNS:
        return operands
    target = functools.reduce(tf.BroadcastArgs, [x.dims() for x in operands]).assume([len(result)])
    return [op.Expand(x, target) for x in operands]


PRIMITIVES.update({ours: functools.partial(emit, theirs) for ours, theirs in _UNARY.items()})
PRIMITIVES.update({ours: functools.partial(binary, theirs) for ours, theirs in _BINARY.items()})


def _of_floats(op_type: str, x: Tensor) -> Tensor:
    return emit(op_type, x) if values.is_float(x.dtype) else x


PRIMITIVES.update({name: functools.partial(_of_floats, name) for name in ("Ceil", "Floor", "Round")})


@primitive("Abs")
def absolute(x: Tensor) -> Tensor:
    if x.dtype.kind == "c":
        return tf.ComplexAbs(x, Tout=np.finfo(x.dtype).dtype).astype(x.dtype)
    return x if x.dtype.kind == "u" else tf.Abs(x)


@primitive("Sign")
def sign(x: Tensor) -> Tensor:
    return (x > 0).astype(x.dtype) if x.dtype.kind == "u" else tf.Sign(x)


@primitive("Reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return 1 / x if x.dtype.kind in "iu" else tf.Reciprocal(x)


@primitive("IsNaN")
def is_nan(x: Tensor) -> Tensor:
    return full(x.dims(), False, bool) if x.dtype.kind in "iub" else tf.IsNan(x)


@primitive("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    if x.dtype.kind in "iub" or not (detect_negative or detect_positive):
        return full(x.dims(), False, bool)
    if detect_negative and detect_positive:
        return tf.IsInf(x)
    return (x.astype(np.float32) if x.dtype.itemsize == 1 else x).eq(np.inf if detect_positive else -np.inf)


@primitive("Div")
def divide(outputs: Sequence[Tensor], x: Tensor, y: Tensor) -> Tensor:
    if x.dtype.kind in "iu":
        return binary("TruncateDiv", x, y)
    # TensorFlow's optimizer turns RealDiv by a constant into a product. That last bit matters if it is then rounded.
    exact = y.known is not None and y.known.all() and _meets_a_step(outputs[0].value, depth=4)
    return binary("DivNoNan" if exact else "RealDiv", x, y)


def _meets_a_step(value: ir.Value, depth: int) -> bool:
    for node in itertools.islice((use.node for use in value.uses()), 4):
        result = node.outputs[0]
        if node.op_type in _STEPS or (node.op_type == "Cast" and result.dtype and result.dtype.is_integer()):
            return True
        if node.op_type in _PASSING and depth and _meets_a_step(result, depth - 1):
            return True
    return False


@primitive("Mod")
def modulo(x: Tensor, y: Tensor, *, fmod: int = 0) -> Tensor:
    if fmod and values.is_float(x.dtype):  # TensorFlow's Mod has no gradient
        rest = binary("FloorMod", abs(x), abs(y))
        return where(x < 0, -rest, rest)
    if x.dtype.kind == "i":  # the lowest integer's remainder by -1 would trap
        y = where(y.eq(-1), 1, y)
    return binary("Mod" if fmod and x.dtype.kind != "u" else "FloorMod", x, y)


@primitive("Pow")
def power(x: Tensor, y: Tensor) -> Tensor:
    exponent = y.known
    if exponent is not None and exponent.ndim == 0 and exponent == 2:
        return tf.Square(x)
    if x.dtype.kind not in "iu":
        wide = np.result_type(x.dtype, np.float32) if y.dtype.kind in "iu" or y.dtype.itemsize > 2 else x.dtype
        return binary("Pow", x.astype(wide), y.astype(wide)).astype(x.dtype)
    if y.dtype.kind not in "iu":
        return binary("Pow", x.astype(np.float64), y.astype(np.float64)).astype(x.dtype)
    # TensorFlow refuses negative exponents; in ONNX the result is truncated.
    base = x.astype(np.int64)
    count = y.astype(np.int64)
    whole = binary("Pow", base, abs(count))
    return where((count < 0) & (abs(base) > 1), 0, whole).astype(x.dtype)


@primitive("Max")
def maximum(*xs: Tensor) -> Tensor:
    return xs[0] if len(xs) == 1 else binary("Maximum", *xs) if len(xs) == 2 else functools.reduce(op.Max, xs)


@primitive("Min")
def minimum(*xs: Tensor) -> Tensor:
    return xs[0] if len(xs) == 1 else binary("Minimum", *xs) if len(xs) == 2 else functools.reduce(op.Min, xs)


@composite("Sum")
def total(*xs: Tensor) -> Tensor:
    return functools.reduce(operator.add, xs)


@composite("Mean")
def mean(*xs: Tensor) -> Tensor:
    return total(*xs) / len(xs)


@primitive("Where")
def select(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return tf.SelectV2(*_within_reach(condition, x, y))


@primitive("BitShift")
def bit_shift(x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    """TensorFlow clamps the count to the width; ONNX then shifts every bit out."""
    right = direction == "RIGHT"
    shifted = binary("RightShift" if right else "LeftShift", x, y)
    fill = -(x < 0).astype(x.dtype) if right and x.dtype.kind == "i" else 0
    return where((y < 0) | (y >= 8 * x.dtype.itemsize), fill, shifted)


@primitive("Clip")
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    low, high = (None if bound is None else setting(bound).reshape() for bound in (low, high))
    if low is not None and high is not None and (low.const, high.const) == (0, 6):
        return tf.Relu6(x)
    x = x if low is None else op.Max(x, low)
    return x if high is None else op.Min(x, high)


@composite("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    if np.float32(alpha) == np.float32(1 / 6) and beta == 0.5:  # as Keras writes it, which TensorFlow fuses
        return op.Clip(x + 3, 0, 6) * (1 / 6)
    return op.Clip(x * alpha + beta, 0, 1)


@composite("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return x * op.HardSigmoid(x, alpha=1 / 6)


@primitive("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return tf.LeakyRelu(x, alpha=alpha) if 0 <= alpha <= 1 else where(x < 0, x * alpha, x)


def _exponential_unit(x: Tensor, alpha: float, scale: float = 1) -> Tensor:
    """The exponential never sees a positive value, whose overflow would put NaN into the gradient."""
    negative = where(x > 0, 0, x)
    return where(x > 0, x, alpha * tf.Expm1(negative if scale == 1 else negative / scale).assume(x.known_shape))


@primitive("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return tf.Elu(x) if alpha == 1 else _exponential_unit(x, alpha)


@primitive("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return _exponential_unit(x, alpha, alpha)


@primitive("Selu")
def selu(x: Tensor, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Tensor:
    return gamma * _exponential_unit(x, alpha)


@composite("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    wide: Any = x if values.is_float(x.dtype) else x.astype(np.float64)
    return where(wide < -lambd, wide + bias, where(wide > lambd, wide - bias, constant(0, wide.dtype))).astype(x.dtype)
