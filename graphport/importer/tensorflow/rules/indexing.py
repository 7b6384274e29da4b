"""Gathers, scatters and the other ops that take indices."""

from collections.abc import Sequence

import numpy as np

from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor, any_of, arange, concat, constant, full, op, vector, where, zero, zeros
from graphport.ir.values import SMALL
from graphport.maths.axes import align_front, along, index, scalar
from graphport.maths.rows import inverse_permutation


@tf_rule("Gather")
def gather(x: Tensor, indices: Tensor) -> Tensor:
    return op.Gather(x, indices)


@tf_rule("GatherV2")
def gather_v2(x: Tensor, indices: Tensor, axis: Tensor, *, batch_dims: int) -> list[Tensor]:
    batch = batch_dims + indices.rank if batch_dims < 0 else batch_dims

    def take(axis: int) -> Tensor:
        if not batch:
            return op.Gather(x, indices, axis=axis)
        axis = max(axis, batch)
        y = op.GatherND(x.moveaxis(axis, batch), indices.unsqueeze(-1), batch_dims=batch)
        end = indices.rank + axis - batch  # of the axes that lay between the batch and `axis`
        return y.transpose([*range(batch), *range(indices.rank, end), *range(batch, indices.rank), *range(end, y.rank)])

    return along(axis, x, take)


@tf_rule("GatherNd")
def gather_nd(x: Tensor, indices: Tensor, *, bad_indices_policy: str) -> Tensor:
    if indices.dim(-1).const == 0:
        return x.expand(indices.dims(0, -1), x.dims())
    if bad_indices_policy != "IGNORE":
        return op.GatherND(x, indices)
    valid = _in_range(indices, x)
    y = op.GatherND(x, where(valid.unsqueeze(-1), indices, 0))
    return where(align_front(valid, y), y, zero(x.dtype))


def _in_range(indices: Tensor, x: Tensor) -> Tensor:
    inside = (indices >= 0) & (index(indices) < x.dims()[: indices.dim(-1)])
    return ~any_of(~inside, indices.rank - 1)


_REDUCTIONS = {"Update": None, "Add": "add", "Sub": "add", "Max": "max", "Min": "min"}


@tf_rule(*(f"TensorScatter{how}" for how in _REDUCTIONS))
def tensor_scatter(x: Tensor, indices: Tensor, updates: Tensor, *, op_name: str, bad_indices_policy: str) -> Tensor:
    how = op_name.removeprefix("TensorScatter")
    if len(indices.known_shape or ()) == 1:  # each element is then an index of its own
        indices = indices[:, None]
    if bad_indices_policy == "IGNORE":
        valid = _in_range(indices, x).reshape(-1)
        depth = indices.dim(-1)
        updates = op.Compress(updates.reshape(valid.size(), x.dims()[depth:]), valid, axis=0)
        indices = op.Compress(indices.reshape(valid.size(), depth), valid, axis=0)
    return op.ScatterND(x, indices, -updates if how == "Sub" else updates, reduction=_REDUCTIONS[how])


@tf_rule("ScatterNd")
def scatter_nd(indices: Tensor, updates: Tensor, shape: Tensor, *, bad_indices_policy: str) -> Tensor:
    return scatter_nd_add(zeros(shape, updates.dtype), indices, updates, bad_indices_policy=bad_indices_policy)


@tf_rule("ScatterNdNonAliasingAdd")
def scatter_nd_add(x: Tensor, indices: Tensor, updates: Tensor, *, bad_indices_policy: str) -> Tensor:
    return tensor_scatter(x, indices, updates, op_name="TensorScatterAdd", bad_indices_policy=bad_indices_policy)


@tf_rule("InplaceUpdate", "InplaceAdd", "InplaceSub")
def inplace(x: Tensor, rows: Tensor, updates: Tensor, *, op_name: str) -> Tensor:
    rows = (index(rows) % x.dim(0))[:, None]
    return tensor_scatter(x, rows, updates, op_name=op_name.replace("Inplace", "TensorScatter"), bad_indices_policy="")


@tf_rule("OneHot")
def one_hot(indices: Tensor, depth: Tensor, on: Tensor, off: Tensor, *, axis: int) -> Tensor:
    """Not ONNX's OneHot, in which a negative index counts from the end rather than matching nothing."""
    classes = arange(scalar(depth))
    if axis != -1:
        classes = classes.unsqueeze(range(1, indices.rank - axis + 1))
    hot = index(indices).unsqueeze(axis).eq(classes)
    return hot.astype(on.dtype) if on.dtype.kind != "O" and on.const == 1 and off.const == 0 else where(hot, on, off)


@tf_rule("Where")
def where_true(x: Tensor) -> Tensor:
    if x.const is not None:
        return constant(np.argwhere(x.const))
    return op.NonZero(x.astype(bool)).transpose(1, 0)


@tf_rule("InvertPermutation")
def invert_permutation(x: Tensor) -> Tensor:
    if x.const is not None:
        return constant(np.argsort(x.const), x.dtype)
    return inverse_permutation(index(x)).astype(x.dtype)


@tf_rule("UnravelIndex")
def unravel_index(indices: Tensor, sizes: Tensor) -> Tensor:
    later = arange(sizes.size())[:, None] < arange(sizes.size())
    strides, sizes = (v.unsqueeze(range(1, indices.rank + 1)) for v in (where(later, sizes, 1).prod(1), sizes))
    return indices / strides % sizes


@tf_rule("DynamicPartition")
def dynamic_partition(x: Tensor, partitions: Tensor, *, num_partitions: int) -> list[Tensor]:
    rows = flatten_front(x, partitions)
    flat = partitions.reshape(-1)
    return [op.Compress(rows, flat.eq(k), axis=0) for k in range(num_partitions)]


@tf_rule("DynamicStitch", "ParallelDynamicStitch")
def dynamic_stitch(indices: Sequence[Tensor], data: Sequence[Tensor]) -> Tensor:
    places = vector(indices)
    rows = concat([flatten_front(x, i) for x, i in zip(data, indices)])
    # Of equal indices the last wins. Those that never occur take a row of zeros from the end.
    rows = concat([rows, zeros([1, rows.dims(1)], rows.dtype)])
    count = vector(places, -1).max() + 1
    if places.const is not None and count.const <= SMALL:  # the shape arithmetic in gradients, which must fold
        sources = np.full(count.const, -1)
        np.maximum.at(sources, places.const, np.arange(places.const.size))
        return rows[sources]
    return rows[op.ScatterElements(full(count, -1, np.int64), places, arange(places.size()), reduction="max")]


def flatten_front(x: Tensor, like: Tensor) -> Tensor:
    """Merge the leading axes of `x`, which are those of `like`, into one."""
    return x.reshape(like.size(), x.dims(like.rank))
