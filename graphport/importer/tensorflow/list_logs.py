"""Lists that a loop changes without carrying them. ONNX updates nothing in place, so each write would copy the list.

The loop puts out each write's index and element instead, and all are applied at once after it. A read looks at the list
as it was before the loop and at the last few writes. That is right if, by the indices' arithmetic, no older write can
have the read's index, as when each iteration reads `i` and writes `i + 1`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import onnx_ir as ir

from graphport.importer.tensorflow.lists import ListWasRead, TensorList, Write, padded
from graphport.importer.tensorflow.values import Composite
from graphport.ir import Shape, Tensor, arange, concat, constant, dims, op, stack, where, zeros
from graphport.maths.axes import index as as_int64
from graphport.maths.checks import checked

Sum = Counter[ir.Value | None]  # an integer, as the coefficient of each term; None's is the constant part
Stride = Callable[[ir.Value], int | None]  # by how much a term grows in each iteration, if that is known

_NO_INDEX = -1  # of a write that did not happen
_LONGEST_HISTORY = 16  # writes
_DEEPEST_SUM = 8


@dataclass(frozen=True)
class History(Composite):
    """What the loop carries of a list: its length, and the last writes, oldest first."""

    length: Tensor
    indices: tuple[Tensor, ...] = ()
    elements: tuple[Tensor, ...] = ()

    def after(self, made: TensorList) -> History:
        """At the end of an iteration."""
        count = len(made.writes)
        indices = (*self.indices, *(index for index, _ in made.writes))
        elements = (*self.elements, *(element for _, element in made.writes))
        return History(made.length, indices[count:], elements[count:])


class Log:
    """One list of one loop. It is made outside the loop, so that nothing of its size is computed inside."""

    def __init__(self, first: TensorList) -> None:
        self.first = first
        self.base: TensorList | None = None  # None if nothing tells the elements' shape
        self.rows: Tensor | None = None  # the base, then a row of zeros; None if the elements differ in shape
        if not first.is_blank or dims.is_static(first.declared):
            self.base = first.settled()
        if self.base is not None and self.base.sizes is None:
            stacked = self.base.tensor()
            self.rows = concat([stacked, zeros([1, stacked.dims(1)], first.dtype)])
        self.reads: list[Tensor] = []  # the indices that the last trace read

    def history(self, count: int = 0) -> History:
        """Before the first iteration, with room for this many writes."""
        if count == 0 or self.rows is None:
            return History(self.first.length)
        return History(self.first.length, (constant(_NO_INDEX, np.int32),) * count, (self.rows[-1],) * count)

    def start_trace(self, history: History, probe: Hashable) -> LoggedList:
        self.reads = []
        return LoggedList(self.first.dtype, history.length, self.first.declared, probe=probe, log=self, history=history)

    def shape_for(self, made: LoggedList) -> Shape | None:
        """The one shape that all elements have, if they do."""
        shapes = {element.known_shape for _, element in made.writes}
        if self.base is not None:
            shapes.add(None if self.rows is None else self.rows.shape[1:])
        return shapes.pop() if len(shapes) == 1 else None

    def needed_history(self, made: LoggedList, stride: Stride) -> int | None:
        """How many of the last writes the reads may meet. None if there is no small limit."""
        lags = [_lag(read, index, stride) for read in self.reads for index, _ in made.writes]
        if None in lags:
            return None
        count = max(filter(None, lags), default=0) * len(made.writes)
        return count if count <= _LONGEST_HISTORY else None

    def replayed(self, length: Tensor, scanned: Sequence[Tensor]) -> TensorList:
        """The list after the loop. `scanned` has the indices, then the elements, of each of an iteration's writes."""
        if not scanned:
            return (self.base or self.first).resized(length)
        indices = as_int64(stack(scanned[::2], 1).reshape(-1))
        elements = stack(scanned[1::2], 1)
        sizes = elements.dims(2) if self.rows is None else self.rows.dims(1)  # after no iterations they have none
        elements = elements.reshape(indices.size(), sizes)
        count = as_int64(length)
        before = elements[:0] if self.base is None else self.base.tensor()
        choices = concat([padded(before, {0: count}), elements])
        # The last write to an index wins. Those that did not happen go to a spare place at the end.
        indices = checked(indices, indices < count, "a list's index must be less than its length")
        sources = op.ScatterElements(arange(count + 1), indices, count + arange(indices.size()), reduction="max")
        return replace(TensorList.of(choices[sources[:-1]], length), declared=self.first.declared)


