"""A frozen GraphDef, binary or text, with the weights as constants."""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir

from graphport import atomic, progress
from graphport.errors import Unsupported, raise_all
from graphport.exporter.request import Translation
from graphport.exporter.tensorflow import names, weights
from graphport.exporter.tensorflow.kernels import dtype_of
from graphport.exporter.tensorflow.model import assemble, serialize
from graphport.exporter.tensorflow.nodes import array_of
from graphport.exporter.tensorflow.scope import Ref, holding
from graphport.ir import Graph
from graphport.schemas.tensorflow import messages

LARGEST_MESSAGE = 2**31 - 1

_NODE_OVERHEAD = 1024  # bytes: more than a constant's name, shape and framing take


def oversized(graph: Graph, nodes: int = 0) -> Unsupported | None:
    """The error if the weights, with so many bytes of other nodes, do not fit."""
    size = nodes + sum(map(_size_as_constant, weights.stored(graph)))
    if size <= LARGEST_MESSAGE:
        return None
    return Unsupported(
        f"A GraphDef holds at most 2 GiB, and this one needs {size / 2**30:.1f}. "
        "A SavedModel has no such limit: use --to savedmodel."
    )


def _size_as_constant(weight: ir.Value) -> int:
    tensor = weight.const_value
    assert tensor is not None
    return max(tensor.nbytes, tensor.size * dtype_of(weight).itemsize) + _NODE_OVERHEAD


def build(graph: Graph) -> Translation:
    main = graph.model.graph
    slots = names.slots([str(value.name) for value in main.inputs], [str(value.name) for value in main.outputs])
    model = assemble(graph, messages.GraphDef(), slots, lambda scope, name, value: Ref(name, dtype_of(value)))
    raise_all([oversized(graph, model.proto.ByteSize())])
    renamed = names.changed({port: model.tensor_name(port) for port in slots})

    def write(path: Path) -> None:
        as_text = path.suffix.lower() == ".pbtxt"
        with atomic.new_file(path) as file:
            # Messages that follow one another read as one, so only one weight at a time is in memory.
            for name, value in progress.track(model.stored.items(), "Writing weights"):
                part = messages.GraphDef()
                holding(part.node.add(name=name), array_of(value))
                file.write(serialize(part, as_text))
            file.write(serialize(model.proto, as_text))
        names.report(renamed)

    return Translation(write, renamed, renamed)
