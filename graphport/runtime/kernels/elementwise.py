"""The gradients of cubes and of squared differences: one pass over memory each."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from graphport.runtime.kernels import memory, threads
from graphport.runtime.kernels.compiler import compiled
from graphport.runtime.kernels.layout import BYTES_PER_NANOSECOND
from graphport.runtime.kernels.matmul import offsets
from graphport.runtime.kernels.vector import add_widened, lanes, load, minimum, splat, store, total, where, within

RUN = 4096  # long rows are cut into runs of this many elements: units for threads, and sums short enough for float32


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
    source, target = memory.flat(x), memory.flat(out)
    factors = source[:0] if factor is None else memory.flat(factor)

    def some(start: int, stop: int) -> None:
        _multiply_square(source[start:stop], factors[start:stop], target[start:stop])

    threads.split(some, x.size, x.nbytes / BYTES_PER_NANOSECOND, multiple=RUN)
    return out


@compiled
def _multiply_square(x: Any, factor: Any, out: Any) -> None:
    for i in range(0, len(x), lanes(x)):
        count = len(x) - i
        value = load(x, i, count)
        value *= 3 * value
        store(out, i, value * load(factor, i, count) if len(factor) else value, count)


def squaredsubtract_bp(x: np.ndarray, y: np.ndarray, g: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The gradients of (x - y)², each summed back to its input's shape."""
    if np.broadcast_shapes(x.shape, y.shape) != g.shape or not x.dtype == y.dtype == g.dtype:
        raise ValueError(
            f"a {g.dtype} gradient of shape {g.shape} does not fit {x.dtype} {x.shape} and {y.dtype} {y.shape}"
        )
    if g.size == 0:
        return np.zeros_like(x), np.zeros_like(y)
    shape, x_steps, y_steps = _merged_axes(x.shape, y.shape, g.shape)
    rows, width = math.prod(shape[:-1]), shape[-1]
    layout = offsets(shape[:-1], x_steps[:-1]), x_steps[-1], offsets(shape[:-1], y_steps[:-1]), y_steps[-1], width
    arrays = [memory.flat(array) for array in (x, y, g)]
    # A broadcast input's gradient is summed in float64, by each thread apart. Any other is written in place.
    whole = [memory.empty(array.size * (array.size == g.size), g.dtype) for array in (x, y)]

    def some_runs(start: int, stop: int) -> list[np.ndarray]:
        sums = [memory.zeros(array.size * (array.size < g.size), np.float64) for array in (x, y)]
        _differences(*arrays, *whole, *sums, *layout, start, stop)
        return sums

    parts = zip(*threads.split(some_runs, rows * -(-width // RUN), 2 * g.nbytes / BYTES_PER_NANOSECOND))
    dx, dy = (
        written if written.size else sum(sums[1:], sums[0]).astype(g.dtype) for written, sums in zip(whole, parts)
    )
    return dx.reshape(x.shape), dy.reshape(y.shape)


@lru_cache(maxsize=256)
def _merged_axes(x: tuple[int, ...], y: tuple[int, ...], shape: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    """The shape with neighbours that broadcast alike merged, and each input's steps along those axes."""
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
    x: Any, y: Any, g: Any, dx: Any, dy: Any, x_sums: Any, y_sums: Any,
    x_rows: Any, x_step: int, y_rows: Any, y_step: int, width: int, start: int, stop: int,
) -> None:  # fmt: skip
    row, left = divmod(start, -(-width // RUN))
    left *= RUN
    for _ in range(start, stop):
        right, x_row, y_row = minimum(left + RUN, width), x_rows[row], y_rows[row]
        row_sum = splat(g, 0)
        for i in range(left, right, lanes(g)):
            count, here = right - i, row * width + i
            a = load(x, x_row + i, count) if x_step else splat(x, x[x_row])
            b = load(y, y_row + i, count) if y_step else splat(y, y[y_row])
            value = 2 * (a - b) * load(g, here, count)
            if len(dx):
                store(dx, here, value, count)
            elif x_step:
                add_widened(x_sums, x_row + i, value, count)
            if len(dy):
                store(dy, here, -value, count)
            elif y_step:
                add_widened(y_sums, y_row + i, -value, count)
            if x_step != y_step:
                row_sum += where(within(value, count), value, 0)
        if not x_step:
            x_sums[x_row] += total(row_sum)
        if not y_step:
            y_sums[y_row] -= total(row_sum)
        row, left = (row + 1, 0) if right == width else (row, right)
