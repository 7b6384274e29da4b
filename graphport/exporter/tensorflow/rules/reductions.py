"""Reductions, running totals and the softmax family."""

from __future__ import annotations

import functools

import numpy as np

from graphport.exporter.tensorflow.ops import emit, tf
from graphport.exporter.tensorflow.registry import LATE_RULES, rule
from graphport.ir import Tensor
from graphport.passes.decompose.reductions import along_last_axis

_ON_BOOLS = {"Max": "Any", "Min": "All"}


def _reduce(op_type: str, x: Tensor, axes: Tensor, *, keepdims: int = 1) -> Tensor:
    if x.dtype == np.bool_:
        op_type = _ON_BOOLS.get(op_type, op_type)
    result: Tensor = emit(op_type, x, axes.astype(np.int32), keep_dims=bool(keepdims))  # the gradient takes no int64
    return result


def _position(op_type: str, x: Tensor, *, axis: int = 0) -> Tensor:
    result: Tensor = emit(op_type, x, axis)
    return result


def _cumulative(op_type: str, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    result: Tensor = emit(op_type, x, axis.reshape(), exclusive=bool(exclusive), reverse=bool(reverse))
    return result


LATE_RULES.add(
    {f"Reduce{name}": functools.partial(_reduce, name) for name in ("Max", "Mean", "Min", "Prod", "Sum")},
    ignores=["noop_with_empty_axes"],
)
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
