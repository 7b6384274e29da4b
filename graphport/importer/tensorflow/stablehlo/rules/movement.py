"""Constants, shapes, slices, gathers and scatters. Most have a twin that takes its sizes as tensors."""

from collections.abc import Sequence

import numpy as np

from graphport.errors import Unsupported
from graphport.importer.tensorflow.stablehlo.program import TensorType
from graphport.importer.tensorflow.stablehlo.registry import CALL_ATTRIBUTES, RULES
from graphport.importer.tensorflow.stablehlo.rules.reductions import monoid_of
from graphport.importer.tensorflow.stablehlo.translator import Region, Translator
from graphport.ir import Array, Tensor, arange, concat, constant, vector
from graphport.maths.axes import Size, entries
from graphport.maths.hlo import movement
from graphport.maths.hlo.movement import Slices

Ints = Sequence[int]
Types = Sequence[TensorType]


@RULES.on("constant")
def literal(*, value: Array, translator: Translator) -> Tensor:
    is_repeated = value.size > 1 and not any(value.strides)
    if is_repeated:
        return translator.expanded(constant(value.flat[0]), vector(value.shape))
    return constant(np.ascontiguousarray(value).reshape(value.shape))


@RULES.on("optimization_barrier", "builtin.unrealized_conversion_cast")
@RULES.on("sdy.sharding_constraint", ignores=["sharding"])
@RULES.on("@Sharding", ignores=(*CALL_ATTRIBUTES, "backend_config"))
def unchanged(*operands: Tensor) -> Sequence[Tensor]:
    return operands


@RULES.on("get_dimension_size")
def dimension_size(x: Tensor, *, dimension: int) -> Tensor:
    return x.dim(dimension).astype(np.int32)


@RULES.on("iota", "dynamic_iota")
def iota(shape: Tensor | None = None, *, iota_dimension: int, types: Types, translator: Translator) -> Tensor:
    shape = _shape(shape, types)
    counted = arange(shape[iota_dimension]).astype(types[0].dtype)
    result = translator.expanded(movement.aligned(counted, len(types[0].shape), [iota_dimension]), shape)
    translator.iota_axes[result] = iota_dimension
    return result


@RULES.on("broadcast_in_dim", "dynamic_broadcast_in_dim")
def broadcast(
    x: Tensor, shape: Tensor | None = None, *, broadcast_dimensions: Ints, types: Types, translator: Translator
) -> Tensor:
    small = translator.unexpanded(x)
    own_axes = broadcast_dimensions[x.rank - small.rank :]
    return translator.expanded(movement.aligned(small, len(types[0].shape), own_axes), _shape(shape, types))


@RULES.on("reshape", "dynamic_reshape")
def reshape(x: Tensor, shape: Tensor | None = None, *, types: Types) -> Tensor:
    return x.reshape(_shape(shape, types))


@RULES.on("transpose")
def transpose(x: Tensor, *, permutation: Ints) -> Tensor:
    return x.transpose(permutation)


@RULES.on("reverse")
def reverse(x: Tensor, *, dimensions: Ints) -> Tensor:
    return x[*(slice(None, None, -1) if axis in dimensions else slice(None) for axis in range(x.rank))]


@RULES.on("concatenate")
def concatenate(*parts: Tensor, dimension: int) -> Tensor:
    return concat(parts, dimension)


@RULES.on("slice")
def cut(x: Tensor, *, start_indices: Sequence[Size], limit_indices: Sequence[Size], strides: Sequence[Size]) -> Tensor:
    cuts = []
    for size, start, limit, stride in zip(x.shape, start_indices, limit_indices, strides, strict=True):
        known_limit = limit if isinstance(limit, int) else vector(limit).items
        is_whole = start == 0 and stride == 1 and np.all(known_limit == size)
        cuts.append(slice(None) if is_whole else slice(start, limit, stride))
    return x[*cuts]


@RULES.on("real_dynamic_slice")
def cut_dynamically(x: Tensor, starts: Tensor, limits: Tensor, strides: Tensor) -> Tensor:
    return cut(x, start_indices=entries(starts), limit_indices=entries(limits), strides=entries(strides))


@RULES.on("dynamic_slice")
def dynamic_slice(x: Tensor, *starts: Tensor, slice_sizes: Ints) -> Tensor:
    return movement.dynamic_slice(x, starts, slice_sizes)


@RULES.on("dynamic_update_slice")
def dynamic_update_slice(x: Tensor, update: Tensor, *starts: Tensor) -> Tensor:
    return movement.dynamic_update_slice(x, update, starts)


@RULES.on("pad")
def pad(x: Tensor, value: Tensor, *, edge_padding_low: Ints, edge_padding_high: Ints, interior_padding: Ints) -> Tensor:
    return movement.pad(x, value, edge_padding_low, edge_padding_high, interior_padding)


@RULES.on("dynamic_pad")
def dynamic_pad(x: Tensor, value: Tensor, low: Tensor, high: Tensor, interior: Tensor) -> Tensor:
    return movement.pad(x, value, entries(low), entries(high), entries(interior))


@RULES.on("gather")
def gather(x: Tensor, indices: Tensor, *, dimension_numbers: Slices, slice_sizes: Ints) -> Tensor:
    return movement.gather(x, indices, dimension_numbers, slice_sizes)


@RULES.on("dynamic_gather")
def dynamic_gather(x: Tensor, indices: Tensor, slice_sizes: Tensor, *, dimension_numbers: Slices) -> Tensor:
    return movement.gather(x, indices, dimension_numbers, entries(slice_sizes))


@RULES.on("scatter")
def scatter(*operands: Tensor, scatter_dimension_numbers: Slices, regions: Sequence[Region]) -> Tensor:
    block = regions[0].block
    monoid = monoid_of(block)
    is_update = list(block.returned) == list(block.arguments[1:])
    if len(operands) != 3 or not (monoid or is_update):
        raise Unsupported("its module has a scatter that does not set, add, multiply, or take a minimum or maximum")
    x, indices, updates = operands
    return movement.scatter(x, indices, updates, scatter_dimension_numbers, monoid.value if monoid else "update")


def _shape(given: Tensor | None, types: Types) -> Tensor:
    """The result's shape. Its type may know sizes that the operand computes."""
    declared = types[0].shape
    if given is None:
        return constant(declared, np.int64)
    return vector([computed if size is None else size for size, computed in zip(declared, entries(given), strict=True)])
