"""Elementwise operators, reductions and casts."""

import functools
import operator
from collections.abc import Callable

import numpy as np

from graphport.importer.tflite.driver import RULES, MaybeQuantized, Operation
from graphport.ir import Tensor, constant, op, weight, where, zeros_like
from graphport.maths import activations, arithmetic, elementary, normalization, quantization, reductions
from graphport.maths.axes import align_front, along, scalar
from graphport.maths.complex import imag, modulus, real
from graphport.maths.integers import Quantized

_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "ABS": op.Abs,
    "CEIL": op.Ceil,
    "COMPLEX_ABS": modulus,
    "COS": op.Cos,
    "ELU": op.Elu,
    "EXP": op.Exp,
    "FLOOR": op.Floor,
    "HARD_SWISH": op.HardSwish,
    "IMAG": imag,
    "LOG": op.Log,
    "LOGICAL_NOT": op.Not,
    "LOGISTIC": op.Sigmoid,
    "LOG_SOFTMAX": op.LogSoftmax,
    "NEG": op.Neg,
    "REAL": real,
    "RELU": op.Relu,
    "RELU6": activations.relu6,
    "RELU_0_TO_1": lambda x: op.Clip(x, 0, 1),
    "RELU_N1_TO_1": lambda x: op.Clip(x, -1, 1),
    "ROUND": arithmetic.round_half_even,
    "RSQRT": arithmetic.rsqrt,
    "SIGN": op.Sign,
    "SIN": op.Sin,
    "SQRT": op.Sqrt,
    "SQUARE": arithmetic.square,
    "TANH": op.Tanh,
    "ZEROS_LIKE": zeros_like,
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "ADD": operator.add,
    "ATAN2": elementary.atan2,
    "BITWISE_XOR": operator.xor,
    "DIV": operator.truediv,
    "EQUAL": op.Equal,
    "FLOOR_DIV": arithmetic.floor_div,
    "FLOOR_MOD": arithmetic.floor_mod,
    "GREATER": operator.gt,
    "GREATER_EQUAL": operator.ge,
    "LESS": operator.lt,
    "LESS_EQUAL": operator.le,
    "LOGICAL_AND": op.And,
    "LOGICAL_OR": op.Or,
    "MAXIMUM": op.Max,
    "MINIMUM": op.Min,
    "MUL": operator.mul,
    "NOT_EQUAL": lambda x, y: ~x.eq(y),
    "POW": op.Pow,
    "PRELU": op.PRelu,
    "SQUARED_DIFFERENCE": arithmetic.squared_difference,
    "SUB": operator.sub,
}
_REDUCTIONS = {
    "MEAN": reductions.mean,
    "REDUCE_ALL": reductions.all_true,
    "REDUCE_ANY": reductions.any_true,
    "REDUCE_MAX": reductions.maximum,
    "REDUCE_MIN": reductions.minimum,
    "REDUCE_PROD": reductions.product,
    "SUM": reductions.total,
}
_L2_EPSILON = 1e-6  # the least norm that is divided by


@RULES.on(*_UNARY)
def unary(x: Tensor, *, op_name: str) -> Tensor:
    return _UNARY[op_name](x)


@RULES.on(*_BINARY, ignores=["pot_scale_int16"])
def binary(x: Tensor, y: Tensor, *, op_name: str) -> Tensor:
    return _BINARY[op_name](x, y)


@RULES.on("ADD_N")
def add_n(*terms: Tensor) -> Tensor:
    return functools.reduce(operator.add, terms)


@RULES.on("SELECT")
def select(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """A vector chooses whole rows."""
    return where(align_front(condition, x), x, y)


@RULES.on("SELECT_V2")
def select_v2(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return where(condition, x, y)


@RULES.on("LEAKY_RELU")
def leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    return op.LeakyRelu(x, alpha=alpha)


@RULES.on("GELU")
def gelu(x: Tensor, *, approximate: bool) -> Tensor:
    return activations.gelu(x, approximate)


@RULES.on("SOFTMAX")
def softmax(x: Tensor, *, beta: float) -> Tensor:
    return op.Softmax(x if beta == 1 else x * beta, axis=-1)


@RULES.on("L2_NORMALIZATION")
def l2_normalization(x: Tensor) -> Tensor:
    return normalization.l2_normalize(x, [-1], _L2_EPSILON**2)


@RULES.on(*_REDUCTIONS)
def reduce(x: Tensor, axes: Tensor, *, keep_dims: bool, op_name: str) -> Tensor:
    if x.known_shape == ():
        return x
    return _REDUCTIONS[op_name](x, axes, keep_dims)


@RULES.on("ARG_MAX", "ARG_MIN", ignores=["output_type"])
def arg_extreme(x: Tensor, axis: Tensor, *, op_name: str) -> list[Tensor]:
    find = reductions.argmax if op_name == "ARG_MAX" else reductions.argmin
    return along(axis, x, lambda axis: find(x.astype(np.uint8) if x.dtype == np.bool_ else x, axis))


@RULES.on("CUMSUM")
def cumsum(x: Tensor, axis: Tensor, *, exclusive: bool, reverse: bool) -> Tensor:
    return op.CumSum(x, scalar(axis), exclusive=exclusive, reverse=reverse)


@RULES.on("CAST", ignores=["in_data_type", "out_data_type"])
def cast(x: Tensor, *, node: Operation) -> Tensor:
    return x.astype(np.dtype(node.results[0].dtype))


@RULES.on("QUANTIZE", "DENSIFY")
def same_values(x: Tensor) -> Tensor:
    """The driver quantizes every result, and constants are dense once they are read."""
    return x


@RULES.on("DEQUANTIZE")
def dequantize(x: MaybeQuantized, *, node: Operation) -> Tensor:
    if isinstance(x, Quantized):
        return x.real()
    if x.const is None and x.known is not None:  # a weight in half precision, which is trained and run in single
        return weight(node.outputs[0], x.known.astype(np.float32))
    return x.astype(np.float32)


@RULES.on("FAKE_QUANT")
def fake_quant(x: Tensor, *, min: float, max: float, num_bits: int, narrow_range: bool) -> Tensor:
    bounds = (constant(min, x.dtype), constant(max, x.dtype))
    return quantization.fake_quant(x, *bounds, bits=num_bits, narrow=narrow_range)
