"""Normalizations. Whatever the policy, they keep their weights and compute in at least 32 bits."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphport.importer.keras.layers.core import EPSILON
from graphport.importer.keras.policies import Policy
from graphport.importer.keras.registry import rule
from graphport.importer.keras.values import Version
from graphport.ir import Tensor, constant, full, op, widened
from graphport.maths import modes
from graphport.maths.axes import from_front
from graphport.maths.normalization import inverse_rms, l2_normalize, moments, standardized
from graphport.maths.operands import require_shape

Axes = int | Sequence[int]
Statistic = Tensor | float | Sequence[float]


def axes_of(x: Tensor, axis: Axes | None) -> list[int]:
    """In order, counted from the front. None stands for all."""
    if axis is None:
        return list(range(x.rank))
    return sorted(from_front(each, x) for each in ([axis] if isinstance(axis, int) else axis))


def spread_over(parameter: Tensor, x: Tensor, axes: Sequence[int]) -> Tensor:
    """A parameter with an entry for each position along these axes, made to broadcast against `x`."""
    shape = [x.dim(axis) if axis in axes else 1 for axis in range(min(axes, default=x.rank), x.rank)]
    return parameter.astype(x.dtype).reshape(shape)


def _affine(x: Tensor, axes: Sequence[int], gamma: Tensor | None, beta: Tensor | None) -> Tensor:
    if gamma is not None:
        x = x * spread_over(gamma, x, axes)
    if beta is not None:
        x = x + spread_over(beta, x, axes)
    return x


@rule(
    "BatchNormalization",
    "BatchNormalizationV1",
    "BatchNormalizationV2",
    "SyncBatchNormalization",
    ignores=["center", "scale", "renorm*", "synchronized", "fused", "virtual_batch_size", "mask"],
)
def batch_normalization(
    x: Tensor,
    *,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    moving_mean: Tensor,
    moving_variance: Tensor,
    axis: Axes = -1,
    momentum: float = 0.99,
    epsilon: float = 1e-3,
    training: bool | None,
    trainable: bool = True,
) -> Tensor:
    axes = axes_of(x, axis)
    wide = widened(x if x.dtype.kind not in "biu" else x.astype(moving_mean.dtype))
    result_type = wide.dtype if x.dtype.kind in "biu" else x.dtype
    uses_batch = training and trainable
    if uses_batch:
        others = [each for each in range(x.rank) if each not in axes]
        normal, _ = standardized(wide, others, epsilon)
        return _affine(normal, axes, gamma, beta).astype(result_type)
    if len(axes) > 1 or training is False:  # which no mode of training is to change
        deviation = op.Sqrt(spread_over(moving_variance, wide, axes) + epsilon)
        normal = (wide - spread_over(moving_mean, wide, axes)) / deviation
        return _affine(normal, axes, gamma, beta).astype(result_type)

    (channels,) = axes
    require_shape("the moving mean", moving_mean, (x.shape[channels],))
    scale = full(moving_mean.dims(), 1, wide.dtype) if gamma is None else gamma
    offset = full(moving_mean.dims(), 0, wide.dtype) if beta is None else beta
    parameters = [each.astype(wide.dtype) for each in (scale, offset, moving_mean, moving_variance)]
    y = modes.batch_norm(
        wide.moveaxis(channels, 1), *parameters, epsilon=float(epsilon), momentum=float(momentum), biased_variance=True
    )
    return y.moveaxis(1, channels).astype(result_type)


@rule("LayerNormalization", ignores=["center", "scale"])
@rule("ops.LayerNorm")
def layer_normalization(
    x: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    axis: Axes,
    epsilon: float | None,
    rms_scaling: bool = False,
) -> Tensor:
    axes = axes_of(x, axis)
    epsilon = EPSILON if epsilon is None else float(epsilon)
    wide = widened(x)
    if rms_scaling:  # which, despite its name, divides by the standard deviation
        _, _, variance = moments(wide, axes)
        return _affine(wide / op.Sqrt(variance + epsilon), axes, gamma, None).astype(x.dtype)
    if gamma is not None and axes == list(range(axes[0], x.rank)):
        offset = None if beta is None else spread_over(beta, wide, axes)
        scale = spread_over(gamma, wide, axes)
        return op.LayerNormalization(wide, scale, offset, axis=-len(axes), epsilon=epsilon).astype(x.dtype)
    normal, _ = standardized(wide, axes, epsilon)
    return _affine(normal, axes, gamma, beta).astype(x.dtype)


@rule("RMSNormalization", "ops.RMSNorm")
def rms_normalization(x: Tensor, scale: Tensor | None = None, *, axis: Axes, epsilon: float | None) -> Tensor:
    wide = widened(x)
    normal = wide * inverse_rms(wide, axes_of(x, axis), EPSILON if epsilon is None else epsilon)
    if scale is not None:
        normal = normal * scale.astype(wide.dtype)
    return normal.astype(x.dtype)


@rule("GroupNormalization", "Addons>GroupNormalization", ignores=["center", "scale"])
def group_normalization(
    x: Tensor, *, gamma: Tensor | None = None, beta: Tensor | None = None, groups: int, axis: int, epsilon: float
) -> Tensor:
    channels = from_front(axis, x)
    wide = widened(x).moveaxis(channels, 1)
    count = wide.dim(1) if groups == -1 else constant(groups)
    grouped = wide.reshape(wide.dim(0), count, wide.dim(1) / count, wide.dims(2))
    normal, _ = standardized(grouped, range(2, grouped.rank), epsilon)
    y = _affine(normal.reshape(wide.dims()), [1], gamma, beta)
    return y.moveaxis(1, channels).astype(x.dtype)


@rule("UnitNormalization")
def unit_normalization(x: Tensor, *, axis: Axes | None, version: Version) -> Tensor:
    smallest_square = 1e-24 if version >= (3, 6) else 1e-12
    return l2_normalize(widened(x), axes_of(x, axis), smallest_square).astype(x.dtype)


@rule("Normalization")
def normalization(
    x: Tensor, *, mean: Statistic, variance: Statistic, axis: Axes | None, invert: bool = False, policy: Policy
) -> Tensor:
    """The statistics are weights if `adapt` found them, and otherwise numbers in the configuration."""
    x = x.astype(policy.dtype or np.float32)
    axes = axes_of(x, [] if axis is None else axis)
    kept_sizes = [x.dim(each) for each in axes]

    def spread(statistic: Statistic) -> Tensor:
        tensor = statistic if isinstance(statistic, Tensor) else constant(statistic, np.float32)
        if isinstance(statistic, Tensor) or tensor.rank <= len(axes):
            tensor = tensor.expand(kept_sizes)
        return spread_over(tensor, x, axes)

    deviation = op.Max(op.Sqrt(spread(variance)), EPSILON)
    if invert:
        return spread(mean) + x * deviation
    return (x - spread(mean)) / deviation
