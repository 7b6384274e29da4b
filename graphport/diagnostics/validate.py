"""`validate`: everything that is in the way of running or exporting a model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from graphport import backend, exporter, formats
from graphport.errors import GraphportError, Problem
from graphport.importer import Source, load
from graphport.ir import Graph
from graphport.ir.proto import to_proto
from graphport.runtime.session import Session


@dataclass(frozen=True)
class Report:
    problems: list[Problem]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


def validate(
    path_or_graph: Source | Graph,
    to: str | None = None,
    *,
    lower: bool = False,
    opset: int | None = None,
    **selection: Any,
) -> Report:
    """Whether the model loads and can be run or, with `to`, saved in that format. It never raises for a bad model.

    This takes the very steps of `load` and `save`, short of writing, so the two cannot disagree. `lower` and `opset`
    are as for `save`, and other keywords as for `load`.
    """
    format = formats.writable(to) if to else None
    try:
        graph = path_or_graph if isinstance(path_or_graph, Graph) else load(path_or_graph, **selection)
        if format:
            exporter.translate(graph, format, lower, opset)
        else:
            _check_runs(graph)
    except GraphportError as error:
        return Report(error.problems)
    return Report([])


def _check_runs(graph: Graph) -> None:
    if graph.analyzed or not backend.loads(*to_proto(graph.copy())):  # which spares reading the weights
        Session(graph, threads=1)
