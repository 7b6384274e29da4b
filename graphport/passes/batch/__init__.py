"""Frees a batch size that was fixed when a model was exported.

A size of 1 in a Reshape does not say whether it is the batch, so `rebuild` has to guess. `trial` then runs both models,
and the result stands only if every example gets what it got before.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from graphport.errors import GraphportError, Unsupported
from graphport.ir import Graph, dims
from graphport.ir.names import resolve
from graphport.passes.batch.rebuild import Batch, rebuild
from graphport.passes.batch.trial import require_same_results
from graphport.passes.prepare import prepared


def free_batch(graph: Graph, shapes: Mapping[str, Sequence[int | str | None]]) -> Graph:
    """The graph with the sizes that are fixed in it and open in `shapes` made open; itself, if there are none."""
    batch = _wanted(graph, shapes)
    if batch is None:
        return graph
    fixed = prepared(graph)
    free = fixed.copy()
    try:
        rebuild(free, batch)
        require_same_results(fixed, free, batch)
    except GraphportError as error:
        problem = error.problems[0]
        others = [port.name for port in graph.inputs if port.name not in batch.axes]
        advice = f" If {others[0]!r} has a batch too, give it a --shape as well." if others else ""
        name, axis = next(iter(batch.axes.items()))
        refusal = f"Axis {axis} of {name!r} cannot be freed as the batch, which is the only fixed size that can be"
        message = f"{refusal}: {problem.message.rstrip('.')}.{advice}"
        raise Unsupported(message, op=problem.op, node=problem.node) from None
    return free


def _wanted(graph: Graph, shapes: Mapping[str, Sequence[int | str | None]]) -> Batch | None:
    ports = {port.name: port for port in graph.inputs}
    axes: dict[str, int] = {}
    sizes = set()
    name = "batch"
    for typed, asked in shapes.items():
        if typed not in ports and f"{typed}:0" not in ports:  # an input with a default, or one by its node's name
            continue
        port = ports[resolve(typed, ports)]
        for axis, (size, wish) in enumerate(zip(port.shape or (), asked)):
            if not isinstance(size, int) or size < 0 or isinstance(wish, int):
                continue
            sizes.add(size)
            name = wish or name
            if axes.setdefault(port.name, axis) != axis or len(sizes) > 1 or size == 0:
                raise Unsupported(
                    f"{port.name!r} has the shape {dims.show(port.shape)}, and of a model's fixed sizes only the batch "
                    f"size can be freed; {dims.show(asked)} asks for more"
                )
    return Batch(name, sizes.pop(), axes) if axes else None
