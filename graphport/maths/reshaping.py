"""Ops that make tensors of a shape, or put the same elements in another one. Their settings may be tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphport.errors import InvalidModel
from graphport.ir import Dim, Shape, Tensor, arange, concat, constant, dims, full, op, vector, where
from graphport.ir.values import is_float
from graphport.maths.axes import Size, entries, from_front, index, length, ranked, scalar
from graphport.maths.checks import checked

Target = list[Dim | None]  # what is known of the sizes that a reshape asks for


def reshape(x: Tensor, shape: Tensor) -> Tensor:
    """One size may be -1, and 0 means 0. The target becomes a constant wherever ONNX's 0 or -1 can say the same."""
    if shape.const is not None and (shape.const > 0).all():
        return x.reshape(shape.const)
    items = vector(shape).items
    if items is None:
        return x.reshape(shape)
    source = x.known_shape
    target = _completed(items.tolist(), source)
    if 0 in target and -1 in target:  # ONNX refuses this, though it is the same rule
        rest = op.Max(x.dims(), 1).prod() / op.Max(vector(shape), 1).prod()
        return x.reshape([rest if dim == -1 else given for dim, given in zip(target, entries(shape))])
    if tuple(target) == source:
        return x
    if dims.is_static(target):
        return x.reshape([dim for dim in target if isinstance(dim, int)])
    if 0 not in target:
        copying = _copying(target, source or ())
        if dims.is_static(copying):
            return op.Reshape(x, copying)
        open_sizes = [dim for dim in target if not isinstance(dim, int) or dim < 0]
        if len(open_sizes) == 1:
            return op.Reshape(x, [dim if isinstance(dim, int) else -1 for dim in target]).assume(target)
    return x.reshape([dim if isinstance(dim, int) else given for dim, given in zip(target, entries(shape))])


def infers_a_size(x: Tensor, shape: Tensor) -> bool:
    """Whether `reshape` may work one size out from the others, without proof that it is the one asked for."""
    if shape.const is not None:
        return False
    items = vector(shape).items
    if items is None or -1 in items.tolist() or dims.is_static(items.tolist()):
        return False
    target = items.tolist()
    source = x.known_shape
    if source is not None and None not in target and dims.product(target) == dims.product(source):
        return False
    if None in target and _completed(target, source) != target:
        return True
    is_copied = dims.is_static(_copying(target, source or ()))
    return not is_copied and sum(not isinstance(dim, int) for dim in target) == 1


def _completed(target: Target, source: Shape | None) -> Target:
    """The target with its one open size worked out, where the source's sizes tell it."""
    sizes = [dim for dim in target if dim is not None and dim != -1]
    if source is None or len(sizes) != len(target) - 1:
        return target
    if 0 in sizes:  # the missing size of an empty tensor is found by leaving the zeros out
        if -1 not in target:
            return target
        sizes = [dim for dim in sizes if dim != 0]
        source = tuple(dim for dim in source if dim != 0)
    rest = dims.quotient(source, sizes)
    if rest is None:
        return target
    return [rest if dim in (-1, None) else dim for dim in target]


def _copying(target: Target, source: Shape) -> Target:
    """The target with ONNX's 0, "as before", for each named size that keeps its place."""
    copying = list(target)
    for axis, (wanted, present) in enumerate(zip(target, source)):
        if isinstance(wanted, str) and wanted == present:
            copying[axis] = 0
    return copying


def expand_dims(x: Tensor, axis: Tensor) -> Tensor:
    if axis.const is None:
        return x.unsqueeze(axis)
    return x.unsqueeze(from_front(axis.const.item(), x, added=1))


def squeeze(x: Tensor, axes: Sequence[int] = ()) -> Tensor:
    """With no axes, all that have the size 1."""
    if axes:
        return x.squeeze(sorted({from_front(axis, x) for axis in axes}))
    if dims.is_static(x.known_shape):
        return x.squeeze([axis for axis, dim in enumerate(x.shape) if dim == 1])
    return op.Squeeze(x)


