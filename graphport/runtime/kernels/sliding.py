"""A window that slides over channels-last images: what convolution and pooling share.

A job is cut into pieces that fit in the cache, each a few whole images or a band of one, and each a sliding-window job
of its own. No two pieces write to the same place.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from graphport.runtime.kernels import memory, threads
from graphport.runtime.kernels.layout import window
from graphport.runtime.kernels.matmul import SHARED_TABLE, offsets

PIECE_ELEMENTS = 1 << 18
PIECE_PIXELS = 1024  # with fewer, packing the weights again for each piece would show


class Piece(NamedTuple):
    sliding: "Sliding"
    input: tuple[slice, slice]  # the images, and the band of their first axis
    output: tuple[slice, slice]

    def padded(self, x: np.ndarray, fill: float = 0) -> np.ndarray:
        """All of the whole input x that this piece's windows read, with its padding."""
        if not self.sliding.is_padded:
            return x[self.input]
        images, band = self.input
        first, *others = self.sliding.pads
        return window(x[images], [(band.start or 0) - first, *(-pad for pad in others)], self.sliding.reach, fill=fill)


@dataclass(frozen=True)
class Sliding:
    """Sizes for each spatial axis. `pads` come before the input and may be negative; `output` implies those after."""

    input: tuple[int, ...]
    output: tuple[int, ...]
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]

    @staticmethod
    def over(
        input: Sequence[int],
        kernel: Sequence[int],
        strides: Sequence[int],
        pads: Sequence[int],
        dilations: Sequence[int],
    ) -> "Sliding":
        """From attributes as ONNX has them."""
        return _over(*map(tuple, (input, kernel, strides, pads, dilations)))

    @cached_property
    def reach(self) -> tuple[int, ...]:
        """How much of the padded input is read."""
        axes = zip(self.output, self.strides, self.kernel, self.dilations)
        return tuple((size - 1) * stride + (taps - 1) * gap + 1 if size else 0 for size, stride, taps, gap in axes)

    @cached_property
    def is_padded(self) -> bool:
        return any(self.pads) or any(reach > size for reach, size in zip(self.reach, self.input))

    @cached_property
    def padded_size(self) -> tuple[int, ...]:
        return self.reach if self.is_padded else self.input

    @cached_property
    def partitions(self) -> bool:
        """Whether each padded pixel lies in exactly one window."""
        return self.kernel == self.strides and {*self.dilations} == {1} and self.reach == self.padded_size

    def pixels(self, batch: int, channels: int) -> np.ndarray:
        """The offset of each window's first tap in the padded images."""
        image, *steps = self._steps(channels)
        return offsets((batch, *self.output), (image, *(step * stride for step, stride in zip(steps, self.strides))))

    def tap_steps(self, channels: int) -> tuple[int, ...]:
        return tuple(step * gap for step, gap in zip(self._steps(channels)[1:], self.dilations))

    def tables(self, padded: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        """The `pixels` of these padded images, the offset of each tap from the first, and the number of channels."""
        channels = padded.shape[-1]
        return self.pixels(len(padded), channels), offsets(self.kernel, self.tap_steps(channels)), channels

    def for_outputs(self, task: Callable[[Piece], None], batch: int, channels: int, nanoseconds: float) -> None:
        """Run a task on pieces that divide the output. `channels` is the input's and the output's together."""
        pieces = _pieces(self, batch, channels, threads.count(), False)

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
        pieces = _pieces(self, batch, channels, threads.count(), False)

        def some_pieces(start: int, stop: int) -> np.ndarray:
            share = memory.empty(total.shape, total.dtype) if start else total
            for index in range(start, stop):
                task(pieces[index], share, index > start)
            return share

        for share in threads.split(some_pieces, len(pieces), nanoseconds)[1:]:
            total += share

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
                    memory.clear(padded)
                with threads.limit(1):
                    task(piece, padded, not sliding.partitions)
                if sliding.is_padded:
                    window(padded, sliding.pads, sliding.input, out=target)

        pieces = _pieces(self, len(dx), channels, threads.count(), True)
        threads.split(some_pieces, len(pieces), nanoseconds)

    def _steps(self, channels: int) -> list[int]:
        return [channels * math.prod(self.padded_size[axis:]) for axis in range(len(self.input) + 1)]


@lru_cache(maxsize=256)
def _over(
    input: tuple[int, ...],
    kernel: tuple[int, ...],
    strides: tuple[int, ...],
    pads: tuple[int, ...],
    dilations: tuple[int, ...],
) -> Sliding:
    rank = len(input)
    if (
        rank
        and len(kernel) == len(strides) == len(dilations) == len(pads) / 2 == rank
        and min(kernel + strides + dilations) > 0
    ):
        axes = zip(input, pads, pads[rank:], kernel, dilations, strides)
        output = tuple(
            (size + low + high - (taps - 1) * gap - 1) // stride + 1 for size, low, high, taps, gap, stride in axes
        )
        if min(output) >= 0:
            return Sliding(input, output, kernel, strides, dilations, pads[:rank])
    raise ValueError(f"a window of {kernel} with {strides=}, {pads=} and {dilations=} does not fit an input of {input}")


@lru_cache(maxsize=256)
def _pieces(sliding: Sliding, batch: int, channels: int, workers: int, of_input: bool) -> list[Piece]:
    """Pieces that divide the input or the output, in a number that the workers can share evenly."""
    pixels = math.prod(sliding.output)
    extent = (sliding.input if of_input else sliding.output)[0]
    count = min(batch * math.prod(sliding.input) * channels // 2 // PIECE_ELEMENTS, batch * pixels // PIECE_PIXELS)
    count = max(min(-(-max(count, 1) // workers) * workers, batch), 1)
    bands = max(min(max(-(-workers // count), -(-pixels // SHARED_TABLE)), extent), 1)
    if bands == 1 or batch == 0:
        return [Piece(sliding, (images, slice(None)), (images, slice(None))) for images in _cut(batch, count)]
    return [_band(sliding, images, band, of_input) for images in _cut(batch, batch) for band in _cut(extent, bands)]


def _cut(size: int, parts: int) -> list[slice]:
    return [slice(*bounds) for bounds in pairwise(size * part // parts for part in range(parts + 1))]


def _band(sliding: Sliding, images: slice, band: slice, of_input: bool) -> Piece:
    """A band of the input with the outputs that read it, or a band of the output with the inputs that it reads."""
    stride = sliding.strides[0]
    pad = sliding.pads[0]
    width = (sliding.kernel[0] - 1) * sliding.dilations[0] + 1
    if of_input:
        inputs = band
        outputs = _clipped(
            (band.start + pad - width) // stride + 1, (band.stop - 1 + pad) // stride + 1, sliding.output[0]
        )
    else:
        inputs = _clipped(band.start * stride - pad, (band.stop - 1) * stride - pad + width, sliding.input[0])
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
