"""The lowest version of an operator that has the features that a node uses. A runtime too old for one says so."""

from __future__ import annotations

import onnx_ir as ir

from graphport.exporter.tflite.int8 import levels_of
from graphport.exporter.tflite.ops import options_of
from graphport.ir.rules import op_set

_INT8 = ir.DataType.INT8
_INT64 = ir.DataType.INT64
_BOOL = ir.DataType.BOOL

_FIRST = {"BROADCAST_TO": 2}
# By operator, the version that brought each type of data. Any other operator took int8 with its version 2.
_BY_TYPE = {
    "ADD": {_INT8: 2, _INT64: 4},
    "BROADCAST_TO": {_INT8: 3},
    "CAST": {_INT8: 1, ir.DataType.UINT32: 2, ir.DataType.UINT16: 4, ir.DataType.FLOAT16: 5, ir.DataType.DOUBLE: 5},
    "CONV_2D": {_INT8: 3},
    "DEPTHWISE_CONV_2D": {_INT8: 3},
    "DEQUANTIZE": {_INT8: 2, ir.DataType.FLOAT16: 3},
    "FILL": {_BOOL: 2},
    "FULLY_CONNECTED": {_INT8: 4},
    "GATHER": {_INT8: 2, _BOOL: 3},
    "MUL": {_INT8: 2, _INT64: 5},
    "RANGE": {_INT64: 2},
    "SIGN": {ir.DataType.INT32: 2},
    "STRIDED_SLICE": {_INT8: 2, _BOOL: 3},
    "SUB": {_INT8: 2, _INT64: 4},
    "TRANSPOSE": {_INT8: 2, _BOOL: 3},
}
_ALWAYS_TOOK_INT8 = op_set(
    "BITCAST BITWISE_XOR EXPAND_DIMS HARD_SWISH IF LEAKY_RELU QUANTIZE RESHAPE RIGHT_SHIFT SHAPE SQUEEZE WHILE"
)
_OF_FIVE_AXES = {
    "DIV": 2,
    "MAXIMUM": 4,
    "MINIMUM": 4,
    "PAD": 4,
    "PADV2": 4,
    "STRIDED_SLICE": 4,
    "SUB": 3,
    "TRANSPOSE": 4,
}


def version_of(node: ir.Node) -> int:
    tensors = [value for value in (*node.inputs, *node.outputs) if value is not None]
    by_type = {} if node.op_type in _ALWAYS_TOOK_INT8 else _BY_TYPE.get(node.op_type, {_INT8: 2})
    needed = [_FIRST.get(node.op_type, 1), _by_options(node)]
    needed += [by_type.get(value.dtype, 1) for value in tensors if value.dtype is not None]
    if any(len(value.shape or ()) > 4 for value in tensors):
        needed.append(_OF_FIVE_AXES.get(node.op_type, 1))
    return max(needed)


def _by_options(node: ir.Node) -> int:
    options = options_of(node)
    match node.op_type:
        case "CONV_2D" if _shape(node, 0)[-1] != _shape(node, 1)[-1]:  # in groups
            return 6
        case "DEPTHWISE_CONV_2D" if options["dilation_h_factor"] > 1 or options["dilation_w_factor"] > 1:
            return 2
        case "DEQUANTIZE" if _is_per_channel(node, 0):
            return 5
        case "FULLY_CONNECTED" if "asymmetric_quantize_inputs" in options:
            return 12 if _is_per_channel(node, 1) else 9
        case "FULLY_CONNECTED" if options["keep_num_dims"]:
            return 5
        case "RESIZE_BILINEAR" if options["half_pixel_centers"]:
            return 3
        case "TRANSPOSE_CONV":
            return 4 if "fused_activation_function" in options else 3
    return 1


def _shape(node: ir.Node, index: int) -> ir.Shape:
    value = node.inputs[index]
    assert value is not None
    assert value.shape is not None
    return value.shape


def _is_per_channel(node: ir.Node, index: int) -> bool:
    value = node.inputs[index]
    levels = None if value is None else levels_of(value)
    return levels is not None and len(levels.scales) > 1
