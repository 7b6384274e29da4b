"""Gathering, scattering, sorting and searching."""

from __future__ import annotations

import numpy as np

from graphport.exporter.tensorflow.ops import emit, tf
from graphport.exporter.tensorflow.registry import early_rule, rule
from graphport.ir import Tensor, concat, dims, op, values
from graphport.passes.decompose.indexing import (
    from_the_front,
    length_of,
    ranks_of,
    unique_results,
    valid_indices,
    with_scattered_nans,
)

_SCATTERS = {
    "none": "TensorScatterUpdate",
    "add": "TensorScatterAdd",
    "max": "TensorScatterMax",
    "min": "TensorScatterMin",
}


@rule("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    if x.known_shape is not None:
        axis %= x.rank
    return tf.GatherV2(x, from_the_front(indices, length_of(x, axis)), axis)


@rule("ScatterND")
def scatter_rows(x: Tensor, column: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    if reduction == "mul":  # whose op would skip a negative index
        rows = valid_indices(column.squeeze(1), x.dim(0))
        return x * tf.UnsortedSegmentProd(updates, rows, x.dim(0)).assume(x.known_shape)
    places = from_the_front(column, x.dim(0))
    if x.known_shape is None or not dims.static_size(x.shape[1:]):  # TensorFlow refuses to write rows that are empty
        count = places.size() * op.Min(x.size(), 1)
        y = emit(_SCATTERS[reduction], x, places[:count], updates[:count])
    else:
        y = emit(_SCATTERS[reduction], x, places, updates)
    y.assume(x.known_shape)
    return with_scattered_nans(y, x, column, updates) if reduction in ("max", "min") else y


@early_rule("OneHot")
def one_hot(indices: Tensor, depth: Tensor, off_and_on: Tensor, *, axis: int = -1) -> Tensor:
    depth = depth.reshape().astype(np.int64)
    if axis != -1:
        axis %= indices.rank + 1
    classes = from_the_front(indices.astype(np.int64), depth)
    return tf.OneHot(classes, depth, off_and_on[1], off_and_on[0], axis=axis)


@rule("NonZero")
def non_zero(flags: Tensor) -> Tensor:
    rank = None if flags.known_shape is None else flags.rank
    return tf.Where(flags).assume([None, rank]).transpose()


@early_rule("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    flat = x.reshape(x.dims(0, 2), x.dims(2).prod())
    reversed_flat = tf.ReverseSequence(flat, lengths, seq_dim=time_axis, batch_dim=batch_axis).assume(flat.shape)
    return reversed_flat.reshape(x.dims())


@rule("TopK", ignores=["axis", "sorted"])
def top_k(x: Tensor, k: Tensor) -> list[Tensor]:
    best, places = tf.TopKV2(x, k.reshape())
    shape = None if x.known_shape is None else [*x.shape[:-1], None]
    return [best, places.assume(shape).astype(np.int64)]


@early_rule("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> list[Tensor]:
    if axis is None:
        x = x.reshape(-1)
        axis = 0
    axis %= x.rank
    found, inverse = tf.UniqueV2(x, [axis], out_idx=np.int64)
    found.assume([*x.shape[:axis], None, *x.shape[axis + 1 :]])
    inverse.assume([x.shape[axis]])
    if sorted:
        inverse = ranks_of(_sort_keys(found.moveaxis(axis, 0)))[inverse]
    return unique_results(x, axis, inverse, found.dim(axis))  # by a Gather, since UniqueV2 has no gradient


def _sort_keys(x: Tensor) -> Tensor:
    """Numbers in the order of `x`. A string becomes its padded bytes, then its length, along a further axis."""
    if x.dtype != values.STRING:
        return x
    lengths = tf.StringLength(x).assume(x.shape)
    codes = tf.DecodePaddedRaw(x, op.Max(lengths.max(), 1), out_type=np.uint8).assume([*x.shape, None])
    return concat([codes.astype(np.int32), lengths.unsqueeze(-1)], -1)
