"""The activations that take more than naming one of the IR's ops, and the losses that follow a softmax."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from graphport.ir import Tensor, arange, op, where
from graphport.maths.checks import non_negative
from graphport.maths.elementary import expm1

SELU_SCALE = 1.0507009873554804934193349852946
SELU_SCALED_ALPHA = 1.7580993408473768599402175208123


def relu6(x: Tensor) -> Tensor:
    return op.Clip(x, 0, 6)


def selu(x: Tensor) -> Tensor:
    if x.dtype == np.float64:  # the op's constants are only float32
        return where(x < 0, SELU_SCALED_ALPHA * expm1(x), SELU_SCALE * x)
    return op.Selu(x)


def swish(x: Tensor) -> Tensor:
    """Also called SiLU."""
    return x * op.Sigmoid(x)


def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    return op.Gelu(x, approximate="tanh" if approximate else None)


def hard_sigmoid(x: Tensor, slope: float = 1 / 6) -> Tensor:
    """slope · x + ½, kept within 0 and 1."""
    if x.dtype == np.float64:  # the op's constants are only float32
        return op.Clip(x * slope + 0.5, 0, 1)
    return op.HardSigmoid(x, alpha=slope, beta=0.5)


def log_sigmoid(x: Tensor) -> Tensor:
    return -op.Softplus(-x)


def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x)


def thresholded(x: Tensor, threshold: float) -> Tensor:
    """0 up to the threshold, and x above it."""
    return where(x > threshold, x, 0)


def hard_shrink(x: Tensor, threshold: float = 0.5) -> Tensor:
    return where(abs(x) > threshold, x, 0)


def soft_shrink(x: Tensor, threshold: float = 0.5) -> Tensor:
    return x - op.Clip(x, -threshold, threshold)


def squareplus(x: Tensor, b: float = 4) -> Tensor:
    return (x + op.Sqrt(x * x + b)) / 2


def sparse_plus(x: Tensor) -> Tensor:
    """ReLU, with a parabola between -1 and 1."""
    rise = op.Relu(x + 1)
    return where(x < 1, rise * rise / 4, x)


def glu(x: Tensor, axis: int = -1) -> Tensor:
    """The first half of an axis, gated by the second."""
    value, gate = op.Split(x, axis=axis, num_outputs=2, outputs=2)
    return value * op.Sigmoid(gate)


def sparsemax(x: Tensor, axis: int = -1) -> Tensor:
    """The nearest probabilities: x less a threshold, or 0. Each count of largest elements proposes a threshold."""
    rows = x.moveaxis(axis, -1)
    falling, _ = op.TopK(rows, rows.dims(-1))
    counts = arange(1, rows.dim(-1) + 1).astype(x.dtype)
    threshold = ((op.CumSum(falling, -1) - 1) / counts).max(-1, keepdims=True)
    return op.Relu(rows - threshold).moveaxis(-1, axis)


def over_axes(op_type: Literal["Softmax", "LogSoftmax"], x: Tensor, axes: Sequence[int]) -> Tensor:
    """A softmax over several axes at once."""
    if len(axes) == 1:
        return getattr(op, op_type)(x, axis=axes[0])
    logarithms = x - x.reduce("ReduceLogSumExp", axes, keepdims=True)
    return op.Exp(logarithms) if op_type == "Softmax" else logarithms


def cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's loss, given each class's probability; and its gradient for the logits, if those sum to 1."""
    logits = logits.expand(labels.dims())
    loss = -(labels * op.LogSoftmax(logits, axis=-1)).sum(-1)
    return loss, op.Softmax(logits, axis=-1) - labels


def sparse_cross_entropy(logits: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """The same for a matrix of logits, given each row's class."""
    classes = non_negative(classes, "labels").astype(np.int64)[:, None]
    loss = -op.GatherElements(op.LogSoftmax(logits, axis=-1), classes, axis=1).squeeze(1)
    probabilities = op.Softmax(logits, axis=-1)
    one_hot = classes.eq(arange(logits.dim(1))).astype(logits.dtype)
    return loss, probabilities - one_hot
