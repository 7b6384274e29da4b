"""The gradient of a squared difference, in one pass over memory."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from graphport.runtime.kernels import memory, moves
from graphport.runtime.kernels.compiler import (
    Floats,
    Memory,
    Offsets,
    Register,
    Scalar,
    Value,
    Variable,
    compiled,
    either,
    primitive,
    when,
)
from graphport.runtime.kernels.elementwise import RUN, UNCACHED, to_aligned
from graphport.runtime.kernels.forking import Call, Mailbox, fork, offer
from graphport.runtime.kernels.layout import BYTES_PER_NANOSECOND, SUMMED_ROWS
from graphport.runtime.kernels.matmul import Sizes, offsets
from graphport.runtime.kernels.strided import dense_steps, merged_axes
from graphport.runtime.kernels.vector import (
    WIDE,
    across,
    add_widened,
    fence,
    lanes,
    load,
    minimum,
    part,
    prefetch,
    splat,
    store,
    stream,
    total,
    where,
    within,
)

SHORT_ROW = 64
WIDENED_ROW = 768  # the most elements that short rows are joined to
AHEAD = 1024  # elements that are fetched ahead
NARROW = 8  # up to this width, a vector's worth of rows is taken at once
SHORT_SUM = 1024  # terms that may be added one after another in float32


class _Input(NamedTuple):
    """One side of a difference. Its gradient is written whole, or else summed because it was broadcast."""

    data: Floats
    gradient: Floats
    sums: Floats
    rows: Offsets  # where each row of g finds its elements
    step: int  # along a row: 1, or 0 if it is broadcast there


def squaredsubtract_bp(x: np.ndarray, y: np.ndarray, g: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The gradients of (x - y)², each summed back to its input's shape."""
    if x.size < y.size:
        dy, dx = squaredsubtract_bp(y, x, g)
        return dx, dy
    shape, x_steps, y_steps = _merged_axes(x.shape, y.shape, g.shape)
    if not x.dtype == y.dtype == g.dtype:
        raise ValueError(f"the inputs must share a dtype, but they are {x.dtype}, {y.dtype} and {g.dtype}")
    if g.size == 0:
        return np.zeros_like(x), np.zeros_like(y)
    rows = math.prod(shape[:-1])
    width = shape[-1]
    if len(shape) > 1 and width < SHORT_ROW and x_steps[-1] == y_steps[-1] == 1 and (copies := _copies(shape)) > 1:
        return _with_rows_joined(x, y, g, shape, (x_steps, y_steps), copies)
    if (x_steps, y_steps) == ((width, 1), (1, 0)) and width <= NARROW:
        return _of_narrow_rows(x, y, g, width)
    if (x_steps, y_steps) == ((width, 1), (0, 1)):
        return _of_one_row(x, y, g)

    precision = g.dtype if g.size <= SHORT_SUM * y.size else np.dtype(np.float64)
    dx_parts = _Gradient(x, shape, x_steps, precision)
    dy_parts = _Gradient(y, shape, y_steps, precision)
    incoming = memory.flat(g)

    def some_runs(start: int, stop: int) -> Call:
        return dx_parts.for_one_call(), dy_parts.for_one_call(), incoming, width, start, stop

    fork(_differences, some_runs, rows * math.ceil(width / RUN), g.nbytes / BYTES_PER_NANOSECOND)
    return dx_parts.result(), dy_parts.result()


