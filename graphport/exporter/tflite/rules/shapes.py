"""Ops that measure, make, reshape, cut, join and index tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphport.exporter.tflite import int8
from graphport.exporter.tflite.ops import Operand, as_int32, emit, emit_several, lite, narrow_source
from graphport.exporter.tflite.registry import rule
from graphport.ir import Array, Shape, Tensor, arange, concat, constant, dims, op, where
from graphport.passes.decompose.indexing import from_the_front, length_of, valid_indices, with_scattered_nans
from graphport.passes.decompose.padding import is_zero_fill, mirror_mode, pad_pairs
from graphport.passes.decompose.shapes import Slices, StridedSlice, reachable_limit

_FILLED = (np.bool_, np.int32, np.int64, np.float32)
_SEGMENT_OPERATORS = {"max": "UNSORTED_SEGMENT_MAX", "min": "UNSORTED_SEGMENT_MIN", "mul": "UNSORTED_SEGMENT_PROD"}
_FARTHEST = 2**31 - 1


def _moved(operator: str, x: Tensor, *others: Operand, **options: object) -> Tensor:
    """The elements of a quantized tensor keep their meaning."""
    return int8.with_levels(emit(operator, x, *others, dtype=None, **options), int8.levels_of(x.value))


@rule("Identity")
def identity(outputs: Sequence[Tensor], x: Tensor) -> Tensor:
    """An output must be a tensor of its own."""
    if not outputs[0].value.is_graph_output():
        return x
    return _moved("RESHAPE", x, _fixed_target(x.shape) or as_int32(x.dims()))


@rule("Shape")
def shape(x: Tensor) -> Tensor:
    sizes: Tensor = lite.SHAPE(x, dtype=np.int32, out_type="INT32")
    return sizes.assume([x.rank]).astype(np.int64)


@rule("Size")
def size(x: Tensor) -> Tensor:
    return x.dims().prod(0)


def _fixed_target(shape: Shape) -> list[int] | None:
    """A constant with which RESHAPE gives this shape. The default delegate takes no other."""
    unknown = sum(isinstance(size, str) for size in shape)
    if unknown > 1 or (unknown and 0 in shape):
        return None
    return [size if isinstance(size, int) else -1 for size in shape]


@rule("Reshape", ignores=["allowzero"])
def reshape(outputs: Sequence[Tensor], x: Tensor, target: Tensor) -> Tensor:
    return _moved("RESHAPE", x, _fixed_target(outputs[0].shape) or as_int32(target))


@rule("Squeeze")
def squeeze(outputs: Sequence[Tensor], x: Tensor, axes: Tensor | None = None) -> Tensor:
    target = _fixed_target(outputs[0].shape)
    if target is not None:
        return _moved("RESHAPE", x, target)
    chosen = [] if axes is None else np.ravel(np.asarray(axes.const)) % x.rank
    return _moved("SQUEEZE", x, squeeze_dims=[int(axis) for axis in chosen])


@rule("Unsqueeze")
def unsqueeze(outputs: Sequence[Tensor], x: Tensor, axes: Tensor) -> Tensor:
    target = _fixed_target(outputs[0].shape)
    if target is not None:
        return _moved("RESHAPE", x, target)
    for axis in sorted(np.ravel(np.asarray(axes.const)) % outputs[0].rank):
        x = _moved("EXPAND_DIMS", x, int(axis)).assume([*x.shape[:axis], 1, *x.shape[axis:]])
    return x


@rule("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    order = list(perm or reversed(range(x.rank)))
    moving = [axis for axis in order if x.shape[axis] != 1]
    if moving == sorted(moving):
        return x.reshape(x.dims()[order]) if order else x
    return _moved("TRANSPOSE", x, order)


@rule("Concat")
def concatenate(*xs: Tensor, axis: int) -> Tensor:
    parts = [x for x in xs if x.shape[axis] != 0] or xs[:1]
    return lite.CONCATENATION(*parts, axis=axis % xs[0].rank) if len(parts) > 1 else parts[0]


@rule("Split")
def split(outputs: Sequence[Tensor], x: Tensor, lengths: Tensor, *, axis: int = 0) -> list[Tensor]:
    axis %= x.rank
    count = len(outputs)
    if int8.is_dequantized(x) and lengths.const is not None:  # slices have integer kernels at the same levels
        ends = np.cumsum(lengths.const)
        return [op.Slice(x, [end - length], [end], [axis]) for length, end in zip(lengths.const, ends)]
    if lengths.const is not None and len(set(lengths.const.tolist())) == 1:
        return emit_several("SPLIT", [axis, x], [x.dtype] * count, num_splits=count)
    return emit_several("SPLIT_V", [x, as_int32(lengths), axis], [x.dtype] * count, num_splits=count)


@rule("Slice")
def strided_slice(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    slices = Slices.of(x, starts, ends, axes, steps)
    bounds = slices.for_every_axis(x) if slices.axes.const is None else slices.for_leading_axes(x, x.rank)
    operands = [_saturated(numbers) for numbers in (bounds.starts, _unmistakable_ends(bounds), bounds.steps)]
    return _moved("STRIDED_SLICE", x, *operands, begin_mask=bounds.begin_mask, end_mask=bounds.end_mask)


def _unmistakable_ends(bounds: StridedSlice) -> Tensor:
    """The default delegate takes a constant end of 0 to mean the end of the axis, so one before any axis is given."""
    if bounds.ends.const is None or bounds.steps.const is None:
        return bounds.ends
    is_masked = (bounds.end_mask >> np.arange(bounds.ends.const.size)) & 1 == 1
    is_empty = (bounds.ends.const == 0) & (bounds.steps.const > 0) & ~is_masked
    return constant(np.where(is_empty, -_FARTHEST, bounds.ends.const))


def _saturated(bounds: Tensor) -> Tensor:
    """As int32. A bound beyond that lies beyond the tensor too."""
    return as_int32(op.Min(op.Max(bounds, -_FARTHEST), _FARTHEST))


@rule("Expand")
def expand(outputs: Sequence[Tensor], x: Tensor, target: Tensor) -> Tensor:
    result = outputs[0]
    if dims.is_static(result.shape):
        return lite.BROADCAST_TO(x, result.shape) if result.rank else x
    sizes = lite.BROADCAST_ARGS(as_int32(x.dims()), as_int32(target)).assume([result.rank])
    return lite.BROADCAST_TO(x, sizes)


@rule("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    return lite.TILE(x, as_int32(repeats))


@rule("ConstantOfShape")
def fill(target: Tensor, *, value: Array | None = None) -> Tensor:
    filling = constant(np.float32(0) if value is None else value.reshape(()))
    if filling.dtype not in _FILLED or filling.dtype == np.int64:
        return op.Expand(filling, target)
    return lite.FILL(as_int32(target), filling, dtype=filling.dtype)


@rule("Range", ignores=["stash_type"])
def evenly_spaced(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    start = start.reshape()
    delta = delta.reshape()
    return lite.RANGE(start, reachable_limit(start, limit.reshape(), delta), delta)


@rule("Pad")
def pad(
    x: Tensor, pads: Tensor, value: Tensor | None = None, axes: None = None, *, mode: str = "constant"
) -> Tensor | None:
    pairs = pad_pairs(pads)
    if mode != "constant":
        mirroring = mirror_mode(x, pairs.const, mode)
        return None if mirroring is None else lite.MIRROR_PAD(x, as_int32(pairs), mode=mirroring)
    if value is None or is_zero_fill(value):
        return lite.PAD(x, as_int32(pairs))
    return lite.PADV2(x, as_int32(pairs), value.reshape())


@rule("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.rank
    length = x.shape[axis]
    if indices.known_shape == () and indices.const is not None and isinstance(length, int):
        index = int(indices.const)
        if -length <= index < length:  # the default delegate takes slices, and shapes are known from them ahead
            return op.Slice(x, [index % length], [index % length + 1], [axis]).squeeze(axis)
    places = from_the_front(indices, length_of(x, axis))
    return _moved("GATHER", x, _narrow_if_free(places), axis=axis)


def _narrow_if_free(indices: Tensor) -> Tensor:
    source = narrow_source(indices)
    return indices if source is None else source


@rule("ScatterND")
def scatter_rows(x: Tensor, column: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor | None:
    count = x.dim(0)
    places = as_int32(valid_indices(column.squeeze(1), count))
    if reduction == "add":
        sums = lite.SCATTER_ND(places.unsqueeze(1), updates, as_int32(x.dims()), dtype=x.dtype)
        return x + sums.assume(x.shape)
    # The last update of each row. Rows that get none are given the lowest integer.
    numbers = as_int32(arange(places.size()))
    last = lite.UNSORTED_SEGMENT_MAX(numbers, places, as_int32(count)).assume(x.shape[:1]).astype(np.int64)
    if reduction == "none":
        return concat([x, updates])[where(last < 0, arange(count), last + count)]
    if x.dtype == np.int64:
        return None
    combined = emit(_SEGMENT_OPERATORS[reduction], updates, places, as_int32(count)).assume(x.shape)
    if reduction == "mul":
        return x * combined
    extreme = op.Max(x, combined) if reduction == "max" else op.Min(x, combined)
    is_untouched = (last < 0).unsqueeze(range(1, x.rank))
    return with_scattered_nans(where(is_untouched, x, extreme), x, column, updates)


@rule("NonZero")
def non_zero(flags: Tensor) -> Tensor:
    return lite.WHERE(flags, dtype=np.int64).assume([None, flags.rank]).transpose()


@rule("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor | None:
    if x.dtype not in (np.float32, np.int32, np.int64):
        return None
    flat = x.reshape(x.dims(0, 2), x.dims(2).prod())
    reversed_flat = lite.REVERSE_SEQUENCE(flat, lengths, seq_dim=time_axis, batch_dim=batch_axis).assume(flat.shape)
    return reversed_flat.reshape(x.dims())
