"""Solvers and factorizations. They work in double precision, so that their own error is not added to the result's."""

import numpy as np

from graphport.errors import InvalidModel
from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor, dims, op, where
from graphport.maths import linalg
from graphport.maths.checks import checked
from graphport.maths.complex import adjoint as adjoint_of
from graphport.maths.diagonals import Band

_SINGULAR = "the matrix is not invertible"


@tf_rule("MatrixInverse")
def matrix_inverse(a: Tensor, *, adjoint: bool) -> Tensor:
    return _invertible(a, adjoint).inverse().astype(a.dtype)


@tf_rule("MatrixSolve")
def matrix_solve(a: Tensor, b: Tensor, *, adjoint: bool) -> Tensor:
    return _invertible(a, adjoint).solve(_wide(b)).astype(a.dtype)


@tf_rule("MatrixTriangularSolve")
def matrix_triangular_solve(a: Tensor, b: Tensor, *, lower: bool, adjoint: bool) -> Tensor:
    return linalg.solve_triangular(_square(a, adjoint), _wide(b), lower=lower != adjoint).astype(a.dtype)


@tf_rule("BandedTriangularSolve")
def banded_triangular_solve(bands: Tensor, b: Tensor, *, lower: bool, adjoint: bool) -> Tensor:
    reach = bands.dim(-2) - 1
    size = bands.dim(-1)
    band = Band(-reach, 0, "LEFT_RIGHT") if lower else Band(0, reach, "LEFT_RIGHT")
    a = band.place(bands, size, size, 0)
    b = checked(b, ~linalg.diagonal(a).eq(0), _SINGULAR)
    return matrix_triangular_solve(a, b, lower=lower, adjoint=adjoint)


@tf_rule("TridiagonalSolve")
def tridiagonal_solve(diagonals: Tensor, b: Tensor, *, perturb_singular: bool) -> Tensor:
    """A singular matrix gives NaN. What TensorFlow's perturbation makes of one is arbitrary, so that is refused."""
    size = diagonals.dim(-1)
    a = Band(-1, 1, "LEFT_RIGHT").place(diagonals, size, size, 0)
    if perturb_singular:
        return matrix_solve(a, b, adjoint=False)
    factors = linalg.lu(_square(a))
    return where(factors.is_singular(a.dtype)[..., None, None], np.nan, factors.solve(_wide(b))).astype(a.dtype)


@tf_rule("TridiagonalMatMul")
def tridiagonal_mat_mul(above: Tensor, main: Tensor, below: Tensor, b: Tensor) -> Tensor:
    return linalg.tridiagonal_product(above.swapaxes(-1, -2), main.swapaxes(-1, -2), below.swapaxes(-1, -2), b)


@tf_rule("MatrixSolveLs")
def matrix_solve_ls(a: Tensor, b: Tensor, l2: Tensor, *, fast: bool) -> Tensor:
    """The solution of least norm. Only the fast method regularizes, and only the other copes with a low rank."""
    s, u, v = linalg.svd(_wide(a), complete=False)
    largest = s[..., :1]
    if fast:
        squares = s * s + l2
        is_deficient = squares <= largest * largest * 1e-26  # nothing but the rounding errors of doubles
        factors = s / checked(squares, ~is_deficient, "the matrix does not have full rank")
    else:
        noise = largest * float(np.finfo(a.dtype).eps) * s.dim(-1).astype(s.dtype)
        factors = where(s > noise, 1 / s, 0)
    projected = adjoint_of(u) @ _wide(b)
    return (v @ (factors[..., None].astype(v.dtype) * projected)).astype(a.dtype)


@tf_rule("MatrixDeterminant")
def matrix_determinant(a: Tensor) -> Tensor:
    return op.Det(a)


@tf_rule("LogMatrixDeterminant")
def log_matrix_determinant(a: Tensor) -> list[Tensor]:
    return [x.astype(a.dtype) for x in linalg.lu(_square(a)).log_determinant()]


@tf_rule("Lu")
def lu(a: Tensor, *, output_idx_type: np.dtype) -> list[Tensor]:
    packed, order, _ = _invertible(a)
    return [packed.astype(a.dtype), order.astype(output_idx_type)]


@tf_rule("Cholesky")
def cholesky(a: Tensor) -> Tensor:
    return linalg.cholesky(_square(a)).astype(a.dtype)


@tf_rule("Qr")
def qr(a: Tensor, *, full_matrices: bool) -> list[Tensor]:
    return [x.astype(a.dtype) for x in linalg.qr(_wide(a), complete=full_matrices)]


@tf_rule("Svd")
def svd(a: Tensor, *, compute_uv: bool, full_matrices: bool) -> list[Tensor]:
    results = [x.astype(a.dtype) for x in linalg.svd(_wide(a), complete=full_matrices)]
    return results if compute_uv else results[:1]


@tf_rule("SelfAdjointEigV2")
def self_adjoint_eig(a: Tensor, *, compute_v: bool) -> list[Tensor]:
    eigenvalues, vectors = linalg.eigh(_square(a))
    converged = ~op.IsNaN(eigenvalues)
    results = [checked(x, converged, "the matrix must be finite").astype(a.dtype) for x in (eigenvalues, vectors)]
    return results if compute_v else results[:1]


@tf_rule("MatrixSquareRoot")
def matrix_square_root(a: Tensor) -> Tensor:
    return linalg.square_root(_square(a)).astype(a.dtype)


def _invertible(a: Tensor, adjoint: bool = False) -> linalg.LU:
    factors = linalg.lu(_square(a, adjoint))
    is_regular = ~factors.is_singular(a.dtype)
    return linalg.LU._make(checked(part, is_regular, _SINGULAR) for part in factors)


def _wide(x: Tensor) -> Tensor:
    if x.rank < 2:
        raise InvalidModel(f"it takes matrices, not {x}")
    return linalg.doubled(x)


def _square(a: Tensor, adjoint: bool = False) -> Tensor:
    """In double precision, and known to be square."""
    wide = _wide(a)
    rows, columns = a.shape[-2:]
    if dims.is_static([rows, columns]) and rows != columns:
        raise InvalidModel(f"it takes square matrices, not {a}")
    size = a.dim(-1 if isinstance(columns, int) else -2)
    wide = wide.reshape(a.dims(0, -2), size, size)
    return adjoint_of(wide) if adjoint else wide
