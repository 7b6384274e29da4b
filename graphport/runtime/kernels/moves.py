"""What a kernel's Python code does to whole arrays. NumPy does it, or else a native call that can be recorded."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from graphport.runtime.kernels import memory, recorder

_NATIVE_DTYPES = (np.float32, np.float64, np.bool_)


def assign(target: np.ndarray, source: np.ndarray) -> np.ndarray:
    """The source is broadcast and cast."""
    if not _recorded(None, target, source):
        np.copyto(target, source, "unsafe")
    return target


def combine(function: np.ufunc, target: np.ndarray, operand: np.ndarray) -> np.ndarray:
    """`target = function(target, operand)`, for `np.add`, `np.divide` and `np.minimum`."""
    if not _recorded(function, target, operand):
        function(target, operand, out=target)
    return target


def number(value: ArrayLike, dtype: DTypeLike) -> np.ndarray:
    return recorder.constant(np.array(value, dtype))


def fill(target: np.ndarray, value: float) -> np.ndarray:
    if value == 0 and target.flags.c_contiguous and recorder.current() is None:
        target.reshape(-1).view(np.uint8).fill(0)  # as bytes, because NumPy then uses memset
        return target
    return assign(target, number(value, target.dtype))


def zeros(shape: int | Sequence[int], dtype: DTypeLike) -> np.ndarray:
    return fill(memory.empty(shape, dtype), 0)


def copied(x: np.ndarray, dtype: DTypeLike | None = None) -> np.ndarray:
    """In C order."""
    return assign(memory.empty(x.shape, x.dtype if dtype is None else dtype), x)


def added_up(partial_sums: Sequence[np.ndarray]) -> np.ndarray:
    """The first of what the threads have summed apart, once the others are added to it."""
    total, *others = partial_sums
    for other in others:
        combine(np.add, total, other)
    return total


def _recorded(function: np.ufunc | None, target: np.ndarray, source: np.ndarray) -> bool:
    """Whether a native call has done it."""
    listener = recorder.current()
    if listener is None or not target.size:
        return False
    if not all(array.dtype in _NATIVE_DTYPES and array.flags.aligned for array in (target, source)):
        listener.is_spoiled = True
        return False
    listener.move(function, target, np.broadcast_to(source, target.shape))
    return True
