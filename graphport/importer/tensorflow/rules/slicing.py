"""Slices, padding, reversal, and the moves between space, depth and batch."""

from typing import Any

import numpy as np

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor, arange, channels_first, channels_last, concat, full, op, rank_of, vector, where
from graphport.ir.own import OwnOp
from graphport.maths.axes import (
    entries,
    from_front,
    index,
    is_known,
    length,
    ranked,
    scalar,
)
from graphport.maths.convolution import folded
from graphport.maths.rows import positions
from graphport.schemas.blocks import batch_to_space, space_to_batch

_END = np.iinfo(np.int64).max


@tf_rule("Slice")
def slice_(x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    if begin.size().const is None:
        first = vector(begin)
        sizes = vector(size)
        return op.Slice(x, first, where(sizes < 0, _END, first + sizes))
    x = ranked(x, length(begin))
    sizes = vector(size).reshape(length(begin))
    cuts = []
    for start, count, item, dim in zip(entries(begin), entries(sizes), sizes.items, x.shape):  # type: ignore[arg-type]
        starts_at_zero = isinstance(start, int) and start == 0
        if item == -1 or (starts_at_zero and item == dim):
            cuts.append(slice(None if starts_at_zero else start, None))
        else:
            cuts.append(slice(start, where(count < 0, _END, start + count) if item is None else start + count))
    y = x[tuple(cuts)]
    return y if y == x else y.assume([None if item == -1 else item for item in sizes.items])  # type: ignore[union-attr]


@tf_rule("StridedSlice")
def strided_slice(x: Tensor, begin: Tensor, end: Tensor, strides: Tensor, **masks: Any) -> Tensor:
    count = length(next((v for v in (strides, begin) if v.size().const is not None), end))
    begins, ends, steps = (entries(v.reshape(count)) for v in (begin, end, strides))
    no_begin, no_end, gaps, new, shrunk = (
        {i for i in range(count) if masks[f"{kind}_mask"] >> i & 1}
        for kind in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    )
    if len(gaps) > 1:
        raise InvalidModel("a slice can have only one ellipsis")
    gap = min(gaps, default=count)
    new -= gaps
    shrunk -= gaps | new

    def place(i: int, without: set[int]) -> int:
        """The axis of entry `i`. After the ellipsis it counts from the back, so the rank need not be known."""
        return sum(j not in without for j in range(i)) if i < gap else -sum(j not in without for j in range(i, count))

    cuts = []
    for i in sorted(set(range(count)) - gaps - new - shrunk):
        start = None if i in no_begin else begins[i]
        stop = None if i in no_end else ends[i]
        axis = from_front(place(i, new), x)
        if (bounds := _bounds(x.dim(axis), start, stop, steps[i])) is not None:
            cuts.append((*bounds, axis, steps[i]))
    if cuts:
        starts, stops, axes, jumps = zip(*cuts)
        x = op.Slice(x, vector(starts), vector(stops), axes, None if set(jumps) == {1} else vector(jumps))
    for i in sorted(shrunk, key=lambda i: -abs(place(i, new))):  # inner axes first, so the others keep their numbers
        x = op.Gather(x, begins[i], axis=from_front(place(i, new), x))
    return x.unsqueeze([from_front(place(i, shrunk), x, len(new)) for i in sorted(new)])


def _bounds(size: Tensor, start: Any, stop: Any, step: Any) -> tuple[Any, Any] | None:
    """ONNX's start and end for Python's, or None if they take the whole axis."""
    reaches_end = stop is None or (is_known(size) and index(stop).items == size.items)
    if step == 1 and start in (None, 0) and reaches_end:
        return None
    if step == 0:
        raise InvalidModel("a slice's stride cannot be 0")
    if isinstance(step, int) and step > 0:
        return 0 if start is None else start, _END if stop is None else stop
    forward = index(step) > 0
    # Going backwards, onnxruntime takes the largest int to mean "to the front".
    stop = where(forward, _END, -_END) if stop is None else op.Min(index(stop), 2**31 - 2)
    if start is None or (isinstance(start, int) and start >= 0):
        return where(forward, 0, -1) if start is None else start, stop
    # Going backwards from before the first element gives nothing; ONNX would give that element.
    return start, where(~forward & (index(start) < -size), 0, stop)


@tf_rule("TensorStridedSliceUpdate")
def strided_slice_update(x: Tensor, begin: Tensor, end: Tensor, strides: Tensor, value: Tensor, **masks: Any) -> Tensor:
    places = strided_slice(arange(x.size()).reshape(x.dims()), begin, end, strides, **masks)
    updates = value.expand(places.dims()).reshape(-1)
    return op.ScatterElements(x.reshape(-1), places.reshape(-1), updates).reshape(x.dims())


@tf_rule("StridedSliceGrad")
def strided_slice_grad(shape: Tensor, begin: Tensor, end: Tensor, strides: Tensor, g: Tensor, **masks: Any) -> Tensor:
    return strided_slice_update(full(shape, 0, g.dtype), begin, end, strides, g, **masks)


# Padding


@tf_rule("Pad", "PadV2")
def pad(x: Tensor, paddings: Tensor, value: Tensor | None = None) -> Tensor:
    if x.known_shape == () or (paddings.const is not None and not paddings.const.any()):
        return x
    return op.Pad(x, _pads(paddings), None if value is None else scalar(value))


@tf_rule("MirrorPad")
def mirror_pad(x: Tensor, paddings: Tensor, *, mode: str) -> Tensor:
    if paddings.const is not None and paddings.const.any() and (mode == "REFLECT" or paddings.const.max() == 1):
        return op.Pad(x, _pads(paddings), mode="reflect" if mode == "REFLECT" else "edge")
    for axis, before, after in _padded_axes(paddings):
        x = op.Gather(x, _mirrored(x.dim(axis), before, after, mode), axis=axis)
    return x


@tf_rule("MirrorPadGrad")
def mirror_pad_grad(g: Tensor, paddings: Tensor, *, mode: str) -> Tensor:
    for axis, before, after in _padded_axes(paddings):
        rows = g.moveaxis(axis, 0)
        size = g.dim(axis) - before - after
        sources = _mirrored(size, before, after, mode)[:, None]
        g = op.ScatterND(full([size, rows.dims(1)], 0, g.dtype), sources, rows, reduction="add").moveaxis(0, axis)
    return g


def _pads(paddings: Tensor) -> Tensor:
    """ONNX lists what goes before every axis, then what goes after."""
    if paddings.size().const is None:
        return vector(paddings[:, 0], paddings[:, 1])
    amounts = entries(paddings)
    return vector(amounts[::2], amounts[1::2])


def _padded_axes(paddings: Tensor) -> list[tuple[int, Any, Any]]:
    amounts = entries(paddings)
    return [(axis, *pair) for axis, pair in enumerate(zip(amounts[::2], amounts[1::2])) if pair != (0, 0)]


def _mirrored(size: Tensor, before: Any, after: Any, mode: str) -> Tensor:
    """The position that each element of a padded axis copies."""
    return folded(arange(-before, size + after), size, mode.lower())


# Reversal and rotation


@tf_rule("ReverseV2")
def reverse_v2(x: Tensor, axes: Tensor) -> Tensor:
    if axes.size().const == 0 or x.known_shape == ():
        return x
    backwards = full(axes.size(), -1, np.int64)
    return op.Slice(x, backwards, backwards * _END, vector(axes), backwards).assume(x.known_shape)


@tf_rule("Reverse")
def reverse(x: Tensor, flags: Tensor) -> Tensor:
    return reverse_v2(x, positions(flags))


@tf_rule("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, seq_dim: int, batch_dim: int) -> Tensor:
    time = from_front(seq_dim, x)
    batch = from_front(batch_dim, x)
    order = [0, 1] if {time, batch} == {0, 1} else [time, batch]
    order += [axis for axis in range(x.rank) if axis not in order]
    y = op.ReverseSequence(x.transpose(order), lengths, time_axis=order.index(time), batch_axis=order.index(batch))
    return y.transpose(np.argsort(order))


@tf_rule("Roll")
def roll(x: Tensor, shifts: Tensor, axes: Tensor) -> Tensor:
    shape = x.known_shape
    for shift, axis in zip(entries(shifts), entries(axes), strict=True):
        size = op.Max(x.dim(axis), 1)
        cut = -index(shift) % size
        if isinstance(axis, int):
            x = concat([op.Slice(x, vector(cut), [_END], [axis]), op.Slice(x, [0], vector(cut), [axis])], axis)
        else:
            at = arange(x.size())
            stride = op.Max(x.dims()[axis % rank_of(x) + 1 :].prod(), 1)
            along = at / stride % size
            x = x.reshape(-1)[at + ((along + cut) % size - along) * stride].reshape(x.dims())
        x.assume(shape)
    return x


# Blocks


@tf_rule("SpaceToDepth", "DepthToSpace")
def space_and_depth(x: Tensor, *, op_name: str, block_size: int, data_format: str) -> Tensor:
    if data_format not in ("NHWC", "NCHW"):
        raise Unsupported(f"the data format {data_format} is for GPUs only")
    x = ranked(x, 4)
    last = data_format == "NHWC"
    x = channels_first(x) if last else x
    y = getattr(op, op_name)(x, blocksize=block_size)
    return channels_last(y) if last else y


@tf_rule("SpaceToBatchND")
def space_to_batch_nd(x: Tensor, block_shape: Tensor, paddings: Tensor) -> Tensor:
    blocks = entries(block_shape)
    count = len(blocks)
    amounts = _pairs(paddings, len(blocks))
    rest = [0] * (x.rank - 1 - count)
    if any(amount != 0 for amount in amounts):
        x = op.Pad(x, vector(0, amounts[::2], rest, 0, amounts[1::2], rest))
    return _moved(space_to_batch, x, blocks)


@tf_rule("BatchToSpaceND")
def batch_to_space_nd(x: Tensor, block_shape: Tensor, crops: Tensor) -> Tensor:
    blocks = entries(block_shape)
    amounts = _pairs(crops, len(blocks))
    y = _moved(batch_to_space, x, blocks)
    sizes = [y.dim(axis) for axis in range(1, len(blocks) + 1)]
    starts = [None if before == 0 else before for before in amounts[::2]]
    stops = [(-after or None) if isinstance(after, int) else size - after for after, size in zip(amounts[1::2], sizes)]
    return y[:, *map(slice, starts, stops)]


def _pairs(amounts: Tensor, count: int) -> list[Any]:
    return entries(amounts.reshape(count, 2))


def _moved(move: OwnOp, x: Tensor, blocks: list[Any]) -> Tensor:
    """As one node where the blocks are known, so that a convolution between two can become a dilated one."""
    return (move if all(isinstance(block, int) for block in blocks) else move.body)(x, blocks=blocks)


@tf_rule("SpaceToBatch", "BatchToSpace")
def square_blocks(x: Tensor, amounts: Tensor, *, op_name: str, block_size: int) -> Tensor:
    move = space_to_batch_nd if op_name == "SpaceToBatch" else batch_to_space_nd
    return move(ranked(x, 4), vector(block_size, block_size), amounts)
