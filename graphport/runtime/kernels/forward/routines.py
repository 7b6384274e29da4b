"""What the forward kernels are written with. Each is one primitive, compiled for a few settings."""

import functools
import hashlib
import math
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numba import types

from graphport.runtime.kernels import memory
from graphport.runtime.kernels.compiler import (
    Memory,
    Native,
    Register,
    Scalar,
    Value,
    Variable,
    compiled,
    loop,
    primitive,
    when,
)
from graphport.runtime.kernels.forking import Mailbox, offer
from graphport.runtime.kernels.matmul import offsets
from graphport.runtime.kernels.vector import across, every, lanes, load, maximum, minimum, prefetch, splat, store

LANES: int = lanes(np.dtype(np.float32))
CACHE_LINE = 16  # elements

Both = Any  # an array or a number as it is recorded, and the `Value` that stands for it in a kernel
Tile = Sequence[tuple[Scalar, Sequence[Variable]]]  # rows of a result, each with adjacent vectors of its sums


def routine(body: Native) -> Callable[..., Native]:
    """`routine(body)(*settings)` is a kernel. It takes one tuple, and runs what `body(*settings, *members)` emits."""

    @functools.cache
    def variant(*settings: Hashable) -> Native:
        emit = primitive()(lambda arguments: body(*settings, *_unpacked(arguments)))

        def kernel(mailbox: Mailbox, arguments: tuple[object, ...]) -> None:
            offer(mailbox)
            emit(arguments)

        kernel.__module__ = body.__module__
        kernel.__qualname__ = f"{body.__name__}_{hashlib.sha256(repr(settings).encode()).hexdigest()[:16]}"
        return compiled(kernel, written_in=body)

    return variant


def _unpacked(value: Value) -> Any:
    if not isinstance(value.type, types.BaseTuple):
        return value
    members = [_unpacked(member) for member in value.members()]
    return value.type.instance_class(*members) if isinstance(value.type, types.BaseNamedTuple) else members


class Rows(NamedTuple):
    """An array as the places where its rows start. The elements of a row are adjacent."""

    data: Both
    starts: Both

    @classmethod
    def of(cls, array: np.ndarray) -> "Rows":
        return cls(memory.span(array), offsets(array.shape[:-1], steps_of(array)[:-1]))


NO_ROWS = Rows(np.empty(0, np.float32), np.empty(0, np.intp))


def steps_of(array: np.ndarray) -> tuple[int, ...]:
    return tuple(stride // array.itemsize for stride in array.strides)


@contextmanager
def whole_vectors(width: Scalar) -> Iterator[Scalar]:
    """A loop over a row of at least one vector. The last vector overlaps the one before it, so none is ragged."""
    with loop(width, LANES) as left:
        yield minimum(left, width - LANES)


def for_vectors(width: Scalar, step: Callable[[Scalar, Scalar | None], None]) -> None:
    """Emit `step(left, count)` for each vector of a row. Only a ragged last one has a count."""
    across(width, LANES, step)


class Ending(NamedTuple):
    """What a layer does to its sums while they are in registers: adds to them, clips them, and checks them."""

    bias: Both  # padded by a vector
    residual: Rows  # or `NO_ROWS`
    low: Both = -math.inf
    high: Both = math.inf


class Writer:
    """Ends the sums of one kernel call, and raises the alarm if any is not finite.

    Winograd's methods spread an infinity to its neighbors as NaN, and a Relu or a pool could then hide that.
    """

    def __init__(self, out: Rows, ending: Ending, alarm: Memory) -> None:
        self._out = out
        self._ending = ending
        self._alarm = alarm
        self._low = splat(alarm, ending.low)
        self._high = splat(alarm, ending.high)
        self._poisons = deque(Variable(splat(alarm, 0)) for _ in range(2))  # taken in turn, to halve the wait

    def write(self, left: Scalar, tile: Tile, count: Scalar | None = None) -> None:
        """Sums with their bias in them, from the column `left` on. Each row's last vector has `count` lanes."""
        residual = self._ending.residual
        with when(residual.starts.size > 0):
            for total, at, length in _places(residual, left, tile, count):
                total.value += load(residual.data, at, length)
        for total, at, length in _places(self._out, left, tile, count):
            self._poisons.rotate()
            self._poisons[0].value += total.value * 0
            store(self._out.data, at, minimum(maximum(total.value, self._low), self._high), length)

    def prepare(self, left: Scalar, tile: Tile) -> None:
        """Ask for the memory that `write` will need."""
        residual = self._ending.residual
        with when(residual.starts.size > 0):
            for _, at, _ in _places(residual, left, tile):
                prefetch(residual.data, at)
        for _, at, _ in _places(self._out, left, tile):
            prefetch(self._out.data, at)

    def finish(self) -> None:
        first, *others = [poison.value for poison in self._poisons]
        alarm_if_nan(self._alarm, sum(others, start=first))


def _places(
    rows: Rows, left: Scalar, tile: Tile, count: Scalar | None = None
) -> Iterator[tuple[Variable, Scalar, Scalar | None]]:
    for row, vectors in tile:
        start = rows.starts[row] + left
        for index, vector in enumerate(vectors):
            yield vector, start + index * LANES, count if vector is vectors[-1] else None


def alarm_if_nan(alarm: Memory, vector: Register) -> None:
    with when(every(vector == vector) == 0):
        alarm[0] = 1
