"""Products, and factorizations as loops of standard ops, for real or complex matrices in the last two axes.

Each step updates every matrix of the batch whole, through masks, so that no shape changes from step to step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from graphport.errors import InvalidModel
from graphport.ir import Iteration, Tensor, any_of, arange, concat, constant, dims, full, loop, op, where, zeros_like
from graphport.maths.axes import Size
from graphport.maths.checks import checked
from graphport.maths.complex import adjoint, conj, imag, is_complex, modulus, real, squared_modulus

SINGULAR = "the matrix is not invertible"
_SWEEPS = 40  # Jacobi's method converges quadratically, and needs about ten
_MOST_ROOT_STEPS = 200


def gemm(a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float = 1, beta: float = 1, **flips: int) -> Tensor:
    """The IR's Gemm. As in BLAS, c is not read if beta is 0."""
    if flips.get("transA"):
        a = a.transpose()
    if flips.get("transB"):
        b = b.transpose()
    y = scaled(a @ b, alpha)
    if c is None or beta == 0:
        return y
    return y + scaled(c, beta)


def scaled(x: Tensor, factor: float) -> Tensor:
    """Gemm's factors are floats even where its matrices hold integers."""
    if factor == 1:
        return x
    if x.dtype.kind in "iu":
        return (x.astype(np.float64) * factor).astype(x.dtype)
    return x * factor


def tridiagonal_product(above: Tensor, main: Tensor, below: Tensor, b: Tensor) -> Tensor:
    """Each diagonal is a column, with an entry for each row of the matrix."""
    blank_row = zeros_like(b[..., :1, :])
    from_above = concat([above[..., :-1, :] * b[..., 1:, :], blank_row], -2)
    from_below = concat([blank_row, below[..., 1:, :] * b[..., :-1, :]], -2)
    return (from_above + main * b + from_below).assume(b.shape)


def doubled(a: Tensor) -> Tensor:
    """In double precision, where a factorization adds no error of its own to that of a narrower result."""
    return a.astype(np.complex128 if is_complex(a) else np.float64)


def eye(rows: Size, columns: Size) -> Tensor:
    """Where the diagonal is."""
    return arange(rows)[:, None].eq(arange(columns))


def identity(like: Tensor, rows: Size, columns: Size) -> Tensor:
    """An identity matrix for each of the batch."""
    return eye(rows, columns).astype(like.dtype).expand(like.dims(0, -2), rows, columns)


def diagonal(a: Tensor) -> Tensor:
    columns = a.dim(-1)
    flat = a.reshape(a.dims(0, -2), a.dim(-2) * columns)
    return op.Gather(flat, arange(_shorter_side(a)) * (columns + 1), axis=-1)


# Elimination


class LU(NamedTuple):
    """A square matrix with its rows in `order`, as the product of a lower and an upper triangle."""

    packed: Tensor  # both triangles; the lower one's diagonal is all ones, and left out
    order: Tensor
    sign: Tensor  # of that permutation

    def solve(self, b: Tensor) -> Tensor:
        size = self.packed.dim(-1)
        lower = where(eye(size, size), 1, self.packed)
        halfway = solve_triangular(lower, _take(b, self.order[..., None], -2), lower=True)
        return solve_triangular(self.packed, halfway, lower=False)

    def inverse(self) -> Tensor:
        size = self.packed.dim(-1)
        return self.solve(identity(self.packed, size, size))

    def log_determinant(self) -> tuple[Tensor, Tensor]:
        """The determinant's sign, and the logarithm of its modulus."""
        pivots = diagonal(self.packed)
        last = pivots.rank - 1
        return self.sign * op.Sign(pivots).prod(last), op.Log(modulus(pivots)).sum(last)

    def is_singular(self, source_type: np.dtype) -> Tensor:
        """Whether a pivot is 0, or only the rounding error of the terms that cancelled in it.

        The matrix was of `source_type` before it became double. No rows or columns count as small for their scale.
        """
        at = arange(self.packed.dim(-1))
        sizes = modulus(self.packed)
        terms = where(at[:, None] > at, sizes * sizes.swapaxes(-1, -2), 0).sum(sizes.rank - 1)
        # Narrower numbers leave room for errors to add up, far below anything that they can tell apart.
        noise = max(float(ml_dtypes.finfo(source_type).eps) / 4096, _epsilon(sizes) / 2)
        return any_of(diagonal(sizes) <= terms * noise, sizes.rank - 2)