@dataclass(frozen=True, eq=False)
class LoggedList(TensorList):
    """The list as the loop's body sees it. Whatever needs all of its elements raises `ListWasRead`."""

    log: Log = field(kw_only=True)
    history: History = field(kw_only=True)
    was_popped: bool = False

    def size(self) -> Tensor:
        return self.length

    def get(self, index: Tensor) -> Tensor:
        log = self.log
        if log.base is None:
            raise ListWasRead(self.probe)
        log.reads.append(index)
        if log.rows is None:
            return log.base.get(index)
        place = checked(index, index < self.length, "a list's index must be less than its length")
        element = log.rows[op.Min(as_int64(place), log.rows.dim(0) - 1)]
        for written, newer in (*zip(self.history.indices, self.history.elements), *self.writes):
            if newer.known_shape != element.known_shape:
                raise ListWasRead(self.probe)
            element = where(written.eq(index), newer, element)
        return element

    def popped(self) -> tuple[TensorList, Tensor]:
        last = self.length - 1
        return replace(self, length=last, was_popped=True), self.get(last)

    def settled(self) -> TensorList:
        raise ListWasRead(self.probe)

    def resized(self, length: Tensor) -> TensorList:
        raise ListWasRead(self.probe)

    # Passing through If

    def like(self, other: TensorList) -> LoggedList:
        """A branch that writes less than the other makes up the difference with writes that do not happen."""
        if not isinstance(other, LoggedList) or other.probe != self.probe:
            raise ListWasRead(self.probe)
        shape = self.log.shape_for(replace(self, writes=(*self.writes, *other.writes)))
        missing = len(other.writes) - len(self.writes)
        if shape is None or (missing > 0 and self.log.rows is None and not dims.is_static(shape)):
            raise ListWasRead(self.probe)
        writes = self.writes
        if missing > 0:
            blank = zeros(shape, self.dtype) if self.log.rows is None else self.log.rows[-1]
            writes += (Write(constant(_NO_INDEX, np.int32), blank),) * missing
        return replace(self, writes=writes, was_popped=self.was_popped or other.was_popped)

    def parts(self) -> list[Tensor]:
        return [self.length, *self.written()]

    def with_parts(self, parts: Iterator[Tensor]) -> Self:
        length = next(parts)
        return replace(self, length=length, writes=tuple(Write(next(parts), next(parts)) for _ in self.writes))

    def written(self) -> list[Tensor]:
        return [tensor for write in self.writes for tensor in write]


def _lag(read: Tensor, write: Tensor, stride: Stride) -> int | None:
    """How many iterations earlier the write had the read's index: 0 if it never had, and None if that is unknown."""
    distance = difference(write, read)
    step = 0
    for term, coefficient in _sum(write).items():
        grows = 0 if term is None or coefficient == 0 else stride(term)
        if grows is None:
            return None
        step += coefficient * grows
    if distance is None or step == 0:
        return None
    lag, remainder = divmod(distance, step)
    return 0 if remainder else max(lag, 0)


def difference(a: Tensor, b: Tensor) -> int | None:
    """a - b, for integer scalars, if their arithmetic shows that it is a constant."""
    terms = _sum(a)
    terms.subtract(_sum(b))
    number = terms.pop(None, 0)
    return None if any(terms.values()) else number


def _sum(x: Tensor, depth: int = _DEEPEST_SUM) -> Sum:
    node = x.value.producer()
    if x.const is not None and x.const.size == 1:
        return Counter({None: int(x.const.item())})
    if node is None or depth == 0 or node.op_type not in ("Add", "Cast", "Identity", "Max", "Mul", "Sub"):
        return Counter([x.value])
    operands = [Tensor(value) for value in node.inputs if value is not None]
    if len(operands) > 2 or any(operand.dtype not in (np.int32, np.int64) for operand in operands):
        return Counter([x.value])
    first = _sum(operands[0], depth - 1)
    if len(operands) == 1:
        return first
    second = _sum(operands[1], depth - 1)
    if node.op_type == "Add":
        first.update(second)
        return first
    if node.op_type == "Sub":
        first.subtract(second)
        return first
    if node.op_type == "Mul":
        for factor, other in ((first, second), (second, first)):
            if list(factor) == [None]:
                return Counter({term: factor[None] * coefficient for term, coefficient in other.items()})
    elif all(first[term] == second[term] for term in (*first, *second) if term is not None):
        return first if first[None] > second[None] else second  # a Max, as of a list's length and its next index
    return Counter([x.value])
