"""The gradients of cubes and of squared differences: one pass over memory each."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from graphport.runtime.kernels import memory, moves
from graphport.runtime.kernels.compiler import (
    VECTOR_BYTES,
    Floats,
    Memory,
    Offsets,
    Register,
    Scalar,
    Value,
    Variable,
    compiled,
    either,
    loop,
    primitive,
    when,
)
from graphport.runtime.kernels.forking import Call, Mailbox, fork, offer
from graphport.runtime.kernels.layout import BYTES_PER_NANOSECOND
from graphport.runtime.kernels.matmul import Sizes, offsets
from graphport.runtime.kernels.strided import dense_steps, merged_axes
from graphport.runtime.kernels.vector import (
    add_widened,
    fence,
    lanes,
    load,
    minimum,
    part,
    splat,
    stream,
    total,
    where,
    within,
)

RUN = 4096  # long rows are cut into runs of this many elements: units for threads, and sums short enough for float32
SHORT_ROW = 64
SHORT_SUM = 1024  # terms that may be added one after another in float32
UNCACHED = 8 << 20  # bytes; a result this large would only push its inputs out of the cache


def cubederivative(x: np.ndarray, *, out: np.ndarray | None = None) -> np.ndarray:
    """3x². `out` may be x itself."""
    return _thrice_square(x, None, out)


def cube_bp(x: np.ndarray, g: np.ndarray) -> np.ndarray:
    return _thrice_square(x, g, None)


def _thrice_square(x: np.ndarray, factor: np.ndarray | None, out: np.ndarray | None) -> np.ndarray:
    for other in factor, out:
        if other is not None and (other.shape != x.shape or other.dtype != x.dtype):
            raise ValueError(f"expected {x.dtype} of shape {x.shape}, but got {other.dtype} of shape {other.shape}")
    if out is None:
        out = memory.empty(x.shape, x.dtype)
    elif not out.flags.carray or (out is not x and np.may_share_memory(out, x)):
        np.copyto(out, _thrice_square(x, factor, None))
        return out
    source = memory.flat(x)
    target = memory.flat(out)
    bypass = x.nbytes >= UNCACHED and out is not x
    factors = source[:0] if factor is None else memory.flat(factor)

    def some_elements(start: int, stop: int) -> Call:
        return source[start:stop], factors[start:stop], target[start:stop], bypass

    fork(_multiply_square, some_elements, x.size, x.nbytes / BYTES_PER_NANOSECOND / 2, multiple=RUN)
    return out


@compiled
def _multiply_square(mailbox: Mailbox, x: Floats, factor: Floats, out: Floats, bypass: bool) -> None:
    offer(mailbox)
    # A caller's array may start anywhere. After a short first vector, no store straddles two cache lines.
    head = minimum(-np.intp(out.ctypes.data) % VECTOR_BYTES // out.itemsize, len(x))
    tail = head + ((len(x) - head) & -lanes(x))
    _multiply_vector(x, factor, out, 0, head, bypass)
    for i in range(head, tail, lanes(x)):
        _multiply_vector(x, factor, out, i, lanes(x), bypass)
    _multiply_vector(x, factor, out, tail, len(x) - tail, bypass)
    fence(out)


@primitive()
def _multiply_vector(x: Memory, factor: Memory, out: Memory, i: Scalar, count: Scalar, bypass: Scalar) -> None:
    value = Variable(load(x, i, count))
    value.value *= 3 * value.value
    with when(factor.size > 0):
        value.value *= load(factor, i, count)
    stream(out, i, value.value, count, bypass)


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
    copies = math.gcd(rows, SHORT_ROW)
    if x_steps == (width, 1) and y_steps == (0, 1) and width < SHORT_ROW and copies > 1:
        # Pixels less a color, say. Several short rows taken as one fill the vectors.
        wide = (-1, copies * width)
        dx, dy = squaredsubtract_bp(x.reshape(wide), np.tile(y.ravel(), copies), g.reshape(wide))
        return dx.reshape(x.shape), dy.reshape(copies, width).sum(0).reshape(y.shape)

    precision = g.dtype if g.size <= SHORT_SUM * y.size else np.dtype(np.float64)
    dx_parts = _Gradient(x, shape, x_steps, precision)
    dy_parts = _Gradient(y, shape, y_steps, precision)
    incoming = memory.flat(g)

    def some_runs(start: int, stop: int) -> Call:
        return dx_parts.for_one_call(), dy_parts.for_one_call(), incoming, width, start, stop

    fork(_differences, some_runs, rows * math.ceil(width / RUN), g.nbytes / BYTES_PER_NANOSECOND)
    return dx_parts.result(), dy_parts.result()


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
            gradient = moves.copied(moves.added_up(self._partial_sums), self._x.dtype)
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

    def write(side: _Side, gradient: Register, i: Scalar, count: Scalar) -> None:
        with either(side.gradient.size > 0) as (whole, summed):
            with whole:
                stream(side.gradient, here + i, gradient, count, bypass)
            with summed:
                add_widened(side.sums, side.start + i, gradient, count)

    def one_vector(x_moves: bool, y_moves: bool, i: Scalar, count: Scalar) -> Register:
        difference = read(x, x_moves, i, count) - read(y, y_moves, i, count)
        dx = 2 * difference * load(g, i, count)
        if x_moves:
            write(x, dx, i, count)
        if y_moves:
            write(y, -dx, i, count)
        return dx

    whole_vectors = g.size & -lanes(g)
    rest = g.size - whole_vectors
    for x_moves, y_moves in (True, True), (True, False), (False, True):
        with when((x.step == int(x_moves)) & (y.step == int(y_moves))):
            row_sum = Variable(splat(g, 0))
            with loop(whole_vectors, lanes(g)) as i:
                row_sum.value += one_vector(x_moves, y_moves, i, g.convert(lanes(g), g.size.type))
            with when(rest > 0):
                row_sum.value += where(
                    within(row_sum.value, rest), one_vector(x_moves, y_moves, whole_vectors, rest), 0
                )
            if not x_moves:
                x.sums[x.start] += total(row_sum.value)
            if not y_moves:
                y.sums[y.start] -= total(row_sum.value)
