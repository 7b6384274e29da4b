"""Reads ONNX files, and `.gport` files, which are containers around one.

The model keeps its opset, functions and metadata. External weights are mapped, not read.
"""

from __future__ import annotations

from pathlib import Path

import onnx
import onnx_ir as ir

from graphport.errors import GraphportError, InvalidInput, InvalidModel, Unsupported, raise_all
from graphport.importer.onnx import files, nodes, structure, summary, tensors
from graphport.importer.selection import Selection
from graphport.importer.summary import Summary
from graphport.ir import Graph, values
from graphport.ir.analysis import analyze
from graphport.ir.proto import from_proto, to_proto
from graphport.passes.extract import extract
from graphport.schemas import gport


def read(path: Path, format: str, selection: Selection) -> Graph:
    return _convert(files.parse(path, format), files.Data(path, format), format, selection)


def from_memory(proto: onnx.ModelProto, selection: Selection) -> Graph:
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    return _convert(copy, None, "onnx", selection)


def summarize(path: Path, format: str, selection: Selection) -> Summary:
    if selection == Selection():
        return summary.summarize(files.parse(path, format))
    part, _ = to_proto(read(path, format, selection))
    return summary.summarize(part)


def _convert(proto: onnx.ModelProto, data: files.Data | None, format: str, selection: Selection) -> Graph:
    """Everything that is wrong with the model is reported together. Unknown ops matter only in the selected part."""
    if selection.signature is not None or selection.tag is not None:
        raise InvalidInput("Only a SavedModel has signatures and tags")
    if not proto.graph.output:
        raise InvalidModel("This is not an ONNX model, or it is truncated: it has no graph with outputs")
    if proto.training_info:
        raise Unsupported("The model carries training_info, which graphport would lose")
    own_ops = format == "gport"
    unknown = structure.unknown_ops(proto, own_ops)
    faults = list(structure.faults(proto))
    damaged = list(tensors.faults(proto, data))
    if damaged:
        raise_all([unknown, *faults, *damaged])
    try:
        graph = _graph(proto, data)
    except InvalidModel as error:
        raise_all([unknown, *(faults or [error])])
    faults += nodes.faults(graph.model)
    if not faults:
        if own_ops:
            graph.origin = graph.model.metadata_props.pop(gport.ORIGIN, format)
            graph.verbatim = graph.origin == "onnx"  # the file has no other word for it
            if graph.model.metadata_props.pop(gport.ANALYZED, None):
                analyze(graph, trust=True)
        if selection != Selection():
            extract(graph, selection.inputs, selection.outputs, selection.shapes)
            if unknown:
                part, _ = to_proto(graph)
                unknown = structure.unknown_ops(part, own_ops)
    if unknown or faults:
        reported = {fault.problems[0].node for fault in faults}
        raise_all([unknown, *faults, *_type_clashes(graph, reported)])
    return graph


def _graph(proto: onnx.ModelProto, data: files.Data | None) -> Graph:
    tensors.densify(proto)
    model = from_proto(proto)
    for graph in values.graphs_in(model.graph):
        for value in values.values_in(graph):
            if value.dtype == ir.DataType.UNDEFINED:  # how editors leave a type to be inferred
                value.type = None
    for value in model.graph.inputs:
        if value.type is None:
            raise InvalidModel(f"The input {value.name!r} has no type")
    if data is not None:
        tensors.attach(model, data)
    structure.sort(model)
    return Graph(model, origin="onnx", verbatim=True)


def _type_clashes(graph: Graph, reported: set[str | None]) -> list[GraphportError]:
    try:
        analyze(graph)
    except GraphportError as error:
        new = [problem for problem in error.problems if problem.node not in reported]
        return [InvalidModel(problem.message, op=problem.op, node=problem.node) for problem in new]
    return []
