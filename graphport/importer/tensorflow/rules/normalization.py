"""Biases, batch normalization and local response normalization, with their gradients."""

import numpy as np

from graphport.importer.tensorflow.registry import tf_rule
from graphport.importer.tensorflow.rules.windows import DataFormat
from graphport.ir import Tensor, constant, op
from graphport.maths import normalization
from graphport.maths.axes import along_axis, ranked
from graphport.maths.normalization import LocalResponse, batch_norm_gradient, beside_channels
from graphport.maths.operands import checked_sizes


@tf_rule("BiasAdd", "BiasAddV1")
def bias_add(x: Tensor, bias: Tensor, *, data_format: str = "NHWC") -> Tensor:
    is_last = data_format == "NHWC"
    channels = x.dims(-1) if is_last else x.dims(1, 2)
    bias = checked_sizes(bias, bias.dims(), channels, "there must be a bias for each channel")
    return x + (bias if is_last else along_axis(bias, x, 1))


@tf_rule("BiasAddGrad")
def bias_add_grad(g: Tensor, *, data_format: str) -> Tensor:
    return g.sum(beside_channels(g, -1 if data_format == "NHWC" else 1))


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
    x, axis = _with_channel_axis(x, data_format)
    unused = constant(0, scale.dtype)
    if not is_training:
        y = normalization.batch_norm(x, scale, offset, mean, variance, epsilon, axis)
        return y, mean, variance, mean, variance, unused

    def running(old: Tensor, new: Tensor) -> Tensor:
        if exponential_avg_factor == 1:
            return new
        return old * (1 - exponential_avg_factor) + new * exponential_avg_factor

    batch = normalization.normalize_batch(x.astype(scale.dtype), scale, offset, epsilon, axis)
    unbiased = batch.variance * (batch.samples / op.Max(batch.samples - 1, 1))
    y = batch.y.astype(x.dtype)
    return y, running(mean, batch.mean), running(variance, unbiased), batch.mean, batch.variance, unused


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
    x, axis = _with_channel_axis(x, data_format)
    wide = x.astype(scale.dtype)
    reciprocal = 1 / op.Sqrt(variance + epsilon)
    scale = along_axis(scale, x, axis)
    mean = along_axis(mean, x, axis)
    reciprocal = along_axis(reciprocal, x, axis)
    dx, dscale, doffset = batch_norm_gradient(
        g.astype(wide.dtype), wide - mean, scale, reciprocal, beside_channels(x, axis), is_training
    )
    nothing = constant([], wide.dtype)
    return dx.astype(x.dtype), dscale, doffset, nothing, nothing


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
    return normalization.local_response_norm(wide, depth_radius, bias, alpha, beta, axis=-1).astype(x.dtype)


@tf_rule("LRNGrad")
def lrn_grad(g: Tensor, x: Tensor, y: Tensor, *, depth_radius: int, bias: float, alpha: float, beta: float) -> Tensor:
    return LocalResponse(3, depth_radius, depth_radius, bias, alpha, beta).backward(ranked(x, 4), g, y)


def _with_channel_axis(x: Tensor, data_format: str) -> tuple[Tensor, int]:
    """The format's name need not match the rank, but it tells one that is unknown."""
    if x.known_shape is None:
        x = ranked(x, len(data_format))
    return x, DataFormat.of_rank(x.rank, channels_last=data_format.endswith("C")).channel_axis
