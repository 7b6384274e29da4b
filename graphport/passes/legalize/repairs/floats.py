"""NaN, signed zeros, far tails and the last bits of float64."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from graphport.ir import Tensor, op, values, where
from graphport.ir.rewrite import attributes_of, inputs_of, repeat
from graphport.ir.rules import op_set
from graphport.maths.elementary import has_sign_bit
from graphport.maths.normalization import training_batch_norm
from graphport.passes.flow import ARITHMETIC, MOVING, is_steep, reaches
from graphport.passes.legalize.repairs.registry import Repair, add_repair, gives, input_of, repairs
from graphport.passes.patterns import NodeTest, small_constant


def gives_floats(node: ir.Node) -> bool:
    dtype = node.outputs[0].dtype
    return dtype is not None and dtype.is_floating_point()


# NaN


def _extreme_with_nan(node: ir.Node) -> Tensor:
    """onnxruntime passes over most NaNs. A sum of magnitudes is NaN just when one of them is."""
    x, *axes = inputs_of(node)
    (extreme,) = repeat(node, [x, *axes])
    if node.op_type == "GlobalMaxPool":
        total = op.GlobalAveragePool(abs(x))
    else:
        total = op.ReduceSum(abs(x), *axes, **attributes_of(node))
    return where(op.IsNaN(total), np.nan, extreme)


add_repair(Repair("nan", gives_floats, _extreme_with_nan), "ReduceMax", "ReduceMin", "GlobalMaxPool")


@repairs("LogSoftmax", when=gives(ir.DataType.DOUBLE))
def _log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    """In float64, it puts 1e-20 for a sum that is NaN."""
    shifted = x - x.max(axis, keepdims=True)
    return shifted - op.Log(op.Exp(shifted).sum(axis, keepdims=True))


# The sign of zero

_KEEPING_SIGNS = MOVING | op_set(
    "Asin Asinh Atan Atanh Ceil Div Erf Floor Mul Neg ReduceProd Round Sin Sinh Sqrt Tan Tanh"
)


def _loses_a_telling_sign(node: ir.Node) -> bool:
    if not gives_floats(node):
        return False
    chosen = small_constant(node.inputs[1])
    if chosen is not None and not np.signbit(chosen[chosen == 0]).any():
        return False
    return reaches(node.outputs[0], _tells_zeros_apart, lambda user, _: user.op_type in _KEEPING_SIGNS)


def _tells_zeros_apart(node: ir.Node, position: int) -> bool:
    if node.op_type == "Pow" and position == 0:
        exponent = small_constant(node.inputs[1])
        return exponent is None or bool((exponent < 0).any())
    if node.op_type == "Cast":
        return node.outputs[0].dtype == ir.DataType.STRING
    return (node.op_type, position) in (("Div", 1), ("Reciprocal", 0), ("BitCast", 0))


@repairs("Where", when=_loses_a_telling_sign)
def _where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """It turns -0 from its first choice into 0."""
    is_lost = condition & x.eq(0) & has_sign_bit(x)
    return where(condition, x, y) * (1 - 2 * is_lost.astype(x.dtype))


# The tails of Sigmoid and Tanh. Repairing them everywhere would slow a network by a quarter.


def _has_a_telling_tail(node: ir.Node) -> bool:
    if node.outputs[0].dtype != ir.DataType.FLOAT:
        return False

    def carries(user: ir.Node, position: int) -> bool:
        is_swish = user.op_type == "Mul" and set(user.inputs) == {node.inputs[0], node.outputs[0]}
        return user.op_type in ARITHMETIC and not is_swish

    return reaches(node.outputs[0], is_steep, carries)


@repairs("Sigmoid", when=_has_a_telling_tail)
def _sigmoid(x: Tensor) -> Tensor:
    """Its error is absolute, so Sigmoid(-20) is 0. This form also has a finite gradient everywhere."""
    return op.Exp(-op.Softplus(-x))


@repairs("Tanh", when=_has_a_telling_tail)
def _tanh(x: Tensor) -> Tensor:
    """It passes 1 by a rounding error."""
    return op.Clip(op.Tanh(x), -1, 1)


# Its optimizer drops an operand that is neutral once rounded to float32: x + 1e-50, or x · (1 + 1e-10).


def _has_nearly(neutral: int, within: float) -> NodeTest:
    def is_nearly_neutral(value: ir.Value | None) -> bool:
        number = small_constant(value, 1)
        return number is not None and number.size == 1 and 0 < abs(number.item() - neutral) < within

    def test(node: ir.Node) -> bool:
        if node.outputs[0].dtype != ir.DataType.DOUBLE:
            return False
        varies = any(value is not None and value.const_value is None for value in node.inputs)
        return varies and any(map(is_nearly_neutral, node.inputs))

    return test


@repairs("Add", when=_has_nearly(0, within=1e-44))
def _add(a: Tensor, b: Tensor) -> Tensor:
    return op.Sum(a, b)


@repairs("Sub", when=_has_nearly(0, within=1e-44))
def _subtract(a: Tensor, b: Tensor) -> Tensor:
    return op.Sum(a, -b)


@repairs("Mul", when=_has_nearly(1, within=1e-7))
def _multiply(a: Tensor, b: Tensor) -> Tensor:
    return -(-a * b) if a.known is not None else -(a * -b)


@repairs("Div", when=_has_nearly(1, within=1e-7))
def _divide(a: Tensor, b: Tensor) -> Tensor:
    return -(-a / b) if a.known is not None else -(a / -b)


# Layers


def _has_one_vector(node: ir.Node) -> bool:
    shapes = [value.shape for value in node.inputs if value is not None]
    vectors = [shape is not None and len(shape) == 1 for shape in shapes]
    if not gives_floats(node) or sum(vectors) != 1:
        return False
    matrix = input_of(node, vectors.index(False))
    return matrix is not None and matrix.producer() is not None and values.known(matrix) is None


@repairs("MatMul", when=_has_one_vector)
def _product_with_vector(a: Tensor, b: Tensor) -> Tensor:
    """Its optimizer merges a Transpose into the product, whose kernel then ignores it."""
    if b.known_shape is not None and b.rank == 1:
        return (a @ b.unsqueeze(1)).squeeze(-1)
    return (a.unsqueeze(0) @ b).squeeze(-2)


def _is_batch_transposed(value: ir.Value | None) -> bool:
    node = None if value is None else value.producer()
    if node is None or node.op_type != "Transpose":
        return False
    perm = list(node.attributes.get_ints("perm", ()))
    return not perm or perm[:-2] != list(range(len(perm) - 2))


def _multiplies_transposed_halves(node: ir.Node) -> bool:
    has_weights = any(value is not None and value.const_value is not None for value in node.inputs)
    return node.outputs[0].dtype == ir.DataType.FLOAT16 and has_weights and any(map(_is_batch_transposed, node.inputs))


@repairs("MatMul", when=_multiplies_transposed_halves)
def _product_of_halves(*operands: Tensor) -> Tensor:
    """Its optimizer crashes the process as it merges the Transpose in. It does not see through a Sum of one."""
    return op.MatMul(*(op.Sum(x) if _is_batch_transposed(x.value) else x for x in operands))


def _may_drop_without_a_mask(node: ir.Node) -> bool:
    return values.is_random(node) and not any(map(values.is_used, node.outputs[1:]))


@repairs("Dropout", when=_may_drop_without_a_mask)
def _dropout(x: Tensor, ratio: Tensor | None, training: Tensor, *, seed: int | None = None) -> Tensor:
    """Its optimizer removes a Dropout whose mask nothing reads, even in training."""
    y, is_kept = op.Dropout(x, ratio, training, seed=seed, outputs=2)
    return where(is_kept, y, 0)


# It writes the new statistics over the old, even where those are the caller's arrays.
repairs("BatchNormalization", when=lambda node: bool(node.attributes.get_int("training_mode")))(training_batch_norm)
