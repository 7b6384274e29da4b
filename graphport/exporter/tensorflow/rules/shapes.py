"""Ops that measure, make, reshape, cut and join tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphport.exporter.tensorflow.ops import tf
from graphport.exporter.tensorflow.registry import rule
from graphport.ir import Array, Tensor, arange, constant, dims, rank_of, vector, where, zero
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
    if chosen is None or (x.known_shape is None and (chosen < 0).any()):
        bounds = slices.for_every_axis(x)
        return tf.StridedSlice(x, bounds.starts, bounds.ends, bounds.steps)
    if not chosen.size:
        return x
    bounds = slices.for_leading_axes(x)
    vectors = [bounds.starts, bounds.ends, bounds.steps]
    if x.dtype.kind == "i" and bounds.starts.shape == (1,) and len(x.known_shape or ()) <= 1:
        # While loading, TensorFlow evaluates slices of shapes by stricter rules of its own, unless they end in "...".
        return tf.StridedSlice(x, *(vector(each, 1) for each in vectors), end_mask=bounds.end_mask, ellipsis_mask=2)
    return tf.StridedSlice(x, *vectors, begin_mask=bounds.begin_mask, end_mask=bounds.end_mask)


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
    outputs: Sequence[Tensor],
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: None = None,
    *,
    mode: str = "constant",
) -> Tensor | None:
    pairs = pad_pairs(pads)
    if mode != "constant":
        mirroring = mirror_mode(x, pairs.const, mode)
        return tf.MirrorPad(x, pairs, mode=mirroring) if mirroring and x.rank <= _HIGHEST_BROADCAST else None
    if len(x.known_shape or ()) > _HIGHEST_PAD:
        return None
    if is_zero_fill(value) and x.dtype.kind != "O" and not _misleads_onednn(outputs[0], pairs.const):
        return tf.Pad(x, pairs)
    return tf.PadV2(x, pairs, zero(x.dtype) if value is None else value.reshape())


def _misleads_onednn(padded: Tensor, pairs: Array | None) -> bool:
    """oneDNN takes any Pad ahead of a convolution for its spatial padding, even one that feeds a sum fused into it."""
    readers = {reader.op_type for reader, _ in padded.value.uses()}
    is_spatial = pairs is not None and not pairs[[0, -1]].any()
    return "Add" in readers or ("Conv2D" in readers and not is_spatial)
