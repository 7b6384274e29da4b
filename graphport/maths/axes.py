"""Axes, ranks and sizes that arrive as tensors, and may be known now or only as the graph runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from graphport.errors import GraphportError, InvalidModel, Unsupported
from graphport.ir import Dim, Tensor, arange, cond, constant, full, op, rank_of, where
from graphport.ir.rewrite import as_list, attributes_of, inputs_of
from graphport.maths.checks import in_range

Size = int | Tensor  # an int if it is known, and else an integer scalar

_MOST_ENTRIES = 64


def ranked(x: Tensor, rank: int) -> Tensor:
    """`x`, to which the op's definition gives this rank."""
    if x.known_shape is None:
        return op.Identity(x).assume([None] * rank)
    if x.rank != rank:
        raise InvalidModel(f"{x} must have the rank {rank}")
    return x


def scalar(x: Tensor) -> Tensor:
    """The only element of a tensor of any rank."""
    return x.reshape()


def index(value: Size) -> Tensor:
    """An int or an integer tensor, as an int64 tensor."""
    if isinstance(value, Tensor):
        return value.astype(np.int64)
    return constant(value, np.int64)


def before_narrowing(indices: Tensor) -> Tensor:
    """Indices as they were before a cast from int64, if there was one: within a loop, the iteration number itself."""
    node = indices.value.producer()
    source = node.inputs[0] if node is not None and node.op_type == "Cast" else None
    if source is None or Tensor(source).dtype != np.int64:
        return indices
    return Tensor(source, indices.builder)


def single(x: Tensor) -> Tensor:
    """In single precision."""
    return x.astype(np.float32)


def length(x: Tensor) -> int:
    """The number of elements in a vector that has one for each axis of something."""
    count = x.size().const
    if count is None:
        raise Unsupported(f"the length of {x.name!r} is unknown; --shape gives the inputs' shapes")
    if count > _MOST_ENTRIES:
        raise InvalidModel(f"{x.name!r} has {count} elements, which is too many for one to each axis")
    return int(count)


def entries(x: Tensor) -> list[Size]:
    """The elements of such a vector, each an int if it is known and else an int64 scalar."""
    parts = _packed_parts(x)
    if parts and x.items is None and x.size().const is not None:
        return [entry for part in parts for entry in entries(part)]
    flat = x.astype(np.int64).reshape(length(x))
    items = [None] * length(x) if flat.items is None else flat.items
    return [item if isinstance(item, int) else flat[i] for i, item in enumerate(items)]


def _packed_parts(x: Tensor) -> list[Tensor]:
    """What a matrix was stacked from. The IR tracks the known elements of vectors, but not of matrices."""
    node = x.value.producer()
    if node is None:
        return []
    if node.op_type == "Unsqueeze":
        return inputs_of(node)[:1]
    if node.op_type == "Concat" and attributes_of(node) == {"axis": 0}:
        return inputs_of(node)
    return []


def is_known(x: Tensor) -> bool:
    """Whether each element of a short integer vector or scalar is a number or a dimension's name."""
    return x.items is not None and None not in x.items.ravel().tolist()


def dimension(size: Tensor) -> Dim | None:
    """The number or name of a scalar size, if it has one."""
    return None if size.items is None else size.items.item()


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
    chosen = in_range(index(scalar(axis)) + x.rank, 2 * x.rank, "the axis") % x.rank

    def pick(first: int, *others: int) -> list[Tensor]:
        if not others:
            return as_list(build(first))
        return cond(chosen.eq(first), lambda: as_list(build(first)), lambda: pick(*others))

    return pick(*_fitting_axes(x, build))


def _fitting_axes(x: Tensor, build: Callable[[int], object]) -> list[int]:
    fitting = []
    errors: list[GraphportError] = []
    for axis in range(x.rank):
        try:
            build(axis)
        except GraphportError as error:
            errors.append(error)
        else:
            fitting.append(axis)
    if not fitting:
        raise errors[0] if errors else InvalidModel(f"{x} has no axis")
    return fitting


def align_front(small: Tensor, large: Tensor) -> Tensor:
    """Add axes to the end of `small`, so that it broadcasts against the leading axes of `large`."""
    if small.known_shape is not None and large.known_shape is not None:
        return small.unsqueeze(range(small.rank, large.rank))
    return small.reshape(small.dims(), full(rank_of(large) - rank_of(small), 1, np.int64))


def flatten_front(x: Tensor, like: Tensor) -> Tensor:
    """Merge the leading axes of `x`, which are those of `like`, into one."""
    return x.reshape(like.size(), x.dims(like.rank))


def numbered(shape: Tensor) -> Tensor:
    """A tensor of this shape in which each element is its own place in row-major order."""
    return arange(shape.prod()).reshape(shape)


def along_axis(x: Tensor, like: Tensor, axis: int) -> Tensor:
    """A vector with an entry for each place along an axis of `like`, made to broadcast against that."""
    return x.unsqueeze(range(1, like.rank - axis % like.rank))


def places_along(x: Tensor, axis: int) -> Tensor:
    """Counts along one axis of `x`, and broadcasts against it."""
    return along_axis(arange(x.dim(axis)), x, axis)


def strides_of(shape: Tensor) -> Tensor:
    """How many elements lie between neighbors along each axis, in row-major order."""
    axes = arange(shape.size())
    return where(axes > axes[:, None], shape, 1).prod(1)


def within_lengths(steps: Tensor, lengths: Tensor) -> Tensor:
    """[steps, batch, 1]: whether each step lies within its sample's length."""
    return (arange(steps)[:, None] < index(lengths)).unsqueeze(2)
