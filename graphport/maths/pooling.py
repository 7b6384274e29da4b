"""Pooling and its gradients in standard ops: any rank, channels first, pads that may vary."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphport.ir import Tensor, arange, constant, full, op, values, vector, where, zeros_like
from graphport.maths.convolution import Size, Window, extents, input_gradient, pad_spatial, sizes, window_of


def lowest(dtype: np.dtype[Any]) -> Any:
    return -np.inf if values.is_float(dtype) else np.iinfo(dtype).min


def pooling_window(x: Tensor, kernel: Sequence[int], *, ceil_mode: int = 0, **attributes: Any) -> Window:
    """The window of an ONNX pooling node, with what `ceil_mode` adds as further padding."""
    window = window_of(x, kernel, **attributes)
    rank = len(kernel)
    if not ceil_mode or attributes.get("auto_pad", "NOTSET") != "NOTSET":
        return window
    # One more window fits if it is cut short, provided that it starts before the padding at the end.
    limits = zip(window.pads[rank:], window.strides, extents(kernel, window.dilations))
    ends = [min(end + stride - 1, span - 1) for end, stride, span in limits]
    return replace(window, pads=[*window.pads[:rank], *ends])


def max_pool(x: Tensor, kernel: Sequence[int], window: Window) -> Tensor:
    if not window.is_static:
        x = pad_spatial(x, window.pads, lowest(x.dtype))
    return op.MaxPool(x, **_attributes(kernel, window))


def average_pool(x: Tensor, kernel: Sequence[int], window: Window) -> Tensor:
    """The mean of each window's cells, padding left out."""
    if window.is_static:
        return op.AveragePool(x, **_attributes(kernel, window))
    padded_means = op.AveragePool(pad_spatial(x, window.pads), **_attributes(kernel, window))
    return padded_means / _coverage(sizes(x, 2), kernel, window, x.dtype)


def max_positions(x: Tensor, kernel: Sequence[int], window: Window) -> Tensor:
    """Where each window's first maximum lies, as an index into the flattened spatial axes."""
    if x.dtype.kind in "iu" and x.dtype.itemsize == 8:
        # no type that MaxPool takes holds these, but one holds their ranks
        x = op.Unique(x, outputs=3)[2].astype(np.float64).reshape(x.dims())
    spatial = sizes(x, 2)
    padded = pad_spatial(x, window.pads, lowest(x.dtype))
    largest, flat = op.MaxPool(padded, outputs=2, **_attributes(kernel, window, pads=False))
    found = constant(0)
    first = constant(0)
    step = constant(1)
    for axis in reversed(range(len(kernel))):
        size = padded.dim(2 + axis)
        begin = window.pads[axis]
        starts = arange(largest.dim(2 + axis)) * window.strides[axis] - begin
        starts = where(starts < 0, starts % window.dilations[axis], starts)
        first += starts.unsqueeze(range(1, len(kernel) - axis)) * step
        found += (flat % size - begin) * step
        flat = flat / size
        step = step * spatial[axis]
    # onnxruntime names no cell of a window that holds nothing above the lowest number.
    floor = np.finfo(x.dtype).min if x.dtype in (np.float32, np.float64) else lowest(x.dtype)
    first = first.expand(largest.dims())
    return where((largest > floor) & (largest > take_positions(x, first)), found, first)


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
    if not count_pads and not (window.is_static and not any(window.pads)):
        g = g / _coverage(spatial, kernel, window, g.dtype)
    return spread(g / int(np.prod(kernel)), spatial, kernel, window)


def spread(g: Tensor, spatial: Sequence[Size], kernel: Sequence[int], window: Window) -> Tensor:
    """The gradient of summing each window: every cell gets the values of all the windows that hold it."""
    planes = g.reshape(g.dim(0) * g.dim(1), 1, g.dims(2))
    return input_gradient(planes, full([1, 1, kernel], 1, g.dtype), spatial, window).reshape(g.dims(0, 2), spatial)


def _coverage(spatial: Sequence[Size], kernel: Sequence[int], window: Window, dtype: np.dtype[Any]) -> Tensor:
    """The share of each window that is not padding."""
    inside = pad_spatial(full([1, 1, spatial], 1, dtype), window.pads)
    return op.AveragePool(inside, **_attributes(kernel, window, pads=False))


def _attributes(kernel: Sequence[int], window: Window, pads: bool = True) -> dict[str, Any]:
    return {
        "kernel_shape": kernel,
        "strides": window.strides,
        "pads": window.pads if pads and window.is_static else None,
        "dilations": window.dilations if max(window.dilations) > 1 else None,
    }


def _flat(x: Tensor) -> Tensor:
    return x.reshape(x.dims(0, 2), vector(x.dims(2)).prod())
