"""Arrays for kernels: aligned, recycled, and seen as flat memory.

A fresh page costs more to fault in than to fill, so large arrays come from a pool. A block returns to the pool only
when its array and every view of it are gone, so nothing that a caller holds is ever overwritten.
"""

import ctypes
import math
import weakref
from collections import deque
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
from numpy.typing import DTypeLike

ALIGNMENT = 64
POOLED_FROM = 1 << 15  # bytes; malloc recycles smaller blocks well by itself
POOL_LIMIT = 1 << 29  # the most bytes that are kept idle


class _Loan(weakref.ref):
    """Watches an array, and carries its block back to the pool."""

    __slots__ = ("block",)
    block: memoryview


class _SizeClass:
    """The blocks of one size. There is no lock, as each moves by one atomic `append` or `pop`."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.idle = deque[_Loan](maxlen=POOL_LIMIT // size)
        self._buffer_type = ctypes.c_char * size  # a view of a block that can have attributes

    def lend(self, count: int, dtype: DTypeLike) -> np.ndarray:
        try:
            block = self.idle.pop().block
        except IndexError:
            trim()
            block = _aligned(self.size)
        buffer = self._buffer_type.from_buffer(block)
        owner = np.frombuffer(memoryview(buffer), dtype, count)  # NumPy makes this the base of every later view
        # The callback is a built-in. One written in Python would swallow the exception of a signal that came during
        # the kernel before it, and that is when most signals come.
        loan = _Loan(owner, self.idle.append)
        loan.block = block
        buffer.loan = loan  # type: ignore[attr-defined]
        return owner


_size_classes: dict[int, _SizeClass] = {}


def empty(shape: int | Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """Like `np.empty`."""
    count = shape if isinstance(shape, int) else math.prod(shape)
    size = count * np.dtype(dtype).itemsize
    if not POOLED_FROM <= size <= POOL_LIMIT:
        return np.empty(shape, dtype)
    size = round_up(size, 1 << (size.bit_length() - 3))  # four classes to each power of two
    size_class = _size_classes.get(size) or _size_classes.setdefault(size, _SizeClass(size))
    return size_class.lend(count, dtype).reshape(shape)


def trim() -> None:
    """Free the idle blocks if there are too many."""
    size_classes = list(_size_classes.values())
    if sum(each.size * len(each.idle) for each in size_classes) > POOL_LIMIT:
        for each in size_classes:
            each.idle.clear()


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
    if flags.c_contiguous and flags.aligned:
        return span(array)
    return array.copy().ravel()


def span(array: np.ndarray) -> np.ndarray:
    """The memory from the first element to the last of an array without negative strides, as a 1-D array.

    It is marked writable even if the array is not, or Numba would compile each kernel again for read-only inputs.
    """
    last = sum((size - 1) * stride for size, stride in zip(array.shape, array.strides)) // array.itemsize
    length = last + 1 if array.size else 0
    interface = array.__array_interface__
    address, _ = interface["data"]
    interface.update(data=(address, False), shape=(length,), strides=None)
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _aligned(size: int) -> memoryview:
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size].data
