"""Writes a graph at the opset that the user asked for."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import onnx

from graphport import backend
from graphport.errors import InvalidInput, Unsupported
from graphport.ir import Graph
from graphport.ir.signatures import NEWEST_OPSET, OPSET, signature
from graphport.passes.prepare import prepare

OLDEST_OPSET = 13


def set_opset(graph: Graph, opset: int | None) -> None:
    """None keeps the graph's own opset, if onnxruntime loads that."""
    if opset is None:
        opset = min(graph.opset, NEWEST_OPSET)
    elif not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise InvalidInput(f"The opset must be from {OLDEST_OPSET} to {NEWEST_OPSET}, not {opset}")
    if opset != graph.opset:
        from graphport.passes.downgrade import move_to_opset

        prepare(graph)
        move_to_opset(graph, opset)
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    # Whoever asks for an old opset has an old runtime, which would refuse a newer IR version.
    graph.model.ir_version = needed if opset < OPSET else max(graph.model.ir_version, needed)


def suit_runtime(graph: Graph) -> None:
    """Take a prepared graph back to an opset at which onnxruntime has its ops. Its random ops, for one, end at 21."""
    if last := _last_opsets(graph):
        from graphport.passes.downgrade import move_to_opset

        with contextlib.suppress(Unsupported):  # then onnxruntime's own refusal names the op
            move_to_opset(graph, min(last.values()))


def stranded(graph: Graph) -> Iterator[Unsupported]:
    """An error for each op that onnxruntime has only at earlier opsets than the graph's."""
    for op_type, last in _last_opsets(graph).items():
        yield Unsupported(f"onnxruntime has no {op_type} after opset {last}; choose an earlier --opset")


def _last_opsets(graph: Graph) -> dict[str, int]:
    op_types = sorted({node.op_type for node in graph.nodes() if not node.domain}) if graph.opset > OPSET else []
    schemas: list[Any] = [found.schema for name in op_types if (found := signature(name, graph.opset))]
    primitive = [(s.name, s.since_version) for s in schemas if not (s.has_function or s.has_context_dependent_function)]
    return {name: since - 1 for name, since in primitive if since > OPSET and backend.lags_behind(name, since)}
