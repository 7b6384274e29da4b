"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphport.exporter.tflite.ops import lite, operands_of, operator_of
from graphport.exporter.tflite.registry import early_rule, rule
from graphport.ir import Tensor, op
from graphport.passes.decompose.quantization import EXACT_IN_FLOAT32
from graphport.passes.patterns import made_by

_STORED_AS = ("DequantizeLinear", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")


@early_rule("MatMul")
def fully_connected(outputs: Sequence[Tensor], x: Tensor, w: Tensor) -> Tensor | None:
    """Early, so that the weights are transposed before the file is written."""
    if x.dtype != np.float32 or w.rank != 2 or x.rank > 5 or 0 in w.shape or not _is_stored(w):
        return None
    y: Tensor = lite.FULLY_CONNECTED(x, w.transpose(), None, keep_num_dims=x.rank > 2)
    return y.assume(outputs[0].known_shape)


def _is_stored(w: Tensor) -> bool:
    if w.known is not None:
        return True
    operands = [x for x in made_by(w, *_STORED_AS) if x is not None]
    return bool(operands) and all(map(_is_stored, operands))


@rule("MatMul")
def batch_matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype != np.float32 or a.shape[-1] == 0:
        return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2)
    if operator_of(b) == "TRANSPOSE":
        source, order = operands_of(b)
        if order.known.tolist() == [*range(b.rank - 2), b.rank - 1, b.rank - 2]:
            return lite.BATCH_MATMUL(a, source, adj_y=True)
    return lite.BATCH_MATMUL(a, b)


@early_rule("MatMulInteger")
def matmul_of_bytes(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor | None:
    """As float products that are short enough to be exact."""
    depth = a.shape[-1]
    has_row_zeros = a_zero is not None and a_zero.size().const != 1
    if not isinstance(depth, int) or depth == 0 or has_row_zeros:
        return None
    left = _centered(a, a_zero)
    right = _centered(b, b_zero)
    parts = []
    for start in range(0, depth, EXACT_IN_FLOAT32):
        bounds = [start], [start + EXACT_IN_FLOAT32]
        product = op.Slice(left, *bounds, [-1]) @ op.Slice(right, *bounds, [-min(b.rank, 2)])
        parts.append(product.astype(np.int32))
    return op.Sum(*parts)


def _centered(x: Tensor, zero: Tensor | None) -> Tensor:
    return x.astype(np.float32) if zero is None else x.astype(np.float32) - zero.astype(np.float32)
