"""Solvers and factorizations. They work in double precision, so that their own error is not added to the result's.

Where TensorFlow stops with an error, at a singular matrix, these give infinities and NaNs.
"""

from typing import Any

import numpy as np

from graphport.errors import InvalidModel
from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor, any_of, arange, concat, dims, op, where, zeros_like
from graphport.maths import linalg
from graphport.maths.complex import adjoint as adjoint_of
from graphport.maths.complex import is_complex, modulus, real
from graphport.maths.diagonals import Band


@tf_rule("MatrixInverse")
def matrix_inverse(a: Tensor, *, adjoint: bool) -> Tensor:
    return linalg.inverse(_square(a, adjoint)).astype(a.dtype)


@tf_rule("MatrixSolve")
def matrix_solve(a: Tensor, b: Tensor, *, adjoint: bool) -> Tensor:
    return linalg.solve(_square(a, adjoint), _wide(b)).astype(a.dtype)


@tf_rule("MatrixTriangularSolve")
def matrix_triangular_solve(a: Tensor, b: Tensor, *, lower: bool, adjoint: bool) -> Tensor:
    return linalg.solve_triangular(_square(a, adjoint), _wide(b), lower=lower != adjoint).astype(a.dtype)


@tf_rule("BandedTriangularSolve")
def banded_triangular_solve(bands: Tensor, b: Tensor, *, lower: bool, adjoint: bool) -> Tensor:
    reach = bands.dim(-2) - 1
    size = bands.dim(-1)
    band = Band(-reach, 0, "LEFT_RIGHT") if lower else Band(0, reach, "LEFT_RIGHT")
    return matrix_triangular_solve(band.place(bands, size, size, 0), b, lower=lower, adjoint=adjoint)


@tf_rule("TridiagonalSolve")
def tridiagonal_solve(diagonals: Tensor, b: Tensor) -> Tensor:
    size = diagonals.dim(-1)
    return matrix_solve(Band(-1, 1, "LEFT_RIGHT").place(diagonals, size, size, 0), b, adjoint=False)


@tf_rule("TridiagonalMatMul")
def tridiagonal_mat_mul(above: Tensor, main: Tensor, below: Tensor, b: Tensor) -> Tensor:
    above, main, below = (x.swapaxes(-1, -2) for x in (above, main, below))
    zeros = zeros_like(b[..., :1, :])
    raised = concat([above[..., :-1, :] * b[..., 1:, :], zeros], -2)
    return (raised + main * b + concat([zeros, below[..., 1:, :] * b[..., :-1, :]], -2)).assume(b.shape)


@tf_rule("MatrixSolveLs")
def matrix_solve_ls(a: Tensor, b: Tensor, l2: Tensor, *, fast: bool) -> Tensor:
    """The solution of least norm. Only the fast method regularizes, and only the other copes with a low rank."""
    s, u, v = linalg.svd(_wide(a), complete=False)
    if fast:
        factors = s / (s * s + l2)
    else:
        noise = s[..., :1] * float(np.finfo(a.dtype).eps) * s.dim(-1).astype(s.dtype)
        factors = where(s > noise, 1 / s, 0)
    return (v @ (factors[..., None].astype(v.dtype) * (adjoint_of(u) @ _wide(b)))).astype(a.dtype)


@tf_rule("MatrixDeterminant")
def matrix_determinant(a: Tensor) -> Tensor:
    return op.Det(a)


@tf_rule("LogMatrixDeterminant")
def log_matrix_determinant(a: Tensor) -> list[Tensor]:
    packed, _, sign = linalg.lu(_square(a))
    pivots = linalg.diagonal(packed)
    last = a.rank - 2
    return [x.astype(a.dtype) for x in (sign * op.Sign(pivots).prod(last), op.Log(modulus(pivots)).sum(last))]


@tf_rule("Lu")
def lu(a: Tensor, *, output_idx_type: np.dtype[Any]) -> list[Tensor]:
    packed, order, _ = linalg.lu(_square(a))
    return [packed.astype(a.dtype), order.astype(output_idx_type)]


@tf_rule("Cholesky")
def cholesky(a: Tensor) -> Tensor:
    """The whole lower triangle is NaN if the matrix is not positive definite."""
    factor = linalg.cholesky(_square(a))
    at = arange(a.dim(-1))
    failed = any_of(~(real(linalg.diagonal(factor)) > 0), a.rank - 2)
    return where(failed[..., None, None] & (at[:, None] >= at), np.nan, factor).astype(a.dtype)


@tf_rule("Qr")
def qr(a: Tensor, *, full_matrices: bool) -> list[Tensor]:
    return [x.astype(a.dtype) for x in linalg.qr(_wide(a), complete=full_matrices)]


@tf_rule("Svd")
def svd(a: Tensor, *, compute_uv: bool, full_matrices: bool) -> list[Tensor]:
    results = [x.astype(a.dtype) for x in linalg.svd(_wide(a), complete=full_matrices)]
    return results if compute_uv else results[:1]


@tf_rule("SelfAdjointEigV2")
def self_adjoint_eig(a: Tensor, *, compute_v: bool) -> list[Tensor]:
    results = [x.astype(a.dtype) for x in linalg.eigh(_square(a))]
    return results if compute_v else results[:1]


@tf_rule("MatrixSquareRoot")
def matrix_square_root(a: Tensor) -> Tensor:
    return linalg.square_root(_square(a)).astype(a.dtype)


def _wide(x: Tensor) -> Tensor:
    if x.rank < 2:
        raise InvalidModel(f"it takes matrices, not {x}")
    return x.astype(np.complex128 if is_complex(x) else np.float64)


def _square(a: Tensor, adjoint: bool = False) -> Tensor:
    """In double precision, and known to be square."""
    wide = _wide(a)
    rows, columns = a.shape[-2:]
    if dims.is_static([rows, columns]) and rows != columns:
        raise InvalidModel(f"it takes square matrices, not {a}")
    size = a.dim(-1 if isinstance(columns, int) else -2)
    wide = wide.reshape(a.dims(0, -2), size, size)
    return adjoint_of(wide) if adjoint else wide
