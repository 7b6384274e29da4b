"""Sequences, of which a format need only grow and shrink the end, and Scan as a Loop."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from graphport.ir import Iteration, Tensor, arange, cond, loop, op, vector, where
from graphport.maths.scan import scan
from graphport.maths.signs import assume_never_negative
from graphport.passes.decompose.indexing import from_the_front
from graphport.passes.decompose.registry import DECOMPOSITIONS, decomposition, plain_form


def sequence_of(count: Tensor, element: Callable[[Tensor], Tensor], dtype: DTypeLike) -> Tensor:
    """The sequence of `element(i)` for each i below `count`."""

    def step(i: Tensor, items: Tensor) -> Iteration:
        return None, [op.SequenceInsert(items, element(i))], []

    return loop(step, [op.SequenceEmpty(dtype=dtype)], trips=count)[0]


@decomposition("SequenceConstruct")
def sequence_construct(*xs: Tensor) -> Tensor:
    items = op.SequenceEmpty(dtype=xs[0].dtype)
    for x in xs:
        items = op.SequenceInsert(items, x)
    return items


@plain_form("SequenceInsert")
def insert_at_the_end(items: Tensor, x: Tensor, position: Tensor | None = None) -> Tensor | None:
    if position is None:
        return None
    count = op.SequenceLength(items)
    place = from_the_front(position.reshape().astype(np.int64), count)

    def element(i: Tensor) -> Tensor:
        source = where(i > place, i - 1, i)
        return cond(i.eq(place), lambda: [x], lambda: [op.SequenceAt(items, source)])[0]

    return sequence_of(count + 1, element, items.dtype)


@plain_form("SequenceErase")
def erase_at_the_end(items: Tensor, position: Tensor | None = None) -> Tensor | None:
    if position is None:
        return None
    count = op.SequenceLength(items)
    place = from_the_front(position.reshape().astype(np.int64), count)
    return sequence_of(count - 1, lambda i: op.SequenceAt(items, where(i < place, i, i + 1)), items.dtype)


@decomposition("SplitToSequence")
def split_to_sequence(x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> Tensor:
    if split is None:
        return sequence_of(x.dim(axis), lambda i: op.Gather(x, i.unsqueeze(0) if keepdims else i, axis=axis), x.dtype)
    split = split.astype(np.int64)
    edges = vector(0, op.CumSum(split, 0)) if split.rank else arange(0, x.dim(axis) + split, split)

    def part(i: Tensor) -> Tensor:
        return op.Slice(x, vector(edges[i]), vector(edges[i + 1]), [axis])

    return sequence_of(edges.size() - 1, part, x.dtype)


def _row(x: Tensor, iteration: Tensor) -> Tensor:
    return x[assume_never_negative(iteration)]


DECOMPOSITIONS.add({"Scan": functools.partial(scan, row=_row)})
