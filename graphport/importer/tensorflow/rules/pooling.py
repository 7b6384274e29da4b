"""Pooling, morphological dilation and patches, with their gradients."""

import math
from collections.abc import Sequence

import numpy as np

from graphport.importer.tensorflow.registry import Static, tf_rule
from graphport.importer.tensorflow.rules.windows import DataFormat
from graphport.ir import Tensor, arange, channels_last, full, op, zeros_like
from graphport.maths import pooling
from graphport.maths.axes import entries, ranked
from graphport.maths.checks import non_negative
from graphport.maths.windows import Window, has_zero, patches, sizes

Ints = Sequence[int]

_NHWC = DataFormat("NHWC")


def _prepare(
    x: Tensor, ksize: Ints, strides: Ints, padding: str, order: DataFormat, explicit_paddings: Ints = ()
) -> tuple[Tensor, list[int], Window]:
    """The input with its channels first, the kernel's spatial sizes, and the window."""
    x = order.enter(x)
    kernel = order.steps("ksize", ksize)
    return x, kernel, order.sliding(strides, padding, explicit_paddings).over(x, kernel)


@tf_rule("MaxPool", "MaxPool3D", "AvgPool", "AvgPool3D")
def pool(
    x: Tensor,
    *,
    ksize: Ints,
    strides: Ints,
    padding: str,
    data_format: str,
    explicit_paddings: Ints = (),
    op_name: str,
) -> Tensor:
    is_max = op_name.startswith("Max")
    if is_max and data_format == "NHWC" and ksize[3] > 1:  # across the channels
        volume = ranked(x, 4)[..., None]
        y = pool(
            volume, ksize=[*ksize, 1], strides=[*strides, 1], padding=padding, data_format="NDHWC", op_name=op_name
        )
        return y.squeeze(4)
    order = DataFormat(data_format)
    x, kernel, window = _prepare(x, ksize, strides, padding, order, explicit_paddings)
    return order.leave(pooling.pool(x, kernel, window, is_max))


@tf_rule("MaxPoolV2")
def max_pool_v2(x: Tensor, ksize: Static[Ints], strides: Static[Ints], *, padding: str, data_format: str) -> Tensor:
    return pool(x, ksize=ksize, strides=strides, padding=padding, data_format=data_format, op_name="MaxPool")


@tf_rule("MaxPoolWithArgmax")
def max_pool_with_argmax(
    x: Tensor, *, ksize: Ints, strides: Ints, padding: str, include_batch_in_index: bool, Targmax: np.dtype
) -> tuple[Tensor, Tensor]:
    x, kernel, window = _prepare(x, ksize, strides, padding, _NHWC)
    empty = pooling.empty_result(x, kernel, window)
    if empty is not None:
        return channels_last(empty), channels_last(empty).astype(Targmax)
    positions = pooling.max_positions(x, kernel, window)
    argmax = channels_last(positions) * x.dim(1) + arange(x.dim(1))
    if include_batch_in_index:
        argmax += _image_starts(x)
    return channels_last(pooling.take_positions(x, positions)), argmax.astype(Targmax)


@tf_rule("MaxPoolGradWithArgmax")
def max_pool_grad_with_argmax(x: Tensor, g: Tensor, argmax: Tensor, *, include_batch_in_index: bool) -> Tensor:
    positions = _batch_positions(argmax, x, include_batch_in_index)
    summed = op.ScatterElements(full(x.size(), 0, g.dtype), positions.reshape(-1), g.reshape(-1), reduction="add")
    return summed.reshape(x.dims())


@tf_rule("MaxPoolGradGradWithArgmax")
def max_pool_grad_grad_with_argmax(x: Tensor, g: Tensor, argmax: Tensor, *, include_batch_in_index: bool) -> Tensor:
    return g.reshape(-1)[_batch_positions(argmax, x, include_batch_in_index)]


def _batch_positions(argmax: Tensor, x: Tensor, includes_batch: bool) -> Tensor:
    """Indices into the whole of x, flattened."""
    positions = non_negative(argmax, "argmax").astype(np.int64)
    return positions if includes_batch else positions + _image_starts(x)