@lru_cache(maxsize=256)
def _copies(shape: Sizes) -> int:
    """How many rows to join: a divisor of their number, and best one that fills whole vectors."""
    *_, rows, width = shape
    divisors = [count for count in range(1, WIDENED_ROW // width + 1) if rows % count == 0]
    return max(divisors, key=lambda count: count * (1 + (count * width % 16 == 0)))


def _with_rows_joined(
    x: np.ndarray, y: np.ndarray, g: np.ndarray, shape: Sizes, steps: tuple[Sizes, Sizes], copies: int
) -> tuple[np.ndarray, np.ndarray]:
    """Pixels less a color, say. Several short rows taken as one fill the vectors, once the color is repeated."""
    *outer, rows, width = shape
    wide = []
    for operand, own_steps in zip((x, y), steps):
        stack = [size if step else 1 for size, step in zip(outer, own_steps)]
        if own_steps[-2]:
            wide.append(operand.reshape(*stack, rows // copies, copies * width))
        else:
            wide.append(np.tile(operand.reshape(*stack, 1, width), copies))
    gradients = squaredsubtract_bp(wide[0], wide[1], g.reshape(*outer, rows // copies, copies * width))

    def narrowed(gradient: np.ndarray, operand: np.ndarray) -> np.ndarray:
        if gradient.size > operand.size:
            ones = np.ones(copies, operand.dtype)
            gradient = np.einsum("icj,c->ij", gradient.reshape(-1, copies, width), ones, optimize=False)
        return gradient.reshape(operand.shape)

    return narrowed(gradients[0], x), narrowed(gradients[1], y)


def _of_one_row(x: np.ndarray, y: np.ndarray, g: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """y is taken from every row of x."""
    dx = memory.empty(x.shape, x.dtype)
    arrays = [memory.flat(array) for array in (x, y, g, dx)]
    partial_sums = []

    def some_rows(start: int, stop: int) -> Call:
        partial_sums.append(moves.zeros(y.size, np.float64))
        recent = moves.fill(memory.workspace(y.size, y.dtype)[: y.size], 0)
        return *arrays, recent, partial_sums[-1], start, stop

    fork(_one_row, some_rows, x.size // y.size, g.nbytes / BYTES_PER_NANOSECOND)
    return dx, moves.copied(moves.added_up(partial_sums), y.dtype).reshape(y.shape)


def _of_narrow_rows(x: np.ndarray, y: np.ndarray, g: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """y has one number for each row of x."""
    dx = memory.empty(x.shape, x.dtype)
    dy = memory.empty(y.shape, y.dtype)
    arrays = [memory.flat(array) for array in (x, y, g, dx, dy)]
    columns = (0,) * width
    nanoseconds = g.nbytes / BYTES_PER_NANOSECOND
    fork(_narrow_rows, lambda *bounds: (columns, *arrays, *bounds), y.size, nanoseconds, multiple=lanes(x))
    return dx, dy


class _Gradient:
    """A broadcast input's gradient is summed by each thread apart. Any other is written in place."""

    def __init__(self, x: np.ndarray, shape: Sizes, steps: Sizes, precision: np.dtype) -> None:
        self._x = x
        self._precision = precision
        self._is_broadcast = x.size < math.prod(shape)
        self._whole = memory.empty(0 if self._is_broadcast else x.size, x.dtype)
        self._data = memory.flat(x)
        self._rows = offsets(shape[:-1], steps[:-1])
        self._step = steps[-1]
        self._partial_sums: list[np.ndarray] = []

    def for_one_call(self) -> _Input:
        if self._is_broadcast:
            sums = moves.zeros(self._x.size, self._precision)
            self._partial_sums.append(sums)
        else:
            sums = np.empty(0, self._precision)
        return _Input(self._data, self._whole, sums, self._rows, self._step)

    def result(self) -> np.ndarray:
        gradient = self._whole
        if self._is_broadcast:
            gradient = moves.added_up(self._partial_sums)
        if gradient.dtype != self._x.dtype:
            gradient = moves.copied(gradient, self._x.dtype)
        return gradient.reshape(self._x.shape)


@lru_cache(maxsize=256)
def _merged_axes(x: Sizes, y: Sizes, shape: Sizes) -> tuple[Sizes, Sizes, Sizes]:
    """The shape with neighbors that broadcast alike merged, and each input's steps along those axes."""
    if np.broadcast_shapes(x, y) != shape:
        raise ValueError(f"a gradient of shape {shape} does not fit inputs of shapes {x} and {y}")
    if math.prod(shape) == 1:
        return (1,), (1,), (1,)
    steps = [dense_steps((1,) * (len(shape) - len(own)) + own) for own in (x, y)]
    sizes, (x_steps, y_steps) = merged_axes(shape, steps)
    return sizes, x_steps, y_steps


@compiled
def _differences(mailbox: Mailbox, x: _Input, y: _Input, g: Floats, width: int, start: int, stop: int) -> None:
    offer(mailbox)
    row, run = divmod(start, -(-width // RUN))
    left = run * RUN
    bypass = len(g) * g.itemsize >= UNCACHED
    for _ in range(start, stop):
        count = minimum(RUN, width - left)
        here = row * width + left
        _one_run(part(g, here, count), here, bypass, x, y, row, left)
        left += count
        if left == width:
            row += 1
            left = 0
    fence(g)


class _Side:
    """An `_Input` in emitted code, from the place where a run starts in it."""

    def __init__(self, input: Value, row: Scalar, left: Scalar) -> None:
        self.data, self.gradient, self.sums, rows, self.step = input.members()
        self.start = rows[row] + left * self.step


@primitive()
def _one_run(
    g: Memory, here: Scalar, bypass: Scalar, x_input: Value, y_input: Value, row: Scalar, left: Scalar
) -> None:
    """There is a loop for each way in which the sides can move along a row. One that stays gets the row's sum."""
    x = _Side(x_input, row, left)
    y = _Side(y_input, row, left)

    def read(side: _Side, moves: bool, i: Scalar, count: Scalar) -> Register:
        return load(side.data, side.start + i, count) if moves else splat(side.data, side.data[side.start])

    def sweep(x_moves: bool, y_moves: bool, x_is_whole: bool) -> None:
        row_sum = Variable(splat(g, 0))

        def one_vector(i: Scalar, count: Scalar) -> None:
            dx = 2 * (read(x, x_moves, i, count) - read(y, y_moves, i, count)) * load(g, i, count)
            if x_is_whole:
                stream(x.gradient, here + i, dx, count, bypass)
            elif x_moves:
                add_widened(x.sums, x.start + i, dx, count)
            if y_moves:
                with either(y.gradient.size > 0) as (whole, summed):
                    with whole:
                        stream(y.gradient, here + i, -dx, count, bypass)
                    with summed:
                        add_widened(y.sums, y.start + i, -dx, count)
            if not (x_moves and y_moves):
                row_sum.value += where(within(dx, count), dx, 0)

        _from_aligned(part(x.gradient, here, g.size) if x_is_whole else g, one_vector)
        if not x_moves:
            x.sums[x.start] += total(row_sum.value)
        if not y_moves:
            y.sums[y.start] -= total(row_sum.value)

    for x_moves, y_moves in (True, True), (True, False), (False, True):
        for x_is_whole in {False, x_moves}:
            is_this_way = (x.step == int(x_moves)) & (y.step == int(y_moves))
            with when(is_this_way & (x.gradient.size > 0 if x_is_whole else x.gradient.size == 0)):
                sweep(x_moves, y_moves, x_is_whole)


@compiled
def _one_row(
    mailbox: Mailbox, x: Floats, y: Floats, g: Floats, dx: Floats, recent: Floats, sums: Floats, start: int, stop: int
) -> None:
    """`recent` holds the sums of the last few rows."""
    offer(mailbox)
    width = len(y)
    bypass = len(g) * g.itemsize >= UNCACHED and width % lanes(x) == 0
    for top in range(start, stop, SUMMED_ROWS):
        for row in range(top, minimum(top + SUMMED_ROWS, stop)):
            at = row * width
            _subtract_row(part(x, at), y, part(g, at), part(dx, at), recent, bypass)
        for j in range(0, width, lanes(x)):
            add_widened(sums, j, load(recent, j, width - j), width - j)
            store(recent, j, 0, width - j)
    fence(g)


@primitive()
def _subtract_row(x: Memory, y: Memory, g: Memory, dx: Memory, sums: Memory, bypass: Scalar) -> None:
    size = lanes(x)

    def some_vectors(left: Scalar, count: Scalar | None) -> None:
        """All are loaded first, since a load waits for a store to the same place in another page."""
        places = [(left + i, None if count is None else count - i) for i in range(0, WIDE * size, size)]
        gradients = [2 * (load(x, *place) - load(y, *place)) * load(g, *place) for place in places]
        for (j, rest), gradient in zip(places, gradients):
            prefetch(x, j + AHEAD)
            prefetch(g, j + AHEAD)
            stream(dx, j, gradient, j.convert(size, j.type) if rest is None else rest, bypass)
        for (j, rest), gradient in zip(places, gradients):
            store(sums, j, load(sums, j, rest) - gradient, rest)

    across(y.size, WIDE * size, some_vectors)


def _from_aligned(row: Memory, step: Callable[[Scalar, Scalar], None]) -> None:
    """Emit `step(start, count)` along a row. After a short first vector, none straddles two of its cache lines."""
    head = minimum(to_aligned(row), row.size)
    with when(head > 0):
        step(head * 0, head)
    full = row.convert(lanes(row), head.type)
    across(row.size - head, lanes(row), lambda i, count: step(head + i, full if count is None else count))


@compiled
def _narrow_rows(
    mailbox: Mailbox, columns: tuple[int, ...], x: Floats, y: Floats, g: Floats, dx: Floats, dy: Floats,
    start: int, stop: int,
) -> None:  # fmt: skip
    """`columns` has a member for each. Its length is part of its type, so each width is compiled apart."""
    offer(mailbox)
    bypass = len(g) * g.itemsize >= UNCACHED
    for row in range(start, stop, lanes(x)):
        _some_narrow_rows(columns, x, y, g, dx, dy, row, stop - row, bypass)
    fence(g)


@primitive()
def _some_narrow_rows(
    columns: Value, x: Memory, y: Memory, g: Memory, dx: Memory, dy: Memory, row: Scalar, rows: Scalar, bypass: Scalar
) -> None:
    width = len(columns.type)
    size = lanes(x)
    own = load(y, row, rows)
    gradients = []
    for left in range(0, width * size, size):
        at = row * width + left
        count = rows * width - left
        spread = own.shuffled([(left + lane) // width for lane in range(size)])
        gradients.append(2 * (load(x, at, count) - spread) * load(g, at, count))
    for left, gradient in zip(range(0, width * size, size), gradients):
        stream(dx, row * width + left, gradient, rows * width - left, bypass)
    sums = _column(gradients, 0)
    for column in range(1, width):
        sums += _column(gradients, column)
    stream(dy, row, -sums, rows, bypass)


def _column(vectors: list[Register], column: int) -> Register:
    """Of the rows that lie end to end in these vectors, each with as many elements as there are vectors."""
    size = vectors[0].type.lanes
    sources = [divmod(row * len(vectors) + column, size) for row in range(size)]
    picked = vectors[0].shuffled([lane for _, lane in sources])
    for number, vector in enumerate(vectors[1:], 1):
        order = [size + lane if source == number else row for row, (source, lane) in enumerate(sources)]
        picked = picked.shuffled(order, vector)
    return picked
