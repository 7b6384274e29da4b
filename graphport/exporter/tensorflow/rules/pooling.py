"""Pooling. What TensorFlow's own ops cannot do (dilations, positions, float64) is reduced from gathered windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphport.exporter.tensorflow.ops import emit
from graphport.exporter.tensorflow.registry import COMPOSITES, composite
from graphport.exporter.tensorflow.rules.convolution import padding_of, with_height
from graphport.exporter.tensorflow.rules.indexing import scatter_rows
from graphport.ir import Tensor, arange, channels_first, channels_last, full, op, values, vector, where, widened
from graphport.maths.convolution import Window, pad_spatial, patches, sizes, window_of
from graphport.maths.pooling import lowest, pooling_window
from graphport.passes.legalize.rules import RULES

COMPOSITES.update({name: RULES[name] for name in ("GlobalAveragePool", "GlobalMaxPool")})


@composite("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return ((abs(widened(x)) ** p).sum(range(2, x.rank), keepdims=True) ** (1 / p)).astype(x.dtype)


def _is_native(x: Tensor, window: Window) -> bool:
    return x.rank <= 5 and max(window.dilations) == 1 and values.is_float(x.dtype) and x.dtype.itemsize <= 4


def _pool(
    op_type: str, x: Tensor, kernel: Sequence[int], window: Window, padding: str | None, fill: Any = None
) -> Tensor:
    """Without a `padding` that TensorFlow knows, the window's is added beforehand, and holds `fill`."""
    if x.rank == 3:
        return _pool(op_type, x.unsqueeze(2), [1, *kernel], with_height(window), padding, fill).squeeze(2)
    x = x if padding else pad_spatial(x, window.pads, fill)
    attributes = {"ksize": [1, *kernel, 1], "strides": [1, *window.strides, 1], "padding": padding or "VALID"}
    y = emit(op_type + "3D" * (x.rank == 5), channels_last(x), **attributes)
    lengths = [
        (-(-size // stride) if padding == "SAME" else (size - span) // stride + 1) if isinstance(size, int) else None
        for size, span, stride in zip(x.shape[2:], kernel, window.strides)
    ]
    return channels_first(y.assume([x.shape[0], *lengths, x.shape[1]]))


@composite("MaxPool")
def max_pool(
    outputs: Sequence[Tensor], x: Tensor, *, kernel_shape: Sequence[int], storage_order: int = 0, **attributes: Any
) -> Any:
    window = pooling_window(x.assume([None] * (len(kernel_shape) + 2)), kernel_shape, **attributes)
    if _is_native(x, window):
        padding = padding_of(x, kernel_shape, window, attributes.get("auto_pad", "NOTSET"))
        y = _pool("MaxPool", x, kernel_shape, window, padding, lowest(x.dtype))
    else:
        y = _cells(x, kernel_shape, window, lowest(x.dtype)).max(-1)
    if not any(values.is_used(output.value) for output in outputs[1:]):
        return y
    spatial = x.dims(2)
    numbers = arange(spatial.prod())
    numbers = numbers.reshape(spatial[::-1]).transpose() if storage_order else numbers.reshape(spatial)
    places = _cells(numbers.unsqueeze(0, 1), kernel_shape, window, -1)
    cells = _cells(x, kernel_shape, window, lowest(x.dtype))
    winners = ~(cells < y.unsqueeze(-1)) & (places >= 0)
    first = op.GatherElements(places.expand(cells.dims()), op.ArgMax(winners.astype(np.int32), axis=-1), axis=-1)
    planes = arange(x.dim(0) * x.dim(1)).reshape(x.dims(0, 2), [1] * len(kernel_shape))
    return y, first.squeeze(-1) + planes * spatial.prod()


def _cells(x: Tensor, kernel: Sequence[int], window: Window, fill: Any = None) -> Tensor:
    """[batch, channels, *windows, cells of a window]"""
    cells = patches(x, kernel, window, fill)
    cells = cells.transpose(0, 1, *range(2, cells.rank, 2), *range(3, cells.rank, 2))
    return cells.reshape(cells.dims(0, x.rank), math.prod(kernel))


def _means(x: Tensor, kernel: Sequence[int], window: Window) -> Tensor:
    """Of each window, with zeros for padding."""
    return _pool("AvgPool", x, kernel, window, None) if _is_native(x, window) else _cells(x, kernel, window).mean(-1)


@composite("AveragePool")
def average_pool(x: Tensor, *, kernel_shape: Sequence[int], count_include_pad: int = 0, **attributes: Any) -> Tensor:
    window = pooling_window(x.assume([None] * (len(kernel_shape) + 2)), kernel_shape, **attributes)
    padding = padding_of(x, kernel_shape, window, attributes.get("auto_pad", "NOTSET"))
    if padding and not count_include_pad and _is_native(x, window):
        return _pool("AvgPool", x, kernel_shape, window, padding)
    means = _means(x, kernel_shape, window)
    # The stated padding may count, but never what `ceil_mode` adds.
    counted = window_of(x, kernel_shape, **attributes).pads if count_include_pad else [0] * len(window.pads)
    beyond = Window(window.strides, [pad - part for pad, part in zip(window.pads, counted)], window.dilations)
    if beyond.is_static and not any(beyond.pads):
        return means
    shares = _means(pad_spatial(full([1, 1, x.dims(2)], 1, x.dtype), counted, 1), kernel_shape, beyond)
    return means / where(shares > 0, shares, 1)


@composite("LpPool")
def lp_pool(x: Tensor, *, kernel_shape: Sequence[int], p: int = 2, **attributes: Any) -> Tensor:
    means = _means(abs(widened(x)) ** p, kernel_shape, pooling_window(x, kernel_shape, **attributes))
    return ((means * math.prod(kernel_shape)) ** (1 / p)).astype(x.dtype)


@composite("MaxUnpool")
def max_unpool(
    x: Tensor, places: Tensor, target: Tensor | None = None, *, kernel_shape: Sequence[int], **attributes: Any
) -> Tensor:
    if target is None:
        window = window_of(x, kernel_shape, **attributes)
        axes = zip(sizes(x, 2), window.strides, kernel_shape, window.pads, window.pads[len(kernel_shape) :])
        spatial = [(size - 1) * stride + span - begin - end for size, stride, span, begin, end in axes]
        target = vector(x.dims(0, 2), spatial)
    return scatter_rows(full(target.prod(), 0, x.dtype), places.reshape(-1), x.reshape(-1)).reshape(target)


@composite("Col2Im")
def col2im(columns: Tensor, image: Tensor, block: Tensor, **attributes: Any) -> Tensor:
    """Number the image's cells, cut the numbers into windows, and add each column's values at those numbers."""
    rank = int(image.size().const or len(attributes.get("strides") or attributes.get("dilations") or ()))
    image = vector([image[axis] for axis in range(rank)])
    kernel = [block[axis] for axis in range(rank)]
    count = image.prod()
    numbers = arange(1, count + 1).reshape(1, 1, image)
    places = patches(numbers, kernel, window_of(numbers, kernel, **attributes))
    places = places.transpose(0, 1, *range(3, places.rank, 2), *range(2, places.rank, 2)).reshape(-1)
    channels = columns.dim(1) / block.prod()
    planes = columns.reshape(columns.dim(0) * channels, places.size()).transpose()
    sums = scatter_rows(full([count + 1, planes.dim(1)], 0, columns.dtype), places, planes, "add")
    return sums[1:].transpose().reshape(columns.dim(0), channels, image)  # number 0 took the padding
