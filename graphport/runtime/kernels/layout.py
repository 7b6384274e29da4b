"""Moving and summing data: transposes, padded windows and column sums."""

import math
from collections.abc import Sequence

import numpy as np

from graphport.runtime.kernels import memory, moves
from graphport.runtime.kernels.compiler import Floats, compiled
from graphport.runtime.kernels.forking import Call, Mailbox, fork, offer
from graphport.runtime.kernels.matmul import transpose_block
from graphport.runtime.kernels.vector import add_widened, lanes, load, minimum, part, splat

BYTES_PER_NANOSECOND = 20
SUMMED_ROWS = 64  # sums run over this many rows in the data's dtype, and go on in float64


def window(
    x: np.ndarray, starts: Sequence[int], sizes: Sequence[int], *, out: np.ndarray | None = None, fill: float = 0
) -> np.ndarray:
    """A box cut from each of a batch of channels-last images. It may reach beyond them, where it holds `fill`."""
    if out is None:
        out = memory.empty((len(x), *sizes, x.shape[-1]), x.dtype)
    source = [slice(None)]
    target = [slice(None)]
    for start, size, extent in zip(starts, sizes, x.shape[1:]):
        low = min(max(-start, 0), size)
        high = max(min(extent - start, size), low)
        if low > 0:
            moves.fill(out[*target, :low], fill)
        if high < size:
            moves.fill(out[*target, high:], fill)
        source.append(slice(start + low, start + high) if high > low else slice(0))
        target.append(slice(low, high))
    moves.assign(out[*target], x[*source])
    return out


def column_sums(x: np.ndarray) -> np.ndarray:
    """The sum over every axis but the last."""
    data = memory.flat(x)
    width = x.shape[-1]
    partial_sums = []

    def some_rows(start: int, stop: int) -> Call:
        sums = moves.zeros(width, np.float64)
        partial_sums.append(sums)
        return data[start * width : stop * width], stop - start, sums

    fork(_add_rows, some_rows, math.prod(x.shape[:-1]), x.nbytes / BYTES_PER_NANOSECOND / 4)
    return moves.copied(moves.added_up(partial_sums), x.dtype)


def transposed(x: np.ndarray, count: int, rows: int, columns: int) -> np.ndarray:
    """Take x as `count` matrices, and transpose each. The result is flat."""
    source = memory.flat(x)
    if 1 in (rows, columns):
        return source
    target = memory.empty(x.size, x.dtype)
    blocks = count * math.ceil(max(rows, columns) / lanes(x))
    fork(_transpose, lambda *bounds: (source, target, rows, columns, *bounds), blocks, x.nbytes / BYTES_PER_NANOSECOND)
    return target


@compiled
def _transpose(
    mailbox: Mailbox, source: Floats, target: Floats, rows: int, columns: int, start: int, stop: int
) -> None:
    """Go along the longer axis in blocks, so that only the shorter one's lines are open at a time."""
    offer(mailbox)
    size = lanes(source)
    blocks = -(-max(rows, columns) // size)
    for block in range(start, stop):
        base = block // blocks * rows * columns
        along = block % blocks * size
        for across in range(0, minimum(rows, columns), size):
            i = along if rows > columns else across
            j = across if rows > columns else along
            into = part(target, base + j * rows + i)
            transpose_block(part(source, base + i * columns + j), columns, rows - i, columns - j, into, rows, rows - i)


@compiled
def _add_rows(mailbox: Mailbox, x: Floats, rows: int, sums: Floats) -> None:
    offer(mailbox)
    width = len(sums)
    for top in range(0, rows, SUMMED_ROWS):
        for j in range(0, width, lanes(x)):
            total = splat(x, 0)
            for i in range(top, minimum(top + SUMMED_ROWS, rows)):
                total += load(x, i * width + j, width - j)
            add_widened(sums, j, total, width - j)
