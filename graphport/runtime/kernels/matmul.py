"""The matrix product that everything dense is built on.

The left operand is read through two tables of offsets: its element (i, k) is `data[rows[i] + columns[k]]`. That covers
any strided or transposed matrix, and also the patches of an image, so a convolution never has to be unfolded. The
right operand is packed into panels a few vectors wide, and a tile of the result is summed in registers.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numba import types

from graphport.runtime.kernels import memory, threads
from graphport.runtime.kernels.compiler import VECTOR_REGISTERS, Variable, compiled, either, loop, primitive, when
from graphport.runtime.kernels.forking import fork, offer
from graphport.runtime.kernels.vector import lanes, load, maximum, minimum, part, splat, store, transposed

# The rows of a register tile, by its width in vectors.
TILE_ROWS = {1: 8, 2: 8, 3: 8, 4: 6} if VECTOR_REGISTERS == 32 else {1: 8, 2: 6}
PANEL_VECTORS = max(TILE_ROWS)
STRIP_ROWS = 48  # rows that meet every panel before the next rows are read; a multiple of each tile's
BLOCK_DEPTH = 384  # a packed block of the right operand has at most this many rows ...
BLOCK_VECTORS = 16  # ... of this many vectors, to stay in the level-2 cache
FLOPS_PER_NANOSECOND = 150
SHARED_TABLE = 1 << 16  # entries in the longest table of offsets that is cached


class Matrices(NamedTuple):
    """A stack of matrices, whose element (s, i, k) is `data[starts[s] + rows[i] + columns[k]]`."""

    data: np.ndarray
    starts: np.ndarray
    rows: np.ndarray
    columns: np.ndarray

    def rows_in(self, start: int, stop: int) -> "Matrices":
        return Matrices(self.data, self.starts, self.rows[start:stop], self.columns)

    def columns_in(self, start: int, stop: int) -> "Matrices":
        return Matrices(self.data, self.starts, self.rows, self.columns[start:stop])


def matmul(
    a: np.ndarray,
    b: np.ndarray,
    *,
    out: np.ndarray | None = None,
    bias: np.ndarray | None = None,
    accumulate: bool = False,
    relu: bool = False,
) -> np.ndarray:
    """`a @ b + bias`, added to `out` if `accumulate`, then clipped at zero if `relu`.

    Operands have two or more axes, and leading ones broadcast. Transposed and sliced views are read where they lie.
    `out` may be such a view too, if its last axis is contiguous.
    """
    stack = a.shape[:-2] if a.shape[:-2] == b.shape[:-2] else np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*stack, a.shape[-2], b.shape[-1])
    out = memory.empty(shape, a.dtype) if out is None else out
    if a.shape[-1] != b.shape[-2] or out.shape != shape or (bias is not None and bias.shape != shape[-1:]):
        raise ValueError(f"cannot multiply {a.shape} by {b.shape} into {out.shape}")
    if not a.dtype == b.dtype == out.dtype:
        raise ValueError(f"cannot multiply {a.dtype} by {b.dtype} into {out.dtype}")
    if out.size and (
        not out.flags.behaved or min(out.strides) < 0 or (shape[-1] > 1 and out.strides[-1] != out.itemsize)
    ):
        raise ValueError(f"the result must be writable, with a contiguous last axis; its strides are {out.strides}")
    if b.itemsize not in b.strides[-2:]:
        b = b.copy()
    product(stacked(a, stack), stacked(b, stack), stacked(out, stack), bias=bias, accumulate=accumulate, relu=relu)
    return out


def product(
    a: Matrices,
    b: Matrices,
    c: Matrices,
    *,
    bias: np.ndarray | None = None,
    accumulate: bool = False,
    relu: bool = False,
) -> None:
    """`matmul` on tables, shared among threads.

    Either the rows or the columns of b must be adjacent, and the others evenly spaced. The columns of c are adjacent.
    The bias has one row for all the matrices, or one for each.
    """
    count = len(c.starts)
    height = len(c.rows)
    depth = len(b.rows)
    width = len(c.columns)
    if not (count and height and width):
        return
    biases = np.empty((0, width), a.data.dtype) if bias is None else bias.reshape(-1, width)
    nanoseconds = 2 * count * height * depth * max(width, lanes(a.data)) / FLOPS_PER_NANOSECOND
    partial_sums: list[np.ndarray] = []

    def call(a: Matrices, b: Matrices, c: Matrices, biases: np.ndarray = biases) -> tuple[Any, ...]:
        panels = memory.empty(BLOCK_DEPTH * BLOCK_VECTORS * lanes(a.data), a.data.dtype)
        return *a, *b, *c, memory.flat(biases), accumulate, relu, panels

    def some_matrices(start: int, stop: int) -> tuple[Any, ...]:
        stacks = [Matrices(data, starts[start:stop], rows, columns) for data, starts, rows, columns in (a, b, c)]
        return call(stacks[0], stacks[1], stacks[2], biases[start:stop] if len(biases) > 1 else biases)

    def some_rows(start: int, stop: int) -> tuple[Any, ...]:
        return call(a.rows_in(start, stop), b, c.rows_in(start, stop))

    def some_columns(start: int, stop: int) -> tuple[Any, ...]:
        return call(a, b.columns_in(start, stop), c.columns_in(start, stop), biases[:, start:stop])

    def some_terms(start: int, stop: int) -> tuple[Any, ...]:
        partial_sums.append(memory.zeros(len(c.data), c.data.dtype) if start else c.data)
        return call(a.columns_in(start, stop), b.rows_in(start, stop), Matrices(partial_sums[-1], *c[1:]))

    if threads.count() == 1:
        fork(_multiply_stacks, lambda *_: call(a, b, c), 1, 0)
    elif count >= 4 * threads.count() or count % threads.count() == 0:
        fork(_multiply_stacks, some_matrices, count, nanoseconds)
    elif depth > 4 * max(height, width) and len(c.data) == count * height * width and bias is None and not relu:
        fork(_multiply_stacks, some_terms, depth, nanoseconds)
        for sums in partial_sums[1:]:
            np.add(c.data, sums, out=c.data)
    elif width > height:
        fork(_multiply_stacks, some_columns, width, nanoseconds, multiple=PANEL_VECTORS * lanes(a.data))
    else:
        fork(_multiply_stacks, some_rows, height, nanoseconds, multiple=max(TILE_ROWS.values()))


def offsets(shape: tuple[int, ...], steps: tuple[int, ...]) -> np.ndarray:
    """The offset of every index in a box, in C order. Small tables are shared: do not write to one."""
    return (_offsets if math.prod(shape) <= SHARED_TABLE else _offsets.__wrapped__)(shape, steps)


@lru_cache(maxsize=1024)
def _offsets(shape: tuple[int, ...], steps: tuple[int, ...]) -> np.ndarray:
    table = np.zeros(1, np.intp)
    for size, step in zip(shape, steps):
        table = np.add.outer(table, np.arange(size) * step).ravel()
    return table


def stacked(array: np.ndarray, stack: tuple[int, ...]) -> Matrices:
    if not array.flags.aligned or min(array.strides) < 0:
        array = array.copy()
    data = array.ravel("K") if array.flags.forc and array.flags.writeable else memory.span(array)
    starts, rows, columns = _boxes(array.shape, array.strides, array.itemsize, stack)
    return Matrices(data, offsets(*starts), offsets(*rows), offsets(*columns))


@lru_cache(maxsize=512)
def _boxes(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, stack: tuple[int, ...]) -> tuple[Any, ...]:
    steps = [0] * (len(stack) + 2 - len(shape)) + [
        (size > 1) * stride // itemsize for size, stride in zip(shape, strides)
    ]
    return (stack, tuple(steps[:-2])), (shape[-2:-1], (steps[-2],)), (shape[-1:], (steps[-1],))


@compiled
def _multiply_stacks(
    mailbox: Any,
    a: Any, a_starts: Any, a_rows: Any, a_columns: Any,
    b: Any, b_starts: Any, b_rows: Any, b_columns: Any,
    c: Any, c_starts: Any, c_rows: Any, c_columns: Any,
    bias: Any, accumulate: bool, relu: bool, panels: Any,
) -> None:  # fmt: skip
    offer(mailbox)
    depth = len(b_rows)
    width = len(b_columns)
    row_step = b_rows[1] - b_rows[0] if depth > 1 else 1
    column_step = b_columns[1] - b_columns[0] if width > 1 else 1
    blocks = maximum(-(-depth // BLOCK_DEPTH), 1)
    for s in range(len(c_starts)):
        for left in range(0, width, BLOCK_VECTORS * lanes(b)):
            columns = minimum(BLOCK_VECTORS * lanes(b), width - left)
            for block in range(blocks):
                top = depth * block // blocks
                terms = depth * (block + 1) // blocks - top
                source = part(b, b_starts[s] + b_rows[top] + b_columns[left]) if terms else panels
                is_a_panel = column_step == 1 and row_step == columns == panel_pitch(b, columns)
                if not is_a_panel:
                    pack(source, row_step, column_step, terms, columns, panels)
                multiply(
                    part(a, a_starts[s]), a_rows, part(a_columns, top, terms),
                    source if is_a_panel else panels, panel_pitch(b, columns), terms,
                    part(c, c_starts[s] + c_columns[left]), c_rows, columns,
                    part(bias, s * width * (len(bias) > width) + left, columns if block == 0 and len(bias) else 0),
                    accumulate or block > 0, relu and block == blocks - 1,
                )  # fmt: skip


@primitive(lambda like, width: width)
def panel_pitch(like: Any, width: Any) -> Any:
    """How wide the panels of a packed matrix are. Plain Python may ask too."""
    padded = (width + lanes(like) - 1) & -lanes(like)
    widest = PANEL_VECTORS * lanes(like)
    return min(padded, widest) if isinstance(width, int) else minimum(padded, widest)


@compiled
def pack(b: Any, row_step: int, column_step: int, depth: int, width: int, panels: Any) -> None:
    """Copy a matrix with adjacent rows or columns into panels of `depth` rows, padded with zeros to whole vectors."""
    size = lanes(b)
    pitch = panel_pitch(b, width)
    panel = PANEL_VECTORS * size
    if column_step == 1:
        for k in range(depth):
            for j in range(0, width, size):
                store(panels, (j & -panel) * depth + k * pitch + j % panel, load(b, k * row_step + j, width - j))
    else:
        for j in range(0, width, size):
            for k in range(0, depth, size):
                target = part(panels, (j & -panel) * depth + k * pitch + j % panel)
                transpose_block(part(b, j * column_step + k), column_step, width - j, depth - k, target, pitch, size)


@primitive()
def transpose_block(source: Any, step: Any, rows: Any, columns: Any, target: Any, pitch: Any, filled: Any) -> None:
    """Transpose up to a vector's worth of rows and columns. Target rows get `filled` lanes, padded with zeros."""
    size = lanes(source)
    with either((rows >= size) & (columns >= size)) as (whole, ragged):
        with whole:
            for j, column in enumerate(transposed([load(source, step * i) for i in range(size)])):
                store(target, pitch * j, column)
        with ragged, loop(minimum(columns, size)) as j:
            store(target, pitch * j, 0, filled)
            with loop(minimum(rows, size)) as i:
                target[pitch * j + i] = source[step * i + j]


