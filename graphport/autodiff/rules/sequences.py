"""Sequences and optionals.

The gradient of a sequence is a sequence of the same length, in which a scalar zero may stand for an element of any
shape. That of an optional is the gradient of what it holds.
"""

from __future__ import annotations

from graphport.autodiff.driver import zeros
from graphport.autodiff.registry import Gradients, gradient
from graphport.ir import Iteration, Tensor, constant, loop, op


@gradient("Optional", "OptionalGetElement")
def optional(g: Tensor, out: Tensor, x: Tensor) -> Gradients:
    return (g,)


@gradient("SequenceConstruct")
def construct(g: Tensor, out: Tensor, *elements: Tensor) -> Gradients:
    return [_element(g, constant(i), x) for i, x in enumerate(elements)]


@gradient("SequenceAt")
def at(g: Tensor, out: Tensor, sequence: Tensor, position: Tensor) -> Gradients:
    def update(total: Tensor | None) -> Tensor:
        total = zeros(sequence) if total is None else total
        i = position.astype("int64") % op.SequenceLength(total)
        return op.SequenceInsert(op.SequenceErase(total, i), op.SequenceAt(total, i) + g, i)

    return (update,)


@gradient("SequenceInsert")
def insert(g: Tensor, out: Tensor, sequence: Tensor, x: Tensor, position: Tensor | None = None) -> Gradients:
    # A negative position counts from the end of the shorter sequence.
    i = constant(-1) if position is None else position - (position < 0).astype(position.dtype)
    return op.SequenceErase(g, i), _element(g, i, x)


@gradient("SequenceErase")
def erase(g: Tensor, out: Tensor, sequence: Tensor, position: Tensor | None = None) -> Gradients:
    i = None if position is None else position.astype("int64") % (op.SequenceLength(g) + 1)
    return (op.SequenceInsert(g, constant(0, g.dtype), i),)


@gradient("ConcatFromSequence")
def concatenate(g: Tensor, out: Tensor, sequence: Tensor, *, axis: int, new_axis: int = 0) -> Gradients:
    if new_axis:
        return (op.SplitToSequence(g, axis=axis, keepdims=0),)
    (lengths,) = loop(
        lambda i: (None, [], [op.SequenceAt(sequence, i).dim(axis)]), [], trips=op.SequenceLength(sequence)
    )
    return (op.SplitToSequence(g, lengths, axis=axis),)


@gradient("SplitToSequence")
def split(
    g: Tensor, out: Tensor, x: Tensor, lengths: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> Gradients:
    def append(i: Tensor, whole: Tensor) -> Iteration:
        return None, [op.SequenceInsert(whole, _element(g, i, op.SequenceAt(out, i)))], []

    (whole,) = loop(append, [op.SequenceEmpty(dtype=x.dtype)], trips=op.SequenceLength(g))
    return (op.ConcatFromSequence(whole, axis=axis, new_axis=lengths is None and not keepdims),)


def _element(g: Tensor, i: Tensor, like: Tensor) -> Tensor:
    return op.Expand(op.SequenceAt(g, i), like.dims())
