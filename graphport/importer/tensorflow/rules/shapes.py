"""Ops that read shapes, make tensors of a shape, or put the same elements in another one."""

from collections.abc import Sequence

import numpy as np

from graphport.importer.tensorflow.driver import Importer
from graphport.importer.tensorflow.registry import tf_rule
from graphport.importer.tensorflow.rules.checks import require_at_most, require_equal
from graphport.ir import Tensor, arange, concat, ones_like, rank_of, stack, vector, zeros, zeros_like
from graphport.maths import reshaping
from graphport.maths.axes import along, dimension, from_front
from graphport.maths.rows import positions


@tf_rule("Shape")
def shape(x: Tensor, *, out_type: np.dtype) -> Tensor:
    return x.dims().astype(out_type)


@tf_rule("ShapeN")
def shape_n(tensors: Sequence[Tensor], *, out_type: np.dtype) -> list[Tensor]:
    return [x.dims().astype(out_type) for x in tensors]


@tf_rule("Size")
def size(x: Tensor, *, out_type: np.dtype) -> Tensor:
    return x.size().astype(out_type)


@tf_rule("Rank")
def rank(x: Tensor) -> Tensor:
    return rank_of(x).astype(np.int32)


@tf_rule("Reshape")
def reshape(x: Tensor, shape: Tensor, *, importer: Importer) -> Tensor:
    y = reshaping.reshape(x, shape)
    if reshaping.infers_a_size(x, shape):
        wanted = vector(shape)
        importer.require(wanted.eq(-1) | wanted.eq(y.dims()), "the new shape must hold the tensor's elements")
    return y


@tf_rule("ExpandDims")
def expand_dims(x: Tensor, axis: Tensor) -> Tensor:
    return reshaping.expand_dims(x, axis)


@tf_rule("Squeeze")
def squeeze(x: Tensor, *, squeeze_dims: list[int]) -> Tensor:
    return reshaping.squeeze(x, squeeze_dims)


@tf_rule("Transpose")
def transpose(x: Tensor, perm: Tensor) -> Tensor:
    return reshaping.transpose(x, perm)


@tf_rule("Pack")
def pack(values: Sequence[Tensor], *, axis: int) -> Tensor:
    return stack(values, from_front(axis, values[0], added=1))


@tf_rule("Unpack")
def unpack(x: Tensor, *, num: int, axis: int, importer: Importer) -> list[Tensor]:
    require_equal(importer, x.dims()[axis], num, f"the axis must have the size {num}")
    return reshaping.unstack(x, num, axis)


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
    if num_split == 1:
        return [x]
    return along(axis, x, lambda axis: reshaping.split_equally(x, num_split, axis))


@tf_rule("SplitV")
def split_v(x: Tensor, sizes: Tensor, axis: Tensor, *, num_split: int) -> list[Tensor]:
    if num_split == 1:
        return [x]
    return along(axis, x, lambda axis: reshaping.split(x, sizes, num_split, axis))


@tf_rule("Tile")
def tile(x: Tensor, multiples: Tensor) -> Tensor:
    return reshaping.tile(x, multiples)


@tf_rule("BroadcastTo")
def broadcast_to(x: Tensor, shape: Tensor, *, importer: Importer) -> Tensor:
    """Unlike ONNX's Expand, only `x` may grow."""
    if x.known_shape is not None:
        for axis in range(-x.rank, 0):
            wanted = vector(shape)[axis]
            if x.shape[axis] != 1 and x.shape[axis] != dimension(wanted):
                importer.require(x.dim(axis).eq(1) | x.dim(axis).eq(wanted), "the tensor must broadcast to the shape")
    return reshaping.broadcast_to(x, shape)


@tf_rule("BroadcastArgs")
def broadcast_args(a: Tensor, b: Tensor, *, importer: Importer) -> Tensor:
    first, second = reshaping.aligned_shapes(a, b)
    importer.require(first.eq(second) | first.eq(1) | second.eq(1), "the shapes must broadcast")
    return reshaping.broadcast_shapes(a, b)


@tf_rule("BroadcastGradientArgs")
def broadcast_gradient_args(a: Tensor, b: Tensor) -> list[Tensor]:
    """The axes over which each side's gradient is summed: all where it has one element, unless the shapes are equal."""
    sides = reshaping.aligned_shapes(a, b)
    distance = abs(sides[0] - sides[1]).sum() + abs(a.size() - b.size()).astype(a.dtype)
    differ = distance > 0
    return [positions(side.eq(1) & differ).astype(a.dtype) for side in sides]


@tf_rule("Fill")
def fill(shape: Tensor, value: Tensor) -> Tensor:
    return reshaping.fill(shape, value)


@tf_rule("Empty")
def empty(shape: Tensor, *, dtype: np.dtype) -> Tensor:
    return zeros(shape, dtype)


@tf_rule("ZerosLike", "OnesLike")
def filled_like(x: Tensor, *, op_name: str) -> Tensor:
    return zeros_like(x) if op_name == "ZerosLike" else ones_like(x)


@tf_rule("Range")
def range_(start: Tensor, limit: Tensor, delta: Tensor, *, importer: Importer) -> Tensor:
    cause = "a range's step must lead from its start to its limit"
    if delta.const is not None and delta.const > 0 and delta.dtype.kind == "i":
        require_at_most(importer, start, limit, cause)
    else:
        importer.require(((delta > 0) & (start <= limit)) | ((delta < 0) & (start >= limit)), cause)
    return reshaping.sequence(start, limit, delta)


@tf_rule("LinSpace")
def lin_space(start: Tensor, stop: Tensor, count: Tensor, *, importer: Importer) -> Tensor:
    importer.require(count > 0, "the number of points must be positive")
    return reshaping.linspace(start, stop, count)
