"""Arrays whose axes lie in memory in any order. A transpose is only a view, until a kernel needs another order."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from graphport.runtime.kernels import memory, moves, threads

_NUMPY_BELOW = 1 << 14  # elements


def memory_order(x: np.ndarray) -> list[int]:
    """The axes from the outermost in memory to the innermost."""
    return sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis]))


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def contiguous(x: np.ndarray) -> np.ndarray:
    """The array in C order, copied only if it does not lie that way."""
    if x.flags.c_contiguous:
        return x
    if x.size < _NUMPY_BELOW or x.dtype not in (np.float32, np.float64):
        return moves.copied(x) if x.dtype.kind in "bf" else x.copy()
    from graphport.runtime.kernels import layout  # which loads Numba

    matrices = _as_transposed_matrices(x)
    if matrices is not None:
        return layout.transposed(matrices, *matrices.shape).reshape(x.shape)
    out = memory.empty(x.shape, x.dtype)
    nanoseconds = 2 * x.nbytes / layout.BYTES_PER_NANOSECOND
    threads.split(lambda start, stop: moves.assign(out[start:stop], x[start:stop]), len(x), nanoseconds)
    return out


def _as_transposed_matrices(x: np.ndarray) -> np.ndarray | None:
    """The memory of x as a stack of matrices, if transposing each of them puts it in C order.

    That is so for most changes of layout, which swap two runs of axes, as from channels first to channels last.
    """
    x = x.squeeze()
    order = memory_order(x)
    in_memory = x.transpose(order)
    first = next((place for place, axis in enumerate(order) if axis != place), 0)
    cut = order.index(first)
    swapped = order[:first] + order[cut:] + order[first:cut]
    if not in_memory.flags.c_contiguous or swapped != sorted(order):
        return None
    shape = in_memory.shape
    return in_memory.reshape(math.prod(shape[:first]), math.prod(shape[first:cut]), math.prod(shape[cut:]))


def empty_like(x: np.ndarray, shape: Sequence[int], dtype: DTypeLike | None = None) -> np.ndarray:
    """An array of another shape whose axes lie in the same order."""
    order = memory_order(x)
    return memory.empty([shape[axis] for axis in order], x.dtype if dtype is None else dtype).transpose(inverse(order))


def reshaped(x: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    try:
        return x.reshape(shape, copy=False)
    except ValueError:
        return contiguous(x).reshape(shape)


def dense_steps(shape: Sequence[int]) -> tuple[int, ...]:
    """The steps, in elements, of an array in C order. An axis of size 1 gets 0, so that it broadcasts."""
    return tuple(math.prod(shape[axis + 1 :]) if size > 1 else 0 for axis, size in enumerate(shape))


def merged_axes(shape: Sequence[int], steps: Sequence[Sequence[int]]) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
    """The shape with those neighbors merged that all of some arrays step through evenly, and each one's new steps."""
    sizes: list[int] = []
    by_axis: list[tuple[int, ...]] = []
    for size, axis_steps in zip(shape, zip(*steps)):
        if size == 1:
            continue
        if by_axis and by_axis[-1] == tuple(step * size for step in axis_steps):
            sizes[-1] *= size
            by_axis[-1] = axis_steps
        else:
            sizes.append(size)
            by_axis.append(axis_steps)
    if not sizes:
        return (1,), [(0,)] * len(steps)
    return tuple(sizes), list(zip(*by_axis))
