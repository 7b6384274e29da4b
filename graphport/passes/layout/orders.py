"""Arithmetic on layouts. A tensor is in layout `p` when what is stored is `tensor.transpose(p)`."""

from __future__ import annotations

import math

from graphport.ir import Shape

Layout = tuple[int, ...]
# A node's frame is the axes of its tensor of the highest rank. This gives, for each axis of one of its tensors, the
# axes of the frame that make it up.
Groups = tuple[tuple[int, ...], ...]

RELABELING = 1  # the cost of moving only axes of size 1
_TYPICAL_SIZE = 32  # of a dimension that is not known


def plain(rank: int) -> Layout:
    return tuple(range(rank))


def is_plain(layout: Layout) -> bool:
    return layout == plain(len(layout))


def permuted(perm: Layout, layout: Layout) -> Layout:
    """The one permutation that does `perm` and then `layout`."""
    return tuple(perm[axis] for axis in layout)


def inverse(perm: Layout) -> Layout:
    return tuple(map(perm.index, range(len(perm))))


def project(groups: Groups, layout: Layout) -> Layout | None:
    """A tensor's layout when the frame is in `layout`; None if that would tear one of its axes apart."""
    order = tuple(sorted(range(len(groups)), key=lambda axis: layout.index(groups[axis][0])))
    parts = [part for axis in order for part in groups[axis]]
    return order if parts == [axis for axis in layout if axis in parts] else None


def lift(groups: Groups, order: Layout, rank: int) -> Layout:
    """A layout of the frame that puts a tensor in layout `order`."""
    parts = [part for axis in order for part in groups[axis]]
    following = iter(parts)
    return tuple(next(following) if axis in parts else axis for axis in range(rank))


def effort(shape: Shape, source: Layout, target: Layout) -> int:
    """The elements that are copied in going from one layout to another."""
    if source == target:
        return 0
    stored_before = [axis for axis in source if shape[axis] != 1]
    stored_after = [axis for axis in target if shape[axis] != 1]
    return RELABELING if stored_before == stored_after else typical_size(shape)


def typical_size(shape: Shape) -> int:
    return math.prod(dim if isinstance(dim, int) else _TYPICAL_SIZE for dim in shape)
