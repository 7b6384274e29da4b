"""Reductions by segment, and counts by bin."""

from __future__ import annotations

from typing import Literal

import ml_dtypes
import numpy as np

from graphport.ir import Tensor, concat, full, op, vector, where
from graphport.ir.values import is_float
from graphport.maths.axes import Size, align_front, flatten_front, index, scalar
from graphport.maths.rows import Rows

# "sqrtn" divides a sum by the root of the segment's size.
Reduction = Literal["sum", "prod", "max", "min", "mean", "sqrtn"]

_SCATTERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}


def reduce_segments(how: Reduction, x: Tensor, ids: Tensor, count: Tensor) -> Tensor:
    """Reduce the rows of `x` that share an id in the vector `ids`. A segment without rows is 0, or 1 for "prod"."""
    if how in ("max", "min"):
        y = combine_rows(how, x, ids, count, _neutral(how, x.dtype, finite=False))
        return where(align_front(segment_sizes(ids, count) > 0, y), y, 0)
    if how == "prod":
        return combine_rows("prod", x, ids, count, 1)
    return normalized(how, combine_rows("sum", x, ids, count, 0), segment_sizes(ids, count))


def reduce_unsorted_segments(how: Reduction, x: Tensor, ids: Tensor, count: Tensor) -> Tensor:
    """A sum, product, maximum or minimum. `ids` has the leading axes of `x`, and a negative one drops its slice.

    A segment without slices holds the neutral element, which is finite.
    """
    count = index(scalar(count))
    rows = flatten_front(x, ids)
    ids = index(ids).reshape(ids.size())
    # Rows with a negative id go to one more segment, which is dropped.
    y = combine_rows(how, rows, op.Max(ids, -1), count + 1, _neutral(how, x.dtype, finite=True))[:-1]
    return y.assume(vector(count, rows.dims(1)).items)


def combine_rows(how: Reduction, rows: Tensor, ids: Tensor, count: Size, start: float) -> Tensor:
    """Fold each row into the result's row that its id names, which begins as `start`."""
    starts = full([count, rows.dims(1)], start, rows.dtype)
    return op.ScatterND(starts, ids.unsqueeze(1), rows, reduction=_SCATTERS[how])


def normalized(how: Reduction, sums: Tensor, sizes: Tensor) -> Tensor:
    """The sums of segments of these sizes, turned into their "mean" or "sqrtn"."""
    if how == "sum":
        return sums
    divisor = align_front(op.Max(sizes, 1), sums).astype(sums.dtype)
    return sums / (divisor if how == "mean" else op.Sqrt(divisor))


def segment_sizes(ids: Tensor, count: Tensor) -> Tensor:
    return Rows.from_ids(ids, count).lengths


def segment_count(ids: Tensor) -> Tensor:
    """The fewest segments that hold these ids."""
    return vector(ids, -1).max() + 1


def _neutral(how: Reduction, dtype: np.dtype, *, finite: bool) -> float:
    if how in ("sum", "prod"):
        return int(how == "prod")
    if is_float(dtype) and not finite:
        return -np.inf if how == "max" else np.inf
    limits = ml_dtypes.finfo(dtype) if is_float(dtype) else np.iinfo(dtype)
    return limits.min if how == "max" else limits.max


def bincount(
    values: Tensor, size: Tensor, weights: Tensor, binary: bool = False, rows: Tensor | None = None, height: Size = 1
) -> Tensor:
    """The total weight of each value in [0, size); larger ones are dropped. Empty weights stand for ones.

    `binary` gives only whether a value occurs. Given the row of each value, each of `height` rows counts its own.
    """
    size = index(scalar(size))
    values = vector(values)
    amounts = full(values.size(), 1, weights.dtype)
    if not binary:
        amounts = concat([weights.reshape(weights.size()), amounts])[: values.size()]
    is_counted = values < size
    bins = values if rows is None else vector(rows) * size + values
    totals = combine_rows("sum", amounts, where(is_counted, bins, -1), height * size + 1, 0)[:-1]
    if binary:
        totals = op.Min(totals, 1)
    return totals.reshape(size) if rows is None else totals.reshape(height, size)


def histogram(values: Tensor, low: Tensor, high: Tensor, count: Tensor) -> Tensor:
    """How many values fall into each of `count` equal bins. Those outside go to the nearest."""
    low = low.astype(np.float64)
    high = high.astype(np.float64)
    bins = scalar(count).astype(np.float64)
    offsets = op.Max(values.astype(np.float64), low) - low
    width = high / bins - low / bins  # the difference itself may overflow
    return segment_sizes(vector(op.Min(offsets / width, bins - 1)), count)
