"""Writes the IR out in any format. Nothing is written unless all of it can be."""

from __future__ import annotations

import logging
import os

from graphport import atomic, destinations
from graphport.errors import naming_file
from graphport.exporter.request import Request, Writer
from graphport.formats import FORMATS
from graphport.ir import Graph
from graphport.ir.graph import require_graph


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
    if not FORMATS[format].holds_metadata and graph.model.metadata_props:
        _say_what_is_not_kept(graph)


def _say_what_is_not_kept(graph: Graph) -> None:
    from graphport.datasets.labels import labels_of
    from graphport.datasets.reader import Preparation

    log = logging.getLogger("graphport")
    if labels := labels_of(graph):
        log.warning("This format keeps no labels. In order, the classes are %s", ", ".join(labels))
    if normalize := Preparation.of(graph).normalize:
        log.warning("This format does not record --normalize %s; the model needs its images scaled so", normalize)


def translate(graph: Graph, format: str, lower: bool = False, opset: int | None = None) -> Writer:
    """Do all of `save` but the writing, so that `validate` refuses exactly what `save` does."""
    require_graph(graph)
    with naming_file(graph.source):
        writer: Writer = FORMATS[format].load_writer().translate(graph.copy(), Request(format, lower, opset))
        return writer
