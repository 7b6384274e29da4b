"""Order statistics, searches and distinct values."""

from typing import Any

import numpy as np

from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor, any_of, arange, concat, constant, full, loop, op, vector, where
from graphport.ir.values import is_float
from graphport.maths.axes import along, index, ranked, scalar
from graphport.maths.rows import positions

DType = np.dtype[Any]

_FEW = 32  # entries; comparing with each of so few is quicker than bisecting


@tf_rule("TopKV2")
def top_k_v2(x: Tensor, k: Tensor, *, index_type: DType) -> list[Tensor]:
    """Always sorted, which is among the orders that `sorted=False` allows."""
    if k.const == 0:  # which ONNX refuses
        return [x[..., :0], full([x.dims(0, -1), 0], 0, index_type)]
    values, indices = op.TopK(x, vector(k))
    return [values, indices.astype(index_type)]


@tf_rule("TopK")
def top_k(x: Tensor, *, k: int) -> list[Tensor]:
    return top_k_v2(x, constant(k), index_type=np.dtype(np.int32))


@tf_rule("NthElement")
def nth_element(x: Tensor, n: Tensor, *, reverse: bool) -> Tensor:
    return op.Gather(op.TopK(x, vector(n + 1), largest=reverse)[0], -1, axis=-1)


@tf_rule("InTopKV2")
def in_top_k_v2(predictions: Tensor, targets: Tensor, k: Tensor) -> Tensor:
    """Ties are all in. A target out of range, or a row with anything that is not finite, is out."""
    predictions = ranked(predictions, 2)
    is_target = index(ranked(targets, 1))[:, None].eq(arange(predictions.dim(1)))
    own = where(is_target, predictions, 0).sum(1, keepdims=True)
    ahead = (predictions > own).astype(np.int64).sum(1)
    return (ahead < index(scalar(k))) & any_of(is_target, 1) & ~any_of(~(abs(predictions) < np.inf), 1)


@tf_rule("InTopK")
def in_top_k(predictions: Tensor, targets: Tensor, *, k: int) -> Tensor:
    return in_top_k_v2(predictions, targets, constant(k))


@tf_rule("LowerBound", "UpperBound")
def bound(table: Tensor, values: Tensor, *, op_name: str, out_type: DType) -> Tensor:
    return search(ranked(table, 2), ranked(values, 2), right=op_name == "UpperBound").astype(out_type)


def search(table: Tensor, values: Tensor, *, right: bool) -> Tensor:
    """As NumPy's `searchsorted`, along the last axis of both."""

    def is_before(entry: Tensor, value: Tensor) -> Tensor:
        return ~(value < entry) if right else entry < value

    size = table.dim(-1)
    if size.const is not None and size.const <= _FEW:
        return is_before(table.unsqueeze(-2), values.unsqueeze(-1)).astype(np.int64).sum(values.rank)

    def halve(_: Tensor, first: Tensor, span: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        half = (span + 1) / 2
        probed = op.GatherElements(table, first + (half - 1), axis=-1)
        first = where(is_before(probed, values), first + (span - span / 2), first)
        return span > 1, [op.Min(first, size - span / 2).assume(values.shape), span / 2], []

    return loop(halve, [full(values.dims(), 0, np.int64), size], condition=size > 0)[0]


@tf_rule("Unique", "UniqueWithCounts")
def unique(x: Tensor, *, out_idx: DType) -> list[Tensor]:
    x = ranked(x, 1)
    _, firsts, inverse, counts = op.Unique(_keys(x), sorted=0, outputs=4)
    return [x[firsts], inverse.assume(x.shape).astype(out_idx), counts.astype(out_idx)]


@tf_rule("UniqueV2", "UniqueWithCountsV2")
def unique_v2(x: Tensor, axis: Tensor, *, out_idx: DType) -> list[Tensor]:
    def slices(axis: int) -> list[Tensor]:
        keys = _numbered(_keys(x.reshape(x.size()))).reshape(x.dims()).moveaxis(axis, 0)
        # onnxruntime aborts on an empty matrix, so add a column, and a last row that is like no other.
        keys = op.Pad(keys.reshape(x.dim(axis), keys.dims(1).prod()), [0, 0, 0, 1])
        _, *found = op.Unique(op.Pad(keys, [0, 0, 1, 0], 1), axis=0, sorted=0, outputs=4)
        firsts, inverse, counts = (each[:-1] for each in found)
        return [op.Gather(x, firsts, axis=axis), inverse.astype(out_idx), counts.astype(out_idx)]

    return unique(x, out_idx=out_idx) if axis.size().const == 0 or x.rank == 1 else along(axis, x, slices)


@tf_rule("ListDiff")
def list_diff(x: Tensor, y: Tensor, *, out_idx: DType) -> list[Tensor]:
    x = ranked(x, 1)
    y = ranked(y, 1)
    if x.const is not None and y.const is not None:  # the axes of a tensordot, which must fold
        kept = constant(np.flatnonzero(~np.isin(x.const, y.const)))
    else:
        _, firsts, inverse = op.Unique(_keys(concat([y, x])), outputs=3)
        kept = positions(firsts[inverse[y.size() :]] >= y.size())
    return [x[kept], kept.astype(out_idx)]


def _keys(x: Tensor) -> Tensor:
    """A vector whose elements are equal where those of `x` are. Each NaN differs, and none reaches onnxruntime."""
    if not is_float(x.dtype):
        return x
    return where(op.IsNaN(x), -1 - arange(x.size()), _numbered(where(op.IsNaN(x), 0, x)))


def _numbered(x: Tensor) -> Tensor:
    return op.Unique(x, outputs=3)[2].assume(x.shape)
