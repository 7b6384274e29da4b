"""What a GraphDef and a SavedModel share: the nodes between the inputs and the outputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from graphport.errors import Unsupported
from graphport.exporter.tensorflow import weights
from graphport.exporter.tensorflow.kernels import dtype_of
from graphport.exporter.tensorflow.names import Names, Slot
from graphport.exporter.tensorflow.nodes import Body, static_shape
from graphport.exporter.tensorflow.scope import Ref, Scope
from graphport.ir import Graph, values
from graphport.schemas.tensorflow.messages import Message
from graphport.schemas.tensorflow.tensors import encode_shape

_PRODUCER = 1286  # TensorFlow 2.11's graph version. Below 22, a scalar placeholder would have an unknown shape.


@dataclass
class Model:
    proto: Message  # a GraphDef
    scope: Scope
    slots: dict[str, Slot]  # of the inputs and outputs
    stored: dict[str, ir.Value]  # the weights, by the name of the node that is to hold each

    def tensor_name(self, port: str) -> str:
        return "{}:{}".format(*self.slots[port])


def assemble(
    graph: Graph, proto: Message, slots: dict[str, Slot], read: Callable[[Scope, str, ir.Value], Ref]
) -> Model:
    """Fill the GraphDef `proto`. `read` gives the tensor by which nodes see the weight of a given name."""
    main = graph.model.graph
    proto.versions.producer = _PRODUCER
    scope = Scope(proto.node, Names(node for node, _ in slots.values()))
    stored = {scope.names.new(value.name): value for value in weights.stored(graph)}
    refs = _feed(scope, {slots[str(value.name)]: value for value in main.inputs})
    refs |= {value: read(scope, name, value) for name, value in stored.items()}
    results = zip(main.outputs, Body(scope, proto.library, refs).write(main))
    _expose(scope, {slots[str(value.name)]: (ref, value) for value, ref in results if not value.is_graph_input()})
    return Model(proto, scope, slots, stored)


def unfit_ports(graph: Graph) -> Iterator[Unsupported]:
    for value in (*graph.model.graph.inputs, *graph.model.graph.outputs):
        if value.type is not None and (value.dtype is None or dtype_of(value) != value.dtype.numpy()):
            yield Unsupported(f"TensorFlow cannot take or give {value.name!r}, which is {values.describe(value)}")


def _feed(scope: Scope, inputs: Mapping[Slot, ir.Value]) -> dict[ir.Value, Ref]:
    """A placeholder has one output, so inputs called `n:1` and the like are fed at an IdentityN behind theirs."""
    shared = {node for node, index in inputs if index}
    refs = {}
    hidden = {}
    for (node, index), value in inputs.items():
        name = scope.names.new(f"{node}/input") if node in shared else node
        dtype = dtype_of(value)
        scope.add(name, "Placeholder", dtype=dtype, shape=static_shape(value))
        refs[value] = Ref(f"{node}:{index}" if index else node, dtype)
        if node in shared:
            hidden[node, index] = Ref(name, dtype), value
    _expose(scope, hidden)
    return refs


def _expose(scope: Scope, tensors: Mapping[Slot, tuple[Ref, ir.Value]]) -> None:
    """Put tensors at their slots, with their shapes: TensorFlow's own inference often finds less."""
    nodes: dict[str, dict[int, tuple[Ref, ir.Value]]] = defaultdict(dict)
    for (name, index), tensor in tensors.items():
        nodes[name][index] = tensor
    for name, given in nodes.items():
        last = max(given)
        refs, held = zip(*(given.get(index, given[last]) for index in range(last + 1)))
        op_type, dtypes = ("IdentityN", [ref.dtype for ref in refs]) if last else ("Identity", refs[0].dtype)
        node = scope.add(name, op_type, [ref.name for ref in refs], T=dtypes)
        node.attr["_output_shapes"].list.shape.extend(encode_shape(static_shape(value)) for value in held)


def serialize(message: Message, as_text: bool) -> bytes:
    if as_text:
        from google.protobuf import text_format

        return text_format.MessageToString(message).encode()
    return bytes(message.SerializeToString(deterministic=True))
