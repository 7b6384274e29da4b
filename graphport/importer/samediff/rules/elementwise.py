"""Arithmetic, comparisons and activations."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import numpy as np

from graphport.errors import Unsupported
from graphport.importer.samediff.driver import RULES, Floats, Ints, padded
from graphport.ir import Array, Tensor, constant, dims, op, values, where
from graphport.maths import activations, arithmetic, nd4j, special
from graphport.maths.axes import align_front
from graphport.maths.checks import checked
from graphport.maths.elementary import round_half_away
from graphport.schemas import nd4j as own

Unary = Callable[[Tensor], Tensor]
Binary = Callable[[Tensor, Tensor], Tensor]


def _floor_div(x: Tensor, y: Tensor) -> Tensor:
    """Despite the name, ND4J's kernel may round a quotient of integers toward 0. So the two ways must agree."""
    floored = arithmetic.floor_div(x, y)
    if x.dtype.kind != "i":
        return floored
    is_certain = floored.eq(arithmetic.truncate_div(x, y))
    return checked(floored, is_certain, "ND4J's floordiv of integers is not reliable for a negative, inexact quotient")


def _truncate_div(x: Tensor, y: Tensor) -> Tensor:
    """ND4J truncates the operands too, to 32-bit integers."""
    return (x.astype(np.int32) / y.astype(np.int32)).astype(x.dtype)


def _reciprocal(x: Tensor) -> Tensor:
    return op.Reciprocal(x) if values.is_float(x.dtype) else 1 / x


_ON_FLOATS: dict[str, Unary] = {
    "acos": op.Acos,
    "acosh": op.Acosh,
    "asin": op.Asin,
    "asinh": op.Asinh,
    "atan": op.Atan,
    "atanh": op.Atanh,
    "cos": op.Cos,
    "cosh": op.Cosh,
    "digamma": special.digamma,
    "erf": op.Erf,
    "erfc": special.erfc,
    "exp": op.Exp,
    "expm1": arithmetic.expm1,
    "gelu": nd4j.sigmoid_gelu,
    "hard_sigmoid": lambda x: activations.hard_sigmoid(x, slope=0.2),
    "hardtanh": lambda x: op.Clip(x, -1, 1),
    "lgamma": special.lgamma,
    "log": op.Log,
    "log1p": arithmetic.log1p,
    "logsigmoid": activations.log_sigmoid,
    "mish": nd4j.mish,
    "precise_gelu": nd4j.precise_gelu,
    "rational_tanh": nd4j.rational_tanh,
    "rectified_tanh": nd4j.rectified_tanh,
    "rint": op.Round,
    "rsqrt": arithmetic.rsqrt,
    "selu": activations.selu,
    "sigmoid": op.Sigmoid,
    "sin": op.Sin,
    "sinh": op.Sinh,
    "softplus": op.Softplus,
    "softsign": op.Softsign,
    "sqrt": op.Sqrt,
    "swish": activations.swish,
    "tan": op.Tan,
    "tanh": op.Tanh,
}
_UNARY: dict[str, Unary] = {
    "abs": abs,
    "boolean_not": lambda x: ~x.astype(bool),
    "bool_not": lambda x: ~x.astype(bool),
    "ceil": op.Ceil,
    "cube": own.cube,
    "cubederivative": own.cubederivative,
    "floor": op.Floor,
    "isfinite": arithmetic.is_finite,
    "isinf": op.IsInf,
    "isnan": op.IsNaN,
    "neg": operator.neg,
    "oneminus": lambda x: 1 - x,
    "Reciprocal": _reciprocal,
    "reciprocal": _reciprocal,
    "round": round_half_away,
    "sign": op.Sign,
    "square": arithmetic.square,
}
_BINARY: dict[str, Binary] = {
    "add": operator.add,
    "divide": operator.truediv,
    "divide_no_nan": arithmetic.divide_no_nan,
    "floordiv": _floor_div,
    "floormod": arithmetic.floor_mod,
    "maximum": op.Max,
    "minimum": op.Min,
    "multiply": operator.mul,
    "Pow": operator.pow,
    "realdiv": operator.truediv,
    "reversedivide": lambda x, y: y / x,
    "reversesubtract": lambda x, y: y - x,
    "squaredsubtract": own.squaredsubtract,
    "subtract": operator.sub,
    "tf_atan2": special.atan2,
    "truncatediv": _truncate_div,
}
_COMPARING: dict[str, Binary] = {
    "equals": Tensor.eq,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "less": operator.lt,
    "less_equal": operator.le,
    "not_equals": lambda x, y: ~x.eq(y),
}
_LOGICAL: dict[str, Binary] = {"boolean_and": operator.and_, "boolean_or": operator.or_, "boolean_xor": operator.xor}
# Their second operand is part of the node.
_WITH_SCALAR: dict[str, Binary] = {
    "add_scalar": operator.add,
    "div_scalar": operator.truediv,
    "equals_scalar": _COMPARING["equals"],
    "greaterthan_scalar": operator.gt,
    "greaterthanorequal_scalar": operator.ge,
    "leakyrelu": lambda x, slope: where(x < 0, x * slope, x),
    "lessthan_scalar": operator.lt,
    "lessthanorequal_scalar": operator.le,
    "mul_scalar": operator.mul,
    "notequals_scalar": _COMPARING["not_equals"],
    "pow": operator.pow,
    "rdiv_scalar": _BINARY["reversedivide"],
    "relu": lambda x, floor: op.Relu(x) if floor.const == 0 else op.Max(x, floor),
    "relu6": lambda x, floor: op.Clip(x, floor, 6),
    "rsub_scalar": _BINARY["reversesubtract"],
    "scalar_max": op.Max,
    "scalar_min": op.Min,
    "step": lambda x, threshold: (x > threshold).astype(x.dtype),
    "sub_scalar": operator.sub,
}


