"""Inputs that have a default value."""

from __future__ import annotations

import onnx_ir as ir

from graphport.ir import Graph, values


def unlist_weights(graph: Graph) -> None:
    """Older exporters list every weight as an input. In such a file, an input with a default is only a weight."""
    main = graph.model.graph
    weights = [value for value in main.initializers.values() if values.is_weight(value)]
    lists_all = all(value.is_graph_input() for value in weights)
    if graph.origin == "onnx" and lists_all and any(map(_has_matrix_shape, weights)):
        required = [value for value in main.inputs if not value.is_initializer()]
        main.inputs.clear()
        main.inputs.extend(required)


def _has_matrix_shape(weight: ir.Value) -> bool:
    return weight.const_value is not None and len(weight.const_value.shape) > 1


def signatures(graph: Graph) -> dict[str, list[ir.Value]]:
    """The inputs of each signature, for the formats whose callers must feed all that a signature lists.

    The default one is called as the source is: ONNX's callers leave optional inputs out, and others' feed them.
    """
    inputs = list(graph.model.graph.inputs)
    required = [value for value in inputs if not value.is_initializer()]
    if len(required) == len(inputs):
        return {"serving_default": inputs}
    if graph.origin == "onnx" and required:
        return {"serving_default": required, "all_inputs": inputs}
    return {"serving_default": inputs, "required_inputs": required}
