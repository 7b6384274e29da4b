"""Biases, batch normalization and local response normalization, with their gradients."""

import numpy as np

from graphport.importer.tensorflow.registry import tf_rule
from graphport.importer.tensorflow.rules.windows import Layout
from graphport.ir import Tensor, constant, dims, full, op
from graphport.maths.axes import ranked
from graphport.maths.normalization import LocalResponse, batch_norm_gradient
from graphport.schemas import nd4j


@tf_rule("BiasAdd", "BiasAddV1")
def bias_add(x: Tensor, bias: Tensor, *, data_format: str = "NHWC") -> Tensor:
    return x + (bias if data_format == "NHWC" else _per_channel(bias, x, 1))


@tf_rule("BiasAddGrad")
def bias_add_grad(g: Tensor, *, data_format: str) -> Tensor:
    return g.sum(_other_axes(g, g.rank - 1 if data_format == "NHWC" else 1))


@tf_rule("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    exponential_avg_factor: float,
    data_format: str,
    is_training: bool,
) -> tuple[Tensor, ...]:
    """The first two reserve spaces hold the statistics that were used, as on TensorFlow's CPU."""
    layout = _layout(x, data_format)
    unused = constant(0, scale.dtype)
    wide = ranked(x, len(layout.name)).astype(scale.dtype)
    if not is_training:
        y = op.BatchNormalization(layout.enter(wide), scale, offset, mean, variance, epsilon=epsilon)
        return layout.leave(y).astype(x.dtype), mean, variance, mean, variance, unused
    axis = layout.channel_axis
    axes = _other_axes(wide, axis)
    count = wide.dims()[axes].prod().astype(scale.dtype)
    batch_mean = wide.sum(axes) / count  # NaN for no samples, where a mean would give 0
    centered = wide - _per_channel(batch_mean, wide, axis)
    batch_variance = (centered * centered).sum(axes) / count
    cells = wide.shape[2:]
    if axis == 1 and wide.shape[0] == 1 and dims.static_size(cells):  # how Keras 2 spells a layer norm
        normal = op.LayerNormalization(wide, full(cells, 1, wide.dtype), axis=2, epsilon=epsilon)
        factor = scale
    else:
        normal = centered
        factor = scale / op.Sqrt(batch_variance + epsilon)
    y = normal * _per_channel(factor, wide, axis) + _per_channel(offset, wide, axis)

    def running(old: Tensor, new: Tensor) -> Tensor:
        return new if exponential_avg_factor == 1 else old * (1 - exponential_avg_factor) + new * exponential_avg_factor

    unbiased = batch_variance * (count / op.Max(count - 1, 1))
    return y.astype(x.dtype), running(mean, batch_mean), running(variance, unbiased), batch_mean, batch_variance, unused


@tf_rule("FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3")
def batch_norm_grad(
    g: Tensor,
    x: Tensor,
    scale: Tensor,
    mean: Tensor,
    variance: Tensor,
    unused: Tensor | None = None,
    *,
    epsilon: float,
    data_format: str,
    is_training: bool,
) -> tuple[Tensor, ...]:
    layout = _layout(x, data_format)
    wide = ranked(x, len(layout.name)).astype(scale.dtype)
    axis = layout.channel_axis
    scale, mean, reciprocal = (_per_channel(p, wide, axis) for p in (scale, mean, 1 / op.Sqrt(variance + epsilon)))
    dx, dscale, doffset = batch_norm_gradient(
        g.astype(wide.dtype), wide - mean, scale, reciprocal, _other_axes(wide, axis), is_training
    )
    return dx.astype(x.dtype), dscale, doffset, constant([], wide.dtype), constant([], wide.dtype)


@tf_rule("BatchNormWithGlobalNormalization")
def global_batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    offset: Tensor,
    scale: Tensor,
    *,
    variance_epsilon: float,
    scale_after_normalization: bool,
) -> Tensor:
    factor = (scale if scale_after_normalization else 1) / op.Sqrt(variance + variance_epsilon)
    return (x - mean) * factor + offset


@tf_rule("LRN")
def lrn(x: Tensor, *, depth_radius: int, bias: float, alpha: float, beta: float) -> Tensor:
    wide = ranked(x, 4).astype(np.float32)
    return nd4j.lrn(wide, depth=depth_radius, bias=bias, alpha=alpha, beta=beta).astype(x.dtype)


@tf_rule("LRNGrad")
def lrn_grad(g: Tensor, x: Tensor, y: Tensor, *, depth_radius: int, bias: float, alpha: float, beta: float) -> Tensor:
    return LocalResponse(3, depth_radius, depth_radius, bias, alpha, beta).backward(ranked(x, 4), g, y)


def _layout(x: Tensor, data_format: str) -> Layout:
    """The format's name need not match the rank."""
    rank = len(data_format) if x.known_shape is None else x.rank
    axes = "DHW"[2 - rank :]
    return Layout(f"N{axes}C" if data_format.endswith("C") else f"NC{axes}")


def _per_channel(parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    return parameter.unsqueeze(range(1, x.rank - axis))


def _other_axes(x: Tensor, axis: int) -> list[int]:
    return [other for other in range(x.rank) if other != axis]
