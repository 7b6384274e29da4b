"""Into and out of quantized tensors. What a file cannot state as one is left to plain arithmetic."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphport.exporter.tflite import int8
from graphport.exporter.tflite.ops import lite, operands_of, operator_of
from graphport.exporter.tflite.quantized_forms import levels_from, signed
from graphport.exporter.tflite.registry import rule
from graphport.ir import Tensor


@rule("QuantizeLinear", ignores=["output_dtype", "saturate"])
def quantize(
    outputs: Sequence[Tensor],
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    precision: int = 0,
) -> Tensor | None:
    result = outputs[0]
    levels = levels_from(x, scale, zero, axis)
    if levels is None or len(levels.scales) > 1 or block_size or precision or x.dtype != np.float32:
        return None
    is_dequantized = any(node.op_type == "DequantizeLinear" for node, _ in result.value.uses())
    if x.value.is_graph_input() and result.value.is_graph_output() and not is_dequantized:
        return None  # the rounding is all that is asked for, and the kernels differ on ties
    if result.dtype == np.uint8:
        return int8.requantized(int8.quantized(x, levels.shifted(-128)), levels, np.uint8)
    return int8.quantized(x, levels) if result.dtype == np.int8 else None


@rule("DequantizeLinear", ignores=["output_dtype"])
def dequantize(
    outputs: Sequence[Tensor],
    q: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
) -> Tensor | None:
    levels = levels_from(q, scale, zero, axis)
    if levels is None or block_size or q.dtype not in (np.int8, np.uint8) or outputs[0].dtype != np.float32:
        return None
    source = int8.stored(q.name, *signed(q.known, levels)) if q.known is not None else _as_activation(q, levels)
    return None if source is None else lite.DEQUANTIZE(source, dtype=np.float32)


def _as_activation(q: Tensor, levels: int8.Levels) -> Tensor | None:
    """`q` as an int8 tensor that stands for these reals, unless it stands for others already."""
    if len(levels.scales) > 1:
        return None
    if q.value.is_graph_input() and int8.levels_of(q.value) is None:
        int8.with_levels(q, levels)
    if int8.levels_of(q.value) != levels:
        return None
    if q.dtype == np.int8:
        return q
    source = operands_of(q)[0] if operator_of(q) == "QUANTIZE" else q
    return int8.requantized(source, levels.shifted(-128))
