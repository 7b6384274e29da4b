"""XLA's own ops: the module that JAX exports, and the single instructions that its earlier converter wrote."""

import hashlib
import importlib
import importlib.util
from collections.abc import Sequence

import numpy as np

from graphport.errors import Unsupported
from graphport.importer.driver import as_tensors
from graphport.importer.tensorflow.driver import Importer
from graphport.importer.tensorflow.registry import Static, tf_rule
from graphport.importer.tensorflow.stablehlo import dimensions
from graphport.importer.tensorflow.stablehlo.translator import Translator
from graphport.ir import Tensor, constant, op
from graphport.maths.axes import entries, length, ranked
from graphport.maths.einsum import einsum
from graphport.maths.hlo import elementwise, movement, products, reductions
from graphport.maths.hlo.products import window_with
from graphport.maths.hlo.reductions import Computation, Monoid
from graphport.maths.text.strings import encoded
from graphport.schemas.tensorflow import xla
from graphport.schemas.tensorflow.attributes import FunctionRef
from graphport.schemas.tensorflow.messages import Message

Ints = Sequence[int]

_MODULE_VERSIONS = range(4, 11)  # earlier ones have no stable encoding
_MONOIDS = {
    "Add": Monoid.ADD,
    "AddV2": Monoid.ADD,
    "Mul": Monoid.MUL,
    "Maximum": Monoid.MAX,
    "Minimum": Monoid.MIN,
    "LogicalOr": Monoid.MAX,
    "LogicalAnd": Monoid.MIN,
}


@tf_rule("XlaCallModule", ignores=("module", "Sout", "disabled_checks", "function_list", "use_shardy_partitioner"))
def call_module(
    arguments: Sequence[Tensor], *, version: int, platforms: Sequence[str], importer: Importer
) -> list[Tensor]:
    if version not in _MODULE_VERSIONS:
        raise Unsupported(f"its version is {version}, not {_MODULE_VERSIONS[0]} to {_MODULE_VERSIONS[-1]}")
    if importlib.util.find_spec("jaxlib") is None:
        raise Unsupported("it holds StableHLO from JAX; to read that, pip install 'graphport[jax]'")
    reader = importlib.import_module("graphport.importer.tensorflow.stablehlo.reader")
    bytecode = importer.node.stored.attr["module"].s  # it may hold all the weights, so it is not decoded as text
    program = importer.once(hashlib.sha256(bytecode).digest(), lambda: reader.read_module(bytecode))
    if len(platforms) > 1:  # the module then asks which one it runs on
        platform = platforms.index("CPU") if "CPU" in platforms else 0
        arguments = [constant(platform, np.int32), *arguments]
    return Translator(program, importer).run_main(arguments)


@tf_rule("XlaConv", "XlaConvV2", ignores=["precision_config"])
def conv(
    lhs: Tensor,
    rhs: Tensor,
    strides: Static[Ints],
    pads: Tensor,
    lhs_dilation: Static[Ints],
    rhs_dilation: Static[Ints],
    groups: Static[int],
    *,
    dimension_numbers: str,
    preferred_element_type: np.dtype | None = None,
    batch_group_count: int = 1,
) -> Tensor:
    axes = dimensions.convolution_axes(_parsed("Convolution", dimension_numbers))
    rank = len(axes.input)
    lhs = ranked(lhs, rank).astype(preferred_element_type or lhs.dtype)
    rhs = ranked(rhs, rank).astype(lhs.dtype)
    window = window_with(rank - 2, strides, pads, rhs_dilation, groups)
    return products.convolution(lhs, rhs, axes, window, lhs_dilation, batch_group_count)


@tf_rule("XlaDot", "XlaDotV2", ignores=["precision_config"])
def dot(lhs: Tensor, rhs: Tensor, *, dimension_numbers: str, preferred_element_type: np.dtype | None = None) -> Tensor:
    axes = dimensions.contraction(_parsed("Dot", dimension_numbers))
    dtype = preferred_element_type or lhs.dtype
    return products.dot_general(lhs.astype(dtype), rhs.astype(dtype), axes)


@tf_rule("XlaEinsum")
def contract(a: Tensor, b: Tensor, *, equation: str) -> Tensor:
    return einsum(equation, [a, b])


@tf_rule("XlaPad")
def pad(x: Tensor, value: Tensor, low: Tensor, high: Tensor, interior: Tensor) -> Tensor:
    return movement.pad(ranked(x, length(low)), value, entries(low), entries(high), entries(interior))


@tf_rule("XlaDynamicSlice")
def dynamic_slice(x: Tensor, starts: Tensor, sizes: Tensor) -> Tensor:
    return movement.dynamic_slice(ranked(x, length(starts)), entries(starts), entries(sizes))


@tf_rule("XlaDynamicUpdateSlice")
def dynamic_update_slice(x: Tensor, update: Tensor, starts: Tensor) -> Tensor:
    return movement.dynamic_update_slice(x, update, entries(starts))


