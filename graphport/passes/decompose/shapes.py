"""Ops that measure, make, reshape, cut and join tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphport.ir import Tensor, arange, constant, full, op, rank_of, vector, where, widened
from graphport.maths.diagonals import diagonal_numbers, trilu
from graphport.passes.decompose.registry import DECOMPOSITIONS, decomposition, plain_form

_OPEN_END = 2**31 - 1  # a bound from here on is taken to mean "to the end", as exporters mean it


def swapping(rank: Tensor | int, a: Tensor | int, b: Tensor) -> Tensor:
    """The order of axes in which two trade places."""
    axes = arange(rank)
    return where(axes.eq(a), b, where(axes.eq(b), a, axes))


@plain_form("Shape")
def whole_shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor | None:
    if start == 0 and end is None:
        return None
    return x.dims()[start or None : end]


@plain_form("Reshape")
def reshape_literally(x: Tensor, target: Tensor, *, allowzero: int = 0) -> Tensor | None:
    """A 0 in the target means 0, not the size that x has there."""
    if allowzero or _is_literal(target, x):
        return None
    if target.const is None:
        own_sizes = vector(x.dims(), target)[: target.size()]
        target = where(target.eq(0), own_sizes, target)
    else:
        target = vector([x.dim(axis) if size == 0 else size for axis, size in enumerate(target.const)])
    return op.Reshape(x, target, allowzero=1)


def _is_literal(target: Tensor, x: Tensor) -> bool:
    """Whether no size can be a 0 that stands for another size of `x`."""
    if target.const is not None and target.const.all():
        return True
    if target.items is None or x.known_shape is None:
        return False
    return all(wanted == own or (isinstance(wanted, int) and wanted != 0) for wanted, own in zip(target.items, x.shape))


@decomposition("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(x.dims(0, axis).prod(), x.dims(axis).prod())


@plain_form("Squeeze")
def squeeze_known_axes(x: Tensor, axes: Tensor | None = None) -> Tensor | None:
    if axes is None:
        return None
    if axes.const is not None:
        return None if axes.const.size else x
    is_kept = ~_is_among(rank_of(x), axes)
    return x.reshape(op.Compress(x.dims(), is_kept, axis=0))


@plain_form("Unsqueeze")
def unsqueeze_known_axes(x: Tensor, axes: Tensor) -> Tensor | None:
    if axes.const is not None and (x.known_shape is not None or axes.const.size < 2):
        return None
    is_old = (~_is_among(rank_of(x) + axes.size(), axes)).astype(np.int64)
    sources = op.CumSum(is_old, 0) * is_old  # the old axes are numbered from 1, and the new ones get 0
    return x.reshape(vector(1, x.dims())[sources])


def _is_among(rank: Tensor, axes: Tensor) -> Tensor:
    """Whether each of `rank` axes is among `axes`."""
    chosen = vector(axes) % op.Max(rank, 1)
    return arange(rank).unsqueeze(1).eq(chosen).max(1)


@plain_form("Concat")
def concat_of_several(*xs: Tensor, axis: int) -> Tensor | None:
    return xs[0] if len(xs) == 1 else None


@plain_form("Split", ignores=["num_outputs"])
def split_by_lengths(
    outputs: Sequence[Tensor], x: Tensor, lengths: Tensor | None = None, *, axis: int = 0
) -> Sequence[Tensor] | None:
    if lengths is not None:
        return None
    count = len(outputs)
    each = (x.dim(axis) + count - 1) / count
    remaining = op.Max(x.dim(axis) - arange(count) * each, 0)
    lengths = op.Min(remaining, each)
    return op.Split(x, lengths, axis=axis, outputs=count)


@dataclass(frozen=True)
class StridedSlice:
    """Bounds for one axis after another. A bit in a mask says that the bound for that axis is to be ignored."""

    starts: Tensor
    ends: Tensor
    steps: Tensor
    begin_mask: int = 0
    end_mask: int = 0


@dataclass(frozen=True)
class Slices:
    """The inputs of a Slice as four int64 vectors, which mean what they would to NumPy."""

    starts: Tensor
    ends: Tensor
    axes: Tensor
    steps: Tensor

    @classmethod
    def of(cls, x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None, steps: Tensor | None) -> Slices:
        starts = vector(starts)
        axes = arange(starts.size()) if axes is None else vector(axes)
        steps = full(starts.size(), 1, np.int64) if steps is None else vector(steps)
        may_go_back = steps.const is None or (steps.const < 0).any()
        may_start_outside = starts.const is None or (starts.const < -1).any()
        if may_go_back and may_start_outside:
            # Going backwards from before the first element, ONNX starts at it, where NumPy gives nothing.
            starts = op.Max(starts, -x.dims()[axes])
        return cls(starts, vector(ends), axes, steps)

    def for_leading_axes(self, x: Tensor, count: int | None = None) -> StridedSlice:
        """For axes that are known: bounds for the first `count`, or else for all up to the last that is cut."""
        axes = [int(axis + x.rank if axis < 0 else axis) for axis in np.asarray(self.axes.const)]
        spanned = range(count or max(axes, default=0) + 1)
        whole = [axis for axis in spanned if axis not in axes]
        open_ended = [axis for index, axis in enumerate(axes) if self._is_open_ended(index)]
        ends = self.ends
        if open_ended:
            ends = where(constant(np.isin(axes, open_ended)), 0, ends)  # so that the rest may fit in 32 bits
        bounds = [self.starts, ends, self.steps]
        if axes != list(spanned):
            order = [axes.index(axis) if axis in axes else len(axes) for axis in spanned]
            bounds = [vector(bound, filler)[order] for bound, filler in zip(bounds, (0, 0, 1))]
        starts, ends, steps = bounds
        return StridedSlice(starts, ends, steps, _bit_mask(whole), _bit_mask([*whole, *open_ended]))

    def for_every_axis(self, x: Tensor) -> StridedSlice:
        """For axes that are computed."""
        rank = rank_of(x)
        is_for_axis = (self.axes % rank).unsqueeze(1).eq(arange(rank))

        def spread(given: Tensor, otherwise: Tensor | int) -> Tensor:
            chosen = where(is_for_axis, given.unsqueeze(1), 0).sum(0)
            return where(is_for_axis.max(0), chosen, otherwise)

        return StridedSlice(spread(self.starts, 0), spread(self.ends, x.dims()), spread(self.steps, 1))

    def _is_open_ended(self, index: int) -> bool:
        """Whether the slice at this index is seen to run to the end of its axis."""
        if self.ends.const is None or self.steps.const is None:
            return False
        return int(self.ends.const[index]) * int(np.sign(self.steps.const[index])) >= _OPEN_END


def _bit_mask(axes: Sequence[int]) -> int:
    return sum(1 << axis for axis in axes)


@plain_form("Range", ignores=["stash_type"])
def range_of_indices(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor | None:
    """The numbers are int32 or int64."""
    dtype = start.dtype
    if dtype in (np.int32, np.int64):
        return None
    if dtype.kind in "iu":
        return arange(start, limit, delta).astype(dtype)
    start = widened(start.reshape())
    delta = widened(delta.reshape())
    span = widened(limit.reshape()) - start
    # Counted exactly where that costs nothing: not every format has float64.
    exact = np.float64 if span.const is not None and delta.const is not None else span.dtype
    count = op.Ceil(span.astype(exact) / delta.astype(exact))
    return (start + arange(count).astype(start.dtype) * delta).astype(dtype)


def reachable_limit(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    """A range that runs the wrong way is empty in ONNX, and an error elsewhere. With this limit it is empty there."""
    if delta.const is None:
        return where(delta > 0, op.Max(limit, start), op.Min(limit, start))
    return op.Max(limit, start) if delta.const > 0 else op.Min(limit, start)


@decomposition("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor | None:
    """The mode CRD is the mode DCR of channels in another order."""
    if blocksize == 1:
        return x
    if mode == "DCR":
        return None
    order = arange(x.dim(1)).reshape(-1, blocksize**2).transpose().reshape(-1)
    return op.DepthToSpace(x[:, order], blocksize=blocksize)


@decomposition("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor | None:
    if blocksize == 1:
        return x
    if mode == "DCR":
        return None
    order = arange(x.dim(1) * blocksize**2).reshape(blocksize**2, -1).transpose().reshape(-1)
    return op.SpaceToDepth(x, blocksize=blocksize)[:, order]


@decomposition("EyeLike", ignores=["dtype"])
def eye_like(outputs: Sequence[Tensor], x: Tensor, *, k: int = 0) -> Tensor:
    return diagonal_numbers(x).eq(k).astype(outputs[0].dtype)


DECOMPOSITIONS.add({"Trilu": trilu})
