"""Ops that read shapes, make tensors of a shape, or put the same elements in another one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphport.errors import InvalidModel
from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import (
    Tensor,
    arange,
    concat,
    constant,
    dims,
    full,
    ones_like,
    op,
    rank_of,
    stack,
    vector,
    where,
    zeros,
    zeros_like,
)
from graphport.ir.values import is_float
from graphport.maths.axes import along, entries, from_front, length, ranked, scalar
from graphport.maths.rows import positions

DType = np.dtype[Any]


@tf_rule("Shape")
def shape(x: Tensor, *, out_type: DType) -> Tensor:
    return x.dims().astype(out_type)


@tf_rule("ShapeN")
def shape_n(tensors: Sequence[Tensor], *, out_type: DType) -> list[Tensor]:
    return [x.dims().astype(out_type) for x in tensors]


@tf_rule("Size")
def size(x: Tensor, *, out_type: DType) -> Tensor:
    return x.size().astype(out_type)


@tf_rule("Rank")
def rank(x: Tensor) -> Tensor:
    return rank_of(x).astype(np.int32)


@tf_rule("Reshape")
def reshape(x: Tensor, shape: Tensor) -> Tensor:
    """The target becomes a constant wherever ONNX's 0 ("as before") or -1 can say the same."""
    source = x.known_shape
    items = vector(shape).items
    if items is None:
        return x.reshape(shape)
    target = items.tolist()
    sizes = [dim for dim in target if dim not in (-1, None)]
    if source is not None and len(sizes) == len(target) - 1:
        # TensorFlow finds the missing size of an empty tensor too, by leaving the zeros out.
        rest = dims.quotient([dim for dim in source if dim or 0 not in sizes], [dim for dim in sizes if dim])
        if rest is not None and (-1 in target or 0 not in sizes):
            target = [rest if dim in (-1, None) else dim for dim in target]
    if 0 in target and -1 in target:  # ONNX refuses this, though it is the same rule
        rest = op.Max(x.dims(), 1).prod() / op.Max(vector(shape), 1).prod()
        return x.reshape([rest if dim == -1 else given for dim, given in zip(target, entries(shape))])
    if tuple(target) == source:
        return x
    if dims.is_static(target):
        return x.reshape(target)
    copied = [
        0 if isinstance(dim, str) and (source or ())[i : i + 1] == (dim,) else dim for i, dim in enumerate(target)
    ]
    if 0 not in target and dims.is_static(copied):
        return op.Reshape(x, copied)
    if 0 not in target and sum(isinstance(dim, int) and dim > 0 for dim in target) == len(target) - 1:
        return op.Reshape(x, [dim if isinstance(dim, int) else -1 for dim in target]).assume(target)
    return x.reshape([dim if isinstance(dim, int) else given for dim, given in zip(target, entries(shape))])


@tf_rule("ExpandDims")
def expand_dims(x: Tensor, axis: Tensor) -> Tensor:
    return x.unsqueeze(axis if axis.const is None else from_front(axis.const.item(), x, added=1))


@tf_rule("Squeeze")
def squeeze(x: Tensor, *, squeeze_dims: list[int]) -> Tensor:
    if squeeze_dims:
        return x.squeeze(sorted({from_front(axis, x) for axis in squeeze_dims}))
    return (
        x.squeeze([i for i, dim in enumerate(x.shape) if dim == 1]) if dims.is_static(x.known_shape) else op.Squeeze(x)
    )


@tf_rule("Transpose")
def transpose(x: Tensor, perm: Tensor) -> Tensor:
    x = ranked(x, length(perm)) if x.known_shape is None else x
    if perm.known is not None:
        return x.transpose(perm.known) if x.rank > 1 else x
    # ONNX's permutation is an attribute, so find where each element comes from.
    strides = vector([x.dims(axis + 1).prod() for axis in range(x.rank)])
    sources = constant(0)
    for axis in (perm[i] for i in range(x.rank)):
        sources = sources.unsqueeze(-1) + arange(x.dims()[axis]) * strides[axis]
    return x.reshape(x.size())[sources]


@tf_rule("Pack")
def pack(values: Sequence[Tensor], *, axis: int) -> Tensor:
    return stack(values, from_front(axis, values[0], added=1))


@tf_rule("Unpack")
def unpack(x: Tensor, *, num: int, axis: int) -> list[Tensor]:
    return [op.Gather(x, i, axis=from_front(axis, x)) for i in range(num)]


