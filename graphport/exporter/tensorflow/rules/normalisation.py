"""Normalisations. ONNX's definitions take the variance as E[x²] - E[x]², which loses digits; these centre first."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphport.exporter.tensorflow.ops import tf
from graphport.exporter.tensorflow.registry import composite
from graphport.exporter.tensorflow.rules.casts import widened
from graphport.ir import Tensor, channels_first, channels_last, op, where
from graphport.passes.legalize.rules import RULES

_MOST_LRN_CHANNELS = 384  # beyond this, TensorFlow may keep a sliding sum, which one large value ruins


def _standardised(x: Tensor, axes: Any, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """The standard scores, the mean and the variance, in at least 32 bits."""
    mean = widened(x).mean(axes, keepdims=True)
    centred = widened(x) - mean
    variance = (centred * centred).mean(axes, keepdims=True)
    return centred * _inverse_root(variance + epsilon), mean, variance


def _inverse_root(x: Tensor) -> Tensor:
    return op.Reciprocal(op.Sqrt(x))


def _per_channel(parameter: Tensor, like: Tensor) -> Tensor:
    return parameter.astype(like.dtype).unsqueeze(range(1, like.rank - 1))


def _affine(normal: Tensor, scale: Tensor, bias: Tensor, dtype: Any) -> Tensor:
    return (normal * _per_channel(scale, normal) + _per_channel(bias, normal)).astype(dtype)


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
        normal, *seen = _standardised(x, [0, *range(2, x.rank)], epsilon)
        running = [
            old * momentum + new.reshape(-1).astype(old.dtype) * (1 - momentum)
            for old, new in zip((mean, variance), seen)
        ]
        return _affine(normal, scale, bias, x.dtype), *running
    if x.rank == 4 and x.dtype != np.float64:
        last = channels_last(x)
        parameters = [parameter.astype(np.float32) for parameter in (scale, bias, mean, variance)]
        y = tf.FusedBatchNormV3(last, *parameters, epsilon=epsilon, is_training=False)[0]
        return channels_first(y.assume(last.shape))
    wide = widened(x)
    factor = scale.astype(wide.dtype) * _inverse_root(variance.astype(wide.dtype) + epsilon)
    return _affine(wide - _per_channel(mean, wide), factor, bias, x.dtype)


@composite("InstanceNormalization")
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return _affine(_standardised(x, range(2, x.rank), epsilon)[0], scale, bias, x.dtype)


@composite("GroupNormalization")
def group_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5) -> Tensor:
    grouped = x.reshape(x.dim(0), num_groups, x.dim(1) / num_groups, x.dims(2))
    normal = _standardised(grouped, range(2, grouped.rank), epsilon)[0]
    return _affine(normal.reshape(x.dims()), scale, bias, x.dtype)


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
    normal, mean, variance = _standardised(x, _from(axis, x), epsilon)
    y = normal.astype(x.dtype) * scale
    results = [y if bias is None else y + bias, mean, _inverse_root(variance + epsilon)]
    return [result.astype(output.dtype) for result, output in zip(results, outputs)]


@composite("RMSNormalization")
def rms_normalization(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5) -> Tensor:
    wide = widened(x)
    mean_square = (wide * wide).mean(_from(axis, x), keepdims=True)
    return (wide * _inverse_root(mean_square + epsilon)).astype(scale.dtype) * scale


def _from(axis: int, x: Tensor) -> range:
    return range(axis, 0) if axis < 0 else range(axis, x.rank)


@composite("MeanVarianceNormalization")
def mean_variance_normalization(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    _, mean, variance = _standardised(x, axes or None, 0)
    return ((widened(x) - mean) / (op.Sqrt(variance) + epsilon)).astype(x.dtype)


@composite("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = widened(x).reduce("ReduceL1" if p == 1 else "ReduceL2", axis, keepdims=True)
    return (widened(x) / where(norm.eq(0), 1, norm)).astype(x.dtype)


@composite("LRN")
def lrn(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    is_narrow = x.rank == 4 and isinstance(x.shape[1], int) and x.shape[1] <= _MOST_LRN_CHANNELS
    if not is_narrow or x.dtype == np.float64 or size % 2 == 0:
        return RULES["LRN"](widened(x), size=size, alpha=alpha, beta=beta, bias=bias).astype(x.dtype)
    last = channels_last(x)
    # TensorFlow scales the window's sum by alpha; ONNX scales its mean.
    y = tf.LRN(last, depth_radius=size // 2, alpha=alpha / size, beta=beta, bias=bias)
    return channels_first(y.assume(last.shape))