def lu(a: Tensor) -> LU:
    at = arange(a.dim(-1))

    def eliminate(k: Tensor, a: Tensor, order: Tensor, sign: Tensor) -> list[Tensor]:
        sizes = modulus(a[..., k])
        sizes = where(op.IsNaN(sizes), np.inf, sizes)  # so that it spreads, and is not swapped for a finished row
        best = op.ArgMax(where(at >= k, sizes, -1), axis=a.rank - 2)
        swap = where(at.eq(k), best, where(at.eq(best), k, at))
        a = _take(a, swap[..., None], -2)
        row = a[..., None, k, :]
        column = a[..., k, None]
        pivot = row[..., k, None]
        factors = where(pivot.eq(0), column, column / pivot)
        lower_rows = where(at > k, a - factors * row, where(at.eq(k), factors, a))
        a = where(at[:, None] > k, lower_rows, a)
        return [a, _take(order, swap, -1), where(best[..., 0].eq(k), sign, -sign)]

    start = [a, at.expand(a.dims(0, -1)), full(a.dims(0, -2), 1, a.dtype)]
    return LU(*_repeat(eliminate, start, a.dim(-1)))


def invertible_lu(a: Tensor, is_adjoint: bool = False) -> LU:
    factors = lu(doubled_square(a, is_adjoint))
    is_regular = ~factors.is_singular(a.dtype)
    return LU._make(checked(part, is_regular, SINGULAR) for part in factors)


def doubled_matrix(x: Tensor) -> Tensor:
    if x.rank < 2:
        raise InvalidModel(f"it takes matrices, not {x}")
    return doubled(x)


def doubled_square(a: Tensor, is_adjoint: bool = False) -> Tensor:
    """In double precision, and known to be square."""
    wide = doubled_matrix(a)
    rows, columns = a.shape[-2:]
    if dims.is_static([rows, columns]) and rows != columns:
        raise InvalidModel(f"it takes square matrices, not {a}")
    size = a.dim(-1 if isinstance(columns, int) else -2)
    wide = wide.reshape(a.dims(0, -2), size, size)
    return adjoint(wide) if is_adjoint else wide


def determinant(a: Tensor) -> Tensor:
    factors = lu(a)
    return factors.sign * diagonal(factors.packed).prod(a.rank - 2)


def solve_triangular(a: Tensor, b: Tensor, *, lower: bool) -> Tensor:
    """The other triangle is not read. The batches broadcast."""
    size = a.dim(-1)
    rows = arange(size)[:, None]

    def substitute(i: Tensor, b: Tensor) -> list[Tensor]:
        k = i if lower else size - 1 - i
        is_pending = rows > k if lower else rows < k
        solved = b[..., None, k, :] / a[..., k, k, None, None]
        return [where(rows.eq(k), solved, where(is_pending, b - a[..., k, None] * solved, b))]

    return _repeat(substitute, [b.expand(a.dims(0, -2), 1, 1)], size)[0]


def square_root(a: Tensor) -> Tensor:
    """The principal root, by Denman and Beavers's iteration; NaN where that does not settle, as if there is none."""

    def is_near(x: Tensor, y: Tensor, tolerance: float) -> Tensor:
        return _matrix_sums(modulus(x - y)) <= _matrix_sums(modulus(y)) * tolerance

    def step(_: Tensor, root: Tensor, inverse_root: Tensor) -> Iteration:
        new_root = ((root + lu(inverse_root).inverse()) / 2).assume(a.shape)
        new_inverse_root = ((inverse_root + lu(root).inverse()) / 2).assume(a.shape)
        is_lost = op.IsNaN(_matrix_sums(modulus(new_root)))
        return any_of(~(is_near(new_root, root, 1e-12) | is_lost)), [new_root, new_inverse_root], []

    root, _ = loop(step, [a, identity(a, a.dim(-1), a.dim(-1))], trips=_MOST_ROOT_STEPS)
    return where(is_near(root @ root, a, 1e-8), root, np.nan)


