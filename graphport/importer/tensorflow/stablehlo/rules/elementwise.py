"""Elementwise operations."""

from collections.abc import Callable, Sequence

from graphport.importer.tensorflow.stablehlo.program import TensorType
from graphport.importer.tensorflow.stablehlo.registry import CALL_ATTRIBUTES, ELEMENTWISE, RULES
from graphport.ir import Tensor, op
from graphport.maths import bits
from graphport.maths.hlo import elementwise
from graphport.maths.hlo.reductions import total_order

Function = Callable[..., Tensor]

# Composites and custom calls for which the IR has an op of its own.
_NAMED: dict[str, Function] = {
    "@chlo.erf": op.Erf,
    "@mhlo.erf": op.Erf,
    "@mhlo.tan": op.Tan,
}


def _without_attributes(function: Function) -> Function:
    def rule(*operands: Tensor) -> Tensor:
        return function(*operands)

    return rule


ELEMENTWISE.add({name: _without_attributes(function) for name, function in elementwise.FUNCTIONS.items()})
ELEMENTWISE.add(
    {name: _without_attributes(function) for name, function in _NAMED.items()},
    ignores=(*CALL_ATTRIBUTES, "decomposition", "name", "version"),
)


@ELEMENTWISE.on("compare")
def compare(x: Tensor, y: Tensor, *, comparison_direction: str, compare_type: str = "") -> Tensor:
    if compare_type == "TOTALORDER" or x.dtype == bool:
        x = total_order(x)
        y = total_order(y)
    return elementwise.COMPARISONS[comparison_direction](x, y)


@ELEMENTWISE.on("convert")
def convert(x: Tensor, *, types: Sequence[TensorType]) -> Tensor:
    return elementwise.convert(x, types[0].dtype)


@ELEMENTWISE.on("popcnt")
def popcnt(x: Tensor) -> Tensor:
    return bits.population_count(x).astype(x.dtype)


@ELEMENTWISE.on("reduce_precision")
def reduce_precision(x: Tensor, *, exponent_bits: int, mantissa_bits: int) -> Tensor:
    return elementwise.reduce_precision(x, exponent_bits, mantissa_bits)


@RULES.on("bitcast_convert")
def bitcast_convert(x: Tensor, *, types: Sequence[TensorType]) -> Tensor:
    return bits.bitcast(x, types[0].dtype)
