"""Sparse tensors, as indices [count, rank], values [count] and a dense shape; and the sets that they hold."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphport.errors import InvalidModel
from graphport.importer.tensorflow.registry import Static, tf_rule
from graphport.ir import Tensor, arange, concat, full, op, vector, where
from graphport.maths.axes import index, length, ranked
from graphport.maths.complex import adjoint, conj
from graphport.maths.rows import (
    Rows,
    distinct,
    inverse_permutation,
    positions,
    stable_order,
    totals,
)

Sparse = tuple[Tensor, Tensor, Tensor]


@tf_rule("SparseToDense")
def to_dense(indices: Tensor, shape: Tensor, values: Tensor, default: Tensor) -> Tensor:
    cells = _ravel(index(indices).reshape(-1, shape.size()), shape)
    blank = default.reshape().expand(index(shape).prod())
    return op.ScatterElements(blank, cells, values.expand(cells.dims())).reshape(shape)


@tf_rule("SparseTensorDenseAdd")
def dense_add(indices: Tensor, values: Tensor, shape: Tensor, x: Tensor) -> Tensor:
    return op.ScatterElements(x.reshape(-1), _ravel(indices, x.dims()), values, reduction="add").reshape(x.dims())


@tf_rule("SparseTensorDenseMatMul")
def dense_matmul(indices: Tensor, values: Tensor, shape: Tensor, x: Tensor, *, adjoint_a: bool, adjoint_b: bool) -> Any:
    x = adjoint(ranked(x, 2)) if adjoint_b else ranked(x, 2)
    row, inner = (1, 0) if adjoint_a else (0, 1)
    products = (conj(values) if adjoint_a else values)[:, None] * x[indices[:, inner]]
    rows = indices[:, row, None].expand(products.dims())
    return op.ScatterElements(full([shape[row], x.dim(1)], 0, x.dtype), rows, products, reduction="add")


@tf_rule("SparseDenseCwiseAdd", "SparseDenseCwiseMul", "SparseDenseCwiseDiv")
def with_dense(indices: Tensor, values: Tensor, shape: Tensor, x: Tensor, *, op_name: str) -> Tensor:
    own = indices[:, -x.rank :] if x.rank else indices[:, :0]
    return getattr(op, op_name[-3:])(values, x.reshape(-1)[_ravel(op.Min(own, x.dims() - 1), x.dims())])


@tf_rule("SparseReshape")
def reshape(indices: Tensor, shape: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    wanted = where(wanted < 0, shape.prod() / op.Max(abs(wanted.prod()), 1), wanted)
    return _unravel(_ravel(indices, shape), wanted), wanted


@tf_rule("SparseReorder")
def reorder(indices: Tensor, values: Tensor, shape: Tensor | None = None) -> tuple[Tensor, Tensor]:
    order = stable_order(distinct(ranked(indices, 2))[1])
    return indices[order], values[order]


@tf_rule("SparseFillEmptyRows")
def fill_empty_rows(indices: Tensor, values: Tensor, shape: Tensor, default: Tensor) -> tuple[Tensor, ...]:
    indices = ranked(indices, 2)
    is_empty = Rows.from_ids(indices[:, 0], shape[0]).lengths.eq(0)
    added = positions(is_empty)[:, None] * arange(indices.dim(1)).eq(0).astype(np.int64)
    filled = concat([indices, added])
    count = indices.dim(0)
    order = stable_order(filled[:, 0])
    values = concat([values, default.expand(added.dim(0))])
    return filled[order], values[order], is_empty, inverse_permutation(order)[:count]


@tf_rule("RaggedFillEmptyRows")
def fill_empty_ragged_rows(ids: Tensor, values: Tensor, count: Tensor, default: Tensor) -> tuple[Tensor, ...]:
    indices, *rest = fill_empty_rows(ids[:, None], values, vector(count), default)
    return indices[:, 0], *rest


@tf_rule("SparseFillEmptyRowsGrad", "RaggedFillEmptyRowsGrad")
def fill_empty_rows_grad(places: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    return g[places], op.ScatterElements(g, places, full(places.dims(), 0, g.dtype)).sum()


@tf_rule("SparseConcat")
def concatenate(
    indices: Sequence[Tensor], values: Sequence[Tensor], shapes: Sequence[Tensor], *, concat_dim: int
) -> Sparse:
    rank = shapes[0].size()
    is_along = arange(rank).eq(concat_dim % rank)
    shifted = []
    offset = shapes[0] * 0
    for part, shape in zip(indices, shapes):
        shifted.append(part + offset)
        offset += where(is_along, shape, 0)
    return *reorder(concat(shifted), concat(values)), where(is_along, offset, shapes[0])


@tf_rule("SparseSlice")
def cut(indices: Tensor, values: Tensor, shape: Tensor, start: Tensor, size: Tensor) -> Sparse:
    indices = indices - start
    kept = positions(((indices < 0) | (indices >= size)).astype(np.int64).sum(1).eq(0))
    return indices[kept], values[kept], op.Max(op.Min(size, shape - start), 0)


@tf_rule("SparseSplit")
def split(
    axis: Tensor, indices: Tensor, values: Tensor, shape: Tensor, *, num_split: int, wanted: frozenset[int]
) -> list[Tensor | None]:
    is_along = arange(shape.size()).eq(axis % shape.size())
    each = shape / num_split
    spare = shape % num_split

    def part(k: int) -> Sparse:
        start = each * k + op.Min(spare, k)
        size = each + (spare > k).astype(np.int64)
        return cut(indices, values, shape, where(is_along, start, 0), where(is_along, size, shape))

    parts = {k: part(k) for k in sorted({number % num_split for number in wanted})}
    return [parts[k][field] if k in parts else None for field in range(3) for k in range(num_split)]


@tf_rule("SparseAdd")
def add(a: Tensor, x: Tensor, shape: Tensor, b: Tensor, y: Tensor, other_shape: Tensor, threshold: Tensor) -> Sparse:
    indices, places = distinct(ranked(concat([a, b]), 2))
    sums = totals(concat([x, y]), places, indices.dim(0))
    # The threshold applies only where both have an entry.
    kept = positions(Rows.from_ids(places, indices.dim(0)).lengths.eq(1) | (abs(sums) >= threshold))
    return indices[kept], sums[kept], shape


@tf_rule("SparseSparseMaximum", "SparseSparseMinimum")
def extreme(a: Tensor, x: Tensor, shape: Tensor, b: Tensor, y: Tensor, other_shape: Tensor, *, op_name: str) -> Any:
    indices, places = distinct(ranked(concat([a, b]), 2))
    x = totals(x, places[: a.dim(0)], indices.dim(0))
    y = totals(y, places[a.dim(0) :], indices.dim(0))
    return indices, op.Max(x, y) if op_name.endswith("Maximum") else op.Min(x, y)


@tf_rule("SparseReduceSum", "SparseReduceMax", "SparseReduceSumSparse", "SparseReduceMaxSparse")
def reduce(
    indices: Tensor, values: Tensor, shape: Tensor, axes: Static[list[int]], *, keep_dims: bool, op_name: str
) -> Tensor | Sparse:
    """Absent entries take no part; a result with none at all is 0."""
    rank = indices.shape[1] if isinstance(ranked(indices, 2).shape[1], int) else length(shape)
    stays = np.isin(np.arange(rank), np.mod(axes, rank), invert=True)
    groups, places = distinct(indices * stays)
    results = totals(values, places, groups.dim(0)) if "Sum" in op_name else _largest(values, places, groups.dim(0))
    shape = shape * stays + ~stays
    kept = np.flatnonzero(stays | keep_dims)
    if op_name.endswith("Sparse"):
        return groups[:, kept], results, shape[kept]
    return totals(results, _ravel(groups, shape), shape.prod()).reshape(shape[kept])


@tf_rule("SparseSoftmax")
def softmax(indices: Tensor, values: Tensor, shape: Tensor) -> Tensor:
    indices, values = reorder(indices, values)
    groups, places = distinct(indices[:, :-1])
    powers = op.Exp(values - _largest(values, places, groups.dim(0))[places])
    return powers / totals(powers, places, groups.dim(0))[places]


def _largest(x: Tensor, ids: Tensor, count: Tensor) -> Tensor:
    any_of_each = op.ScatterElements(full(count, 0, x.dtype), ids, x)
    return op.ScatterElements(any_of_each, ids, x, reduction="max")


# The last axis of a tensor holds the members of a set.


@tf_rule("DenseToDenseSetOperation")
def dense_sets(a: Tensor, b: Tensor, *, set_operation: str) -> Sparse:
    return sparse_sets(*_as_sparse(a), *_as_sparse(b), set_operation=set_operation)


@tf_rule("DenseToSparseSetOperation")
def mixed_sets(a: Tensor, *b: Tensor, set_operation: str) -> Sparse:
    return sparse_sets(*_as_sparse(a), *b, set_operation=set_operation)


@tf_rule("SparseToSparseSetOperation")
def sparse_sets(a: Tensor, x: Tensor, shape: Tensor, b: Tensor, y: Tensor, *_: Tensor, set_operation: str) -> Sparse:
    found, members, places = _members(concat([a, b]), concat([x, y]))
    in_a, in_b = (Rows.from_ids(own, found.dim(0)).lengths > 0 for own in (places[: a.dim(0)], places[a.dim(0) :]))
    results = {"a-b": ~in_b, "b-a": ~in_a, "intersection": in_a & in_b, "union": in_a | in_b}
    if set_operation.lower() not in results:
        raise InvalidModel(f"its set_operation is {set_operation!r}, not one of {', '.join(results)}")
    kept = positions(results[set_operation.lower()])
    groups, numbers = distinct(found[kept])
    rows = Rows.from_ids(numbers, groups.dim(0))
    return concat([found[kept], rows.columns[:, None]], 1), members[kept], vector(shape[:-1], rows.widest)


@tf_rule("SetSize")
def set_size(indices: Tensor, values: Tensor, shape: Tensor) -> Tensor:
    groups = _members(indices, values)[0]
    outer = shape[:-1]
    return Rows.from_ids(_ravel(groups, outer), outer.prod()).lengths.astype(np.int32).reshape(outer)


def _members(indices: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The set and the value of each different member, in order; and which member each entry is."""
    alphabet, letters = distinct(ranked(values, 1))
    found, places = distinct(concat([ranked(indices, 2)[:, :-1], letters[:, None]], 1))
    return found[:, :-1], alphabet[found[:, -1]], places


def _as_sparse(x: Tensor) -> Sparse:
    return _unravel(arange(x.size()), x.dims()), x.reshape(-1), x.dims()


def _ravel(indices: Tensor, shape: Tensor) -> Tensor:
    return (index(indices) * _strides(vector(shape))).sum(1)


def _unravel(cells: Tensor, shape: Tensor) -> Tensor:
    return cells[:, None] / op.Max(_strides(shape), 1) % op.Max(shape, 1)


def _strides(shape: Tensor) -> Tensor:
    axes = arange(shape.size())
    return where(axes > axes[:, None], shape, 1).prod(1)
