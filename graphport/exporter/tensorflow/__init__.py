"""Writes GraphDefs and SavedModels, without TensorFlow.

The `driver` has `rules` rewrite the graph into nodes of TensorFlow's own `ops`. `nodes` turns those into NodeDefs, to
which `graphdef` and `savedmodel` add the weights.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import onnx

from graphport.errors import NoOpNameFound, raise_all
from graphport.exporter.tensorflow import graphdef, savedmodel, weights
from graphport.exporter.tensorflow.driver import Driver
from graphport.exporter.tensorflow.model import unfit_ports
from graphport.exporter.tensorflow.nodes import STRUCTURAL
from graphport.exporter.tensorflow.registry import COMPOSITES, PRIMITIVES, is_function
from graphport.ir import Graph
from graphport.ir.own import DOMAIN, own
from graphport.passes.lower import LOWER_ADVICE, backprop_ops, lower
from graphport.passes.pipelines import for_translation


def translate(graph: Graph, format: str, lowering: bool) -> Callable[[Path], None]:
    """Turn a graph, which is changed, into something that writes it; or raise everything that is in the way."""
    backprop = {} if lowering else backprop_ops(graph)
    weights.fix_defaults(graph)
    for_translation(graph)
    weights.mark_trainable(graph)
    lower(graph, keep=lambda node: (declared := own(node)) is not None and declared.tensorflow is not None)
    unfit = list(unfit_ports(graph))
    driver = Driver()
    driver.run(graph)
    oversized = graphdef.oversized(graph) if format == "graphdef" else None
    raise_all([_no_names(backprop, driver.unnamed), *unfit, *driver.faults, oversized])
    return (graphdef if format == "graphdef" else savedmodel).build(graph)


def supported_ops() -> list[str]:
    """The ONNX ops that have a TensorFlow form: by a rule, or by the function with which ONNX defines them."""
    functions = {schema.name for schema in onnx.defs.get_all_schemas() if is_function(schema.name)}
    ruled = {key.rpartition(".")[2] for key in (*COMPOSITES, *PRIMITIVES) if not key.startswith(DOMAIN)}
    return sorted(ruled | STRUCTURAL | functions)


def _no_names(backprop: dict[str, list[str]], others: dict[str, list[str]]) -> NoOpNameFound | None:
    advice = [LOWER_ADVICE] if backprop else []
    if others:
        advice.append(
            f"graphport has no TensorFlow form for {', '.join(sorted(others))}; --inputs and --outputs can cut it off."
        )
    return NoOpNameFound("tensorflow", backprop | others, " ".join(advice)) if advice else None
