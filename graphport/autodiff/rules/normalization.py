"""Normalization layers."""

from __future__ import annotations

from graphport.autodiff.registry import Gradients, definition, gradient
from graphport.autodiff.rules.convolution import before_channels_first
from graphport.autodiff.rules.reductions import split_zeros
from graphport.ir import Tensor, along_channels, channels_first, channels_last, op
from graphport.maths.convolution import channel_sums
from graphport.maths.normalization import (
    LocalResponse,
    beside_channels,
    inverse_rms,
    standardized,
    standardized_gradient,
    trailing_axes,
    training_batch_norm,
)
from graphport.schemas import nd4j
from graphport.schemas.layers import layer_norm_bp


@gradient("BatchNormalization")
def batch_norm(
    g: Tensor,
    out: Tensor,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    training_mode: int = 0,
) -> Gradients:
    factor = along_channels(scale, x)
    dbias = channel_sums(g)
    if training_mode:
        normal, reciprocal = standardized(x, beside_channels(x), epsilon)
        dx = standardized_gradient(g, normal, reciprocal, beside_channels(x)) * factor
        return dx, channel_sums(g * normal).astype(scale.dtype), dbias.astype(bias.dtype)
    reciprocal = (1 / op.Sqrt(variance + epsilon)).astype(x.dtype)
    slope = scale.astype(x.dtype) * reciprocal
    dscale = channel_sums(g * (x - along_channels(mean, x))) * reciprocal
    dmean = -dbias * slope
    dvariance = dscale * slope * reciprocal * -0.5
    dx = g * along_channels(slope, x)
    return (
        dx,
        dscale.astype(scale.dtype),
        dbias.astype(bias.dtype),
        dmean.astype(mean.dtype),
        dvariance.astype(variance.dtype),
    )


# For gradients that come in through the running statistics.
definition("BatchNormalization")(training_batch_norm)


@gradient("LayerNormalization", broadcasts=True)
def layer_norm(
    g: Tensor,
    out: Tensor,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
) -> Gradients:
    axes = range(axis % x.rank, x.rank)
    parameters = [scale] if bias is None else [scale, bias]
    if all(parameter.known_shape == x.shape[axes[0] :] for parameter in parameters):
        return layer_norm_bp(x, *parameters, g, epsilon=epsilon)
    normal, reciprocal = standardized(x, axes, epsilon)
    return standardized_gradient(g * scale, normal, reciprocal, axes), g * normal, g


@gradient("RMSNormalization", broadcasts=True)
def rms_norm(g: Tensor, out: Tensor, x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5) -> Gradients:
    axes = trailing_axes(x, axis)
    reciprocal = inverse_rms(x, axes, epsilon).astype(x.dtype)
    normal = x * reciprocal
    scaled = (g * scale).astype(x.dtype)
    return (scaled - normal * (scaled * normal).mean(axes, keepdims=True)) * reciprocal, g * normal.astype(g.dtype)


@gradient("InstanceNormalization")
def instance_norm(
    g: Tensor, out: Tensor, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Gradients:
    normal, reciprocal = standardized(x, range(2, x.rank), epsilon)
    dx = standardized_gradient(g, normal, reciprocal * along_channels(scale, x), range(2, x.rank))
    return dx, channel_sums(g * normal), channel_sums(g)


@gradient("GroupNormalization")
def group_norm(
    g: Tensor, out: Tensor, x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5
) -> Gradients:
    grouped = (x.dim(0), num_groups, x.dims(1).prod() / num_groups)
    normal, reciprocal = standardized(x.reshape(grouped), [2], epsilon)
    dx = standardized_gradient((g * along_channels(scale, x)).reshape(grouped), normal, reciprocal, [2])
    return dx.reshape(x.dims()), channel_sums(g * normal.reshape(x.dims())), channel_sums(g)


@gradient("LpNormalization")
def lp_norm(g: Tensor, out: Tensor, x: Tensor, *, axis: int = -1, p: int = 2) -> Gradients:
    # The op gives 0 for a vector of zeros, and so does its gradient.
    is_zero, norm = split_zeros(x.reduce(f"ReduceL{p}", axis, keepdims=True))
    direction = out if p == 2 else op.Sign(x)
    return ((g - direction * (g * out).sum(axis, keepdims=True)) * ((1 - is_zero) / norm),)


@gradient("LRN")
def lrn(
    g: Tensor, out: Tensor, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Gradients:
    # ONNX scales the window's mean by alpha, and ND4J its sum. ND4J has no even windows, and only rank 4.
    if size % 2 == 0 or x.rank != 4:
        return (LocalResponse.of_onnx(size, alpha, beta, bias).backward(x, g),)
    attributes = {"depth": size // 2, "bias": bias, "alpha": alpha / size, "beta": beta}
    if (source := before_channels_first(x)) is not None:
        return (channels_first(nd4j.lrn_bp(source, channels_last(g), **attributes)),)
    return (nd4j.lrn_bp(x, g, data_format="NCHW", **attributes),)
