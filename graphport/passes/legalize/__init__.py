"""Rewrites, exactly, what onnxruntime refuses or gets wrong. Nothing is narrowed; what is left is named."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from graphport.errors import Unsupported
from graphport.ir import Graph, values
from graphport.ir.rewrite import Results, call, expand, rewrite
from graphport.passes.legalize.repairs import repair_of
from graphport.passes.legalize.rules import RULES, is_mistreated
from graphport.passes.legalize.support import runs
from graphport.passes.legalize.widen import widen

__all__ = ["is_mistreated", "legalize", "refusals", "runs"]


def legalize(graph: Graph) -> None:
    """For a prepared graph. A node that cannot be helped stays as it is."""
    opset = graph.opset

    def rule(node: ir.Node) -> Results | None:
        if node.domain or (runs(node, opset) and not is_mistreated(node)):
            return None
        if repair := repair_of(node):
            return call(repair, node)
        if not is_mistreated(node) and (widened := widen(node, opset)) is not None:
            return widened
        return call(RULES[node.op_type], node) if node.op_type in RULES else expand(node)

    if not all(runs(node, opset) and not is_mistreated(node) for node in graph.nodes()):
        rewrite(graph, rule, again=True)


def refusals(graph: Graph) -> Iterator[Unsupported]:
    """An error for each node that stock onnxruntime cannot run."""
    for node in graph.nodes():
        if not runs(node, graph.opset):
            dtypes = dict.fromkeys(v.dtype.numpy() for v in (*node.inputs, *node.outputs) if v and v.dtype)
            narrowing = " --float32 would convert it, with less precision." if np.dtype("float64") in dtypes else ""
            message = f"onnxruntime has no {node.op_type} for {', '.join(map(values.dtype_name, dtypes))}."
            yield Unsupported(
                f"{message}{narrowing} `graphport execute` runs it as it is.", op=node.op_type, node=node.name
            )
