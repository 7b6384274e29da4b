"""Reductions by segment, and counts by bin."""

from typing import Any

import ml_dtypes
import numpy as np

from graphport.importer.tensorflow.registry import tf_rule
from graphport.importer.tensorflow.rules.indexing import flatten_front
from graphport.importer.tensorflow.rules.sorting import search
from graphport.ir import Tensor, arange, concat, constant, full, op, vector, where
from graphport.ir.values import is_float
from graphport.maths.axes import align_front, index, length, ranked, scalar
from graphport.maths.rows import Rows

_REDUCTIONS = {"Sum": "add", "Prod": "mul", "Max": "max", "Min": "min"}


def _combine_rows(how: str, rows: Tensor, ids: Tensor, count: Tensor, start: Any) -> Tensor:
    """Fold each row into the result's row that its id names, by "Sum", "Prod", "Max" or "Min"."""
    shape = vector(count, rows.dims(1))
    ids = ids.unsqueeze(1)
    y = op.ScatterND(full(shape, start, rows.dtype), ids, rows, reduction=_REDUCTIONS[how])
    if how in ("Max", "Min") and is_float(rows.dtype):  # onnxruntime forgets a NaN at the next row
        y = where(op.IsNaN(op.ScatterND(full(shape, 0, rows.dtype), ids, abs(rows), reduction="add")), np.nan, y)
    return y


def _sizes(ids: Tensor, count: Tensor) -> Tensor:
    return Rows.from_ids(ids, count).lengths


def _needed(ids: Tensor) -> Tensor:
    return vector(ids, -1).max() + 1


def _neutral(how: str, dtype: np.dtype[Any], *, finite: bool) -> Any:
    if how in ("Sum", "Prod"):
        return int(how == "Prod")
    if is_float(dtype) and not finite:
        return -np.inf if how == "Max" else np.inf
    limits = ml_dtypes.finfo(dtype) if is_float(dtype) else np.iinfo(dtype)
    return limits.min if how == "Max" else limits.max


@tf_rule(*(f"UnsortedSegment{how}" for how in _REDUCTIONS), *(f"Segment{how}V2" for how in _REDUCTIONS))
def unsorted_segment(x: Tensor, ids: Tensor, count: Tensor, *, op_name: str) -> Tensor:
    how = op_name.partition("Segment")[2].removesuffix("V2")
    count = index(scalar(count))
    rows = flatten_front(x, ids)
    ids = index(ids).reshape(ids.size())
    # Rows with a negative id go to one more segment, which is dropped.
    y = _combine_rows(how, rows, op.Max(ids, -1), count + 1, _neutral(how, x.dtype, finite=True))[:-1]
    return y.assume(vector(count, rows.dims(1)).items)


@tf_rule(*(f"Segment{how}" for how in (*_REDUCTIONS, "Mean")))
def segment(x: Tensor, ids: Tensor, *, op_name: str) -> Tensor:
    return _reduce_sorted(op_name.removeprefix("Segment"), x, ranked(ids, 1), _needed(ids))


@tf_rule(*(f"SparseSegment{how}{end}" for how in ("Sum", "Mean", "SqrtN") for end in ("", "WithNumSegments")))
def sparse_segment(x: Tensor, indices: Tensor, ids: Tensor, count: Tensor | None = None, *, op_name: str) -> Tensor:
    how = op_name.removeprefix("SparseSegment").removesuffix("WithNumSegments")
    return _reduce_sorted(how, x[ranked(indices, 1)], ranked(ids, 1), _needed(ids) if count is None else scalar(count))


@tf_rule(*(f"SparseSegment{how}Grad{end}" for how in ("Sum", "Mean", "SqrtN") for end in ("", "V2")))
def sparse_segment_grad(g: Tensor, indices: Tensor, ids: Tensor, count: Tensor, *, op_name: str) -> list[Tensor]:
    how = op_name.removeprefix("SparseSegment").partition("Grad")[0]
    shares = _normalized(how, g, _sizes(ids, g.dim(0)))[ids]
    if not op_name.endswith("V2"):
        return [_combine_rows("Sum", shares, indices, scalar(count), 0)]
    used, _, ranks = op.Unique(index(indices), outputs=3)
    return [_combine_rows("Sum", shares, ranks, used.size(), 0), used.astype(indices.dtype)]


