"""ONNX has no StopGradient or PreventGradient, so a file holds each as an Identity with a note.

The note is the node's doc string, which every IR version has and ONNX's version converter keeps.
"""

from __future__ import annotations

import onnx_ir as ir

from graphport.ir import Graph
from graphport.ir.own import DOMAIN

_NOTES = {op_type: f"graphport: {op_type}" for op_type in ("stop_gradient", "prevent_gradient")}
_OWN_OPS = {note: op_type for op_type, note in _NOTES.items()}


def is_stop(node: ir.Node) -> bool:
    return node.domain == DOMAIN and node.op_type in _NOTES


def write_stops(graph: Graph) -> None:
    """Spell each stop in standard ONNX. Passes drop an Identity, so this comes after them."""
    for node in filter(is_stop, graph.nodes()):
        node.doc_string = _NOTES[node.op_type]
        node.domain = ""
        node.op_type = "Identity"


def read_stops(graph: Graph) -> None:
    """The inverse of `write_stops`."""
    for node in graph.nodes():
        if node.op_type == "Identity" and node.doc_string in _OWN_OPS:
            node.domain = DOMAIN
            node.op_type = _OWN_OPS[node.doc_string]
            node.doc_string = None
            graph.model.opset_imports.setdefault(DOMAIN, 1)
