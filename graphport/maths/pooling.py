"""Pooling and its gradients: any rank, channels first, pads that may vary."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import ml_dtypes
import numpy as np

from graphport.ir import Tensor, arange, constant, full, op, values, where, zeros_like
from graphport.maths.axes import Size, numbered
from graphport.maths.convolution import input_gradient
from graphport.maths.provenance import may_mark_gaps
from graphport.maths.windows import Window, extents, has_zero, pad_spatial, patches, sizes, window_of


def lowest(dtype: np.dtype) -> float:
    """What no maximum is below."""
    return -np.inf if values.is_float(dtype) else np.iinfo(dtype).min


def pooling_window(
    x: Tensor,
    kernel: Sequence[int],
    *,
    auto_pad: str = "NOTSET",
    strides: Sequence[int] = (),
    pads: Sequence[int] = (),
    dilations: Sequence[int] = (),
    ceil_mode: int = 0,
    **_: object,
) -> Window:
    """The window of one of the IR's pooling nodes, with what `ceil_mode` adds as further padding."""
    window = window_of(x, kernel, auto_pad=auto_pad, strides=strides, pads=pads, dilations=dilations)
    if not ceil_mode or auto_pad != "NOTSET":
        return window
    # One more window fits if it is cut short, provided that it starts before the padding at the end.
    limits = zip(window.ends, window.strides, extents(kernel, window.dilations))
    ends = [min(end + stride - 1, span - 1) for end, stride, span in limits]
    return replace(window, pads=[*window.begins, *ends])


def pool(x: Tensor, kernel: Sequence[int], window: Window, is_max: bool) -> Tensor:
    """As in TensorFlow and LiteRT: only whole windows count, and a maximum passes over missing values."""
    empty = empty_result(x, kernel, window)
    if empty is not None:
        return empty
    pooled = max_pool(without_gaps(x), kernel, window) if is_max else average_pool(x, kernel, window)
    return _whole_windows(pooled, x, kernel, window)


def empty_result(x: Tensor, kernel: Sequence[int], window: Window) -> Tensor | None:
    """The result of any pool, if it is known to have no elements."""
    out = window.output_sizes(sizes(x, 2), kernel)
    if has_zero(*x.shape, *out):
        return full([x.dims(0, 2), out], 0, x.dtype)
    return None


def _whole_windows(pooled: Tensor, x: Tensor, kernel: Sequence[int], window: Window) -> Tensor:
    """A pool of `x`, less the window that onnxruntime makes up for an input a little shorter than the kernel.

    The feature maps of an image are left alone: to cut them would take them out of onnxruntime's blocked layout.
    `passes.short_maps` rejects an image that is too small instead.
    """
    is_image_layer = sum(size != 1 for size in x.shape[2:]) > 1 and not may_mark_gaps(x)
    if is_image_layer or not window.is_static:
        return pooled
    counts = window.output_sizes(sizes(x, 2), kernel)
    crops = []
    for axis, count in enumerate(counts):
        padded_kernel = kernel[axis] - window.begins[axis] - window.ends[axis]
        may_be_short = isinstance(count, Tensor) and window.strides[axis] > 1 and padded_kernel > 1
        crops.append(slice(count) if may_be_short else slice(None))
    return pooled[:, :, *crops]


def without_gaps(x: Tensor) -> Tensor:
    """x with the lowest number for each NaN that marks a missing value, so that a max pool passes over it."""
    if not may_mark_gaps(x):
        return x
    floor = _lowest_finite(x.dtype)
    return where(x > floor, x, floor)


def max_pool(x: Tensor, kernel: Sequence[int], window: Window) -> Tensor:
    if not window.is_static:
        x = pad_spatial(x, window.pads, lowest(x.dtype))
    return op.MaxPool(x, **_attributes(kernel, window))


def average_pool(x: Tensor, kernel: Sequence[int], window: Window, count_pads: bool = False) -> Tensor:
    """The mean of each window. Padding is left out, or with `count_pads` taken as zeros."""
    if _is_global(x, kernel, window):
        return op.GlobalAveragePool(x)  # onnxruntime sums it faster, and with less rounding
    if window.is_static:
        return op.AveragePool(x, count_include_pad=count_pads or None, **_attributes(kernel, window))
    leaves_no_gaps = max(window.dilations) == 1 and all(size >= step for size, step in zip(kernel, window.strides))
    if window.is_same and leaves_no_gaps:  # only then does onnxruntime pad rightly; and it divides once, exactly
        attributes = _attributes(kernel, window)
        return op.AveragePool(x, auto_pad="SAME_UPPER", count_include_pad=count_pads or None, **attributes)
    padded_means = op.AveragePool(pad_spatial(x, window.pads), **_attributes(kernel, window))
    if count_pads:
        return padded_means
    return padded_means / _coverage(sizes(x, 2), kernel, window, x.dtype)


def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(range(2, x.rank), keepdims=True)


def global_max_pool(x: Tensor) -> Tensor:
    return x.max(range(2, x.rank), keepdims=True)


