"""Pooling. Padding that a format cannot name is added beforehand; a window that it cannot pool is gathered."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphport.ir import Tensor, arange, full, op, values, vector, where, widened
from graphport.maths.pooling import global_average_pool, global_max_pool, lowest, pooling_window
from graphport.maths.windows import Window, pad_spatial, patches, sizes, window_of
from graphport.passes.decompose.indexing import scatter_rows
from graphport.passes.decompose.registry import DECOMPOSITIONS, decomposition, plain_form
from graphport.passes.decompose.windows import with_height
from graphport.passes.patterns import copied_from, op_of

DECOMPOSITIONS.add({"GlobalAveragePool": global_average_pool, "GlobalMaxPool": global_max_pool})


@decomposition("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    total = (abs(widened(x)) ** p).sum(range(2, x.rank), keepdims=True)
    return (total ** (1 / p)).astype(x.dtype)


@plain_form("MaxPool")
def max_pool_of_images(
    outputs: Sequence[Tensor], x: Tensor, *, storage_order: int = 0, **attributes: Any
) -> Sequence[Tensor] | None:
    """There are at least two spatial axes, and the positions of the maxima are not asked for."""
    x.assume([None] * (len(attributes["kernel_shape"]) + 2))
    if any(values.is_used(output.value) for output in outputs[1:]):
        y = op.MaxPool(x, **attributes)
        return [y, _positions(x, y, bool(storage_order), **attributes)]
    if x.rank == 3:
        return [op.MaxPool(x.unsqueeze(2), **with_height(attributes)).squeeze(2)]
    return None


def _positions(x: Tensor, y: Tensor, column_major: bool, *, kernel_shape: Sequence[int], **attributes: Any) -> Tensor:
    """Where in the flattened `x` each of the maxima `y` first occurs."""
    window = pooling_window(x, kernel_shape, **attributes)
    spatial = x.dims(2)
    numbers = arange(spatial.prod())
    numbers = numbers.reshape(spatial[::-1]).transpose() if column_major else numbers.reshape(spatial)
    places = _cells(numbers.unsqueeze(0, 1), kernel_shape, window, -1)
    cells = _cells(x, kernel_shape, window, lowest(x.dtype))
    is_winner = ~(cells < y.unsqueeze(-1)) & (places >= 0)
    winner = op.ArgMax(is_winner.astype(np.int32), axis=-1)
    within_plane = op.GatherElements(places.expand(cells.dims()), winner, axis=-1).squeeze(-1)
    planes = arange(x.dim(0) * x.dim(1)).reshape(x.dims(0, 2), [1] * len(kernel_shape))
    return within_plane + planes * spatial.prod()


@plain_form("AveragePool")
def average_pool_of_images(x: Tensor, **attributes: Any) -> Tensor | None:
    x.assume([None] * (len(attributes["kernel_shape"]) + 2))
    if x.rank > 3:
        return None
    return op.AveragePool(x.unsqueeze(2), **with_height(attributes)).squeeze(2)


@decomposition("MaxPool")
def max_pool(x: Tensor, *, kernel_shape: Sequence[int], **attributes: Any) -> Tensor:
    window = pooling_window(x, kernel_shape, **attributes)
    if _is_unpadded(window):
        return _cells(x, kernel_shape, window).max(-1)
    padded = _padded_for_maxima(x, kernel_shape, window)
    return op.MaxPool(padded, kernel_shape=kernel_shape, strides=window.strides, dilations=window.dilations)


def _padded_for_maxima(x: Tensor, kernel: Sequence[int], window: Window) -> Tensor:
    """With values that change no maximum. The lowest number comes last: it ruins the scales of a later quantizer."""
    pads = window.pads
    is_dense = max(window.dilations) == 1
    if not (is_dense and all(isinstance(pad, int) and pad < size for pad, size in zip(pads, [*kernel, *kernel]))):
        return pad_spatial(x, pads, lowest(x.dtype))
    # Every window that reaches into the padding holds the cell at the edge too.
    if _is_rectified(x):
        return pad_spatial(x, pads)
    if len(kernel) > 2:  # TensorFlow's 3-D gradient goes to every maximum in a window, so a copy would count twice
        return pad_spatial(x, pads, lowest(x.dtype))
    return op.Pad(x, vector(0, 0, window.begins, 0, 0, window.ends), mode="edge")


def _is_rectified(x: Tensor) -> bool:
    """Whether `x` is what a Relu gave, however it was rearranged or rounded since."""
    return op_of(copied_from(x, ("Transpose", "Unsqueeze", "QuantizeLinear", "DequantizeLinear"))) == "Relu"


@decomposition("AveragePool")
def average_pool(x: Tensor, *, kernel_shape: Sequence[int], count_include_pad: int = 0, **attributes: Any) -> Tensor:
    window = pooling_window(x, kernel_shape, **attributes)
    if _is_unpadded(window):
        return _cells(x, kernel_shape, window).mean(-1)
    means = _means(x, kernel_shape, window)
    # The stated padding may count, but never what `ceil_mode` adds.
    counted = window_of(x, kernel_shape, **attributes).pads if count_include_pad else [0] * len(window.pads)
    beyond = window.beyond(counted)
    if _is_unpadded(beyond):
        return means
    ones = pad_spatial(full([1, 1, x.dims(2)], 1, x.dtype), counted, 1)
    shares = _means(ones, kernel_shape, beyond)
    return means / where(shares > 0, shares, 1)


@decomposition("LpPool")
def lp_pool(x: Tensor, *, kernel_shape: Sequence[int], p: int = 2, **attributes: Any) -> Tensor:
    means = _means(abs(widened(x)) ** p, kernel_shape, pooling_window(x, kernel_shape, **attributes))
    return ((means * math.prod(kernel_shape)) ** (1 / p)).astype(x.dtype)


@decomposition("MaxUnpool")
def max_unpool(
    x: Tensor, places: Tensor, target: Tensor | None = None, *, kernel_shape: Sequence[int], **attributes: Any
) -> Tensor:
    if target is None:
        window = window_of(x, kernel_shape, **attributes)
        axes = zip(sizes(x, 2), window.strides, kernel_shape, window.begins, window.ends)
        spatial = [(size - 1) * stride + span - begin - end for size, stride, span, begin, end in axes]
        target = vector(x.dims(0, 2), spatial)
    return scatter_rows(full(target.prod(), 0, x.dtype), places.reshape(-1), x.reshape(-1)).reshape(target)


def _is_unpadded(window: Window) -> bool:
    return window.is_static and not any(window.pads)


def _means(x: Tensor, kernel: Sequence[int], window: Window) -> Tensor:
    """Of each window, with zeros for padding."""
    padded = pad_spatial(x, window.pads)
    return op.AveragePool(padded, kernel_shape=kernel, strides=window.strides, dilations=window.dilations)


def _cells(x: Tensor, kernel: Sequence[int], window: Window, fill: float | None = None) -> Tensor:
    """[batch, channels, *windows, cells of a window]"""
    cells = patches(x, kernel, window, fill)
    cells = cells.transpose(0, 1, *range(2, cells.rank, 2), *range(3, cells.rank, 2))
    return cells.reshape(cells.dims(0, x.rank), math.prod(kernel))
