"""Convolutions, pools and LRN that onnxruntime refuses or miscomputes for their attributes, whatever their types."""

from __future__ import annotations

import onnx_ir as ir

from graphport.ir import Shape, values
from graphport.ir.rewrite import Results, attributes_of, call, inputs_of
from graphport.ir.tensor import emit
from graphport.maths.pooling import pooling_window
from graphport.passes.legalize.repairs.registry import Repair, add_repair, input_of
from graphport.passes.legalize.rules import RULES

_POOLS = ("AveragePool", "LpPool", "MaxPool")


def _spelled_out(node: ir.Node) -> Results | None:
    return call(RULES[node.op_type], node)


def _ints(node: ir.Node, name: str, default: int, count: int) -> list[int]:
    return list(node.attributes.get_ints(name) or [default] * count)


def _kernel(node: ir.Node) -> Shape:
    weights = input_of(node, 1)
    shape = None if weights is None else values.shape_of(weights)
    return tuple(node.attributes.get_ints("kernel_shape") or (shape or ())[2:])


def _pads_wrongly(node: ir.Node) -> bool:
    """SAME padding goes wrong with a dilation, or with a stride above the kernel's size."""
    if not node.attributes.get_string("auto_pad", "").startswith("SAME"):
        return False
    kernel = _kernel(node)
    for size, stride in zip(kernel, _ints(node, "strides", 1, len(kernel))):
        if stride > 1 and (isinstance(size, str) or stride > size):
            return True
    return max(_ints(node, "dilations", 1, 1)) > 1


def may_drop_a_window(node: ir.Node) -> bool:
    """Whether `ceil_mode` can add a window that starts beyond the input. Before opset 22, inference counts it."""
    if node.op_type not in _POOLS or not node.attributes.get_int("ceil_mode"):
        return False
    if node.attributes.get_string("auto_pad", "NOTSET") != "NOTSET":
        return False
    kernel = _ints(node, "kernel_shape", 1, 0)
    strides = _ints(node, "strides", 1, len(kernel))
    ends = _ints(node, "pads", 0, 2 * len(kernel))[len(kernel) :]
    return any(end + stride > size for size, stride, end in zip(kernel, strides, ends))


def with_plain_padding(node: ir.Node) -> Results | None:
    """The same op, with what `ceil_mode` adds as further padding."""
    attributes = attributes_of(node)
    if attributes.get("count_include_pad"):
        return _spelled_out(node)
    (x,) = inputs_of(node)
    window = pooling_window(x, attributes["kernel_shape"], **attributes)
    attributes |= {"pads": window.pads, "ceil_mode": None}
    return list(emit(node.op_type, x, outputs=len(node.outputs), **attributes))


def _is_awkward_pool(node: ir.Node) -> bool:
    if _pads_wrongly(node):
        return True
    kernel = _ints(node, "kernel_shape", 1, 0)
    overhangs = any(pad >= size for pad, size in zip(_ints(node, "pads", 0, 0), kernel * 2))
    return len(node.outputs) == 1 and (overhangs or len(kernel) > 3)


def _pads_beyond_its_stride(node: ir.Node) -> bool:
    extras = _ints(node, "output_padding", 0, 0)
    return any(extra >= stride for extra, stride in zip(extras, _ints(node, "strides", 1, len(extras))))


add_repair(Repair("padding", _pads_wrongly, _spelled_out), "Conv")
add_repair(Repair("padding", _pads_beyond_its_stride, _spelled_out), "ConvTranspose")
add_repair(Repair("ceil_mode", may_drop_a_window, with_plain_padding), *_POOLS)
add_repair(Repair("padding", _is_awkward_pool, _spelled_out), *_POOLS)
# Its sliding sum gives NaN after one large value.
add_repair(Repair("lrn", lambda node: True, _spelled_out), "LRN")
