"""Frees the weights of a graph that is dropped.

Nodes and values refer to each other, so only the cycle collector frees them, and the weights that they hold. It goes by
the number of objects and not by their size: a process that reloads a model would keep dozens of dead copies.
"""

from __future__ import annotations

import gc
from collections.abc import Iterable

import onnx_ir as ir

from graphport import startup

_WORTH_COLLECTING = 16 << 20  # bytes

_uncollected = 0  # bytes of weights that have been seen since the last collector was handed out


class Collector:
    """Runs the cycle collector when it is dropped. Its owner must let go of its graphs first."""

    # No Python code runs here, or it would swallow the exception of a signal that came during the collection.
    __del__ = staticmethod(gc.collect)


def collector_for(tensors: Iterable[ir.TensorProtocol]) -> Collector | None:
    """Small models share one collection among many of them."""
    global _uncollected
    _uncollected += sum(tensor.nbytes for tensor in tensors if tensor.dtype != ir.DataType.STRING)
    if _uncollected < _WORTH_COLLECTING or startup.is_command:
        return None
    _uncollected = 0
    return Collector()
