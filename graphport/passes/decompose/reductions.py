"""Reductions, and ops that work along one axis."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from graphport.ir import Tensor, arange, op, rank_of, values, vector, where, widened
from graphport.ir.tensor import emit
from graphport.maths import cumulative
from graphport.maths.axes import places_along
from graphport.passes.decompose.registry import DECOMPOSITIONS, PLAIN_FORMS, decomposition
from graphport.schemas.nd4j import stop_gradient

Reduction = Callable[[Tensor, Tensor, bool], Tensor]  # of x, over axes, and whether to keep those

_BASIC = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")


def _listed_axes(x: Tensor, axes: Tensor | None, noop_with_empty_axes: int) -> Tensor:
    """Each axis once, and none for none."""
    axes = vector() if axes is None else vector(axes)
    if axes.const is not None and axes.const.size:
        return vector(np.unique(axes.const % x.rank if x.known_shape else axes.const))
    if noop_with_empty_axes or (axes.size().const or 0) > 0:
        return axes
    is_empty = axes.size().eq(0).astype(np.int64)
    return vector(axes, arange(rank_of(x) * is_empty))


def _over_listed_axes(
    op_type: str, x: Tensor, axes: Tensor | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Tensor | None:
    """The axes are listed, and a mean is of floats."""
    listed = _listed_axes(x, axes, noop_with_empty_axes)
    if listed.const is not None and not listed.const.size:
        return x
    if op_type == "ReduceMean" and x.dtype.kind in "iu":
        total = x.astype(np.int64).sum(listed, keepdims=bool(keepdims))
        count = x.dims()[listed].prod()
        return (total / op.Max(count, 1)).astype(x.dtype)
    if axes is not None and _says_the_same(axes, listed, noop_with_empty_axes):
        return None
    return x.reduce(op_type, listed, bool(keepdims))


def _says_the_same(axes: Tensor, listed: Tensor, noop_with_empty_axes: int) -> bool:
    if axes.const is None or listed.const is None:
        return bool(noop_with_empty_axes) or axes == listed
    return np.array_equal(axes.const, listed.const)


PLAIN_FORMS.add({name: functools.partial(_over_listed_axes, name) for name in _BASIC})


def _l1_norm(x: Tensor, axes: Tensor, keepdims: bool) -> Tensor:
    return abs(x).sum(axes, keepdims)


def _sum_of_squares(x: Tensor, axes: Tensor, keepdims: bool) -> Tensor:
    return (x * x).sum(axes, keepdims)


def _l2_norm(x: Tensor, axes: Tensor, keepdims: bool) -> Tensor:
    return op.Sqrt(_sum_of_squares(_as_floats(x), axes, keepdims))


def _log_sum(x: Tensor, axes: Tensor, keepdims: bool) -> Tensor:
    return op.Log(_as_floats(x).sum(axes, keepdims))


def _log_sum_exp(x: Tensor, axes: Tensor, keepdims: bool) -> Tensor:
    x = _as_floats(x)
    largest = x.max(axes, keepdims=True)
    shift = stop_gradient(where(op.IsInf(largest), 0, largest))
    result = op.Log(op.Exp(x - shift).sum(axes, keepdims=True)) + shift
    return result if keepdims else result.sum(axes)  # over axes of size 1


def _as_floats(x: Tensor) -> Tensor:
    return x if values.is_float(x.dtype) else x.astype(np.float64)


def _reduce_by(
    reduction: Reduction, x: Tensor, axes: Tensor | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Tensor:
    listed = _listed_axes(x, axes, noop_with_empty_axes)
    return reduction(widened(x), listed, bool(keepdims)).astype(x.dtype)


DECOMPOSITIONS.add(
    {
        "CumProd": cumulative.product,
        "ReduceL1": functools.partial(_reduce_by, _l1_norm),
        "ReduceL2": functools.partial(_reduce_by, _l2_norm),
        "ReduceLogSum": functools.partial(_reduce_by, _log_sum),
        "ReduceLogSumExp": functools.partial(_reduce_by, _log_sum_exp),
        "ReduceSumSquare": functools.partial(_reduce_by, _sum_of_squares),
    }
)


def _first_position(
    op_type: str, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor | None:
    """The first of equal elements counts, and the axis goes."""
    if select_last_index:
        last = x.dim(axis) - 1
        backwards = op.Slice(x, [-1], [np.iinfo(np.int64).min], [axis], [-1])
        return last - emit(op_type, backwards, axis=axis, keepdims=keepdims)
    if keepdims:
        return emit(op_type, x, axis=axis, keepdims=0).unsqueeze(axis)
    return None


PLAIN_FORMS.add({name: functools.partial(_first_position, name) for name in ("ArgMax", "ArgMin")})


def along_last_axis(function: Callable[[Tensor], Tensor], x: Tensor, axis: int) -> Tensor:
    """Apply along `axis` a function that keeps the shape and works only along the last."""
    if axis == -1:
        return function(x)
    moved = x.moveaxis(axis, -1)
    return function(moved).assume(moved.shape).moveaxis(-1, axis)


@decomposition("Hardmax")
def hardmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return op.ArgMax(x, axis=axis).eq(places_along(x, axis)).astype(x.dtype)
