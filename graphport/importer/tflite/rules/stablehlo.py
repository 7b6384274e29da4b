"""StableHLO's operators, which the converters for JAX and PyTorch leave in a model, and the builtins made like them."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from graphport.errors import Unsupported
from graphport.importer.program import Program
from graphport.importer.tflite.driver import RULES, Operation, TFLiteDriver
from graphport.ir import Tensor, arange, concat, constant, stack, where
from graphport.ir.rules import Static
from graphport.maths import bits, philox
from graphport.maths.axes import entries, scalar
from graphport.maths.hlo import elementwise, movement, products, reductions
from graphport.maths.hlo.reductions import Monoid
from graphport.schemas.tflite.operators import CODES

Ints = Sequence[int]

_ELEMENTWISE = {
    f"STABLEHLO_{name.upper()}": function
    for name, function in elementwise.FUNCTIONS.items()
    if f"STABLEHLO_{name.upper()}" in CODES
}
# By the name of an operator, less "STABLEHLO_", or of REDUCE_WINDOW's function.
_MONOIDS = {
    "ADD": Monoid.ADD,
    **dict.fromkeys(["MUL", "MULTIPLY"], Monoid.MUL),
    **dict.fromkeys(["MAXIMUM", "ANY", "LOGICAL_OR"], Monoid.MAX),
    **dict.fromkeys(["MINIMUM", "ALL", "LOGICAL_AND"], Monoid.MIN),
}


@RULES.on(*_ELEMENTWISE)
def apply_elementwise(*inputs: Tensor, op_name: str) -> Tensor:
    return _ELEMENTWISE[op_name](*inputs)


@RULES.on("STABLEHLO_COMPARE")
def compare(x: Tensor, y: Tensor, *, comparison_direction: str, compare_type: str) -> Tensor:
    if compare_type == "FLOAT_TOTAL_ORDER":
        x = _ordered_bits(x)
        y = _ordered_bits(y)
    return elementwise.COMPARISONS[comparison_direction](x, y)


def _ordered_bits(x: Tensor) -> Tensor:
    """Integers in IEEE's total order of the floats, which runs from -NaN through -0 and +0 to NaN."""
    signed = bits.bitcast(x, np.dtype(f"i{x.dtype.itemsize}"))
    return where(signed < 0, signed ^ np.iinfo(signed.dtype).max, signed)


@RULES.on("STABLEHLO_CONVERT")
def convert(x: Tensor, *, node: Operation) -> Tensor:
    return x if node.results[0].quantization else elementwise.convert(x, np.dtype(node.results[0].dtype))


# Shapes. These take that of their result from the file.


@RULES.on("STABLEHLO_RESHAPE")
def reshape(x: Tensor, *, node: Operation) -> Tensor:
    return x.reshape(_result_shape(node))


@RULES.on("STABLEHLO_BROADCAST_IN_DIM")
def broadcast_in_dim(x: Tensor, *, broadcast_dimensions: Ints, node: Operation) -> Tensor:
    shape = _result_shape(node)
    return movement.aligned(x, len(shape), broadcast_dimensions).expand(shape)


@RULES.on("STABLEHLO_IOTA")
def iota(*, iota_dimension: int, node: Operation) -> Tensor:
    shape = _result_shape(node)
    counted = arange(shape[iota_dimension]).astype(np.dtype(node.results[0].dtype))
    return movement.aligned(counted, len(shape), [iota_dimension]).expand(shape)


