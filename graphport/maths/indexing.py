"""Gathers, scatters and the other ops that take indices.

As in ONNX, a negative index counts from the end. A format that forbids them guards its indices with `checks`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from graphport.ir import Tensor, any_of, arange, concat, constant, full, op, vector, where, zero, zeros
from graphport.ir.values import SMALL
from graphport.maths.axes import align_front, along_axis, flatten_front, index, places_along, scalar, strides_of
from graphport.maths.rows import inverse_permutation

Combination = Literal["update", "add", "sub", "mul", "max", "min"]  # how a scatter joins an update to what is there


def gather(x: Tensor, indices: Tensor, axis: int = 0, batch_dims: int = 0) -> Tensor:
    """Slices along `axis`, counted from the front. `x` and `indices` share their first `batch_dims` axes."""
    if batch_dims < 0:
        batch_dims += indices.rank
    if batch_dims == 0:
        return op.Gather(x, indices, axis=axis)
    axis = max(axis, batch_dims)
    y = op.GatherND(x.moveaxis(axis, batch_dims), indices.unsqueeze(-1), batch_dims=batch_dims)
    end = indices.rank + axis - batch_dims
    chosen = range(batch_dims, indices.rank)
    skipped = range(indices.rank, end)  # the axes that lay between the batch and `axis`
    return y.transpose([*range(batch_dims), *skipped, *chosen, *range(end, y.rank)])


def gather_nd(x: Tensor, indices: Tensor) -> Tensor:
    """The slices whose coordinates lie along the last axis of `indices`."""
    if indices.dim(-1).const == 0:
        return x.expand(indices.dims(0, -1), x.dims())
    return op.GatherND(x, indices)


def gather_nd_or_zero(x: Tensor, indices: Tensor) -> Tensor:
    """As `gather_nd`, with zeros for coordinates that are negative or too large."""
    if indices.dim(-1).const == 0:
        return gather_nd(x, indices)
    valid = _is_inside(indices, x)
    y = gather_nd(x, where(valid.unsqueeze(-1), indices, 0))
    return where(align_front(valid, y), y, zero(x.dtype))


def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, how: Combination = "update") -> Tensor:
    """`x` with updates at the coordinates that lie along the last axis of `indices`."""
    if how == "update":
        return op.ScatterND(x, indices, updates)
    if how == "sub":
        return op.ScatterND(x, indices, -updates, reduction="add")
    return op.ScatterND(x, indices, updates, reduction=how)


def scatter_nd_inside(x: Tensor, indices: Tensor, updates: Tensor, how: Combination = "update") -> Tensor:
    """As `scatter_nd`, without the updates whose coordinates are negative or too large."""
    valid = _is_inside(indices, x).reshape(-1)
    depth = indices.dim(-1)
    updates = op.Compress(updates.reshape(valid.size(), x.dims()[depth:]), valid, axis=0)
    indices = op.Compress(indices.reshape(valid.size(), depth), valid, axis=0)
    return scatter_nd(x, indices, updates, how)


def scatter_rows(x: Tensor, rows: Tensor, updates: Tensor, how: Combination = "update") -> Tensor:
    """`x` with updates to these places along its first axis. The updates broadcast."""
    rows = index(rows)
    updates = updates.expand(rows.dims(), x.dims(1))
    return scatter_nd(x, rows.unsqueeze(-1), updates, how)


def _is_inside(indices: Tensor, x: Tensor) -> Tensor:
    inside = (indices >= 0) & (index(indices) < x.dims()[: indices.dim(-1)])
    return ~any_of(~inside, indices.rank - 1)


def one_hot(indices: Tensor, depth: Tensor, on: Tensor, off: Tensor, axis: int = -1) -> Tensor:
    """A negative index matches nothing here, whereas ONNX's OneHot would count from the end."""
    classes = arange(scalar(depth))
    if axis != -1:
        classes = classes.unsqueeze(range(1, indices.rank - axis + 1))
    hot = index(indices).unsqueeze(axis).eq(classes)
    if on.dtype != object and on.const == 1 and off.const == 0:
        return hot.astype(on.dtype)
    return where(hot, on, off)


def argwhere(x: Tensor) -> Tensor:
    """A row of coordinates for each element that is not zero."""
    if x.const is not None:
        return constant(np.argwhere(x.const))
    return op.NonZero(x.astype(bool)).transpose(1, 0)


def invert_permutation(order: Tensor) -> Tensor:
    if order.const is not None:
        return constant(np.argsort(order.const), order.dtype)
    return inverse_permutation(index(order)).astype(order.dtype)


def unravel_index(indices: Tensor, sizes: Tensor) -> Tensor:
    """The coordinates of flat indices, along a new first axis."""
    spread = range(1, indices.rank + 1)
    return indices / strides_of(sizes).unsqueeze(spread) % sizes.unsqueeze(spread)


def cache_places(cache: Tensor, update: Tensor, starts: Tensor | None, axis: int, mode: str) -> Tensor:
    """Where along `axis` of the cache a TensorScatter puts each element of the update."""
    places = places_along(update, axis)
    if starts is not None:
        places = places + along_axis(starts, cache, 0)
    if mode == "circular":
        places = places % cache.dim(axis)
    return places.expand(update.dims())


def partition(x: Tensor, parts: Tensor, count: int) -> list[Tensor]:
    """The slices of `x` that belong to each part. `parts` has the leading axes of `x`."""
    rows = flatten_front(x, parts)
    flat = parts.reshape(-1)
    return [op.Compress(rows, flat.eq(part), axis=0) for part in range(count)]


def stitch(indices: Sequence[Tensor], pieces: Sequence[Tensor]) -> Tensor:
    """One tensor with each slice of the pieces at its index. Of equal indices the last wins, and gaps are zeros."""
    places = vector(indices)
    rows = concat([flatten_front(piece, like) for piece, like in zip(pieces, indices)])
    rows = concat([rows, zeros([1, rows.dims(1)], rows.dtype)])  # what the source -1 reads
    count = vector(places, -1).max() + 1
    if places.const is not None and count.const is not None and count.const <= SMALL:
        # This is the shape arithmetic in gradients, which must fold.
        known = np.full(count.const, -1)
        np.maximum.at(known, places.const, np.arange(places.const.size))
        return rows[known]
    sources = op.ScatterElements(full(count, -1, np.int64), places, arange(places.size()), reduction="max")
    return rows[sources]
