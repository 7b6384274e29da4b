"""Gathers and scatters. An index may repeat in any of them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from graphport.autodiff.factors import others_in_group
from graphport.autodiff.registry import Gradients, gradient
from graphport.ir import Tensor, concat, full, ones_like, op, vector, where, zeros_like
from graphport.maths.axes import Size, numbered, places_along
from graphport.maths.indexing import cache_places


def scatter_add(g: Tensor, indices: Tensor, axis: int, size: Size) -> Tensor:
    """The gradient of `Gather(x, indices, axis)` for an x that is `size` long on that axis."""
    axis = axis % (g.rank - indices.rank + 1)
    count = indices.rank
    # ScatterND adds whole rows at the speed of memory; ScatterElements is 20 times slower.
    rows = g.transpose(*range(axis, axis + count), *range(axis), *range(axis + count, g.rank))
    total = full([size, rows.dims(count)], 0, g.dtype)
    return op.ScatterND(total, indices.unsqueeze(-1), rows, reduction="add").moveaxis(0, axis)


def scatter_back(g: Tensor, x: Tensor, move: Callable[[Tensor], Tensor]) -> Tensor:
    """The gradient of any op that only copies elements of x: `move` applies it to their positions."""
    sources = move(numbered(x.dims())).reshape(-1)
    return op.ScatterElements(full(x.size(), 0, g.dtype), sources, g.reshape(-1), reduction="add").reshape(x.dims())


@gradient("Gather")
def gather(g: Tensor, out: Tensor, x: Tensor, indices: Tensor, *, axis: int = 0) -> Gradients:
    if x.known_shape is None or indices.known_shape is None:
        return (scatter_back(g, x, lambda positions: op.Gather(positions, indices, axis=axis)),)
    if indices.const is not None and indices.rank == 0:
        at = int(indices.const)
        size = x.dim(axis)
        before: list[Size] = [0] * x.rank
        after: list[Size] = [0] * x.rank
        before[axis] = at if at >= 0 else size + at
        after[axis] = size - at - 1 if at >= 0 else -at - 1
        return (op.Pad(g.unsqueeze(axis), vector(before, after)),)
    return (scatter_add(g, indices, axis, x.dim(axis)),)


@gradient("GatherElements")
def gather_elements(g: Tensor, out: Tensor, x: Tensor, indices: Tensor, *, axis: int = 0) -> Gradients:
    return (op.ScatterElements(zeros_like(x), indices, g, axis=axis, reduction="add"),)


@gradient("GatherND")
def gather_nd(g: Tensor, out: Tensor, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Gradients:
    # ScatterND has no batch axes, so their positions become part of each index.
    batch = [places_along(indices, axis) for axis in range(batch_dims)]
    columns = [positions.expand(indices.dims(0, -1), 1) for positions in batch]
    whole = concat([*columns, indices.astype(np.int64)], -1)
    return (op.ScatterND(zeros_like(x), whole, g, reduction="add"),)


@gradient("TopK", several=True)
def top_k(gs: list[Tensor], outs: list[Tensor], x: Tensor, k: Tensor, *, axis: int = -1) -> Gradients:
    return (op.ScatterElements(zeros_like(x), outs[1], gs[0], axis=axis),)


@gradient("Compress")
def compress(g: Tensor, out: Tensor, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Gradients:
    return (_picked(g, x, op.NonZero(condition).reshape(-1), axis),)


@gradient("Unique")
def unique(g: Tensor, out: Tensor, x: Tensor, *, axis: int | None = None, sorted: int = 1) -> Gradients:
    return (_picked(g, x, op.Unique(x, axis=axis, sorted=sorted, outputs=2)[1].assume([None]), axis),)


@gradient("ScatterElements")
def scatter_elements(
    g: Tensor, out: Tensor, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Gradients:
    def put(data: Tensor, new: Tensor, how: str) -> Tensor:
        return op.ScatterElements(data, indices, new, axis=axis, reduction=how)

    def take(data: Tensor) -> Tensor:
        return op.GatherElements(data, indices, axis=axis)

    dx, dupdates = _scattered(g, out, x, updates, reduction, put, take)
    if reduction == "none":
        order = numbered(indices.dims())
        last_writers = put(full(x.dims(), 0, np.int64), order, "none")
        dupdates = where(take(last_writers).eq(order), dupdates, 0)
    return dx, None, dupdates


@gradient("ScatterND")
def scatter_nd(
    g: Tensor, out: Tensor, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Gradients:
    def put(data: Tensor, new: Tensor, how: str) -> Tensor:
        return op.ScatterND(data, indices, new, reduction=how)

    def take(data: Tensor) -> Tensor:
        return op.GatherND(data, indices)

    dx, dupdates = _scattered(g, out, x, updates, reduction, put, take)
    if reduction == "none" and any(dim != 1 for dim in indices.shape[:-1]):
        order = numbered(indices.dims(0, -1))
        last_writers = put(full(x.dims()[: indices.dim(-1)], 0, np.int64), order, "none")
        stays = take(last_writers).eq(order)
        dupdates = where(stays.unsqueeze(range(indices.rank - 1, updates.rank)), dupdates, 0)
    return dx, None, dupdates


@gradient("TensorScatter")
def tensor_scatter(
    g: Tensor,
    out: Tensor,
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Gradients:
    dcache = op.TensorScatter(g, zeros_like(update), starts, axis=axis, mode=mode)
    return dcache, op.GatherElements(g, cache_places(cache, update, starts, axis, mode), axis=axis)


def _scattered(
    g: Tensor,
    out: Tensor,
    x: Tensor,
    updates: Tensor,
    reduction: str,
    put: Callable[[Tensor, Tensor, str], Tensor],
    take: Callable[[Tensor], Tensor],
) -> tuple[Tensor, Tensor]:
    """The gradients for a scatter's data and updates. The caller clears updates that others overwrite."""
    if reduction == "none":
        return put(g, zeros_like(updates), "none"), take(g)
    if reduction == "add":
        return g, take(g)
    if reduction == "mul":
        cells = take(numbered(x.dims()))
        return g * put(ones_like(x), updates, "mul"), take(g * x) * others_in_group(updates, cells)
    # Those that count towards a mean, or that tie for a maximum or minimum, share its gradient.
    if reduction == "mean":
        x_counts = ones_like(x)
        update_counts = ones_like(updates)
    else:
        x_counts = x.eq(out).astype(g.dtype)
        update_counts = updates.eq(take(out)).astype(g.dtype)
    share = g / put(x_counts, update_counts, "add")
    return share * x_counts, take(share) * update_counts


def _picked(g: Tensor, x: Tensor, indices: Tensor, axis: int | None) -> Tensor:
    """The gradient of picking `indices` along an axis, or out of all elements."""
    if axis is None:
        return scatter_add(g.assume([None]), indices, 0, x.size()).reshape(x.dims())
    return scatter_add(g.assume([None] * x.rank), indices, axis, x.dim(axis))