@RULES.on("STABLEHLO_RNG_BIT_GENERATOR")
def random_bits(state: Tensor, *, algorithm: str, node: Operation) -> list[Tensor]:
    """The state is a key and a counter, whose upper half is the key again if there are only two numbers."""
    if algorithm == "THREEFRY":
        raise Unsupported("graphport implements the Philox generator, not Threefry")
    shape = _result_shape(node, 1)
    dtype = np.dtype(node.results[1].dtype)
    count = int(np.prod(shape)) * dtype.itemsize // 4
    counter = state[[1, 0 if state.shape == (2,) else 2]]
    words = philox.words(state[0], counter, constant(count)).astype(np.uint32)
    low, high = philox.advanced(counter, constant(-(-count // 4), np.uint64))
    numbers = bits.bitcast(words.reshape(-1, 2) if dtype.itemsize == 8 else words, dtype)
    return [stack([state[0], low, high])[: state.dim(0)], numbers.reshape(shape)]


def _result_shape(node: Operation, position: int = 0) -> list[int]:
    shape = node.results[position].shape
    if shape is None or None in shape:
        raise Unsupported("the shape of its result is not fixed")
    return [size for size in shape if size is not None]


# Moving elements


@RULES.on("STABLEHLO_TRANSPOSE")
def transpose(x: Tensor, *, permutation: Ints) -> Tensor:
    return x.transpose(permutation)


@RULES.on("STABLEHLO_CONCATENATE")
def concatenate(*parts: Tensor, dimension: int) -> Tensor:
    return concat(parts, dimension)


@RULES.on("STABLEHLO_SLICE")
def slice_(x: Tensor, *, start_indices: Ints, limit_indices: Ints, strides: Ints) -> Tensor:
    return x[*(slice(*bounds) for bounds in zip(start_indices, limit_indices, strides, strict=True))]


@RULES.on("STABLEHLO_DYNAMIC_SLICE")
def dynamic_slice(x: Tensor, *starts: Tensor, slice_sizes: Ints) -> Tensor:
    return movement.dynamic_slice(x, starts, slice_sizes)


@RULES.on("STABLEHLO_DYNAMIC_UPDATE_SLICE", "DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(x: Tensor, update: Tensor, *starts: Tensor) -> Tensor:
    """The starts are scalars, or for the builtin one vector."""
    return movement.dynamic_update_slice(x, update, [start for part in starts for start in entries(part)])


@RULES.on("STABLEHLO_PAD")
def pad(x: Tensor, value: Tensor, *, edge_padding_low: Ints, edge_padding_high: Ints, interior_padding: Ints) -> Tensor:
    return movement.pad(x, scalar(value), edge_padding_low, edge_padding_high, interior_padding)


@RULES.on("DILATE")
def dilate(x: Tensor, steps: Tensor, value: Tensor) -> Tensor:
    return movement.pad(x, scalar(value), [], [], [step - 1 for step in entries(steps)])


@RULES.on("STABLEHLO_GATHER", ignores=["indices_are_sorted"])
def gather(
    x: Tensor,
    indices: Tensor,
    *,
    offset_dims: Ints,
    collapsed_slice_dims: Ints,
    start_index_map: Ints,
    index_vector_dim: int,
    slice_sizes: Ints,
) -> Tensor:
    slices = movement.Slices(offset_dims, collapsed_slice_dims, start_index_map, index_vector_dim)
    return movement.gather(x, indices, slices, slice_sizes)


@RULES.on("STABLEHLO_SCATTER", ignores=["indices_are_sorted", "unique_indices"])
def scatter(
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    update_window_dims: Ints,
    inserted_window_dims: Ints,
    scatter_dims_to_operand_dims: Ints,
    index_vector_dim: int,
    update_computation: Program,
) -> Tensor:
    monoid = _monoid(update_computation)
    if monoid is None and update_computation.nodes:
        raise Unsupported("it neither replaces, adds, multiplies, nor takes the larger or smaller element")
    slices = movement.Slices(update_window_dims, inserted_window_dims, scatter_dims_to_operand_dims, index_vector_dim)
    return movement.scatter(x, indices, updates, slices, "update" if monoid is None else monoid.value)


# Products


@RULES.on("STABLEHLO_DOT_GENERAL", ignores=["precision_config"])
def dot_general(
    lhs: Tensor,
    rhs: Tensor,
    *,
    lhs_batching_dimensions: Ints,
    rhs_batching_dimensions: Ints,
    lhs_contracting_dimensions: Ints,
    rhs_contracting_dimensions: Ints,
) -> Tensor:
    contracting = (lhs_contracting_dimensions, rhs_contracting_dimensions)
    batching = (lhs_batching_dimensions, rhs_batching_dimensions)
    return products.dot_general(lhs, rhs, products.Contraction(*contracting, *batching))


@RULES.on("STABLEHLO_CONVOLUTION", ignores=["precision_config"])
def convolution(
    lhs: Tensor,
    rhs: Tensor,
    *,
    window_strides: Ints,
    padding: Ints,
    lhs_dilation: Ints,
    rhs_dilation: Ints,
    window_reversal: Sequence[bool],
    input_batch_dimension: int,
    input_feature_dimension: int,
    input_spatial_dimensions: Ints,
    kernel_input_feature_dimension: int,
    kernel_output_feature_dimension: int,
    kernel_spatial_dimensions: Ints,
    output_batch_dimension: int,
    output_feature_dimension: int,
    output_spatial_dimensions: Ints,
    feature_group_count: int,
    batch_group_count: int,
) -> Tensor:
    if any(window_reversal):
        raise Unsupported("graphport does not implement window_reversal")
    axes = products.ConvolutionAxes(
        [input_batch_dimension, input_feature_dimension, *input_spatial_dimensions],
        [kernel_output_feature_dimension, kernel_input_feature_dimension, *kernel_spatial_dimensions],
        [output_batch_dimension, output_feature_dimension, *output_spatial_dimensions],
    )
    window = products.window_with(lhs.rank - 2, window_strides, _pads(padding), rhs_dilation, feature_group_count)
    return products.convolution(lhs, rhs, axes, window, lhs_dilation, batch_group_count)


# Reductions. Their inputs are the operands, and then an initial value for each.


@RULES.on("STABLEHLO_REDUCE")
def reduce(*inputs: Tensor, dimensions: Ints, body: Program, driver: TFLiteDriver) -> list[Tensor]:
    operands, initial = _halves(inputs)
    monoid = _monoid(body)
    if monoid is not None:
        return [reductions.reduce(operands[0], initial[0], dimensions, monoid)]
    return reductions.reduce_by(operands, initial, dimensions, partial(_computed, driver, body))


@RULES.on("STABLEHLO_REDUCE_WINDOW")
def reduce_window(
    *inputs: Tensor,
    window_dimensions: Ints,
    window_strides: Ints,
    base_dilations: Ints,
    window_dilations: Ints,
    padding: Ints,
    body: Program,
    driver: TFLiteDriver,
) -> list[Tensor]:
    operands, initial = _halves(inputs)
    window = products.window_with(len(window_dimensions), window_strides, _pads(padding), window_dilations)
    monoid = _monoid(body)
    if monoid is not None:
        return [reductions.reduce_window(operands[0], initial[0], window_dimensions, window, monoid, base_dilations)]
    combine = partial(_computed, driver, body)
    return reductions.reduce_window_by(operands, initial, window_dimensions, window, combine, base_dilations)


@RULES.on("REDUCE_WINDOW")
def builtin_reduce_window(
    x: Tensor,
    initial: Tensor,
    kernel: Static[list[int]],
    strides: Static[list[int]],
    dilations: Static[list[int]],
    *,
    reduce_function: str,
) -> Tensor:
    window = products.window_with(len(kernel), strides, None, dilations)
    return reductions.reduce_window(x, scalar(initial), kernel, window, _MONOIDS[reduce_function])


@RULES.on("STABLEHLO_SORT", ignores=["is_stable"])
def sort(*inputs: Tensor, dimension: int, comparator: Program, driver: TFLiteDriver) -> list[Tensor]:
    axis = dimension % inputs[0].rank
    return reductions.in_order(inputs, reductions.order_by(inputs, axis, partial(_computed, driver, comparator)), axis)


def _monoid(body: Program) -> Monoid | None:
    """The operation that a function of two elements is, if it is just one."""
    if len(body.nodes) != 1 or len(body.inputs) != 2:
        return None
    (node,) = body.nodes
    is_plain = node.error is None and node.attributes.get("fused_activation_function", "NONE") == "NONE"
    is_whole = set(node.reads()) == set(body.inputs.values()) and list(node.outputs) == list(body.outputs.values())
    return _MONOIDS.get(node.op.removeprefix("STABLEHLO_")) if is_plain and is_whole else None


def _computed(driver: TFLiteDriver, body: Program, arguments: Sequence[Tensor]) -> list[Tensor]:
    return driver.call_for_tensors(body, *arguments)


def _halves(inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], list[Tensor]]:
    count = len(inputs) // 2
    return inputs[:count], list(map(scalar, inputs[count:]))


def _pads(padding: Ints) -> Tensor | None:
    return constant(padding) if padding else None
