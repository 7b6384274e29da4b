"""Decides which engine runs a node. Nothing else does.

A run is native if it is a backward pass that `workload` finds large. Then graphport's own engines take all that they
can, since every visit to onnxruntime costs copies into its layout. Otherwise onnxruntime takes all that it can.
"""

from __future__ import annotations

import enum
from collections.abc import Container

import onnx_ir as ir

from graphport.ir import values
from graphport.ir.own import DOMAIN, own
from graphport.ir.rewrite import attributes_of
from graphport.passes import legalize
from graphport.runtime import direct, fusion
from graphport.runtime.kernels import KERNELS, Kernel


class Engine(enum.Enum):
    ONNXRUNTIME = "one onnxruntime session for many nodes"
    KERNEL = "a row of the kernel table"
    FUSED = "one loop for many elementwise nodes"
    TAPE = "kernel calls for many forward nodes, recorded once and played back"
    NUMPY = "a view, or arithmetic on sizes and indices"
    BYTES = "NumPy, for strings that may not be UTF-8"
    OWN_FUNCTION = "the function that an op without a lowering was declared with"
    CONTROL_FLOW = "an If or a Loop in Python, around a body that onnxruntime cannot run alone"
    REFERENCE = "ONNX's reference implementation"


def engine_for(node: ir.Node, opset: int, native: bool, byte_movers: Container[ir.Node] = ()) -> Engine:
    """For a node of a graph that has been through `pipelines.for_session`."""
    if own_kernel(node) is not None:
        return Engine.KERNEL
    if own(node) is not None:
        return Engine.OWN_FUNCTION
    if node in byte_movers:
        return Engine.BYTES
    if _is_beyond_onnxruntime(node, opset):
        return Engine.CONTROL_FLOW if node.op_type in ("If", "Loop") else Engine.REFERENCE
    if not native or node.domain:
        return Engine.ONNXRUNTIME
    if _has_standard_kernel(node):
        return Engine.KERNEL
    if fusion.is_fusable(node):
        return Engine.FUSED
    return Engine.ONNXRUNTIME if direct.find(node) is None else Engine.NUMPY


def own_kernel(node: ir.Node) -> Kernel | None:
    """The kernel of an own op, if it has one for these types. In a native run, such a node is not lowered."""
    if own(node) is None:
        return None
    dtypes = {value.dtype for value in node.inputs if value is not None}
    floats = {dtype for dtype in dtypes if dtype is not None and dtype.is_floating_point()}
    if floats not in ({ir.DataType.FLOAT}, {ir.DataType.DOUBLE}):
        return None
    return KERNELS.get(node.op_type)


def _is_beyond_onnxruntime(node: ir.Node, opset: int) -> bool:
    if node.domain == DOMAIN or not legalize.runs(node, opset):
        return True
    return any(_is_beyond_onnxruntime(child, opset) for body in values.subgraphs(node) for child in body)


def _has_standard_kernel(node: ir.Node) -> bool:
    kernel = KERNELS.get(node.op_type)
    result, *further = node.outputs
    if kernel is None or result.dtype != ir.DataType.FLOAT or any(map(values.is_used, further)):
        return False
    shapes = [values.shape_of(value) for value in node.inputs if value is not None]
    return None not in shapes and kernel.accepts(*shapes, **attributes_of(node))
