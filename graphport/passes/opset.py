"""Chooses a graph's opset and IR version: those that the user asked for, or those that the most runtimes take."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import onnx

from graphport import backend
from graphport.errors import InvalidInput, Unsupported
from graphport.ir import Graph
from graphport.ir.signatures import NEWEST_OPSET, OPSET, has_function, signature
from graphport.passes.downgrade import move_to_opset
from graphport.passes.prepare import inline_functions, prepare

OLDEST_OPSET = 13


def set_opset(graph: Graph, opset: int | None) -> None:
    """None keeps the graph's own opset, if onnxruntime loads that."""
    if opset is None:
        opset = min(graph.opset, NEWEST_OPSET)
    elif not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise InvalidInput(f"The opset must be from {OLDEST_OPSET} to {NEWEST_OPSET}, not {opset}")
    if opset != graph.opset:
        prepare(graph)
        move_to_opset(graph, opset)
    lower_ir_version(graph)


def lower_ir_version(graph: Graph) -> None:
    """Runtimes refuse an IR version that is newer than they are, so state the lowest that has the graph's opsets."""
    inline_functions(graph)  # those came late, and their overloads later still
    opsets = [onnx.helper.make_opsetid(*entry) for entry in graph.model.opset_imports.items()]
    needed = onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True)
    graph.model.ir_version = max(needed, 4)  # before that, every weight had to be an input


def prefer_default_opset(graph: Graph) -> None:
    """Take a prepared graph down to the default opset, which older runtimes load, if all of it can be said there."""
    if graph.opset > OPSET:
        attempt = graph.copy()
        with contextlib.suppress(Unsupported):
            move_to_opset(attempt, OPSET)
            graph.model = attempt.model


def suit_runtime(graph: Graph) -> None:
    """Take a prepared graph back to an opset at which onnxruntime has its ops. Its random ops, for one, end at 21."""
    last = _last_opsets(graph)
    if last:
        with contextlib.suppress(Unsupported):  # then onnxruntime's own refusal names the op
            move_to_opset(graph, min(last.values()))


def stranded(graph: Graph) -> Iterator[Unsupported]:
    """An error for each op that onnxruntime has only at earlier opsets than the graph's."""
    for op_type, last in _last_opsets(graph).items():
        yield Unsupported(f"onnxruntime has no {op_type} after opset {last}; choose an earlier --opset")


def _last_opsets(graph: Graph) -> dict[str, int]:
    if graph.opset <= OPSET:
        return {}
    last = {}
    for op_type in sorted({node.op_type for node in graph.nodes() if not node.domain}):
        found = signature(op_type, graph.opset)
        if found is None or has_function(found.schema):
            continue
        since = found.schema.since_version
        if since > OPSET and backend.lags_behind(op_type, since):
            last[op_type] = since - 1
    return last
