"""The matrix product that everything dense is built on.

The left operand is read through two tables of offsets: its element (i, k) is `data[rows[i] + columns[k]]`. That covers
any strided or transposed matrix, and also the patches of an image, so a convolution never has to be unfolded. The
right operand is packed into panels a few vectors wide, and a tile of the result is summed in registers.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from graphport.runtime.kernels import memory, moves, threads
from graphport.runtime.kernels.compiler import (
    VECTOR_BYTES,
    VECTOR_REGISTERS,
    Floats,
    Memory,
    Offsets,
    Operand,
    Scalar,
    Variable,
    compiled,
    either,
    loop,
    primitive,
    when,
)
from graphport.runtime.kernels.forking import Call, Mailbox, fork, offer
from graphport.runtime.kernels.vector import (
    lanes,
    load,
    maximum,
    minimum,
    part,
    prefetch,
    splat,
    store,
    transposed,
    where,
)

# The rows of a register tile, by its width in vectors.
TILE_ROWS = {1: 8, 2: 8, 3: 8, 4: 6} if VECTOR_REGISTERS == 32 else {1: 8, 2: 6}
PANEL_VECTORS = max(TILE_ROWS)
SHORT_TILE_ROWS = 4  # of another tile as wide as a panel; with both, any even number of rows is covered exactly
STRIP_ROWS = 48  # rows that meet every panel before the next rows are read; a multiple of each tile's
BLOCK_DEPTH = 384  # a packed block of the right operand has at most this many rows ...
BLOCK_VECTORS = 16  # ... of this many vectors, to stay in the level-2 cache
FAR_APART = 2048  # bytes; rows at such a distance share too few cache sets, and no CPU fetches them ahead
AHEAD = 16  # rows between the one being copied and the one being fetched
CACHE_LINE = 64  # bytes
FLOPS_PER_NANOSECOND = 150
SHARED_TABLE = 1 << 16  # entries in the longest table of offsets that is cached

Sizes = tuple[int, ...]

# The tables of a strip of the left operand, once it has been transposed into scratch space.
_STRIP_PITCH = BLOCK_DEPTH + 16
_STRIP_ROWS = np.arange(STRIP_ROWS) * _STRIP_PITCH
_STRIP_COLUMNS = np.arange(BLOCK_DEPTH)


class Matrices(NamedTuple):
    """A stack of matrices, whose element (s, i, k) is `data[starts[s] + rows[i] + columns[k]]`."""

    data: Floats
    starts: Offsets
    rows: Offsets
    columns: Offsets

    def matrices_in(self, start: int, stop: int) -> "Matrices":
        return Matrices(self.data, self.starts[start:stop], self.rows, self.columns)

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
    stack = a.shape[:-2]
    if stack != b.shape[:-2]:
        stack = np.broadcast_shapes(stack, b.shape[:-2])
    shape = (*stack, a.shape[-2], b.shape[-1])
    if out is None:
        out = memory.empty(shape, a.dtype)
    elif out.size and not _has_writable_rows(out):
        raise ValueError(f"the result must be writable, with a contiguous last axis; its strides are {out.strides}")
    bias_fits = bias is None or bias.shape == shape[-1:]
    if a.shape[-1] != b.shape[-2] or out.shape != shape or not bias_fits:
        raise ValueError(f"cannot multiply {a.shape} by {b.shape} into {out.shape}")
    if not a.dtype == b.dtype == out.dtype:
        raise ValueError(f"cannot multiply {a.dtype} by {b.dtype} into {out.dtype}")
    if b.itemsize not in b.strides[-2:]:
        b = moves.copied(b)
    product(stacked(a, stack), stacked(b, stack), stacked(out, stack), bias=bias, accumulate=accumulate, relu=relu)
    return out


def _has_writable_rows(out: np.ndarray) -> bool:
    has_adjacent_columns = out.shape[-1] == 1 or out.strides[-1] == out.itemsize
    return out.flags.behaved and min(out.strides) >= 0 and has_adjacent_columns


def product(
    a: Matrices,
    b: Matrices,
    c: Matrices,
    *,
    bias: np.ndarray | None = None,
    accumulate: bool = False,
    relu: bool = False,
    ceiling: float = math.inf,
) -> None:
    """`matmul` on tables, shared among threads. Results above `ceiling` are clipped.

    Either the rows or the columns of b must be adjacent, and the others evenly spaced. The columns of c are adjacent.
    The bias has one row for all the matrices, or one for each.
    """
    count = len(c.starts)
    height = len(c.rows)
    depth = len(b.rows)
    width = len(c.columns)
    if not (count and height and width):
        return
    dtype = a.data.dtype
    size = lanes(dtype)
    biases = np.empty((0, width), dtype) if bias is None else bias.reshape(-1, width)
    nanoseconds = 2 * count * height * depth * max(width, size) / FLOPS_PER_NANOSECOND
    partial_sums: list[np.ndarray] = []

    def call(a: Matrices, b: Matrices, c: Matrices, biases: np.ndarray = biases) -> Call:
        panels = memory.empty(BLOCK_DEPTH * BLOCK_VECTORS * size + STRIP_ROWS * _STRIP_PITCH, dtype)
        return a, b, c, memory.flat(biases), accumulate, relu, float(ceiling), panels, _STRIP_ROWS, _STRIP_COLUMNS

    def some_matrices(start: int, stop: int) -> Call:
        own_biases = biases[start:stop] if len(biases) > 1 else biases
        return call(a.matrices_in(start, stop), b.matrices_in(start, stop), c.matrices_in(start, stop), own_biases)

    def some_rows(start: int, stop: int) -> Call:
        return call(a.rows_in(start, stop), b, c.rows_in(start, stop))

    def some_columns(start: int, stop: int) -> Call:
        return call(a, b.columns_in(start, stop), c.columns_in(start, stop), biases[:, start:stop])

    def some_terms(start: int, stop: int) -> Call:
        sums = c.data
        if start:
            sums = moves.zeros(len(c.data), dtype)
            partial_sums.append(sums)
        return call(a.columns_in(start, stop), b.rows_in(start, stop), c._replace(data=sums))

    workers = threads.count()
    takes_one_round = nanoseconds <= workers * threads.ROUND
    stack_divides = (count >= 4 * workers or count % workers == 0) and nanoseconds <= count * threads.ROUND
    is_plain_sum = len(c.data) == count * height * width and bias is None and not relu and ceiling == math.inf
    if workers == 1 and takes_one_round:
        fork(_multiply_stacks, lambda *_: call(a, b, c), 1, 0)
    elif stack_divides:
        fork(_multiply_stacks, some_matrices, count, nanoseconds)
    elif depth > 4 * max(height, width) and is_plain_sum and takes_one_round:
        fork(_multiply_stacks, some_terms, depth, nanoseconds)
        moves.added_up([c.data, *partial_sums])
    elif width > height:
        fork(_multiply_stacks, some_columns, width, nanoseconds, multiple=PANEL_VECTORS * size)
    else:
        fork(_multiply_stacks, some_rows, height, nanoseconds, multiple=max(TILE_ROWS.values()))


def offsets(shape: Sizes, steps: Sizes) -> Offsets:
    """The offset of every index in a box, in C order. Small tables are shared: do not write to one."""
    if math.prod(shape) <= SHARED_TABLE:
        return _shared_offsets(shape, steps)
    return _offsets(shape, steps)


def _offsets(shape: Sizes, steps: Sizes) -> Offsets:
    table = np.zeros(1, np.intp)
    for size, step in zip(shape, steps):
        table = np.add.outer(table, np.arange(size) * step).ravel()
    return table


_shared_offsets = lru_cache(maxsize=1024)(_offsets)


def stacked(array: np.ndarray, stack: Sizes) -> Matrices:
    """An array's last two axes as matrices, with the others broadcast to `stack`."""
    if not array.flags.aligned or min(array.strides) < 0:
        array = array.copy()
    is_dense = array.flags.forc and array.flags.writeable
    data = array.ravel("K") if is_dense else memory.span(array)
    longest = max(math.prod(stack), *array.shape)
    tables = _shared_tables if longest <= SHARED_TABLE else _tables
    return Matrices(data, *tables(array.shape, array.strides, array.itemsize, stack))


