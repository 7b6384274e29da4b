"""Rewrites graphport's own ops into standard ones."""

from __future__ import annotations

from collections import defaultdict

import onnx_ir as ir

from graphport.ir import Graph
from graphport.ir.graph import require_graph
from graphport.ir.own import DOMAIN, own
from graphport.ir.rewrite import Results, call, rewrite
from graphport.passes.gradient_stops import is_stop, write_stops
from graphport.passes.patterns import NodeTest
from graphport.passes.prepare import prepare

LOWER_ADVICE = (
    "Export backprop ops with --lower (lower=True), which rewrites them into standard ops, or save as .gport."
)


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
    drop_unused_domain(graph)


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
    drop_unused_domain(graph)


def drop_unused_domain(graph: Graph) -> None:
    """Stop importing our domain once no node is in it."""
    if not any(map(own, graph.nodes())):
        graph.model.opset_imports.pop(DOMAIN, None)


def backprop_ops(graph: Graph) -> dict[str, list[str]]:
    """The names of the nodes of each backprop op."""
    found = defaultdict(list)
    for node in filter(is_backprop, graph.nodes()):
        found[node.op_type].append(str(node.name))
    return found
