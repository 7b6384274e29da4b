"""Products, and factorizations as loops of standard ops, for real or complex matrices in the last two axes.

Each step updates every matrix of the batch whole, through masks, so that no shape changes from step to step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphport.ir import Tensor, any_of, arange, constant, full, loop, op, where
from graphport.maths.complex import adjoint, conj, imag, modulus, real, squared_modulus

_SWEEPS = 40  # Jacobi's method converges quadratically, and needs about ten


def gemm(a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float = 1, beta: float = 1, **flips: int) -> Tensor:
    """ONNX's Gemm. As in BLAS, c is not read if beta is 0."""
    y = (a.transpose() if flips.get("transA") else a) @ (b.transpose() if flips.get("transB") else b)
    y = y if alpha == 1 else y * alpha
    return y if c is None or beta == 0 else y + (c if beta == 1 else c * beta)


def eye(rows: Any, columns: Any) -> Tensor:
    """Where the diagonal is."""
    return arange(rows)[:, None].eq(arange(columns))


def identity(like: Tensor, rows: Any, columns: Any) -> Tensor:
    """An identity matrix for each of the batch."""
    return eye(rows, columns).astype(like.dtype).expand(like.dims(0, -2), rows, columns)


def diagonal(a: Tensor) -> Tensor:
    rows = a.dim(-2)
    columns = a.dim(-1)
    count = rows if a.shape[-1] == a.shape[-2] else op.Min(rows, columns)
    return op.Gather(a.reshape(a.dims(0, -2), rows * columns), arange(count) * (columns + 1), axis=-1)


