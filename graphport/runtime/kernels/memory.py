"""Arrays for kernels: aligned, recycled, and seen as flat memory.

A fresh page costs more to fault in than to fill, so large arrays come from a pool. A block returns to the pool only
when its array and every view of it are gone, so nothing that a caller holds is ever overwritten.
"""

import math
import weakref
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
from numpy.typing import DTypeLike

ALIGNMENT = 64
POOLED_FROM = 1 << 15  # bytes; malloc recycles smaller blocks well by itself
POOL_LIMIT = 1 << 29  # the most bytes that are kept idle

# There is no lock, as the garbage collector may return a block at any moment. Each block moves by one atomic pop.
_idle: dict[int, list[memoryview]] = {}
_idle_bytes = 0
_lent: dict[int, tuple[weakref.ref, memoryview]] = {}


def empty(shape: int | Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """Like `np.empty`."""
    count = shape if isinstance(shape, int) else math.prod(shape)
    size = count * np.dtype(dtype).itemsize
    if not POOLED_FROM <= size <= POOL_LIMIT:
        return np.empty(shape, dtype)
    step = 1 << (size.bit_length() - 3)  # four size classes to each power of two
    block = _take(-(-size // step) * step)
    owner = np.frombuffer(block, dtype, count)  # NumPy makes this the base of every later view
    watcher = weakref.ref(owner, _give_back)
    _lent[id(watcher)] = watcher, block
    return owner.reshape(shape)


def workspace(count: int, dtype: DTypeLike) -> np.ndarray:
    """At least this many elements, aligned however few they are."""
    return empty(max(count, POOLED_FROM), dtype)


def zeros(shape: int | Sequence[int], dtype: DTypeLike) -> np.ndarray:
    return clear(empty(shape, dtype))


def clear(array: np.ndarray) -> np.ndarray:
    """Fill a contiguous array with zeros. As bytes, because NumPy then uses memset."""
    array.reshape(-1, copy=False).view(np.uint8).fill(0)
    return array


def flat(array: np.ndarray) -> np.ndarray:
    """The elements in C order as a 1-D array, copied only if they do not lie that way."""
    flags = array.flags
    if flags.carray:
        return array.ravel()
    return span(array) if flags.c_contiguous and flags.aligned else array.copy().ravel()


def span(array: np.ndarray) -> np.ndarray:
    """The memory from the first element to the last of an array without negative strides, as a 1-D array.

    It is marked writable even if the array is not, or Numba would compile each kernel again for read-only inputs.
    """
    reach = sum((size - 1) * stride for size, stride in zip(array.shape, array.strides)) // array.itemsize
    interface = array.__array_interface__
    interface.update(data=(interface["data"][0], False), shape=(reach + 1 if array.size else 0,), strides=None)
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


def _take(size: int) -> memoryview:
    global _idle_bytes
    try:
        block = _idle[size].pop()
    except (KeyError, IndexError):
        raw = np.empty(size + ALIGNMENT, np.uint8)
        start = -raw.ctypes.data % ALIGNMENT
        return raw[start : start + size].data
    _idle_bytes -= size
    return block


def _give_back(watcher: weakref.ref) -> None:
    global _idle_bytes
    _, block = _lent.pop(id(watcher))
    _idle_bytes += len(block)
    if _idle_bytes > POOL_LIMIT:
        _idle.clear()
        _idle_bytes = len(block)
    _idle.setdefault(len(block), []).append(block)
