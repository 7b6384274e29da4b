"""TensorLists and the contents of TensorArrays, as one tensor with the elements along its first axis."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from graphport.errors import Unsupported
from graphport.importer.tensorflow.values import Composite, Deferred, Value
from graphport.ir import Tensor, arange, concat, constant, dims, full, op, stack, vector, zeros
from graphport.maths.axes import before_narrowing, dimension
from graphport.maths.checks import checked
from graphport.schemas.tensorflow.tensors import Shape

_WHOLE = np.iinfo(np.int32).max  # the recorded size of an element that was never written: as large as any other


class Flow(Deferred):
    """The scalar that puts a TensorArray's ops in order. Its value means nothing, so loops need not carry it."""

    def read(self) -> Value:
        return constant(0.0)


FLOW = Flow()


class ListWasRead(Exception):
    """A loop's body read a list that the loop assumed it would only write."""

    def __init__(self, key: Hashable) -> None:
        self.key = key


class Write(NamedTuple):
    place: Tensor
    item: Tensor


@dataclass(frozen=True, eq=False)
class TensorList(Composite):
    """Writes wait in `writes` until something reads, so most need no scatter. Unwritten elements are zeros."""

    dtype: np.dtype
    length: Tensor  # an int32 scalar
    declared: Shape = None  # what the graph says of every element's shape
    stacked: Tensor | None = None  # None while nothing is written
    writes: tuple[Write, ...] = ()
    appended: bool = False  # whether the last write was at the end, wherever that is
    # Elements that may differ in shape are padded along the `ragged` axes; `sizes` then has each one's own shape.
    ragged: frozenset[int] = frozenset()
    sizes: Tensor | None = None
    assumed_uniform: bool = False  # a loop stacked these without proof that they have one shape
    probe: Hashable | None = None  # inside a loop that hopes only to collect into this list: the loop's key for it

    @classmethod
    def of(cls, stacked: Tensor, length: Tensor | None = None) -> TensorList:
        if length is None:
            length = stacked.dim(0).astype(np.int32)
        return cls(stacked.dtype, length, stacked=stacked)

    @classmethod
    def split(cls, x: Tensor, lengths: Tensor) -> TensorList:
        """The pieces of `x` that have these lengths along its first axis."""
        starts = op.CumSum(lengths, constant(0), exclusive=1)
        positions = starts[:, None] + arange(vector(lengths, 0).max())  # every piece is padded to the longest
        rows = op.Gather(x, op.Min(positions, x.dim(0) - 1), axis=0)
        sizes = concat([lengths[:, None], x.dims(1).expand(lengths.dim(0), 1)], axis=1)
        return replace(cls.of(rows), ragged=frozenset({0}), sizes=sizes)

    @property
    def is_blank(self) -> bool:
        return self.stacked is None and not self.writes and self.probe is None

    def declaring(self, shape: Shape) -> TensorList:
        """With what one more op says of the elements' shape."""
        if shape is not None and self.declared is not None and len(shape) == len(self.declared):
            shape = tuple(a if b is None else b for a, b in zip(shape, self.declared))
        return self if shape is None else replace(self, declared=shape)

    def size(self) -> Tensor:
        self._note_read()
        return self.length

    def set(self, index: Tensor, item: Tensor, grow: bool = False) -> TensorList:
        # Earlier writes at unknown places are applied now, or each later read would apply them all again.
        base = self
        if self.probe is None and self.writes and self.writes[-1].place.const is None:
            base = self.settled()
        length = op.Max(self.length, index + 1) if grow else self.length
        return replace(base, length=length, writes=(*base.writes, Write(index, item)), appended=False)

    def append(self, item: Tensor) -> TensorList:
        return replace(self.set(self.length, item), length=self.length + 1, appended=True)

    def popped(self) -> tuple[TensorList, Tensor]:
        """The list without its last element, and that element."""
        whole = self.settled()
        last = whole.size() - 1
        return whole.resized(last), whole.get(last)

    def get(self, index: Tensor) -> Tensor:
        for place, item in reversed(self.writes):
            if place == index:
                return item
            if place.const is None or index.const is None:
                break  # this write may or may not hide earlier ones
            if place.const == index.const:
                return item
        whole = self.settled()
        item = op.Gather(whole.tensor(), before_narrowing(index), axis=0)
        if whole.sizes is None:
            return item
        axes = sorted(whole.ragged)
        return op.Slice(item, [0] * len(axes), whole.sizes[before_narrowing(index)][axes], axes)

    def gathered(self, indices: Tensor | None = None) -> Tensor:
        """These elements, or all, stacked. The run fails unless they have one shape."""
        items = self._written_in_full()
        if items and indices is None:
            return stack(items)
        whole = self.settled()
        rows = whole.tensor() if indices is None else whole.tensor()[indices]
        if whole.sizes is None:
            return rows
        sizes = whole.sizes if indices is None else whole.sizes[indices]
        common = concat([sizes, rows.dims(1)[None]]).min(0)  # the rest is padding, for other elements
        rows = checked(rows, sizes.eq(common) | sizes.eq(_WHOLE), "the elements to stack must have one shape")
        axes = sorted(whole.ragged)
        return op.Slice(rows, [0] * len(axes), common[axes], [axis + 1 for axis in axes])

    def tensor(self) -> Tensor:
        """All elements, padded to one shape."""
        items = self._written_in_full()
        stacked = stack(items) if items else self.settled().stacked
        assert stacked is not None
        return stacked

    def concatenated(self) -> tuple[Tensor, Tensor]:
        """The elements joined along their first axis, and the length of each."""
        whole = self.settled()
        stacked = whole.tensor()
        rows = stacked.reshape(stacked.dim(0) * stacked.dim(1), stacked.dims(2))
        if whole.sizes is None:
            return rows, full(stacked.dim(0), stacked.dim(1), np.int64)
        lengths = op.Min(whole.sizes[:, 0], stacked.dim(1))
        return op.Compress(rows, (arange(stacked.dim(1)) < lengths[:, None]).reshape(-1), axis=0), lengths

    def settled(self) -> TensorList:
        """The same list with every write applied, and `stacked` exactly `length` long."""
        self._note_read()
        items = self._written_in_full()
        if items and len({item.known_shape for item in items}) == 1:
            return replace(TensorList.of(stack(items), self.length), declared=self.declared)
        whole = self if self.stacked is not None else self._zeros()
        if self.writes and self.stacked is not None:
            whole = whole.resized(self.length)
        for index, item in self.writes:
            whole = whole._scattered(before_narrowing(index).astype(np.int64).reshape(1), item.unsqueeze(0))
        return replace(whole, writes=())

    def scatter(self, indices: Tensor, items: Tensor, grow: bool = False) -> TensorList:
        takes_any_length = grow and self.length.const == 0
        if self.is_blank and is_whole_range(indices, None if takes_any_length else self.length):
            return TensorList.of(items, None if grow else self.length)
        whole = self.declaring((None,) * (items.rank - 1))
        if grow:
            whole = whole.resized(op.Max(self.size(), concat([indices, constant([-1], np.int32)]).max() + 1))
        return whole.settled()._scattered(indices.astype(np.int64), items)

    def resized(self, length: Tensor) -> TensorList:
        """Cut, or filled up with unwritten elements. Pending writes must lie within the new length."""
        self._note_read()
        if self.stacked is None or _same(self.stacked.shape[0], length):
            return replace(self, length=length)
        stacked = padded(self.stacked[:length], {0: length})
        sizes = None if self.sizes is None else padded(self.sizes[:length], {0: length}, _WHOLE)
        return replace(self, length=length, stacked=stacked, sizes=sizes)

    def plus(self, other: TensorList) -> TensorList:
        """The sum of two lists whose elements have the same shapes, where both were written."""
        first = self.like(other)
        second = other.like(self)
        a = first.tensor()
        b = second.tensor()
        widest = {axis + 1: op.Max(a.dim(axis + 1), b.dim(axis + 1)) for axis in sorted(first.ragged)}
        sizes = None if first.sizes is None else op.Min(first.sizes, second.sizes)
        return replace(first, stacked=padded(a, widest) + padded(b, widest), sizes=sizes)

    # Passing through If and Loop

    def like(self, other: TensorList) -> TensorList:
        shapes = [*self.element_shapes(), *other.element_shapes()]
        if not shapes:
            return self
        blank = self.is_blank or other.is_blank
        ragged = self.ragged | other.ragged
        for axis, sizes in enumerate(zip(*shapes)):
            if len(set(sizes)) > 1 or (blank and not isinstance(sizes[0], int)):
                ragged |= {axis}
        common = tuple(
            dim if isinstance(dim, int) and axis not in ragged else None for axis, dim in enumerate(shapes[0])
        )
        whole = self.declaring(common).settled()._with_sizes(ragged)
        return replace(whole, declared=self.declared, assumed_uniform=self.assumed_uniform or other.assumed_uniform)

    def form(self) -> Hashable:
        return self.stacked is None, self.ragged

    def parts(self) -> list[Tensor]:
        if self.stacked is None:
            return [self.length]
        return [self.stacked] if self.sizes is None else [self.stacked, self.sizes]

    def with_parts(self, parts: Iterator[Tensor]) -> Self:
        if self.stacked is None:
            return replace(self, length=next(parts))
        stacked = next(parts)
        sizes = None if self.sizes is None else next(parts)
        return replace(self, length=stacked.dim(0).astype(np.int32), stacked=stacked, sizes=sizes)

    def element_shapes(self) -> list[tuple[int | str, ...]]:
        """The different shapes of what was written."""
        stored = [] if self.stacked is None else [self.stacked.shape[1:]]
        return list(dict.fromkeys([*stored, *(item.shape for _, item in self.writes)]))

    def _note_read(self) -> None:
        if self.probe is not None:
            raise ListWasRead(self.probe)

    def _written_in_full(self) -> list[Tensor]:
        """Every element, if each has a pending write at a constant index."""
        if self.probe is not None or self.length.const is None or any(i.const is None for i, _ in self.writes):
            return []
        items = {int(index.const): item for index, item in self.writes}  # type: ignore[arg-type]
        complete = len(items) == self.length.const and sorted(items) == list(range(len(items)))
        return [items[index] for index in sorted(items)] if complete else []

    def _zeros(self) -> TensorList:
        if self.writes:
            return replace(self, stacked=zeros([self.length, self.writes[0].item.dims()], self.dtype))
        if self.declared is None:
            raise Unsupported("it reads a list before anything is written to it, and the elements' rank is unknown")
        stacked = zeros([self.length, *(size or 0 for size in self.declared)], self.dtype)
        ragged = frozenset(axis for axis, size in enumerate(self.declared) if size is None)
        sizes = full([self.length, len(self.declared)], _WHOLE, np.int64) if ragged else None
        return replace(self, stacked=stacked, ragged=ragged, sizes=sizes)

    def _with_sizes(self, ragged: frozenset[int]) -> TensorList:
        if self.sizes is not None or not ragged:
            return replace(self, ragged=self.ragged | ragged)
        assert self.stacked is not None
        return replace(self, ragged=ragged, sizes=self.stacked.dims(1).expand(self.stacked.dim(0), 1))

    def _scattered(self, indices: Tensor, items: Tensor) -> TensorList:
        assert self.stacked is not None
        if items.rank != self.stacked.rank:
            raise Unsupported(f"a list holds elements of both rank {self.stacked.rank - 1} and rank {items.rank - 1}")
        places = indices.unsqueeze(1)
        differing = [axis for axis in range(1, items.rank) if items.shape[axis] != self.stacked.shape[axis]]
        whole = self._with_sizes(frozenset(axis - 1 for axis in differing))
        sizes = whole.sizes
        if sizes is not None:
            sizes = op.ScatterND(sizes, places, items.dims(1).expand(items.dim(0), 1))
        widest = {axis: op.Max(self.stacked.dim(axis), items.dim(axis)) for axis in differing}
        stacked = op.ScatterND(padded(self.stacked, widest), places, padded(items, widest))
        return replace(whole, stacked=stacked, sizes=sizes)


