"""What a GraphDef and a SavedModel share: the nodes between the inputs and the outputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from graphport.errors import Unsupported
from graphport.exporter.tensorflow import weights
from graphport.exporter.tensorflow.kernels import dtype_of
from graphport.exporter.tensorflow.names import Names, Slot
from graphport.exporter.tensorflow.nodes import Body, array_of, static_shape
from graphport.exporter.tensorflow.scope import Ref, Scope
from graphport.ir import Graph, values
from graphport.schemas.tensorflow.messages import Message
from graphport.schemas.tensorflow.tensors import encode_shape

_PRODUCER = 1286  # TensorFlow 2.11's graph version. Below 22, a scalar placeholder would have an unknown shape.

WeightReader = Callable[[Scope, str, ir.Value], Ref]  # gives the tensor by which nodes see the weight of this name


@dataclass
class Model:
    proto: Message  # a GraphDef
    scope: Scope
    slots: dict[str, Slot]  # of the inputs and outputs
    stored: dict[str, ir.Value]  # the weights, by the name of the node that is to hold each

    def tensor_name(self, port: str) -> str:
        slot = self.slots[port]
        return f"{slot.node}:{slot.output}"


class _Port(NamedTuple):
    ref: Ref
    value: ir.Value


def assemble(graph: Graph, proto: Message, slots: dict[str, Slot], read: WeightReader) -> Model:
    """Fill the GraphDef `proto`."""
    main = graph.model.graph
    proto.versions.producer = _PRODUCER
    scope = Scope(proto.node, Names(slot.node for slot in slots.values()))
    stored = {scope.names.new(value.name): value for value in weights.stored(graph)}
    refs = _feed(scope, {slots[str(value.name)]: value for value in main.inputs})
    for name, value in stored.items():
        refs[value] = read(scope, name, value)
    results = Body(scope, proto.library, refs).write(main)
    computed = [_Port(ref, value) for ref, value in zip(results, main.outputs) if not value.is_graph_input()]
    _expose(scope, {slots[str(port.value.name)]: port for port in computed})
    return Model(proto, scope, slots, stored)


def unfit_ports(graph: Graph) -> Iterator[Unsupported]:
    for value in (*graph.model.graph.inputs, *graph.model.graph.outputs):
        if value.type is not None and (value.dtype is None or dtype_of(value) != value.dtype.numpy()):
            yield Unsupported(f"TensorFlow cannot take or give {value.name!r}, which is {values.describe(value)}")


def _feed(scope: Scope, inputs: Mapping[Slot, ir.Value]) -> dict[ir.Value, Ref]:
    """A placeholder has one output, so inputs called `n:1` and the like are fed at an IdentityN behind theirs."""
    shared = {slot.node for slot in inputs if slot.output}
    refs = {}
    hidden = {}
    for slot, value in inputs.items():
        dtype = dtype_of(value)
        name = slot.node
        if slot.node in shared:
            name = scope.names.new(f"{slot.node}/input")
            hidden[slot] = _Port(Ref(name, dtype), value)
        if value.is_initializer():
            default = scope.constant(array_of(value))
            scope.add(name, "PlaceholderWithDefault", [default.name], dtype=dtype, shape=static_shape(value))
        else:
            scope.add(name, "Placeholder", dtype=dtype, shape=static_shape(value))
        refs[value] = Ref(f"{slot.node}:{slot.output}" if slot.output else slot.node, dtype)
    _expose(scope, hidden)
    return refs


def _expose(scope: Scope, ports: Mapping[Slot, _Port]) -> None:
    """Put tensors at their slots, with their shapes: TensorFlow's own inference often finds less."""
    nodes: dict[str, dict[int, _Port]] = defaultdict(dict)
    for slot, port in ports.items():
        nodes[slot.node][slot.output] = port
    for name, given in nodes.items():
        last = max(given)
        filled = [given.get(output, given[last]) for output in range(last + 1)]
        inputs = [port.ref.name for port in filled]
        if last:
            node = scope.add(name, "IdentityN", inputs, T=[port.ref.dtype for port in filled])
        else:
            node = scope.add(name, "Identity", inputs, T=filled[0].ref.dtype)
        node.attr["_output_shapes"].list.shape.extend(encode_shape(static_shape(port.value)) for port in filled)


def serialize(message: Message, as_text: bool) -> bytes:
    if as_text:
        from google.protobuf import text_format

        return text_format.MessageToString(message).encode()
    return bytes(message.SerializeToString(deterministic=True))
