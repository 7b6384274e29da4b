"""Which tensors of a statically quantized graph are held in 8 bits.

A convolution must give 8 bits to run in integers. Sums, pools and the like between convolutions then keep to 8 bits, so
that nothing is converted back and forth.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, field

import onnx_ir as ir

from graphport.compression.layers import Layer
from graphport.compression.ranges import Range
from graphport.ir import Graph, values
from graphport.ir.rules import op_set

MOVING = op_set("Flatten MaxPool Reshape Squeeze Transpose Unsqueeze")  # the result has its input's range
_COMPUTING = op_set("Add AveragePool Concat GlobalAveragePool LeakyRelu Mul Sigmoid")

_SWISH_FLOOR = -8.0  # below this, swish is within 0.003 of 0


@dataclass
class Regions:
    """By the names of tensors."""

    operators: set[str] = field(default_factory=set)  # results of the nodes that read 8 bits
    held: dict[str, ir.Value] = field(default_factory=dict)  # tensors that exist only in 8 bits
    results: dict[str, str] = field(default_factory=dict)  # for an operator, the held tensor that it gives
    absorbed: set[str] = field(default_factory=set)  # results of activations that saturating performs
    entering: dict[str, ir.Value] = field(default_factory=dict)  # float tensors that also get a copy in 8 bits


def find_regions(graph: Graph, layers: Collection[Layer]) -> Regions:
    """The `layers` are those of this graph that run in integers."""
    by_node = {layer.node: layer for layer in layers}
    wanted = _leading_to(graph, by_node)
    regions = Regions()
    for node in graph.model.graph:
        layer = by_node.get(node)
        result = node.outputs[0]
        if layer is None and not (result in wanted and _continues(node, regions)):
            continue
        regions.operators.add(str(result.name))
        if layer is not None and not layer.is_conv:
            continue  # a dense layer quantizes its input in its own way, and can give floats
        for value in data_inputs(node):
            if value.name not in regions.held:
                regions.entering[str(value.name)] = value
        activations = [] if node.op_type in MOVING else _activations_after(result)
        regions.absorbed.update(str(value.name) for value in activations)
        last = (activations or [result])[-1]
        regions.held[str(last.name)] = last
        regions.results[str(result.name)] = str(last.name)
    return regions


def data_inputs(node: ir.Node) -> list[ir.Value]:
    count = len(node.inputs) if node.op_type in _COMPUTING else 1
    return [value for value in node.inputs[:count] if value is not None]


def limits_of(value: ir.Value) -> Range:
    """Beyond this range a tensor has no values, or none that its readers tell apart."""
    bounds = _clipped_to(value)
    return bounds if value.is_graph_output() else Range(max(bounds.low, _floor(value)), bounds.high)


def _clipped_to(value: ir.Value) -> Range:
    node = value.producer()
    own = None if node is None else _bounds(node)
    if node is None or own is None:
        return Range(-math.inf, math.inf)
    earlier = _clipped_to(data_inputs(node)[0])
    return Range(max(own.low, earlier.low), min(own.high, earlier.high))


def _floor(value: ir.Value) -> float:
    if [node.op_type for node in value.consumers()] == ["HardSwish"]:
        return -3.0
    return -math.inf if swish_of(value) is None else _SWISH_FLOOR


def swish_of(value: ir.Value) -> ir.Value | None:
    """x · sigmoid(x), if nothing else reads x."""
    readers = sorted(value.consumers(), key=lambda node: node.op_type)
    if [node.op_type for node in readers] != ["Mul", "Sigmoid"]:
        return None
    product, gate = readers
    is_swish = set(product.inputs) == {value, gate.outputs[0]} and len(gate.outputs[0].uses()) == 1
    return product.outputs[0] if is_swish else None


def _leading_to(graph: Graph, layers: dict[ir.Node, Layer]) -> set[ir.Value]:
    """The tensors that come to an integer layer by way of ops that can keep to 8 bits."""
    wanted = set[ir.Value]()
    for node in reversed(graph.model.graph):
        is_on_the_way = node.outputs[0] in wanted and (_has_integer_form(node) or _bounds(node) is not None)
        if node in layers or is_on_the_way:
            wanted.update(data_inputs(node))
    return wanted


def _has_integer_form(node: ir.Node) -> bool:
    if node.domain or node.op_type not in MOVING | _COMPUTING or len(node.outputs) > 1:
        return False
    return all(value.dtype == ir.DataType.FLOAT and value.const_value is None for value in data_inputs(node))


def _continues(node: ir.Node, regions: Regions) -> bool:
    """A gate picks out channels that may be far below the range, so a float operand is not rounded for a Mul's sake."""
    are_held = [value.name in regions.held for value in data_inputs(node)]
    return _has_integer_form(node) and (all(are_held) if node.op_type == "Mul" else any(are_held))


def _activations_after(value: ir.Value) -> list[ir.Value]:
    results = []
    while len(value.uses()) == 1 and not value.is_graph_output():
        (node,) = value.consumers()
        if node.graph is not value.graph or _bounds(node) is None:
            break
        value = node.outputs[0]
        results.append(value)
    return results


def _bounds(node: ir.Node) -> Range | None:
    """For an op that only clips, a range that it leaves alone. Saturating to that, or to less, does its work."""
    if node.domain or node.op_type not in ("Clip", "Relu"):
        return None
    if node.op_type == "Relu":
        return Range(0, math.inf)
    given = [None if value is None else values.known(value) for value in node.inputs[1:]]
    if any(value is not None and bound is None for value, bound in zip(node.inputs[1:], given)):
        return None
    low, high = [*given, None, None][:2]
    bounds = Range(-math.inf if low is None else low.item(), math.inf if high is None else high.item())
    return bounds if bounds.low in (-math.inf, 0) and bounds.high > 0 else None
