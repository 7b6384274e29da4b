"""Normalizations. ONNX's definitions take the variance as E[x²] - E[x]², which loses digits; these center first.

They compute in at least 32 bits and never in fewer than the input has, whatever `stash_type` would allow.
"""

from __future__ import annotations

from collections.abc import Sequence

from graphport.ir import Tensor, along_channels, where, widened
from graphport.maths import normalization
from graphport.maths.arithmetic import rsqrt
from graphport.maths.normalization import moments, scaled_by_channel, trailing_axes
from graphport.passes.decompose.registry import DECOMPOSITIONS, decomposition

DECOMPOSITIONS.add(
    {
        "InstanceNormalization": normalization.instance_norm,
        "MeanVarianceNormalization": normalization.mean_variance_norm,
    }
)


@decomposition("BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Sequence[Tensor]:
    if training_mode:
        return normalization.training_batch_norm(x, scale, bias, mean, variance, epsilon=epsilon, momentum=momentum)
    wide = widened(x)
    factor = scale.astype(wide.dtype) * rsqrt(variance.astype(wide.dtype) + epsilon)
    centered = wide - along_channels(mean, wide)
    return [scaled_by_channel(centered, factor, bias).astype(x.dtype)]


@decomposition("GroupNormalization", ignores=["stash_type"])
def group_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5) -> Tensor:
    grouped = x.reshape(x.dim(0), num_groups, x.dim(1) / num_groups, x.dims(2))
    _, centered, variance = moments(grouped, range(2, grouped.rank))
    normal = centered * rsqrt(variance + epsilon)
    return scaled_by_channel(normal.reshape(x.dims()), scale, bias).astype(x.dtype)


@decomposition("LayerNormalization", ignores=["stash_type"])
def layer_normalization(
    outputs: Sequence[Tensor],
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
) -> list[Tensor]:
    mean, centered, variance = moments(x, trailing_axes(x, axis))
    inverse_deviation = rsqrt(variance + epsilon)
    y = (centered * inverse_deviation).astype(x.dtype) * scale
    if bias is not None:
        y = y + bias
    return [result.astype(output.dtype) for result, output in zip((y, mean, inverse_deviation), outputs)]


@decomposition("RMSNormalization", ignores=["stash_type"])
def rms_normalization(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5) -> Tensor:
    return normalization.rms_norm(x, scale, axis=axis, epsilon=epsilon)[0]


@decomposition("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    wide = widened(x)
    norm = wide.reduce("ReduceL1" if p == 1 else "ReduceL2", axis, keepdims=True)
    return (wide / where(norm.eq(0), 1, norm)).astype(x.dtype)


@decomposition("LRN")
def lrn(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    return normalization.lrn(widened(x), size=size, alpha=alpha, beta=beta, bias=bias).astype(x.dtype)
