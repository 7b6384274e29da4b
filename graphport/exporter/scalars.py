"""Files keep every ε and √2 as an initializer, where no pass may look at its value."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from graphport.ir import Graph, GraphBuilder, values


def inline_scalars(graph: Graph, keep: Callable[[ir.Value], bool] = lambda weight: False) -> None:
    """Make constants of a prepared graph's weights that have no axes, but for those to `keep`."""
    main = graph.model.graph
    builder = GraphBuilder(graph)
    builder.seek(next(iter(main), None))
    for value in list(main.initializers.values()):
        is_port = value.is_graph_input() or value.is_graph_output()
        if value.const_value is not None and not (value.shape or is_port or keep(value)):
            value.replace_all_uses_with(builder.place(values.holding(value.const_value)))
