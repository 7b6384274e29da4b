"""The gradient of local response normalization.

With s = bias + alpha·Σx² over a window of channels, y = x·s^-beta. Then dx = direct - 2·alpha·beta·x·Σshare over the
same window, where direct = g·s^-beta and share = direct·x/s. No term is ever subtracted from a window, because a
sliding sum loses small values that follow a large one. Each input is read from memory once.

The stages run in one loop, each a little behind the one before. So none waits for another's result.
"""

import math
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from graphport.runtime.kernels import memory, powers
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
    across,
    lanes,
    load_wide,
    maximum,
    minimum,
    part,
    power,
    prefetch,
    sqrt,
    store,
    where,
    within,
)

AHEAD = 1024  # elements that are fetched ahead when the channels come last
COLUMNS = 256  # pixels taken at a time when they come first
SHIFTED = 5  # neighbors on each side that come by shifting registers, which is quicker than loading across cache lines

_ROWS = 8  # of scratch space for pixels: two of squares, two of shares, and four of s and then `direct`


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
    arrays = memory.flat(x), memory.flat(g), dx.ravel()
    settings = _Settings(depth, float(bias), float(alpha), float(beta))
    nanoseconds = x.size * (0.2 + 0.03 * depth)

    def some_pixels(start: int, stop: int) -> Call:
        scratch = memory.workspace((_ROWS + 1) * (channels + depth + WIDE * VECTOR_BYTES), x.dtype)
        return *arrays, scratch, channels, start, stop, settings

    def some_columns(start: int, stop: int) -> Call:
        scratch = memory.workspace((5 * depth + 8) * COLUMNS, x.dtype)
        return *arrays, scratch, channels, pixels, start, stop, settings

    if pixels == 1:
        fork(_channels_last, some_pixels, x.size // channels, nanoseconds)
    else:
        fork(_channels_first, some_columns, len(x) * math.ceil(pixels / COLUMNS), nanoseconds)
    return dx


@compiled
def _channels_last(
    mailbox: Mailbox, x: Floats, g: Floats, dx: Floats, scratch: Floats,
    channels: int, start: int, stop: int, settings: _Settings,
) -> None:  # fmt: skip
    """Each stage is a pixel behind the one before. Zeros between the rows of scratch space end each window."""
    offer(mailbox)
    depth, bias, alpha, beta = settings
    size = WIDE * lanes(x)
    margin = (depth + size) & -size
    pitch = margin + ((channels + size - 1) & -size)
    for i in range(0, _ROWS * pitch + margin, lanes(x)):
        store(scratch, i, 0)
    for pixel in range(start, stop + 3):
        # A stage that has no pixel yet works on the first, and its results are overwritten.
        first = minimum(pixel, stop - 1) * channels
        third = minimum(maximum(pixel - 2, start), stop - 1) * channels
        fourth = maximum(pixel - 3, start) * channels
        _four_pixels(x, g, dx, first, third, fourth, scratch, margin, pitch, pixel, channels, depth, bias, alpha, beta)


@primitive()
def _four_pixels(
    x: Memory, g: Memory, dx: Memory, first: Scalar, third: Scalar, fourth: Scalar,
    scratch: Memory, margin: Scalar, pitch: Scalar, pixel: Scalar, channels: Scalar,
    depth: Scalar, bias: Scalar, alpha: Scalar, beta: Scalar,
) -> None:  # fmt: skip
    def ring(top: int, rows: int) -> list[Scalar]:
        """Where its rows start, by how many pixels they are behind."""
        return [margin + (top + ((pixel - behind) & (rows - 1))) * pitch for behind in range(4)]

    squares = ring(0, 2)
    shares = ring(2, 2)
    direct = ring(4, 4)

    def some_channels(c: Scalar, count: Scalar | None) -> None:
        for array in x, g, dx:
            _prefetch_wide(array, first + c + AHEAD)
        pull = 2 * alpha * beta * _window(scratch, shares[3] + c, depth)
        store(dx, fourth + c, load_wide(scratch, direct[3] + c) - pull * load_wide(x, fourth + c, count), count)

        share = _share(
            part(scratch, direct[2] + c), load_wide(x, third + c, count), load_wide(g, third + c, count), beta
        )
        store(scratch, shares[2] + c, share if count is None else where(within(share, count), share, 0))

        store(scratch, direct[1] + c, bias + alpha * _window(scratch, squares[1] + c, depth))

        value = load_wide(x, first + c, count)
        store(scratch, squares[0] + c, value * value)

    across(channels, WIDE * lanes(x), some_channels)


def _window(terms: Memory, index: Scalar, depth: Scalar) -> Register:
    """Each lane's term, plus `depth` before it and as many after."""
    size = WIDE * lanes(terms)
    before, own, after = (load_wide(terms, index + offset) for offset in (-size, 0, size))
    sums = Variable(own)
    shifted = min(SHIFTED, size)
    with ExitStack() as nested:
        for shift in range(1, shifted + 1):
            nested.enter_context(when(depth >= shift))
            lower = before.shuffled([size - shift + lane for lane in range(size)], own)
            upper = own.shuffled([shift + lane for lane in range(size)], after)
            sums.value += lower + upper
        with loop(depth - shifted) as further:
            distance = further + shifted + 1
            sums.value += load_wide(terms, index - distance) + load_wide(terms, index + distance)
    return sums.value


@compiled
def _channels_first(
    mailbox: Mailbox, x: Floats, g: Floats, dx: Floats, scratch: Floats,
    channels: int, pixels: int, start: int, stop: int, settings: _Settings,
) -> None:  # fmt: skip
    """Go down the channels, with rings that hold the rows which are still needed."""
    offer(mailbox)
    depth, bias, alpha, beta = settings
    size = WIDE * lanes(x)
    half = maximum(depth, 1)
    ring = (2 * half + 1) * COLUMNS
    squares = scratch
    shares = part(scratch, ring)
    direct = part(scratch, 2 * ring)  # each row of which holds s at first
    for block in range(start, stop):
        image, column = divmod(block, -(-pixels // COLUMNS))
        base = image * channels * pixels + column * COLUMNS
        width = minimum(COLUMNS, pixels - column * COLUMNS)
        for i in range(0, 2 * ring, lanes(x)):
            store(scratch, i, 0)
        for c in range(channels + 2 * depth + 1):
            summed = (1 + (1 - c % 2) * half) * COLUMNS
            replaced = (1 + c % 2 * half + c // 2 % half) * COLUMNS
            newest = c % (depth + 2) * COLUMNS
            newer = (c + depth + 1) % (depth + 2) * COLUMNS
            oldest = (c + 1) % (depth + 2) * COLUMNS
            for i in range(0, width, size):
                count = width - i
                lead = base + c * pixels + i
                middle = lead - (depth + 1) * pixels
                last = middle - depth * pixels
                _prefetch_wide(x, lead + 2 * pixels)
                _prefetch_wide(g, middle + 2 * pixels)
                _prefetch_wide(dx, last + 2 * pixels)
                if depth < c <= channels + depth:
                    share = _share(
                        part(direct, newer + i), load_wide(x, middle, count), load_wide(g, middle, count), beta
                    )
                else:
                    share = load_wide(x, 0, 0)  # zeros
                value = load_wide(x, lead, count if c < channels else 0)
                window = _slide(value * value, part(squares, i), summed, replaced, depth)
                store(direct, newest + i, bias + alpha * window)
                pull = 2 * alpha * beta * _slide(share, part(shares, i), summed, replaced, depth)
                if c > 2 * depth:
                    store(dx, last, load_wide(direct, oldest + i) - pull * load_wide(x, last, count), count)


@primitive(like_first)
def _slide(term: Register, ring: Memory, summed: Scalar, replaced: Scalar, depth: Scalar) -> Register:
    """The sum of a term and the 2·depth before it.

    The ring holds the last term, then the sums of adjacent pairs that end on even rows, then those that end on odd
    ones. One kind is `summed`, and the oldest of the other is `replaced`.
    """
    earlier = Variable(term.convert(0, term.type))
    with loop(depth) as pair:
        earlier.value += load_wide(ring, summed + pair * COLUMNS)
    store(ring, replaced, load_wide(ring, 0) + term)
    store(ring, 0, term)
    return earlier.value + term


@primitive()
def _prefetch_wide(array: Memory, index: Scalar) -> None:
    for line in range(0, WIDE * VECTOR_BYTES, 64):
        prefetch(array, index + line * lanes(array) // VECTOR_BYTES)


@primitive(lambda slot, x, *_: x)
def _share(slot: Memory, x: Register, g: Register, beta: Scalar) -> Register:
    """The slot holds s, and is left holding `direct`."""
    s = load_wide(slot, 0)
    direct = Variable(s)
    pull = Variable(s)  # direct / s

    def by_roots() -> None:
        reciprocal = 1 / s
        scale = Variable(sqrt(reciprocal))
        with when(beta == 0.75):
            scale.value *= sqrt(scale.value)
        direct.value = g * scale.value
        pull.value = direct.value * reciprocal

    def by_power() -> None:
        direct.value = g * power(s, -beta)
        pull.value = direct.value / s

    def by_quick_power_if_possible() -> None:
        with either(powers.is_moderate(s, beta + 1)) as (moderate, extreme):
            with moderate:
                pull.value = g * powers.quick_power(s, -1 - beta)
                direct.value = pull.value * s
            with extreme:
                by_power()

    with either((beta == 0.75) | (beta == 0.5)) as (usual, unusual):
        with usual:
            by_roots()
        with unusual:
            if s.type.dtype.bitwidth == 32:
                by_quick_power_if_possible()
            else:
                by_power()
    store(slot, 0, direct.value)
    return pull.value * x
