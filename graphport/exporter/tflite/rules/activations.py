"""Activations. The rectifiers become an option of the operator before them, where that has one."""

from __future__ import annotations

import functools

import numpy as np

from graphport.exporter.tflite.ops import again, emit, lite, operands_of, operator_of, options_of
from graphport.exporter.tflite.registry import LATE_RULES, rule
from graphport.ir import Tensor, dims, op, where
from graphport.ir.rules import op_set
from graphport.passes.decompose.arithmetic import known_bounds
from graphport.passes.decompose.reductions import along_last_axis
from graphport.passes.patterns import is_private, producer

_FUSING = op_set("ADD CONV_2D CONV_3D DEPTHWISE_CONV_2D FULLY_CONNECTED MUL SUB TRANSPOSE_CONV")
_RESHAPING = op_set("RESHAPE SQUEEZE")  # as follow a convolution over one axis
_RECTIFIERS: dict[tuple[float, float] | None, str] = {(0, np.inf): "RELU", (0, 6): "RELU6", (-1, 1): "RELU_N1_TO_1"}
_HIGHEST_PRELU = 4  # axes

LATE_RULES.add(
    {
        "HardSwish": functools.partial(emit, "HARD_SWISH"),
        "Sigmoid": functools.partial(emit, "LOGISTIC"),
        "Tanh": functools.partial(emit, "TANH"),
    }
)


def takes_activation(x: Tensor) -> bool:
    """Whether the operator that gives `x` can be changed, and has no activation yet."""
    return operator_of(x) in _FUSING and is_private(x) and "fused_activation_function" not in options_of(producer(x))


def _rectified(x: Tensor, rectifier: str) -> Tensor:
    if takes_activation(x):
        return again(x, operands_of(x), fused_activation_function=rectifier)
    if operator_of(x) in _RESHAPING and is_private(x):
        source, *others = operands_of(x)
        if takes_activation(source):
            return again(x, [_rectified(source, rectifier), *others])
    return emit(rectifier, x)


@rule("Relu")
def relu(x: Tensor) -> Tensor:
    return _rectified(x, "RELU") if x.dtype == np.float32 else op.Max(x, 0)


@rule("Clip")
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor | None:
    bounds = known_bounds(low, high)
    if x.dtype != np.float32 or bounds not in _RECTIFIERS:
        return None
    return _rectified(x, _RECTIFIERS[bounds])


@rule("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return lite.LEAKY_RELU(x, alpha=alpha)


@rule("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    keeps_shape = dims.broadcast(x.shape, slope.shape) == x.shape
    if x.dtype == np.float32 and x.rank <= _HIGHEST_PRELU and keeps_shape:
        return lite.PRELU(x, slope)
    return where(x < 0, x * slope, x)


@rule("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor | None:
    return lite.ELU(x) if alpha == 1 else None


@rule("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return lite.GELU(x, approximate=approximate == "tanh")


@rule("Softmax")
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return along_last_axis(functools.partial(lite.SOFTMAX, beta=1.0), x, axis)


@rule("LogSoftmax")
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return along_last_axis(lite.LOG_SOFTMAX, x, axis)
