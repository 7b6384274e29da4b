"""The IR: an `onnx_ir` graph of standard ops plus our own, and the vocabulary in which rules build it."""

from graphport.ir.builder import GraphBuilder, weight
from graphport.ir.control import Iteration, cond, loop
from graphport.ir.dims import Dim, Shape
from graphport.ir.functions import (
    along_channels,
    any_of,
    arange,
    channels_first,
    channels_last,
    concat,
    full,
    ones_like,
    rank_of,
    stack,
    where,
    widened,
    zero,
    zeros,
    zeros_like,
)
from graphport.ir.graph import Graph, Port
from graphport.ir.own import native_op, opaque, own_op
from graphport.ir.tensor import Tensor, constant, op, vector
from graphport.ir.values import Array

__all__ = [
    "Array",
    "Dim",
    "Graph",
    "GraphBuilder",
    "Iteration",
    "Port",
    "Shape",
    "Tensor",
    "along_channels",
    "any_of",
    "arange",
    "channels_first",
    "channels_last",
    "concat",
    "cond",
    "constant",
    "full",
    "loop",
    "native_op",
    "ones_like",
    "op",
    "opaque",
    "own_op",
    "rank_of",
    "stack",
    "vector",
    "weight",
    "where",
    "widened",
    "zero",
    "zeros",
    "zeros_like",
]
