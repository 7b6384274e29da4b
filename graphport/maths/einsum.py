"""Einsum, with what the IR's op lacks: a result that repeats a label, and exact sums of integers."""

from __future__ import annotations

import re
from collections.abc import Sequence

from graphport.ir import Tensor, arange, op, where
from graphport.maths.reductions import total


def einsum(equation: str, inputs: Sequence[Tensor]) -> Tensor:
    """The equation names its result. A label that is repeated there puts the values on a diagonal."""
    operands, _, result = equation.replace(" ", "").partition("->")
    terms = operands.split(",")
    if inputs[0].dtype.kind in "iu":
        inputs, terms = zip(*(_presummed(x, term, equation) for x, term in zip(inputs, terms)))
    labels = _labels(result)
    distinct = dict.fromkeys(labels)
    y = op.Einsum(*inputs, equation=f"{','.join(terms)}->{''.join(distinct)}")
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
    positions = arange(x.dim(axis))
    x = x.unsqueeze(new_axis)
    is_diagonal = positions.unsqueeze(range(1, x.rank - axis)).eq(positions.unsqueeze(range(1, x.rank - new_axis)))
    return where(is_diagonal, x, 0)


def _presummed(x: Tensor, term: str, equation: str) -> tuple[Tensor, str]:
    """Without the axes that nothing else names, which onnxruntime would sum as doubles."""
    labels = _labels(term)
    lone = [i for i, label in enumerate(labels) if label != "..." and equation.count(label) == 1]
    if not lone:
        return x, term
    axes = [i - len(labels) if "..." in labels[:i] else i for i in lone]
    return total(x, axes), "".join(label for i, label in enumerate(labels) if i not in lone)
