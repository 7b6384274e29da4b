"""Elementwise ops, as programs or as the ending of a product."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphport.runtime import fusion
from graphport.runtime.inference.rules.table import rank_of
from graphport.runtime.inference.traced import Operand, Traced
from graphport.runtime.kernels.forward.dense import Linear
from graphport.runtime.kernels.forward.layers import Layer, Mapped, Stored
from graphport.runtime.kernels.forward.tape import Tape
from graphport.runtime.kernels.matmul import Sizes

_MOST_OPERANDS = 8


def is_elementwise(node: ir.Node) -> bool:
    is_fusable = fusion.is_fusable(node) and not fusion.is_sum(node)
    return is_fusable and rank_of(node.outputs[0]) > 0 and len(node.inputs) <= _MOST_OPERANDS


def mapped(tape: Tape, program: fusion.Program, operands: Sequence[Operand]) -> Traced:
    """The result lies as the first operand of its size does. If that is not stored, the program follows it at once."""
    tensors = [Traced.of(operand) for operand in operands]
    shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    leader = min(tensors, key=lambda tensor: (tensor.shape != shape, tensor.is_stored))
    order = leader.order if leader.shape == shape else tuple(range(len(shape)))
    layers = []
    for tensor in tensors:
        if tensor is leader and tensor.shape == shape:
            layers.append(tensor.layer.as_source(tape))
        else:
            layers.append(broadcast(tape, tensor, shape, order))
    return Traced(Mapped(program, layers), order)


def broadcast(tape: Tape, tensor: Traced, shape: Sizes, order: Sizes) -> Stored:
    return Stored(np.broadcast_to(tensor.array(tape), shape).transpose(order))


def absorbed(tape: Tape, op_type: str, operands: Sequence[Operand | None]) -> Traced | None:
    """An Add, Relu or Clip as part of the product before it, if that can take it."""
    if op_type == "Add":
        operands = sorted(operands, key=lambda operand: not _is_linear(operand))
    x, *others = operands
    if not (isinstance(x, Traced) and isinstance(x.layer, Linear)):
        return None
    layer: Layer | None
    if op_type == "Add":
        layer = _added(tape, x, x.layer, *others)
    elif op_type == "Relu":
        layer = x.layer.clipped(0.0, math.inf)
    else:
        low, high = [*others, None, None][:2]
        if isinstance(low, Traced) or isinstance(high, Traced):
            return None
        layer = x.layer.clipped(-math.inf if low is None else low.item(), math.inf if high is None else high.item())
    return None if layer is None else Traced(layer, x.order)


def _is_linear(operand: Operand | None) -> bool:
    return isinstance(operand, Traced) and isinstance(operand.layer, Linear) and not operand.layer.is_clipped


def _added(tape: Tape, x: Traced, layer: Linear, other: Any) -> Linear | None:
    if np.broadcast_shapes(x.shape, other.shape) != x.shape or layer.is_clipped:
        return None
    if isinstance(other, np.ndarray):
        spread = np.broadcast_to(other, x.shape).transpose(x.order)
        if all(size == 1 or stride == 0 for size, stride in zip(spread.shape[:-1], spread.strides)):
            return layer.biased(spread[(0,) * (x.ndim - 1)])
    if layer.residual is not None:
        return None
    return layer.added_to(broadcast(tape, Traced.of(other), x.shape, x.order))
