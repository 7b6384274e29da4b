"""The gradient of local response normalization.

With s = bias + alpha·Σx² over a window of channels, y = x·s^-beta. Then dx = direct - 2·alpha·beta·x·Σshare over the
same window, where direct = g·s^-beta and share = direct·x/s. Every window is summed afresh, because a sliding sum loses
small values that follow a large one. Each input is read from memory once; the terms stay in the level-1 cache.
"""

import math
from typing import NamedTuple

import numpy as np

from graphport.runtime.kernels import memory
from graphport.runtime.kernels.compiler import (
    VECTOR_BYTES,
    Floats,
    Memory,
    Register,
    Scalar,
    Variable,
    compiled,
    either,
    like_first,
    loop,
    primitive,
    when,
)
from graphport.runtime.kernels.forking import Call, Mailbox, fork, offer
from graphport.runtime.kernels.vector import (
    WIDE,
    lanes,
    load_wide,
    minimum,
    part,
    power,
    prefetch,
    sqrt,
    store,
    where,
    wide_vector_of,
)

BLOCK = 1024  # elements taken at a time when the channels come last
COLUMNS = 256  # pixels taken at a time when they come first


class _Settings(NamedTuple):
    depth: int
    bias: float
    alpha: float
    beta: float


def lrn_bp(
    x: np.ndarray, g: np.ndarray, *, depth: int, bias: float, alpha: float, beta: float, data_format: str = "NHWC"
) -> np.ndarray:
    if g.shape != x.shape or g.dtype != x.dtype or depth < 0:
        raise ValueError(f"a {g.dtype} gradient of shape {g.shape} and {depth=} do not fit {x.dtype} {x.shape}")
    dx = memory.empty(x.shape, x.dtype)
    if x.size == 0:
        return dx
    axis = x.ndim - 1 if data_format == "NHWC" else 1
    channels = x.shape[axis]
    pixels = math.prod(x.shape[axis + 1 :])
    depth = min(depth, channels - 1)
    arrays = [memory.flat(array) for array in (x, g, dx)]
    settings = _Settings(depth, float(bias), float(alpha), float(beta))
    nanoseconds = x.size * (0.3 + 0.03 * depth)

    def some_pixels(start: int, stop: int) -> Call:
        block = max(BLOCK // channels, 1) * channels
        scratch = memory.workspace(5 * (block + depth + 2 * WIDE * lanes(x)), x.dtype)
        return *(array[start:stop] for array in arrays), scratch, channels, block, settings

    def some_columns(start: int, stop: int) -> Call:
        scratch = memory.workspace(3 * (2 * depth + 1) * COLUMNS, x.dtype)
        return *arrays, scratch, channels, pixels, start, stop, settings

    if pixels == 1:
        fork(_channels_last, some_pixels, x.size, nanoseconds, multiple=channels)
    else:
        fork(_channels_first, some_columns, len(x) * math.ceil(pixels / COLUMNS), nanoseconds)
    return dx


@compiled
def _channels_last(
    mailbox: Mailbox, x: Floats, g: Floats, dx: Floats, scratch: Floats, channels: int, block: int, settings: _Settings
) -> None:
    """Runs of whole pixels are taken as flat vectors, and masks keep each window within its pixel."""
    offer(mailbox)
    depth, bias, alpha, beta = settings
    size = WIDE * lanes(x)
    margin = (depth + size) & -size
    length = (block + size - 1) & -size
    below = part(scratch, 0, length)  # how many neighbors each element has on either side
    above = part(scratch, length, length)
    direct = part(scratch, 2 * length, length)
    squares = part(scratch, 3 * length)
    shares = part(scratch, 4 * length + margin)
    for i in range(0, 5 * length + 3 * margin, lanes(x)):
        store(scratch, i, 0)
    for first in range(0, block, channels):
        for c in range(channels):
            below[first + c] = minimum(c, depth)
            above[first + c] = minimum(channels - 1 - c, depth)

    for base in range(0, len(x), block):
        count = minimum(block, len(x) - base)
        for i in range(0, count, size):
            value = load_wide(x, base + i, count - i)
            store(squares, margin + i, value * value)
        for i in range(0, count, size):
            _prefetch_wide(x, base + block + i)
            _prefetch_wide(g, base + block + i)
            _prefetch_wide(dx, base + i)
            s = bias + alpha * _neighbors(squares, margin + i, load_wide(below, i), load_wide(above, i), depth)
            reciprocal = 1 / s
            value = load_wide(g, base + i, count - i) * _inverse_power(s, reciprocal, beta)
            store(direct, i, value)
            store(shares, margin + i, value * load_wide(x, base + i, count - i) * reciprocal)
        for i in range(0, count, size):
            pull = 2 * alpha * beta * _neighbors(shares, margin + i, load_wide(below, i), load_wide(above, i), depth)
            store(dx, base + i, load_wide(direct, i) - pull * load_wide(x, base + i, count - i), count - i)


@compiled
def _channels_first(
    mailbox: Mailbox, x: Floats, g: Floats, dx: Floats, scratch: Floats,
    channels: int, pixels: int, start: int, stop: int, settings: _Settings,
) -> None:  # fmt: skip
    """Go down the channels with rings that hold one window of rows. Shares lag squares by `depth`, and dx by twice."""
    offer(mailbox)
    depth, bias, alpha, beta = settings
    size = WIDE * lanes(x)
    window = 2 * depth + 1
    squares = scratch
    shares = part(scratch, window * COLUMNS)
    direct = part(scratch, 2 * window * COLUMNS)
    for block in range(start, stop):
        image, column = divmod(block, -(-pixels // COLUMNS))
        base = image * channels * pixels + column * COLUMNS
        width = minimum(COLUMNS, pixels - column * COLUMNS)
        for i in range(0, 2 * window * COLUMNS, lanes(x)):
            store(scratch, i, 0)
        for c in range(channels + 2 * depth):
            slot = c % window * COLUMNS
            earlier = (c + depth + 1) % window * COLUMNS
            for i in range(0, width, size):
                count = width - i
                lead = base + c * pixels + i
                middle = lead - depth * pixels
                last = lead - 2 * depth * pixels
                _prefetch_wide(x, lead + 2 * pixels)
                _prefetch_wide(g, middle + 2 * pixels)
                _prefetch_wide(dx, last + 2 * pixels)
                value = load_wide(x, lead, count if c < channels else 0)
                store(squares, slot + i, value * value)
                if depth <= c < channels + depth:
                    s = bias + alpha * _ring_sum(part(squares, i), depth)
                    reciprocal = 1 / s
                    value = load_wide(g, middle, count) * _inverse_power(s, reciprocal, beta)
                    store(direct, slot + i, value)
                    value *= load_wide(x, middle, count) * reciprocal
                else:
                    value = load_wide(x, 0, 0)  # zeros
                store(shares, slot + i, value)
                if c >= 2 * depth:
                    pull = 2 * alpha * beta * _ring_sum(part(shares, i), depth)
                    store(dx, last, load_wide(direct, earlier + i) - pull * load_wide(x, last, count), count)


@primitive(lambda terms, index, below, *_: below)
def _neighbors(terms: Memory, index: Scalar, below: Register, above: Register, depth: Scalar) -> Register:
    """Each lane's term, plus as many before and after it as `below` and `above` say."""
    sums = Variable(load_wide(terms, index))
    with loop(depth) as step:
        for reach, neighbor in (below, index - step - 1), (above, index + step + 1):
            sums.value = where(reach > step, sums.value + load_wide(terms, neighbor), sums.value)
    return sums.value


@primitive(wide_vector_of)
def _ring_sum(ring: Memory, depth: Scalar) -> Register:
    sums = Variable(load_wide(ring, 0))
    with loop(depth) as pair:
        sums.value += load_wide(ring, (2 * pair + 1) * COLUMNS) + load_wide(ring, (2 * pair + 2) * COLUMNS)
    return sums.value


@primitive()
def _prefetch_wide(array: Memory, index: Scalar) -> None:
    for line in range(0, WIDE * VECTOR_BYTES, 64):
        prefetch(array, index + line * lanes(array) // VECTOR_BYTES)


@primitive(like_first)
def _inverse_power(s: Register, reciprocal: Register, beta: Scalar) -> Register:
    """s^-beta. Square roots serve the usual exponents."""
    result = Variable(s)
    with either((beta == 0.75) | (beta == 0.5)) as (usual, unusual):
        with usual:
            result.value = sqrt(reciprocal)
            with when(beta == 0.75):
                result.value *= sqrt(result.value)
        with unusual:
            result.value = power(s, -beta)
    return result.value
