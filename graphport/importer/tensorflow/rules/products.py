"""Matrix products and Einsum."""

from collections.abc import Sequence

import numpy as np

from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor
from graphport.maths.axes import ranked
from graphport.maths.complex import adjoint
from graphport.maths.einsum import einsum


@tf_rule("MatMul", "SparseMatMul")
def mat_mul(a: Tensor, b: Tensor, *, op_name: str, transpose_a: bool, transpose_b: bool) -> Tensor:
    if op_name == "SparseMatMul":
        a = a.astype(np.float32)
        b = b.astype(np.float32)
    a = ranked(a, 2)
    b = ranked(b, 2)
    if transpose_a:
        a = a.transpose()
    if transpose_b:
        b = b.transpose()
    return a @ b


@tf_rule("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batch_mat_mul(a: Tensor, b: Tensor, *, adj_x: bool, adj_y: bool, Tout: np.dtype | None = None) -> Tensor:
    if Tout is not None:
        a = a.astype(Tout)
        b = b.astype(Tout)
    if adj_x:
        a = adjoint(a)
    if adj_y:
        b = adjoint(b)
    return a @ b


@tf_rule("Einsum")
def contract(inputs: Sequence[Tensor], *, equation: str) -> Tensor:
    return einsum(equation, inputs)
