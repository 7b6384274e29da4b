"""Elementwise functions. A row names Keras's op, then TensorFlow's functions, which compute the same."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from graphport.errors import InvalidModel
from graphport.importer.keras import activations
from graphport.importer.keras.promotion import Operand, as_float, as_tensor, promoted
from graphport.importer.keras.registry import enter_rows, rule
from graphport.importer.keras.values import dtype_named
from graphport.ir import Tensor, op, where
from graphport.ir.values import is_float
from graphport.maths import activations as maths
from graphport.maths import arithmetic, bits, elementary, special
from graphport.maths import complex as complex_numbers
from graphport.maths.hlo.elementwise import cbrt
from graphport.maths.indexing import argwhere
from graphport.schemas.nd4j import stop_gradient

Unary = Callable[[Tensor], Tensor]
Binary = Callable[[Tensor, Tensor], Tensor]


def _unary(function: Unary) -> Unary:
    return lambda x: function(as_tensor(x))


def _of_floats(function: Unary) -> Unary:
    return lambda x: function(as_float(x))


def _binary(function: Binary) -> Binary:
    return lambda x, y: function(*promoted(x, y))


def _of_two_floats(function: Binary) -> Binary:
    return lambda x, y: function(*map(as_float, promoted(x, y)))


def _logical(function: Binary) -> Binary:
    return lambda x, y: function(as_tensor(x).astype(bool), as_tensor(y).astype(bool))


def _truncate(x: Tensor) -> Tensor:
    return x if x.dtype.kind in "iu" else where(x < 0, op.Ceil(x), op.Floor(x))


def _without_gradient(x: Tensor) -> Tensor:
    return stop_gradient(x) if is_float(x.dtype) else x


def _true_divide(x: Tensor, y: Tensor) -> Tensor:
    """TensorFlow divides wide integers as doubles."""
    if x.dtype.kind not in "iu":
        return x / y
    dtype = np.float64 if x.dtype.itemsize >= 4 else np.float32
    return x.astype(dtype) / y.astype(dtype)


def _add(x: Tensor, y: Tensor) -> Tensor:
    return x | y if x.dtype == np.bool_ else x + y


def _multiply(x: Tensor, y: Tensor) -> Tensor:
    return x & y if x.dtype == np.bool_ else x * y


enter_rows(
    {
        "Absolute Abs math.abs": complex_numbers.modulus,
        "Negative math.negative": operator.neg,
        "Sign math.sign": op.Sign,
        "Square math.square": arithmetic.square,
        "Trunc": _truncate,
        "math.round math.rint": arithmetic.round_half_even,
        "Real math.real": complex_numbers.real,
        "Imag math.imag": complex_numbers.imag,
        "Conj Conjugate math.conj": complex_numbers.conj,
        "BitwiseInvert BitwiseNot bitwise.invert": operator.invert,
        "LogicalNot math.logical_not": lambda x: ~x.astype(bool),
        "Copy identity": lambda x: x,
        "StopGradient stop_gradient": _without_gradient,
    },
    _unary,
)
enter_rows(
    {
        "Fabs": abs,
        "Sqrt math.sqrt": op.Sqrt,
        "Rsqrt math.rsqrt": arithmetic.rsqrt,
        "Cbrt": cbrt,
        "Reciprocal math.reciprocal": op.Reciprocal,
        "Exp math.exp": op.Exp,
        "Exp2": lambda x: 2**x,
        "Expm1 math.expm1": arithmetic.expm1,
        "Log math.log": op.Log,
        "Log2": lambda x: op.Log(x) / math.log(2),
        "Log10": lambda x: op.Log(x) / math.log(10),
        "Log1p math.log1p": arithmetic.log1p,
        "Floor math.floor floor": op.Floor,
        "Ceil math.ceil": op.Ceil,
        "Sin math.sin": op.Sin,
        "Cos math.cos": op.Cos,
        "Tan math.tan": op.Tan,
        "Sinh math.sinh": op.Sinh,
        "Cosh math.cosh": op.Cosh,
        "Tanh math.tanh": op.Tanh,
        "Arcsin math.asin": op.Asin,
        "Arccos math.acos": op.Acos,
        "Arctan math.atan": op.Atan,
        "Arcsinh math.asinh": op.Asinh,
        "Arccosh math.acosh": op.Acosh,
        "Arctanh math.atanh": op.Atanh,
        "Sinc": lambda x: where(x.eq(0), 1, op.Sin(x * math.pi) / (x * math.pi)),
        "Deg2rad": lambda x: x * (math.pi / 180),
        "Rad2deg": lambda x: x * (180 / math.pi),
        "Angle math.angle": complex_numbers.angle,
        "Erf math.erf": op.Erf,
        "Erfc math.erfc": special.erfc,
        "Erfinv math.erfinv": special.erfinv,
        "Lgamma math.lgamma": special.lgamma,
        "Isnan math.is_nan": op.IsNaN,
        "Isinf math.is_inf": op.IsInf,
        "Isposinf": lambda x: x.eq(np.inf),
        "Isneginf": lambda x: x.eq(-np.inf),
        "Isfinite math.is_finite": arithmetic.is_finite,
        "Signbit": elementary.has_sign_bit,
        "Relu nn.relu": op.Relu,
        "Relu6 nn.relu6": maths.relu6,
        "Sigmoid math.sigmoid": op.Sigmoid,
        "LogSigmoid math.log_sigmoid": maths.log_sigmoid,
        "Softplus math.softplus": op.Softplus,
        "Softsign nn.softsign": op.Softsign,
        "Selu nn.selu": maths.selu,
        "nn.elu": op.Elu,
        "Silu": maths.swish,
        "Mish": op.Mish,
        "HardSigmoid": maths.hard_sigmoid,
        "HardSilu": maths.hard_swish,
        "HardTanh": activations.ACTIVATIONS["hard_tanh"],
        "TanhShrink": activations.ACTIVATIONS["tanh_shrink"],
        "SparsePlus": maths.sparse_plus,
        "SparseSigmoid": activations.ACTIVATIONS["sparse_sigmoid"],
    },
    _of_floats,
)
enter_rows(
    {
        "Add math.add __operators__.add": _add,
        "Subtract math.subtract": operator.sub,
        "Multiply math.multiply": _multiply,
        "math.divide math.truediv realdiv": _true_divide,
        "FloorDivide math.floordiv floor_div": arithmetic.floor_div,
        "Mod math.floormod": arithmetic.floor_mod,
        "Fmod": arithmetic.truncate_mod,
        "Power math.pow": op.Pow,
        "Maximum math.maximum": op.Max,
        "Minimum math.minimum": op.Min,
        "math.squared_difference": arithmetic.squared_difference,
        "Equal math.equal": Tensor.eq,
        "NotEqual math.not_equal": lambda x, y: ~x.eq(y),
        "Less math.less": operator.lt,
        "LessEqual math.less_equal": operator.le,
        "Greater math.greater": operator.gt,
        "GreaterEqual math.greater_equal": operator.ge,
        "BitwiseAnd bitwise.bitwise_and": operator.and_,
        "BitwiseOr bitwise.bitwise_or": operator.or_,
        "BitwiseXor bitwise.bitwise_xor": operator.xor,
        "BitwiseLeftShift LeftShift": bits.shift_left,
        "BitwiseRightShift RightShift": bits.shift_right,
    },
    _binary,
)
enter_rows(
    {
        "Divide TrueDivide": operator.truediv,
        "DivideNoNan math.divide_no_nan": arithmetic.divide_no_nan,
        "math.multiply_no_nan": arithmetic.multiply_no_nan,
        "math.xlogy": arithmetic.xlogy,
        "FloatPower": op.Pow,
        "Hypot": lambda x, y: op.Sqrt(x * x + y * y),
        "Logaddexp": arithmetic.log_add_exp,
        "Arctan2": special.atan2,
        "Heaviside": lambda x, y: where(x.eq(0), y, (x > 0).astype(x.dtype)),
    },
    _of_two_floats,
)
enter_rows(
    {
        "LogicalAnd math.logical_and": operator.and_,
        "LogicalOr math.logical_or": operator.or_,
        "LogicalXor math.logical_xor": operator.xor,
    },
    _logical,
)
enter_rows(
    {
        "ReLU": activations.relu,
        "LeakyRelu": activations.leaky_relu,
        "nn.leaky_relu": lambda x, alpha=0.2: activations.leaky_relu(x, alpha),
        "nn.silu": lambda x, beta=1: x * op.Sigmoid(x * beta),
        "Elu": activations.elu,
        "Celu": activations.celu,
        "Gelu nn.gelu": maths.gelu,
        "Glu": maths.glu,
        "SoftShrink": maths.soft_shrink,
        "HardShrink": maths.hard_shrink,
        "Squareplus": maths.squareplus,
        "Sparsemax": maths.sparsemax,
        "Softmax": activations.softmax,
        "LogSoftmax": activations.log_softmax,
        "nn.softmax": lambda x, axis=None: activations.softmax(x, -1 if axis is None else axis),
        "nn.log_softmax": lambda x, axis=None: activations.log_softmax(x, -1 if axis is None else axis),
        "Threshold": lambda x, threshold, default_value: where(x > threshold, x, default_value),
        "Clip": lambda x, x_min, x_max: arithmetic.clip(*promoted(x, x_min, x_max)),
        "math.atan2": lambda y, x: special.atan2(*promoted(y, x)),
        "dtypes.complex": lambda real, imag: complex_numbers.complex_of(*promoted(real, imag)),
    }
)


@rule("tf.__operators__.eq", "tf.__operators__.ne")
def compare(x: Tensor, other: Operand | None = None, *, kind: str) -> Tensor:
    if other is None:
        raise InvalidModel(
            "Keras did not save what it compares with, nor can it load this. Use tf.equal or tf.not_equal"
        )
    is_equal = Tensor.eq(*promoted(x, other))
    return is_equal if kind.endswith("eq") else ~is_equal


@rule("tf.clip_by_value")
def clip_by_value(x: Operand, clip_value_min: Operand, clip_value_max: Operand) -> Tensor:
    return arithmetic.clip(*promoted(x, clip_value_min, clip_value_max))


@rule("tf.math.add_n")
def add_n(inputs: Sequence[Operand]) -> Tensor:
    return functools.reduce(operator.add, promoted(*inputs))


@rule("ops.Round")
def round_to(x: Tensor, *, decimals: int = 0) -> Tensor:
    if decimals == 0:
        return arithmetic.round_half_even(x)
    factor = 10.0**decimals
    return (op.Round(as_float(x) * factor) / factor).astype(x.dtype)


@rule("ops.Cast", "ops.Array", "ops.ConvertToTensor", "tf.cast", "tf.convert_to_tensor")
def cast(x: Operand, dtype: str | None = None) -> Tensor:
    x = as_tensor(x)
    return x if dtype is None else x.astype(dtype_named(dtype))


@rule("ops.SaturateCast", "tf.dtypes.saturate_cast")
def saturate_cast(x: Tensor, dtype: str) -> Tensor:
    target = dtype_named(dtype)
    limits = np.iinfo(target) if target.kind in "iu" else np.finfo(target)
    return op.Clip(x.astype(np.float64), float(limits.min), float(limits.max)).astype(target)


@rule("ops.Where", "tf.where")
def choose(
    condition: Operand,
    x: Operand | None = None,
    y: Operand | None = None,
    *,
    x1: Operand | None = None,
    x2: Operand | None = None,
    kind: str,
) -> Tensor:
    condition = as_tensor(condition).astype(bool)
    x = x1 if x is None else x
    y = x2 if y is None else y
    if (x is None) != (y is None):
        raise InvalidModel("it is given one of its two choices, and needs both or none")
    if x is not None and y is not None:
        return where(condition, *promoted(x, y))
    return argwhere(condition) if kind == "tf.where" else argwhere(condition).transpose().astype(np.int32)


@rule("ops.NanToNum")
def nan_to_num(x: Tensor, *, nan: float = 0, posinf: float | None = None, neginf: float | None = None) -> Tensor:
    if x.dtype.kind in "biu":
        return x
    largest = float(np.finfo(x.dtype).max)
    x = where(op.IsNaN(x), nan, x)
    x = where(x.eq(np.inf), largest if posinf is None else posinf, x)
    return where(x.eq(-np.inf), -largest if neginf is None else neginf, x)


@rule("ops.Isclose")
def is_close(x: Operand, y: Operand, rtol: float = 1e-5, atol: float = 1e-8, *, equal_nan: bool = False) -> Tensor:
    x, y = map(as_float, promoted(x, y))
    close = (abs(x - y) <= atol + rtol * abs(y)) | x.eq(y)
    return close | (op.IsNaN(x) & op.IsNaN(y)) if equal_nan else close


@rule("ops.ZerosLike", "tf.zeros_like", "ops.OnesLike", "tf.ones_like", ignores=["optimize"])
def blank_like(x: Tensor, dtype: str | None = None, *, kind: str) -> Tensor:
    return full_like(x, int("ones" in kind.lower()), dtype=dtype)


@rule("ops.FullLike")
def full_like(x: Tensor, fill_value: Operand, *, dtype: str | None = None) -> Tensor:
    return cast(fill_value).astype(dtype_named(dtype) if dtype else x.dtype).expand(x.dims())
