"""Reductions, running totals and the softmax family."""

from __future__ import annotations

import functools

import numpy as np

from graphport.exporter.forms import in_short_sums
from graphport.exporter.tensorflow.ops import emit, tf
from graphport.exporter.tensorflow.registry import LATE_RULES, rule
from graphport.ir import Tensor
from graphport.passes.decompose.reductions import along_last_axis

_OPS = {"ReduceMax": "Max", "ReduceMean": "Mean", "ReduceMin": "Min", "ReduceProd": "Prod", "ReduceSum": "Sum"}
_ON_BOOLS = _OPS | {"ReduceMax": "Any", "ReduceMin": "All"}


def _reduce(op_type: str, x: Tensor, axes: Tensor, *, keepdims: int = 1) -> Tensor:
    staged = in_short_sums(op_type, x, axes, bool(keepdims))
    if staged is not None:
        return staged
    ops = _ON_BOOLS if x.dtype == np.bool_ else _OPS
    return emit(ops[op_type], x, axes.astype(np.int32), keep_dims=bool(keepdims))  # the gradient takes no int64


def _position(op_type: str, x: Tensor, *, axis: int = 0) -> Tensor:
    return emit(op_type, x, axis)


def _cumulative(op_type: str, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return emit(op_type, x, axis.reshape(), exclusive=bool(exclusive), reverse=bool(reverse))


LATE_RULES.add({name: functools.partial(_reduce, name) for name in _OPS}, ignores=["noop_with_empty_axes"])
LATE_RULES.add({name: functools.partial(_position, name) for name in ("ArgMax", "ArgMin")}, ignores=["keepdims"])
LATE_RULES.add(
    {"CumSum": functools.partial(_cumulative, "Cumsum"), "CumProd": functools.partial(_cumulative, "Cumprod")}
)


@rule("Softmax")
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return along_last_axis(tf.Softmax, x, axis)


@rule("LogSoftmax")
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return along_last_axis(tf.LogSoftmax, x, axis)
