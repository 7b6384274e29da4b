"""Turns a quantized model into one that computes in floats.

Fused ops are first spelled out between DequantizeLinear and QuantizeLinear, and `ports` puts those two at the model's
ends as well. The `realizer` then joins each pair. Rounding goes, but saturation stays, as a Clip: quantizers drop the
activations that it makes needless, such as ReLU.
"""

from __future__ import annotations

import logging

import onnx_ir as ir

from graphport.errors import Unsupported, naming_file, raise_all
from graphport.ir import Graph, Tensor, op
from graphport.ir.graph import require_graph
from graphport.ir.own import own
from graphport.ir.rewrite import inputs_of, rewrite
from graphport.maths.integers import bias_scale, dequantized, hybrid_matmul
from graphport.passes.contrib import expand_contrib
from graphport.passes.dequantize.ports import real_inputs, real_outputs
from graphport.passes.dequantize.realizer import INTEGER_PRODUCTS, Realizer
from graphport.passes.freeze import Folding, inherit_names
from graphport.passes.lower import drop_unused_domain
from graphport.passes.patterns import first_of

__all__ = ["dequantize", "quantized_advice"]

log = logging.getLogger("graphport")

# What the names of quantized ops contain.
_MARKS = ("Quant", "QLinear", "QOrdered", "QMoE", "QAttention", "QGemm", "NBits", "Bnb4", "Integer")


def dequantize(graph: Graph) -> Graph:
    """The same model with float weights and arithmetic. Quantized inputs and outputs become the real values too."""
    require_graph(graph)
    graph = graph.copy()
    with naming_file(graph.source):
        expand_contrib(graph)
        rewrite(graph, first_of(Folding(), _spelled_out))
        inputs = real_inputs(graph)
        changed = [*(str(value.name) for value in inputs), *real_outputs(graph)]
        rewrite(graph, Realizer(inputs))
        rewrite(graph, Folding())
        raise_all(map(_refusal, graph.nodes()))
    inherit_names(graph)
    drop_unused_domain(graph)
    if changed:
        log.warning("These are now floats, the real values that their integers stood for: %s", ", ".join(changed))
    return graph


def quantized_advice(graph: Graph) -> str:
    """The end of a message about a job that takes floats. It is empty unless the model is quantized."""
    if any(own(node) is hybrid_matmul or _is_marked(node) for node in graph.nodes()):
        return ". The model is quantized, and --dequantize, for `convert` or `train`, makes it float"
    return ""


def _is_marked(node: ir.Node) -> bool:
    return any(mark in node.op_type for mark in _MARKS)


def _spelled_out(node: ir.Node) -> Tensor | None:
    if own(node) is hybrid_matmul:
        x, w, scale = inputs_of(node)
        return x @ dequantized(w, scale)
    if node.domain or node.op_type not in ("QLinearConv", "QLinearMatMul"):
        return None
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero_point, *bias = inputs_of(node)
    if node.op_type == "QLinearMatMul":
        y = dequantized(x, x_scale, x_zero, axis=-2) @ dequantized(w, w_scale, w_zero)
    else:
        filters = dequantized(w, w_scale, w_zero, axis=0)
        offsets = [dequantized(part, bias_scale(x_scale, w_scale)) for part in bias if part is not None]
        y = op.Conv(dequantized(x, x_scale, x_zero), filters, *offsets, **node.attributes)
    return op.QuantizeLinear(y, scale, zero_point)


def _refusal(node: ir.Node) -> Unsupported | None:
    is_extension = bool(node.domain) and _is_marked(node)
    if is_extension or node.op_type in INTEGER_PRODUCTS:
        return Unsupported("graphport cannot tell which float op this stands for", op=node.op_type, node=node.name)
    return None
