"""What the rules share for reading axes, sizes and other settings, which TensorFlow passes as tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphport.errors import GraphportError, InvalidModel, Unsupported
from graphport.ir import Tensor, cond, constant, full, op, rank_of
from graphport.ir.rewrite import as_list, attributes_of, inputs_of

_MOST_ENTRIES = 64


def ranked(x: Tensor, rank: int) -> Tensor:
    """`x`, to which the op's definition gives this rank."""
    if x.known_shape is None:
        return op.Identity(x).assume([None] * rank)
    if x.rank != rank:
        raise InvalidModel(f"{x} must have the rank {rank}")
    return x


def scalar(x: Tensor) -> Tensor:
    """TensorFlow takes a vector of one element in many places where it asks for a scalar."""
    return x.reshape()


def length(x: Tensor) -> int:
    """The number of elements in a vector that has one for each axis of something."""
    count = x.size().const
    if count is None:
        raise Unsupported(f"the length of {x.name!r} is unknown; --shape gives the inputs' shapes")
    if count > _MOST_ENTRIES:
        raise InvalidModel(f"{x.name!r} has {count} elements, which is too many for one to each axis")
    return int(count)


def entries(x: Tensor) -> list[Any]:
    """The elements of such a vector, each an int if it is known and else an int64 scalar."""
    node = x.value.producer()
    # The IR knows only vectors in part, so look through the packing of a matrix such as a Pad's.
    is_packed = node and (node.op_type == "Unsqueeze" or (node.op_type, attributes_of(node)) == ("Concat", {"axis": 0}))
    if node and is_packed and x.items is None and x.size().const is not None:
        parts = inputs_of(node)[: 1 if node.op_type == "Unsqueeze" else None]
        return [entry for part in parts for entry in entries(part)]
    flat = x.astype(np.int64).reshape(length(x))
    items = [None] * length(x) if flat.items is None else flat.items
    return [item if isinstance(item, int) else flat[i] for i, item in enumerate(items)]


def is_known(x: Tensor) -> bool:
    """Whether each element of a short integer vector or scalar is a number or a dimension's name."""
    return x.items is not None and None not in x.items.ravel().tolist()


def from_front(axis: int, x: Tensor, added: int = 0) -> int:
    """An axis of `x` (with `added` more axes), counted from the front if the rank is known."""
    if x.known_shape is None:
        return axis
    rank = x.rank + added
    if not -rank <= axis < rank:
        raise InvalidModel(f"the axis {axis} is out of range for the rank {rank}")
    return axis % rank


def along(axis: Tensor, x: Tensor, build: Callable[[int], Tensor | Sequence[Tensor]]) -> list[Tensor]:
    """`build(axis)` for an axis of `x`. One that is not a constant picks a branch, among those that fit the shapes."""
    if axis.known is not None:
        return as_list(build(from_front(axis.known.item(), x)))
    chosen = scalar(axis).astype(np.int64) % x.rank
    errors = []

    def fits(candidate: int) -> bool:
        try:
            build(candidate)
        except GraphportError as error:
            errors.append(error)
            return False
        return True

    def pick(first: int, *others: int) -> list[Tensor]:
        if not others:
            return as_list(build(first))
        return cond(chosen.eq(first), lambda: as_list(build(first)), lambda: pick(*others))

    candidates = list(filter(fits, range(x.rank)))
    if not candidates:
        raise errors[0] if errors else InvalidModel(f"{x} has no axis")
    return pick(*candidates)


def align_front(small: Tensor, large: Tensor) -> Tensor:
    """Add axes to the end of `small`, so that it broadcasts against the leading axes of `large`."""
    if small.known_shape is not None and large.known_shape is not None:
        return small.unsqueeze(range(small.rank, large.rank))
    return small.reshape(small.dims(), full(rank_of(large) - rank_of(small), 1, np.int64))


def index(value: Any) -> Tensor:
    """An int or an integer tensor, as an int64 tensor."""
    return value.astype(np.int64) if isinstance(value, Tensor) else constant(value, np.int64)


def single(x: Tensor) -> Tensor:
    """In single precision, in which TensorFlow's image ops work whatever they are given."""
    return x.astype(np.float32)
