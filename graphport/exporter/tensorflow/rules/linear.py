"""Matrix products and determinants."""

from __future__ import annotations

import numpy as np

from graphport.exporter.tensorflow.ops import tf
from graphport.exporter.tensorflow.registry import rule
from graphport.ir import Tensor, full, op, rank_of, stack
from graphport.maths.linalg import scaled


@rule("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.known_shape is None or b.known_shape is None:
        return _matmul_of_any_rank(a, b)
    return tf.MatMul(a, b) if a.rank == b.rank == 2 else tf.BatchMatMulV2(a, b)


def _matmul_of_any_rank(a: Tensor, b: Tensor) -> Tensor:
    """Either may turn out to be a vector, which is given a second axis for the product."""
    are_matrices = stack([rank_of(a), rank_of(b)]) > 1
    rows = full(~are_matrices[0], 1, np.int64)
    columns = full(~are_matrices[1], 1, np.int64)
    y = tf.BatchMatMulV2(a.reshape(rows, a.dims()), b.reshape(b.dims(), columns))
    return y.reshape(y.dims(0, -2), op.Compress(y.dims(-2), are_matrices, axis=0))


@rule("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = tf.MatMul(a, b, transpose_a=bool(transA), transpose_b=bool(transB)).assume([None, None])
    y = scaled(product, alpha)
    if c is None or beta == 0:
        return y
    is_bias = b.known_shape is not None and c.known_shape == (b.shape[0 if transB else 1],)
    return tf.BiasAdd(y, scaled(c, beta)) if is_bias else y + scaled(c, beta)


@rule("Einsum")
def einsum(*xs: Tensor, equation: str) -> Tensor:
    return tf.Einsum(xs, equation=equation)


@rule("Det")
def determinant(x: Tensor) -> Tensor:
    return tf.MatrixDeterminant(x)
