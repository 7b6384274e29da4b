"""Products of matrices and tensors."""

from __future__ import annotations

from collections.abc import Sequence

from graphport.autodiff.registry import Gradients, gradient
from graphport.ir import Iteration, Tensor, arange, loop, op, where
from graphport.ir.shapes import subscripts_of
from graphport.maths.axes import places_along


@gradient("MatMul")
def matmul(g: Tensor, out: Tensor, a: Tensor, b: Tensor) -> Gradients:
    if b.known_shape is not None and b.rank == 2:  # a layer: one product sums over all of the batch
        return g @ b.transpose(), op.Gemm(_rows(a), _rows(g), transA=1)
    return _product_gradients(g, a, b)


def _product_gradients(g: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """A vector counts as a matrix of one column on the right, and of one row on the left."""
    if b.rank == 1:
        da, db = _product_gradients(g.unsqueeze(-1), a, b.unsqueeze(1))
        return da, db.squeeze(1)
    if a.rank == 1:
        da, db = _product_gradients(g.unsqueeze(-2), a.unsqueeze(0), b)
        return da.squeeze(0), db
    return (g @ b.swapaxes(-1, -2)).sum_like(a), (a.swapaxes(-1, -2) @ g).sum_like(b)


@gradient("Gemm")
def gemm(
    g: Tensor,
    out: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Gradients:
    def product(x: Tensor, y: Tensor, flip_x: int, flip_y: int) -> Tensor:
        return op.Gemm(x, y, alpha=alpha, transA=flip_x, transB=flip_y)

    da = product(b, g, transB, 1) if transA else product(g, b, 0, not transB)
    db = product(g, a, 1, transA) if transB else product(a, g, not transA, 0)
    if c is None:
        return da, db
    scaled = g if beta == 1 else g * beta
    return da, db, scaled.sum_like(c)


@gradient("Einsum")
def einsum(g: Tensor, out: Tensor, *operands: Tensor, equation: str, wanted: Sequence[bool]) -> Gradients:
    terms, result = subscripts_of(equation, [x.rank for x in operands])
    gradients: list[Tensor | None] = [None] * len(operands)
    for i, x in enumerate(operands):
        if wanted[i]:
            others = [*operands[:i], *operands[i + 1 :]]
            gradients[i] = _contract(g, result, x, terms[i], others, terms[:i] + terms[i + 1 :])
    return gradients


@gradient("Det")
def det(g: Tensor, out: Tensor, x: Tensor) -> Gradients:
    """The cofactor (i, j) is the determinant with row i replaced by unit vector j. That holds for singular x too."""
    positions = arange(x.dim(-1))
    units = positions[:, None, None].eq(positions).astype(x.dtype)

    def cofactors(i: Tensor) -> Iteration:
        return None, [], [op.Det(where(positions[:, None].eq(i), units, x.unsqueeze(-3)))]

    (rows,) = loop(cofactors, [], trips=x.dim(-1))
    return (rows.moveaxis(0, -2) * g.unsqueeze(-1, -2),)


def _rows(x: Tensor) -> Tensor:
    return x if x.known_shape is not None and x.rank == 2 else op.Flatten(x, axis=-1)


def _contract(g: Tensor, result: str, x: Tensor, term: str, others: list[Tensor], their_terms: list[str]) -> Tensor:
    """Swap the roles of x and the result. Axes that only x has are then repeated, and diagonals spread out."""
    elsewhere = result + "".join(their_terms)
    kept = [axis for axis, letter in enumerate(term) if letter in elsewhere and term.index(letter) == axis]
    subscripts = "".join(term[axis] for axis in kept)
    if not result:  # onnxruntime's Einsum takes no scalars
        dx = g * op.Einsum(*others, equation=f"{','.join(their_terms)}->{subscripts}") if others else g
    else:
        dx = op.Einsum(g, *others, equation=f"{','.join([result, *their_terms])}->{subscripts}")
    dx = dx.unsqueeze([axis for axis in range(x.rank) if axis not in kept])
    for axis, letter in enumerate(term):
        first = term.index(letter)
        if first != axis:
            dx = dx * places_along(x, first).eq(places_along(x, axis)).astype(x.dtype)
    return dx.expand(x.dims()).sum_like(x)
