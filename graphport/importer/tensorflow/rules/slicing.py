"""Slices, padding, reversal, and the moves between space, depth and batch."""

from graphport.errors import Unsupported
from graphport.importer.tensorflow.driver import Importer
from graphport.importer.tensorflow.registry import tf_rule
from graphport.importer.tensorflow.rules.checks import require_at_most, require_non_negative
from graphport.ir import Tensor, full, op, vector
from graphport.maths import blocks, pad, slicing
from graphport.maths.axes import entries, index, length, ranked
from graphport.maths.rows import positions
from graphport.maths.signs import is_never_negative

_MIRRORS: dict[str, pad.Mode] = {"REFLECT": "reflect", "SYMMETRIC": "symmetric"}


@tf_rule("Slice")
def slice_(x: Tensor, begin: Tensor, size: Tensor, *, importer: Importer) -> Tensor:
    y = slicing.slice_by_size(x, begin, size)
    if begin.size().const is None:
        _require_inside(importer, index(begin), index(size), x.dims())
    else:
        for axis, (start, count) in enumerate(zip(entries(begin), entries(size.reshape(length(begin))))):
            _require_inside(importer, index(start), index(count), x.dims()[axis])
    return y


def _require_inside(importer: Importer, start: Tensor, count: Tensor, size: Tensor) -> None:
    """ONNX's Slice would clamp."""
    cause = "the slice must lie inside the tensor"
    require_non_negative(importer, start, "a slice's start")
    if not is_never_negative(count):
        importer.require(count >= -1, cause)
        count = op.Max(count, 0)
    end = count if start.const is not None and not start.const.any() else start + count
    require_at_most(importer, end, size, cause)


@tf_rule("StridedSlice")
def strided_slice(x: Tensor, begin: Tensor, end: Tensor, strides: Tensor, **attrs: int) -> Tensor:
    return slicing.strided_slice(x, begin, end, strides, _masks(attrs))


@tf_rule("TensorStridedSliceUpdate")
def strided_slice_update(x: Tensor, begin: Tensor, end: Tensor, strides: Tensor, value: Tensor, **attrs: int) -> Tensor:
    return slicing.strided_slice_update(x, begin, end, strides, _masks(attrs), value)


@tf_rule("StridedSliceGrad")
def strided_slice_grad(shape: Tensor, begin: Tensor, end: Tensor, strides: Tensor, g: Tensor, **attrs: int) -> Tensor:
    return strided_slice_update(full(shape, 0, g.dtype), begin, end, strides, g, **attrs)


def _masks(attrs: dict[str, int]) -> slicing.Masks:
    return slicing.Masks(**{name.removesuffix("_mask"): bits for name, bits in attrs.items() if name.endswith("_mask")})


@tf_rule("Pad", "PadV2")
def pad_constant(x: Tensor, paddings: Tensor, value: Tensor | None = None, *, importer: Importer) -> Tensor:
    require_non_negative(importer, paddings, "paddings")
    return pad.pad_constant(x, paddings, value)


@tf_rule("MirrorPad")
def mirror_pad(x: Tensor, paddings: Tensor, *, mode: str, importer: Importer) -> Tensor:
    require_non_negative(importer, paddings, "paddings")
    for axis, before, after in pad.padded_axes(paddings):
        available = x.dim(axis) - 1 if mode == "REFLECT" else x.dim(axis)
        importer.require(op.Max(index(before), after) <= available, "the padding is longer than what it mirrors")
    return pad.pad_with_copies(x, paddings, _MIRRORS[mode])


@tf_rule("MirrorPadGrad")
def mirror_pad_grad(g: Tensor, paddings: Tensor, *, mode: str) -> Tensor:
    return pad.pad_with_copies_gradient(g, paddings, _MIRRORS[mode])


@tf_rule("ReverseV2")
def reverse_v2(x: Tensor, axes: Tensor) -> Tensor:
    return slicing.reverse(x, axes)


@tf_rule("Reverse")
def reverse(x: Tensor, flags: Tensor) -> Tensor:
    return slicing.reverse(x, positions(flags))


@tf_rule("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, seq_dim: int, batch_dim: int) -> Tensor:
    return slicing.reverse_sequence(x, lengths, seq_dim, batch_dim)


@tf_rule("Roll")
def roll(x: Tensor, shifts: Tensor, axes: Tensor) -> Tensor:
    return slicing.roll(x, entries(shifts), entries(axes))


@tf_rule("SpaceToDepth")
def space_to_depth(x: Tensor, *, block_size: int, data_format: str) -> Tensor:
    return blocks.space_to_depth(x, block_size, _is_channels_last(data_format))


@tf_rule("DepthToSpace")
def depth_to_space(x: Tensor, *, block_size: int, data_format: str) -> Tensor:
    return blocks.depth_to_space(x, block_size, _is_channels_last(data_format))


def _is_channels_last(data_format: str) -> bool:
    if data_format not in ("NHWC", "NCHW"):
        raise Unsupported(f"the data format {data_format} is for GPUs only")
    return data_format == "NHWC"


@tf_rule("SpaceToBatchND")
def space_to_batch_nd(x: Tensor, block_shape: Tensor, paddings: Tensor, *, importer: Importer) -> Tensor:
    require_non_negative(importer, paddings, "paddings")
    return blocks.padded_space_to_batch(x, block_shape, paddings)


@tf_rule("BatchToSpaceND")
def batch_to_space_nd(x: Tensor, block_shape: Tensor, crops: Tensor, *, importer: Importer) -> Tensor:
    require_non_negative(importer, crops, "crops")
    return blocks.cropped_batch_to_space(x, block_shape, crops)


@tf_rule("SpaceToBatch")
def space_to_batch(x: Tensor, paddings: Tensor, *, block_size: int, importer: Importer) -> Tensor:
    return space_to_batch_nd(ranked(x, 4), vector(block_size, block_size), paddings, importer=importer)


@tf_rule("BatchToSpace")
def batch_to_space(x: Tensor, crops: Tensor, *, block_size: int, importer: Importer) -> Tensor:
    return batch_to_space_nd(ranked(x, 4), vector(block_size, block_size), crops, importer=importer)
