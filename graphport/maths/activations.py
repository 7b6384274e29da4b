"""The activations that take more than naming one of the IR's ops, and the losses that follow a softmax."""

from __future__ import annotations

import numpy as np

from graphport.ir import Tensor, arange, op, where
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


def cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's loss, given each class's probability; and its gradient for the logits, if those sum to 1."""
    logits = logits.expand(labels.dims())
    loss = -(labels * op.LogSoftmax(logits, axis=-1)).sum(-1)
    return loss, op.Softmax(logits, axis=-1) - labels


def sparse_cross_entropy(logits: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """The same for a matrix of logits, given each row's class."""
    classes = classes.astype(np.int64)[:, None]
    loss = -op.GatherElements(op.LogSoftmax(logits, axis=-1), classes, axis=1).squeeze(1)
    probabilities = op.Softmax(logits, axis=-1)
    one_hot = classes.eq(arange(logits.dim(1))).astype(logits.dtype)
    return loss, probabilities - one_hot
