"""Reductions by segment, and counts by bin."""

import typing

import numpy as np

from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor, arange, op
from graphport.maths import segments
from graphport.maths.axes import index, length, ranked, scalar
from graphport.maths.rows import Rows

_PLAIN = ("Sum", "Prod", "Max", "Min")
_SPARSE = ("Sum", "Mean", "SqrtN")


def _reduction(op_name: str) -> segments.Reduction:
    ending = op_name.partition("Segment")[2].lower()
    return next(how for how in typing.get_args(segments.Reduction) if ending.startswith(how))


@tf_rule(*(f"UnsortedSegment{how}" for how in _PLAIN))
@tf_rule(*(f"Segment{how}V2" for how in _PLAIN))
def unsorted_segment(x: Tensor, ids: Tensor, count: Tensor, *, op_name: str) -> Tensor:
    return segments.reduce_unsorted_segments(_reduction(op_name), x, ids, count)


@tf_rule(*(f"Segment{how}" for how in _PLAIN), "SegmentMean")
def segment(x: Tensor, ids: Tensor, *, op_name: str) -> Tensor:
    return segments.reduce_segments(_reduction(op_name), x, ranked(ids, 1), segments.segment_count(ids))


@tf_rule(*(f"SparseSegment{how}" for how in _SPARSE))
@tf_rule(*(f"SparseSegment{how}WithNumSegments" for how in _SPARSE))
def sparse_segment(x: Tensor, indices: Tensor, ids: Tensor, count: Tensor | None = None, *, op_name: str) -> Tensor:
    rows = x[ranked(indices, 1)]
    ids = ranked(ids, 1)
    count = segments.segment_count(ids) if count is None else scalar(count)
    return segments.reduce_segments(_reduction(op_name), rows, ids, count)


@tf_rule(*(f"SparseSegment{how}Grad" for how in _SPARSE))
def sparse_segment_grad(g: Tensor, indices: Tensor, ids: Tensor, count: Tensor, *, op_name: str) -> Tensor:
    return segments.combine_rows("sum", _shares(g, ids, op_name), indices, scalar(count), 0)


@tf_rule(*(f"SparseSegment{how}GradV2" for how in _SPARSE))
def sparse_segment_grad_v2(g: Tensor, indices: Tensor, ids: Tensor, count: Tensor, *, op_name: str) -> list[Tensor]:
    """Only the rows that were read, and their indices."""
    shares = _shares(g, ids, op_name)
    used, _, ranks = op.Unique(index(indices), outputs=3)
    return [segments.combine_rows("sum", shares, ranks, used.size(), 0), used.astype(indices.dtype)]


def _shares(g: Tensor, ids: Tensor, op_name: str) -> Tensor:
    """The gradient of each row that went into a segment."""
    sizes = segments.segment_sizes(ids, g.dim(0))
    return segments.normalized(_reduction(op_name), g, sizes)[ids]


@tf_rule("Bincount")
def bincount(values: Tensor, size: Tensor, weights: Tensor) -> Tensor:
    return segments.bincount(values, size, weights)


@tf_rule("DenseBincount")
def dense_bincount(values: Tensor, size: Tensor, weights: Tensor, *, binary_output: bool) -> Tensor:
    if values.rank < 2:
        return segments.bincount(values, size, weights, binary_output)
    rows = arange(values.dim(0))[:, None].expand(values.dims())
    return segments.bincount(values, size, weights, binary_output, rows, values.dim(0))


@tf_rule("SparseBincount")
def sparse_bincount(
    indices: Tensor, values: Tensor, shape: Tensor, size: Tensor, weights: Tensor, *, binary_output: bool
) -> Tensor:
    if length(shape) < 2:
        return segments.bincount(values, size, weights, binary_output)
    return segments.bincount(values, size, weights, binary_output, indices[:, 0], shape[0])


@tf_rule("RaggedBincount")
def ragged_bincount(splits: Tensor, values: Tensor, size: Tensor, weights: Tensor, *, binary_output: bool) -> Tensor:
    rows = Rows.from_splits(splits)
    return segments.bincount(values, size, weights, binary_output, rows.ids, rows.count)


@tf_rule("HistogramFixedWidth")
def histogram_fixed_width(values: Tensor, limits: Tensor, count: Tensor, *, dtype: np.dtype) -> Tensor:
    return segments.histogram(values, limits[0], limits[1], count).astype(dtype)
