"""Dead-code removal, in one backward sweep."""

from __future__ import annotations

import onnx_ir as ir

from graphport.ir import values


def prune(graph: ir.Graph) -> None:
    """Drop the nodes and weights that no output needs, in subgraphs too."""
    dead = []
    for node in reversed(graph):
        if any(map(values.is_used, node.outputs)):
            for subgraph in values.subgraphs(node):
                prune(subgraph)
        else:
            detach(node)
            dead.append(node)
    graph.remove(dead)
    for name, value in list(graph.initializers.items()):
        if not (values.is_used(value) or value.is_graph_input()):
            del graph.initializers[name]


def detach(node: ir.Node) -> None:
    """Make a node, and those nested in it, stop counting as users of their inputs."""
    for index in range(len(node.inputs)):
        node.replace_input_with(index, None)
    for subgraph in values.subgraphs(node):
        for child in subgraph:
            detach(child)
