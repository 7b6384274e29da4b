"""The gradients of cubes and of squared differences: one pass over memory each."""

import math
from functools import lru_cache
from itertools import compress
from typing import Any

import numpy as np

from graphport.runtime.kernels import memory
from graphport.runtime.kernels.compiler import VECTOR_BYTES, Variable, compiled, either, loop, primitive, when
from graphport.runtime.kernels.forking import fork, offer
from graphport.runtime.kernels.layout import BYTES_PER_NANOSECOND
from graphport.runtime.kernels.matmul import offsets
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
        if other is not None and (other.shape, other.dtype) != (x.shape, x.dtype):
            raise ValueError(f"expected {x.dtype} of shape {x.shape}, but got {other.dtype} of shape {other.shape}")
    if out is not None and not (out.flags.carray and (out is x or not np.may_share_memory(out, x))):
        np.copyto(out, _thrice_square(x, factor, None))
        return out
    out = memory.empty(x.shape, x.dtype) if out is None else out
    source = memory.flat(x)
    target = memory.flat(out)
    bypass = x.nbytes >= UNCACHED and out is not x
    factors = source[:0] if factor is None else memory.flat(factor)

    def some(start: int, stop: int) -> tuple[Any, ...]:
        return source[start:stop], factors[start:stop], target[start:stop], bypass

    fork(_multiply_square, some, x.size, x.nbytes / BYTES_PER_NANOSECOND / 2, multiple=RUN)
    return out


@compiled
def _multiply_square(mailbox: Any, x: Any, factor: Any, out: Any, bypass: bool) -> None:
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
def _multiply_vector(x: Any, factor: Any, out: Any, i: Any, count: Any, bypass: Any) -> None:
    value = Variable(load(x, i, count))
    value.value *= 3 * value.value
    with when(factor.size > 0):
        value.value *= load(factor, i, count)
    stream(out, i, value.value, count, bypass)


