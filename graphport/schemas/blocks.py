"""TensorFlow's moves between space and batch, without their padding. Around a convolution they spell a dilation."""

from __future__ import annotations

from collections.abc import Sequence

from graphport.ir import Tensor, own_op, vector
from graphport.maths.convolution import Size


@own_op()
def space_to_batch(x: Tensor, *, blocks: Sequence[Size]) -> Tensor:
    """Every cell of a block goes to a batch of its own. The blocks tile the axes after the first."""
    count = len(blocks)
    outer = [x.dim(axis) / block for axis, block in enumerate(blocks, 1)]
    tail = x.dims(1 + count)
    split = x.reshape(x.dim(0), list(zip(outer, blocks)), tail)
    order = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *range(2 * count + 1, split.rank)]
    return split.transpose(order).reshape(x.dim(0) * vector(blocks).prod(), outer, tail)


@own_op()
def batch_to_space(x: Tensor, *, blocks: Sequence[Size]) -> Tensor:
    """The inverse of `space_to_batch`."""
    count = len(blocks)
    batch = x.dim(0) / vector(blocks).prod()
    sizes = [x.dim(axis) * block for axis, block in enumerate(blocks, 1)]
    split = x.reshape(blocks, batch, x.dims(1))
    order = [count, *(axis for i in range(count) for axis in (count + 1 + i, i)), *range(2 * count + 1, split.rank)]
    return split.transpose(order).reshape(batch, sizes, x.dims(1 + count))
