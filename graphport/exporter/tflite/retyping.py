"""Running a standard node in another type than its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from graphport.ir import Tensor
from graphport.ir.rewrite import inputs_of, repeat
from graphport.ir.rules import op_set
from graphport.ir.signatures import signature
from graphport.ir.tensor import builder_of

MOVING = op_set("Concat Expand Gather Pad Slice Split Tile Transpose Where")
ORDERING = op_set("Clip Greater GreaterOrEqual Less LessOrEqual Max Min ReduceMax ReduceMin")


def data_inputs(node: ir.Node) -> list[int]:
    """The positions of the inputs that hold data, rather than a condition, indices or sizes."""
    found = signature(node.op_type, builder_of(()).opset)
    if found is None or not node.inputs:
        return []
    variable = found.input_variable(1 if node.op_type == "Where" else 0)
    given = [index for index, value in enumerate(node.inputs) if value is not None]
    return [index for index in given if node.op_type == "Pow" or found.input_variable(index) == variable]


def in_other_type(
    node: ir.Node, positions: Sequence[int], enter: Callable[[Tensor], Tensor], leave: Callable[[Tensor], Tensor]
) -> list[Tensor]:
    """The node's results, with `enter` applied to the inputs at `positions`, and `leave` to what comes of them."""
    inputs = [enter(x) if index in positions else x for index, x in enumerate(inputs_of(node))]
    results = repeat(node, inputs)
    return [y if y.value.dtype == old.dtype else leave(y) for y, old in zip(results, node.outputs)]