@compiled
def multiply(
    a: Any, a_rows: Any, a_columns: Any,
    b: Any, b_pitch: int, b_height: int,
    c: Any, c_rows: Any, width: int,
    bias: Any, accumulate: bool, relu: bool,
) -> None:  # fmt: skip
    """`c = a @ b + bias` on one thread, as in `matmul`; an empty bias is none.

    The rows of b are `b_pitch` apart and padded to whole vectors. The panel that starts at its column j is at
    `j * b_height`: that is its number of rows if it was packed, and 1 for a plain matrix.
    Rows of c may overlap when accumulating.
    """
    panel = PANEL_VECTORS * lanes(b)
    for top in range(0, len(a_rows), STRIP_ROWS):
        rows = minimum(STRIP_ROWS, len(a_rows) - top)
        step = panel // 2 if _suits_halves(rows) else panel
        for left in range(0, width, step):
            columns = minimum(step, width - left)
            right = part(b, (left & -panel) * b_height + left % panel)
            _strip(
                a, part(a_rows, top, rows), a_columns, right, b_pitch,
                part(c, left), part(c_rows, top, rows), columns, part(bias, left), accumulate, relu,
            )  # fmt: skip


@primitive(lambda rows: types.boolean)
def _suits_halves(rows: Any) -> Any:
    """Whether these rows fill the tiles of half a panel so much better that it makes up for their extra loads."""
    whole, half = ((rows + n - 1) // n * n for n in (TILE_ROWS[PANEL_VECTORS], TILE_ROWS[PANEL_VECTORS // 2]))
    return 11 * half < 10 * whole


@primitive()
def _strip(
    a: Any, a_rows: Any, a_columns: Any, b: Any, b_pitch: Any,
    c: Any, c_rows: Any, width: Any, bias: Any, accumulate: Any, relu: Any,
) -> None:  # fmt: skip
    """Multiply some rows by one panel, with the tile that fits the panel's width."""
    size = lanes(b)
    for vectors, height in TILE_ROWS.items():
        lefts = range(0, vectors * size, size)
        counts = [None] * (vectors - 1) + [width - lefts[-1]]
        with when((width > lefts[-1]) & (width <= vectors * size)), loop(a_rows.size, height) as top:
            # Past the end, the last row is computed again and dropped.
            rows = [part(a, a_rows[minimum(top + i, a_rows.size - 1)]) for i in range(height)]
            first = [Variable(splat(b, 0)) for _ in lefts]
            with when(bias.size > 0):
                for variable, left, count in zip(first, lefts, counts):
                    variable.value = load(bias, left, count)
            tile = [[Variable(variable.value) for variable in first] for _ in rows]
            with loop(a_columns.size) as k:
                column = a_columns[k]
                right = [load(b, k * b_pitch + left) for left in lefts]
                for row, sums in zip(rows, tile):
                    factor = splat(b, row[column])
                    for variable, vector in zip(sums, right):
                        variable.value += factor * vector
            for i, sums in enumerate(tile):
                with when(top + i < a_rows.size):
                    _write_row(part(c, c_rows[top + i]), list(zip(sums, lefts, counts)), accumulate, relu)


def _write_row(row: Any, pieces: list[tuple[Variable, int, Any]], accumulate: Any, relu: Any) -> None:
    with when(accumulate):
        for variable, left, count in pieces:
            variable.value += load(row, left, count)
    with when(relu):
        for variable, _, _ in pieces:
            variable.value = maximum(variable.value, 0)
    for variable, left, count in pieces:
        store(row, left, variable.value, count)
