"""Slices, reversal and rotation."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphport.errors import InvalidModel
from graphport.ir import Dim, Tensor, arange, concat, full, op, rank_of, vector, where
from graphport.ir.tensor import sliced
from graphport.maths.axes import Size, entries, from_front, index, is_known, length, numbered, ranked

_END = np.iinfo(np.int64).max


def slice_by_size(x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    """The block with this corner and these sizes, where -1 reaches to the end of the axis."""
    if begin.size().const is None:
        first = vector(begin)
        sizes = vector(size)
        return op.Slice(x, first, where(sizes < 0, _END, first + sizes))
    x = ranked(x, length(begin))
    sizes = vector(size).reshape(length(begin))
    assert sizes.items is not None
    cuts = map(_cut, entries(begin), entries(sizes), sizes.items, x.shape)
    y = x[tuple(cuts)]
    if y == x:
        return x
    return y.assume([None if item == -1 else item for item in sizes.items])


def _cut(start: Size, count: Size, known_count: Dim | None, dim: Dim) -> slice:
    if start == 0 and known_count in (-1, dim):
        return slice(None)
    if known_count == -1:
        return slice(start, None)
    if known_count is None:
        return slice(start, where(index(count) < 0, _END, start + count))
    return slice(start, start + count)


@dataclass(frozen=True)
class Masks:
    """Bit `i` of each says how to read entry `i` of a strided slice, which then equals NumPy's basic indexing."""

    begin: int = 0  # the start is left out, as in x[:3]
    end: int = 0  # the stop is left out
    ellipsis: int = 0
    new_axis: int = 0
    shrink_axis: int = 0  # the start is an index, as in x[3]


def strided_slice(x: Tensor, begin: Tensor, end: Tensor, strides: Tensor, masks: Masks) -> Tensor:
    count = length(next((v for v in (strides, begin) if v.size().const is not None), end))
    begins = entries(begin.reshape(count))
    ends = entries(end.reshape(count))
    steps = entries(strides.reshape(count))

    def marked(mask: int) -> set[int]:
        return {i for i in range(count) if mask >> i & 1}

    gaps = marked(masks.ellipsis)
    if len(gaps) > 1:
        raise InvalidModel("a slice can have only one ellipsis")
    gap = min(gaps, default=count)
    new = marked(masks.new_axis) - gaps
    shrunk = marked(masks.shrink_axis) - gaps - new

    def axis_of(i: int, without: set[int]) -> int:
        """After the ellipsis an entry's axis counts from the back, so the rank need not be known."""
        if i < gap:
            return len(set(range(i)) - without)
        return -len(set(range(i, count)) - without)

    # Leading indices go first: in a loop, x[i, 0] must not copy the whole column x[:, 0] at each step.
    leading = set(itertools.takewhile(shrunk.__contains__, range(count)))
    for i in sorted(leading):
        x = op.Gather(x, begins[i], axis=0)
    axisless = new | leading

    ranges = {}
    for i in sorted(set(range(count)) - gaps - new - shrunk):
        start = None if i in marked(masks.begin) else begins[i]
        stop = None if i in marked(masks.end) else ends[i]
        ranges[from_front(axis_of(i, axisless), x)] = slice(start, stop, steps[i])
    x = slice_axes(x, ranges)
    # Inner axes first, so that the others keep their numbers.
    for i in sorted(shrunk - leading, key=lambda i: -abs(axis_of(i, axisless))):
        x = op.Gather(x, begins[i], axis=from_front(axis_of(i, axisless), x))
    return x.unsqueeze([from_front(axis_of(i, shrunk), x, len(new)) for i in sorted(new)])


def slice_axes(x: Tensor, ranges: dict[int, slice]) -> Tensor:
    """Slice each of these axes exactly as Python would, but for those that are seen to stay whole."""
    if any(cut.step == 0 for cut in ranges.values()):
        raise InvalidModel("a slice's stride cannot be 0")
    return sliced(x, {axis: cut for axis, cut in ranges.items() if not _takes_all(cut, x.dim(axis))})


def _takes_all(cut: slice, size: Tensor) -> bool:
    reaches_end = cut.stop is None or (is_known(size) and index(cut.stop).items == size.items)
    return cut.step in (None, 1) and cut.start in (None, 0) and bool(reaches_end)


def strided_slice_update(x: Tensor, begin: Tensor, end: Tensor, strides: Tensor, masks: Masks, value: Tensor) -> Tensor:
    """`x` with `value`, which broadcasts, in place of the slice."""
    places = strided_slice(numbered(x.dims()), begin, end, strides, masks)
    updates = value.expand(places.dims()).reshape(-1)
    return op.ScatterElements(x.reshape(-1), places.reshape(-1), updates).reshape(x.dims())


def reverse(x: Tensor, axes: Tensor) -> Tensor:
    if axes.size().const == 0 or x.known_shape == ():
        return x
    backwards = full(axes.size(), -1, np.int64)
    return op.Slice(x, backwards, backwards * _END, vector(axes), backwards).assume(x.known_shape)


def reverse_sequence(x: Tensor, lengths: Tensor, time_axis: int, batch_axis: int) -> Tensor:
    """Reverse the first `lengths` steps of each sample."""
    time = from_front(time_axis, x)
    batch = from_front(batch_axis, x)
    order = [0, 1] if {time, batch} == {0, 1} else [time, batch]
    order += [axis for axis in range(x.rank) if axis not in order]
    y = op.ReverseSequence(x.transpose(order), lengths, time_axis=order.index(time), batch_axis=order.index(batch))
    return y.transpose(np.argsort(order))


def roll(x: Tensor, shifts: Sequence[Size], axes: Sequence[Size]) -> Tensor:
    shape = x.known_shape
    for shift, axis in zip(shifts, axes, strict=True):
        size = op.Max(x.dims()[axis], 1)
        cut = -index(shift) % size
        if isinstance(axis, int):
            back = op.Slice(x, vector(cut), [_END], [axis])
            front = op.Slice(x, [0], vector(cut), [axis])
            x = concat([back, front], axis)
        else:  # Concat's axis is an attribute, so find where each element comes from
            cells = arange(x.size())
            stride = op.Max(x.dims()[axis % rank_of(x) + 1 :].prod(), 1)
            places = cells / stride % size
            x = x.reshape(-1)[cells + ((places + cut) % size - places) * stride].reshape(x.dims())
        x.assume(shape)
    return x
