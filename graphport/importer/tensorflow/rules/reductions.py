"""Reductions and running totals."""

import numpy as np

from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor, op
from graphport.maths import cumulative, reductions
from graphport.maths.axes import along, scalar

_REDUCTIONS = {
    "All": reductions.all_true,
    "Any": reductions.any_true,
    "EuclideanNorm": reductions.euclidean_norm,
    "Max": reductions.maximum,
    "Mean": reductions.mean,
    "Min": reductions.minimum,
    "Prod": reductions.product,
    "Sum": reductions.total,
}


@tf_rule(*_REDUCTIONS)
def reduce(x: Tensor, axes: Tensor, *, op_name: str, keep_dims: bool) -> Tensor:
    return _REDUCTIONS[op_name](x, axes, keep_dims)


@tf_rule("ArgMax", "ArgMin")
def arg_extreme(x: Tensor, axis: Tensor, *, op_name: str, output_type: np.dtype) -> Tensor:
    search = reductions.argmax if op_name == "ArgMax" else reductions.argmin
    [positions] = along(axis, x, lambda chosen: search(x, chosen))
    return positions.astype(output_type)


@tf_rule("Cumsum", "Cumprod")
def running_total(x: Tensor, axis: Tensor, *, op_name: str, exclusive: bool, reverse: bool) -> Tensor:
    running = op.CumSum if op_name == "Cumsum" else op.CumProd
    return running(x, scalar(axis), exclusive=exclusive or None, reverse=reverse or None)


@tf_rule("CumulativeLogsumexp")
def cumulative_logsumexp(x: Tensor, axis: Tensor, *, exclusive: bool, reverse: bool) -> list[Tensor]:
    return along(axis, x, lambda chosen: cumulative.log_sum_exp(x, chosen, exclusive, reverse))
