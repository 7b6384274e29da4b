"""Sparse tensors in coordinate form, and the sets that they hold."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from graphport.ir import Tensor, arange, concat, full, op, vector, where
from graphport.maths.axes import index, length, ranked, strides_of
from graphport.maths.rows import Rows, distinct, inverse_permutation, positions, stable_order, totals

SetOperation = Literal["a-b", "b-a", "intersection", "union"]


class Sparse(NamedTuple):
    indices: Tensor  # int64 [count, rank]
    values: Tensor  # [count]
    shape: Tensor  # int64 [rank]

    @staticmethod
    def of_rows(values: Tensor, rows: Rows) -> Sparse:
        indices, shape = rows.sparse()
        return Sparse(indices, values, shape)

    @staticmethod
    def of_dense(x: Tensor) -> Sparse:
        """With an entry for every element."""
        return Sparse(unravel(arange(x.size()), x.dims()), x.reshape(-1), x.dims())


def to_dense(x: Sparse, default: Tensor) -> Tensor:
    """The values broadcast."""
    cells = ravel(x.indices, x.shape)
    blank = default.reshape().expand(index(x.shape).prod())
    return op.ScatterElements(blank, cells, x.values.expand(cells.dims())).reshape(x.shape)


def add_to_dense(a: Sparse, b: Tensor) -> Tensor:
    return op.ScatterElements(b.reshape(-1), ravel(a.indices, b.dims()), a.values, reduction="add").reshape(b.dims())


def matmul(a: Sparse, b: Tensor, transpose_a: bool = False) -> Tensor:
    row = 1 if transpose_a else 0
    products = a.values[:, None] * b[a.indices[:, 1 - row]]
    rows = a.indices[:, row, None].expand(products.dims())
    return op.ScatterElements(full([a.shape[row], b.dim(1)], 0, b.dtype), rows, products, reduction="add")


def values_at(x: Tensor, indices: Tensor) -> Tensor:
    """The elements of a dense tensor, which broadcasts, at a sparse one's indices."""
    trailing = indices[:, -x.rank :] if x.rank else indices[:, :0]
    return x.reshape(-1)[ravel(op.Min(trailing, x.dims() - 1), x.dims())]