def cholesky(a: Tensor) -> Tensor:
    """From the lower triangle. That of the result is all NaN if the matrix is not positive definite."""
    at = arange(a.dim(-1))

    def eliminate(k: Tensor, a: Tensor) -> list[Tensor]:
        column = a[..., k, None] / op.Sqrt(real(a[..., k, k, None, None])).astype(a.dtype)
        finished = where(at[:, None] >= k, column, 0)
        pending = where(at > k, a - column * adjoint(column), a)
        return [where(at.eq(k), finished, pending)]

    [factor] = _repeat(eliminate, [a], a.dim(-1))
    failed = any_of(~(real(diagonal(factor)) > 0), a.rank - 2)
    return where(failed[..., None, None] & (at[:, None] >= at), np.nan, factor)


# Orthogonal factors


def qr(a: Tensor, *, complete: bool) -> tuple[Tensor, Tensor]:
    """By Householder reflections, with LAPACK's signs."""
    count = _shorter_side(a)
    rows = arange(a.dim(-2))[:, None]
    columns = arange(a.dim(-1))

    def reflect(k: Tensor, r: Tensor, normals: Tensor, scales: Tensor) -> list[Tensor]:
        head = r[..., k, k, None, None]
        tail = where(rows > k, r[..., k, None], 0)
        tail_squares = squared_modulus(tail).sum(a.rank - 2, keepdims=True)
        length = op.Sqrt(tail_squares + squared_modulus(head))
        is_done = tail_squares.eq(0) & imag(head).eq(0)
        target = where(real(head) >= 0, -length, length).astype(a.dtype)
        normal = where(rows.eq(k), 1, tail / where(is_done, 1, head - target))
        scale = where(is_done, 0, (target - head) / target)
        r = r - conj(scale) * normal * (adjoint(normal) @ r)
        return [r, where(columns.eq(k), normal, normals), where(columns.eq(k), scale, scales)]

    no_scales = full([a.dims(0, -2), 1, a.dim(-1)], 0, a.dtype)
    r, normals, scales = _repeat(reflect, [a, a, no_scales], count)

    def unreflect(i: Tensor, q: Tensor) -> list[Tensor]:
        normal = normals[..., count - 1 - i, None]
        scale = scales[..., count - 1 - i, None]
        return [q - scale * normal * (adjoint(normal) @ q)]

    width = a.dim(-2) if complete else count
    [q] = _repeat(unreflect, [identity(a, a.dim(-2), width)], count)
    r = where(rows <= columns, r, 0)
    return q, r if complete else r[..., :count, :]


def eigh(a: Tensor) -> tuple[Tensor, Tensor]:
    """The rising eigenvalues and the eigenvectors of a Hermitian matrix, of which only the lower triangle is read."""
    size = a.dim(-1)
    at = arange(size)
    a = where(at[:, None] >= at, a, adjoint(a))
    negligible = modulus(a).max(_matrix_axes(a), keepdims=True) * _epsilon(a)

    def step(partners: Tensor, a: Tensor, v: Tensor) -> tuple[Tensor, list[Tensor]]:
        couplings = diagonal(a[..., partners])[..., None, :]
        turning, rotate = _rotation(real(diagonal(a))[..., None, :], couplings, partners, negligible)
        return turning, [rotate(adjoint(rotate(a))), rotate(v)]

    a, v = _jacobi(step, [a, identity(a, size, size)], size)
    eigenvalues, order = _sorted(real(diagonal(a)), falling=False)
    return eigenvalues, _take(v, order[..., None, :], -1)