def lu(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """L (less its unit diagonal) and U in one matrix, the order of the rows, and that permutation's sign."""
    at = arange(a.dim(-1))

    def step(k: Tensor, a: Tensor, order: Tensor, sign: Tensor) -> list[Tensor]:
        pivot = op.ArgMax(where(at >= k, modulus(a[..., k]), -1), axis=a.rank - 2)
        swap = where(at.eq(k), pivot, where(at.eq(pivot), k, at))
        a = _take(a, swap[..., None], -2)
        row = a[..., None, k, :]
        column = a[..., k, None]
        factors = where(row[..., k, None].eq(0), column, column / row[..., k, None])
        a = where(at[:, None] > k, where(at > k, a - factors * row, where(at.eq(k), factors, a)), a)
        return [a, _take(order, swap, -1), where(pivot[..., 0].eq(k), sign, -sign)]

    start = [a, at.expand(a.dims(0, -1)), full(a.dims(0, -2), 1, a.dtype)]
    packed, order, sign = _repeat(step, start, a.dim(-1))
    return packed, order, sign


def determinant(a: Tensor) -> Tensor:
    packed, _, sign = lu(a)
    return sign * diagonal(packed).prod(a.rank - 2)


def solve_triangular(a: Tensor, b: Tensor, *, lower: bool) -> Tensor:
    """The other triangle is not read. The batches broadcast."""
    size = a.dim(-1)
    at = arange(a.dim(-1))[:, None]

    def step(i: Tensor, b: Tensor) -> list[Tensor]:
        k = i if lower else size - 1 - i
        solved = b[..., None, k, :] / a[..., k, k, None, None]
        return [where(at.eq(k), solved, where(at > k if lower else at < k, b - a[..., k, None] * solved, b))]

    return _repeat(step, [b.expand(a.dims(0, -2), 1, 1)], size)[0]


def solve(a: Tensor, b: Tensor) -> Tensor:
    packed, order, _ = lu(a)
    unit = where(eye(a.dim(-1), a.dim(-1)), 1, packed)
    return solve_triangular(packed, solve_triangular(unit, _take(b, order[..., None], -2), lower=True), lower=False)


def inverse(a: Tensor) -> Tensor:
    return solve(a, identity(a, a.dim(-1), a.dim(-1)))


def square_root(a: Tensor) -> Tensor:
    """The principal root, by Denman and Beavers's iteration; NaN where that does not settle, as if there is none."""
    matrix = [a.rank - 2, a.rank - 1]

    def is_far(x: Tensor, y: Tensor, tolerance: float) -> Tensor:
        return modulus(x - y).sum(matrix, keepdims=True) > modulus(y).sum(matrix, keepdims=True) * tolerance

    def step(_: Tensor, root: Tensor, reciprocal: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        better = [((x + inverse(y)) / 2).assume(a.shape) for x, y in ((root, reciprocal), (reciprocal, root))]
        return any_of(is_far(better[0], root, 1e-12)), better, []

    root = loop(step, [a, identity(a, a.dim(-1), a.dim(-1))], trips=200)[0]
    return where(is_far(root @ root, a, 1e-8), np.nan, root)


def cholesky(a: Tensor) -> Tensor:
    """From the lower triangle. A matrix that is not positive definite leaves NaNs on the diagonal."""
    at = arange(a.dim(-1))

    def step(k: Tensor, a: Tensor) -> list[Tensor]:
        column = a[..., k, None] / op.Sqrt(real(a[..., k, k, None, None])).astype(a.dtype)
        finished = where(at[:, None] >= k, column, 0)
        return [where(at.eq(k), finished, where(at > k, a - column * adjoint(column), a))]

    return _repeat(step, [a], a.dim(-1))[0]


def qr(a: Tensor, *, complete: bool) -> tuple[Tensor, Tensor]:
    """By Householder reflections, with LAPACK's signs."""
    rows = a.dim(-2)
    count = _shorter_side(a)
    down = arange(rows)[:, None]
    across = arange(a.dim(-1))

    def reflect(k: Tensor, r: Tensor, vectors: Tensor, scales: Tensor) -> list[Tensor]:
        head = r[..., k, k, None, None]
        tail = where(down > k, r[..., k, None], 0)
        rest = squared_modulus(tail).sum(a.rank - 2, keepdims=True)
        length = op.Sqrt(rest + squared_modulus(head))
        is_done = rest.eq(0) & imag(head).eq(0)
        target = where(real(head) >= 0, -length, length).astype(a.dtype)
        v = where(down.eq(k), 1, tail / where(is_done, 1, head - target))
        scale = where(is_done, 0, (target - head) / target)
        r = r - conj(scale) * v * (adjoint(v) @ r)
        return [r, where(across.eq(k), v, vectors), where(across.eq(k), scale, scales)]

    r, vectors, scales = _repeat(reflect, [a, a, full([a.dims(0, -2), 1, a.dim(-1)], 0, a.dtype)], count)

    def unreflect(i: Tensor, q: Tensor) -> list[Tensor]:
        v = vectors[..., count - 1 - i, None]
        scale = scales[..., count - 1 - i, None]
        return [q - scale * v * (adjoint(v) @ q)]

    (q,) = _repeat(unreflect, [identity(a, rows, rows if complete else count)], count)
    r = where(down <= across, r, 0)
    return q, r if complete else r[..., :count, :]


def eigh(a: Tensor) -> tuple[Tensor, Tensor]:
    """The rising eigenvalues and the eigenvectors of a Hermitian matrix, of which only the lower triangle is read."""
    size = a.dim(-1)
    at = arange(a.dim(-1))
    a = where(at[:, None] >= at, a, adjoint(a))
    negligible = modulus(a).max([a.rank - 2, a.rank - 1], keepdims=True) * _epsilon(a)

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
    scale = op.Max(modulus(a).max([down, down + 1], keepdims=True), 1e-300)  # so that squares stay in range
    a = a / scale.astype(a.dtype)
    noise = squared_modulus(a).sum([down, down + 1], keepdims=True) * _epsilon(a) ** 2

    # Rotate pairs of columns until all are orthogonal. Their lengths are then the singular values.
    def step(partners: Tensor, a: Tensor, v: Tensor) -> tuple[Tensor, list[Tensor]]:
        squares = squared_modulus(a).sum(down, keepdims=True)
        couplings = (conj(a) * a[..., partners]).sum(down, keepdims=True)
        negligible = op.Max(op.Sqrt(squares) * op.Sqrt(squares[..., partners]) * _epsilon(a), noise * _epsilon(a))
        turning, rotate = _rotation(squares, couplings, partners, 4 * negligible)
        return turning, [rotate(a), rotate(v)]

    a, v = _jacobi(step, [a, identity(a, size, size)], size)
    lengths, order = _sorted(op.Sqrt(squared_modulus(a).sum(down)), falling=True)
    a = _take(a, order[..., None, :], -1)
    v = _take(v, order[..., None, :], -1)
    # Dividing by the lengths would fail for the columns that are zero; reflections complete the basis.
    u, r = qr(a[..., :count], complete=complete)
    flipped = op.Pad(real(diagonal(r)) < 0, op.Concat([0], (u.dim(-1) - count)[None], axis=0), None, [down])
    u = where(flipped[..., None, :], -u, u).assume(u.shape)
    return lengths[..., :count] * scale[..., 0], u, v if complete else v[..., :count]


def _jacobi(step: Callable[..., tuple[Tensor, list[Tensor]]], state: Sequence[Tensor], size: Tensor) -> list[Tensor]:
    """Repeat `step(partners, *state) -> (turning, state)` until a whole sweep over the pairs turns nothing.

    In round r, i and j are partners if i + j ≡ r: the pairs of a round are disjoint, and `size` rounds meet them all.
    """

    def body(r: Tensor, calm: Tensor, *state: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        turning, following = step((r - arange(size)) % op.Max(size, 1), *state)
        calm = where(any_of(turning), 0, calm + 1)
        return calm < size, [calm, *following], []

    return loop(body, [constant(0), *state], trips=_SWEEPS * size)[1:]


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
    return turning, lambda x: x * cosine.astype(x.dtype) - x[..., partners] * sine


def _repeat(step: Callable[..., list[Tensor]], state: Sequence[Tensor], trips: Tensor) -> list[Tensor]:
    """A counted loop whose state keeps its shapes, though their names may not show it."""
    results = loop(lambda i, *current: (None, step(i, *current), []), state, trips=trips)
    return [result.assume(first.shape) for result, first in zip(results, state)]


def _sorted(x: Tensor, *, falling: bool) -> tuple[Tensor, Tensor]:
    """The values and their places, along the last axis. TopK refuses a count that it can see is 0."""
    return (x, full(x.dims(), 0, np.int64)) if x.shape[-1] == 0 else op.TopK(x, x.dims(-1), largest=falling)


def _take(x: Tensor, positions: Tensor, axis: int) -> Tensor:
    return op.GatherElements(x, positions.expand(x.dims()), axis=axis).assume(x.shape)


def _shorter_side(a: Tensor) -> Tensor:
    return a.dim(-1) if a.shape[-1] == a.shape[-2] else op.Min(a.dim(-2), a.dim(-1))


def _epsilon(a: Tensor) -> float:
    return float(np.finfo(a.dtype).eps)
