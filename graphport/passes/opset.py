"""Writes a graph at the opset that the user asked for."""

from __future__ import annotations

import onnx

from graphport.errors import InvalidInput
from graphport.ir import Graph
from graphport.ir.signatures import NEWEST_OPSET, OPSET
from graphport.passes.prepare import prepare

OLDEST_OPSET = 13


def set_opset(graph: Graph, opset: int | None) -> None:
    """None keeps the graph's own opset, if onnxruntime loads that."""
    if opset is None:
        opset = min(graph.opset, NEWEST_OPSET)
    elif not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise InvalidInput(f"The opset must be from {OLDEST_OPSET} to {NEWEST_OPSET}, not {opset}")
    if opset != graph.opset:
        from graphport.passes.downgrade import move_to_opset

        prepare(graph)
        move_to_opset(graph, opset)
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    # Whoever asks for an old opset has an old runtime, which would refuse a newer IR version.
    graph.model.ir_version = needed if opset < OPSET else max(graph.model.ir_version, needed)
