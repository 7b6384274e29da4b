"""Reductions, running totals and sorting."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from graphport.exporter.forms import in_short_sums
from graphport.exporter.tflite.int8 import is_dequantized
from graphport.exporter.tflite.ops import as_int32, emit, emit_several, lite
from graphport.exporter.tflite.registry import LATE_RULES, early_rule, rule
from graphport.exporter.tflite.rules.arithmetic import may_hold_nan, nan_marks
from graphport.ir import Tensor, op, where
from graphport.passes.decompose.boxes import as_selection
from graphport.passes.decompose.indexing import ranks_of, unique_results
from graphport.passes.decompose.registry import fixed

_OPERATORS = {
    "ReduceMax": "REDUCE_MAX",
    "ReduceMean": "MEAN",
    "ReduceMin": "REDUCE_MIN",
    "ReduceProd": "REDUCE_PROD",
    "ReduceSum": "SUM",
}
_ON_BOOLS = {"REDUCE_MAX": "REDUCE_ANY", "REDUCE_MIN": "REDUCE_ALL"}


def _reduce(op_type: str, outputs: Sequence[Tensor], x: Tensor, axes: Tensor, *, keepdims: int = 1) -> Tensor:
    staged = None if is_dequantized(x) else in_short_sums(op_type, x, axes, bool(keepdims))  # integers add up exactly
    if staged is not None:
        return staged
    operator = _OPERATORS[op_type]
    if x.dtype == np.bool_:
        return emit(_ON_BOOLS[operator], x, as_int32(axes), keep_dims=bool(keepdims))
    y = emit(operator, x, as_int32(axes), keep_dims=bool(keepdims)).assume(outputs[0].known_shape)
    if operator not in _ON_BOOLS or not may_hold_nan(x):
        return y
    if 0 in x.shape or axes.const is None:  # of no elements at all, the kernels give the largest finite number
        is_of_nothing = x.size().eq(0)
        y = where(is_of_nothing, -np.inf if operator == "REDUCE_MAX" else np.inf, y)
    return y - nan_marks(x).sum(axes, bool(keepdims))


LATE_RULES.add({name: functools.partial(_reduce, name) for name in _OPERATORS}, ignores=["noop_with_empty_axes"])


@rule("ArgMax", ignores=["keepdims"])
def arg_max(x: Tensor, *, axis: int = 0) -> Tensor:
    if x.dtype == np.int64:
        x = x.eq(x.max(axis, keepdims=True)).astype(np.int32)
    return lite.ARG_MAX(x, axis % x.rank, dtype=np.int64, output_type="INT64")


@rule("ArgMin", ignores=["keepdims"])
def arg_min(x: Tensor, *, axis: int = 0) -> Tensor:
    if x.dtype == np.int64:
        return op.ArgMax(-1 - x, axis=axis, keepdims=0)
    return lite.ARG_MIN(x, axis % x.rank, dtype=np.int64, output_type="INT64")


@rule("CumSum")
def cumulative_sum(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return lite.CUMSUM(x, as_int32(axis.reshape()), exclusive=bool(exclusive), reverse=bool(reverse))


@rule("TopK", ignores=["axis", "sorted"])
def top_k(outputs: Sequence[Tensor], x: Tensor, k: Tensor) -> list[Tensor]:
    best, places = emit_several("TOPK_V2", [x, as_int32(k.reshape())], [x.dtype, np.int32])
    shape = outputs[0].known_shape
    return [best.assume(shape), places.assume(shape).astype(np.int64)]


@early_rule("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> list[Tensor] | None:
    if (axis is not None and x.rank > 1) or x.dtype not in (np.float32, np.int32, np.int64):
        return None
    flat = x.reshape(-1)
    found, numbers = emit_several("UNIQUE", [flat], [x.dtype, np.int32], idx_out_type="INT32")
    found.assume([None])
    inverse = numbers.assume(flat.shape).astype(np.int64)
    if sorted:
        inverse = ranks_of(found)[inverse]
    return unique_results(flat, 0, inverse, found.dim(0))


@early_rule("NonMaxSuppression")
def non_max_suppression(boxes: Tensor, scores: Tensor, *limits: Tensor) -> Tensor:
    most, overlap, least = (fixed(limit).reshape() for limit in limits)
    most = op.Min(op.Max(most, 0), boxes.dim(1))
    # The kernel drops a box that overlaps by just as much, so it is given the next float.
    beyond = op.Min(op.Max(overlap * (1 + 2.0**-23), np.finfo(np.float32).tiny), 1)
    operands = [boxes.squeeze(0), scores.squeeze(0, 1), as_int32(most), beyond, least]
    padded, count = emit_several("NON_MAX_SUPPRESSION_V4", operands, [np.int32, np.int32])
    padded.assume([None if most.const is None else int(most.const)])
    return as_selection(padded[: count.assume([])])