def as_float(x: Tensor, dtype: np.dtype | None) -> Tensor:
    """ND4J's float ops take integers too. `dtype` is what the file says of the result."""
    if values.is_float(x.dtype):
        return x
    return x.astype(dtype if dtype is not None and values.is_float(dtype) else np.float32)


@RULES.on(*_ON_FLOATS)
def on_floats(x: Tensor, *, op_name: str, dtype: np.dtype | None) -> Tensor:
    return _ON_FLOATS[op_name](as_float(x, dtype))


@RULES.on(*_UNARY)
def unary(x: Tensor, *, op_name: str) -> Tensor:
    return _UNARY[op_name](x)


@RULES.on(*_BINARY)
def binary(x: Tensor, y: Tensor, *, op_name: str, dtype: np.dtype | None) -> Tensor:
    if x.dtype != y.dtype:
        common = dtype or np.promote_types(x.dtype, y.dtype)
        return _BINARY[op_name](x.astype(common), y.astype(common))
    return _BINARY[op_name](x, y)


@RULES.on(*_COMPARING)
def compare(x: Tensor, y: Tensor, *, op_name: str) -> Tensor:
    common = np.promote_types(x.dtype, y.dtype)
    return _COMPARING[op_name](x.astype(common), y.astype(common))


@RULES.on(*_LOGICAL)
def logical(x: Tensor, y: Tensor, *, op_name: str) -> Tensor:
    if x.dtype != bool or y.dtype != bool:
        raise Unsupported("its operands are not booleans, and ND4J would combine them bit by bit")
    return _LOGICAL[op_name](x, y)


@RULES.on(*_WITH_SCALAR, ignores=["floats"])  # which repeat the scalar
def with_scalar(x: Tensor, *, op_name: str, scalar: Array) -> Tensor:
    return _WITH_SCALAR[op_name](x, constant(scalar.reshape(()).astype(x.dtype)))


@RULES.on("mergeadd", "mergesum", "add_n", "accumulate_n")
def add_all(*tensors: Tensor) -> Tensor:
    return functools.reduce(operator.add, tensors)


@RULES.on("mergeavg")
def average_all(*tensors: Tensor) -> Tensor:
    return add_all(*tensors) / len(tensors)


@RULES.on("mergemax")
def largest_of_all(*tensors: Tensor) -> Tensor:
    return op.Max(*tensors)


@RULES.on("elu")
def elu(x: Tensor, *, floats: Floats = ()) -> Tensor:
    [alpha] = padded(floats, 1.0)
    return op.Elu(x, alpha=alpha)


@RULES.on("thresholdedrelu")
def thresholded_relu(x: Tensor, *, floats: Floats = ()) -> Tensor:
    return activations.thresholded(x, *padded(floats, 0.0))


@RULES.on("prelu")
def prelu(x: Tensor, slopes: Tensor, *, ints: Ints = ()) -> Tensor:
    """`ints` are the axes that share a slope. Counted from the end, the last is 0 and not -1."""
    shared = {axis if axis > 0 else axis + x.rank - 1 for axis in ints}
    return op.PRelu(x, slopes.reshape([1 if axis in shared else x.dim(axis) for axis in range(1, x.rank)]))


@RULES.on("softmax", "log_softmax")
def softmax(x: Tensor, *, op_name: str, ints: Ints = ()) -> Tensor:
    return activations.over_axes("Softmax" if op_name == "softmax" else "LogSoftmax", x, padded(ints, -1))


@RULES.on("clipbyvalue", "ClipByValue")
def clip(x: Tensor, *bounds: Tensor, floats: Floats = ()) -> Tensor:
    low, high = bounds or [constant(bound, x.dtype) for bound in floats]
    return arithmetic.clip(x, low, high)


@RULES.on("select")
def select(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Conditions that have another shape than x pick its rows, even if they are a row or a column."""
    if condition.known_shape and not dims.may_equal(condition.shape, x.shape):
        condition = align_front(condition.reshape(-1), x)
    return where(condition.astype(bool), x, y)


@RULES.on("cast", ignores=["ints"])  # whose numbering of types has changed
def cast(x: Tensor, *, dtype: np.dtype) -> Tensor:
    return x.astype(dtype.type)


@RULES.on("assign")
def assign(target: Tensor, source: Tensor) -> Tensor:
    return source.astype(target.dtype).expand(target.dims())


@RULES.on("cube_bp")
def cube_bp(x: Tensor, g: Tensor) -> Tensor:
    return own.cube_bp(x, g)


@RULES.on("squaredsubtract_bp")
def squaredsubtract_bp(x: Tensor, y: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    return own.squaredsubtract_bp(x, y, g)


@RULES.on("gradientbackwards")
def gradientbackwards(*inputs: Tensor) -> Tensor:
    return own.gradientbackwards(*inputs)
