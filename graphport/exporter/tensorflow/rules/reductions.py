"""Reductions, running totals and the softmax family."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from graphport.exporter.tensorflow.ops import emit, tf
from graphport.exporter.tensorflow.registry import COMPOSITES, PRIMITIVES, composite, primitive
from graphport.ir import Tensor, arange, op, rank_of, values, vector, where, widened

_ON_BOOLS = {"Max": "Any", "Min": "All"}


def _chosen(x: Tensor, axes: Tensor | None, noop_with_empty_axes: int) -> Tensor:
    """The axes as TensorFlow takes them: each once, and none for none."""
    axes = vector() if axes is None else vector(axes)
    if axes.const is not None and axes.const.size:
        return vector(np.unique(axes.const if not x.known_shape else axes.const % x.rank))
    if noop_with_empty_axes or (axes.size().const or 0) > 0:
        return axes
    return vector(axes, arange(rank_of(x) * axes.size().eq(0).astype(np.int64)))


def _reduce(
    op_type: str, x: Tensor, axes: Tensor | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Tensor:
    chosen = _chosen(x, axes, noop_with_empty_axes)
    if chosen.const is not None and not chosen.const.size:
        return x
    if op_type == "Mean" and x.dtype.kind in "iu":
        total = x.astype(np.int64).sum(chosen, keepdims=bool(keepdims))
        return (total / op.Max(x.dims()[chosen].prod(), 1)).astype(x.dtype)
    op_type = _ON_BOOLS.get(op_type, op_type) if x.dtype == np.bool_ else op_type
    return emit(op_type, x, chosen.astype(np.int32), keep_dims=bool(keepdims))  # the gradient takes no int64


PRIMITIVES.update({f"Reduce{name}": functools.partial(_reduce, name) for name in ("Max", "Mean", "Min", "Prod", "Sum")})


def _log_sum_exp(x: Tensor, axes: Tensor, keepdims: bool) -> Tensor:
    largest = x.max(axes, keepdims=True)
    shift = tf.StopGradient(where(op.IsInf(largest), 0, largest)).assume(largest.known_shape)
    return (op.Log(op.Exp(x - shift).sum(axes, keepdims=True)) + shift).sum(axes, keepdims)


def _derived(function: Callable[[Tensor, Tensor, bool], Tensor], needs_floats: bool) -> Callable[..., Tensor]:
    def rule(x: Tensor, axes: Tensor | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        wide = widened(x) if values.is_float(x.dtype) or not needs_floats else x.astype(np.float64)
        return function(wide, _chosen(x, axes, noop_with_empty_axes), bool(keepdims)).astype(x.dtype)

    return rule


COMPOSITES.update(
    ReduceL1=_derived(lambda x, *how: abs(x).sum(*how), needs_floats=False),
    ReduceL2=_derived(lambda x, *how: op.Sqrt((x * x).sum(*how)), needs_floats=True),
    ReduceLogSum=_derived(lambda x, *how: op.Log(x.sum(*how)), needs_floats=True),
    ReduceLogSumExp=_derived(_log_sum_exp, needs_floats=True),
    ReduceSumSquare=_derived(lambda x, *how: (x * x).sum(*how), needs_floats=False),
)


def _position(op_type: str, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    if select_last_index:
        last = x.dim(axis) - 1
        found = last - emit(op_type, op.Gather(x, arange(last, -1, -1), axis=axis), axis)
    else:
        found = emit(op_type, x, axis)
    return tf.ExpandDims(found, axis) if keepdims else found


PRIMITIVES.update({name: functools.partial(_position, name) for name in ("ArgMax", "ArgMin")})


def _running(op_type: str, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return emit(op_type, x, axis.reshape(), exclusive=bool(exclusive), reverse=bool(reverse))


PRIMITIVES.update(CumSum=functools.partial(_running, "Cumsum"), CumProd=functools.partial(_running, "Cumprod"))


def _along(function: Callable[[Tensor], Any], x: Tensor, axis: int) -> Tensor:
    """Apply what TensorFlow does only along the last axis."""
    if axis == -1:
        return function(x)
    moved = x.moveaxis(axis, -1)
    return function(moved).assume(moved.shape).moveaxis(-1, axis)


@primitive("Softmax")
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return _along(tf.Softmax, x, axis)


@primitive("LogSoftmax")
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return _along(tf.LogSoftmax, x, axis)


@composite("Hardmax")
def hardmax(x: Tensor, *, axis: int = -1) -> Tensor:
    places = arange(x.dim(axis)).unsqueeze(range(1, x.rank - axis % x.rank))
    return op.ArgMax(x, axis=axis).eq(places).astype(x.dtype)
