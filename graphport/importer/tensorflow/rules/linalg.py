"""Solvers and factorizations. They work in double precision, so that their own error is not added to the result's."""

import numpy as np

from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor, op, where
from graphport.maths import linalg
from graphport.maths.checks import checked
from graphport.maths.complex import adjoint as adjoint_of
from graphport.maths.diagonals import Band


@tf_rule("MatrixInverse")
def matrix_inverse(a: Tensor, *, adjoint: bool) -> Tensor:
    return linalg.invertible_lu(a, adjoint).inverse().astype(a.dtype)


@tf_rule("MatrixSolve")
def matrix_solve(a: Tensor, b: Tensor, *, adjoint: bool) -> Tensor:
    return linalg.invertible_lu(a, adjoint).solve(linalg.doubled_matrix(b)).astype(a.dtype)


@tf_rule("MatrixTriangularSolve")
def matrix_triangular_solve(a: Tensor, b: Tensor, *, lower: bool, adjoint: bool) -> Tensor:
    triangle = linalg.doubled_square(a, adjoint)
    return linalg.solve_triangular(triangle, linalg.doubled_matrix(b), lower=lower != adjoint).astype(a.dtype)


@tf_rule("BandedTriangularSolve")
def banded_triangular_solve(bands: Tensor, b: Tensor, *, lower: bool, adjoint: bool) -> Tensor:
    reach = bands.dim(-2) - 1
    size = bands.dim(-1)
    band = Band(-reach, 0, "LEFT_RIGHT") if lower else Band(0, reach, "LEFT_RIGHT")
    a = band.place(bands, size, size, 0)
    b = checked(b, ~linalg.diagonal(a).eq(0), linalg.SINGULAR)
    return matrix_triangular_solve(a, b, lower=lower, adjoint=adjoint)


@tf_rule("TridiagonalSolve")
def tridiagonal_solve(diagonals: Tensor, b: Tensor, *, perturb_singular: bool) -> Tensor:
    """A singular matrix gives NaN. What TensorFlow's perturbation makes of one is arbitrary, so that is refused."""
    size = diagonals.dim(-1)
    a = Band(-1, 1, "LEFT_RIGHT").place(diagonals, size, size, 0)
    if perturb_singular:
        return matrix_solve(a, b, adjoint=False)
    factors = linalg.lu(linalg.doubled_square(a))
    solution = factors.solve(linalg.doubled_matrix(b))
    return where(factors.is_singular(a.dtype)[..., None, None], np.nan, solution).astype(a.dtype)


@tf_rule("TridiagonalMatMul")
def tridiagonal_mat_mul(above: Tensor, main: Tensor, below: Tensor, b: Tensor) -> Tensor:
    return linalg.tridiagonal_product(above.swapaxes(-1, -2), main.swapaxes(-1, -2), below.swapaxes(-1, -2), b)


@tf_rule("MatrixSolveLs")
def matrix_solve_ls(a: Tensor, b: Tensor, l2: Tensor, *, fast: bool) -> Tensor:
    """The solution of least norm. Only the fast method regularizes, and only the other copes with a low rank."""
    s, u, v = linalg.svd(linalg.doubled_matrix(a), complete=False)
    largest = s[..., :1]
    if fast:
        squares = s * s + l2
        is_deficient = squares <= largest * largest * 1e-26  # nothing but the rounding errors of doubles
        factors = s / checked(squares, ~is_deficient, "the matrix does not have full rank")
    else:
        noise = largest * float(np.finfo(a.dtype).eps) * s.dim(-1).astype(s.dtype)
        factors = where(s > noise, 1 / s, 0)
    projected = adjoint_of(u) @ linalg.doubled_matrix(b)
    return (v @ (factors[..., None].astype(v.dtype) * projected)).astype(a.dtype)


@tf_rule("MatrixDeterminant")
def matrix_determinant(a: Tensor) -> Tensor:
    return op.Det(a)


@tf_rule("LogMatrixDeterminant")
def log_matrix_determinant(a: Tensor) -> list[Tensor]:
    return [x.astype(a.dtype) for x in linalg.lu(linalg.doubled_square(a)).log_determinant()]


@tf_rule("Lu")
def lu(a: Tensor, *, output_idx_type: np.dtype) -> list[Tensor]:
    packed, order, _ = linalg.invertible_lu(a)
    return [packed.astype(a.dtype), order.astype(output_idx_type)]


@tf_rule("Cholesky")
def cholesky(a: Tensor) -> Tensor:
    return linalg.cholesky(linalg.doubled_square(a)).astype(a.dtype)


@tf_rule("Qr")
def qr(a: Tensor, *, full_matrices: bool) -> list[Tensor]:
    return [x.astype(a.dtype) for x in linalg.qr(linalg.doubled_matrix(a), complete=full_matrices)]


@tf_rule("Svd")
def svd(a: Tensor, *, compute_uv: bool, full_matrices: bool) -> list[Tensor]:
    results = [x.astype(a.dtype) for x in linalg.svd(linalg.doubled_matrix(a), complete=full_matrices)]
    return results if compute_uv else results[:1]


@tf_rule("SelfAdjointEigV2")
def self_adjoint_eig(a: Tensor, *, compute_v: bool) -> list[Tensor]:
    eigenvalues, vectors = linalg.eigh(linalg.doubled_square(a))
    converged = ~op.IsNaN(eigenvalues)
    results = [checked(x, converged, "the matrix must be finite").astype(a.dtype) for x in (eigenvalues, vectors)]
    return results if compute_v else results[:1]


@tf_rule("MatrixSquareRoot")
def matrix_square_root(a: Tensor) -> Tensor:
    return linalg.square_root(linalg.doubled_square(a)).astype(a.dtype)
