"""Turns what no input can change into initializers."""

from __future__ import annotations

from graphport.ir import Graph, values


def freeze(graph: Graph) -> None:
    for body in values.graphs_in(graph.model.graph):
        for node in [node for node in body if node.op_type == "Constant" and not node.outputs[0].is_graph_output()]:
            old = node.outputs[0]
            assert old.const_value is not None
            new = values.holding(old.const_value, old.name)
            old.replace_all_uses_with(new)
            body.remove(node)
            body.register_initializer(new)