def max_positions(x: Tensor, kernel: Sequence[int], window: Window) -> Tensor:
    """Where each window's first maximum lies, as an index into the flattened spatial axes."""
    if x.dtype.kind in "iu" and x.dtype.itemsize == 8:
        # No type that MaxPool takes holds these, but one holds their ranks.
        _, _, ranks = op.Unique(x, outputs=3)
        x = ranks.astype(np.float64).reshape(x.dims())
    spatial = sizes(x, 2)
    padded = pad_spatial(x, window.pads, lowest(x.dtype))
    largest, padded_index = op.MaxPool(padded, outputs=2, **_attributes(kernel, window, pads=False))
    found = constant(0)
    first = constant(0)  # each window's first element that is not padding
    step = constant(1)
    for axis in reversed(range(len(kernel))):
        size = padded.dim(2 + axis)
        begin = window.pads[axis]
        starts = arange(largest.dim(2 + axis)) * window.strides[axis] - begin
        starts = where(starts < 0, starts % window.dilations[axis], starts)
        first += starts.unsqueeze(range(1, len(kernel) - axis)) * step
        found += (padded_index % size - begin) * step
        padded_index = padded_index / size
        step = step * spatial[axis]
    # onnxruntime names no element of a window that holds nothing above the lowest number.
    floor = np.finfo(x.dtype).min if x.dtype in (np.float32, np.float64) else lowest(x.dtype)
    first = first.expand(largest.dims())
    is_named = (largest > floor) & (largest > take_positions(x, first))
    return where(is_named, found, first)


def take_positions(x: Tensor, positions: Tensor) -> Tensor:
    return op.GatherElements(_flat(x), _flat(positions), axis=2).reshape(positions.dims())


def add_at_positions(x: Tensor, positions: Tensor, g: Tensor) -> Tensor:
    """The gradient of `take_positions`."""
    blank = zeros_like(_flat(x).astype(g.dtype))
    return op.ScatterElements(blank, _flat(positions), _flat(g), axis=2, reduction="add").reshape(x.dims())


def max_pool_gradient(x: Tensor, g: Tensor, kernel: Sequence[int], window: Window) -> Tensor:
    """All of a window's gradient goes to its first maximum."""
    return add_at_positions(x, max_positions(x, kernel, window), g)


def average_pool_gradient(
    g: Tensor, spatial: Sequence[Size], kernel: Sequence[int], window: Window, count_pads: bool = False
) -> Tensor:
    if window.is_padded and not count_pads:
        g = g / _coverage(spatial, kernel, window, g.dtype)
    return spread(g / math.prod(kernel), spatial, kernel, window)


def spread(g: Tensor, spatial: Sequence[Size], kernel: Sequence[int], window: Window) -> Tensor:
    """The gradient of summing each window: every element gets the values of all the windows that hold it."""
    planes = g.reshape(g.dim(0) * g.dim(1), 1, g.dims(2))
    ones = full([1, 1, kernel], 1, g.dtype)
    return input_gradient(planes, ones, spatial, window).reshape(g.dims(0, 2), spatial)


# Grayscale dilation is a max pool that first adds a filter, [height, width, channels], to each window.


def dilate(x: Tensor, w: Tensor, window: Window) -> Tensor:
    raised, _ = _raised_windows(x, w, window)
    return raised.max(-1)


def dilation_gradients(x: Tensor, w: Tensor, g: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    """For the input and for the filter."""
    raised, positions = _raised_windows(x, w, window)
    best = op.ArgMax(raised, axis=-1)
    position = op.GatherElements(positions.expand(raised.dims()), best, axis=-1).squeeze(-1)
    g = where(position < 0, 0, g)
    dx = add_at_positions(x, position, g)
    filters = w.moveaxis(2, 0).expand(x.dim(0), 1, 1, 1)
    dw_by_image = add_at_positions(filters, best.squeeze(-1), g)
    return dx, dw_by_image.sum(0).moveaxis(0, 2)


def _raised_windows(x: Tensor, w: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    """Each window plus the filter, as [batch, channels, rows, columns, tap]; and the taps' positions, or -1."""
    kernel = sizes(w)[:2]

    def taps(image: Tensor, fill: int) -> Tensor:
        found = patches(image, kernel, window, fill).swapaxes(3, 4)
        return found.reshape(found.dims(0, 4), w.dim(0) * w.dim(1))

    positions = taps(numbered(x.dims(2)).unsqueeze(0, 1), -1)
    raised = taps(x, 0) + w.moveaxis(2, 0).reshape(w.dim(2), 1, 1, w.dim(0) * w.dim(1))
    return where(positions < 0, _lowest_finite(x.dtype), raised), positions


def _is_global(x: Tensor, kernel: Sequence[int], window: Window) -> bool:
    return not window.is_padded and x.shape[2:] == tuple(kernel) and max(window.dilations) == 1


def _lowest_finite(dtype: np.dtype) -> float:
    return np.iinfo(dtype).min if dtype.kind in "iu" else float(ml_dtypes.finfo(dtype).min)


def _coverage(spatial: Sequence[Size], kernel: Sequence[int], window: Window, dtype: np.dtype) -> Tensor:
    """The share of each window that is not padding."""
    inside = pad_spatial(full([1, 1, spatial], 1, dtype), window.pads)
    return op.AveragePool(inside, **_attributes(kernel, window, pads=False))


def _attributes(kernel: Sequence[int], window: Window, pads: bool = True) -> dict[str, Sequence[Size] | None]:
    return {
        "kernel_shape": kernel,
        "strides": window.strides,
        "pads": window.pads if pads and window.is_static else None,
        "dilations": window.dilations if max(window.dilations) > 1 else None,
    }


def _flat(x: Tensor) -> Tensor:
    return x.reshape(x.dims(0, 2), x.dims(2).prod())
