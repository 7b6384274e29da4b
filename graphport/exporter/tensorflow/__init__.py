"""Writes GraphDefs and SavedModels, without TensorFlow.

The export driver has `rules` rewrite the graph into nodes of TensorFlow's own `ops`. `nodes` turns those into NodeDefs,
to which `graphdef` and `savedmodel` add the weights.
"""

from __future__ import annotations

from graphport.errors import raise_all
from graphport.exporter.driver import Target, translate_ops
from graphport.exporter.inputs import unlist_weights
from graphport.exporter.request import Request, Translation
from graphport.exporter.scalars import inline_scalars
from graphport.exporter.tensorflow import graphdef, ops, savedmodel, weights
from graphport.exporter.tensorflow.empty_batches import ensure_output_shapes
from graphport.exporter.tensorflow.model import unfit_ports
from graphport.exporter.tensorflow.registry import EARLY_RULES, LATE_RULES
from graphport.exporter.tensorflow.rules.own import enter_declared_ops
from graphport.ir import Graph
from graphport.ir.rewrite import rewrite
from graphport.ir.rules import load_rules
from graphport.passes import pipelines
from graphport.passes.fusions.formulas import Formulas
from graphport.passes.layout import cancel_transposes

_ELEMENTWISE_OWN_OPS = ("atan2", "erfc", "squaredsubtract", "stop_gradient")

load_rules(f"{__name__}.rules")


def _arrange(graph: Graph) -> None:
    cancel_transposes(graph, _ELEMENTWISE_OWN_OPS)
    weights.rearrange(graph)


TARGET = Target(ops.DOMAIN, "TensorFlow", EARLY_RULES, LATE_RULES, _arrange)


def translate(graph: Graph, request: Request) -> Translation:
    """Turn a graph, which is changed, into something that writes it; or raise everything that is in the way."""
    request.refuse_opset()
    backprop = request.unlowered_ops(graph)
    unlist_weights(graph)
    pipelines.for_translation(graph)
    weights.mark_trainable(graph)
    inline_scalars(graph, keep=weights.is_trainable)
    if any(node.op_type in ("Erf", "erfc") for node in graph.nodes()):
        rewrite(graph, Formulas())  # GELU must be spelled in the one way that TensorFlow's own tools know
    unfit = list(unfit_ports(graph))
    enter_declared_ops()
    faults = translate_ops(graph, TARGET, backprop)
    is_frozen = request.format == "graphdef"
    raise_all([*unfit, *faults, graphdef.oversized(graph) if is_frozen else None])
    ensure_output_shapes(graph)
    return graphdef.build(graph) if is_frozen else savedmodel.build(graph)
