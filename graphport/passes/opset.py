"""Writes a graph at the opset that the user asked for."""

from __future__ import annotations

import onnx

from graphport.ir import Graph
from graphport.passes.prepare import convert_opset


def set_opset(graph: Graph, opset: int | None) -> None:
    if opset is not None and opset != graph.opset:
        convert_opset(graph, opset)
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", graph.opset)])
    graph.model.ir_version = max(graph.model.ir_version, needed)
