"""Reductions and running totals."""

from collections.abc import Callable
from typing import Any

import numpy as np

from graphport.importer.tensorflow.registry import tf_rule
from graphport.importer.tensorflow.rules.arithmetic import never_negative
from graphport.ir import Tensor, any_of, constant, loop, op, rank_of, vector, where
from graphport.ir.values import is_float
from graphport.maths import elementary, wrapping
from graphport.maths.axes import along, from_front, is_known, scalar
from graphport.maths.complex import squared_modulus


@tf_rule("Sum")
def reduce_sum(x: Tensor, axes: Tensor, *, keep_dims: bool) -> Tensor:
    axes = _axes(x, axes)
    if x.dtype.kind not in "iu" or x.const is not None or is_known(x):
        return x.sum(axes, keep_dims)
    return wrapping.total(x, axes, keep_dims)


@tf_rule("Mean")
def reduce_mean(x: Tensor, axes: Tensor, *, keep_dims: bool) -> Tensor:
    axes = _axes(x, axes)
    count = x.dims()[axes].prod()
    if x.dtype.kind in "iu":
        wide = np.dtype(f"{x.dtype.kind}8")
        total = reduce_sum(x.astype(wide), axes, keep_dims=keep_dims)
        return (total / op.Max(count, 1).astype(wide)).astype(x.dtype)
    mean = x.mean(axes, keep_dims)
    # The mean of nothing is NaN, where onnxruntime gives 0.
    return mean if count.const else mean / op.Min(count, 1).astype(x.dtype)


@tf_rule("Prod")
def reduce_prod(x: Tensor, axes: Tensor, *, keep_dims: bool) -> Tensor:
    axes = _axes(x, axes)
    if x.dtype.kind not in "iu" or x.const is not None or is_known(x):
        return x.prod(axes, keep_dims)
    return wrapping.product(x, axes, keep_dims)


@tf_rule("Max", "Min")
def reduce_extreme(x: Tensor, axes: Tensor, *, op_name: str, keep_dims: bool) -> Tensor:
    axes = _axes(x, axes)
    extreme = x.reduce(f"Reduce{op_name}", axes, keep_dims)
    if not is_float(x.dtype) or extreme == x or extreme.const is not None:
        return extreme
    # onnxruntime passes over most NaNs. A sum of magnitudes is NaN just when one of them is.
    return where(op.IsNaN(abs(x).sum(axes, keep_dims)), np.nan, extreme)


@tf_rule("All", "Any")
def reduce_logical(x: Tensor, axes: Tensor, *, op_name: str, keep_dims: bool) -> Tensor:
    axes = _axes(x, axes)
    return ~any_of(~x, axes, keep_dims) if op_name == "All" else any_of(x, axes, keep_dims)


@tf_rule("EuclideanNorm")
def euclidean_norm(x: Tensor, axes: Tensor, *, keep_dims: bool) -> Tensor:
    squares = reduce_sum(squared_modulus(x), axes, keep_dims=keep_dims)
    return op.Sqrt(squares.astype(np.float64) if x.dtype.kind in "iu" else squares).astype(x.dtype)


@tf_rule("ArgMax", "ArgMin")
def arg_extreme(x: Tensor, axis: Tensor, *, op_name: str, output_type: np.dtype[Any]) -> Tensor:
    if is_float(x.dtype):  # TensorFlow passes over NaNs, and onnxruntime stops at one that comes first
        x = where(op.IsNaN(x), -np.inf if op_name == "ArgMax" else np.inf, x)
    return along(axis, x, lambda axis: getattr(op, op_name)(x, axis=axis, keepdims=0))[0].astype(output_type)


@tf_rule("Cumsum", "Cumprod")
def cumulative(x: Tensor, axis: Tensor, *, op_name: str, exclusive: bool, reverse: bool) -> Tensor:
    running = op.CumSum if op_name == "Cumsum" else op.CumProd
    return running(x, scalar(axis), exclusive=exclusive or None, reverse=reverse or None)


@tf_rule("CumulativeLogsumexp")
def cumulative_logsumexp(x: Tensor, axis: Tensor, *, exclusive: bool, reverse: bool) -> list[Tensor]:
    def scan(axis: int) -> Tensor:
        rows = x.moveaxis(axis, 0)
        totals = _doubling_scan(_log_add, rows[::-1] if reverse else rows, exclusive, -np.inf)
        return (totals[::-1] if reverse else totals).moveaxis(0, axis)

    return along(axis, x, scan)


def _log_add(a: Tensor, b: Tensor) -> Tensor:
    high = op.Max(a, b)
    return where(op.IsInf(high), high, high + elementary.log1p(op.Exp(-abs(a - b))))


def _doubling_scan(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, exclusive: bool, unit: float) -> Tensor:
    """Running totals down the first axis, in log n steps."""

    def delayed(rows: Tensor, by: Any) -> Tensor:
        return op.Pad(rows, vector(by, 0), unit, [0])[: x.dim(0)].assume(x.shape)

    def step(_: Tensor, totals: Tensor, reach: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        return 2 * reach < x.dim(0), [combine(delayed(totals, reach), totals), 2 * reach], []

    return loop(step, [delayed(x, 1) if exclusive else x, constant(1)])[0]


def _axes(x: Tensor, axes: Tensor) -> Tensor:
    """Counted from the front: onnxruntime ignores the negative axes of an empty tensor."""
    if axes.const is not None and (x.known_shape is not None or never_negative(axes)):
        return vector(sorted({from_front(int(axis), x) for axis in axes.const.flat}))
    return vector(axes) % op.Max(rank_of(x), 1)
