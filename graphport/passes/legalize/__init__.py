"""Rewrites, exactly, what onnxruntime refuses or gets wrong. Nothing is narrowed; what is left is named."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from graphport.errors import Unsupported
from graphport.ir import Graph, values
from graphport.ir.rewrite import Results, call, expand, rewrite
from graphport.passes.flow import link_subgraphs
from graphport.passes.legalize.repairs import repair_of
from graphport.passes.legalize.rules import RULES
from graphport.passes.legalize.support import runs
from graphport.passes.legalize.widen import widen

__all__ = ["legalize", "needs_repair", "refusals", "runs"]


def legalize(graph: Graph, *, portable: bool = True) -> None:
    """For a prepared graph. One that need not be `portable` is spared the repairs for other processors.

    A node that cannot be helped stays as it is.
    """
    opset = graph.opset

    def rule(node: ir.Node) -> Results | None:
        repair = repair_of(node, portable)
        if repair is not None:
            return repair(node)
        if runs(node, opset):
            return None
        widened = widen(node, opset)
        if widened is not None:
            return widened
        if node.op_type in RULES:
            return call(RULES[node.op_type], node)
        return expand(node)

    if needs_repair(graph, portable=portable) or not all(runs(node, opset) for node in graph.nodes()):
        rewrite(graph, rule, again=True)


def needs_repair(graph: Graph, *, portable: bool) -> bool:
    """Whether onnxruntime would accept a node of this prepared graph, and could then get it wrong."""
    link_subgraphs(graph.model.graph)
    return any(repair_of(node, portable) for node in graph.nodes())


def refusals(graph: Graph) -> Iterator[Unsupported]:
    """An error for each node that stock onnxruntime cannot run."""
    for node in graph.nodes():
        if runs(node, graph.opset):
            continue
        typed = [value.dtype for value in (*node.inputs, *node.outputs) if value and value.dtype]
        dtypes = [dtype.numpy() for dtype in dict.fromkeys(typed)]
        sentences = [f"onnxruntime has no {node.op_type} for {', '.join(map(values.dtype_name, dtypes))}."]
        if np.dtype(np.float64) in dtypes:
            sentences.append("--float32 would convert it, with less precision.")
        sentences.append("`graphport execute` runs it as it is.")
        yield Unsupported(" ".join(sentences), op=node.op_type, node=node.name)
