"""Reductions by segment, and counts by bin."""

import typing

import numpy as np

from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor, arange, op, vector
from graphport.ir.values import is_float
from graphport.maths import segments
from graphport.maths.axes import Size, index, length, ranked, scalar
from graphport.maths.checks import checked, in_range, non_negative
from graphport.maths.rows import Rows

_PLAIN = ("Sum", "Prod", "Max", "Min")
_SPARSE = ("Sum", "Mean", "SqrtN")


def _reduction(op_name: str) -> segments.Reduction:
    ending = op_name.partition("Segment")[2].lower()
    return next(how for how in typing.get_args(segments.Reduction) if ending.startswith(how))


@tf_rule(*(f"UnsortedSegment{how}" for how in _PLAIN))
@tf_rule(*(f"Segment{how}V2" for how in _PLAIN))
def unsorted_segment(x: Tensor, ids: Tensor, count: Tensor, *, op_name: str) -> Tensor:
    ids = checked(ids, index(ids) < index(count), "segment ids must be less than the number of segments")
    count = non_negative(count, "the number of segments")
    return segments.reduce_unsorted_segments(_reduction(op_name), x, ids, count)


@tf_rule(*(f"Segment{how}" for how in _PLAIN), "SegmentMean")
def segment(x: Tensor, ids: Tensor, *, op_name: str) -> Tensor:
    ids = _sorted(ids)
    return segments.reduce_segments(_reduction(op_name), x, ids, segments.segment_count(ids))


def _sorted(ids: Tensor) -> Tensor:
    ids = ranked(ids, 1)
    from_zero = vector(0, ids)
    return checked(ids, from_zero[1:] >= from_zero[:-1], "segment ids must be sorted, and not negative")


@tf_rule(*(f"SparseSegment{how}" for how in _SPARSE))
@tf_rule(*(f"SparseSegment{how}WithNumSegments" for how in _SPARSE))
def sparse_segment(x: Tensor, indices: Tensor, ids: Tensor, count: Tensor | None = None, *, op_name: str) -> Tensor:
    rows = x[non_negative(ranked(indices, 1), "indices")]
    ids = _sorted(ids)
    count = segments.segment_count(ids) if count is None else scalar(count)
    return segments.reduce_segments(_reduction(op_name), rows, ids, count)


@tf_rule(*(f"SparseSegment{how}Grad" for how in _SPARSE))
def sparse_segment_grad(g: Tensor, indices: Tensor, ids: Tensor, count: Tensor, *, op_name: str) -> Tensor:
    return segments.combine_rows("sum", _shares(g, ids, op_name), non_negative(indices, "indices"), scalar(count), 0)


@tf_rule(*(f"SparseSegment{how}GradV2" for how in _SPARSE))
def sparse_segment_grad_v2(g: Tensor, indices: Tensor, ids: Tensor, count: Tensor, *, op_name: str) -> list[Tensor]:
    """Only the rows that were read, and their indices."""
    shares = _shares(g, ids, op_name)
    used, _, ranks = op.Unique(index(indices), outputs=3)
    return [segments.combine_rows("sum", shares, ranks, used.size(), 0), used.astype(indices.dtype)]


def _shares(g: Tensor, ids: Tensor, op_name: str) -> Tensor:
    """The gradient of each row that went into a segment."""
    ids = non_negative(ids, "segment ids")
    sizes = segments.segment_sizes(ids, g.dim(0))
    return segments.normalized(_reduction(op_name), g, sizes)[ids]


@tf_rule("Bincount")
def bincount(values: Tensor, size: Tensor, weights: Tensor) -> Tensor:
    return _count(values, size, weights)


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
    return _count(values, size, weights, binary_output, in_range(indices[:, 0], shape[0], "indices"), shape[0])


@tf_rule("RaggedBincount")
def ragged_bincount(splits: Tensor, values: Tensor, size: Tensor, weights: Tensor, *, binary_output: bool) -> Tensor:
    rows = Rows.from_splits(splits)
    return _count(values, size, weights, binary_output, rows.ids, rows.count)


def _count(
    values: Tensor, size: Tensor, weights: Tensor, binary: bool = False, rows: Tensor | None = None, height: Size = 1
) -> Tensor:
    if weights.size().const != 0:
        fits = weights.size().eq(0) | weights.size().eq(values.size())
        values = checked(values, fits, "there must be a weight for each value, or none")
    values = non_negative(values, "the values to count")
    return segments.bincount(values, non_negative(size, "the number of bins"), weights, binary, rows, height)


@tf_rule("HistogramFixedWidth")
def histogram_fixed_width(values: Tensor, limits: Tensor, count: Tensor, *, dtype: np.dtype) -> Tensor:
    values = checked(values, (limits[0] < limits[1]) & (count > 0), "the range and the bins must not be empty")
    if is_float(values.dtype):
        values = checked(values, ~op.IsNaN(values), "the values must not be NaN")
    return segments.histogram(values, limits[0], limits[1], count).astype(dtype)
