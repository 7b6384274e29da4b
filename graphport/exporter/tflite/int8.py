"""Quantized tensors, and the operators that work on them.

A graph says `DequantizeLinear`, then a float op, then `QuantizeLinear`. Each becomes an operator of its own, and
`quantized` then looks back from the last for an integer kernel that does all three.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphport.exporter.tflite.ops import again, lite, operands_of, operator_of
from graphport.ir import Array, Tensor, weight
from graphport.ir.rules import op_set
from graphport.passes.patterns import is_private

_LEVELS = "levels"  # in a value's `meta`

# These pass elements on, so a result has the levels of the first input.
SELECTING = op_set(
    "DEPTH_TO_SPACE EXPAND_DIMS GATHER MAX_POOL_2D MIRROR_PAD PAD REDUCE_MAX RESHAPE RESIZE_NEAREST_NEIGHBOR "
    "SPACE_TO_DEPTH SQUEEZE STRIDED_SLICE TRANSPOSE"
)
# These round, and only to the levels of their input.
_AVERAGING = op_set("AVERAGE_POOL_2D RESIZE_BILINEAR")
_OF_ONE = op_set("GELU HARD_SWISH LEAKY_RELU LOGISTIC MEAN RELU RELU6 SOFTMAX TANH")
_OF_TWO = op_set("ADD BATCH_MATMUL MUL SUB")


@dataclass(frozen=True)
class _Weighted:
    """Which inputs of an operator are which, and the weights' axis of output channels."""

    x: int = 0
    weights: int = 1
    bias: int = 2
    axis: int = 0


_WEIGHTED = {
    "CONV_2D": _Weighted(),
    "DEPTHWISE_CONV_2D": _Weighted(axis=3),
    "FULLY_CONNECTED": _Weighted(),
    "TRANSPOSE_CONV": _Weighted(x=2, bias=3),
}


@dataclass(frozen=True)
class Levels:
    """real = scale * (stored - zero_point), with one of each or one for every index along `axis`."""

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int = 0

    def shifted(self, steps: int) -> Levels:
        return Levels(self.scales, tuple(zero + steps for zero in self.zero_points), self.axis)


_FIXED_RESULTS = {
    "LOGISTIC": Levels((1 / 256,), (-128,)),
    "SOFTMAX": Levels((1 / 256,), (-128,)),
    "TANH": Levels((1 / 128,), (0,)),
}


def levels_of(value: ir.Value) -> Levels | None:
    return value.meta.get(_LEVELS)


def with_levels(x: Tensor, levels: Levels | None) -> Tensor:
    if levels is not None:
        x.value.meta[_LEVELS] = levels
    return x


def stored(name: str | None, array: Array, levels: Levels) -> Tensor:
    """A constant of its own, since equal numbers may stand for other reals elsewhere."""
    return with_levels(weight(f"{name}/quantized", array), levels)


def requantized(q: Tensor, levels: Levels, dtype: type[np.integer] = np.int8) -> Tensor:
    """A float or quantized tensor at these levels."""
    if q.dtype == dtype and levels_of(q.value) == levels:
        return q
    return with_levels(lite.QUANTIZE(q, dtype=dtype).assume(q.known_shape), levels)


def quantized(x: Tensor, levels: Levels) -> Tensor:
    """The float tensor `x` as int8, by integer kernels as far back as there are any."""
    source = _as_int8(x)
    if source is not None:
        return requantized(source, levels)
    if operator_of(x) and is_private(x):
        result = _computed_in_int8(x, levels)
        if result is not None:
            return with_levels(result, levels)
    return requantized(x, levels)


def _as_int8(x: Tensor) -> Tensor | None:
    """The int8 tensor, with one scale, that holds exactly what `x` does."""
    operator = operator_of(x)
    if operator == "DEQUANTIZE":
        source: Tensor = operands_of(x)[0]
        levels = levels_of(source.value)
        return source if source.dtype == np.int8 and levels is not None and len(levels.scales) == 1 else None
    if operator not in SELECTING:
        return None
    first, *others = operands_of(x)
    selected_from = _as_int8(first)
    if selected_from is None:
        return None
    return with_levels(again(x, [selected_from, *others], np.int8), levels_of(selected_from.value))


def _computed_in_int8(x: Tensor, levels: Levels) -> Tensor | None:
    """The operator that gives `x`, on int8, if LiteRT has that for a result at these levels."""
    operator = operator_of(x)
    operands = operands_of(x)
    if operator in _WEIGHTED:
        return _weighted_in_int8(x, _WEIGHTED[operator])
    if operator in SELECTING:
        return again(x, [quantized(operands[0], levels), *operands[1:]], np.int8)
    if operator == "CONCATENATION":
        return again(x, [quantized(part, levels) for part in operands], np.int8)
    if operator not in _AVERAGING | _OF_ONE | _OF_TWO:
        return None
    if operator in _FIXED_RESULTS and _FIXED_RESULTS[operator] != levels:
        return None
    count = 2 if operator in _OF_TWO else 1
    sources = [_as_int8(operand) for operand in operands[:count]]
    if any(source is None for source in sources):
        return None
    if operator in _AVERAGING and sources[0] is not None and levels_of(sources[0].value) != levels:
        return None
    return again(x, [*sources, *operands[count:]], np.int8)


def _weighted_in_int8(y: Tensor, roles: _Weighted) -> Tensor | None:
    operands = operands_of(y)
    weights = _symmetric_weights(operands[roles.weights], roles.axis)
    x = _as_int8(operands[roles.x])
    if x is None or weights is None:
        return None
    operands[roles.x] = x
    operands[roles.weights] = weights
    if operands[roles.bias] is not None:
        operands[roles.bias] = _as_accumulator(operands[roles.bias], x, weights)
        if operands[roles.bias] is None:
            return None
    return again(y, operands, np.int8)


def _symmetric_weights(w: Tensor, axis: int) -> Tensor | None:
    """The stored weights that `w` is dequantized from, if an integer kernel takes them."""
    if operator_of(w) != "DEQUANTIZE":
        return None
    source: Tensor = operands_of(w)[0]
    levels = levels_of(source.value)
    if source.known is None or source.dtype != np.int8 or levels is None or any(levels.zero_points):
        return None
    return source if len(levels.scales) == 1 or levels.axis == axis else None


def _as_accumulator(bias: Tensor, x: Tensor, weights: Tensor) -> Tensor | None:
    """A constant bias in steps of the product of the two scales."""
    x_levels = levels_of(x.value)
    weight_levels = levels_of(weights.value)
    if bias.known is None or x_levels is None or weight_levels is None:
        return None
    scales = np.multiply(x_levels.scales, weight_levels.scales)
    steps = np.rint(bias.known / scales)
    if not (np.abs(steps) < 2**31).all():
        return None
    return stored(bias.name, steps.astype(np.int32), Levels(tuple(scales), (0,) * len(scales)))


def is_dequantized(x: Tensor) -> bool:
    """Whether `x` holds quantized numbers, however they were rearranged."""
    while operator_of(x) in SELECTING:
        x = operands_of(x)[0]
    return operator_of(x) == "DEQUANTIZE"
