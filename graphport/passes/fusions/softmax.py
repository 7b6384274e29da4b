"""Finds a softmax or its logarithm that is spelled out, as JAX and hand-written attention have them."""

from __future__ import annotations

from graphport.ir import Tensor, op
from graphport.passes.patterns import Patterns, made_by, parts_of, scalar, source_of

rules = Patterns()


@rules.on("Div")
def _softmax(y: Tensor, powers: Tensor, total: Tensor) -> Tensor | None:
    shifted = source_of(powers, "Exp")
    found = _logits(shifted, total)
    if found is None:
        return None
    x, axis = found
    return op.Softmax(x, axis=axis)


@rules.on("Sub")
def _log_softmax(y: Tensor, shifted: Tensor, log_total: Tensor) -> Tensor | None:
    total = source_of(log_total, "Log")
    found = _logits(shifted, total)
    if found is None:
        return None
    x, axis = found
    return op.LogSoftmax(x, axis=axis)


def _logits(shifted: Tensor | None, total: Tensor | None) -> tuple[Tensor, int] | None:
    """x and an axis, if `shifted` is x less its maximum along that, and `total` the sum of its exponentials."""
    if shifted is None or total is None:
        return None
    summed = _reduced(total, "ReduceSum")
    if summed is None or made_by(summed[0], "Exp") != [shifted]:
        return None
    x, maximum = parts_of(shifted, 2, "Sub")
    axis = summed[1]
    if x is None or _reduced(maximum, "ReduceMax") != (x, axis):
        return None
    return x, axis


def _reduced(y: Tensor, op_type: str) -> tuple[Tensor, int] | None:
    """The tensor and the one axis that this op reduces to give `y`, which keeps that axis or has it put back."""
    squeezed, put_back = parts_of(y, 2, "Unsqueeze")
    result = y if squeezed is None else squeezed
    x, axes = parts_of(result, 2, op_type)
    axis = scalar(axes)
    if axis is None or not x.rank or y.rank != x.rank:
        return None
    if squeezed is not None and scalar(put_back) not in (axis % x.rank, axis % x.rank - x.rank):
        return None
    return x, int(axis) % x.rank
