"""The layer that makes each pixel of a few others: resizing, mirrored padding, and gathering at known places."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphport.runtime.kernels import memory
from graphport.runtime.kernels.compiler import Memory, Scalar, Variable, loop
from graphport.runtime.kernels.forward.dense import Linear
from graphport.runtime.kernels.forward.layers import FLOAT
from graphport.runtime.kernels.forward.pieces import Appetite, Box
from graphport.runtime.kernels.forward.routines import Both, Ending, Rows, Writer, for_vectors, routine, steps_of
from graphport.runtime.kernels.forward.tape import Tape
from graphport.runtime.kernels.matmul import Sizes
from graphport.runtime.kernels.vector import load


class Taps(NamedTuple):
    """Along one axis, the places that each result is made of, and their weights. Both are [result, tap]."""

    places: Both
    weights: Both

    @classmethod
    def picking(cls, places: np.ndarray) -> "Taps":
        return cls(places.astype(np.intp)[:, None], np.ones((len(places), 1), np.float32))

    @classmethod
    def of(cls, matrix: np.ndarray) -> "Taps":
        """From weights [result, place], most of which are zero."""
        count = max(np.count_nonzero(matrix, axis=1).max(), 1)
        places = np.argsort(matrix == 0, axis=1, kind="stable")[:, :count]
        return cls(places, np.take_along_axis(matrix, places, axis=1))

    def across(self, inner: "Taps") -> "Taps":
        """Two axes as one, whose places are offsets."""
        count = len(self.places) * len(inner.places)
        places = self.places[:, None, :, None] + inner.places[:, None]
        weights = self.weights[:, None, :, None] * inner.weights[:, None]
        return Taps(places.reshape(count, -1), weights.reshape(count, -1))


@dataclass(frozen=True, eq=False)
class Resampled(Linear):
    """With taps for each axis but the last, along which the source's elements are adjacent."""

    source: np.ndarray
    axes: Sequence[Taps]

    @property
    def shape(self) -> Sizes:
        return *(len(taps.places) for taps in self.axes), self.source.shape[-1]

    @property
    def appetite(self) -> Appetite:
        return Appetite(2 * FLOAT * self.shape[-1], (1,) * len(self.axes))

    def write(self, tape: Tape, box: Box, out: np.ndarray) -> None:
        source = self.source[..., box[-1]]
        sides = zip(self.axes, box, steps_of(source))
        *outer, pixels = [Taps(taps.places[side] * step, taps.weights[side]) for taps, side, step in sides]
        lines = functools.reduce(Taps.across, outer, Taps.picking(np.zeros(1)))
        tables = [Taps(taps.places.flatten(), taps.weights.flatten()) for taps in (lines, pixels)]
        arguments = memory.span(source), *tables, Rows.of(out), out.shape[-1], self.ending(box), tape.alarm
        tape.call(_blend(lines.places.shape[1], pixels.places.shape[1]), arguments)


@routine
def _blend(
    line_taps: int, pixel_taps: int,
    source: Memory, lines: Taps, pixels: Taps, out: Rows, width: Scalar, ending: Ending, alarm: Memory,
) -> None:  # fmt: skip
    writer = Writer(out, ending, alarm)
    count = pixels.places.size // pixel_taps
    with loop(lines.places.size // line_taps) as line, loop(count) as pixel:
        terms = []
        for i in (line * line_taps + tap for tap in range(line_taps)):
            for j in (pixel * pixel_taps + tap for tap in range(pixel_taps)):
                terms.append((lines.places[i] + pixels.places[j], lines.weights[i] * pixels.weights[j]))

        def step(left: Scalar, lanes: Scalar | None) -> None:
            total = load(ending.bias, left)
            for start, weight in terms:
                total += load(source, start + left, lanes) * weight
            writer.write(left, [(line * count + pixel, [Variable(total)])], lanes)

        for_vectors(width, step)
    writer.finish()
