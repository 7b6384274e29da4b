"""Writes the IR out in any format. Nothing is written unless all of it can be."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path

from graphport import formats
from graphport.errors import InvalidInput, naming_file
from graphport.exporter import gport, onnx
from graphport.ir import Graph
from graphport.ir.graph import require_graph
from graphport.passes.lower import lower as lower_in_place
from graphport.passes.opset import set_opset

Writer = Callable[[Path], None]


def save(
    graph: Graph, path: str | os.PathLike[str], format: str | None = None, lower: bool = False, opset: int | None = None
) -> None:
    """Write a model. `lower` rewrites backprop ops into standard ones; `format` overrides the guess from the path."""
    translate(graph, formats.to_write(Path(path), format), lower, opset)(Path(path))


def translate(graph: Graph, format: str, lower: bool = False, opset: int | None = None) -> Writer:
    """Do all of `save` but the writing, so that `validate` refuses exactly what `save` does."""
    require_graph(graph)
    with naming_file(graph.source):
        graph = graph.copy()
        if format == "onnx":
            return onnx.translate(graph, lower, opset).write
        if format == "gport":
            if lower:
                lower_in_place(graph)
            if opset is not None:
                set_opset(graph, opset)
            return functools.partial(gport.write, graph)
        if opset is not None:
            raise InvalidInput("Only ONNX has opsets")
        from graphport.exporter import tensorflow

        return tensorflow.translate(graph, format, lower)
