"""Ops that measure, make, reshape, cut and join tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphport.exporter.tensorflow.ops import tf
from graphport.exporter.tensorflow.registry import composite, primitive
from graphport.ir import (
    Array,
    Tensor,
    arange,
    channels_first,
    channels_last,
    constant,
    dims,
    full,
    op,
    rank_of,
    values,
    vector,
    where,
    widened,
    zero,
)
from graphport.maths.convolution import folded

_END = 2**31 - 1  # a bound from here on is taken to mean "to the end", as exporters mean it
_HIGHEST_BROADCAST = 5  # axes that BroadcastTo and MirrorPad take


def swapping(rank: Tensor | int, a: Tensor | int, b: Tensor) -> Tensor:
    """The order of axes in which two trade places."""
    axes = arange(rank)
    return where(axes.eq(a), b, where(axes.eq(b), a, axes))


def _scattered(base: Tensor, axes: Tensor, entries: Tensor) -> Tensor:
    """The vector `base` with `entries` at the places `axes`."""
    places = (vector(axes) % base.size()).unsqueeze(1)
    return tf.TensorScatterUpdate(base, places, vector(entries)).assume(base.known_shape)


def _marked(rank: Tensor, axes: Tensor) -> Tensor:
    """Whether each of `rank` axes is among `axes`."""
    return arange(rank).unsqueeze(1).eq(vector(axes) % op.Max(rank, 1)).max(1)


@primitive("Shape")
def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    whole = tf.Shape(x, out_type=np.int64).assume([None if x.known_shape is None else x.rank])
    return whole[start or None : end]


@primitive("Size")
def size(x: Tensor) -> Tensor:
    return tf.Size(x, out_type=np.int64)


@primitive("Reshape")
def reshape(x: Tensor, target: Tensor, *, allowzero: int = 0) -> Tensor:
    """In TensorFlow a 0 always means 0."""
    if allowzero or _is_literal(target, x):
        return tf.Reshape(x, target)
    if target.const is not None:
        return tf.Reshape(x, vector([x.dim(i) if dim == 0 else dim for i, dim in enumerate(target.const)]))
    return tf.Reshape(x, where(target.eq(0), vector(x.dims(), target)[: target.size()], target))


def _is_literal(target: Tensor, x: Tensor) -> bool:
    """Whether no size can be a 0 that stands for another size of `x`."""
    if target.items is None or x.known_shape is None:
        return False
    return all(wanted == own or (isinstance(wanted, int) and wanted != 0) for wanted, own in zip(target.items, x.shape))


@composite("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(x.dims(0, axis).prod(), x.dims(axis).prod())


@primitive("Squeeze")
def squeeze(x: Tensor, axes: Tensor | None = None) -> Tensor:
    if axes is None:
        return tf.Squeeze(x)
    if axes.const is not None:
        return tf.Squeeze(x, squeeze_dims=axes.const.ravel().tolist()) if axes.const.size else x
    return tf.Reshape(x, op.Compress(x.dims(), ~_marked(rank_of(x), axes), axis=0))


@primitive("Unsqueeze")
def unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    if axes.const is not None and (x.known_shape is not None or axes.const.size < 2):
        rank = axes.const.size + x.rank if x.known_shape is not None else None
        for axis in sorted(int(axis % rank if rank else axis) for axis in axes.const.flat):
            x = tf.ExpandDims(x, axis)
        return x
    old = ~_marked(rank_of(x) + axes.size(), axes)
    return tf.Reshape(x, vector(1, x.dims())[op.CumSum(old.astype(np.int64), 0) * old.astype(np.int64)])


@primitive("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return tf.Transpose(x, arange(rank_of(x) - 1, -1, -1) if perm is None else constant(perm, np.int64))


@primitive("Concat")
def concat(*xs: Tensor, axis: int) -> Tensor:
    return xs[0] if len(xs) == 1 else tf.ConcatV2(xs, axis)


@primitive("Split")
def split(outputs: Sequence[Tensor], x: Tensor, lengths: Tensor | None = None, *, axis: int = 0) -> list[Tensor]:
    count = len(outputs)
    if lengths is None:
        each = (x.dim(axis) + count - 1) / count
        lengths = op.Clip(x.dim(axis) - arange(count) * each, 0, each)
    return tf.SplitV(x, lengths, axis, num_split=count)


@primitive("Slice")
def strided_slice(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    starts = vector(starts)
    ends = vector(ends)
    axes = arange(starts.size()) if axes is None else vector(axes)
    steps = full(starts.size(), 1, np.int64) if steps is None else vector(steps)
    if steps.const is None or (steps.const < 0).any():
        # Going backwards from before the first element, ONNX starts at it; TensorFlow would give nothing.
        starts = op.Max(starts, -x.dims()[axes]) if starts.const is None or (starts.const < -1).any() else starts
    if axes.const is not None and (x.known_shape is not None or (axes.const >= 0).all()):
        return _slice_known_axes(x, starts, ends, axes.const, steps)
    zeros = full(rank_of(x), 0, np.int64)
    bounds = zip((zeros, x.dims(), zeros + 1), (starts, ends, steps))
    return tf.StridedSlice(x, *(_scattered(base, axes, entries) for base, entries in bounds))


def _slice_known_axes(x: Tensor, starts: Tensor, ends: Tensor, axes: Array, steps: Tensor) -> Tensor:
    places = {int(axis + x.rank if axis < 0 else axis): i for i, axis in enumerate(axes)}
    if not places:
        return x
    spanned = range(max(places) + 1)
    whole = to_the_end = sum(1 << axis for axis in spanned if axis not in places)
    if ends.const is not None and steps.const is not None:
        open_ended = {axis for axis, i in places.items() if int(ends.const[i]) * int(np.sign(steps.const[i])) >= _END}
        to_the_end |= sum(1 << axis for axis in open_ended)
        ends = constant([0 if axis in open_ended else ends.const[i] for axis, i in places.items()], np.int64)
    order = [places.get(axis, len(places)) for axis in spanned]
    bounds = [x if order == list(range(len(places))) else vector(x, 1)[order] for x in (starts, ends, steps)]
    if x.dtype.kind == "i" and len(spanned) == 1 and len(x.known_shape or ()) <= 1:
        # While loading, TensorFlow evaluates slices of shapes by stricter rules of its own, unless they end in "...".
        return tf.StridedSlice(x, *(vector(bound, 1) for bound in bounds), end_mask=to_the_end, ellipsis_mask=2)
    return tf.StridedSlice(x, *bounds, begin_mask=whole, end_mask=to_the_end)


@primitive("Expand")
def expand(outputs: Sequence[Tensor], x: Tensor, target: Tensor) -> Tensor:
    result = outputs[0].dims() if dims.is_static(outputs[0].known_shape) else tf.BroadcastArgs(x.dims(), target)
    if len(outputs[0].known_shape or ()) <= _HIGHEST_BROADCAST:
        return tf.BroadcastTo(x, result)
    x = x.unsqueeze(range(outputs[0].rank - x.rank))
    return tf.Tile(x, where(x.dims().eq(1), result, 1))


@primitive("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    return tf.Tile(x, repeats)


@primitive("ConstantOfShape")
def constant_of_shape(target: Tensor, *, value: Array | None = None) -> Tensor:
    return tf.Fill(target, constant(np.float32(0) if value is None else value.reshape(())))


@primitive("Range")
def evenly_spaced(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    dtype = start.dtype
    if dtype.kind in "iu":  # TensorFlow refuses a range that runs the wrong way; in ONNX it is empty
        start, limit, delta = (x.reshape().astype(np.int64) for x in (start, limit, delta))
        ahead = op.Max(limit, start)
        behind = op.Min(limit, start)
        limit = where(delta > 0, ahead, behind) if delta.const is None else ahead if delta.const > 0 else behind
        return tf.Range(start, limit, delta).astype(dtype)
    start, limit, delta = (widened(x.reshape()) for x in (start, limit, delta))
    count = op.Ceil((limit - start).astype(np.float64) / delta.astype(np.float64))
    return (start + arange(count).astype(start.dtype) * delta).astype(dtype)


@primitive("Pad")
def pad(
    x: Tensor, pads: Tensor, value: Tensor | None = None, axes: Tensor | None = None, *, mode: str = "constant"
) -> Tensor:
    before = pads.reshape(2, -1)[0]
    after = pads.reshape(2, -1)[1]
    if axes is not None:
        chosen = (vector(axes) % rank_of(x)).unsqueeze(1).eq(arange(rank_of(x))).astype(np.int64)
        before, after = ((amounts.unsqueeze(1) * chosen).sum(0) for amounts in (before, after))
    if x.known_shape == ():
        return x
    if mode == "constant":  # cropping comes last, since it may reach into the other side's padding
        fill = zero(x.dtype) if value is None else value.reshape()
        return _cropped(_filled(x, op.Max(before, 0), op.Max(after, 0), fill), before, after)
    x = _cropped(x, before, after)
    before = op.Max(before, 0)
    after = op.Max(after, 0)
    amounts = _pairs(before, after).const
    if mode == "reflect" and amounts is not None and x.rank <= _HIGHEST_BROADCAST:
        limits = [dim if isinstance(dim, int) else 2 for dim in x.shape]  # a dimension may be as small as that
        if (amounts.max(axis=1) < limits).all():
            return tf.MirrorPad(x, amounts, mode="REFLECT")
    for axis in range(x.rank):
        if amounts is None or amounts[axis].any():
            length = x.dim(axis)
            x = op.Gather(x, folded(arange(-before[axis], length + after[axis]), length, mode), axis=axis)
    return x


def _pairs(before: Tensor, after: Tensor) -> Tensor:
    return op.Concat(before.unsqueeze(1), after.unsqueeze(1), axis=1)


def _filled(x: Tensor, before: Tensor, after: Tensor, fill: Tensor) -> Tensor:
    amounts = _pairs(before, after)
    rank = len(x.known_shape or ())
    if amounts.const is not None and not amounts.const.any():
        return x
    if rank > 6:  # more than TensorFlow's Pad takes
        for axis in range(rank):
            sides = [fill.expand(x.dims(0, axis), count[axis], x.dims(axis + 1)) for count in (before, after)]
            x = op.Concat(sides[0], x, sides[1], axis=axis)
        return x
    is_zero = fill.known is not None and x.dtype != values.STRING and not fill.known.tobytes().strip(b"\0")
    return (tf.Pad(x, amounts) if is_zero else tf.PadV2(x, amounts, fill)).assume(x.known_shape and [None] * rank)


def _cropped(x: Tensor, before: Tensor, after: Tensor) -> Tensor:
    if all(amounts.const is not None and (amounts.const >= 0).all() for amounts in (before, after)):
        return x
    return op.Slice(x, op.Max(-before, 0), x.dims() + op.Min(after, 0))


@composite("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if blocksize == 1:
        return x
    depth = x.dim(1) / blocksize**2
    if mode == "CRD":
        x = x[:, arange(x.dim(1)).reshape(depth, blocksize**2).transpose().reshape(-1)]
    return channels_first(tf.DepthToSpace(channels_last(x), block_size=blocksize).assume([None] * 4))


@composite("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if blocksize == 1:
        return x
    y = channels_first(tf.SpaceToDepth(channels_last(x), block_size=blocksize).assume([None] * 4))
    if mode == "CRD":
        return y[:, arange(x.dim(1) * blocksize**2).reshape(blocksize**2, -1).transpose().reshape(-1)]
    return y


@composite("EyeLike")
def eye_like(outputs: Sequence[Tensor], x: Tensor, *, k: int = 0) -> Tensor:
    return _diagonals(x).eq(k).astype(outputs[0].dtype)


@composite("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    offset = 0 if k is None else k.reshape()
    kept = _diagonals(x) >= offset if upper else _diagonals(x) <= offset
    return where(kept, x, zero(x.dtype))


def _diagonals(x: Tensor) -> Tensor:
    """The number of the diagonal on which each cell of the last two axes lies."""
    return arange(x.dim(-1)) - arange(x.dim(-2)).unsqueeze(1)
