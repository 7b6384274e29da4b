"""Broadcasting, padding, slicing, gathering and scattering, along any axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphport.ir import Tensor, arange, concat, constant, full, op, vector, where, zeros
from graphport.maths.axes import Size, index
from graphport.maths.indexing import Combination, scatter_rows
from graphport.maths.windows import has_zero, sizes


def aligned(x: Tensor, rank: int, axes: Sequence[int]) -> Tensor:
    """x as it broadcasts to a tensor of this rank, where its own axes become `axes`."""
    if not axes:
        return x
    x = x.transpose(np.argsort(axes))
    return x.unsqueeze([axis for axis in range(rank) if axis not in axes])


def pad(x: Tensor, value: Tensor, low: Sequence[Size], high: Sequence[Size], interior: Sequence[Size] = ()) -> Tensor:
    """`interior` goes between the elements. Negative amounts at the edges cut."""
    for axis, gap in enumerate(interior):
        if not has_zero(gap):
            x = _spread(x, value, axis, gap)
    amounts = [*low, *high]
    if all(map(has_zero, amounts)):
        return x
    added = [_positive_part(amount) for amount in amounts]
    if not all(map(has_zero, added)):
        x = op.Pad(x, vector(added), value)
    kept = []
    for size, before, after in zip(sizes(x), low, high):
        start = _positive_part(-before)
        cut = _positive_part(-after)
        kept.append(slice(None) if has_zero(start) and has_zero(cut) else slice(start, size - cut))
    return x[*kept]


def dynamic_slice(x: Tensor, starts: Sequence[Size], slice_sizes: Sequence[Size]) -> Tensor:
    """Starts are moved as far as it takes for the slice to fit."""
    cuts = []
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        if _is_whole(size, x, axis):
            cuts.append(slice(None))
        else:
            first = _fitted(index(start), x.dim(axis) - size)
            cuts.append(slice(first, first + size))
    return x[*cuts].assume(vector(slice_sizes).items)


def dynamic_update_slice(x: Tensor, update: Tensor, starts: Sequence[Size]) -> Tensor:
    """Starts are moved as far as it takes for the update to fit."""
    cut_axes = [axis for axis in range(x.rank) if update.shape[axis] != x.shape[axis]]
    if not cut_axes:
        return update
    corner = vector([_fitted(index(starts[axis]), x.dim(axis) - update.dim(axis)) for axis in cut_axes])
    slices = Slices(range(x.rank), (), cut_axes, index_vector_dim=0)
    return scatter(x, corner, update, slices, may_miss=False)


@dataclass(frozen=True)
class Slices:
    """The dimension numbers of a gather or a scatter: how indices select slices of an operand.

    The slices lie in a gather's result, or in a scatter's updates. Its other axes are those of the indices.
    """

    window_dims: Sequence[int]  # the axes there that run within a slice
    collapsed_dims: Sequence[int]  # the operand's axes along which a slice is 1 long, and has no axis
    index_map: Sequence[int]  # the operand's axis for each entry of an index vector
    index_vector_dim: int
    operand_batching_dims: Sequence[int] = ()  # axes that the operand shares...
    indices_batching_dims: Sequence[int] = ()  # ...with these of the indices

    def spanned_axes(self, rank: int) -> list[int]:
        """The operand's axis for each of `window_dims`."""
        return [axis for axis in range(rank) if axis not in (*self.collapsed_dims, *self.operand_batching_dims)]

    def starts(self, indices: Tensor) -> tuple[dict[int, Tensor], list[Size]]:
        """Where the slices start along the operand's axes; and the shape of the batch, to which these broadcast."""
        indices = index(indices)
        if self.index_vector_dim == indices.rank:
            indices = indices.unsqueeze(indices.rank)
        batch_axes = [axis for axis in range(indices.rank) if axis != self.index_vector_dim]
        if len(self.index_map) == 1:
            starts = {self.index_map[0]: indices.squeeze(self.index_vector_dim)}
        else:
            starts = {axis: op.Gather(indices, i, axis=self.index_vector_dim) for i, axis in enumerate(self.index_map)}
        for axis, shared in zip(self.operand_batching_dims, self.indices_batching_dims, strict=True):
            starts[axis] = aligned(arange(indices.dim(shared)), len(batch_axes), [batch_axes.index(shared)])
        return starts, [sizes(indices)[axis] for axis in batch_axes]


def gather(x: Tensor, indices: Tensor, slices: Slices, slice_sizes: Sequence[Size]) -> Tensor:
    """Starts are moved as far as it takes for each slice to fit."""
    starts, batch = slices.starts(indices)
    if not batch:
        corner = [starts.get(axis, 0) for axis in range(x.rank)]
        return dynamic_slice(x, corner, slice_sizes).squeeze(list(slices.collapsed_dims))
    for axis in slices.index_map:
        starts[axis] = _fitted(starts[axis], x.dim(axis) - slice_sizes[axis])
    table = _Table.of(x, slices, slice_sizes, starts)
    rows = table.rows(starts, batch)
    if len(table.picked) == 1:  # the commonest case needs no transposing
        [axis] = table.picked
        found = op.Gather(x, rows, axis=axis)
        places = table.places(len(batch), whole_before=axis)
    else:
        found = table.flat()[rows]
        places = table.places(len(batch))
    return found.transpose(np.argsort(places))


