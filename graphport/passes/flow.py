"""Follows a result forward, to see whether a slight fault in it can grow into a large one."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import onnx_ir as ir

from graphport.ir import values
from graphport.ir.rules import op_set
from graphport.ir.shapes import COPYING
from graphport.passes.patterns import small_constant

UseTest = Callable[[ir.Node, int], bool]  # of a node, and the position at which it reads the value

MOVING = COPYING | op_set(
    "Cast CastLike Concat ConcatFromSequence Dropout Pad ScatterElements ScatterND SequenceAt SequenceConstruct "
    "SequenceInsert TopK Trilu Where"
)
# The ops through which a number near 0, or near the end of a domain, can stay so.
ARITHMETIC = MOVING | op_set(
    "Abs Add AveragePool Clip CumProd CumSum Div GlobalAveragePool GlobalMaxPool Max MaxPool Mean Min Mul Neg Pow "
    "ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Sub Sum"
)
_STEEP = op_set("Acos Acosh Asin Atanh Log ReduceLogSum Reciprocal Sqrt")

_FARTHEST = 300  # values; what spreads further is taken to matter, so that the search stays linear


def reaches(start: ir.Value, magnifies: UseTest, carries: UseTest) -> bool:
    """Whether `start` comes to a use that `magnifies` the fault, by way of uses that each carry it."""
    seen = {start}
    pending = [start]
    while pending:
        value = pending.pop()
        following = list(_across_subgraphs(value))
        for node, position in value.uses():
            if magnifies(node, position):
                return True
            if carries(node, position):
                following += node.outputs
        for result in following:
            if result not in seen and (result.dtype is None or result.dtype.is_floating_point()):
                seen.add(result)
                pending.append(result)
        if len(seen) > _FARTHEST:
            return True
    return False


def is_steep(node: ir.Node, position: int) -> bool:
    """Whether the op's slope for this input is unbounded at the ends of its domain."""
    if node.op_type == "Pow" and position == 0:
        exponent = small_constant(node.inputs[1])
        return exponent is None or bool(((exponent < 1) | (exponent % 1 != 0)).any())
    return node.op_type in _STEEP or (node.op_type, position) in (("Div", 1), ("LpNormalization", 0))


def _across_subgraphs(value: ir.Value) -> Iterator[ir.Value]:
    """Every value that this one may become as it enters or leaves a branch or a loop."""
    for node, _ in value.uses():
        for body in values.subgraphs(node):
            yield from body.inputs
    owner = value.graph.meta.get("owner") if value.is_graph_output() and value.graph is not None else None
    if owner is not None and value.graph is not None:
        yield from value.graph.inputs
        yield from owner.outputs


def link_subgraphs(main: ir.Graph) -> None:
    """Note in each subgraph the node that holds it, which `onnx_ir` does not."""
    for graph in values.graphs_in(main):
        for node in graph:
            for body in values.subgraphs(node):
                body.meta["owner"] = node
