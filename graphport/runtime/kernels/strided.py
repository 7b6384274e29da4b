"""Arrays whose axes lie in memory in any order. A transpose is only a view, until a kernel needs another order."""

import math
from collections.abc import Sequence

import numpy as np

from graphport.runtime.kernels import memory, threads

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
        return x.copy()
    from graphport.runtime.kernels import layout

    order = [axis for axis in memory_order(x) if x.shape[axis] > 1]
    source = x.transpose(*order, *(axis for axis in range(x.ndim) if axis not in order))
    axes = sorted(order)
    # Most changes of layout swap two runs of axes, as from channels first to channels last.
    first = next((i for i, axis in enumerate(order) if axis != axes[i]), 0)
    cut = order.index(axes[first])
    if source.flags.c_contiguous and order[:first] + order[cut:] + order[first:cut] == axes:
        sizes = source.shape[:first], source.shape[first:cut], source.shape[cut:]
        return layout.transposed(source, *map(math.prod, sizes)).reshape(x.shape)
    out = memory.empty(x.shape, x.dtype)
    nanoseconds = 2 * x.nbytes / layout.BYTES_PER_NANOSECOND
    threads.split(lambda start, stop: np.copyto(out[start:stop], x[start:stop]), len(x), nanoseconds)
    return out


def empty_like(x: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """An array of another shape whose axes lie in the same order."""
    order = memory_order(x)
    return memory.empty([shape[axis] for axis in order], x.dtype).transpose(inverse(order))


def reshaped(x: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    try:
        return x.reshape(shape, copy=False)
    except ValueError:
        return contiguous(x).reshape(shape)
