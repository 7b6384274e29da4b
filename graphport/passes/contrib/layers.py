"""Fused activations, products and normalizations. Each function has its op's signature."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphport.ir import Tensor, arange, channels_first, channels_last, full, op
from graphport.ir.rules import RuleFunction
from graphport.maths.normalization import rms_norm
from graphport.maths.windows import Layout

# The attributes that each fused activation takes, in the order of its parameters.
_ACTIVATIONS = {"HardSigmoid": ("alpha", "beta"), "LeakyRelu": ("alpha",), "Relu": (), "Sigmoid": (), "Tanh": ()}


def plus(x: Tensor, *others: Tensor | None) -> Tensor:
    return sum((other for other in others if other is not None), x)


def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor | None]:
    total = plus(x, skip, bias)
    return [op.LayerNormalization(total, gamma, beta, epsilon=epsilon), None, None, total]


def skip_rms_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> list[Tensor | None]:
    total = plus(x, skip, bias)
    return [rms_norm(total, gamma, epsilon=epsilon)[0], None, None, total]


def embed_layer_norm(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    places = arange(ids.dim(1)) if position_ids is None else position_ids
    total = plus(words[ids], positions[places], None if segments is None else segments[segment_ids])
    lengths = full(ids.dim(0), 0, np.int32) if mask is None else mask.eq(1).astype(np.int32).sum(1)
    return [op.LayerNormalization(total, gamma, beta, epsilon=epsilon), lengths, total]


def group_norm(
    x: Tensor, gamma: Tensor, beta: Tensor, *, groups: int, activation: int, epsilon: float = 1e-5, **flags: int
) -> Tensor:
    layout = Layout.CHANNELS_LAST if flags.get("channels_last", 1) else Layout.CHANNELS_FIRST
    gamma = gamma.astype(x.dtype)
    beta = beta.astype(x.dtype)
    y = layout.leave(op.GroupNormalization(layout.enter(x), gamma, beta, num_groups=groups, epsilon=epsilon))
    return y * op.Sigmoid(y) if activation else y


def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * op.Sigmoid(x * alpha)


def bias_split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    value, gate = op.Split(x + bias, axis=-1, num_outputs=2, outputs=2)
    return value * op.Gelu(gate)


def fused_matmul(a: Tensor, b: Tensor, *, alpha: float = 1.0, **flags: int) -> Tensor:
    def arranged(x: Tensor, name: str) -> Tensor:
        x = x.moveaxis(0, -2) if flags.get(f"transBatch{name}") else x
        return x.swapaxes(-1, -2) if flags.get(f"trans{name}") and x.rank > 1 else x

    product = arranged(a, "A") @ arranged(b, "B")
    return product if alpha == 1 else product * alpha


def fused_gemm(*inputs: Tensor, activation: str = "", **attributes: Any) -> Tensor | None:
    parameters = [attributes.pop(f"activation_{name}", None) for name in ("alpha", "beta", "gamma")]
    return _activated(op.Gemm(*inputs, **attributes), activation, parameters)


def fused_conv(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: object,
) -> Tensor | None:
    return _activated(plus(op.Conv(x, w, b, **attributes), residual), activation, activation_params)


def nhwc_conv(x: Tensor, w: Tensor, b: Tensor | None = None, **attributes: object) -> Tensor:
    return channels_last(op.Conv(channels_first(x), channels_first(w), b, **attributes))


def _activated(y: Tensor, activation: str, parameters: Sequence[float | None]) -> Tensor | None:
    if activation == "Clip":
        return op.Clip(y, *parameters[:2])
    if activation in _ACTIVATIONS:
        return getattr(op, activation)(y, **dict(zip(_ACTIVATIONS[activation], parameters)))
    return None if activation else y


EXPANSIONS: dict[str, RuleFunction] = {
    "BiasAdd": plus,
    "BiasGelu": lambda x, bias: op.Gelu(x + bias),
    "BiasSplitGelu": bias_split_gelu,
    "EmbedLayerNormalization": embed_layer_norm,
    "FastGelu": lambda x, bias=None: op.Gelu(plus(x, bias), approximate="tanh"),
    "FusedConv": fused_conv,
    "FusedGemm": fused_gemm,
    "FusedMatMul": fused_matmul,
    "Gelu": lambda x: op.Gelu(x),
    "GemmFastGelu": lambda x, w, bias=None: op.Gelu(plus(x @ w, bias), approximate="tanh"),
    "GroupNorm": group_norm,
    "NhwcConv": nhwc_conv,
    "QuickGelu": quick_gelu,
    "SimplifiedLayerNormalization": rms_norm,
    "SkipLayerNormalization": skip_layer_norm,
    "SkipSimplifiedLayerNormalization": skip_rms_norm,
    "TransposeMatMul": fused_matmul,
}
