"""Arrays for kernels: aligned, recycled, and seen as flat memory.

A fresh page costs more to fault in than to fill, so large arrays are cut from chunks that are kept. Free neighbors
merge, which lets the memory of one step's activations serve its gradients, and batches of any other size. A piece is
free only when its array and every view of it are gone, so nothing that a caller holds is ever overwritten.
"""

import bisect
import itertools
import math
import mmap
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from graphport.runtime.kernels import recorder

ALIGNMENT = 64
POOLED_FROM = 1 << 15  # bytes; malloc recycles smaller blocks well by itself
POOL_LIMIT = 1 << 29  # the most bytes that are kept idle
HUGE_PAGE = 1 << 21
CHUNK = 1 << 26  # bytes, of which only those that are ever used take memory


class _Piece(NamedTuple):
    chunk: int
    start: int
    stop: int


class _Loan(weakref.ref):
    """Watches an array, and carries its piece back to the pool."""

    __slots__ = ("piece",)
    piece: _Piece


class Pool:
    """Each change to the free list is one assignment, so a signal's exception can at worst lose a piece."""

    def __init__(self, forgets: bool = False) -> None:
        """If it `forgets`, the system may take back the pages of free pieces."""
        self._forgets = forgets and hasattr(mmap, "MADV_DONTNEED")
        self.lock = threading.Lock()
        self._chunks: dict[int, mmap.mmap] = {}
        self._numbers = itertools.count()
        self._free: list[_Piece] = []  # in order
        self._loans: dict[int, _Loan] = {}
        self._returned = deque[_Loan]()

    def lend(self, count: int, dtype: DTypeLike, size: int) -> np.ndarray:
        piece = self._collect(size) or self._cut(size)
        owner = np.frombuffer(self._chunks[piece.chunk], dtype, count, piece.start)  # the base of every later view
        # The callback is a built-in. One written in Python would swallow the exception of a signal that came during
        # the kernel before it, and that is when most signals come.
        loan = _Loan(owner, self._returned.append)
        loan.piece = piece
        self._loans[id(loan)] = loan
        return owner

    def trim(self, limit: int) -> None:
        """If more than `limit` bytes are idle, let go of the chunks that are wholly so."""
        self._collect(0)
        if sum(piece.stop - piece.start for piece in self._free) > limit:
            idle = {piece.chunk for piece in self._free if piece.stop - piece.start == len(self._chunks[piece.chunk])}
            self._free = [piece for piece in self._free if piece.chunk not in idle]
            for number in idle:
                del self._chunks[number]

    def _collect(self, size: int) -> _Piece | None:
        """Take back what has been returned. The latest piece of just this size is kept out: it is still in cache."""
        fitting = None
        while self._returned:
            piece = self._loans.pop(id(self._returned.pop())).piece
            if fitting is None and piece.stop - piece.start == size:
                fitting = piece
            else:
                self._merge(piece)
        return fitting

    def _merge(self, piece: _Piece) -> None:
        chunk, start, stop = piece
        free = self._free
        first = last = bisect.bisect(free, piece)
        if first > 0 and free[first - 1].chunk == chunk and free[first - 1].stop == start:
            first -= 1
            start = free[first].start
        if last < len(free) and free[last].chunk == chunk and free[last].start == stop:
            stop = free[last].stop
            last += 1
        free[first:last] = [_Piece(chunk, start, stop)]

    def _cut(self, size: int) -> _Piece:
        """From the first piece that is large enough, which keeps to pages that have been used before."""
        for index, (chunk, start, stop) in enumerate(self._free):
            if stop - start >= size:
                rest = [_Piece(chunk, start + size, stop)] if stop - start > size else []
                self._free[index : index + 1] = rest
                return _Piece(chunk, start, start + size)
        self.trim(0)  # any idle chunk has proved too small
        if self._forgets:  # and so has every free piece
            for piece in self._free:
                _release_pages(self._chunks[piece.chunk], piece)
        number = next(self._numbers)
        self._chunks[number] = _mapped(max(size, CHUNK))
        self._free.append(_Piece(number, 0, max(size, CHUNK)))
        return self._cut(size)


_pool = Pool(forgets=True)


def empty(shape: int | Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """Like `np.empty`."""
    array = _empty(shape, dtype)
    if listener := recorder.current():
        listener.allocated(array)
    return array


def _empty(shape: int | Sequence[int], dtype: DTypeLike) -> np.ndarray:
    count = shape if isinstance(shape, int) else math.prod(shape)
    size = count * np.dtype(dtype).itemsize
    if not POOLED_FROM <= size <= POOL_LIMIT:
        return np.empty(shape, dtype)
    # Waiting could deadlock a signal handler or a forked child, and the pool is seldom busy.
    if not _pool.lock.acquire(blocking=False):
        return aligned([count], dtype).reshape(shape)
    try:
        return _pool.lend(count, dtype, round_up(size, ALIGNMENT)).reshape(shape)
    finally:
        _pool.lock.release()


def trim(limit: int = POOL_LIMIT) -> None:
    """Free idle memory if there is more than this."""
    if _pool.lock.acquire(blocking=False):
        try:
            _pool.trim(limit)
        finally:
            _pool.lock.release()


def workspace(count: int, dtype: DTypeLike) -> np.ndarray:
    """At least this many elements, aligned however few they are."""
    return empty(max(count, POOLED_FROM), dtype)


def flat(array: np.ndarray) -> np.ndarray:
    """The elements in C order as a 1-D array, copied only if they do not lie that way."""
    flags = array.flags
    if flags.carray:
        return array.ravel()
    if flags.c_contiguous and flags.aligned:
        return span(array)
    return array.copy().ravel()


def span(array: np.ndarray) -> np.ndarray:
    """The memory from an array's lowest element to its highest, as a 1-D array.

    It is marked writable even if the array is not, or Numba would compile each kernel again for read-only inputs.
    """
    if min(array.strides, default=0) < 0:
        array = np.flip(array, tuple(axis for axis, stride in enumerate(array.strides) if stride < 0))
    last = sum((size - 1) * stride for size, stride in zip(array.shape, array.strides)) // array.itemsize
    length = last + 1 if array.size else 0
    interface = array.__array_interface__
    address, _ = interface["data"]
    interface.update(data=(address, False), shape=(length,), strides=None)
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


def owner_of(array: np.ndarray) -> Any:
    """What keeps an array's memory in place. For one from a pool that is its chunk, so the piece can be lent again."""
    owner: object = array
    while isinstance(owner, np.ndarray) and owner.base is not None:
        owner = getattr(owner.base, "owner", owner.base)  # see `span`
    return owner


def aligned(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """Like `np.empty`, for what lives too long to belong in a pool."""
    return np.frombuffer(_aligned(math.prod(shape) * np.dtype(dtype).itemsize), dtype).reshape(shape)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _mapped(size: int) -> mmap.mmap:
    try:
        chunk = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError:
        raise MemoryError from None
    with suppress(AttributeError, OSError):  # only Linux has huge pages, and not always
        chunk.madvise(mmap.MADV_HUGEPAGE)
    return chunk


def _release_pages(chunk: mmap.mmap, piece: _Piece) -> None:
    start = round_up(piece.start, HUGE_PAGE)
    length = (piece.stop - start) // HUGE_PAGE * HUGE_PAGE
    if length > 0:
        chunk.madvise(mmap.MADV_DONTNEED, start, length)


def _aligned(size: int) -> memoryview:
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size].data
