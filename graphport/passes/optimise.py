"""What makes a graph run fast, in the order in which it is applied."""

from __future__ import annotations

from graphport.ir import Graph
from graphport.passes.freeze import freeze


def optimise_for_inference(graph: Graph) -> None:
    """For a lowered, analysed graph whose weights will not change again. Runs before `legalize`."""
    freeze(graph)
