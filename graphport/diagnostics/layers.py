"""Which layers of a lossy model add the most error."""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx_ir as ir

from graphport.diagnostics.divergence import Trace, layouts
from graphport.ir import Graph, values
from graphport.ir.rules import op_set
from graphport.measures import relative_error

_SHOWN = 5
_QUANTIZED = op_set("DequantizeLinear MatMulInteger MatMulNBits ConvInteger DynamicQuantizeMatMul")
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


@dataclass(frozen=True)
class LayerError:
    """A node of the first model, with the relative RMS errors of what it reads and what it gives."""

    node: str
    op: str
    before: float
    after: float


def is_lossy(graph: Graph) -> bool:
    has_halves = any(value.dtype in _HALVES for value in graph.model.graph.initializers.values())
    return has_halves or any(node.op_type in _QUANTIZED for node in graph.nodes())


def worst_layers(graph: Graph, expected: Trace, actual: Trace) -> list[LayerError]:
    """Among the nodes whose outputs have namesakes in the other model. Any other node passes its inputs' error on."""
    errors: dict[ir.Value, float] = {}
    layers = []
    for node in graph.model.graph:
        before = max((errors.get(value, 0.0) for value in values.reads(node)), default=0.0)
        for value in node.outputs:
            after = _error(str(value.name), expected, actual)
            errors[value] = before if after is None else after
            if after is not None and before < after < math.inf:
                layers.append(LayerError(str(node.name or value.name), node.op_type, before, after))
    layers.sort(key=lambda layer: layer.before**2 - layer.after**2)  # independent errors add as squares
    return layers[:_SHOWN]


def _error(name: str, expected: Trace, actual: Trace) -> float | None:
    if name not in expected or name not in actual:
        return None
    if not (values.is_float(expected[name].dtype) and values.is_float(actual[name].dtype)):
        return None
    views = [view for view in layouts(expected[name], actual[name]) if view.shape == actual[name].shape]
    return min((relative_error(view, actual[name]) for view in views), default=None)
