"""Rewrites graphport's own ops into standard ones, and names those that a format cannot take."""

from __future__ import annotations

from collections import defaultdict

import onnx_ir as ir

from graphport.errors import NoOpNameFound
from graphport.ir import Graph
from graphport.ir.graph import require_graph
from graphport.ir.own import DOMAIN, own
from graphport.ir.rewrite import Results, call, rewrite
from graphport.passes.gradient_stops import is_stop, write_stops
from graphport.passes.patterns import NodeTest
from graphport.passes.prepare import prepare


def keep_none(node: ir.Node) -> bool:
    return False


def keep_all(node: ir.Node) -> bool:
    return True


def is_backprop(node: ir.Node) -> bool:
    declared = own(node)
    return declared is not None and declared.backprop


def lowered(graph: Graph) -> Graph:
    """The same function in standard ops only."""
    require_graph(graph)
    copy = graph.copy()
    lower_keeping_stops(copy)
    return copy


def lower_keeping_stops(graph: Graph) -> None:
    """As `lower`, for a result that may yet be differentiated."""
    lower(graph, is_stop)
    write_stops(graph)
    lower(graph)  # which now only drops our domain, if nothing is left in it


def lower(graph: Graph, keep: NodeTest = keep_none) -> None:
    """Replace each own op by its body, except those to `keep` and those that have no lowering."""

    def lowers(node: ir.Node) -> bool:
        declared = own(node)
        return declared is not None and declared.compute is None and not keep(node)

    def rule(node: ir.Node) -> Results | None:
        declared = own(node)
        return call(declared.body, node) if declared and lowers(node) else None

    if any(map(lowers, graph.nodes())):
        prepare(graph)
        rewrite(graph, rule, again=True)
    if not any(map(own, graph.nodes())):
        graph.model.opset_imports.pop(DOMAIN, None)


def backprop_ops(graph: Graph) -> dict[str, list[str]]:
    """The names of the nodes of each backprop op."""
    found = defaultdict(list)
    for node in filter(is_backprop, graph.nodes()):
        found[node.op_type].append(str(node.name))
    return found


LOWER_ADVICE = (
    "Export backprop ops with --lower (lower=True), which rewrites them into standard ops, or save as .gport."
)


def unnamed_in_onnx(graph: Graph, lowering: bool) -> NoOpNameFound | None:
    """The error for the own ops that stand in the way of an ONNX file, if there are any."""
    found = {} if lowering else backprop_ops(graph)
    advice = []
    if found:
        advice.append(LOWER_ADVICE)
    native = [node for node in graph.nodes() if (declared := own(node)) and declared.compute]
    for node in native:
        found.setdefault(node.op_type, []).append(str(node.name))
    if native:
        names = ", ".join(sorted({node.op_type for node in native}))
        advice.append(
            f"Standard ONNX cannot express {names}; `graphport execute` runs it, and --inputs can cut it off."
        )
    return NoOpNameFound("onnx", found, " ".join(advice)) if found else None
