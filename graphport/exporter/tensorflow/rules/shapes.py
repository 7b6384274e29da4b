"""Ops that measure, make, reshape, cut and join tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphport.exporter.tensorflow.ops import tf
from graphport.exporter.tensorflow.registry import rule
from graphport.ir import Array, Tensor, arange, constant, dims, full, rank_of, vector, where, zero
from graphport.passes.decompose.facts import is_size
from graphport.passes.decompose.padding import is_zero_fill, mirror_mode, pad_pairs
from graphport.passes.decompose.shapes import Slices, reachable_limit

_HIGHEST_BROADCAST = 5  # axes that BroadcastTo and MirrorPad take
_HIGHEST_PAD = 6


@rule("Shape")
def shape(x: Tensor) -> Tensor:
    return tf.Shape(x, out_type=np.int64)


@rule("Size")
def size(x: Tensor) -> Tensor:
    return tf.Size(x, out_type=np.int64)


@rule("Reshape", ignores=["allowzero"])
def reshape(x: Tensor, target: Tensor) -> Tensor:
    return tf.Reshape(x, target)


@rule("Squeeze")
def squeeze(x: Tensor, axes: Tensor | None = None) -> Tensor:
    if axes is None or axes.const is None:
        return tf.Squeeze(x)
    return tf.Squeeze(x, squeeze_dims=axes.const.ravel().tolist())


@rule("Unsqueeze")
def unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    places = np.ravel(np.asarray(axes.const))
    if x.known_shape is not None:
        places = places % (x.rank + places.size)
    for axis in sorted(places.tolist()):
        x = tf.ExpandDims(x, axis)
    return x


@rule("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    order = arange(rank_of(x) - 1, -1, -1) if perm is None else constant(perm, np.int64)
    return tf.Transpose(x, order)


@rule("Concat")
def concat(*xs: Tensor, axis: int) -> Tensor:
    return tf.ConcatV2(xs, axis)


@rule("Split")
def split(outputs: Sequence[Tensor], x: Tensor, lengths: Tensor, *, axis: int = 0) -> Sequence[Tensor]:
    dtype = np.int32 if is_size(lengths) else np.int64  # TensorFlow's TFLite converter takes only the first
    return tf.SplitV(x, lengths, axis, num_split=len(outputs), Tlen=dtype)


@rule("Slice")
def strided_slice(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    slices = Slices.of(x, starts, ends, axes, steps)
    chosen = slices.axes.const
    if chosen is not None and (x.known_shape is not None or (chosen >= 0).all()):
        return _slice_known_axes(x, slices, [int(axis + x.rank if axis < 0 else axis) for axis in chosen])
    zeros = full(rank_of(x), 0, np.int64)
    places = (slices.axes % rank_of(x)).unsqueeze(1)
    starts = tf.TensorScatterUpdate(zeros, places, slices.starts)
    ends = tf.TensorScatterUpdate(x.dims(), places, slices.ends)
    steps = tf.TensorScatterUpdate(zeros + 1, places, slices.steps)
    return tf.StridedSlice(x, starts, ends, steps)


def _slice_known_axes(x: Tensor, slices: Slices, axes: Sequence[int]) -> Tensor:
    if not axes:
        return x
    spanned = range(max(axes) + 1)
    whole = [axis for axis in spanned if axis not in axes]
    open_ended = [axis for index, axis in enumerate(axes) if slices.is_open_ended(index)]
    ends = slices.ends
    if open_ended:
        ends = where(constant(np.isin(axes, open_ended)), 0, ends)  # so that the rest may fit in 32 bits
    bounds = [slices.starts, ends, slices.steps]
    if list(axes) != list(spanned):
        order = [axes.index(axis) if axis in axes else len(axes) for axis in spanned]
        bounds = [vector(bound, 1)[order] for bound in bounds]
    end_mask = _bit_mask([*whole, *open_ended])
    if x.dtype.kind == "i" and len(spanned) == 1 and len(x.known_shape or ()) <= 1:
        # While loading, TensorFlow evaluates slices of shapes by stricter rules of its own, unless they end in "...".
        return tf.StridedSlice(x, *(vector(bound, 1) for bound in bounds), end_mask=end_mask, ellipsis_mask=2)
    return tf.StridedSlice(x, *bounds, begin_mask=_bit_mask(whole), end_mask=end_mask)


def _bit_mask(axes: Sequence[int]) -> int:
    return sum(1 << axis for axis in axes)


@rule("Expand")
def expand(outputs: Sequence[Tensor], x: Tensor, target: Tensor) -> Tensor:
    result = outputs[0]
    sizes = result.dims() if dims.is_static(result.known_shape) else tf.BroadcastArgs(x.dims(), target)
    if len(result.known_shape or ()) <= _HIGHEST_BROADCAST:
        return tf.BroadcastTo(x, sizes)
    x = x.unsqueeze(range(result.rank - x.rank))
    return tf.Tile(x, where(x.dims().eq(1), sizes, 1))


@rule("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    return tf.Tile(x, repeats)


@rule("ConstantOfShape")
def constant_of_shape(target: Tensor, *, value: Array | None = None) -> Tensor:
    return tf.Fill(target, constant(np.float32(0) if value is None else value.reshape(())))


@rule("Range", ignores=["stash_type"])
def evenly_spaced(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    start = start.reshape()
    delta = delta.reshape()
    return tf.Range(start, reachable_limit(start, limit.reshape(), delta), delta)


@rule("Pad")
def pad(
    x: Tensor, pads: Tensor, value: Tensor | None = None, axes: None = None, *, mode: str = "constant"
) -> Tensor | None:
    pairs = pad_pairs(pads)
    if mode != "constant":
        mirroring = mirror_mode(x, pairs.const, mode)
        return tf.MirrorPad(x, pairs, mode=mirroring) if mirroring and x.rank <= _HIGHEST_BROADCAST else None
    if len(x.known_shape or ()) > _HIGHEST_PAD:
        return None
    if is_zero_fill(value) and x.dtype.kind != "O":
        return tf.Pad(x, pairs)
    return tf.PadV2(x, pairs, zero(x.dtype) if value is None else value.reshape())