def transpose(x: Tensor, perm: Tensor) -> Tensor:
    if x.known_shape is None:
        x = ranked(x, length(perm))
    if perm.known is not None:
        return x.transpose(perm.known) if x.rank > 1 else x
    # ONNX's permutation is an attribute, so find where each element comes from.
    uses = (index(perm) % max(x.rank, 1)).eq(arange(x.rank)[:, None]).astype(np.int64).sum(1)
    x = checked(x, uses.eq(1), "a permutation must name each axis once")
    strides = vector([x.dims(axis + 1).prod() for axis in range(x.rank)])
    sources = constant(0)
    for place in range(x.rank):
        axis = perm[place]
        sources = sources.unsqueeze(-1) + arange(x.dims()[axis]) * strides[axis]
    return x.reshape(x.size())[sources]


def unstack(x: Tensor, count: int, axis: int = 0) -> list[Tensor]:
    return [op.Gather(x, i, axis=from_front(axis, x)) for i in range(count)]


def split_equally(x: Tensor, count: int, axis: int) -> Sequence[Tensor]:
    size = x.dim(axis).const
    if size is not None and size % count:
        raise InvalidModel(f"an axis of {size} cannot be split into {count} equal parts")
    return op.Split(x, vector([x.dim(axis) / count] * count), axis=axis, outputs=count)


def split(x: Tensor, sizes: Tensor, count: int, axis: int) -> Sequence[Tensor]:
    """Into `count` parts of these sizes. One size may be -1, for the rest."""
    sizes = vector(sizes)
    if sizes.items is None or any(size in (-1, None) for size in sizes.items):
        sizes = where(sizes < 0, x.dim(axis) - sizes.sum() - 1, sizes)
    return op.Split(x, sizes, axis=axis, outputs=count)


def tile(x: Tensor, multiples: Tensor) -> Tensor:
    if multiples.const is not None and (multiples.const == 1).all():
        return x
    return op.Tile(x, vector(multiples))


def repeat(x: Tensor, count: Size, axis: int) -> Tensor:
    """Each slice along an axis, which is counted from the front, so many times in a row."""
    if isinstance(count, int) and count == 1:
        return x
    copies = x.unsqueeze(axis + 1).expand(count, [1] * (x.rank - axis - 1))
    return reshape(copies, vector(x.dims(0, axis), x.dim(axis) * count, x.dims(axis + 1)))


def broadcast_to(x: Tensor, shape: Tensor) -> Tensor:
    expanded = x.expand(shape)
    wanted = vector(shape).items
    return x if expanded == x else expanded.assume(wanted)


def broadcast_shapes(a: Tensor, b: Tensor) -> Tensor:
    a, b = aligned_shapes(a, b)
    return where(a.eq(1), b, a)


def aligned_shapes(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Two shapes, with ones in front of the shorter."""

    def lengthened(shape: Tensor, other: Tensor) -> Tensor:
        missing = op.Max(other.size() - shape.size(), 0)
        return concat([full(missing, 1, shape.dtype), shape])

    return lengthened(a, b), lengthened(b, a)


def fill(shape: Tensor, value: Tensor) -> Tensor:
    value = scalar(value)
    if value.const is None:
        return full(shape, value, value.dtype)
    return full(shape, value.const[()], value.dtype)


def sequence(start: Tensor, limit: Tensor, step: Tensor) -> Tensor:
    """NumPy's `arange`, in the type of its bounds."""
    start = scalar(start)
    limit = scalar(limit)
    step = scalar(step)
    if not is_float(start.dtype):
        return op.Range(start, limit, step)
    # onnxruntime's Range adds up the steps, and their rounding errors with them.
    count = op.Ceil(abs((limit - start) / step))
    return start + arange(count).astype(start.dtype) * step


def linspace(start: Tensor, stop: Tensor, count: Tensor) -> Tensor:
    steps = arange(count)
    last = op.Max(index(count) - 1, 1)
    is_last = steps.eq(last)
    step = (stop - start) / last.astype(start.dtype)
    return where(is_last, stop, start + step * steps.astype(start.dtype))
