"""Einsum, with what the IR's op lacks: a result that repeats a label."""

from __future__ import annotations

import re
from collections.abc import Sequence

from graphport.ir import Tensor, arange, op, where
from graphport.maths.axes import along_axis


def einsum(equation: str, inputs: Sequence[Tensor]) -> Tensor:
    """The equation names its result. A label that is repeated there puts the values on a diagonal."""
    operands, _, result = equation.replace(" ", "").partition("->")
    labels = _labels(result)
    distinct = dict.fromkeys(labels)
    y = op.Einsum(*inputs, equation=f"{operands}->{''.join(distinct)}")
    extra_axes = y.rank - len(distinct) if len(distinct) < len(labels) else 0  # that an ellipsis spans, beyond one

    def axis_at(position: int) -> int:
        return position + extra_axes if "..." in labels[:position] else position

    for position, label in enumerate(labels):
        if label in labels[:position]:
            y = _on_diagonal(y, axis_at(labels.index(label)), axis_at(position))
    return y


def _labels(term: str) -> list[str]:
    return re.findall(r"\.\.\.|.", term)


def _on_diagonal(x: Tensor, axis: int, new_axis: int) -> Tensor:
    """Add a later axis as long as `axis`, with zeros wherever the two differ."""
    x = x.unsqueeze(new_axis)
    places = arange(x.dim(axis))
    is_diagonal = along_axis(places, x, axis).eq(along_axis(places, x, new_axis))
    return where(is_diagonal, x, 0)
