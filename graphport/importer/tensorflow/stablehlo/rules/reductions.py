"""Reductions, windows and sorting. Their regions are matched against the usual ones, for which the IR has ops."""

from collections.abc import Mapping, Sequence

import numpy as np

from graphport.errors import Unsupported
from graphport.importer.tensorflow.stablehlo.program import Block, TensorType
from graphport.importer.tensorflow.stablehlo.registry import CALL_ATTRIBUTES, RULES
from graphport.importer.tensorflow.stablehlo.translator import Region, Translator
from graphport.ir import Array, Tensor, constant
from graphport.maths.axes import Size, entries
from graphport.maths.hlo import reductions
from graphport.maths.hlo.products import window_with
from graphport.maths.hlo.reductions import Monoid
from graphport.maths.windows import Window

Ints = Sequence[int]
Regions = Sequence[Region]

_MONOIDS = {"add": Monoid.ADD, "multiply": Monoid.MUL, "maximum": Monoid.MAX, "minimum": Monoid.MIN}
_LOGICAL_MONOIDS = {"or": Monoid.MAX, "and": Monoid.MIN}

# How JAX's argmax and argmin choose between the elements a and b, which lie at i and j.
_CHOICE = "select(or(or({0}(a,b),NE(a,a)),and(EQ(a,b),LT(i,j))),i,j)"
_CHOOSES_LARGEST = {_CHOICE.format("GT"): True, _CHOICE.format("LT"): False}


def monoid_of(block: Block) -> Monoid | None:
    """The operation of a block that does nothing but apply one to its two arguments."""
    if len(block.arguments) != 2 or len(block.returned) != 1:
        return None
    name, _, operands = block.formula(block.returned[0], "ab").partition("(")
    if operands not in ("a,b)", "b,a)"):
        return None
    is_logical = isinstance(block.types[0], TensorType) and block.types[0].dtype == np.bool_
    return _MONOIDS.get(name) or (_LOGICAL_MONOIDS.get(name) if is_logical else None)


@RULES.on("reduce")
def reduce(*operands: Tensor, dimensions: Ints, regions: Regions, translator: Translator) -> list[Tensor]:
    [body] = regions
    count = len(operands) // 2
    inputs = operands[:count]
    inits = operands[count:]
    if monoid := monoid_of(body.block):
        return [reductions.reduce(inputs[0].astype(inits[0].dtype), inits[0], dimensions, monoid)]
    if count == 2 and [translator.iota_axes.get(inputs[1])] == dimensions and inits[1].const == 0:
        largest = _CHOOSES_LARGEST.get(body.block.formula(body.block.returned[1], "aibj"))
        if largest is not None and (Monoid.MAX if largest else Monoid.MIN).is_neutral(inits[0]):
            [axis] = dimensions
            places = reductions.arg_extreme(inputs[0], axis, largest)
            [extreme] = reductions.in_order(inputs[:1], places.unsqueeze(axis), axis)
            return [extreme.squeeze(axis), places.astype(inputs[1].dtype)]
    return reductions.reduce_by(inputs, inits, dimensions, body.lifted())


@RULES.on("reduce_window")
def reduce_window(
    *operands: Tensor,
    window_dimensions: Ints,
    window_strides: Ints = (),
    base_dilations: Ints = (),
    window_dilations: Ints = (),
    padding: Array | None = None,
    regions: Regions,
) -> list[Tensor]:
    pads = None if padding is None else constant(padding)
    window = window_with(len(window_dimensions), window_strides, pads, window_dilations)
    return _reduce_window(operands, window_dimensions, window, base_dilations, regions[0])