def scatter(
    x: Tensor, indices: Tensor, updates: Tensor, slices: Slices, how: Combination = "update", may_miss: bool = True
) -> Tensor:
    """A slice that does not lie wholly within x is left out."""
    slice_sizes: list[Size] = [1] * x.rank
    for axis, place in zip(slices.spanned_axes(x.rank), slices.window_dims, strict=True):
        slice_sizes[axis] = sizes(updates)[place]
    starts, batch = slices.starts(indices)
    table = _Table.of(x, slices, slice_sizes, starts)
    rows = table.rows(starts, batch)
    updates = updates.transpose(table.places(len(batch)))
    fits = constant(True)
    for axis in slices.index_map if may_miss else ():
        fits = fits & (starts[axis] >= 0) & (starts[axis] <= x.dim(axis) - slice_sizes[axis])
    flat = table.flat()
    if fits.const is not None and fits.const.all():
        return table.restored(scatter_rows(flat, rows, updates, how))
    # Those that miss go to a spare row.
    rows = where(fits.unsqueeze(range(fits.rank, rows.rank)), rows, flat.dim(0))
    spare = zeros([1, flat.dims(1)], x.dtype)
    return table.restored(scatter_rows(concat([flat, spare]), rows, updates, how)[:-1])


@dataclass(frozen=True)
class _Table:
    """An operand as rows that a slice takes whole: the `picked` axes are merged into one, and the others follow."""

    x: Tensor
    slices: Slices
    slice_sizes: Sequence[Size]
    picked: list[int]
    whole: list[int]

    @classmethod
    def of(cls, x: Tensor, slices: Slices, slice_sizes: Sequence[Size], starts: dict[int, Tensor]) -> _Table:
        spanned = slices.spanned_axes(x.rank)
        whole = [axis for axis in spanned if axis not in starts and _is_whole(slice_sizes[axis], x, axis)]
        return cls(x, slices, slice_sizes, [axis for axis in range(x.rank) if axis not in whole], whole)

    def flat(self) -> Tensor:
        moved = self.x.transpose(self.picked + self.whole)
        if len(self.picked) == 1:
            return moved
        return moved.reshape(moved.dims(0, len(self.picked)).prod(), moved.dims(len(self.picked)))

    def restored(self, flat: Tensor) -> Tensor:
        order = self.picked + self.whole
        moved = flat.reshape([self.x.dim(axis) for axis in order])
        return moved.transpose(np.argsort(order)).assume(self.x.shape)

    def rows(self, starts: dict[int, Tensor], batch: Sequence[Size]) -> Tensor:
        """The rows of all slices. Its axes are the batch's, then the picked ones that a slice has."""
        partial = self._partial_axes()
        rank = len(batch) + len(partial)
        rows = None
        for axis in self.picked:
            positions = constant(0)
            if axis in starts:
                positions = starts[axis].unsqueeze(range(len(batch), rank))
            if axis in partial:
                positions += aligned(arange(self.slice_sizes[axis]), rank, [len(batch) + partial.index(axis)])
            rows = positions if rows is None else rows * self.x.dim(axis) + positions
        return (constant(0) if rows is None else rows).expand(batch, [1] * len(partial))

    def places(self, batch_rank: int, whole_before: int = 0) -> list[int]:
        """Where the axes of `rows`, and the whole ones, lie among the slices. Some whole ones may come first."""
        place_of = dict(zip(self.slices.spanned_axes(self.x.rank), self.slices.window_dims, strict=True))
        batch = [place for place in range(batch_rank + len(place_of)) if place not in place_of.values()]
        partial = [place_of[axis] for axis in self._partial_axes()]
        whole = [place_of[axis] for axis in self.whole]
        return [*whole[:whole_before], *batch, *partial, *whole[whole_before:]]

    def _partial_axes(self) -> list[int]:
        return [axis for axis in self.slices.spanned_axes(self.x.rank) if axis in self.picked]


def _spread(x: Tensor, value: Tensor, axis: int, gap: Size) -> Tensor:
    size = x.dim(axis)
    gaps = full([x.dims(0, axis + 1), gap, x.dims(axis + 1)], value, x.dtype)
    spread = concat([x.unsqueeze(axis + 1), gaps], axis + 1)
    spread = spread.reshape(x.dims(0, axis), size * (gap + 1), x.dims(axis + 1))
    return op.Slice(spread, [0], vector(op.Max(size * (gap + 1) - gap, 0)), [axis])


def _is_whole(size: Size, x: Tensor, axis: int) -> bool:
    known = index(size).items
    return known is not None and known.item() == x.shape[axis]


def _fitted(starts: Tensor, last: Tensor) -> Tensor:
    return op.Clip(starts, 0, last)


def _positive_part(amount: Size) -> Size:
    return max(amount, 0) if isinstance(amount, int) else op.Max(index(amount), 0)
