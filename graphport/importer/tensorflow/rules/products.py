"""Matrix products and Einsum."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphport.importer.tensorflow.registry import tf_rule
from graphport.importer.tensorflow.rules.axes import ranked
from graphport.ir import Tensor, op
from graphport.schemas.complex import adjoint


@tf_rule("MatMul", "SparseMatMul")
def mat_mul(a: Tensor, b: Tensor, *, op_name: str, transpose_a: bool, transpose_b: bool) -> Tensor:
    a, b = (ranked(x.astype(np.float32) if op_name == "SparseMatMul" else x, 2) for x in (a, b))
    return (a.transpose() if transpose_a else a) @ (b.transpose() if transpose_b else b)


@tf_rule("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batch_mat_mul(a: Tensor, b: Tensor, *, adj_x: bool, adj_y: bool, Tout: np.dtype[Any] | None = None) -> Tensor:
    if Tout is not None:
        a, b = a.astype(Tout), b.astype(Tout)
    return (adjoint(a) if adj_x else a) @ (adjoint(b) if adj_y else b)


@tf_rule("Einsum", "XlaEinsum")
def einsum(inputs: Sequence[Tensor], *, equation: str) -> Tensor:
    return op.Einsum(*inputs, equation=equation.replace(" ", ""))
