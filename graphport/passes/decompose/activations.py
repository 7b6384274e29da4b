"""Activations."""

from __future__ import annotations

import numpy as np

from graphport.ir import Tensor, constant, op, values, where
from graphport.maths import elementary
from graphport.passes.decompose.registry import DECOMPOSITIONS, decomposition

_SELU_ALPHA = 1.67326319217681884765625
_SELU_GAMMA = 1.05070102214813232421875

DECOMPOSITIONS.add({"Softplus": elementary.softplus})


@decomposition("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    if np.float32(alpha) == np.float32(1 / 6) and beta == 0.5:  # as Keras writes it, which runtimes fuse
        return op.Clip(x + 3, 0, 6) * (1 / 6)
    return op.Clip(x * alpha + beta, 0, 1)


@decomposition("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return x * op.HardSigmoid(x, alpha=1 / 6)


@decomposition("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return where(x < 0, x * alpha, x)


@decomposition("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor | None:
    """By the Elu whose alpha is 1."""
    return None if alpha == 1 else where(x > 0, x, alpha * op.Elu(x))


@decomposition("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    if alpha > 0:
        return where(x > 0, x, alpha * op.Elu(x / alpha))
    return op.Max(x, 0) + op.Min(alpha * elementary.expm1(x / alpha), 0)


@decomposition("Selu")
def selu(x: Tensor, *, alpha: float = _SELU_ALPHA, gamma: float = _SELU_GAMMA) -> Tensor:
    return gamma * op.Elu(x, alpha=alpha)


@decomposition("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    wide = x if values.is_float(x.dtype) else x.astype(np.float64)
    above = where(wide > lambd, wide - bias, constant(0, wide.dtype))
    return where(wide < -lambd, wide + bias, above).astype(x.dtype)
