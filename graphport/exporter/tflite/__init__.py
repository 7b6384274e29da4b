"""Writes TFLite files of builtin operators, without TensorFlow.

The export driver has `rules` rewrite the graph into nodes of LiteRT's `ops`, once `kernels` has brought each node
within the types and ranks that they take. `file` lays those out as a FlatBuffer.
"""

from __future__ import annotations

import onnx_ir as ir

from graphport.errors import raise_all
from graphport.exporter.driver import Target, translate_ops
from graphport.exporter.inputs import unlist_weights
from graphport.exporter.request import Request, Translation
from graphport.exporter.scalars import inline_scalars
from graphport.exporter.tflite import file, kernels, ops, quantized_forms
from graphport.exporter.tflite.halves import compute_in_float32
from graphport.exporter.tflite.registry import EARLY_RULES, LATE_RULES
from graphport.ir import Graph
from graphport.ir.rewrite import rewrite
from graphport.ir.rules import load_rules
from graphport.passes import pipelines
from graphport.passes.complex import split_complex
from graphport.passes.freeze import Folding
from graphport.passes.layout import cancel_transposes

load_rules(f"{__name__}.rules")


def _arrange(graph: Graph) -> None:
    cancel_transposes(graph, ["atan2"])
    pipelines.simplify(graph, Folding(), quantized_forms.stored_weights)


TARGET = Target(ops.DOMAIN, "TFLite", EARLY_RULES, LATE_RULES, _arrange, kernels.within_limits, kernels.refuse_strings)


def translate(graph: Graph, request: Request) -> Translation:
    """Turn a graph, which is changed, into something that writes it; or raise everything that is in the way."""
    request.refuse_opset()
    backprop = request.unlowered_ops(graph)
    unlist_weights(graph)
    pipelines.for_translation(graph)
    unfit = list(file.unfit_ports(graph))
    split_complex(graph)
    compute_in_float32(graph)
    inline_scalars(graph)
    pipelines.optimize_for_inference(graph, _has_operator, for_onnxruntime=False)
    quantized_forms.report_unpacking(graph)
    rewrite(graph, quantized_forms.operators)
    raise_all([*unfit, *translate_ops(graph, TARGET, backprop)])
    return file.build(graph)


def _has_operator(node: ir.Node) -> bool:
    return node.op_type in ("atan2", "hybrid_matmul")