def reshape(indices: Tensor, shape: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The new indices and shape. One wanted size may be -1."""
    wanted = where(wanted < 0, shape.prod() / op.Max(abs(wanted.prod()), 1), wanted)
    return unravel(ravel(indices, shape), wanted), wanted


def reorder(x: Sparse) -> Sparse:
    """With the entries in row-major order."""
    _, ranks = distinct(ranked(x.indices, 2))
    order = stable_order(ranks)
    return Sparse(x.indices[order], x.values[order], x.shape)


class Filled(NamedTuple):
    indices: Tensor
    values: Tensor
    was_empty: Tensor  # for each row
    places: Tensor  # where each old entry went


def fill_empty_rows(x: Sparse, default: Tensor) -> Filled:
    """Give each row without entries one, in its first cell."""
    indices = ranked(x.indices, 2)
    is_empty = Rows.from_ids(indices[:, 0], x.shape[0]).lengths.eq(0)
    added = positions(is_empty)[:, None] * arange(indices.dim(1)).eq(0).astype(np.int64)
    filled = concat([indices, added])
    count = indices.dim(0)
    order = stable_order(filled[:, 0])
    values = concat([x.values, default.expand(added.dim(0))])
    return Filled(filled[order], values[order], is_empty, inverse_permutation(order)[:count])


def concatenate(parts: Sequence[Sparse], axis: int) -> Sparse:
    first = parts[0].shape
    is_along = arange(first.size()).eq(axis % first.size())
    shifted = []
    offset = first * 0
    for part in parts:
        shifted.append(part.indices + offset)
        offset += where(is_along, part.shape, 0)
    values = concat([part.values for part in parts])
    return reorder(Sparse(concat(shifted), values, where(is_along, offset, first)))


def cut(x: Sparse, start: Tensor, size: Tensor) -> Sparse:
    """The block with this corner and at most these sizes."""
    indices = x.indices - start
    is_outside = (indices < 0) | (indices >= size)
    kept = positions(is_outside.astype(np.int64).sum(1).eq(0))
    return Sparse(indices[kept], x.values[kept], op.Max(op.Min(size, x.shape - start), 0))


def share(x: Sparse, axis: Tensor, number: int, count: int) -> Sparse:
    """One of `count` parts along an axis, of which the first are longer by one if they cannot be equal."""
    is_along = arange(x.shape.size()).eq(axis % x.shape.size())
    each = x.shape / count
    spare = x.shape % count
    start = each * number + op.Min(spare, number)
    size = each + (spare > number).astype(np.int64)
    return cut(x, where(is_along, start, 0), where(is_along, size, x.shape))


def add(a: Sparse, b: Sparse, threshold: Tensor) -> Sparse:
    """Where both have an entry, a sum that is smaller than the threshold is dropped."""
    indices, places = distinct(ranked(concat([a.indices, b.indices]), 2))
    sums = totals(concat([a.values, b.values]), places, indices.dim(0))
    is_single = Rows.from_ids(places, indices.dim(0)).lengths.eq(1)
    kept = positions(is_single | (abs(sums) >= threshold))
    return Sparse(indices[kept], sums[kept], a.shape)


def combine(a: Sparse, b: Sparse, function: Callable[[Tensor, Tensor], Tensor]) -> Sparse:
    """An elementwise function wherever either has an entry; the other then counts as 0."""
    indices, places = distinct(ranked(concat([a.indices, b.indices]), 2))
    count = a.indices.dim(0)
    x = totals(a.values, places[:count], indices.dim(0))
    y = totals(b.values, places[count:], indices.dim(0))
    return Sparse(indices, function(x, y), a.shape)


def reduce(x: Sparse, how: Literal["sum", "max"], axes: Sequence[int], keepdims: bool) -> Sparse:
    """Absent entries take no part."""
    width = ranked(x.indices, 2).shape[1]
    rank = width if isinstance(width, int) else length(x.shape)
    stays = np.isin(np.arange(rank), np.mod(axes, rank), invert=True)
    groups, places = distinct(x.indices * stays)
    reducer = totals if how == "sum" else _largest
    results = reducer(x.values, places, groups.dim(0))
    shape = x.shape * stays + ~stays
    kept = np.flatnonzero(stays | keepdims)
    return Sparse(groups[:, kept], results, shape[kept])


def softmax(x: Sparse) -> Sparse:
    """Along the last axis, among the entries that are present."""
    x = reorder(x)
    groups, places = distinct(x.indices[:, :-1])
    powers = op.Exp(x.values - _largest(x.values, places, groups.dim(0))[places])
    return x._replace(values=powers / totals(powers, places, groups.dim(0))[places])


def _largest(x: Tensor, ids: Tensor, count: Tensor) -> Tensor:
    any_of_each = op.ScatterElements(full(count, 0, x.dtype), ids, x)
    return op.ScatterElements(any_of_each, ids, x, reduction="max")


def set_operation(a: Sparse, b: Sparse, operation: SetOperation) -> Sparse:
    """The last axis holds the members of a set, which come out in order."""
    sets, members, places = _members(concat([a.indices, b.indices]), concat([a.values, b.values]))
    count = a.indices.dim(0)
    in_a = Rows.from_ids(places[:count], sets.dim(0)).lengths > 0
    in_b = Rows.from_ids(places[count:], sets.dim(0)).lengths > 0
    is_kept = {"a-b": ~in_b, "b-a": ~in_a, "intersection": in_a & in_b, "union": in_a | in_b}[operation]
    kept = positions(is_kept)
    groups, numbers = distinct(sets[kept])
    rows = Rows.from_ids(numbers, groups.dim(0))
    indices = concat([sets[kept], rows.columns[:, None]], 1)
    return Sparse(indices, members[kept], vector(a.shape[:-1], rows.widest))


def set_sizes(x: Sparse) -> Tensor:
    """The number of different values along the last axis."""
    sets, _, _ = _members(x.indices, x.values)
    outer = x.shape[:-1]
    return Rows.from_ids(ravel(sets, outer), outer.prod()).lengths.reshape(outer)


def _members(indices: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The set and the value of each different member, in order; and which member each entry is."""
    alphabet, letters = distinct(ranked(values, 1))
    found, places = distinct(concat([ranked(indices, 2)[:, :-1], letters[:, None]], 1))
    return found[:, :-1], alphabet[found[:, -1]], places


def ravel(indices: Tensor, shape: Tensor) -> Tensor:
    """The row-major position of each row of coordinates."""
    return (index(indices) * strides_of(vector(shape))).sum(1)


def unravel(cells: Tensor, shape: Tensor) -> Tensor:
    return cells[:, None] / op.Max(strides_of(shape), 1) % op.Max(shape, 1)
