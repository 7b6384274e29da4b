"""Arithmetic, comparisons, logic and activations."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from graphport.exporter.tensorflow.ops import emit, tf
from graphport.exporter.tensorflow.registry import LATE_RULES, rule
from graphport.ir import Tensor, constant, dims, op, values
from graphport.ir.rules import op_set
from graphport.passes.decompose.arithmetic import known_bounds, safe_divisor, shifted_out
from graphport.passes.decompose.facts import is_size

_SAME_NAME = op_set(
    "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p Neg Reciprocal Relu Round Sigmoid "
    "Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh"
)
_UNARY = {name: name for name in _SAME_NAME} | {"BitwiseNot": "Invert", "IsNaN": "IsNan"}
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
    "Max": "Maximum",
    "Min": "Minimum",
    "Or": "LogicalOr",
    "StringConcat": "Add",
    "Sub": "Sub",
    "Xor": "NotEqual",
}

_MOST_RUNS = 5  # of neighboring axes that broadcast alike; TensorFlow's kernels take no more
_STEPS = op_set("Ceil Equal Floor Greater GreaterOrEqual Less LessOrEqual Round")
_PASSING = op_set("Add Clip Identity Max Min Mul Neg Reshape Sub Transpose Unsqueeze Where")
_REACH = 4  # how many nodes, and readers of each, are searched for a step


def _binary(op_type: str, x: Tensor, y: Tensor) -> Tensor:
    return emit(op_type, *_within_reach(x, y))


LATE_RULES.add({ours: functools.partial(emit, theirs) for ours, theirs in _UNARY.items()})
LATE_RULES.add({ours: functools.partial(_binary, theirs) for ours, theirs in _BINARY.items()})


def _within_reach(*operands: Tensor) -> Sequence[Tensor]:
    """The operands, broadcast in full beforehand if their pattern is too intricate for TensorFlow to do it."""
    if any(x.known_shape is None for x in operands) or _count_runs(operands) <= _MOST_RUNS:
        return operands
    rank = max(x.rank for x in operands)
    target = functools.reduce(tf.BroadcastArgs, [x.dims() for x in operands]).assume([rank])
    return [op.Expand(x, target) for x in operands]


def _count_runs(operands: Sequence[Tensor]) -> int:
    result = dims.broadcast(*(x.shape for x in operands))
    shapes = [(1,) * (len(result) - x.rank) + x.shape for x in operands]
    patterns = []
    for whole, *sizes in zip(result, *shapes):
        if whole != 1:
            patterns.append([None if size == whole else size for size in sizes])
    return len(list(itertools.groupby(patterns)))


@rule("Not")
def logical_not(x: Tensor) -> Tensor:
    """TensorFlow's optimizer would turn LogicalNot(a < b) into a >= b, which is not the same for NaN."""
    return tf.Equal(x, False)


@rule("Abs")
def absolute(x: Tensor) -> Tensor:
    if x.dtype.kind == "c":
        return tf.ComplexAbs(x, Tout=np.finfo(x.dtype).dtype).astype(x.dtype)
    return tf.Abs(x)


@rule("Mul")
def multiply(x: Tensor, y: Tensor) -> Tensor:
    """TensorFlow's optimizer takes a product with zeros for zeros, though NaN and infinity give NaN."""
    for factor, other in ((x, y), (y, x)):
        numbers = factor.known if factor.known_shape == () else factor.const
        if values.is_float(x.dtype) and numbers is not None and numbers.size and not numbers.any():
            infinities = np.copysign(np.inf, numbers.astype(np.float32))
            return _binary("DivNoNan", other, constant(infinities, x.dtype))
    return _binary("Mul", x, y)


@rule("Div")
def divide(outputs: Sequence[Tensor], x: Tensor, y: Tensor) -> Tensor:
    if x.dtype == np.int64 and is_size(x) and is_size(y):  # TensorFlow's TFLite converter divides no int64
        return _binary("Div", x.astype(np.int32), y.astype(np.int32)).astype(np.int64)
    if x.dtype.kind in "iu":
        return _binary("Div" if x.dtype == np.int32 else "TruncateDiv", x, y)
    # TensorFlow's optimizer turns RealDiv by a constant into a product. That last bit matters if it is then rounded.
    must_be_exact = y.known is not None and y.known.all() and _meets_a_step(outputs[0].value, _REACH)
    return _binary("DivNoNan" if must_be_exact else "RealDiv", x, y)


def _meets_a_step(value: ir.Value, depth: int) -> bool:
    for node, _ in itertools.islice(value.uses(), _REACH):
        result = node.outputs[0]
        is_truncation = node.op_type == "Cast" and result.dtype is not None and result.dtype.is_integer()
        if node.op_type in _STEPS or is_truncation:
            return True
        if node.op_type in _PASSING and depth and _meets_a_step(result, depth - 1):
            return True
    return False


@rule("Mod")
def modulo(x: Tensor, y: Tensor) -> Tensor:
    return _binary("FloorMod", x, safe_divisor(y))


@rule("Pow")
def power(x: Tensor, y: Tensor) -> Tensor:
    if y.known_shape == () and y.known == 2:
        return tf.Square(x)
    if x.dtype == np.uint64:
        return _binary("Pow", x.astype(np.int64), y.astype(np.int64)).astype(np.uint64)
    return _binary("Pow", x, y)


@rule("Where")
def select(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return tf.SelectV2(*_within_reach(condition, x, y))


@rule("BitShift")
def bit_shift(x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    shifted = _binary("RightShift" if direction == "RIGHT" else "LeftShift", x, count)
    return shifted_out(shifted, x, count, direction)


@rule("Clip")
def relu6(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor | None:
    return tf.Relu6(x) if known_bounds(low, high) == (0, 6) else None


@rule("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor | None:
    return tf.LeakyRelu(x, alpha=alpha) if 0 <= alpha <= 1 else None


@rule("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor | None:
    return tf.Elu(x) if alpha == 1 else None


@rule("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor | None:
    """Spelled as `tf.nn.gelu` was, which TensorFlow's optimizer and its TFLite converter both recognize."""
    if approximate != "none":
        return None
    return x * 0.5 * (op.Erf(x * math.sqrt(0.5)) + 1)
