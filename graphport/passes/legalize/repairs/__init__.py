"""Nodes that onnxruntime accepts and then gets wrong: how to tell each, and what to use instead."""

from graphport.passes.legalize.repairs import floats, images, indexing, integers, quantized, recurrent, windows  # noqa: F401
from graphport.passes.legalize.repairs.registry import Repair, repair_of

__all__ = ["Repair", "repair_of"]
