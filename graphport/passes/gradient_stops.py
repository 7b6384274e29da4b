"""ONNX has no ops that change only a gradient, such as StopGradient, so a file holds each as a plain op with a note.

The note is the node's doc string, which every IR version has and ONNX's version converter keeps.
"""

from __future__ import annotations

import onnx_ir as ir

from graphport.ir import Graph
from graphport.ir.own import DOMAIN

_WRITTEN_AS = {"stop_gradient": "Identity", "prevent_gradient": "Identity", "floor_through": "Floor"}
_NOTES = {op_type: f"graphport: {op_type}" for op_type in _WRITTEN_AS}
_OWN_OPS = {note: op_type for op_type, note in _NOTES.items()}


def is_stop(node: ir.Node) -> bool:
    return node.domain == DOMAIN and node.op_type in _NOTES


def write_stops(graph: Graph) -> None:
    """Spell each stop in standard ONNX. Passes drop an Identity, so this comes after them."""
    for node in filter(is_stop, graph.nodes()):
        node.doc_string = _NOTES[node.op_type]
        node.domain = ""
        node.op_type = _WRITTEN_AS[node.op_type]


def read_stops(graph: Graph) -> None:
    """The inverse of `write_stops`."""
    for node in graph.nodes():
        if node.doc_string in _OWN_OPS and node.op_type == _WRITTEN_AS[_OWN_OPS[node.doc_string]]:
            node.domain = DOMAIN
            node.op_type = _OWN_OPS[node.doc_string]
            node.doc_string = None
            graph.model.opset_imports.setdefault(DOMAIN, 1)
