"""Summarizes a ModelProto without checking it."""

from __future__ import annotations

import math
from collections import ChainMap, Counter
from collections.abc import Iterator

import onnx
import onnx_ir as ir

from graphport.importer.onnx.structure import label
from graphport.importer.summary import NodeSummary, Summary
from graphport.ir import Port
from graphport.ir.proto import bodies_of, graph_protos, node_protos

_TYPES = {int(kind): kind for kind in ir.DataType if kind != ir.DataType.UNDEFINED}
_NOT_PARAMETERS = (ir.DataType.INT64, ir.DataType.BOOL, ir.DataType.STRING)  # shapes, masks and labels


def summarize(model: onnx.ModelProto) -> Summary:
    stored = [tensor for graph in graph_protos(model.graph) for tensor in getattr(graph, "initializer", ())]
    weights = [
        (math.prod(t.dims), _TYPES[t.data_type]) for t in stored if t.data_type in _TYPES.keys() - _NOT_PARAMETERS
    ]
    defaults = {tensor.name for tensor in model.graph.initializer}
    inputs = [_port(info) for info in model.graph.input if info.name not in defaults]
    sources = ChainMap({port.name: port.name for port in inputs})
    return Summary(
        inputs=inputs,
        outputs=[_port(info) for info in model.graph.output],
        ops=Counter(str(node.op_type) for node in node_protos(*bodies_of(model))),
        parameters=sum(count for count, _ in weights),
        parameter_bytes=sum(count * kind.bitwidth // 8 for count, kind in weights),
        nodes=[
            *(NodeSummary(port.name, "Input", [], port.shape, None) for port in inputs),
            *_nodes(model.graph, sources, set(sources), None),
        ],
        opsets={str(opset.domain or "ai.onnx"): opset.version for opset in model.opset_import},
        producer=f"{model.producer_name} {model.producer_version}".strip(),
        metadata={str(entry.key): str(entry.value) for entry in model.metadata_props},
    )


def _port(info: onnx.ValueInfoProto) -> Port:
    tensor = info.type.tensor_type
    shape = tuple(map(_dim, tensor.shape.dim)) if tensor.HasField("shape") else None
    kind = _TYPES.get(tensor.elem_type)
    return Port(str(info.name), None if kind is None else kind.numpy(), shape)


def _dim(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value
    return str(dim.dim_param) or None


def _nodes(
    graph: onnx.GraphProto, sources: ChainMap[str, str], taken: set[str], parent: str | None
) -> Iterator[NodeSummary]:
    """`sources` names the node that writes each tensor."""
    infos = {info.name: info for info in (*graph.value_info, *graph.output)}
    for node in graph.node:
        name = label(node)
        if name in taken:
            name = f"{name} ({len(taken)})"
        taken.add(name)
        first = infos.get(next(iter(node.output), ""))
        inputs = [sources[tensor] for tensor in node.input if tensor in sources]
        yield NodeSummary(name, str(node.op_type), inputs, None if first is None else _port(first).shape, parent)
        for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
            yield from _nodes(body, sources.new_child({info.name: name for info in body.input}), taken, name)
        sources.update(dict.fromkeys(filter(None, node.output), name))
