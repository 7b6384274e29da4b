"""Brings any graph to the form that rules are written for: no functions, opset 21 or later, every value typed."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence

import onnx
import onnx.version_converter
import onnx_ir as ir

from graphport.errors import Unsupported
from graphport.ir import Graph, values
from graphport.ir.analysis import analyze
from graphport.ir.proto import from_proto, to_proto, without_weights
from graphport.ir.signatures import NEWEST_OPSET, OPSET


def prepare(graph: Graph) -> None:
    if graph.analyzed and graph.opset >= OPSET:
        return
    inline_functions(graph)
    graph.model.opset_imports.setdefault("", OPSET)
    if graph.opset < OPSET:
        convert_opset(graph, OPSET)
    for node in graph.nodes():  # so that a refusal can always say which
        node.name = node.name or next((output.name for output in node.outputs if output.name), node.op_type)
    _name_uniquely(graph.model.graph)
    analyze(graph)
    if graph.opset > NEWEST_OPSET:
        from graphport.passes.downgrade import move_to_opset

        with contextlib.suppress(Unsupported):  # only an ONNX export must refuse; the rest may know the new ops
            move_to_opset(graph, NEWEST_OPSET)


def inline_functions(graph: Graph) -> None:
    if graph.model.functions:
        from onnx_ir.passes.common import InlinePass

        InlinePass()(graph.model)


def convert_opset(graph: Graph, opset: int) -> None:
    """Run ONNX's version converter, which sees no large weights, and give back the metadata that it drops."""
    inline_functions(graph)  # it would drop those too
    if graph.opset < 9 <= opset and any(node.op_type == "Scan" for node in graph.nodes()):
        raise Unsupported(
            "The Scan of opset 8 has a batch axis, which later opsets lack; export the model at a newer one"
        )
    old = graph.model
    proto, weights = to_proto(graph)
    try:
        converted = onnx.version_converter.convert_version(without_weights(proto, weights), opset)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        cause = re.sub(r"^.*failed: ", "", str(error), flags=re.DOTALL)
        raise Unsupported(f"The model cannot be taken from opset {graph.opset} to {opset}: {cause}") from None
    defaults = {info.name for info in proto.graph.input}
    if proto.ir_version < 4:  # such files had to list every weight as an input
        defaults -= {tensor.name for tensor in proto.graph.initializer}
    inputs = [info for info in proto.graph.input if info.name in defaults]
    for field, kept in ((converted.graph.input, inputs), (converted.graph.output, proto.graph.output)):
        del field[:]
        field.extend(kept)
    converted.graph.initializer.extend(tensor for tensor in proto.graph.initializer if tensor.name in weights)
    converted.ir_version = max(4, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)]))
    graph.model = from_proto(converted, weights)
    graph.model.metadata_props.update(old.metadata_props)
    for name, value in old.graph.initializers.items():
        if name in graph.model.graph.initializers:
            graph.model.graph.initializers[name].metadata_props.update(value.metadata_props)
    graph.analyzed = False


def _name_uniquely(main: ir.Graph) -> None:
    """Sibling subgraphs may reuse names, which would collide once a pass moves nodes between them."""
    _rename_repeats([value for graph in values.graphs_in(main) for value in values.values_in(graph)])
    _rename_repeats([node for graph in values.graphs_in(main) for node in graph])


def _rename_repeats(things: Sequence[ir.Value | ir.Node]) -> None:
    taken = {thing.name for thing in things}
    seen = set[str]()
    for index, thing in enumerate(things):
        if thing.name in seen:
            name = f"{thing.name}_{index}"
            while name in taken:
                name += "_"
            thing.name = name
        if thing.name:
            seen.add(thing.name)
