"""Names the own ops that an ONNX file cannot hold, and says how to do without them."""

from __future__ import annotations

import re

import onnx_ir as ir

from graphport.errors import NoOpNameFound
from graphport.ir import Graph, values
from graphport.ir.own import own
from graphport.passes.lower import LOWER_ADVICE, backprop_ops


def unnamed_in_onnx(graph: Graph, lowering: bool) -> NoOpNameFound | None:
    """The error for the own ops that stand in the way of an ONNX file, if there are any."""
    found = {} if lowering else backprop_ops(graph)
    advice = []
    if found:
        advice.append(LOWER_ADVICE)
    native = list(filter(_has_no_lowering, graph.nodes()))
    for node in native:
        found.setdefault(node.op_type, []).append(str(node.name))
    if native:
        names = ", ".join(sorted({node.op_type for node in native}))
        advice.append(f"Standard ONNX cannot express {names}; `graphport execute` runs it, and {_cut_advice(graph)}.")
    return NoOpNameFound("onnx", found, " ".join(advice)) if found else None


def _has_no_lowering(node: ir.Node) -> bool:
    declared = own(node)
    return declared is not None and declared.compute is not None


def _cut_advice(graph: Graph) -> str:
    """Where the model goes on after decoding: at the first tensors of numbers, outside any loop, that have a name."""
    main = graph.model.graph
    decoded: set[ir.Value] = set()  # what comes from decoding, up to the cut
    cuts: list[ir.Value] = []
    for node in main:
        is_decoding = _reads_bytes(node)
        if is_decoding or not decoded.isdisjoint(values.reads(node)):
            if is_decoding:  # an earlier cut would leave this node in
                cuts = [value for value in cuts if value not in values.reads(node)]
            for value in filter(values.is_used, node.outputs):
                is_named = re.search(r":\d+$", value.name or "") is not None
                if is_named and value.dtype not in (ir.DataType.STRING, ir.DataType.BOOL):
                    cuts.append(value)
                else:
                    decoded.add(value)
    if not cuts or any(value.is_graph_output() for value in cuts):
        return "--inputs can cut it off"
    kept = [value for value in main.inputs if not value.is_initializer() and not _only_decoded(value)]
    return f"--inputs {','.join(str(value.name) for value in (*cuts, *kept))} cuts it off"


def _reads_bytes(node: ir.Node) -> bool:
    if _has_no_lowering(node):
        return any(value is not None and value.dtype == ir.DataType.STRING for value in node.inputs)
    return any(_reads_bytes(inner) for body in values.subgraphs(node) for inner in body)


def _only_decoded(value: ir.Value) -> bool:
    """Whether these are strings that lead to a decoding op."""
    if value.dtype != ir.DataType.STRING:
        return False
    return any(_reads_bytes(user) or any(map(_only_decoded, user.outputs)) for user in value.consumers())