def _reduce_sorted(how: str, x: Tensor, ids: Tensor, count: Tensor) -> Tensor:
    if how in ("Max", "Min"):  # a segment without rows is 0
        y = _combine_rows(how, x, ids, count, _neutral(how, x.dtype, finite=False))
        return where(align_front(_sizes(ids, count) > 0, y), y, 0)
    y = _combine_rows("Prod" if how == "Prod" else "Sum", x, ids, count, int(how == "Prod"))
    return _normalized(how, y, _sizes(ids, count))


def _normalized(how: str, sums: Tensor, sizes: Tensor) -> Tensor:
    if how not in ("Mean", "SqrtN"):
        return sums
    divisor = align_front(op.Max(sizes, 1), sums).astype(sums.dtype)
    return sums / (divisor if how == "Mean" else op.Sqrt(divisor))


# Bins


@tf_rule("Bincount")
def bincount(values: Tensor, size: Tensor, weights: Tensor) -> Tensor:
    return _count(values, size, weights, binary=False)


@tf_rule("DenseBincount")
def dense_bincount(values: Tensor, size: Tensor, weights: Tensor, *, binary_output: bool) -> Tensor:
    if values.rank < 2:
        return _count(values, size, weights, binary_output)
    rows = arange(values.dim(0))[:, None].expand(values.dims())
    return _count(values, size, weights, binary_output, rows, values.dim(0))


@tf_rule("SparseBincount")
def sparse_bincount(
    indices: Tensor, values: Tensor, shape: Tensor, size: Tensor, weights: Tensor, *, binary_output: bool
) -> Tensor:
    if length(shape) < 2:
        return _count(values, size, weights, binary_output)
    return _count(values, size, weights, binary_output, indices[:, 0], shape[0])


@tf_rule("RaggedBincount")
def ragged_bincount(splits: Tensor, values: Tensor, size: Tensor, weights: Tensor, *, binary_output: bool) -> Tensor:
    rows = Rows.from_splits(splits)
    return _count(values, size, weights, binary_output, rows.ids, rows.count)


def _count(
    values: Tensor, size: Tensor, weights: Tensor, binary: bool, rows: Tensor | None = None, height: Any = 1
) -> Tensor:
    """The total weight of each value below `size`, in each row if there are rows. Empty weights stand for ones."""
    size = index(scalar(size))
    values = vector(values)
    ones = full(values.size(), 1, weights.dtype)
    amounts = ones if binary else concat([weights.reshape(weights.size()), ones])[: values.size()]
    bins = where(values < size, values if rows is None else vector(rows) * size + values, -1)
    totals = _combine_rows("Sum", amounts, bins, height * size + 1, 0)[:-1]
    totals = op.Min(totals, 1) if binary else totals
    return totals.reshape(size) if rows is None else totals.reshape(height, size)


@tf_rule("HistogramFixedWidth")
def histogram_fixed_width(values: Tensor, limits: Tensor, count: Tensor, *, dtype: np.dtype[Any]) -> Tensor:
    low, high, bins = (x.astype(np.float64) for x in (limits[0], limits[1], scalar(count)))
    at = op.Min((op.Max(values.astype(np.float64), low) - low) / (high / bins - low / bins), bins - 1)
    return _sizes(vector(at), count).astype(dtype)


@tf_rule("Bucketize")
def bucketize(x: Tensor, *, boundaries: list[float]) -> Tensor:
    x = x if is_float(x.dtype) else x.astype(np.float32)  # as C++ compares an integer with a float
    return search(constant(boundaries, x.dtype), x.reshape(x.size()), right=True).astype(np.int32).reshape(x.dims())