def padded(x: Tensor, sizes: dict[int, Tensor], fill: int = 0) -> Tensor:
    """`x` with each of these axes filled up to a size that it does not exceed."""
    for axis, size in sizes.items():
        if not _same(x.shape[axis], size):
            leading = x.dims(0, axis) if axis else ()
            missing = size.astype(np.int64) - x.dim(axis)
            shape = vector(leading, missing, x.dims(axis + 1))
            filler = full(shape, fill, x.dtype) if fill else zeros(shape, x.dtype)
            x = concat([x, filler], axis).assume([*x.shape[:axis], dimension(size), *x.shape[axis + 1 :]])
    return x


def is_whole_range(indices: Tensor, length: Tensor | None) -> bool:
    """Whether `indices` counts up from 0, and as far as `length` if that is given."""
    if indices.known_shape is None or (length is not None and not _same(indices.shape[0], length)):
        return False
    if indices.const is not None:
        return np.array_equal(indices.const, np.arange(indices.const.size))
    source = before_narrowing(indices).value.producer()
    if source is None or source.op_type != "Range":
        return False
    start, _, step = (Tensor(value).const for value in source.inputs if value is not None)
    return bool(start == 0 and step == 1)


def _same(dim: dims.Dim, size: Tensor) -> bool:
    return dim == dimension(size)
