"""Max and average pooling of channels-last images over 1 to 3 axes, forward and backward.

Attributes are as in ONNX, with explicit pads; for its `ceil_mode`, lengthen the pads at the end.
"""

import math
from collections.abc import Sequence
from typing import Unpack

import numpy as np

from graphport.runtime.kernels import memory, moves, recorder
from graphport.runtime.kernels.compiler import (
    Floats,
    Memory,
    Offsets,
    Register,
    Scalar,
    Variable,
    compiled,
    loop,
    primitive,
    when,
)
from graphport.runtime.kernels.conv import conv_forward, input_gradient
from graphport.runtime.kernels.forking import Mailbox, call_alone, offer
from graphport.runtime.kernels.layout import BYTES_PER_NANOSECOND
from graphport.runtime.kernels.sliding import Movement, Piece, Sliding
from graphport.runtime.kernels.vector import lanes, load, maximum, store, vector_of, where


def max_pool(x: np.ndarray, *, kernel: Sequence[int], **movement: Unpack[Movement]) -> np.ndarray:
    """The largest value in each window, or NaN if it holds one."""
    sliding = Sliding.over(x.shape[1:-1], kernel, **movement)
    channels = x.shape[-1]
    y = memory.empty((len(x), *sliding.output, channels), x.dtype)

    def pool(piece: Piece) -> None:
        padded = piece.padded(x, -np.inf)
        call_alone(_largest, memory.flat(padded), memory.flat(y[piece.output]), *piece.sliding.tables(padded))

    sliding.for_outputs(pool, len(x), channels, x.nbytes / BYTES_PER_NANOSECOND)
    return y


def max_pool_backward(
    x: np.ndarray, g: np.ndarray, *, kernel: Sequence[int], **movement: Unpack[Movement]
) -> np.ndarray:
    """Send g to the first largest value of each window."""
    sliding = Sliding.over(x.shape[1:-1], kernel, **movement)
    channels = x.shape[-1]
    if g.shape != (len(x), *sliding.output, channels) or g.dtype != x.dtype:
        raise ValueError(f"a {g.dtype} gradient of shape {g.shape} does not fit an output of size {sliding.output}")
    dx = memory.empty(x.shape, x.dtype)

    def route(piece: Piece, target: np.ndarray, add: bool) -> None:
        padded = memory.flat(piece.padded(x, -np.inf))
        call_alone(
            _route, padded, memory.flat(g[piece.output]), memory.flat(target), *piece.sliding.tables(target), add
        )

    sliding.for_inputs(route, dx, channels, 2 * x.nbytes / BYTES_PER_NANOSECOND)
    return dx


def average_pool(
    x: np.ndarray, *, kernel: Sequence[int], count_include_pad: bool = False, **movement: Unpack[Movement]
) -> np.ndarray:
    y = conv_forward(x, _box_filter(kernel, x.shape[-1], x.dtype), **movement)
    if any(movement["pads"]) and not count_include_pad:
        moves.combine(np.divide, y, _coverage(x.shape, x.dtype, kernel, movement))
    return y


def average_pool_backward(
    shape: Sequence[int],
    g: np.ndarray,
    *,
    kernel: Sequence[int],
    count_include_pad: bool = False,
    **movement: Unpack[Movement],
) -> np.ndarray:
    """The gradient of an input of this shape."""
    if any(movement["pads"]) and not count_include_pad:
        g = moves.combine(np.divide, moves.copied(g), _coverage(shape, g.dtype, kernel, movement))
    return input_gradient(shape, _box_filter(kernel, shape[-1], g.dtype), g, **movement)


def _box_filter(kernel: Sequence[int], channels: int, dtype: np.dtype) -> np.ndarray:
    return recorder.constant(np.full((*kernel, 1, channels), 1 / math.prod(kernel), dtype))


def _coverage(shape: Sequence[int], dtype: np.dtype, kernel: Sequence[int], movement: Movement) -> np.ndarray:
    """The share of each window that lies on the image."""
    image = recorder.constant(np.ones((1, *shape[1:-1], 1), dtype))
    return conv_forward(image, _box_filter(kernel, 1, dtype), **movement)


@primitive(vector_of)
def _window_maximum(x: Memory, corner: Scalar, taps: Memory, count: Scalar) -> Register:
    best = Variable(load(x, corner, count))
    with loop(taps.size - 1) as tap:
        value = load(x, corner + taps[tap + 1], count)
        best.value = where(value != value, value, maximum(best.value, value))
    return best.value


@compiled
def _largest(mailbox: Mailbox, x: Floats, y: Floats, pixels: Offsets, taps: Offsets, channels: int) -> None:
    offer(mailbox)
    for i in range(len(pixels)):
        for c in range(0, channels, lanes(x)):
            store(y, i * channels + c, _window_maximum(x, pixels[i] + c, taps, channels - c), channels - c)


@compiled
def _route(
    mailbox: Mailbox, x: Floats, g: Floats, dx: Floats, pixels: Offsets, taps: Offsets, channels: int, add: bool
) -> None:
    offer(mailbox)
    for i in range(len(pixels)):
        for c in range(0, channels, lanes(x)):
            _route_window(x, pixels[i] + c, taps, load(g, i * channels + c, channels - c), dx, channels - c, add)


@primitive()
def _route_window(x: Memory, corner: Scalar, taps: Memory, g: Register, dx: Memory, count: Scalar, add: Scalar) -> None:
    best = _window_maximum(x, corner, taps, count)
    unclaimed = Variable(g)
    with loop(taps.size) as tap:
        at = corner + taps[tap]
        value = load(x, at, count)
        wins = (value == best) | (value != value)
        share = Variable(where(wins, unclaimed.value, 0))
        unclaimed.value = where(wins, 0, unclaimed.value)
        with when(add):
            share.value += load(dx, at, count)
        store(dx, at, share.value, count)
