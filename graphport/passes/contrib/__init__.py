"""Spells the fused ops that onnxruntime's optimizer leaves in published models in standard ops."""

from __future__ import annotations

import onnx_ir as ir

from graphport.ir import Graph, values
from graphport.ir.analysis import analyze
from graphport.ir.rewrite import Results, as_list, call, inputs_of, repeat, rewrite
from graphport.ir.rules import RuleTable
from graphport.passes.contrib import attention, layers, quantized
from graphport.passes.prepare import prepare

_DOMAIN = "com.microsoft"

EXPANSIONS = RuleTable()
EXPANSIONS.add(layers.EXPANSIONS | attention.EXPANSIONS | quantized.EXPANSIONS)


def expand_contrib(graph: Graph) -> None:
    """Call this in place of `prepare`. Other ops, and variants that have no expansion, stay as they are."""
    prepare(graph)
    for node in graph.nodes():
        if node.op_type == "SimplifiedLayerNormalization" and not node.domain:  # onnxruntime keeps it among ONNX's
            node.domain = _DOMAIN
            graph.model.opset_imports.setdefault(_DOMAIN, 1)
    if not any(map(_is_fused, graph.nodes())):
        return
    is_stale = False

    def rule(node: ir.Node) -> Results | None:
        nonlocal is_stale
        results = _expanded(node) if _is_fused(node) else None
        if results is not None:
            is_stale = True
            return results
        # ONNX could infer nothing after a fused op, and the next one needs to know its inputs.
        if is_stale and not node.domain and node.inputs:
            return repeat(node, inputs_of(node))
        return None

    rewrite(graph, rule)
    analyze(graph)
    if all(node.domain != _DOMAIN for node in graph.nodes()):
        graph.model.opset_imports.pop(_DOMAIN, None)


def _is_fused(node: ir.Node) -> bool:
    return node.domain == _DOMAIN and node.op_type in EXPANSIONS


def _expanded(node: ir.Node) -> Results | None:
    if any(value is not None and value.type is None for value in node.inputs):
        return None
    results = call(EXPANSIONS[node.op_type], node)
    if results is None:
        return None
    given = as_list(results)
    computed = {index for index, result in enumerate(given) if result is not None}
    used = {index for index, value in enumerate(node.outputs) if values.is_used(value)}
    return given if used <= computed else None
