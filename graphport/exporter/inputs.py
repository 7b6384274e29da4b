"""Inputs that have a default value."""

from __future__ import annotations

import onnx_ir as ir

from graphport.ir import Graph, values


def unlist_weights(graph: Graph) -> None:
    """Older exporters list every weight as an input. In such a file, an input with a default is only a weight."""
    main = graph.model.graph
    weights = [value for value in main.initializers.values() if values.is_weight(value)]
    lists_all = all(value.is_graph_input() for value in weights)
    if graph.verbatim and lists_all and any(map(_has_matrix_shape, weights)):
        required = [value for value in main.inputs if not value.is_initializer()]
        main.inputs.clear()
        main.inputs.extend(required)


def _has_matrix_shape(weight: ir.Value) -> bool:
    return weight.const_value is not None and len(weight.const_value.shape) > 1


def signatures(graph: Graph) -> dict[str, list[ir.Value]]:
    """The inputs of each signature, for the formats whose callers must feed all that a signature lists.

    The default one is called as the source is, so it lists an optional input only if the source's signature does.
    """
    inputs = list(graph.model.graph.inputs)
    required = [value for value in inputs if not value.is_initializer()]
    usual = [value for value in inputs if value in required or values.IN_SIGNATURE in value.metadata_props]
    found = {"serving_default": usual or inputs}
    if len(found["serving_default"]) < len(inputs):
        found["all_inputs"] = inputs
    if len(found["serving_default"]) > len(required):
        found["required_inputs"] = required
    return found