def _tables(shape: Sizes, strides: Sizes, itemsize: int, stack: Sizes) -> tuple[Offsets, Offsets, Offsets]:
    steps = [stride // itemsize if size > 1 else 0 for size, stride in zip(shape, strides)]
    *stack_steps, row_step, column_step = steps
    missing = [0] * (len(stack) - len(stack_steps))
    starts = offsets(stack, (*missing, *stack_steps))
    rows = offsets((shape[-2],), (row_step,))
    columns = offsets((shape[-1],), (column_step,))
    return starts, rows, columns


_shared_tables = lru_cache(maxsize=512)(_tables)


@compiled
def _multiply_stacks(
    mailbox: Mailbox, a: Matrices, b: Matrices, c: Matrices, bias: Floats, accumulate: bool, relu: bool,
    ceiling: float, panels: Floats, strip_rows: Offsets, strip_columns: Offsets,
) -> None:  # fmt: skip
    offer(mailbox)
    height = len(a.rows)
    depth = len(b.rows)
    width = len(b.columns)
    row_step = b.rows[1] - b.rows[0] if depth > 1 else 1
    column_step = b.columns[1] - b.columns[0] if width > 1 else 1
    bias_step = width if len(bias) > width else 0
    block_width = BLOCK_VECTORS * lanes(panels)
    blocks = maximum(-(-depth // BLOCK_DEPTH), 1)
    strip = part(panels, BLOCK_DEPTH * block_width)
    a_step = _step_if_transposed(a.rows, a.columns)
    # Packing does not pay for a few rows.
    suits_in_place = height <= STRIP_ROWS and row_step * panels.itemsize < FAR_APART
    for s in range(len(c.starts)):
        for left in range(0, width, block_width):
            columns = minimum(block_width, width - left)
            is_a_panel = row_step == columns == panel_pitch(panels, columns)
            in_place = column_step == 1 and columns % lanes(panels) == 0 and (is_a_panel or suits_in_place)
            copies_a = a_step * panels.itemsize >= FAR_APART and columns > PANEL_VECTORS * lanes(panels)
            for block in range(blocks):
                top = depth * block // blocks
                terms = depth * (block + 1) // blocks - top
                right = part(b.data, b.starts[s] + b.rows[top] + b.columns[left]) if terms else panels
                pitch = row_step
                packed_rows = 1
                if not in_place:
                    pack(right, row_step, column_step, terms, columns, panels)
                    right = panels
                    pitch = panel_pitch(panels, columns)
                    packed_rows = terms
                # The first block of terms adds the bias, and the last one clips.
                adds_bias = block == 0 and len(bias) > 0
                addend = part(bias, s * bias_step + left, columns if adds_bias else 0)
                for first in range(0, height, STRIP_ROWS):
                    count = minimum(STRIP_ROWS, height - first)
                    data = part(a.data, a.starts[s])
                    rows = part(a.rows, first, count)
                    own_terms = part(a.columns, top, terms)
                    if copies_a:
                        _transpose_strip(part(data, rows[0] + own_terms[0]), a_step, count, terms, strip)
                        data = strip
                        rows = part(strip_rows, 0, count)
                        own_terms = part(strip_columns, 0, terms)
                    result = part(c.data, c.starts[s] + c.columns[left])
                    result_rows = part(c.rows, first, count)
                    multiply(
                        data, rows, own_terms,
                        right, pitch, packed_rows,
                        result, result_rows, columns,
                        addend, accumulate or block > 0, relu and block == blocks - 1,
                    )  # fmt: skip
                    if ceiling < math.inf and block == blocks - 1:
                        _clip(result, result_rows, columns, ceiling)


@compiled
def _clip(c: Floats, rows: Offsets, width: int, ceiling: float) -> None:
    for row in rows:
        for j in range(0, width, lanes(c)):
            store(c, row + j, minimum(load(c, row + j, width - j), ceiling), width - j)


@compiled
def _step_if_transposed(rows: Offsets, columns: Offsets) -> int:
    """The distance between a matrix's columns, if they are evenly spaced and its rows are adjacent, or else 0."""
    step = columns[1] - columns[0] if len(columns) > 1 else 0
    if step <= 1:
        return 0
    for i in range(1, len(rows)):
        if rows[i] != rows[i - 1] + 1:
            return 0
    for k in range(1, len(columns)):
        if columns[k] != columns[k - 1] + step:
            return 0
    return step


@compiled
def _transpose_strip(a: Floats, step: int, rows: int, terms: int, strip: Floats) -> None:
    size = lanes(a)
    for k in range(0, terms, size):
        for ahead in range(k + AHEAD, k + AHEAD + size):
            for i in range(0, STRIP_ROWS, CACHE_LINE // a.itemsize):
                prefetch(a, ahead * step + i)
        for i in range(0, rows, size):
            target = part(strip, i * _STRIP_PITCH + k)
            transpose_block(part(a, k * step + i), step, terms - k, rows - i, target, _STRIP_PITCH, size)


@primitive(lambda like, width: width)
def panel_pitch(like: Memory | np.ndarray | np.dtype, width: Scalar | int) -> Scalar | int:
    """How wide the panels of a packed matrix are. Plain Python may ask too."""
    padded = (width + lanes(like) - 1) & -lanes(like)
    widest = PANEL_VECTORS * lanes(like)
    return min(padded, widest) if isinstance(width, int) else minimum(padded, widest)


def packed_size(dtype: np.dtype, depth: int, width: int) -> int:
    """Room enough for `pack`, in elements."""
    return depth * memory.round_up(width, PANEL_VECTORS * lanes(dtype))


@compiled
def pack(b: Floats, row_step: int, column_step: int, depth: int, width: int, panels: Floats) -> None:
    """Copy a matrix with adjacent rows or columns into panels of `depth` rows, padded with zeros to whole vectors."""
    size = lanes(b)
    pitch = panel_pitch(b, width)
    panel = PANEL_VECTORS * size
    if column_step == 1:
        for k in range(depth):
            for j in range(0, width, size):
                prefetch(b, (k + AHEAD // 2) * row_step + j)
                store(panels, (j & -panel) * depth + k * pitch + j % panel, load(b, k * row_step + j, width - j))
    else:
        for j in range(0, width, size):
            for k in range(0, depth, size):
                for ahead in range(j + size, j + 2 * size):
                    prefetch(b, ahead * column_step + k)
                target = part(panels, (j & -panel) * depth + k * pitch + j % panel)
                transpose_block(part(b, j * column_step + k), column_step, width - j, depth - k, target, pitch, size)


@primitive()
def transpose_block(
    source: Memory, step: Scalar, rows: Scalar, columns: Scalar, target: Memory, pitch: Scalar, filled: Scalar
) -> None:
    """Transpose up to a vector's worth of rows and columns. Target rows get `filled` lanes, padded with zeros."""
    size = lanes(source)
    with either((rows >= size) & (columns >= size)) as (whole, ragged):
        with whole:
            block = [load(source, step * i) for i in range(size)]
            for j, column in enumerate(transposed(block)):
                store(target, pitch * j, column)
        with ragged:
            count = minimum(columns, size)
            with when(minimum(filled, size) > rows), loop(count) as index:
                store(target, pitch * index, 0, filled)
            with loop(minimum(rows, size)) as i, loop(count) as index:
                target[pitch * index + i] = source[step * i + index]


@compiled
def multiply(
    a: Floats, a_rows: Offsets, a_columns: Offsets,
    b: Floats, b_pitch: int, b_height: int,
    c: Floats, c_rows: Offsets, width: int,
    bias: Floats, accumulate: bool, relu: bool,
) -> None:  # fmt: skip
    """`c = a @ b + bias` on one thread, as in `matmul`; an empty bias is none.

    The rows of b are `b_pitch` apart and padded to whole vectors. The panel that starts at its column j is at
    `j * b_height`: that is its number of rows if it was packed, and 1 for a plain matrix.
    Rows of c may overlap when accumulating.
    """
    panel = PANEL_VECTORS * lanes(b)
    for top in range(0, len(a_rows), STRIP_ROWS):
        rows = minimum(STRIP_ROWS, len(a_rows) - top)
        for left in range(0, width, panel):
            _strip(
                a, part(a_rows, top, rows), a_columns,
                part(b, left * b_height), b_pitch,
                part(c, left), part(c_rows, top, rows), minimum(panel, width - left),
                part(bias, left), accumulate, relu,
            )  # fmt: skip


class _Column(NamedTuple):
    """One vector's worth of a tile's columns. Only the last can be ragged, and has a count."""

    left: int
    length: Operand | None


@primitive()
def _strip(
    a: Memory, a_rows: Memory, a_columns: Memory,
    b: Memory, b_pitch: Scalar,
    c: Memory, c_rows: Memory, width: Scalar,
    bias: Memory, accumulate: Scalar, relu: Scalar,
) -> None:  # fmt: skip
    """Multiply some rows by one panel, with the tile that fits the panel's width."""
    size = lanes(b)

    def tiles(first: Operand, count: Scalar, height: int, columns: list[_Column]) -> None:
        with loop(count, height) as done:
            top = done + first
            # Past the end, the last row is computed again and dropped.
            rows = [part(a, a_rows[minimum(top + i, a_rows.size - 1)]) for i in range(height)]
            for i in range(height):
                for column in columns[:: max(CACHE_LINE // VECTOR_BYTES, 1)]:
                    prefetch(c, c_rows[minimum(top + i, a_rows.size - 1)] + column.left)
            tile = _start_tile(bias, columns, height)
            with loop(a_columns.size) as k:
                term = a_columns[k]
                b_row = [load(b, k * b_pitch + column.left) for column in columns]
                for row, sums in zip(rows, tile):
                    factor = splat(b, row[term])
                    for variable, vector in zip(sums, b_row):
                        variable.value += factor * vector
            for i, sums in enumerate(tile):
                with when(top + i < a_rows.size):
                    _write_row(part(c, c_rows[top + i]), sums, columns, accumulate, relu)

    for vectors, height in TILE_ROWS.items():
        last = (vectors - 1) * size
        columns = [_Column(left, None) for left in range(0, last, size)]
        columns.append(_Column(last, width - last))
        with when((width > last) & (width <= last + size)):
            if vectors < PANEL_VECTORS:
                tiles(0, a_rows.size, height, columns)
                continue
            tall = _rows_in_tall_tiles(a_rows.size)
            tiles(0, tall, height, columns)
            tiles(tall, a_rows.size - tall, SHORT_TILE_ROWS, columns)


def _rows_in_tall_tiles(rows: Scalar) -> Scalar:
    """Short tiles take the others: 3 or 4 rows in one, and 7 or 8 in two."""
    height = TILE_ROWS[PANEL_VECTORS]
    whole = rows // height * height
    rest = rows - whole
    fewer = where((rest > 0) & (rest + height <= 2 * SHORT_TILE_ROWS), maximum(whole - height, 0), whole)
    return where(rest > SHORT_TILE_ROWS, rows, fewer)


def _start_tile(bias: Memory, columns: list[_Column], height: int) -> list[list[Variable]]:
    first = [Variable(splat(bias, 0)) for _ in columns]
    with when(bias.size > 0):
        for variable, column in zip(first, columns):
            variable.value = load(bias, column.left, column.length)
    return [[Variable(variable.value) for variable in first] for _ in range(height)]


def _write_row(row: Memory, sums: list[Variable], columns: list[_Column], accumulate: Scalar, relu: Scalar) -> None:
    with when(accumulate):
        for variable, column in zip(sums, columns):
            variable.value += load(row, column.left, column.length)
    with when(relu):
        for variable in sums:
            variable.value = maximum(variable.value, 0)
    for variable, column in zip(sums, columns):
        store(row, column.left, variable.value, column.length)
