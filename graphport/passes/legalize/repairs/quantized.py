"""8-bit products.

On x86 without VNNI, onnxruntime multiplies uint8 by int8 with an instruction that adds pairs of products in 16 bits,
and saturates. Weights within ±64 are safe, and so is uint8 by uint8, which the same numbers become when they and their
zero point move up by 128.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from graphport.ir import Tensor, dims, full, op, values
from graphport.ir.rewrite import inputs_of, repeat
from graphport.ir.tensor import builder_of
from graphport.passes.integers import unsigned
from graphport.passes.legalize.repairs.registry import Repair, add_repair, input_of, repairs
from graphport.passes.patterns import small_constant

SAFE_WEIGHT = 64  # 2 · 255 · 64 < 2¹⁵

# For each op, onnxruntime's own too: the positions of its weights, each with that of its zero point.
_WEIGHTS = {
    "ConvInteger": {1: 3},
    "DequantizeLinear": {0: 2},
    "DynamicQuantizeLSTM": {1: 9, 2: 11},
    "DynamicQuantizeMatMul": {1: 3},
    "MatMulInteger": {1: 3},
    "MatMulIntegerToFloat": {1: 5},
    "QAttention": {1: 7},
    "QGemm": {3: 5},
    "QLinearConv": {3: 5},
    "QLinearMatMul": {3: 5},
}
_NARROW = (ir.DataType.INT2, ir.DataType.INT4, ir.DataType.UINT2, ir.DataType.UINT4)
_PRODUCTS = ("Conv", "Gemm", "MatMul")
_MOVERS = ("MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")  # which its optimizer quantizes


def _may_saturate(node: ir.Node) -> bool:
    weights = [input_of(node, position) for position in _WEIGHTS[node.op_type]]
    if not all(w is not None and w.dtype == ir.DataType.INT8 for w in weights):
        return False
    if node.op_type == "DequantizeLinear":
        is_exposed = _enters_a_fused_product(node.outputs[0])
    else:
        data = node.inputs[0]
        is_exposed = data is not None and data.dtype != ir.DataType.INT8 and not _is_depthwise(node, weights[0])
    return is_exposed and any(map(_is_large, weights))


def _enters_a_fused_product(w: ir.Value) -> bool:
    """Its optimizer makes one integer op of a product and the DequantizeLinear nodes before it."""
    for user, position in w.uses():
        if user.op_type in _MOVERS and position == 0 and _enters_a_fused_product(user.outputs[0]):
            return True
        is_weight = user.op_type in _PRODUCTS and position == 1
        if is_weight and _is_dequantized(user.inputs[0]) and not _is_depthwise(user, w):
            return True
    return False


def _is_dequantized(x: ir.Value | None) -> bool:
    node = None if x is None else x.producer()
    while node is not None and node.op_type in _MOVERS and node.inputs[0] is not None:
        node = node.inputs[0].producer()
    return node is not None and node.op_type == "DequantizeLinear"


def _is_depthwise(node: ir.Node, w: ir.Value | None) -> bool:
    """Those kernels widen to 16 bits before they multiply."""
    groups = node.attributes.get_int("group", 1)
    shape = None if w is None else values.shape_of(w)
    return node.op_type != "ConvInteger" and groups > 1 and shape is not None and shape[:2] == (groups, 1)


def _is_large(w: ir.Value | None) -> bool:
    source = None if w is None else w.producer()
    if source is not None and source.op_type == "Cast" and source.inputs[0] and source.inputs[0].dtype in _NARROW:
        return False
    numbers = None if w is None else values.known(w)
    return numbers is None or numbers.min(initial=0) < -SAFE_WEIGHT or numbers.max(initial=0) > SAFE_WEIGHT


def _with_unsigned_weights(node: ir.Node) -> list[Tensor]:
    inputs = inputs_of(node)
    for position, zero_position in _WEIGHTS[node.op_type].items():
        inputs += [None] * (zero_position + 1 - len(inputs))
        inputs[position] = _shared_unsigned(inputs[position])
        if inputs[zero_position] is not None:
            inputs[zero_position] = _shared_unsigned(inputs[zero_position])
        elif node.op_type == "DequantizeLinear":
            inputs[zero_position] = full(inputs[1].dims(), 128, np.uint8)
        else:
            inputs[zero_position] = full([], 128, np.uint8)
    return repeat(node, inputs)


def _shared_unsigned(x: Tensor) -> Tensor:
    """A weight that several nodes share stays one."""
    shifted = x.value.meta.get("unsigned")
    if shifted is None or shifted.graph is not builder_of(()).model.graph:
        shifted = unsigned(x).value
        if x.known is not None:
            x.value.meta["unsigned"] = shifted
    return Tensor(shifted)


add_repair(Repair("saturation", _may_saturate, _with_unsigned_weights, for_saturation=True), *_WEIGHTS)


def _spreads_int8(node: ir.Node) -> bool:
    x = node.inputs[0]
    if x is None or x.dtype != ir.DataType.INT8 or x.const_value is not None:
        return False
    if small_constant(node.inputs[1], 1) is None:
        return False
    if any(map(_becomes_a_reshaped_gemm, node.outputs[0].consumers())):
        return True
    moved = [user.outputs[0] for user in node.outputs[0].consumers() if user.op_type in _MOVERS]
    return any({user.op_type for user in value.consumers()} != {"QuantizeLinear"} for value in moved)


def _becomes_a_reshaped_gemm(node: ir.Node) -> bool:
    """Its optimizer flattens the input of a MatMul with a bias, if the sizes are fixed."""
    if node.op_type != "MatMul" or [user.op_type for user in node.outputs[0].consumers()] != ["Add"]:
        return False
    x, w = (operand.known_shape or () for operand in inputs_of(node))
    return len(x) not in (0, 2) and len(w) == 2 and dims.is_static(x)


@repairs("DequantizeLinear", when=_spreads_int8)
def _dequantize(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, output_dtype: int = 0) -> Tensor:
    """Its optimizer quantizes again after a Transpose or the like, and from opset 21 on gives that node two types."""
    steps = x.astype(np.float32)
    if zero is not None:
        steps = steps - zero.astype(np.float32).reshape(())
    dtype = ir.DataType(output_dtype).numpy() if output_dtype else scale.dtype
    return op.Mul(steps, scale.astype(np.float32).reshape(())).astype(dtype)


def _has_float_weights_among_integers(node: ir.Node) -> bool:
    x, w = node.inputs[:2]
    if not _is_dequantized(x) or _is_dequantized(w):
        return False
    readers = list(node.outputs[0].consumers())
    for reader in readers:
        if reader.op_type in ("Clip", "Relu", *_MOVERS):
            readers += reader.outputs[0].consumers()
    return any(reader.op_type == "QuantizeLinear" for reader in readers)


def _apart_from_its_input(node: ir.Node) -> list[Tensor]:
    """Its optimizer does not see through a Sum of one."""
    x, *others = inputs_of(node)
    return repeat(node, [op.Sum(x), *others])


# Its optimizer would round the weights to 8 bits, unasked.
add_repair(
    Repair("float weights", _has_float_weights_among_integers, _apart_from_its_input), "Conv", "ConvTranspose", "Gemm"
)


def _follows_a_float_pool(node: ir.Node) -> bool:
    pool = None if node.inputs[0] is None else node.inputs[0].producer()
    return pool is not None and pool.op_type == "MaxPool" and not _is_dequantized(pool.inputs[0])


# Not wrong, but slow: its optimizer would quantize ahead of the pool, whose 8-bit kernel is fast only channels-last.
add_repair(Repair("float pool", _follows_a_float_pool, _apart_from_its_input), "QuantizeLinear")
