"""`extend`: builds on a loaded model, as when it needs a new head."""

from __future__ import annotations

from graphport.autodiff import differentiable_copy
from graphport.errors import naming_file
from graphport.ir import Graph, GraphBuilder


def extend(graph: Graph) -> GraphBuilder:
    """A builder that goes on with a copy of the model. Its `tensor(name)` gives any of the model's tensors."""
    with naming_file(graph.source):
        return GraphBuilder(differentiable_copy(graph))
