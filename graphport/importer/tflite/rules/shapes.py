"""Operators that make, join, cut and rearrange tensors."""

from collections.abc import Sequence

import numpy as np

from graphport.importer.tflite.driver import RULES, Operation
from graphport.ir import Tensor, concat, constant, rank_of, stack, vector
from graphport.maths import blocks, pad, reshaping, slicing
from graphport.maths.axes import along, from_front

RULES.add(
    {
        "BATCH_TO_SPACE_ND": blocks.cropped_batch_to_space,
        "BROADCAST_ARGS": reshaping.broadcast_shapes,
        "BROADCAST_TO": reshaping.broadcast_to,
        "EXPAND_DIMS": reshaping.expand_dims,
        "FILL": reshaping.fill,
        "RANGE": reshaping.sequence,
        "RANK": rank_of,
        "REVERSE_V2": slicing.reverse,
        "SLICE": slicing.slice_by_size,
        "SPACE_TO_BATCH_ND": blocks.padded_space_to_batch,
        "TILE": reshaping.tile,
        "TRANSPOSE": reshaping.transpose,
    }
)


@RULES.on("SHAPE", ignores=["out_type"])
def shape(x: Tensor) -> Tensor:
    return x.dims()


@RULES.on("RESHAPE")
def reshape(x: Tensor, shape: Tensor | None = None, *, new_shape: Sequence[int]) -> Tensor:
    """The option counts only where the input is no vector. Old files spell a scalar's shape as [0] there."""
    if shape is None or (shape.known_shape is not None and shape.rank != 1):
        shape = vector(() if new_shape == (0,) else new_shape)
    return reshaping.reshape(x, shape)


@RULES.on("SQUEEZE")
def squeeze(x: Tensor, *, squeeze_dims: Sequence[int]) -> Tensor:
    return reshaping.squeeze(x, squeeze_dims)


@RULES.on("CONCATENATION")
def concatenation(*parts: Tensor, axis: int) -> Tensor:
    if parts[0].known_shape == ():
        return stack(parts)
    return concat(parts, from_front(axis, parts[0]))


@RULES.on("PACK", ignores=["values_count"])
def pack(*parts: Tensor, axis: int) -> Tensor:
    return stack(parts, from_front(axis, parts[0], added=1))


@RULES.on("UNPACK", ignores=["num"])
def unpack(x: Tensor, *, axis: int, node: Operation) -> list[Tensor]:
    return reshaping.unstack(x, len(node.outputs), axis)


@RULES.on("SPLIT", ignores=["num_splits"])
def split(axis: Tensor, x: Tensor, *, node: Operation) -> list[Tensor]:
    return along(axis, x, lambda axis: reshaping.split_equally(x, len(node.outputs), axis))


@RULES.on("SPLIT_V", ignores=["num_splits"])
def split_v(x: Tensor, sizes: Tensor, axis: Tensor, *, node: Operation) -> list[Tensor]:
    return along(axis, x, lambda axis: reshaping.split(x, sizes, len(node.outputs), axis))


@RULES.on("STRIDED_SLICE")
def strided_slice(
    x: Tensor,
    begin: Tensor,
    end: Tensor,
    strides: Tensor,
    *,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
    offset: bool,
) -> Tensor:
    """With `offset`, the ends count from the beginnings."""
    masks = slicing.Masks(begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask)
    return slicing.strided_slice(x, begin, begin + end if offset else end, strides, masks)


@RULES.on("REVERSE_SEQUENCE")
def reverse_sequence(x: Tensor, lengths: Tensor, *, seq_dim: int, batch_dim: int) -> Tensor:
    return slicing.reverse_sequence(x, lengths, seq_dim, batch_dim)


@RULES.on("PAD", "PADV2")
def pad_constant(x: Tensor, amounts: Tensor, value: Tensor | None = None, *, node: Operation) -> Tensor:
    quantization = node.results[0].quantization
    if value is None and quantization is not None:
        value = constant(np.ravel(quantization.zero_point)[0])
    return pad.pad_constant(x, amounts, value)


@RULES.on("MIRROR_PAD")
def mirror_pad(x: Tensor, amounts: Tensor, *, mode: str) -> Tensor:
    return pad.pad_with_copies(x, amounts, "reflect" if mode == "REFLECT" else "symmetric")


@RULES.on("SPACE_TO_DEPTH")
def space_to_depth(x: Tensor, *, block_size: int) -> Tensor:
    return blocks.space_to_depth(x, block_size)


@RULES.on("DEPTH_TO_SPACE")
def depth_to_space(x: Tensor, *, block_size: int) -> Tensor:
    return blocks.depth_to_space(x, block_size)
