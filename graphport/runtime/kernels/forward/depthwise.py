"""Depthwise convolution and max pooling. A tile of pixels along a line loads each of its inputs once."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from graphport.runtime.kernels import memory
from graphport.runtime.kernels.compiler import Memory, Scalar, Variable, loop
from graphport.runtime.kernels.forward.dense import Linear
from graphport.runtime.kernels.forward.layers import Layer
from graphport.runtime.kernels.forward.pieces import Appetite, Box
from graphport.runtime.kernels.forward.routines import LANES, Ending, Rows, Writer, routine, steps_of, whole_vectors
from graphport.runtime.kernels.forward.tape import Tape
from graphport.runtime.kernels.forward.windows import pulled, tables, window_appetite
from graphport.runtime.kernels.fused.interpreter import OPERATIONS
from graphport.runtime.kernels.matmul import Sizes
from graphport.runtime.kernels.sliding import Sliding
from graphport.runtime.kernels.vector import add_product, load, minimum, part, splat

_TILES = (8, 7, 6, 4, 3, 1)  # pixels
_MOST_UNROLLED = 16  # taps
_NO_WEIGHTS = np.empty(0, np.float32)


class _Along(NamedTuple):
    """The window and the tile along a line, which a kernel is compiled for."""

    taps: int
    stride: int
    dilation: int
    pixels: int

    def readers(self) -> dict[int, list[tuple[int, int]]]:
        """For each input of the tile, in order, the pixels that read it and their taps."""
        found = defaultdict(list)
        for pixel in range(self.pixels):
            for tap in range(self.taps):
                found[pixel * self.stride + tap * self.dilation].append((pixel, tap))
        return dict(sorted(found.items()))


@dataclass(frozen=True, eq=False)
class Depthwise(Linear):
    """Each channel on its own: filtered with weights [*kernel, channels], or else the maximum of each window.

    There must be a whole vector of channels at least.
    """

    source: Layer
    window: Sliding
    weights: np.ndarray | None

    @property
    def shape(self) -> Sizes:
        return self.source.shape[0], *self.window.output, self.source.shape[-1]

    @property
    def appetite(self) -> Appetite:
        return window_appetite(self.source, self.window, self.shape[-1])

    def biased(self, bias: np.ndarray) -> Self | None:
        return None if self.weights is None else super().biased(bias)

    def write(self, tape: Tape, box: Box, out: np.ndarray) -> None:
        channels = box[-1]
        if channels.stop - channels.start < LANES:
            self.write_narrow(tape, box, out)
            return
        is_pool = self.weights is None
        images = pulled(tape, self.source, self.window, box, -math.inf if is_pool else 0)
        weights = _NO_WEIGHTS if self.weights is None else tape.layouts.of(self.weights, _by_tap)[channels.start :]
        *outer, length, width = out.shape
        lines, taps = tables(images, self.window, (*outer, 1))
        along = _Along(self.window.kernel[-1], self.window.strides[-1], self.window.dilations[-1], _pixels_in(length))
        if along.taps > _MOST_UNROLLED:
            along = along._replace(taps=1)
        firsts = taps[:: along.taps].copy()
        source = lines, firsts, steps_of(images)[-2], length, weights, self.shape[-1]
        tape.call(_slide(is_pool, along), (*source, Rows.of(out), width, self.ending(box), tape.alarm))


def _pixels_in(length: int) -> int:
    """How many to do at once in a line of this length. Each further tile costs about as much as three pixels."""
    return min((size for size in _TILES if size <= length), key=lambda size: math.ceil(length / size) * (size + 3))


def _by_tap(weights: np.ndarray) -> np.ndarray:
    copy = memory.aligned(weights.shape, np.float32)
    copy[...] = weights
    return copy.ravel()


@routine
def _slide(
    is_pool: bool, along: _Along,
    lines: Rows, taps: Memory, step: Scalar, length: Scalar, weights: Memory, pitch: Scalar,
    out: Rows, width: Scalar, ending: Ending, alarm: Memory,
) -> None:  # fmt: skip
    """`taps` are the first of each line of the window, and `step` is the distance between pixels."""
    writer = Writer(out, ending, alarm)
    # Lines come innermost, so that the inputs that they share are still in the level-1 cache.
    with loop(length, along.pixels) as start, whole_vectors(width) as left, loop(lines.starts.size) as line:
        first = minimum(start, length - along.pixels)  # the last tile overlaps the one before it
        corner = lines.starts[line] + first * along.stride * step + left
        initial = splat(alarm, -math.inf) if is_pool else load(ending.bias, left)
        results = [Variable(initial) for _ in range(along.pixels)]
        with loop(taps.size) as outer:
            inputs = part(lines.data, corner + taps[outer])
            if not is_pool:
                factors = [load(weights, (outer * along.taps + tap) * pitch + left) for tap in range(along.taps)]
            for place, readers in along.readers().items():
                vector = load(inputs, place * step)
                for pixel, tap in readers:
                    if is_pool:
                        results[pixel].value = OPERATIONS["maximum"](results[pixel].value, vector)
                    else:
                        add_product(results[pixel], factors[tap], vector)
        writer.write(left, [(line * length + first + pixel, [result]) for pixel, result in enumerate(results)])
    writer.finish()