def squaredsubtract_bp(x: np.ndarray, y: np.ndarray, g: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The gradients of (x - y)², each summed back to its input's shape."""
    if x.size < y.size:
        return squaredsubtract_bp(y, x, g)[::-1]
    shape, x_steps, y_steps = _merged_axes(x.shape, y.shape, g.shape)
    if not x.dtype == y.dtype == g.dtype:
        raise ValueError(f"the inputs must share a dtype, but they are {x.dtype}, {y.dtype} and {g.dtype}")
    if g.size == 0:
        return np.zeros_like(x), np.zeros_like(y)
    rows = math.prod(shape[:-1])
    width = shape[-1]
    if (x_steps, y_steps) == ((width, 1), (0, 1)) and width < SHORT_ROW and (copies := math.gcd(rows, SHORT_ROW)) > 1:
        # Pixels less a color, say. Several short rows taken as one fill the vectors.
        wide = (-1, copies * width)
        dx, dy = squaredsubtract_bp(x.reshape(wide), np.tile(y.ravel(), copies), g.reshape(wide))
        return dx.reshape(x.shape), dy.reshape(copies, width).sum(0).reshape(y.shape)

    arrays = memory.flat(x), memory.flat(y), memory.flat(g)
    layout = offsets(shape[:-1], x_steps[:-1]), x_steps[-1], offsets(shape[:-1], y_steps[:-1]), y_steps[-1], width
    # A broadcast input's gradient is summed by each thread apart. Any other is written in place.
    precision = g.dtype if g.size <= SHORT_SUM * min(x.size, y.size) else np.float64
    dx, dy = (memory.empty(size if size == g.size else 0, g.dtype) for size in (x.size, y.size))
    x_sums = list[np.ndarray]()
    y_sums = list[np.ndarray]()

    def some_runs(start: int, stop: int) -> tuple[Any, ...]:
        for sums, size in (x_sums, x.size), (y_sums, y.size):
            sums.append(memory.zeros(size, precision) if size < g.size else np.empty(0, precision))
        return *arrays, dx, dy, x_sums[-1], y_sums[-1], *layout, start, stop

    fork(_differences, some_runs, rows * -(-width // RUN), g.nbytes / BYTES_PER_NANOSECOND)
    return (
        (dx if dx.size else sum(x_sums[1:], x_sums[0]).astype(g.dtype, copy=False)).reshape(x.shape),
        (dy if dy.size else sum(y_sums[1:], y_sums[0]).astype(g.dtype, copy=False)).reshape(y.shape),
    )


@lru_cache(maxsize=256)
def _merged_axes(x: tuple[int, ...], y: tuple[int, ...], shape: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    """The shape with neighbors that broadcast alike merged, and each input's steps along those axes."""
    if np.broadcast_shapes(x, y) != shape:
        raise ValueError(f"a gradient of shape {shape} does not fit inputs of shapes {x} and {y}")
    axes: list[tuple[int, bool, bool]] = []
    for size, x_size, y_size in zip(shape, *((1,) * (len(shape) - len(own)) + own for own in (x, y))):
        kind = x_size > 1, y_size > 1
        if size > 1:
            axes.append((size * (axes.pop()[0] if axes and axes[-1][1:] == kind else 1), *kind))
    sizes, *varies = zip(*axes or [(1, True, True)])
    steps = (
        tuple(
            own[i] * math.prod(size for size, moves in zip(sizes[i + 1 :], own[i + 1 :]) if moves)
            for i in range(len(own))
        )
        for own in varies
    )
    return sizes, *steps


@compiled
def _differences(
    mailbox: Any, x: Any, y: Any, g: Any, dx: Any, dy: Any, x_sums: Any, y_sums: Any,
    x_rows: Any, x_step: int, y_rows: Any, y_step: int, width: int, start: int, stop: int,
) -> None:  # fmt: skip
    offer(mailbox)
    row, left = divmod(start, -(-width // RUN))
    left *= RUN
    bypass = len(g) * g.itemsize >= UNCACHED
    for _ in range(start, stop):
        count = minimum(RUN, width - left)
        here = row * width + left
        at_x = x_rows[row] + left * x_step
        at_y = y_rows[row] + left * y_step
        _run(part(g, here, count), here, bypass, (x, dx, x_sums, at_x, x_step), (y, dy, y_sums, at_y, y_step))
        row, left = (row + 1, 0) if left + count == width else (row, left + count)
    fence(dx)


@primitive()
def _run(g: Any, here: Any, bypass: Any, *inputs: Any) -> None:
    """Each input is a tuple of its data, its whole gradient or else its sums, an offset, and a step of 0 or 1."""
    operands = [[fields[i] for i in range(5)] for fields in inputs]

    def one_vector(i: Any, count: Any, moves: tuple[bool, bool]) -> Any:
        a, b = (
            load(data, at + i, count) if m else splat(data, data[at]) for m, (data, _, _, at, _) in zip(moves, operands)
        )
        value = 2 * (a - b) * load(g, i, count)
        for gradient, (_, whole, sums, at, _) in compress(zip((value, -value), operands), moves):
            with either(whole.size > 0) as (written, summed):
                with written:
                    stream(whole, here + i, gradient, count, bypass)
                with summed:
                    add_widened(sums, at + i, gradient, count)
        return value

    full = g.size & -lanes(g)
    for moves in (True, True), (True, False), (False, True):
        with when((operands[0][-1] == int(moves[0])) & (operands[1][-1] == int(moves[1]))):
            row_sum = Variable(splat(g, 0))
            with loop(full, lanes(g)) as i:
                row_sum.value += one_vector(i, g.convert(lanes(g), g.size.type), moves)
            with when(full < g.size):
                row_sum.value += where(within(row_sum.value, g.size - full), one_vector(full, g.size - full, moves), 0)
            for sign, moved, (_, _, sums, at, _) in zip((1, -1), moves, operands):
                if not moved:
                    sums[at] += total(row_sum.value) * sign
