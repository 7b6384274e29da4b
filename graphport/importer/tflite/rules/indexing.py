"""Gathers, scatters, embeddings, segments and searches. LiteRT raises on a negative index, and so do these."""

from collections.abc import Sequence

import numpy as np

from graphport.importer.tflite.driver import RULES, MaybeQuantized, Operation
from graphport.importer.tflite.rules.layers import as_hybrid
from graphport.ir import Tensor, full, op, where, zero, zeros
from graphport.maths import diagonals, indexing, segments, sorting
from graphport.maths.axes import align_front, before_narrowing, from_front, index, ranked, scalar
from graphport.maths.checks import non_negative
from graphport.maths.integers import Quantized

_UNSORTED: dict[str, segments.Reduction] = {
    "UNSORTED_SEGMENT_MAX": "max",
    "UNSORTED_SEGMENT_MIN": "min",
    "UNSORTED_SEGMENT_PROD": "prod",
    "UNSORTED_SEGMENT_SUM": "sum",
}

RULES.add({"MATRIX_SET_DIAG": diagonals.with_diagonal, "WHERE": indexing.argwhere})


@RULES.on("GATHER")
def gather(x: Tensor, indices: Tensor, *, axis: int, batch_dims: int) -> Tensor:
    if indices.known_shape == ():  # a loop's counter, perhaps
        indices = before_narrowing(indices)
    return indexing.gather(x, _indices(indices), from_front(axis, x), batch_dims)


@RULES.on("GATHER_ND")
def gather_nd(x: Tensor, indices: Tensor) -> Tensor:
    return indexing.gather_nd(x, _indices(indices))


@RULES.on("SCATTER_ND")
def scatter_nd(indices: Tensor, updates: Tensor, shape: Tensor) -> Tensor:
    return indexing.scatter_nd(zeros(shape, updates.dtype), _indices(indices), updates, "add")


@RULES.on("SPARSE_TO_DENSE", ignores=["validate_indices"])
def sparse_to_dense(indices: Tensor, shape: Tensor, entries: Tensor, default: Tensor) -> Tensor:
    places = _indices(indices).reshape(-1, shape.size())
    blank = full(shape, scalar(default), default.dtype)
    return indexing.scatter_nd(blank, places, entries.expand(places.dim(0)))


@RULES.on("ONE_HOT")
def one_hot(indices: Tensor, depth: Tensor, on: Tensor, off: Tensor, *, axis: int) -> Tensor:
    return indexing.one_hot(indices, depth, scalar(on), scalar(off), axis)


@RULES.on("MATRIX_DIAG")
def matrix_diag(diagonal: Tensor) -> Tensor:
    return diagonals.diagonal_matrix(diagonal)


@RULES.on("EMBEDDING_LOOKUP")
def embedding_lookup(ids: Tensor, table: MaybeQuantized, *, node: Operation) -> Tensor:
    ids = _indices(ranked(ids, 1))
    if not isinstance(table, Quantized):
        return table[ids]
    if table.stored.dtype == node.results[0].dtype:
        return table.stored[ids]
    return as_hybrid(table).rows(ids)


@RULES.on("EMBEDDING_LOOKUP_SPARSE")
def embedding_lookup_sparse(
    ids: Tensor, places: Tensor, shape: Tensor, weights: Tensor, table: Tensor, *, combiner: str
) -> Tensor:
    """Combine the weighted rows whose places differ only in their last coordinate."""
    bags = _indices(ranked(places, 2))[:, :-1]

    def totals(terms: Tensor) -> Tensor:
        return indexing.scatter_nd(zeros([shape[:-1], terms.dims(1)], terms.dtype), bags, terms, "add")

    rows = table[_indices(ids)]
    sums = totals(rows * align_front(weights, rows))
    if combiner == "SUM":
        return sums
    divisors = totals(weights) if combiner == "MEAN" else op.Sqrt(totals(weights * weights))
    is_empty = totals(full(weights.dims(), 1, np.int32)).eq(0)
    return sums / align_front(where(is_empty, 1, divisors), sums)


@RULES.on("HASHTABLE_LOOKUP")
def hashtable_lookup(wanted: Tensor, keys: Tensor, rows: Tensor) -> list[Tensor]:
    """The keys are sorted. Gives each one's row or zeros, and whether it was found."""
    places = op.Min(sorting.search(keys, wanted, right=False), keys.dim(0) - 1)
    is_found = keys[places].eq(wanted)
    chosen = rows[places]
    return [where(align_front(is_found, chosen), chosen, zero(rows.dtype)), is_found.astype(np.uint8)]


@RULES.on("SEGMENT_SUM")
def segment_sum(x: Tensor, ids: Tensor) -> Tensor:
    ids = index(_indices(ids))
    return segments.reduce_segments("sum", x, ids, segments.segment_count(ids))


@RULES.on(*_UNSORTED)
def unsorted_segments(x: Tensor, ids: Tensor, count: Tensor, *, op_name: str) -> Tensor:
    return segments.reduce_unsorted_segments(_UNSORTED[op_name], x, ids, count)


@RULES.on("TOPK_V2")
def top_k(x: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    return sorting.top_k(x, scalar(k))


@RULES.on("UNIQUE", ignores=["idx_out_type"])
def unique(x: Tensor) -> list[Tensor]:
    result = sorting.unique(x)
    return [result.found, result.inverse]


@RULES.on("BUCKETIZE")
def bucketize(x: Tensor, *, boundaries: Sequence[float]) -> Tensor:
    return sorting.bucketize(x, boundaries)


def _indices(x: Tensor) -> Tensor:
    return non_negative(x, "its indices")
