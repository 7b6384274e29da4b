"""Gathering, scattering, sorting and searching."""

from __future__ import annotations

import numpy as np

from graphport.exporter.tensorflow.ops import emit, tf
from graphport.exporter.tensorflow.registry import composite, primitive
from graphport.ir import Tensor, arange, concat, constant, dims, full, loop, op, values, vector, where

_SCATTERS = {
    "none": "TensorScatterUpdate",
    "add": "TensorScatterAdd",
    "max": "TensorScatterMax",
    "min": "TensorScatterMin",
}
_ON_BOOLS = {"add": "max", "mul": "min"}


def from_the_front(indices: Tensor, length: Tensor) -> Tensor:
    """TensorFlow takes no negative indices."""
    if indices.known is not None and (indices.known >= 0).all():
        return indices
    return where(indices < 0, indices + length.astype(indices.dtype), indices)


@primitive("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis if x.known_shape is None else axis % x.rank
    return tf.GatherV2(x, from_the_front(indices, _length(x, axis)), axis)


def _length(x: Tensor, axis: int) -> Tensor:
    """`x.dim(axis)` without a Gather, which the rule for Gather cannot use."""
    return x.dims(axis, axis + 1 or None).reshape()


@composite("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return tf.GatherV2(x.reshape(-1), _element_offsets(x, indices, axis), 0)


@composite("ScatterElements")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    offsets = _element_offsets(x, indices, axis).reshape(-1)
    return scatter_rows(x.reshape(-1), offsets, updates.reshape(-1), reduction).reshape(x.dims())


def _element_offsets(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Where in the flattened `x` the elements lie that `indices` name along `axis`."""
    axis %= x.rank
    offsets = from_the_front(indices.astype(np.int64), x.dim(axis)) * x.dims(axis + 1).prod()
    for other in range(x.rank):
        if other != axis:
            steps = arange(indices.dim(other)) * x.dims(other + 1).prod()
            offsets = offsets + steps.unsqueeze(range(1, x.rank - other))
    return offsets


@composite("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    rows, offsets = _rows(x, indices, batch_dims)
    return tf.GatherV2(rows, offsets, 0)


@composite("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    rows, offsets = _rows(x, indices, 0)
    updates = updates.reshape(offsets.size(), rows.dims(1))
    return scatter_rows(rows, offsets.reshape(-1), updates, reduction).reshape(x.dims())


def _rows(x: Tensor, indices: Tensor, batch_dims: int) -> tuple[Tensor, Tensor]:
    """`x` with the axes that the index tuples span joined into one, and each tuple's place along that axis."""
    end = indices.dim(-1) + batch_dims
    spanned = x.dims()[batch_dims:end]
    strides = tf.Cumprod(spanned, 0, exclusive=True, reverse=True).assume(spanned.known_shape)
    offsets = (from_the_front(indices.astype(np.int64), spanned) * strides).sum(-1)
    if batch_dims:
        batches = arange(x.dims(0, batch_dims).prod()) * spanned.prod()
        offsets = offsets + batches.reshape(x.dims(0, batch_dims), [1] * (indices.rank - 1 - batch_dims))
    return x.reshape(x.dims()[:end].prod(), x.dims()[end:]), offsets


def scatter_rows(x: Tensor, places: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    """Combine `updates[i]` with `x[places[i]]`."""
    if x.dtype == np.bool_:
        reduction = _ON_BOOLS.get(reduction, reduction)
    if reduction == "mul":
        return x * tf.UnsortedSegmentProd(updates, places, x.dim(0)).assume(x.known_shape)
    if reduction == "mean":
        counts = scatter_rows(full(x.dims(), 1, x.dtype), places, full(updates.dims(), 1, x.dtype), "add")
        return scatter_rows(x, places, updates, "add") / counts
    if x.known_shape is None or not dims.static_size(x.shape[1:]):  # TensorFlow refuses to write rows that are empty
        count = places.size() * op.Min(x.size(), 1)
        places = places[:count]
        updates = updates[:count]
    return emit(_SCATTERS[reduction], x, places.unsqueeze(1), updates).assume(x.known_shape)


@composite("TensorScatter")
def tensor_scatter(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    axis %= cache.rank
    places = arange(update.dim(axis)).unsqueeze(range(1, cache.rank - axis))
    if starts is not None:
        places = places + starts.unsqueeze(range(1, cache.rank))
    places = places % cache.dim(axis) if mode == "circular" else places
    return op.ScatterElements(cache, places.expand(update.dims()), update, axis=axis)


@composite("OneHot")
def one_hot(indices: Tensor, depth: Tensor, pair: Tensor, *, axis: int = -1) -> Tensor:
    depth = depth.reshape().astype(np.int64)
    axis = axis if axis == -1 else axis % (indices.rank + 1)
    return tf.OneHot(from_the_front(indices.astype(np.int64), depth), depth, pair[1], pair[0], axis=axis)


@composite("NonZero")
def non_zero(x: Tensor) -> Tensor:
    mask = ~x.eq(b"") if x.dtype == values.STRING else x.astype(bool)
    if x.known_shape is None:
        return op.Transpose(tf.Where(mask).assume([None, None]), perm=[1, 0])
    found = true_positions(mask.reshape(-1))
    strides = vector([x.dims(axis + 1).prod() for axis in range(x.rank)])
    return found / op.Max(strides, 1).unsqueeze(1) % op.Max(x.dims(), 1).unsqueeze(1)


def true_positions(mask: Tensor) -> Tensor:
    return tf.Where(mask).assume([None, 1]).squeeze(1)


@composite("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
    return tf.GatherV2(x, true_positions(condition[: x.dim(axis)]), axis)


@composite("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    flat = x.reshape(x.dims(0, 2), x.dims(2).prod())
    flat = tf.ReverseSequence(flat, lengths, seq_dim=time_axis, batch_dim=batch_axis).assume(flat.shape)
    return flat.reshape(x.dims())


@composite("TopK")
def top_k(x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1) -> tuple[Tensor, Tensor]:
    def flipped(y: Tensor) -> Tensor:
        return y if largest else -y if values.is_float(y.dtype) else ~y

    moved = x if axis == -1 else x.moveaxis(axis, -1)
    shape = None if moved.known_shape is None else [*moved.shape[:-1], None]
    best, places = (y.assume(shape) for y in tf.TopKV2(flipped(moved), k.reshape()))
    best = flipped(best)
    places = places.astype(np.int64)
    return (best, places) if axis == -1 else (best.moveaxis(-1, axis), places.moveaxis(-1, axis))


@composite("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> list[Tensor]:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis % x.rank)
    shape = [None if i == axis else dim for i, dim in enumerate(x.shape)]
    found, inverse = tf.UniqueV2(x, [axis], out_idx=np.int64)
    found = found.assume(shape)
    inverse = inverse.assume([x.shape[axis]])
    if sorted:
        rows = _sort_keys(found.moveaxis(axis, 0))
        order = _sorting_order(rows.reshape(rows.dim(0), rows.dims(1).prod()))
        inverse = scatter_rows(order, order, arange(order.size()))[inverse]
    count = found.dim(axis)
    length = x.dim(axis)
    first = scatter_rows(full(count, length, np.int64), inverse, arange(length), "min")
    counts = scatter_rows(full(count, 0, np.int64), inverse, full(length, 1, np.int64), "add")
    return [op.Gather(x, first, axis=axis), first, inverse, counts]  # unlike UniqueV2, Gather has a gradient


def _sort_keys(x: Tensor) -> Tensor:
    """Numbers in the order of `x`. A string becomes its padded bytes, then its length, along a further axis."""
    if x.dtype != values.STRING:
        return x.astype(np.uint8) if x.dtype == np.bool_ else x
    lengths = tf.StringLength(x).assume(x.shape)
    codes = tf.DecodePaddedRaw(x, op.Max(lengths.max(), 1), out_type=np.uint8).assume([*x.shape, None])
    return concat([codes.astype(np.int32), lengths.unsqueeze(-1)], -1)


def _sorting_order(rows: Tensor) -> Tensor:
    """Of a matrix's rows, lexicographically: a stable sort by each column, from the last to the first."""
    count = vector(rows.dim(0))

    def by_column(i: Tensor, order: Tensor) -> tuple[None, list[Tensor], list[Tensor]]:
        return None, [order[op.TopK(rows[:, -1 - i][order], count, largest=0)[1]]], []

    start = arange(rows.dim(0))
    return by_column(constant(0), start)[1][0] if rows.shape[1] == 1 else loop(by_column, [start], trips=rows.dim(1))[0]
