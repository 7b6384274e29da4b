"""Layers that sum: softmax, layer normalization, and means."""

import math
from dataclasses import dataclass, replace

import numpy as np

from graphport.runtime.kernels import memory
from graphport.runtime.kernels.compiler import Memory, Native, Scalar, Variable, loop, when
from graphport.runtime.kernels.forward import pointwise
from graphport.runtime.kernels.forward.layers import FLOAT, Layer, Stored, row_box
from graphport.runtime.kernels.forward.pieces import Appetite, Box, sizes_of
from graphport.runtime.kernels.forward.routines import LANES, Rows, for_vectors, routine, steps_of
from graphport.runtime.kernels.forward.tape import Tape
from graphport.runtime.kernels.matmul import Sizes, offsets
from graphport.runtime.kernels.vector import load, minimum, part, splat, store, total

_SUMMED_AT_ONCE = 32  # rows


@dataclass(frozen=True, eq=False)
class RowByRow(Layer):
    """`kernel(mailbox, x, y, *settings)`, which takes and gives whole rows, end to end."""

    source: Layer
    kernel: Native
    settings: tuple[object, ...]

    @property
    def shape(self) -> Sizes:
        return self.source.shape

    @property
    def appetite(self) -> Appetite:
        own = self.source.appetite
        return replace(own, row_bytes=own.row_bytes + FLOAT * self.shape[-1], column_granule=None)

    def write(self, tape: Tape, box: Box, out: np.ndarray) -> None:
        rows = row_box(box, self.source)
        if isinstance(self.source, Stored) and self.source.array[rows].flags.c_contiguous:
            x = self.source.array[rows]
        else:
            x = tape.scratch(sizes_of(rows))
            self.source.write(tape, rows, x)
        y = out if out.flags.c_contiguous and out.shape == x.shape else tape.scratch(x.shape)
        tape.call(self.kernel, memory.span(x), memory.span(y), *self.settings)
        if y is not out:
            pointwise.copy(tape, y[..., box[-1]], out)


@dataclass(frozen=True, eq=False)
class Summed(Layer):
    """A multiple of the sum over some axes, which stay with a size of 1. The source has adjacent elements in a row."""

    source: Stored
    axes: tuple[int, ...]
    factor: float

    @property
    def shape(self) -> Sizes:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(self.source.shape))

    @property
    def appetite(self) -> Appetite:
        row_bytes = self.source.array.nbytes / math.prod(self.shape[:-1])
        return Appetite(row_bytes, (1,) * (len(self.shape) - 1), column_granule=LANES)

    def write(self, tape: Tape, box: Box, out: np.ndarray) -> None:
        terms = self.source.array[*(slice(None) if axis in self.axes else side for axis, side in enumerate(box))]
        steps = steps_of(terms)[:-1]
        firsts = Rows(memory.span(terms), offsets(out.shape[:-1], steps))
        taps = offsets(tuple(size if axis in self.axes else 1 for axis, size in enumerate(terms.shape[:-1])), steps)
        kernel = _sum_across if terms.ndim - 1 in self.axes else _sum_down
        tape.call(kernel(), (firsts, taps, terms.shape[-1], Rows.of(out), self.factor))


@routine
def _sum_down(x: Rows, taps: Memory, width: Scalar, out: Rows, factor: Scalar) -> None:
    with loop(out.starts.size) as row, loop(taps.size, _SUMMED_AT_ONCE) as first:
        source = part(x.data, x.starts[row])
        target = part(out.data, out.starts[row])

        def step(left: Scalar, count: Scalar | None) -> None:
            sums = Variable(splat(source, 0))
            with loop(minimum(taps.size - first, _SUMMED_AT_ONCE)) as tap:
                sums.value += load(source, taps[first + tap] + left, count)
            sums.value *= factor
            with when(first > 0):
                sums.value += load(target, left, count)
            store(target, left, sums.value, count)

        for_vectors(width, step)


@routine
def _sum_across(x: Rows, taps: Memory, width: Scalar, out: Rows, factor: Scalar) -> None:
    run = _SUMMED_AT_ONCE * LANES
    with loop(out.starts.size) as row:
        precise = Variable(factor.convert(0, factor.type))  # a float64
        with loop(taps.size) as tap, loop(width, run) as first:
            source = part(x.data, x.starts[row] + taps[tap] + first)
            sums = Variable(splat(source, 0))

            def step(left: Scalar, count: Scalar | None) -> None:
                sums.value += load(source, left, count)

            for_vectors(minimum(width - first, run), step)
            precise.value += total(sums.value)
        out.data[out.starts[row]] = precise.value * factor
