"""The native calls that stand in for Python while it is recorded."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphport.runtime.kernels import memory, recorder
from graphport.runtime.kernels.compiler import Offsets, compiled
from graphport.runtime.kernels.forking import Call, Mailbox, fork, offer, recorded
from graphport.runtime.kernels.layout import BYTES_PER_NANOSECOND
from graphport.runtime.kernels.matmul import offsets
from graphport.runtime.kernels.strided import memory_order, merged_axes
from graphport.runtime.kernels.vector import minimum, part

_FUNCTIONS = (None, np.add, np.divide, np.minimum)
_ASSIGN, _ADD, _DIVIDE, _MINIMUM = range(len(_FUNCTIONS))
_RUN = 1 << 13  # elements; long rows are cut into runs, which threads can share
_ADDRESSES = 16  # that one call writes


class _Rows(NamedTuple):
    """Element j of row i is `data[first + starts[i] + j * step]`."""

    data: np.ndarray
    first: int
    starts: Offsets
    step: int


def move(function: np.ufunc | None, target: np.ndarray, source: np.ndarray) -> None:
    """For arrays of one shape, with any strides."""
    order = memory_order(target)
    arrays = target.transpose(order), source.transpose(order)
    steps = [[stride // array.itemsize for stride in array.strides] for array in arrays]
    (*outer, width), merged_steps = merged_axes(arrays[0].shape, steps)
    operands = []
    for array, (*row_steps, step) in zip(arrays, merged_steps):
        data = memory.span(array)
        first = (array.ctypes.data - data.ctypes.data) // array.itemsize
        operands.append(_Rows(data, first, offsets(tuple(outer), tuple(row_steps)), step))

    def some_runs(start: int, stop: int) -> Call:
        return _FUNCTIONS.index(function), *operands, width, start, stop

    runs = target.size // width * -(-width // _RUN)
    fork(_move, some_runs, runs, target.nbytes / BYTES_PER_NANOSECOND)


def addresses_of(arrays: Sequence[np.ndarray]) -> Offsets:
    """A table of where the arrays start, for a call that is given no other hold on them."""
    addresses = [array.ctypes.data for array in arrays]
    listener = recorder.current()
    if listener is None:
        return np.array(addresses, np.intp)
    table = memory.empty(memory.round_up(len(arrays), _ADDRESSES), np.intp)
    table[: len(arrays)] = addresses
    addresses += [0] * _ADDRESSES
    for first in range(0, len(arrays), _ADDRESSES):
        group = slice(first, first + _ADDRESSES)
        listener.add_call(recorded(_write, table[group], tuple(addresses[group])), (table[group], *arrays[group]))
    listener.join(table, arrays)
    return table


@compiled
def _write(mailbox: Mailbox, table: Offsets, addresses: tuple[int, ...]) -> None:
    offer(mailbox)
    for i in range(_ADDRESSES):
        table[i] = addresses[i]


@compiled
def _move(mailbox: Mailbox, function: int, target: _Rows, source: _Rows, width: int, start: int, stop: int) -> None:
    offer(mailbox)
    row, run = divmod(start, -(-width // _RUN))
    left = run * _RUN
    for _ in range(start, stop):
        count = minimum(_RUN, width - left)
        to = target.first + target.starts[row] + left * target.step
        at = source.first + source.starts[row] + left * source.step
        written = part(target.data, to)
        read = part(source.data, at)
        # LLVM makes vectors of the first three loops.
        if function == _ASSIGN and target.step == 1 and source.step == 1:
            for j in range(count):
                written[j] = read[j]
        elif function == _ASSIGN and target.step == 1 and source.step == 0:
            for j in range(count):
                written[j] = source.data[at]
        elif function == _ADD and target.step == 1 and source.step == 1:
            for j in range(count):
                written[j] += read[j]
        else:
            for j in range(count):
                index = to + j * target.step
                target.data[index] = _applied(function, target.data[index], source.data[at + j * source.step])
        left += count
        if left == width:
            row += 1
            left = 0


@compiled
def _applied(function: int, a: float, b: float) -> float:
    if function == _ADD:
        return a + b
    if function == _DIVIDE:
        return a / b
    if function == _MINIMUM and not a > b:
        return a
    return b
