"""The matrix product of inference. Its right operand is laid out beforehand, in the order in which it is read."""

import math
from typing import NamedTuple

import numpy as np

from graphport.runtime.kernels import memory
from graphport.runtime.kernels.compiler import VECTOR_REGISTERS, Memory, Scalar, Variable, loop, when
from graphport.runtime.kernels.forward import pairing, tiles
from graphport.runtime.kernels.forward.routines import CACHE_LINE, LANES, Both, Ending, Rows, Writer, routine
from graphport.runtime.kernels.forward.tape import Tape, floats_from
from graphport.runtime.kernels.forward.tiles import PANEL, Ahead, Patches, Sums
from graphport.runtime.kernels.vector import minimum, part, prefetch, where

TILE = 8 if VECTOR_REGISTERS == 32 else 12  # a multiple of the rows of every register tile
BLOCK = 1 << 15  # the elements of the right operand that meet all the rows before the next are read

NO_GAINS = np.empty(0, np.float32)


class Panels(NamedTuple):
    """Matrices as [matrix, panel, row, PANEL]."""

    data: Both
    step: Both  # from one matrix to the next
    gains: Both = NO_GAINS  # if the terms are paired

    @classmethod
    def of(cls, matrices: np.ndarray, pool: memory.Pool) -> "Panels":
        """From weights [..., depth, width]."""
        *_, depth, width = matrices.shape
        rows = matrices.reshape(-1, depth, width)
        gains = NO_GAINS
        if pairing.pays(depth, width):
            rows, gains = pairing.paired_weights(rows)
        data = floats_from(pool, [len(rows), math.ceil(width / PANEL), rows.shape[1], PANEL])
        data[:, -1] = 0
        for panel, left in enumerate(range(0, width, PANEL)):
            columns = rows[:, :, left : left + PANEL]
            data[:, panel, :, : columns.shape[-1]] = columns
        return cls(data.ravel(), data[0].size, gains.ravel())

    @property
    def is_paired(self) -> bool:
        return len(self.gains) > 0

    def from_column(self, left: int, depth: int) -> "Panels":
        rows = depth + pairing.HEADER * self.is_paired
        return self._replace(data=self.data[left * rows :])


def multiply(tape: Tape, a: Patches, b: Panels, out: np.ndarray, ending: Ending, matrices: int = 1) -> None:
    """Record `out = a @ b`. The rows of `a` and `out`, and the elements of the bias, are those of so many matrices."""
    height = len(a.rows.starts) // matrices
    width = out.shape[-1]
    block_width = max(BLOCK // (a.depth * PANEL), 1) * PANEL
    kept_rows = memory.round_up(height, TILE) if width > block_width else TILE
    balanced = tape.scratch([kept_rows * pairing.PITCH]) if b.is_paired else NO_GAINS
    tape.call(_multiply(b.is_paired), (a, b, Rows.of(out), ending, tape.alarm, balanced, height, width, block_width))


def _tile_heights(paired: bool) -> tuple[int, int]:
    """The rows of a register tile, and of one for what is left over."""
    if VECTOR_REGISTERS == 32:
        return 8, 4
    return (4, 2) if paired else (6, 3)


@routine
def _multiply(
    paired: bool, a: Patches, b: Panels, out: Rows, ending: Ending, alarm: Memory,
    balanced: Memory, height: Scalar, width: Scalar, block_width: Scalar,
) -> None:  # fmt: skip
    panel_rows = a.depth + pairing.HEADER * paired
    tall, short = _tile_heights(paired)
    writer = Writer(out, ending, alarm)
    blocks = _count(width, block_width)
    pace = _count(PANEL, _count(height, tall))

    def one_panel(tile_height: int, vectors: int, last_lanes: Scalar | None) -> None:
        panel = part(b.data, weights + offset * panel_rows)
        sums = Sums(panel, tile_height, vectors, ahead, tile_height == tall)
        rows = [row_of(index) for index in range(tile_height)]
        bias = part(ending.bias, matrix * width + left + offset)
        if paired:
            pairing.add_up(sums, tile, a.depth, bias)
        else:
            tiles.add_up(sums, a, rows, bias)
        writer.write(left + offset, list(zip(rows, sums.rows)), last_lanes)

    def row_of(index: Scalar | int) -> Scalar:
        """Past the end, the last row is done again."""
        return minimum(first + index, last)

    with loop(out.starts.size // height) as matrix, loop(blocks) as block:
        left = block * block_width
        columns = minimum(block_width, width - left)
        weights = matrix * b.step + left * panel_rows
        next_weights = where(block + 1 < blocks, weights + block_width * panel_rows, (matrix + 1) * b.step)
        ahead = Ahead(b.data, Variable(next_weights), pace)
        rows_per_panel = _count(tall, _count(columns, PANEL))
        with loop(height, tall) as top:
            first = matrix * height + top
            last = first + minimum(height - top, tall) - 1
            tile_rows = where(last - first < short, top.convert(short, top.type), tall)
            if paired:
                tile = part(balanced, where(blocks > 1, top * pairing.PITCH, 0))
                with when(block == 0):
                    rows = [row_of(index) for index in range(tall)]
                    pairing.balance(a, rows, part(b.gains, matrix * a.depth, a.depth), tile)
            with loop(columns, PANEL) as offset:
                with when((block == 0) & a.is_far):
                    start = last + 1 + offset // PANEL * rows_per_panel
                    _fetch(a, start, minimum(start + rows_per_panel, last + 1 + tall))
                rest = columns - offset
                for tile_height in tall, short:
                    with when((tile_rows == tile_height) & (rest >= PANEL)):
                        one_panel(tile_height, 2, None)
                    with when((tile_rows == tile_height) & (rest < PANEL) & (rest > LANES)):
                        one_panel(tile_height, 2, rest - LANES)
                    with when((tile_rows == tile_height) & (rest <= LANES)):
                        one_panel(tile_height, 1, rest)
    writer.finish()


def _count(size: Scalar | int, unit: Scalar | int) -> Scalar:
    """How many units it takes to cover a size."""
    count: Both = (size + unit - 1) // unit
    return count


def _fetch(a: Patches, start: Scalar, stop: Scalar) -> None:
    """Ask for some rows of the next tile."""
    data, starts = a.rows
    with loop(minimum(stop, starts.size) - start) as row, loop(a.taps.size) as tap:
        run = part(data, starts[start + row] + a.taps[tap])
        with loop(a.run, CACHE_LINE) as left:
            prefetch(run, left, level=2)