def _image_starts(x: Tensor) -> Tensor:
    return (arange(x.dim(0)) * x.dims(1).prod()).unsqueeze(1, 2, 3)


@tf_rule("MaxPoolGrad", "MaxPool3DGrad", "MaxPoolGradGrad", "MaxPool3DGradGrad")
def max_pool_grad(
    x: Tensor,
    y: Tensor,
    g: Tensor,
    *,
    ksize: Ints,
    strides: Ints,
    padding: str,
    data_format: str,
    explicit_paddings: Ints = (),
    op_name: str,
) -> Tensor:
    order = DataFormat(data_format)
    is_second = "GradGrad" in op_name
    if has_zero(*g.known_shape or (), *y.known_shape or ()):
        return zeros_like(y if is_second else x)
    x, kernel, window = _prepare(x, ksize, strides, padding, order, explicit_paddings)
    if is_second:
        return order.leave(pooling.take_positions(order.enter(g), pooling.max_positions(x, kernel, window)))
    return order.leave(pooling.max_pool_gradient(x, order.enter(g), kernel, window))


@tf_rule("MaxPoolGradV2", "MaxPoolGradGradV2")
def max_pool_grad_v2(
    x: Tensor,
    y: Tensor,
    g: Tensor,
    ksize: Static[Ints],
    strides: Static[Ints],
    *,
    padding: str,
    data_format: str,
    op_name: str,
) -> Tensor:
    return max_pool_grad(
        x, y, g, ksize=ksize, strides=strides, padding=padding, data_format=data_format, op_name=op_name
    )


@tf_rule("AvgPoolGrad", "AvgPool3DGrad")
def average_pool_grad(
    shape: Tensor, g: Tensor, *, ksize: Ints, strides: Ints, padding: str, data_format: str
) -> Tensor:
    order = DataFormat(data_format)
    g = order.enter(g)
    kernel = order.steps("ksize", ksize)
    if has_zero(*g.shape):
        return full(shape, 0, g.dtype)
    spatial = order.spatial(entries(shape.reshape(g.rank)))
    window = order.sliding(strides, padding).window(spatial, kernel)
    return order.leave(pooling.average_pool_gradient(g, spatial, kernel, window))


@tf_rule("ExtractImagePatches", "ExtractVolumePatches")
def extract_patches(x: Tensor, *, ksizes: Ints, strides: Ints, padding: str, rates: Ints = ()) -> Tensor:
    order = DataFormat.of_rank(len(ksizes), channels_last=True)
    x = order.enter(x)
    kernel = order.steps("ksizes", ksizes)
    window = order.sliding(strides, padding, dilations=rates).over(x, kernel)
    if len(kernel) == 3 and padding == "SAME":  # here alone, windows that leave elements over are centered
        spare = op.Max((x.dims(2) + window.strides - 1) % window.strides + 1 - kernel, 0)
        x = op.Slice(x, spare / 2, x.dims(2), [2, 3, 4])
    windows = patches(x, kernel, window)
    output_axes = range(2, windows.rank, 2)
    kernel_axes = range(3, windows.rank, 2)
    windows = windows.transpose(0, *output_axes, *kernel_axes, 1)
    return windows.reshape(windows.dims(0, x.rank - 1), x.dim(1) * math.prod(kernel))


@tf_rule("Dilation2D")
def dilation(x: Tensor, w: Tensor, *, strides: Ints, rates: Ints, padding: str) -> Tensor:
    x = _NHWC.enter(x)
    w = ranked(w, 3)
    window = _NHWC.sliding(strides, padding, dilations=rates).over(x, sizes(w)[:2])
    return _NHWC.leave(pooling.dilate(x, w, window))


@tf_rule("Dilation2DBackpropInput", "Dilation2DBackpropFilter")
def dilation_grad(x: Tensor, w: Tensor, g: Tensor, *, strides: Ints, rates: Ints, padding: str, op_name: str) -> Tensor:
    x = _NHWC.enter(x)
    w = ranked(w, 3)
    window = _NHWC.sliding(strides, padding, dilations=rates).over(x, sizes(w)[:2])
    dx, dw = pooling.dilation_gradients(x, w, _NHWC.enter(g), window)
    return _NHWC.leave(dx) if op_name.endswith("Input") else dw
