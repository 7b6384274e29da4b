"""Moves of blocks between space and batch, and between space and depth."""

from __future__ import annotations

from collections.abc import Sequence

from graphport.ir import Tensor, channels_first, channels_last, op, own_op, vector
from graphport.ir.own import OwnOp
from graphport.maths.axes import Size, entries, ranked


@own_op()
def space_to_batch(x: Tensor, *, blocks: Sequence[Size]) -> Tensor:
    """Every cell of a block goes to a batch of its own. The blocks tile the axes after the first."""
    count = len(blocks)
    outer = [x.dim(axis) / block for axis, block in enumerate(blocks, 1)]
    tail = x.dims(1 + count)
    split = x.reshape(x.dim(0), list(zip(outer, blocks)), tail)
    within = range(2, 2 * count + 1, 2)
    between = range(1, 2 * count, 2)
    order = [*within, 0, *between, *range(2 * count + 1, split.rank)]
    return split.transpose(order).reshape(x.dim(0) * vector(blocks).prod(), outer, tail)


@own_op()
def batch_to_space(x: Tensor, *, blocks: Sequence[Size]) -> Tensor:
    """The inverse of `space_to_batch`."""
    count = len(blocks)
    batch = x.dim(0) / vector(blocks).prod()
    sizes = [x.dim(axis) * block for axis, block in enumerate(blocks, 1)]
    split = x.reshape(blocks, batch, x.dims(1))
    order = [count]
    for i in range(count):
        order += [count + 1 + i, i]
    order += range(2 * count + 1, split.rank)
    return split.transpose(order).reshape(batch, sizes, x.dims(1 + count))


def padded_space_to_batch(x: Tensor, block_shape: Tensor, paddings: Tensor) -> Tensor:
    """`paddings` has a row (before, after) for each blocked axis."""
    blocks = entries(block_shape)
    amounts = entries(paddings.reshape(len(blocks), 2))
    rest = [0] * (x.rank - 1 - len(blocks))
    if any(amount != 0 for amount in amounts):
        x = op.Pad(x, vector(0, amounts[::2], rest, 0, amounts[1::2], rest))
    return _moved(space_to_batch, x, blocks)


def cropped_batch_to_space(x: Tensor, block_shape: Tensor, crops: Tensor) -> Tensor:
    """The inverse of `padded_space_to_batch`."""
    blocks = entries(block_shape)
    amounts = entries(crops.reshape(len(blocks), 2))
    y = _moved(batch_to_space, x, blocks)
    sizes = [y.dim(axis) for axis in range(1, len(blocks) + 1)]
    return y[:, *map(_cropped, sizes, amounts[::2], amounts[1::2])]


def _cropped(size: Tensor, before: Size, after: Size) -> slice:
    start = None if before == 0 else before
    if isinstance(after, int):
        return slice(start, -after or None)
    return slice(start, size - after)


def _moved(move: OwnOp, x: Tensor, blocks: list[Size]) -> Tensor:
    """As one node where the blocks are known, so that a convolution between two can become a dilated one."""
    if all(isinstance(block, int) for block in blocks):
        return move(x, blocks=blocks)
    return move.body(x, blocks=blocks)


def space_to_depth(x: Tensor, block: int, is_channels_last: bool = True) -> Tensor:
    """The channels of each cell of a block stay together."""
    x = ranked(x, 4)
    if is_channels_last:
        return channels_last(op.SpaceToDepth(channels_first(x), blocksize=block))
    return op.SpaceToDepth(x, blocksize=block)


def depth_to_space(x: Tensor, block: int, is_channels_last: bool = True) -> Tensor:
    """The inverse of `space_to_depth`."""
    x = ranked(x, 4)
    if is_channels_last:
        return channels_last(op.DepthToSpace(channels_first(x), blocksize=block))
    return op.DepthToSpace(x, blocksize=block)


# The IR's two ops, with their signatures, as reshapes around a Transpose.


def space_to_depth_by_transpose(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch = x.dim(0)
    channels = x.dim(1)
    height = x.dim(2) / blocksize
    width = x.dim(3) / blocksize
    blocks = x.reshape(batch, channels, height, blocksize, width, blocksize)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape(batch, channels * blocksize**2, height, width)


def depth_to_space_by_transpose(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch = x.dim(0)
    channels = x.dim(1) / blocksize**2
    height = x.dim(2)
    width = x.dim(3)
    if mode == "DCR":
        blocks = x.reshape(batch, blocksize, blocksize, channels, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, channels, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, channels, height * blocksize, width * blocksize)