@tf_rule("XlaGather", ignores=["indices_are_sorted"])
def gather(x: Tensor, indices: Tensor, slice_sizes: Tensor, *, dimension_numbers: str) -> Tensor:
    slices = dimensions.gathered_slices(_parsed("Gather", dimension_numbers))
    return movement.gather(x, indices, slices, entries(slice_sizes))


@tf_rule("XlaScatter", ignores=["indices_are_sorted"])
def scatter(
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    update_computation: FunctionRef,
    dimension_numbers: str,
    importer: Importer,
) -> Tensor:
    slices = dimensions.scattered_slices(_parsed("Scatter", dimension_numbers))
    formula = _formula(update_computation, importer)
    if formula != "b" and formula not in _MONOIDS:
        raise Unsupported("it does not set, add, multiply, or take a minimum or maximum")
    return movement.scatter(x, indices, updates, slices, "update" if formula == "b" else _MONOIDS[formula].value)


@tf_rule("XlaReduce")
def reduce(x: Tensor, init: Tensor, *, dimensions_to_reduce: Ints, reducer: FunctionRef, importer: Importer) -> Tensor:
    if monoid := _MONOIDS.get(_formula(reducer, importer)):
        return reductions.reduce(x, init, dimensions_to_reduce, monoid)
    return reductions.reduce_by([x], [init], dimensions_to_reduce, _computation(reducer, importer))[0]


@tf_rule("XlaVariadicReduce", "XlaVariadicReduceV2")
def variadic_reduce(
    inputs: Sequence[Tensor],
    inits: Sequence[Tensor],
    *,
    dimensions_to_reduce: Ints,
    reducer: FunctionRef,
    importer: Importer,
) -> list[Tensor]:
    return reductions.reduce_by(inputs, inits, dimensions_to_reduce, _computation(reducer, importer))


@tf_rule("XlaReduceWindow")
def reduce_window(
    x: Tensor,
    init: Tensor,
    kernel: Tensor,
    strides: Static[Ints],
    base_dilations: Static[Ints],
    dilations: Static[Ints],
    pads: Tensor,
    *,
    computation: FunctionRef,
    importer: Importer,
) -> Tensor:
    x = ranked(x, length(kernel))
    window = window_with(x.rank, strides, pads, dilations)
    if monoid := _MONOIDS.get(_formula(computation, importer)):
        return reductions.reduce_window(x, init, entries(kernel), window, monoid, base_dilations)
    body = _computation(computation, importer)
    return reductions.reduce_window_by([x], [init], entries(kernel), window, body, base_dilations)[0]


@tf_rule("XlaSelectAndScatter")
def select_and_scatter(
    x: Tensor,
    kernel: Static[Ints],
    strides: Static[Ints],
    pads: Tensor,
    g: Tensor,
    init: Tensor,
    *,
    select: FunctionRef,
    scatter: FunctionRef,
    importer: Importer,
) -> Tensor:
    if _formula(select, importer) != "GreaterEqual" or _MONOIDS.get(_formula(scatter, importer)) is not Monoid.ADD:
        raise Unsupported("it is not the gradient of a max pool")
    x = ranked(x, len(kernel))
    dx = reductions.max_pool_gradient(x, ranked(g, x.rank), kernel, window_with(x.rank, strides, pads))
    return Monoid.ADD.started(init, dx)


@tf_rule("XlaSort", "XlaKeyValueSort")
def sort(keys: Tensor, *values: Tensor) -> list[Tensor]:
    axis = keys.rank - 1
    return reductions.in_order([keys, *values], reductions.order_by_key(keys, axis), axis)


@tf_rule("XlaVariadicSort", ignores=["is_stable"])
def variadic_sort(
    inputs: Sequence[Tensor], axis: Static[int], *, comparator: FunctionRef, importer: Importer
) -> list[Tensor]:
    return reductions.in_order(inputs, reductions.order_by(inputs, axis, _computation(comparator, importer)), axis)


@tf_rule("XlaReducePrecision")
def reduce_precision(x: Tensor, *, exponent_bits: int, mantissa_bits: int) -> Tensor:
    return elementwise.reduce_precision(x, exponent_bits, mantissa_bits)


@tf_rule("XlaOptimizationBarrier")
def barrier(inputs: Sequence[Tensor]) -> list[Tensor]:
    return [op.Identity(x) for x in inputs]


def _parsed(kind: str, attribute: str) -> Message:
    return xla.dimension_numbers(kind, encoded(attribute))


def _computation(reference: FunctionRef, importer: Importer) -> Computation:
    function = importer.source.library.function(reference.name)

    def compute(arguments: Sequence[Tensor]) -> list[Tensor]:
        return as_tensors(importer.call(function, dict(enumerate(arguments)), function.results))

    return compute


def _formula(reference: FunctionRef, importer: Importer) -> str:
    """For a function of a and b: "b" if it returns that, and the op if it applies one to a and b. Otherwise ""."""
    function = importer.source.library.function(reference.name)
    if len(function.params) != 2 or len(function.results) != 1:
        return ""
    result = function.origin(function.results[0])
    if result == function.params[1]:
        return "b"
    node = function.nodes.get(result[0])
    if node is None or list(map(function.origin, node.inputs)) != list(function.params):
        return ""
    return node.op
