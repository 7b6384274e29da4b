"""Takes the run-time checks out of a graph."""

from __future__ import annotations

import onnx_ir as ir

from graphport.ir import Graph, Tensor, zero
from graphport.ir.graph import require_graph
from graphport.ir.own import own
from graphport.ir.rewrite import inputs_of, outputs_of, rewrite
from graphport.maths.checks import check, is_alarm
from graphport.passes.lower import drop_unused_domain
from graphport.passes.prepare import prepare


def strip_checks(graph: Graph) -> Graph:
    """The same model without its run-time checks. Inputs that they would reject give unspecified results."""
    require_graph(graph)
    copy = graph.copy()
    if any(own(node) is check or is_alarm(node.name) for node in copy.nodes()):
        prepare(copy)
        rewrite(copy, _unchecked)
    drop_unused_domain(copy)
    return copy


def _unchecked(node: ir.Node) -> Tensor | None:
    if own(node) is check:
        return inputs_of(node)[0]
    if is_alarm(node.name):  # a lowered check, as in an ONNX file that graphport wrote
        return zero(outputs_of(node)[0].dtype)
    return None
