"""Writes the IR out in any format. Nothing is written unless all of it can be."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from graphport import atomic, destinations, sources
from graphport.errors import naming_file
from graphport.exporter.request import Request, Translation
from graphport.formats import FORMATS
from graphport.ir import Graph, Port
from graphport.ir.graph import require_graph


@dataclass(frozen=True)
class Written:
    """A model's file, with the inputs and outputs as they are in it."""

    path: Path
    inputs: list[Port]
    outputs: list[Port]


def save(
    graph: Graph, path: str | os.PathLike[str], format: str | None = None, lower: bool = False, opset: int | None = None
) -> None:
    """Write a model. `lower` rewrites backprop ops into standard ones; `format` overrides the guess from the path."""
    require_graph(graph)
    export(graph.copy(), atomic.as_path(path), format, lower, opset)


def export(
    graph: Graph, path: Path, format: str | None = None, lower: bool = False, opset: int | None = None
) -> Written:
    """As `save`, for a caller that has no more use for the graph: it is translated in place, which spares a copy."""
    format = destinations.Destinations().model(path, format)
    if format == "savedmodel":
        destinations.spare_saved_model(graph.source, path)
    mapped_files = sources.behind(graph.stored_arrays())
    translation = _translated(graph, Request(format, lower, opset))
    for file in mapped_files:  # translating can take long enough for one to change
        file.require_unchanged()
    translation.write(path)
    if not FORMATS[format].holds_metadata and graph.model.metadata_props:
        _say_what_is_not_kept(graph)
    inputs = _renamed(graph.inputs, translation.input_names)
    outputs = _renamed(graph.outputs, translation.output_names)
    return Written(path, inputs, outputs)


def translate(graph: Graph, format: str, lower: bool = False, opset: int | None = None) -> None:
    """Do all of `save` but the writing, so that `validate` refuses exactly what `save` does."""
    require_graph(graph)
    _translated(graph.copy(), Request(format, lower, opset))


def _translated(graph: Graph, request: Request) -> Translation:
    require_graph(graph)
    with naming_file(graph.source):
        return FORMATS[request.format].load_writer().translate(graph, request)


def _renamed(ports: Sequence[Port], names: Mapping[str, str]) -> list[Port]:
    return [replace(port, name=names.get(port.name, port.name)) for port in ports]


def _say_what_is_not_kept(graph: Graph) -> None:
    from graphport.datasets.labels import labels_of
    from graphport.datasets.reader import Preparation

    log = logging.getLogger("graphport")
    if labels := labels_of(graph):
        log.warning("This format keeps no labels. In order, the classes are %s", ", ".join(labels))
    if normalize := Preparation.of(graph).normalize:
        log.warning("This format does not record --normalize %s; the model needs its images scaled so", normalize)
