"""Brings any graph to the form that rules are written for: no functions, opset 21 or later, every value typed."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Sequence

import onnx
import onnx.version_converter
import onnx_ir as ir

from graphport.errors import Unsupported
from graphport.ir import Graph, values
from graphport.ir.analysis import analyze
from graphport.ir.proto import from_proto, node_protos, to_proto, without_weights
from graphport.ir.signatures import NEWEST_OPSET, OPSET, signature

_ASIDE = "graphport.aside"  # a domain in which ops wait while ONNX's converter runs
_FIRST_WITH_FREE_WEIGHTS = 4  # the IR version before which every weight had to be listed as an input


def prepared(graph: Graph) -> Graph:
    """A prepared copy."""
    is_rebuilt = 0 < graph.opset < OPSET and not graph.model.functions  # raising the opset makes a new model
    copy = dataclasses.replace(graph, declared=dict(graph.declared)) if is_rebuilt else graph.copy()
    prepare(copy)
    return copy


def prepare(graph: Graph, *, trust_names: bool = False) -> None:
    """`trust_names` is for a caller that checks, on every run, that inputs' dimensions of one name are equal."""
    if graph.analyzed and graph.opset >= OPSET:
        return
    inline_functions(graph)
    graph.model.opset_imports.setdefault("", OPSET)
    if graph.opset < OPSET:
        _raise_opset(graph)
    _name_uniquely(graph.model.graph)
    analyze(graph, trust_names=trust_names)
    if graph.opset > NEWEST_OPSET:
        from graphport.passes.downgrade import move_to_opset

        with contextlib.suppress(Unsupported):  # only an ONNX export must refuse; the rest may know the new ops
            move_to_opset(graph, NEWEST_OPSET)


def inline_functions(graph: Graph) -> None:
    if graph.model.functions:
        from onnx_ir.passes.common import InlinePass

        InlinePass()(graph.model)


def _raise_opset(graph: Graph) -> None:
    """Run ONNX's version converter, which sees no large weights, and give back the metadata that it drops."""
    if graph.opset < 9 and any(node.op_type == "Scan" for node in graph.nodes()):
        raise Unsupported(
            "The Scan of opset 8 has a batch axis, which later opsets lack; export the model at a newer one"
        )
    proto, weights = to_proto(graph)
    inputs = list(proto.graph.input)
    if proto.ir_version < _FIRST_WITH_FREE_WEIGHTS:
        stored = {tensor.name for tensor in proto.graph.initializer}
        inputs = [info for info in inputs if info.name not in stored]

    converted = _converted(without_weights(proto, weights), graph.opset)
    del converted.graph.input[:]
    del converted.graph.output[:]
    converted.graph.input.extend(inputs)
    converted.graph.output.extend(proto.graph.output)
    converted.graph.initializer.extend(tensor for tensor in proto.graph.initializer if tensor.name in weights)

    old = graph.model
    graph.model = from_proto(converted, weights)
    graph.model.metadata_props.update(old.metadata_props)
    for name, value in old.graph.initializers.items():
        if name in graph.model.graph.initializers:
            graph.model.graph.initializers[name].metadata_props.update(value.metadata_props)
    graph.analyzed = False


def _converted(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """onnxruntime's optimizer writes ops such as LayerNormalization into opsets that lack them; those are kept."""
    model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", OPSET)])
    model.opset_import.add(domain=_ASIDE, version=1)
    for node in node_protos(model.graph):
        if not node.domain and signature(node.op_type, opset) is None:
            node.domain = _ASIDE
    try:
        converted = onnx.version_converter.convert_version(model, OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        cause = re.sub(r"^.*failed: ", "", str(error), flags=re.DOTALL)
        raise Unsupported(f"The model cannot be taken from opset {opset} to {OPSET}: {cause}") from None
    for node in node_protos(converted.graph):
        if node.domain == _ASIDE:
            node.domain = ""
    converted.opset_import.remove(next(entry for entry in converted.opset_import if entry.domain == _ASIDE))
    return converted


def _name_uniquely(main: ir.Graph) -> None:
    """Sibling subgraphs may reuse names, which would collide once a pass moves nodes between them."""
    graphs = list(values.graphs_in(main))
    nodes = [node for graph in graphs for node in graph]
    for node in nodes:
        if not node.name:  # so that a refusal can always say which
            node.name = next((output.name for output in node.outputs if output.name), node.op_type)
    _rename_repeats([value for graph in graphs for value in values.values_in(graph)])
    _rename_repeats(nodes)


def _rename_repeats(things: Sequence[ir.Value | ir.Node]) -> None:
    taken = {thing.name for thing in things}
    seen: set[str] = set()
    for index, thing in enumerate(things):
        if thing.name in seen:
            name = f"{thing.name}_{index}"
            while name in taken:
                name += "_"
            thing.name = name
        if thing.name:
            seen.add(thing.name)
