"""Normalizations. ONNX's definitions take the variance as E[x²] - E[x]², which loses digits; these center first."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphport.exporter.tensorflow.ops import tf
from graphport.exporter.tensorflow.registry import composite
from graphport.ir import Tensor, along_channels, channels_first, channels_last, op, where, widened
from graphport.maths import normalization
from graphport.maths.normalization import moments, scaled_by_channel, trailing_axes

_MOST_LRN_CHANNELS = 384  # beyond this, TensorFlow may keep a sliding sum, which one large value ruins


def _standardized(x: Tensor, axes: Any, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """The standard scores, the mean and the variance, in at least 32 bits."""
    mean, centered, variance = moments(x, axes)
    return centered * _inverse_root(variance + epsilon), mean, variance


def _inverse_root(x: Tensor) -> Tensor:
    return op.Reciprocal(op.Sqrt(x))


@composite("BatchNormalization")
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
) -> Any:
    if training_mode:
        return normalization.training_batch_norm(x, scale, bias, mean, variance, epsilon=epsilon, momentum=momentum)
    if x.rank == 4 and x.dtype != np.float64:
        last = channels_last(x)
        parameters = [parameter.astype(np.float32) for parameter in (scale, bias, mean, variance)]
        y = tf.FusedBatchNormV3(last, *parameters, epsilon=epsilon, is_training=False)[0]
        return channels_first(y.assume(last.shape))
    wide = widened(x)
    factor = scale.astype(wide.dtype) * _inverse_root(variance.astype(wide.dtype) + epsilon)
    return scaled_by_channel(wide - along_channels(mean, wide), factor, bias).astype(x.dtype)


@composite("GroupNormalization")
def group_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5) -> Tensor:
    grouped = x.reshape(x.dim(0), num_groups, x.dim(1) / num_groups, x.dims(2))
    normal = _standardized(grouped, range(2, grouped.rank), epsilon)[0]
    return scaled_by_channel(normal.reshape(x.dims()), scale, bias).astype(x.dtype)


@composite("LayerNormalization")
def layer_normalization(
    outputs: Sequence[Tensor],
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
) -> list[Tensor]:
    normal, mean, variance = _standardized(x, trailing_axes(x, axis), epsilon)
    y = normal.astype(x.dtype) * scale
    results = [y if bias is None else y + bias, mean, _inverse_root(variance + epsilon)]
    return [result.astype(output.dtype) for result, output in zip(results, outputs)]


@composite("RMSNormalization")
def rms_normalization(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5) -> Tensor:
    return normalization.rms_norm(x, scale, axis=axis, epsilon=epsilon)[0]


composite("InstanceNormalization")(normalization.instance_norm)
composite("MeanVarianceNormalization")(normalization.mean_variance_norm)


@composite("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = widened(x).reduce("ReduceL1" if p == 1 else "ReduceL2", axis, keepdims=True)
    return (widened(x) / where(norm.eq(0), 1, norm)).astype(x.dtype)


@composite("LRN")
def lrn(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    is_narrow = x.rank == 4 and isinstance(x.shape[1], int) and x.shape[1] <= _MOST_LRN_CHANNELS
    if not is_narrow or x.dtype == np.float64 or size % 2 == 0:
        return normalization.lrn(widened(x), size=size, alpha=alpha, beta=beta, bias=bias).astype(x.dtype)
    last = channels_last(x)
    # TensorFlow scales the window's sum by alpha; ONNX scales its mean.
    y = tf.LRN(last, depth_radius=size // 2, alpha=alpha / size, beta=beta, bias=bias)
    return channels_first(y.assume(last.shape))
