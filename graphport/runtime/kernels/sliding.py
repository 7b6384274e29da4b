"""A window that slides over channels-last images: what convolution and pooling share.

A job is cut into pieces that fit in the cache, each a few whole images or a band of one, and each a sliding-window job
of its own. No two pieces write to the same place.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import NamedTuple, TypedDict

import numpy as np

from graphport.runtime.kernels import memory, moves, threads
from graphport.runtime.kernels.compiler import Offsets
from graphport.runtime.kernels.layout import window
from graphport.runtime.kernels.matmul import SHARED_TABLE, Sizes, offsets

PIECE_ELEMENTS = 1 << 18
FEW_IMAGES = 3  # for each worker; with fewer, one more or less makes their shares too uneven
PIECE_PIXELS = 1024  # with fewer, packing the weights again for each piece would show


class Movement(TypedDict):
    """A window's attributes as ONNX has them. The pads are every axis's start, then every end."""

    strides: Sequence[int]
    pads: Sequence[int]
    dilations: Sequence[int]


class Piece(NamedTuple):
    sliding: "Sliding"
    input: tuple[slice, slice]  # the images, and the band of their first axis
    output: tuple[slice, slice]

    def padded(self, x: np.ndarray, fill: float = 0) -> np.ndarray:
        """All of the whole input x that this piece's windows read, with its padding."""
        if not self.sliding.is_padded:
            return x[self.input]
        images, band = self.input
        starts = [-pad for pad in self.sliding.pads]
        starts[0] += band.start or 0
        return window(x[images], starts, self.sliding.reach, fill=fill)


@dataclass(frozen=True)
class Sliding:
    """Sizes for each spatial axis. `pads` come before the input and may be negative; `output` implies those after."""

    input: Sizes
    output: Sizes
    kernel: Sizes
    strides: Sizes
    dilations: Sizes
    pads: Sizes

    @staticmethod
    def over(
        input: Sequence[int],
        kernel: Sequence[int],
        strides: Sequence[int],
        pads: Sequence[int],
        dilations: Sequence[int],
    ) -> "Sliding":
        """From a `Movement`."""
        return _over(*map(tuple, (input, kernel, strides, pads, dilations)))

    @cached_property
    def extents(self) -> Sizes:
        """How far one window stretches."""
        return tuple(map(_extent, self.kernel, self.dilations))

    @cached_property
    def reach(self) -> Sizes:
        """How much of the padded input is read."""
        axes = zip(self.output, self.strides, self.extents)
        return tuple((size - 1) * stride + extent if size else 0 for size, stride, extent in axes)

    @cached_property
    def is_padded(self) -> bool:
        return any(self.pads) or any(reach > size for reach, size in zip(self.reach, self.input))

    @cached_property
    def padded_size(self) -> Sizes:
        return self.reach if self.is_padded else self.input

    @cached_property
    def partitions(self) -> bool:
        """Whether each padded pixel lies in exactly one window."""
        return self.kernel == self.strides and {*self.dilations} == {1} and self.reach == self.padded_size

    def pixels(self, batch: int, channels: int) -> Offsets:
        """The offset of each window's first tap in the padded images."""
        image_step, *pixel_steps = self._steps(channels)
        window_steps = [step * stride for step, stride in zip(pixel_steps, self.strides)]
        return offsets((batch, *self.output), (image_step, *window_steps))

    def tap_steps(self, channels: int) -> Sizes:
        return tuple(step * dilation for step, dilation in zip(self._steps(channels)[1:], self.dilations))

    def tables(self, padded: np.ndarray) -> tuple[Offsets, Offsets, int]:
        """The `pixels` of these padded images, the offset of each tap from the first, and the number of channels."""
        channels = padded.shape[-1]
        return self.pixels(len(padded), channels), offsets(self.kernel, self.tap_steps(channels)), channels

    def for_outputs(self, task: Callable[[Piece], None], batch: int, channels: int, nanoseconds: float) -> None:
        """Run a task on pieces that divide the output. `channels` is the input's and the output's together."""
        pieces = _pieces(self, batch, channels, threads.count(), of_input=False)

        def some_pieces(start: int, stop: int) -> None:
            for piece in pieces[start:stop]:
                task(piece)

        threads.split(some_pieces, len(pieces), nanoseconds)

    def sum_over_outputs(
        self,
        task: Callable[[Piece, np.ndarray, bool], None],
        total: np.ndarray,
        batch: int,
        channels: int,
        nanoseconds: float,
    ) -> None:
        """Like `for_outputs`, where `task(piece, share, add)` writes or adds to one thread's share of the total."""
        pieces = _pieces(self, batch, channels, threads.count(), of_input=False)

        def some_pieces(start: int, stop: int) -> np.ndarray:
            share = memory.empty(total.shape, total.dtype) if start else total
            for index in range(start, stop):
                task(pieces[index], share, index > start)
            return share

        moves.added_up(threads.split(some_pieces, len(pieces), nanoseconds))

    def for_inputs(
        self, task: Callable[[Piece, np.ndarray, bool], None], dx: np.ndarray, channels: int, nanoseconds: float
    ) -> None:
        """Fill the input's gradient with `task(piece, padded, add)`, which scatters to a padded piece of it.

        If `add`, the piece starts as zeros. Otherwise the windows partition it, and the task may simply write.
        """

        def some_pieces(start: int, stop: int) -> None:
            for piece in pieces[start:stop]:
                sliding = piece.sliding
                target = dx[piece.input]
                shape = (len(target), *sliding.padded_size, dx.shape[-1])
                padded = memory.empty(shape, dx.dtype) if sliding.is_padded else target
                if not sliding.partitions:
                    moves.fill(padded, 0)
                with threads.limit(1):
                    task(piece, padded, not sliding.partitions)
                if sliding.is_padded:
                    window(padded, sliding.pads, sliding.input, out=target)

        pieces = _pieces(self, len(dx), channels, threads.count(), of_input=True)
        threads.split(some_pieces, len(pieces), nanoseconds)

    def _steps(self, channels: int) -> list[int]:
        return [channels * math.prod(self.padded_size[axis:]) for axis in range(len(self.input) + 1)]


