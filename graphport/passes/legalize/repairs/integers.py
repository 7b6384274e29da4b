"""onnxruntime sums, multiplies and raises integers as doubles, which neither hold 64 bits nor wrap around."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from graphport.ir import Tensor, op, values, where
from graphport.ir.rewrite import attributes_of, inputs_of
from graphport.ir.rules import op_set
from graphport.ir.shapes import COPYING, subscripts_of
from graphport.maths import wrapping
from graphport.passes.legalize.repairs.registry import Repair, add_repair, repairs
from graphport.passes.patterns import small_constant

_SIZE_ARITHMETIC = op_set("Abs Add Cast Concat Div Max Min Mod Mul Neg ReduceProd ReduceSum Sub Where")
_REDUCTIONS = ("ReduceL1", "ReduceMean", "ReduceProd", "ReduceSum", "ReduceSumSquare")
_WORDS = (ir.DataType.INT32, ir.DataType.INT64)  # what onnxruntime reduces at all
_DEEPEST = 8  # nodes to look back


def _is_inexact(node: ir.Node) -> bool:
    x = node.inputs[0]
    if x is None or x.dtype is None or not (x.dtype.is_integer() or x.dtype == ir.DataType.BOOL):
        return False
    if x.dtype not in _WORDS:
        return True
    return not _is_small(x, in_product=node.op_type in ("ReduceProd", "Pow"))


def _is_small(value: ir.Value | None, in_product: bool, depth: int = _DEEPEST) -> bool:
    """Whether these are sizes, flags or, in a sum, short integers. No tensor holds enough of those to overflow."""
    if value is None or value.dtype == ir.DataType.BOOL:
        return True
    if value.dtype is None or not value.dtype.is_integer():
        return False
    if value.dtype.itemsize == 1 and not in_product:
        return True
    numbers = small_constant(value)
    if numbers is not None:
        return depth < _DEEPEST and bool((np.abs(numbers.astype(np.float64)) < 2**16).all())
    node = value.producer()
    if node is None or depth == 0:
        return False
    if node.op_type in ("Shape", "Size"):
        return True
    if node.op_type in COPYING:
        return _is_small(node.inputs[0], in_product, depth - 1)
    is_short = values.items(value) is not None or node.op_type == "Cast" or not in_product
    if node.op_type in _SIZE_ARITHMETIC and is_short:
        return all(_is_small(operand, in_product, depth - 1) for operand in node.inputs)
    return False


def _reduce(node: ir.Node) -> Tensor:
    x, *others = inputs_of(node)
    axes = others[0] if others else None
    attributes = attributes_of(node)
    keepdims = bool(attributes.get("keepdims", 1))
    if node.op_type == "ReduceL1":
        x = abs(x)
    if node.op_type == "ReduceSumSquare":
        x = x * x
    if axes is None or axes.known_shape == (0,):
        if attributes.get("noop_with_empty_axes"):
            return x
        axes = None
    if node.op_type == "ReduceProd":
        return wrapping.product(x, axes, keepdims)
    if node.op_type != "ReduceMean":
        return wrapping.total(x, axes, keepdims)
    wide = np.dtype(np.uint64 if x.dtype.kind == "u" else np.int64)
    count = x.size() if axes is None else x.dims()[axes].prod()
    total = wrapping.total(x.astype(wide), axes, keepdims)
    return (total / op.Max(count, 1).astype(wide)).astype(x.dtype)


add_repair(Repair("integers", _is_inexact, _reduce), *_REDUCTIONS)


def _raises_integers(node: ir.Node) -> bool:
    base, exponent = inputs_of(node)
    if base.value.dtype is None or exponent.value.dtype is None or base.dtype.kind not in "iu":
        return False
    powers = small_constant(exponent.value)
    return exponent.dtype.kind in "iu" or (powers is not None and bool((powers % 1 == 0).all()))


@repairs("Pow", when=_raises_integers)
def _power(x: Tensor, y: Tensor) -> Tensor:
    known = y.known
    if known is not None and (known >= 0).all():
        return wrapping.power(x, y)
    y = y.astype(np.int64)
    truncated = x * abs(x).eq(1).astype(x.dtype)  # 1 / x
    return wrapping.power(where(y < 0, truncated, x), abs(y))


def _lone_axes(node: ir.Node) -> list[list[int]]:
    """For each operand of an Einsum, the axes that it sums over by itself."""
    ranks = [x.rank for x in inputs_of(node)]
    terms, result = subscripts_of(node.attributes.get_string("equation", ""), ranks)
    letters = "".join(terms) + result
    return [[axis for axis, letter in enumerate(term) if letters.count(letter) == 1] for term in terms]


def _sums_integers(node: ir.Node) -> bool:
    dtype = node.outputs[0].dtype
    has_ranks = all(x.known_shape is not None for x in inputs_of(node))
    return dtype is not None and dtype.is_integer() and has_ranks and any(_lone_axes(node))


def _einsum(node: ir.Node) -> Tensor:
    """Only its products are exact, so the plain sums go first."""
    operands = [x.sum(axes, keepdims=True) for x, axes in zip(inputs_of(node), _lone_axes(node))]
    terms, result = subscripts_of(node.attributes.get_string("equation", ""), [x.rank for x in operands])
    for index, axes in enumerate(_lone_axes(node)):
        operands[index] = operands[index].squeeze(axes)
        terms[index] = "".join(letter for axis, letter in enumerate(terms[index]) if axis not in axes)
    if terms == [result]:
        return operands[0]
    return op.Einsum(*operands, equation=f"{','.join(terms)}->{result}")


add_repair(Repair("integers", _sums_integers, _einsum), "Einsum")
