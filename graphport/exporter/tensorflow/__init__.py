"""Writes GraphDefs and SavedModels, without TensorFlow."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from graphport.errors import NoOpNameFound, Unsupported
from graphport.ir import Graph
from graphport.passes.lower import LOWER_ADVICE, backprop_ops


def translate(graph: Graph, format: str, lowering: bool) -> Callable[[Path], None]:
    """Turn a graph, which is changed, into something that writes it; or raise everything that is in the way."""
    if not lowering and (found := backprop_ops(graph)):
        raise NoOpNameFound("tensorflow", found, LOWER_ADVICE)
    raise Unsupported(f"graphport cannot write the format {format!r} yet")
