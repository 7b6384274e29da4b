"""Quantized graphs in the forms that onnxruntime runs fastest. Every result stays as it is."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir

from graphport.ir import Graph, Tensor, constant, op
from graphport.ir.rewrite import Results, attributes_of, inputs_of, repeat, rewrite
from graphport.ir.shapes import COPYING, PRODUCTS
from graphport.maths.integers import spread
from graphport.passes.freeze import derived
from graphport.passes.patterns import copied_from, made_by, scalar, source_of

# Each element of their results is one of their first input's, or for Pad its third.
MOVES = COPYING | {"MaxPool", "Pad"}
SIGNED_WEIGHTS = (np.int8, ml_dtypes.int4)


def suit_integer_kernels(graph: Graph) -> None:
    """For a prepared graph, after weights are folded for the last time."""
    if any(node.op_type == "DequantizeLinear" for node in graph.nodes()):
        rewrite(graph, _scaled_on_loading)
        rewrite(graph, _UnsignedActivations())


class _Unsigned(NamedTuple):
    """The twin of an int8 tensor, which is 128 more."""

    stored: Tensor
    scale: Tensor
    zero_point: Tensor  # the signed one


class _UnsignedActivations:
    """A rule that moves int8 activations up to uint8: on x86, the integer kernels take no others.

    Nodes are left in place, and go once nothing reads the signed tensor any more.
    """

    def __init__(self) -> None:
        self._twins: dict[ir.Value, _Unsigned] = {}

    def __call__(self, node: ir.Node) -> Results | None:
        if node.domain or not node.inputs or node.inputs[0] is None:
            return None
        if node.op_type == "QuantizeLinear" and _is_signed_as_a_whole(node):
            x, scale, zero_point = inputs_of(node)
            twin = _Unsigned(_quantized(x, scale, unsigned(zero_point)), scale, zero_point)
            return self._record(node, [twin])
        if node.op_type == "DequantizeLinear" and _is_signed_as_a_whole(node):
            return self._dequantize(node)
        if node.op_type in ("Shape", "Size") and node.inputs[0] in self._twins:
            return repeat(node, [self._twins[node.inputs[0]].stored])
        if node.op_type in MOVES and node.inputs[0] in self._twins:
            return self._move(node, self._twins[node.inputs[0]])
        return None

    def _dequantize(self, node: ir.Node) -> Tensor | None:
        x, scale, zero_point = inputs_of(node)
        unsigned_zero = unsigned(zero_point)
        if x.value in self._twins:
            return op.DequantizeLinear(self._twins[x.value].stored, scale, unsigned_zero)
        if x.known is not None:
            is_weight = any(user.op_type in PRODUCTS and position == 1 for user, position in node.outputs[0].uses())
            return None if is_weight else op.DequantizeLinear(unsigned(x), scale, unsigned_zero)
        stored = op.QuantizeLinear(op.DequantizeLinear(x, scale, zero_point), scale, unsigned_zero)
        return op.DequantizeLinear(stored, scale, unsigned_zero)

    def _move(self, node: ir.Node, source: _Unsigned) -> Results | None:
        inputs = [source.stored, *inputs_of(node)[1:]]
        if node.op_type == "Pad":
            inputs[2:3] = [unsigned(pad_value(node))]
        moved = [y for y in repeat(node, inputs) if y.dtype == np.uint8]
        return self._record(node, [source._replace(stored=y) for y in moved])

    def _record(self, node: ir.Node, twins: list[_Unsigned]) -> Results | None:
        """Only a graph's outputs are turned back, so that what makes them is an integer op too."""
        results: list[Tensor | None] = []
        for old, twin in zip(node.outputs, twins):
            self._twins[old] = twin
            results.append(None)
            if old.is_graph_output():
                real = op.DequantizeLinear(twin.stored, twin.scale, unsigned(twin.zero_point))
                signed = op.QuantizeLinear(real, twin.scale, twin.zero_point)
                results[-1] = signed
                self._twins[signed.value] = twin
        return results if any(result is not None for result in results) else None


def pad_value(pad: ir.Node) -> Tensor:
    x, _, *optional = inputs_of(pad)
    return optional[0] if optional and optional[0] is not None else constant(0, x.dtype)


def _is_signed_as_a_whole(node: ir.Node) -> bool:
    """Whether a QuantizeLinear or its inverse has int8, and one fixed scale and zero point."""
    if len(node.inputs) < 3 or None in node.inputs:
        return False
    _, scale, zero_point = inputs_of(node)
    return zero_point.dtype == np.int8 and bool(scalar(scale)) and scalar(zero_point) is not None


def _quantized(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """As QuantizeLinear, which need not undo its inverse."""
    source = made_by(x, "DequantizeLinear")
    has_same_type = len(source) == 3 and source[0].dtype == zero_point.dtype
    if has_same_type and scalar(source[1]) == scalar(scale) and scalar(source[2]) == scalar(zero_point):
        return source[0]
    return op.QuantizeLinear(x, scale, zero_point)


def unsigned(x: Tensor) -> Tensor:
    """x + 128, as uint8."""
    if x.known is None:
        return (x.astype(np.int32) + 128).astype(np.uint8)
    return derived(np.asarray(x.known.view(np.uint8) ^ np.uint8(128)), [x.value])


def _scaled_on_loading(node: ir.Node) -> Tensor | None:
    """Where only the weights are quantized, a Cast and a Mul take the place of DequantizeLinear.

    onnxruntime computes those once, as it loads, and can then pack the weights. It would dequantize in every run,
    or round the activations too.
    """
    if node.op_type != "DequantizeLinear" or node.domain or attributes_of(node).get("block_size"):
        return None
    w, scale, *zero_point = inputs_of(node)
    is_symmetric = all(part is None or (part.known is not None and not part.known.any()) for part in zero_point)
    if w.known is None or scale.known is None or w.dtype not in SIGNED_WEIGHTS or not is_symmetric:
        return None
    if any(map(_has_quantized_activation, _readers(node.outputs[0]))):
        return None
    return w.astype(scale.dtype) * spread(scale, w, attributes_of(node).get("axis", 1))


def _readers(x: ir.Value) -> Iterator[ir.Node]:
    """The nodes that compute with `x`, perhaps once it has been moved about."""
    for user in x.consumers():
        if user.op_type in MOVES:
            yield from _readers(user.outputs[0])
        else:
            yield user


def _has_quantized_activation(node: ir.Node) -> bool:
    operands = [copied_from(Tensor(value), MOVES) for value in node.inputs if value is not None]
    stored = [source_of(x, "DequantizeLinear") for x in operands]
    return any(x is not None and x.known is None for x in stored)