@lru_cache(maxsize=256)
def _over(
    input: Sizes,
    kernel: Sizes,
    strides: Sizes,
    pads: Sizes,
    dilations: Sizes,
) -> Sliding:
    rank = len(input)
    has_one_rank = rank > 0 and len(kernel) == len(strides) == len(dilations) == len(pads) / 2 == rank
    if has_one_rank and min(kernel + strides + dilations) > 0:
        output = []
        for axis in range(rank):
            padded = pads[axis] + input[axis] + pads[rank + axis]
            output.append((padded - _extent(kernel[axis], dilations[axis])) // strides[axis] + 1)
        if min(output) >= 0:
            return Sliding(input, tuple(output), kernel, strides, dilations, pads[:rank])
    raise ValueError(f"a window of {kernel} with {strides=}, {pads=} and {dilations=} does not fit an input of {input}")


def _extent(taps: int, dilation: int) -> int:
    return (taps - 1) * dilation + 1


@lru_cache(maxsize=256)
def _pieces(sliding: Sliding, batch: int, channels: int, workers: int, of_input: bool) -> list[Piece]:
    """Pieces that divide the input or the output, in a number that the workers can share evenly."""
    pixels = math.prod(sliding.output)
    to_fit_cache = batch * math.prod(sliding.input) * channels // 2 // PIECE_ELEMENTS
    worth_making = batch * pixels // PIECE_PIXELS
    wanted = max(min(to_fit_cache, worth_making), 1)
    if wanted == 1 and not of_input:  # the threads share its one product instead, which takes less Python
        workers = 1
    count = max(min(memory.round_up(wanted, workers), batch), 1)
    # An image is cut into bands if the workers cannot share whole ones evenly, or its tables would be too long.
    lines = sliding.input[0] if of_input else sliding.output[0]
    to_share_evenly = math.ceil(workers / count)
    if wanted > 1 and batch < FEW_IMAGES * workers:
        to_share_evenly = workers // math.gcd(batch, workers)
    bands = min(max(to_share_evenly, math.ceil(pixels / SHARED_TABLE)), lines)
    if bands <= 1 or batch == 0:
        return [Piece(sliding, (images, slice(None)), (images, slice(None))) for images in _cut(batch, count)]
    return [_band(sliding, image, band, of_input) for image in _cut(batch, batch) for band in _cut(lines, bands)]


def _cut(size: int, parts: int) -> list[slice]:
    edges = [size * part // parts for part in range(parts + 1)]
    return [slice(start, stop) for start, stop in pairwise(edges)]


def _band(sliding: Sliding, images: slice, band: slice, of_input: bool) -> Piece:
    """A band of the input with the outputs that read it, or a band of the output with the inputs that it reads."""
    stride = sliding.strides[0]
    pad = sliding.pads[0]
    extent = sliding.extents[0]
    if of_input:
        inputs = band
        first = (band.start + pad - extent) // stride + 1
        last = (band.stop - 1 + pad) // stride
        outputs = _clipped(first, last + 1, sliding.output[0])
    else:
        inputs = _clipped(band.start * stride - pad, (band.stop - 1) * stride - pad + extent, sliding.input[0])
        outputs = band
    sliding = replace(
        sliding,
        input=(inputs.stop - inputs.start, *sliding.input[1:]),
        output=(outputs.stop - outputs.start, *sliding.output[1:]),
        pads=(inputs.start + pad - outputs.start * stride, *sliding.pads[1:]),
    )
    return Piece(sliding, (images, inputs), (images, outputs))


def _clipped(start: int, stop: int, size: int) -> slice:
    start = min(max(start, 0), size)
    return slice(start, min(max(stop, start), size))