@tf_rule("ConcatV2")
def concat_v2(values: Sequence[Tensor], axis: Tensor) -> list[Tensor]:
    like = next((x for x in values if x.known_shape is not None), values[0])
    return along(axis, like, lambda axis: concat(values, axis))


@tf_rule("Concat")
def concat_v1(axis: Tensor, values: Sequence[Tensor]) -> list[Tensor]:
    return concat_v2(values, axis)


@tf_rule("ParallelConcat")
def parallel_concat(values: Sequence[Tensor]) -> Tensor:
    return concat(values)


@tf_rule("ConcatOffset")
def concat_offset(axis: Tensor, shapes: Sequence[Tensor]) -> list[Tensor]:
    count = shapes[0].size()
    is_axis = arange(count).eq(axis.astype(np.int64) % count).astype(shapes[0].dtype)
    return [sum(shapes[:i], zeros_like(is_axis)) * is_axis for i in range(len(shapes))]


@tf_rule("Split")
def split(axis: Tensor, x: Tensor, *, num_split: int) -> list[Tensor]:
    def equally(axis: int) -> Sequence[Tensor]:
        if (size := x.dim(axis).const) is not None and size % num_split:
            raise InvalidModel(f"an axis of {size} cannot be split into {num_split} equal parts")
        return op.Split(x, vector([x.dim(axis) / num_split] * num_split), axis=axis, outputs=num_split)

    return [x] if num_split == 1 else along(axis, x, equally)


@tf_rule("SplitV")
def split_v(x: Tensor, sizes: Tensor, axis: Tensor, *, num_split: int) -> list[Tensor]:
    def parts(axis: int) -> Sequence[Tensor]:
        given = vector(sizes)
        if given.items is None or any(size in (-1, None) for size in given.items):
            given = where(given < 0, x.dim(axis) - given.sum() - 1, given)
        return op.Split(x, given, axis=axis, outputs=num_split)

    return [x] if num_split == 1 else along(axis, x, parts)


@tf_rule("Tile")
def tile(x: Tensor, multiples: Tensor) -> Tensor:
    if multiples.const is not None and (multiples.const == 1).all():
        return x
    return op.Tile(x, vector(multiples))


@tf_rule("BroadcastTo")
def broadcast_to(x: Tensor, shape: Tensor) -> Tensor:
    expanded = x.expand(shape)
    wanted = vector(shape).items
    return expanded if expanded == x else expanded.assume(wanted)


@tf_rule("BroadcastArgs")
def broadcast_args(a: Tensor, b: Tensor) -> Tensor:
    a, b = _same_length(a, b), _same_length(b, a)
    return where(a.eq(1), b, a)


@tf_rule("BroadcastGradientArgs")
def broadcast_gradient_args(a: Tensor, b: Tensor) -> list[Tensor]:
    """The axes over which each side's gradient is summed: all where it has one element, unless the shapes are equal."""
    sides = _same_length(a, b), _same_length(b, a)
    differ = abs(sides[0] - sides[1]).sum() + abs(a.size() - b.size()).astype(a.dtype) > 0
    return [positions(side.eq(1) & differ).astype(a.dtype) for side in sides]


def _same_length(shape: Tensor, other: Tensor) -> Tensor:
    return concat([full(op.Max(other.size() - shape.size(), 0), 1, shape.dtype), shape])


@tf_rule("Fill")
def fill(shape: Tensor, value: Tensor) -> Tensor:
    value = scalar(value)
    return full(shape, value if value.const is None else value.const[()], value.dtype)


@tf_rule("Empty")
def empty(shape: Tensor, *, dtype: DType) -> Tensor:
    return zeros(shape, dtype)


@tf_rule("ZerosLike", "OnesLike")
def filled_like(x: Tensor, *, op_name: str) -> Tensor:
    return zeros_like(x) if op_name == "ZerosLike" else ones_like(x)


@tf_rule("Range")
def range_(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    start = scalar(start)
    limit = scalar(limit)
    delta = scalar(delta)
    if not is_float(start.dtype):
        return op.Range(start, limit, delta)
    # onnxruntime adds up the steps, and their rounding errors with them.
    return start + arange(op.Ceil(abs((limit - start) / delta))).astype(start.dtype) * delta


@tf_rule("LinSpace")
def lin_space(start: Tensor, stop: Tensor, count: Tensor) -> Tensor:
    steps = arange(count)
    last = op.Max(count.astype(np.int64) - 1, 1)
    return where(steps.eq(last), stop, start + (stop - start) / last.astype(start.dtype) * steps.astype(start.dtype))
