"""Pooling, morphological dilation and patches, with their gradients."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from graphport.importer.tensorflow.registry import Static, tf_rule
from graphport.importer.tensorflow.rules.windows import Layout, has_zero, output_sizes
from graphport.ir import Tensor, arange, channels_last, full, op, where, zeros_like
from graphport.maths import pooling
from graphport.maths.axes import entries, ranked
from graphport.maths.convolution import Window, patches, sizes

Ints = Sequence[int]

_NHWC = Layout("NHWC")


def _prepare(
    x: Tensor, ksize: Ints, strides: Ints, padding: str, layout: Layout, explicit_paddings: Ints = ()
) -> tuple[Tensor, list[int], Window]:
    x = layout.enter(x)
    kernel = layout.steps("ksize", ksize)
    return x, kernel, layout.window(sizes(x, 2), kernel, strides, padding, explicit_paddings)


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
        along = {"ksize": [*ksize, 1], "strides": [*strides, 1], "padding": padding}
        return pool(ranked(x, 4)[..., None], **along, data_format="NDHWC", op_name=op_name).squeeze(4)  # type: ignore[arg-type]
    layout = Layout(data_format)
    x, kernel, window = _prepare(x, ksize, strides, padding, layout, explicit_paddings)
    out = output_sizes(sizes(x, 2), kernel, window)
    if has_zero(*x.shape, *out):
        return layout.leave(full([x.dims(0, 2), out], 0, x.dtype))
    return layout.leave((pooling.max_pool if is_max else pooling.average_pool)(x, kernel, window))


@tf_rule("MaxPoolV2")
def max_pool_v2(x: Tensor, ksize: Static[Ints], strides: Static[Ints], *, padding: str, data_format: str) -> Tensor:
    return pool(x, ksize=ksize, strides=strides, padding=padding, data_format=data_format, op_name="MaxPool")


@tf_rule("MaxPoolWithArgmax")
def max_pool_with_argmax(
    x: Tensor, *, ksize: Ints, strides: Ints, padding: str, include_batch_in_index: bool, Targmax: np.dtype[Any]
) -> tuple[Tensor, Tensor]:
    x, kernel, window = _prepare(x, ksize, strides, padding, _NHWC)
    out = output_sizes(sizes(x, 2), kernel, window)
    if has_zero(*x.shape, *out):
        return full([x.dim(0), out, x.dim(1)], 0, x.dtype), full([x.dim(0), out, x.dim(1)], 0, Targmax)
    positions = pooling.max_positions(x, kernel, window)
    argmax = channels_last(positions) * x.dim(1) + arange(x.dim(1))
    if include_batch_in_index:
        argmax += _image_starts(x)
    return channels_last(pooling.take_positions(x, positions)), argmax.astype(Targmax)


@tf_rule("MaxPoolGradWithArgmax")
def max_pool_grad_with_argmax(x: Tensor, g: Tensor, argmax: Tensor, *, include_batch_in_index: bool) -> Tensor:
    cells = argmax.astype(np.int64) if include_batch_in_index else argmax.astype(np.int64) + _image_starts(x)
    summed = op.ScatterElements(full(x.size(), 0, g.dtype), cells.reshape(-1), g.reshape(-1), reduction="add")
    return summed.reshape(x.dims())


@tf_rule("MaxPoolGradGradWithArgmax")
def max_pool_grad_grad_with_argmax(x: Tensor, g: Tensor, argmax: Tensor, *, include_batch_in_index: bool) -> Tensor:
    return g.reshape(-1)[argmax if include_batch_in_index else argmax.astype(np.int64) + _image_starts(x)]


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
    layout = Layout(data_format)
    is_second = "GradGrad" in op_name
    if has_zero(*g.known_shape or (), *y.known_shape or ()):
        return zeros_like(y if is_second else x)
    x, kernel, window = _prepare(x, ksize, strides, padding, layout, explicit_paddings)
    if is_second:
        return layout.leave(pooling.take_positions(layout.enter(g), pooling.max_positions(x, kernel, window)))
    return layout.leave(pooling.max_pool_gradient(x, layout.enter(g), kernel, window))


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
    layout = Layout(data_format)
    g = layout.enter(g)
    kernel = layout.steps("ksize", ksize)
    if has_zero(*g.shape):
        return full(shape, 0, g.dtype)
    spatial = layout.spatial(entries(shape.reshape(g.rank)))
    window = layout.window(spatial, kernel, strides, padding)
    return layout.leave(pooling.average_pool_gradient(g, spatial, kernel, window))


@tf_rule("ExtractImagePatches", "ExtractVolumePatches")
def extract_patches(x: Tensor, *, ksizes: Ints, strides: Ints, padding: str, rates: Ints = ()) -> Tensor:
    layout = Layout("NHWC" if len(ksizes) == 4 else "NDHWC")
    x = layout.enter(x)
    kernel = layout.steps("ksizes", ksizes)
    window = layout.window(sizes(x, 2), kernel, strides, padding, dilations=rates)
    if len(kernel) == 3 and padding == "SAME":  # here alone, windows that leave cells over are centered
        spare = op.Max((x.dims(2) + window.strides - 1) % window.strides + 1 - kernel, 0)
        x = op.Slice(x, spare / 2, x.dims(2), [2, 3, 4])
    cells = patches(x, kernel, window)
    cells = cells.transpose(0, *range(2, cells.rank, 2), *range(3, cells.rank, 2), 1)
    return cells.reshape(cells.dims(0, x.rank - 1), x.dim(1) * int(np.prod(kernel)))


@tf_rule("Dilation2D")
def dilation(x: Tensor, w: Tensor, *, strides: Ints, rates: Ints, padding: str) -> Tensor:
    return channels_last(_raised_cells(_NHWC.enter(x), ranked(w, 3), strides, rates, padding)[0].max(-1))


@tf_rule("Dilation2DBackpropInput", "Dilation2DBackpropFilter")
def dilation_grad(x: Tensor, w: Tensor, g: Tensor, *, strides: Ints, rates: Ints, padding: str, op_name: str) -> Tensor:
    x = _NHWC.enter(x)
    w = ranked(w, 3)
    g = _NHWC.enter(g)
    raised, positions = _raised_cells(x, w, strides, rates, padding)
    best = op.ArgMax(raised, axis=-1)
    position = op.GatherElements(positions.expand(raised.dims()), best, axis=-1).squeeze(-1)
    g = where(position < 0, 0, g)
    if op_name.endswith("Input"):
        return channels_last(pooling.add_at_positions(x, position, g))
    per_image = pooling.add_at_positions(w.moveaxis(2, 0).expand(x.dim(0), 1, 1, 1), best.squeeze(-1), g)
    return per_image.sum(0).moveaxis(0, 2)


def _raised_cells(x: Tensor, w: Tensor, strides: Ints, rates: Ints, padding: str) -> tuple[Tensor, Tensor]:
    """Each window plus the filter, as [batch, channels, rows, columns, cell]; and the cells' positions, or -1."""
    kernel = sizes(w)[:2]
    window = _NHWC.window(sizes(x, 2), kernel, strides, padding, dilations=rates)

    def cells(image: Tensor, fill: int) -> Tensor:
        found = patches(image, kernel, window, fill).swapaxes(3, 4)
        return found.reshape(found.dims(0, 4), w.dim(0) * w.dim(1))

    positions = cells(arange(x.dims(2).prod()).reshape(1, 1, x.dims(2)), -1)
    raised = cells(x, 0) + w.moveaxis(2, 0).reshape(w.dim(2), 1, 1, w.dim(0) * w.dim(1))
    return where(positions < 0, _least(x.dtype), raised), positions


def _least(dtype: np.dtype[Any]) -> Any:
    return np.iinfo(dtype).min if dtype.kind in "iu" else float(ml_dtypes.finfo(dtype).min)
