"""Inverses, determinants and solvers. They work in double precision, so that their own error is not added."""

from __future__ import annotations

from graphport.importer.samediff.driver import RULES, Bools, padded
from graphport.ir import Tensor, op
from graphport.maths import linalg


@RULES.on("matrix_inverse")
def inverse(a: Tensor) -> Tensor:
    return linalg.invertible_lu(a).inverse().astype(a.dtype)


@RULES.on("matrix_determinant")
def determinant(a: Tensor) -> Tensor:
    return op.Det(a)


@RULES.on("log_matrix_determinant")
def log_determinant(a: Tensor) -> Tensor:
    """Of its modulus. Unlike TensorFlow's op, it gives no sign."""
    _, logarithm = linalg.lu(linalg.doubled_square(a)).log_determinant()
    return logarithm.astype(a.dtype)


@RULES.on("cholesky")
def cholesky(a: Tensor) -> Tensor:
    return linalg.cholesky(linalg.doubled_square(a)).astype(a.dtype)


@RULES.on("solve")
def solve(a: Tensor, b: Tensor, *, bools: Bools = ()) -> Tensor:
    [is_adjoint] = padded(bools, False)
    return linalg.invertible_lu(a, is_adjoint).solve(linalg.doubled_matrix(b)).astype(b.dtype)


@RULES.on("triangular_solve")
def solve_triangular(a: Tensor, b: Tensor, *, bools: Bools = ()) -> Tensor:
    is_lower, is_adjoint = padded(bools, True, False)
    triangle = linalg.doubled_square(a, is_adjoint)
    return linalg.solve_triangular(triangle, linalg.doubled_matrix(b), lower=is_lower != is_adjoint).astype(b.dtype)
