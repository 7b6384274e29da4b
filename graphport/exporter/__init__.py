"""Writes the IR out in any format. Nothing is written unless all of it can be."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path

from graphport import atomic, destinations
from graphport.errors import InvalidInput, naming_file
from graphport.exporter import gport, onnx
from graphport.ir import Graph
from graphport.ir.graph import require_graph
from graphport.passes.lower import lower_keeping_stops
from graphport.passes.opset import set_opset

Writer = Callable[[Path], None]


def save(
    graph: Graph, path: str | os.PathLike[str], format: str | None = None, lower: bool = False, opset: int | None = None
) -> None:
    """Write a model. `lower` rewrites backprop ops into standard ones; `format` overrides the guess from the path."""
    require_graph(graph)
    path = atomic.as_path(path)
    format = destinations.Destinations().model(path, format)
    if format == "savedmodel":
        destinations.spare_saved_model(graph.source, path)
    write = translate(graph, format, lower, opset)
    require_graph(graph)  # translating can take long enough for a mapped file to change
    write(path)


def translate(graph: Graph, format: str, lower: bool = False, opset: int | None = None) -> Writer:
    """Do all of `save` but the writing, so that `validate` refuses exactly what `save` does."""
    require_graph(graph)
    with naming_file(graph.source):
        graph = graph.copy()
        if format == "onnx":
            return onnx.translate(graph, lower, opset).write
        if format == "gport":
            if lower:
                lower_keeping_stops(graph)
            if opset is not None:
                set_opset(graph, opset)
            return functools.partial(gport.write, graph)
        if opset is not None:
            raise InvalidInput("Only ONNX has opsets")
        from graphport.exporter import tensorflow

        return tensorflow.translate(graph, format, lower)
