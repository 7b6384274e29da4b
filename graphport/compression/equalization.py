"""Scales each channel of a tensor so that all fill its one range, and undoes that in the layers that read it.

Weights have a scale for each unit, so the layer that gives the tensor pays nothing, and nor does a depthwise reader.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from graphport.compression.calibration import calibrate
from graphport.compression.examples import Batch
from graphport.compression.layers import Layer, find_layers
from graphport.ir import Array, Graph, GraphBuilder, values
from graphport.ir.prune import prune
from graphport.ir.rewrite import inputs_of
from graphport.ir.rules import op_set

# Ops for which f(s · x) = s · f(x), with a positive s for each channel.
_HOMOGENEOUS = op_set("AveragePool GlobalAveragePool GlobalMaxPool LeakyRelu MaxPool Relu")
_FLATTENING = op_set("Flatten Reshape Squeeze")

_MOST_GAIN = 4  # a channel that is quiet on the examples may not be on other data
_POWER = 0.5  # of the gain that would fill the range: other readers' weights have to span what is taken away
_DEPTHWISE_POWER = 0.85


@dataclass
class _Stream:
    """Tensors that must all be scaled alike, such as those that residual connections add up."""

    tensors: list[ir.Value] = field(default_factory=list)
    writers: list[Layer] = field(default_factory=list)
    readers: list[Layer] = field(default_factory=list)
    is_closed: bool = True  # whether only layers and homogeneous ops touch it


def equalize(graph: Graph, batches: Sequence[Batch]) -> None:
    """In place. The graph computes what it did, and a tensor `x` that is now scaled is called `x/equalized`."""
    streams = [stream for stream in _streams(graph) if stream.is_closed and stream.readers]
    inputs = {layer.input: 1 for stream in streams for layer in stream.readers}
    spreads = calibrate(graph, batches, inputs).spreads
    names = GraphBuilder(graph).value_names
    for stream in streams:
        reaches = [spreads[layer.input].reach for layer in stream.readers]
        fullness = np.max([reach / max(reach.max(), 1e-30) for reach in reaches], 0)
        power = _DEPTHWISE_POWER if all(layer.is_depthwise for layer in stream.readers) else _POWER
        gains = np.maximum(fullness, 1 / _MOST_GAIN) ** np.float32(-power)
        _scale_layers(stream, gains)
        for value in stream.tensors:
            value.name = names.new(f"{value.name}/equalized")
    prune(graph.model.graph)


def _streams(graph: Graph) -> Iterator[_Stream]:
    layers = {layer.node: layer for layer in find_layers(graph) if layer.node.op_type != "MatMul"}
    seen = set[ir.Value]()
    for start in [layer.node.outputs[0] for layer in layers.values() if layer.is_conv]:
        stream = _Stream()
        pending = [start]
        while pending:
            value = pending.pop()
            if value not in seen:
                seen.add(value)
                stream.tensors.append(value)
                pending += _neighbors(value, layers, stream)
        if stream.tensors:
            yield stream


def _neighbors(value: ir.Value, layers: dict[ir.Node, Layer], stream: _Stream) -> list[ir.Value]:
    """The tensors that share a value's scale. The layers at its ends go into the stream."""
    neighbors = []
    producer = value.producer()
    if producer in layers:
        stream.writers.append(layers[producer])
    elif producer is not None and _scaled_inputs(producer):
        neighbors += _scaled_inputs(producer)
    else:
        stream.is_closed = False
    for node in value.consumers():
        if node in layers:
            stream.readers.append(layers[node])
        elif node.graph is value.graph and value in _scaled_inputs(node):
            neighbors.append(node.outputs[0])
        elif node.op_type != "Shape":
            stream.is_closed = False
    if value.is_graph_output():
        stream.is_closed = False
    return neighbors


def _scaled_inputs(node: ir.Node) -> list[ir.Value]:
    """The inputs whose scale the node passes on to its result; none, if it does not."""
    x, *others = inputs_of(node) or [None]
    if node.domain or x is None or len(node.outputs) > 1 or not x.known_shape:
        return []
    shape = values.shape_of(node.outputs[0]) or ()
    if node.op_type == "Add":
        shapes = [operand.known_shape or () for operand in (x, *others)]
        is_alike = all(len(each) == len(shape) and each[1:2] == shape[1:2] for each in shapes)
        return [x.value, others[0].value] if is_alike else []
    if node.op_type in _FLATTENING:
        return [x.value] if set(x.shape[2:]) == {1} and shape[1:] == x.shape[1:2] else []
    return [x.value] if node.op_type in _HOMOGENEOUS else []


def _scale_layers(stream: _Stream, gains: Array) -> None:
    for layer in stream.writers:
        bias = layer.bias
        _set(layer, 1, layer.as_weight(layer.matrices() * gains.reshape(layer.groups, 1, -1)))
        if bias is not None:
            _set(layer, 2, bias * gains)
    for layer in stream.readers:
        matrices = layer.matrices()
        by_row = gains.repeat(layer.groups * matrices.shape[1] // len(gains))
        _set(layer, 1, layer.as_weight(matrices / by_row.reshape(layer.groups, -1, 1)))


def _set(layer: Layer, index: int, numbers: Array) -> None:
    old = layer.operand(index)
    graph = layer.node.graph
    assert graph is not None
    new = values.holding(values.stored(numbers.astype(np.float32)), old.name)
    if len(old.uses()) > 1:
        new.name = f"{layer.name}/bias"
    layer.node.replace_input_with(index, new)
    graph.initializers.pop(str(new.name), None)
    graph.register_initializer(new)
