"""What makes a graph run fast, in the order in which it is applied."""

from __future__ import annotations

from graphport.ir import Graph
from graphport.passes.freeze import freeze
from graphport.passes.layout import cancel_transposes


def optimise(graph: Graph) -> None:
    """For a prepared graph. Every weight stays as it is, so the result can be differentiated and trained."""
    cancel_transposes(graph)


def optimise_for_inference(graph: Graph) -> None:
    """For a lowered, analysed graph whose weights will not change again. Runs before `legalize`."""
    optimise(graph)
    freeze(graph)
