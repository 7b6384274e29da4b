"""Ops that make, move and pick elements."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphport.errors import Unsupported
from graphport.importer.samediff.driver import RULES, Bools, Floats, Ints, padded
from graphport.importer.samediff.rules.elementwise import select
from graphport.ir import Tensor, concat, constant, ones_like, rank_of, stack, vector, zeros_like
from graphport.ir.rules import Static
from graphport.maths import blocks, diagonals, indexing, pad, reshaping, slicing, sorting
from graphport.maths.axes import scalar

_C_ORDER = -ord("c")  # which may come before a reshape's sizes
_F_ORDER = -ord("f")
_SCATTERS: dict[str, indexing.Combination] = {
    "scatter_add": "add",
    "scatter_max": "max",
    "scatter_min": "min",
    "scatter_mul": "mul",
    "scatter_sub": "sub",
    "scatter_upd": "update",
}
_ND_SCATTERS: dict[str, indexing.Combination] = {
    "scatter_nd_add": "add",
    "scatter_nd_sub": "sub",
    "scatter_nd_update": "update",
}


def _given(tensor: Tensor | None, otherwise: Sequence[int]) -> Tensor:
    return vector(otherwise) if tensor is None else tensor


def _constant_of(tensor: Tensor) -> int:
    if tensor.known is None:
        raise Unsupported("its axis must be a constant, but is computed as the graph runs")
    return int(tensor.known.item())


# Sizes


@RULES.on("shape_of", ignores=["ints"])
def shape_of(x: Tensor, *, dtype: np.dtype | None) -> Tensor:
    return x.dims().astype(dtype or np.int64)


@RULES.on("shapes_of", "shape_n", ignores=["ints"])
def shapes_of(*tensors: Tensor, dtype: np.dtype | None) -> list[Tensor]:
    return [shape_of(x, dtype=dtype) for x in tensors]


@RULES.on("size")
def size(x: Tensor, *, dtype: np.dtype | None) -> Tensor:
    return x.size().astype(dtype or np.int64)


@RULES.on("size_at")
def size_at(x: Tensor, *, ints: Ints) -> Tensor:
    return x.dim(*ints)


@RULES.on("rank")
def rank(x: Tensor, *, dtype: np.dtype | None) -> Tensor:
    return rank_of(x).astype(dtype or np.int32)


# New tensors


@RULES.on("zeroslike", "zeros_like", "zeros_as", ignores=["ints"])
def zeros(x: Tensor, *, dtype: np.dtype | None) -> Tensor:
    return zeros_like(x).astype(dtype or x.dtype)


@RULES.on("ones_as", "oneslike", ignores=["ints"])
def ones(x: Tensor, *, dtype: np.dtype | None) -> Tensor:
    return ones_like(x).astype(dtype or x.dtype)


@RULES.on("fill", ignores=["ints"])
def fill(shape: Tensor, value: Tensor | None = None, *, dtype: np.dtype | None, floats: Floats = ()) -> Tensor:
    return reshaping.fill(shape, constant(floats[0], dtype) if value is None else scalar(value))


@RULES.on("range")
def sequence(*bounds: Tensor, dtype: np.dtype | None, ints: Ints = (), floats: Floats = ()) -> Tensor:
    given = [scalar(bound) for bound in bounds] or [constant(np.array(number)) for number in ints or floats]
    if len(given) == 1:
        given.insert(0, constant(0))
    start, limit, step = (bound.astype(dtype or given[-1].dtype) for bound in padded(given, *[constant(1)] * 3))
    return reshaping.sequence(start, limit, step)


@RULES.on("lin_space")
def linspace(start: Tensor, stop: Tensor, number: Tensor) -> Tensor:
    return reshaping.linspace(scalar(start), scalar(stop), scalar(number))


@RULES.on("onehot")
def one_hot(indices: Tensor, *given: Tensor, dtype: np.dtype | None, ints: Ints = (), floats: Floats = ()) -> Tensor:
    axis, depth = padded(ints, -1, 0)
    on, off = given[1:] or [constant(np.float64(value)) for value in padded(floats, 1.0, 0.0)]
    kind = dtype or np.float32
    classes = scalar(given[0]) if given else constant(depth)
    return indexing.one_hot(indices.astype(np.int64), classes, on.astype(kind), off.astype(kind), axis)


# Moving


@RULES.on("reshape")
def reshape(x: Tensor, shape: Tensor | None = None, *, ints: Ints = ()) -> Tensor:
    if ints and ints[0] == _F_ORDER:
        raise Unsupported("what a reshape in Fortran's order gives depends on ND4J's version")
    return reshaping.reshape(x, _given(shape, ints[1:] if ints and ints[0] == _C_ORDER else ints))


@RULES.on("transpose", "permute")
def transpose(x: Tensor, order: Tensor | None = None, *, ints: Ints = ()) -> Tensor:
    if order is None and not ints:
        return x.transpose()
    return reshaping.transpose(x, _given(order, ints))


@RULES.on("expand_dims")
def expand_dims(x: Tensor, axis: Tensor | None = None, *, ints: Ints = ()) -> Tensor:
    return reshaping.expand_dims(x, _given(axis, ints))


@RULES.on("squeeze")
def squeeze(x: Tensor, axes: Static[list[int]] | None = None, *, ints: Ints = ()) -> Tensor:
    return reshaping.squeeze(x, ints if axes is None else axes)


@RULES.on("broadcast_to")
def broadcast_to(x: Tensor, shape: Tensor) -> Tensor:
    return reshaping.broadcast_to(x, shape)


@RULES.on("concat")
def concatenate(*parts: Tensor, ints: Ints = (), bools: Bools = ()) -> Tensor:
    """ND4J joins scalars too, and passes over empty arrays whatever their rank."""
    [ends_with_axis] = padded(bools, False)
    axis = _constant_of(parts[-1]) if ends_with_axis else ints[0]
    joined = [part[None] if part.known_shape == () else part for part in (parts[:-1] if ends_with_axis else parts)]
    return concat([part for part in joined if part.known_shape != (0,)] or joined, axis)


@RULES.on("stack", "parallel_stack")
def stack_all(*parts: Tensor, ints: Ints = ()) -> Tensor:
    return stack(parts, *padded(ints, 0))


@RULES.on("unstack")
def unstack(x: Tensor, *, count: int, ints: Ints) -> Sequence[Tensor]:
    axis, _ = padded(ints, 0, count)
    return reshaping.unstack(x, count, axis)


@RULES.on("split")
def split(*inputs: Tensor, count: int, ints: Ints) -> Sequence[Tensor]:
    """An axis that is a tensor may come first or second. It is the scalar."""
    if len(inputs) == 1:
        return reshaping.split_equally(inputs[0], count, padded(ints, count, 0)[1])
    axis, x = inputs if inputs[0].known_shape == () else inputs[::-1]
    return reshaping.split_equally(x, count, _constant_of(axis))


@RULES.on("split_v")
def split_by_sizes(
    x: Tensor, sizes: Tensor, axis: Static[int] | None = None, *, count: int, ints: Ints = ()
) -> Sequence[Tensor]:
    return reshaping.split(x, sizes, count, padded(ints, 0, count)[0] if axis is None else axis)


@RULES.on("tile")
def tile(x: Tensor, multiples: Tensor | None = None, *, ints: Ints = ()) -> Tensor:
    return reshaping.tile(x, _given(multiples, ints))


@RULES.on("reverse", "reverse_v2")
def reverse(x: Tensor, axes: Tensor | None = None, *, ints: Ints = ()) -> Tensor:
    return slicing.reverse(x, _given(axes, ints))


@RULES.on("reverse_sequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, ints: Ints) -> Tensor:
    return slicing.reverse_sequence(x, lengths, *padded(ints, 1, 0))


@RULES.on("pad")
def pad_by_mode(x: Tensor, amounts: Tensor, value: Tensor | None = None, *, ints: Ints, floats: Floats = ()) -> Tensor:
    [mode] = ints
    if mode:
        return mirror_pad(x, amounts, ints=[mode - 1])
    filler = constant(padded(floats, 0.0)[0]) if value is None else scalar(value)
    return pad.pad_constant(x, amounts.reshape(-1, 2), filler.astype(x.dtype))


@RULES.on("mirror_pad", ignores=["bools"])
def mirror_pad(x: Tensor, amounts: Tensor, *, ints: Ints) -> Tensor:
    modes: list[pad.Mode] = ["reflect", "symmetric"]
    return pad.pad_with_copies(x, amounts.reshape(-1, 2), modes[ints[0]])


@RULES.on("space_to_depth", "depth_to_space")
def rearrange_blocks(x: Tensor, *, op_name: str, ints: Ints) -> Tensor:
    block, is_channels_last = ints
    move = blocks.space_to_depth if op_name == "space_to_depth" else blocks.depth_to_space
    return move(x, block, bool(is_channels_last))


@RULES.on("space_to_batch_nd")
def space_to_batch(x: Tensor, block_shape: Tensor, paddings: Tensor) -> Tensor:
    return blocks.padded_space_to_batch(x, block_shape, paddings)


@RULES.on("batch_to_space_nd")
def batch_to_space(x: Tensor, block_shape: Tensor, crops: Tensor) -> Tensor:
    return blocks.cropped_batch_to_space(x, block_shape, crops)


@RULES.on("matrix_diag")
def diagonal_matrix(diagonal: Tensor) -> Tensor:
    return diagonals.diagonal_matrix(diagonal)


@RULES.on("matrix_set_diag")
def with_diagonal(x: Tensor, diagonal: Tensor) -> Tensor:
    return diagonals.with_diagonal(x, diagonal)


# Picking


@RULES.on("slice")
def slice_by_size(x: Tensor, begin: Tensor | None = None, size: Tensor | None = None, *, ints: Ints = ()) -> Tensor:
    half = len(ints) // 2
    return slicing.slice_by_size(x, _given(begin, ints[:half]), _given(size, ints[half:]))


@RULES.on("stridedslice", "strided_slice")
def strided_slice(x: Tensor, *ranges: Tensor, ints: Ints) -> Tensor:
    """After the masks, the ints may hold all beginnings, then all ends, then all strides."""
    begin_mask, ellipsis, end_mask, new_axis, shrink_axis, *listed = ints
    begin, end, strides = ranges or [vector(part) for part in np.reshape(listed, (3, -1))]
    masks = slicing.Masks(begin_mask, end_mask, ellipsis, new_axis, shrink_axis)
    return slicing.strided_slice(x, begin, end, strides, masks)


@RULES.on("gather", ignores=["bools"])  # whether to check the indices
def gather(x: Tensor, indices: Tensor | None = None, axis: Static[int] | None = None, *, ints: Ints = ()) -> Tensor:
    """The ints are the axis, and then the indices."""
    if axis is None:
        axis = ints[0] if ints else 0
    if indices is None:
        indices = constant(ints[1]) if len(ints) == 2 else vector(ints[1:])
    return indexing.gather(x, indices, axis if axis >= 0 else axis + x.rank)


@RULES.on("embedding_lookup", ignores=["ints"])  # how several tables would be dealt out
def embedding_lookup(table: Tensor, indices: Tensor) -> Tensor:
    return indexing.gather(table, indices)


@RULES.on("gather_nd", ignores=["bools"])
def gather_nd(x: Tensor, indices: Tensor) -> Tensor:
    return indexing.gather_nd(x, indices)


@RULES.on("scatter_nd", ignores=["bools"])
def scatter_into_zeros(indices: Tensor, updates: Tensor, shape: Tensor) -> Tensor:
    return indexing.scatter_nd(reshaping.fill(shape, constant(0, updates.dtype)), indices, updates, "add")


@RULES.on(*_ND_SCATTERS, ignores=["bools"])
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, op_name: str) -> Tensor:
    return indexing.scatter_nd(x, indices, updates, _ND_SCATTERS[op_name])


@RULES.on(*_SCATTERS, ignores=["bools"])
def scatter_rows(x: Tensor, rows: Tensor, updates: Tensor, *, op_name: str) -> Tensor:
    """A row or a column of indices counts as a vector, if the updates are laid out for one."""
    if rows.rank == 2 and updates.rank == x.rank:
        rows = rows.reshape(-1)
    return indexing.scatter_rows(x, rows, updates, _SCATTERS[op_name])


@RULES.on("Where")
def choose(condition: Tensor, *choices: Tensor) -> Tensor:
    """Without two tensors to choose from, the coordinates of what is true."""
    if not choices:
        return indexing.argwhere(condition)
    return select(condition, *choices)


@RULES.on("listdiff")
def difference(x: Tensor, y: Tensor) -> list[Tensor]:
    """The elements of x that y lacks, and their places."""
    places = sorting.absent_from(x, y)
    return [x[places], places.astype(np.int64)]


@RULES.on("invert_permutation")
def invert_permutation(order: Tensor) -> Tensor:
    return indexing.invert_permutation(order)


@RULES.on("dynamic_partition", ignores=["ints"])
def partition(x: Tensor, parts: Tensor, *, count: int) -> Sequence[Tensor]:
    return indexing.partition(x, parts, count)


@RULES.on("dynamic_stitch", ignores=["ints"])
def stitch(*tensors: Tensor) -> Tensor:
    half = len(tensors) // 2
    return indexing.stitch(tensors[:half], tensors[half:])