@RULES.on("@stablehlo.dynamic_reduce_window", ignores=CALL_ATTRIBUTES)
def dynamic_reduce_window(
    *operands: Tensor, called_computations: Sequence[str], translator: Translator
) -> list[Tensor]:
    *operands_and_inits, kernel, strides, base_dilations, dilations, pads = operands
    window = window_with(operands[0].rank, _fixed(strides), pads, _fixed(dilations))
    body = translator.function(called_computations[0])
    return _reduce_window(operands_and_inits, entries(kernel), window, _fixed(base_dilations), body)


def _reduce_window(
    operands: Sequence[Tensor], kernel: Sequence[Size], window: Window, base_dilations: Ints, body: Region
) -> list[Tensor]:
    count = len(operands) // 2
    if monoid := monoid_of(body.block):
        x, init = operands
        return [reductions.reduce_window(x, init, kernel, window, monoid, base_dilations)]
    return reductions.reduce_window_by(
        operands[:count], operands[count:], kernel, window, body.lifted(), base_dilations
    )


def _fixed(steps: Tensor) -> list[int]:
    if steps.const is None:
        raise Unsupported("its strides and dilations must be constants")
    return steps.const.tolist()


@RULES.on("select_and_scatter")
def select_and_scatter(
    x: Tensor,
    g: Tensor,
    init: Tensor,
    *,
    window_dimensions: Ints,
    window_strides: Ints = (),
    padding: Array | None = None,
    regions: Regions,
) -> Tensor:
    select, scatter = (region.block for region in regions)
    choice = select.formula(select.returned[0], "ab")
    if choice not in ("GE(a,b)", "LE(a,b)") or monoid_of(scatter) is not Monoid.ADD:
        raise Unsupported("its module has a select_and_scatter that is not the gradient of a maximum or a minimum")
    window = window_with(x.rank, window_strides, None if padding is None else constant(padding))
    scores = x if choice == "GE(a,b)" else -x
    return Monoid.ADD.started(init, reductions.max_pool_gradient(scores, g, window_dimensions, window))


@RULES.on("sort", ignores=["is_stable"])
def sort(*inputs: Tensor, dimension: int = -1, regions: Regions, translator: Translator) -> list[Tensor]:
    comparator = regions[0].lifted()
    axis = dimension % inputs[0].rank
    block = comparator.block
    last = block.maker(block.returned[0])
    direction = None if last is None else last.attributes.get("comparison_direction")
    if last is not None and direction in ("LT", "GT") and _are_one_key(block, *last.operands):
        [key] = translator.run(comparator, [x for x in inputs for _ in range(2)], last.operands[:1])
        order = reductions.order_by_key(key, axis, descending=direction == "GT")
    else:
        order = reductions.order_by(inputs, axis, comparator)
    return reductions.in_order(inputs, order, axis)


def _are_one_key(comparator: Block, left: int, right: int) -> bool:
    """Whether these are the same function of the first and of the second element of each input."""
    inputs = range(len(comparator.arguments) // 2)
    as_first = [name for i in inputs for name in (f"x{i}", "?")]
    as_second = [name for i in inputs for name in ("?", f"x{i}")]
    key = comparator.formula(left, as_first)
    return "?" not in key and key == comparator.formula(right, as_second)


@RULES.on("@chlo.top_k", ignores=("decomposition", "name", "version"))
def top_k(x: Tensor, *, composite_attributes: Mapping[str, int]) -> list[Tensor]:
    return dynamic_top_k(x, constant(composite_attributes["k"]))


@RULES.on("@mhlo.topk", ignores=CALL_ATTRIBUTES)
def old_top_k(x: Tensor, *, types: Sequence[TensorType]) -> list[Tensor]:
    return dynamic_top_k(x, constant(types[0].shape[-1]))


@RULES.on("@stablehlo.dynamic_top_k", ignores=CALL_ATTRIBUTES)
def dynamic_top_k(x: Tensor, k: Tensor) -> list[Tensor]:
    order = reductions.order_by_key(x, x.rank - 1, descending=True, count=k)
    return [*reductions.in_order([x], order, x.rank - 1), order.astype(np.int32)]
