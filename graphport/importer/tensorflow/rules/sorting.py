"""Order statistics, searches and distinct values."""

from collections.abc import Sequence

import numpy as np

from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor, constant
from graphport.maths import sorting
from graphport.maths.axes import along, ranked


@tf_rule("TopKV2")
def top_k_v2(x: Tensor, k: Tensor, *, index_type: np.dtype) -> list[Tensor]:
    """Always sorted, which is among the orders that `sorted=False` allows."""
    values, indices = sorting.top_k(x, k)
    return [values, indices.astype(index_type)]


@tf_rule("TopK")
def top_k(x: Tensor, *, k: int) -> list[Tensor]:
    return top_k_v2(x, constant(k), index_type=np.dtype(np.int32))


@tf_rule("NthElement")
def nth_element(x: Tensor, n: Tensor, *, reverse: bool) -> Tensor:
    return sorting.nth_element(x, n, largest=reverse)


@tf_rule("InTopKV2")
def in_top_k_v2(predictions: Tensor, targets: Tensor, k: Tensor) -> Tensor:
    return sorting.in_top_k(predictions, targets, k)


@tf_rule("InTopK")
def in_top_k(predictions: Tensor, targets: Tensor, *, k: int) -> Tensor:
    return sorting.in_top_k(predictions, targets, constant(k))


@tf_rule("LowerBound", "UpperBound")
def bound(table: Tensor, values: Tensor, *, op_name: str, out_type: np.dtype) -> Tensor:
    return sorting.search(ranked(table, 2), ranked(values, 2), right=op_name == "UpperBound").astype(out_type)


@tf_rule("Bucketize")
def bucketize(x: Tensor, *, boundaries: list[float]) -> Tensor:
    return sorting.bucketize(x, boundaries).astype(np.int32)


@tf_rule("BoostedTreesBucketize")
def boosted_trees_bucketize(features: Sequence[Tensor], boundaries: Sequence[Tensor]) -> list[Tensor]:
    """A bucket includes its upper boundary, and the last one all that lies beyond."""
    buckets = []
    for x, limits in zip(features, boundaries, strict=True):
        inner = ranked(limits, 1)[:-1]
        buckets.append(sorting.search(inner, x.reshape(-1)[: x.dim(0)], right=False).astype(np.int32))
    return buckets


@tf_rule("Unique", "UniqueWithCounts")
def unique(x: Tensor, *, out_idx: np.dtype) -> list[Tensor]:
    return _with_index_type(sorting.unique(x), out_idx)


@tf_rule("UniqueV2", "UniqueWithCountsV2")
def unique_v2(x: Tensor, axis: Tensor, *, out_idx: np.dtype) -> list[Tensor]:
    if axis.size().const == 0 or x.rank == 1:
        return unique(x, out_idx=out_idx)
    return along(axis, x, lambda axis: _with_index_type(sorting.unique_slices(x, axis), out_idx))


def _with_index_type(result: sorting.Unique, dtype: np.dtype) -> list[Tensor]:
    return [result.found, result.inverse.astype(dtype), result.counts.astype(dtype)]


@tf_rule("ListDiff")
def list_diff(x: Tensor, y: Tensor, *, out_idx: np.dtype) -> list[Tensor]:
    x = ranked(x, 1)
    kept = sorting.absent_from(x, ranked(y, 1))
    return [x[kept], kept.astype(out_idx)]
