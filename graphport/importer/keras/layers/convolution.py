"""Convolutions and pools."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.keras.registry import Activation, rule
from graphport.ir import Tensor, op, stack, where
from graphport.maths import pooling
from graphport.maths.axes import Size
from graphport.maths.convolution import conv, depthwise_conv, filters_first, transposed_conv
from graphport.maths.operands import require_shape
from graphport.maths.windows import Layout, Padding, Sliding, extents, patches, sizes

PerAxis = int | Sequence[int]

_PADDINGS = {"valid": Padding.VALID, "same": Padding.SAME, "causal": Padding.CAUSAL}
_LAYOUTS = {None: Layout.CHANNELS_LAST, "channels_last": Layout.CHANNELS_LAST, "channels_first": Layout.CHANNELS_FIRST}


def layout_of(data_format: str | None) -> Layout:
    if data_format not in _LAYOUTS:
        raise InvalidModel(f"{data_format!r} is no data_format")
    return _LAYOUTS[data_format]


def per_axis(given: PerAxis, x: Tensor) -> list[int]:
    """A positive number for each spatial axis of `x`."""
    count = x.rank - 2
    numbers = [given] * count if isinstance(given, int) else list(given)
    if len(numbers) != count or not all(type(number) is int and number > 0 for number in numbers):
        raise InvalidModel(f"{given} is not a positive number for each of {count} axes")
    return numbers


def sliding_of(x: Tensor, strides: PerAxis, padding: str, dilation_rate: PerAxis = 1) -> Sliding:
    if padding.lower() not in _PADDINGS:
        raise Unsupported(f"graphport does not implement padding={padding!r}")
    return Sliding(per_axis(strides, x), _PADDINGS[padding.lower()], per_axis(dilation_rate, x))


def refuse_theano(backend: str | None) -> None:
    if backend == "theano":
        raise Unsupported(
            "Theano flips kernels and pads otherwise than TensorFlow. "
            "Load the model in Keras 2.2 on TensorFlow, which converts it, and save it again"
        )


# Convolutions


@rule("Conv1D", "Conv2D", "Conv3D")
def convolution(
    x: Tensor,
    *,
    kernel: Tensor,
    bias: Tensor | None = None,
    filters: int,
    kernel_size: PerAxis,
    strides: PerAxis,
    padding: str,
    data_format: str | None = None,
    dilation_rate: PerAxis = 1,
    groups: int = 1,
    activation: Activation,
    backend: str | None,
) -> Tensor:
    refuse_theano(backend)
    layout = layout_of(data_format)
    x = layout.enter(x.astype(kernel.dtype))
    channels = x.shape[1]
    depth = channels // groups if isinstance(channels, int) else channels
    require_shape("the kernel", kernel, (*per_axis(kernel_size, x), depth, filters))
    y = conv(x, filters_first(kernel), sliding_of(x, strides, padding, dilation_rate), bias, groups)
    return activation(layout.leave(y))


@rule(
    "DepthwiseConv1D",
    "DepthwiseConv2D",
    "SeparableConv1D",
    "SeparableConv2D",
    ignores=["filters", "groups", "depth_multiplier"],
)
def separable_convolution(
    x: Tensor,
    *,
    depthwise_kernel: Tensor,
    pointwise_kernel: Tensor | None = None,
    bias: Tensor | None = None,
    kernel_size: PerAxis,
    strides: PerAxis,
    padding: str,
    data_format: str | None = None,
    dilation_rate: PerAxis = 1,
    activation: Activation,
    backend: str | None,
) -> Tensor:
    refuse_theano(backend)
    layout = layout_of(data_format)
    x = layout.enter(x.astype(depthwise_kernel.dtype))
    require_shape("the kernel", depthwise_kernel, (*per_axis(kernel_size, x), x.shape[1], "multiplier"))
    sliding = sliding_of(x, strides, padding, dilation_rate)
    if pointwise_kernel is None:
        y = depthwise_conv(x, depthwise_kernel, sliding, bias)
    else:
        spread = depthwise_conv(x, depthwise_kernel, sliding)
        y = conv(spread, filters_first(pointwise_kernel), sliding_of(x, 1, "valid"), bias)
    return activation(layout.leave(y))


@rule("Conv1DTranspose", "Conv2DTranspose", "Conv3DTranspose", ignores=["groups"])
def transposed_convolution(
    x: Tensor,
    *,
    kernel: Tensor,
    bias: Tensor | None = None,
    filters: int,
    kernel_size: PerAxis,
    strides: PerAxis,
    padding: str,
    output_padding: PerAxis | None = None,
    data_format: str | None = None,
    dilation_rate: PerAxis = 1,
    activation: Activation,
    backend: str | None,
) -> Tensor:
    refuse_theano(backend)
    layout = layout_of(data_format)
    x = layout.enter(x.astype(kernel.dtype))
    kernel_size = per_axis(kernel_size, x)
    require_shape("the kernel", kernel, (*kernel_size, filters, x.shape[1]))
    sliding = sliding_of(x, strides, padding, dilation_rate)
    extras: list[Any] = output_padding if isinstance(output_padding, list) else [output_padding] * len(kernel_size)
    axes = zip(sizes(x, 2), extents(kernel_size, sliding.dilations), sliding.strides, extras, strict=True)
    spatial = [_grown_size(*axis, padding=sliding.padding) for axis in axes]
    y = transposed_conv(x, filters_first(kernel), spatial, sliding, bias)
    return activation(layout.leave(y))


def _grown_size(size: Size, span: Size, stride: int, extra: int | None, *, padding: object) -> Size:
    if padding is Padding.SAME:
        last = stride if extra is None else span % 2 + extra
    else:
        last = max(span, stride) if extra is None else span + extra
    return (size - 1) * stride + last


@rule("LocallyConnected1D", "LocallyConnected2D")
def locally_connected(
    x: Tensor,
    *,
    kernel: Tensor,
    bias: Tensor | None = None,
    filters: int,
    kernel_size: PerAxis,
    strides: PerAxis,
    padding: str,
    data_format: str | None = None,
    implementation: int = 1,
    activation: Activation,
) -> Tensor:
    """Each position has a kernel of its own: [positions, window, filters]."""
    layout = layout_of(data_format)
    if implementation != 1 or layout is Layout.CHANNELS_FIRST:
        raise Unsupported("graphport implements it only with implementation=1 and channels last")
    x = layout.enter(x)
    kernel_size = per_axis(kernel_size, x)
    cells = patches(x, kernel_size, sliding_of(x, strides, padding).over(x, kernel_size))
    windows = cells.transpose(0, *range(2, cells.rank, 2), *range(3, cells.rank, 2), 1)
    y = windows.reshape(x.dim(0), kernel.dim(0), 1, kernel.dim(1)) @ kernel
    y = y.reshape(windows.dims(0, x.rank - 1), filters)
    return activation(y if bias is None else y + bias)


# Pools


@rule("MaxPooling1D", "MaxPooling2D", "MaxPooling3D", "ops.MaxPool")
@rule("AveragePooling1D", "AveragePooling2D", "AveragePooling3D", "ops.AveragePool")
def pool(
    x: Tensor,
    *,
    pool_size: PerAxis,
    strides: PerAxis | None = None,
    padding: str = "valid",
    data_format: str | None = None,
    kind: str,
    backend: str | None,
) -> Tensor:
    if padding != "valid":
        refuse_theano(backend)
    layout = layout_of(data_format)
    x = layout.enter(x)
    kernel = per_axis(pool_size, x)
    window = sliding_of(x, strides or kernel, padding).over(x, kernel)
    return layout.leave(pooling.pool(x, kernel, window, is_max="Max" in kind))


@rule("GlobalMaxPooling1D", "GlobalMaxPooling2D", "GlobalMaxPooling3D")
def global_max_pool(x: Tensor, *, data_format: str | None = None, keepdims: bool = False) -> Tensor:
    return x.max(_spatial_axes(x, data_format), bool(keepdims))


@rule("GlobalAveragePooling1D", "GlobalAveragePooling2D", "GlobalAveragePooling3D")
def global_average_pool(
    x: Tensor, mask: Tensor | None = None, *, data_format: str | None = None, keepdims: bool = False
) -> Tensor:
    axes = _spatial_axes(x, data_format)
    if mask is None:
        return x.mean(axes, bool(keepdims))
    channel_axis = 1 if data_format == "channels_first" else 2
    mask = mask.astype(bool).unsqueeze(channel_axis)
    return where(mask, x, 0).sum(axes, keepdims) / mask.astype(x.dtype).sum(axes, keepdims)


@rule("AdaptiveMaxPooling1D", "AdaptiveMaxPooling2D", "AdaptiveMaxPooling3D", "ops.AdaptiveMaxPool")
@rule("AdaptiveAveragePooling1D", "AdaptiveAveragePooling2D", "AdaptiveAveragePooling3D", "ops.AdaptiveAveragePool")
def adaptive_pool(x: Tensor, *, output_size: PerAxis, data_format: str | None = None, kind: str) -> Tensor:
    reduce = Tensor.max if "Max" in kind else Tensor.mean
    for axis, count in zip(_spatial_axes(x, data_format), per_axis(output_size, x)):
        x = _pool_into(x, axis, count, reduce)
    return x


def _pool_into(x: Tensor, axis: int, count: int, reduce: Callable[..., Tensor]) -> Tensor:
    """`count` windows that cover the axis, and overlap where it does not divide evenly."""
    size = x.shape[axis]
    if not isinstance(size, int):
        raise Unsupported("its input's size must be known; --shape gives the inputs' shapes")
    if size % count == 0:
        return reduce(x.reshape(x.dims(0, axis), count, size // count, x.dims(axis + 1)), axis + 1)
    windows = [np.arange(index * size // count, math.ceil((index + 1) * size / count)) for index in range(count)]
    return stack([reduce(op.Gather(x, window, axis=axis), axis) for window in windows], axis)


def _spatial_axes(x: Tensor, data_format: str | None) -> range:
    return range(2, x.rank) if layout_of(data_format) is Layout.CHANNELS_FIRST else range(1, x.rank - 1)