def svd(a: Tensor, *, complete: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The falling singular values s, and u and v, such that a = u · diag(s) · vᴴ."""
    rows, columns = a.shape[-2:]
    if isinstance(rows, int) and isinstance(columns, int) and rows < columns:  # fewer columns are less work
        s, u, v = svd(adjoint(a), complete=complete)
        return s, v, u
    size = a.dim(-1)
    count = _shorter_side(a)
    down = a.rank - 2
    scale = op.Max(modulus(a).max(_matrix_axes(a), keepdims=True), 1e-300)  # so that squares stay in range
    a = a / scale.astype(a.dtype)
    noise = _matrix_sums(squared_modulus(a)) * _epsilon(a) ** 2

    # Rotate pairs of columns until all are orthogonal. Their lengths are then the singular values.
    def step(partners: Tensor, a: Tensor, v: Tensor) -> tuple[Tensor, list[Tensor]]:
        squares = squared_modulus(a).sum(down, keepdims=True)
        couplings = (conj(a) * a[..., partners]).sum(down, keepdims=True)
        length_products = op.Sqrt(squares) * op.Sqrt(squares[..., partners])
        negligible = op.Max(length_products, noise) * (4 * _epsilon(a))
        turning, rotate = _rotation(squares, couplings, partners, negligible)
        return turning, [rotate(a), rotate(v)]

    a, v = _jacobi(step, [a, identity(a, size, size)], size)
    lengths, order = _sorted(op.Sqrt(squared_modulus(a).sum(down)), falling=True)
    a = _take(a, order[..., None, :], -1)
    v = _take(v, order[..., None, :], -1)
    # Dividing by the lengths would fail for the columns that are zero; reflections complete the basis.
    u, r = qr(a[..., :count], complete=complete)
    added_columns = (u.dim(-1) - count)[None]
    is_flipped = op.Pad(real(diagonal(r)) < 0, op.Concat([0], added_columns, axis=0), None, [down])
    u = where(is_flipped[..., None, :], -u, u).assume(u.shape)
    return lengths[..., :count] * scale[..., 0], u, v if complete else v[..., :count]


def _jacobi(step: Callable[..., tuple[Tensor, list[Tensor]]], state: Sequence[Tensor], size: Tensor) -> list[Tensor]:
    """Repeat `step(partners, *state) -> (turning, state)` until a whole sweep over the pairs turns nothing.

    In round r, i and j are partners if i + j ≡ r: the pairs of a round are disjoint, and `size` rounds meet them all.
    """

    def one_round(r: Tensor, calm_rounds: Tensor, *state: Tensor) -> Iteration:
        partners = (r - arange(size)) % op.Max(size, 1)
        turning, following = step(partners, *state)
        calm_rounds = where(any_of(turning), 0, calm_rounds + 1)
        return calm_rounds < size, [calm_rounds, *following], []

    return loop(one_round, [constant(0), *state], trips=_SWEEPS * size)[1:]


def _rotation(
    weights: Tensor, couplings: Tensor, partners: Tensor, negligible: Tensor
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Which columns turn, and the rotation that makes each pair's block [[w, c], [c̄, w']] diagonal."""
    couplings = (couplings + conj(couplings[..., partners])) / 2  # partners must agree to the last bit
    strength = modulus(couplings)
    at = arange(partners.size())
    turning = (strength > negligible) & ~partners.eq(at)
    gap = (weights[..., partners] - weights) / (2 * strength)
    side = where(gap.eq(0), (partners - at).astype(gap.dtype), gap)
    tangent = where(turning, op.Sign(side) / (abs(gap) + op.Sqrt(1 + gap * gap)), 0)
    cosine = 1 / op.Sqrt(1 + tangent * tangent)
    sine = where(turning, (cosine * tangent / strength).astype(couplings.dtype) * conj(couplings), 0)

    def rotate(x: Tensor) -> Tensor:
        return x * cosine.astype(x.dtype) - x[..., partners] * sine

    return turning, rotate


def _repeat(step: Callable[..., list[Tensor]], state: Sequence[Tensor], trips: Tensor) -> list[Tensor]:
    """A counted loop whose state keeps its shapes, though their names may not show it."""
    results = loop(lambda i, *current: (None, step(i, *current), []), state, trips=trips)
    return [result.assume(first.shape) for result, first in zip(results, state)]


def _sorted(x: Tensor, *, falling: bool) -> tuple[Tensor, Tensor]:
    """The values and their places, along the last axis."""
    if x.shape[-1] == 0:  # TopK refuses a count that it can see is 0
        return x, full(x.dims(), 0, np.int64)
    return op.TopK(x, x.dims(-1), largest=falling)


def _take(x: Tensor, positions: Tensor, axis: int) -> Tensor:
    return op.GatherElements(x, positions.expand(x.dims()), axis=axis).assume(x.shape)


def _matrix_axes(a: Tensor) -> list[int]:
    return [a.rank - 2, a.rank - 1]


def _matrix_sums(a: Tensor) -> Tensor:
    return a.sum(_matrix_axes(a), keepdims=True)


def _shorter_side(a: Tensor) -> Tensor:
    return a.dim(-1) if a.shape[-1] == a.shape[-2] else op.Min(a.dim(-2), a.dim(-1))


def _epsilon(a: Tensor) -> float:
    return float(np.finfo(a.dtype).eps)
