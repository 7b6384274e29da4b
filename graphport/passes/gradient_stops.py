"""ONNX has no StopGradient, so a file holds it as an Identity with a note.

The note is the node's doc string, which every IR version has and ONNX's version converter keeps.
"""

from __future__ import annotations

import onnx_ir as ir

from graphport.ir import Graph
from graphport.ir.own import DOMAIN

_OWN_OP = "stop_gradient"
_NOTE = "graphport: stop_gradient"


def is_stop(node: ir.Node) -> bool:
    return node.domain == DOMAIN and node.op_type == _OWN_OP


def write_stops(graph: Graph) -> None:
    """Spell each stop in standard ONNX. Passes drop an Identity, so this comes after them."""
    for node in filter(is_stop, graph.nodes()):
        node.domain = ""
        node.op_type = "Identity"
        node.doc_string = _NOTE


def read_stops(graph: Graph) -> None:
    """The inverse of `write_stops`."""
    for node in graph.nodes():
        if node.op_type == "Identity" and node.doc_string == _NOTE:
            node.domain = DOMAIN
            node.op_type = _OWN_OP
            node.doc_string = None
            graph.model.opset_imports.setdefault(DOMAIN, 1)
