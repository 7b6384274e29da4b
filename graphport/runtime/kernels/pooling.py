"""Max and average pooling of channels-last images over 1 to 3 axes, forward and backward.

Attributes are as in ONNX, with explicit pads; for its `ceil_mode`, lengthen the pads at the end.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphport.runtime.kernels import memory
from graphport.runtime.kernels.compiler import compiled
from graphport.runtime.kernels.conv import conv_backward, conv_forward
from graphport.runtime.kernels.layout import BYTES_PER_NANOSECOND
from graphport.runtime.kernels.sliding import Piece, Sliding
from graphport.runtime.kernels.vector import lanes, load, store, where


def max_pool(
    x: np.ndarray, *, kernel: Sequence[int], strides: Sequence[int], pads: Sequence[int], dilations: Sequence[int]
) -> np.ndarray:
    """The largest value in each window, or NaN if it holds one."""
    sliding, channels = Sliding.over(x.shape[1:-1], kernel, strides, pads, dilations), x.shape[-1]
    y = memory.empty((len(x), *sliding.output, channels), x.dtype)

    def pool(piece: Piece) -> None:
        padded = piece.padded(x, -np.inf)
        _largest(memory.flat(padded), memory.flat(y[piece.output]), *piece.sliding.tables(padded))

    sliding.for_outputs(pool, len(x), channels, x.nbytes / BYTES_PER_NANOSECOND)
    return y


def max_pool_backward(
    x: np.ndarray, y: np.ndarray, g: np.ndarray, *,
    kernel: Sequence[int], strides: Sequence[int], pads: Sequence[int], dilations: Sequence[int], relu: bool = False,
) -> np.ndarray:  # fmt: skip
    """Send g to the first largest value of each window. With `relu`, go on through the Relu that made x."""
    sliding, channels = Sliding.over(x.shape[1:-1], kernel, strides, pads, dilations), x.shape[-1]
    if not (y.shape == g.shape == (len(x), *sliding.output, channels) and x.dtype == y.dtype == g.dtype):
        raise ValueError(
            f"{y.dtype} {y.shape} and {g.dtype} {g.shape} do not fit {x.dtype} outputs of size {sliding.output}"
        )
    dx = memory.empty(x.shape, x.dtype)

    def route(piece: Piece, target: np.ndarray, add: bool) -> None:
        arrays = piece.padded(x, -np.inf), y[piece.output], g[piece.output], target
        _route(*map(memory.flat, arrays), *piece.sliding.tables(target), add, relu)

    sliding.for_inputs(route, dx, channels, 2 * x.nbytes / BYTES_PER_NANOSECOND)
    return dx


def average_pool(x: np.ndarray, *, kernel: Sequence[int], count_include_pad: bool = False, **window: Any) -> np.ndarray:
    y = conv_forward(x, _box_filter(kernel, x.shape[-1], x.dtype), **window)
    if any(window["pads"]) and not count_include_pad:
        y /= _coverage(x.shape, x.dtype, kernel, window)
    return y


def average_pool_backward(
    shape: Sequence[int], g: np.ndarray, *, kernel: Sequence[int], count_include_pad: bool = False, **window: Any
) -> np.ndarray:
    """The gradient of an input of this shape."""
    if any(window["pads"]) and not count_include_pad:
        g = g / _coverage(shape, g.dtype, kernel, window)
    unread = np.broadcast_to(np.zeros((), g.dtype), shape)
    dx, _, _ = conv_backward(unread, _box_filter(kernel, shape[-1], g.dtype), g, wanted=(True, False, False), **window)
    assert dx is not None
    return dx


def _box_filter(kernel: Sequence[int], channels: int, dtype: np.dtype) -> np.ndarray:
    return np.full((*kernel, 1, channels), 1 / math.prod(kernel), dtype)


def _coverage(shape: Sequence[int], dtype: np.dtype, kernel: Sequence[int], window: dict[str, Any]) -> np.ndarray:
    """The share of each window that lies on the image."""
    return conv_forward(np.ones((1, *shape[1:-1], 1), dtype), _box_filter(kernel, 1, dtype), **window)


@compiled
def _largest(x: Any, y: Any, pixels: Any, taps: Any, channels: int) -> None:
    for i in range(len(pixels)):
        for c in range(0, channels, lanes(x)):
            best = load(x, pixels[i] + c, channels - c)
            for tap in range(1, len(taps)):
                value = load(x, pixels[i] + taps[tap] + c, channels - c)
                best = where((value > best) | (value != value), value, best)
            store(y, i * channels + c, best, channels - c)


@compiled
def _route(x: Any, y: Any, g: Any, dx: Any, pixels: Any, taps: Any, channels: int, add: bool, relu: bool) -> None:
    for i in range(len(pixels)):
        for c in range(0, channels, lanes(x)):
            count = channels - c
            best, unclaimed = load(y, i * channels + c, count), load(g, i * channels + c, count)
            if relu:
                unclaimed = where(best > 0, unclaimed, 0)
            for tap in range(len(taps)):
                at = pixels[i] + taps[tap] + c
                value = load(x, at, count)
                wins = (value == best) | (value != value)
                share, unclaimed = where(wins, unclaimed, 0), where(wins, 0, unclaimed)
                store(dx, at, load(dx, at, count) + share if add else share, count)
