"""Matrix products and determinants."""

from __future__ import annotations

import numpy as np

from graphport.exporter.tensorflow.ops import tf
from graphport.exporter.tensorflow.registry import primitive
from graphport.ir import Tensor, full, op, rank_of, stack, values

_DOTS = "…"  # an ellipsis as one character


@primitive("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.known_shape is None or b.known_shape is None:
        return _matmul_of_any_rank(a, b)
    if a.rank == 1:
        return (a.unsqueeze(0) @ b).squeeze(-2 if b.rank > 1 else -1)
    if b.rank == 1:
        return (a @ b.unsqueeze(1)).squeeze(-1)
    return tf.MatMul(a, b) if a.rank == b.rank == 2 else tf.BatchMatMulV2(a, b)


def _matmul_of_any_rank(a: Tensor, b: Tensor) -> Tensor:
    """Either may turn out to be a vector, which is given a second axis for the product."""
    are_matrices = stack([rank_of(a), rank_of(b)]) > 1
    padding = [full(~are_matrices[i], 1, np.int64) for i in (0, 1)]
    y = tf.BatchMatMulV2(a.reshape(padding[0], a.dims()), b.reshape(b.dims(), padding[1]))
    return y.reshape(y.dims(0, -2), op.Compress(y.dims(-2), are_matrices, axis=0))


@primitive("Gemm")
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
    y = tf.MatMul(a, b, transpose_a=bool(transA), transpose_b=bool(transB)).assume([None, None])
    y = _scaled(y, alpha)
    if c is None or beta == 0:
        return y
    is_bias = b.known_shape is not None and c.known_shape == (b.shape[0 if transB else 1],)
    return tf.BiasAdd(y, _scaled(c, beta)) if is_bias else y + _scaled(c, beta)


def _scaled(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    return x * factor if values.is_float(x.dtype) else (x.astype(np.float64) * factor).astype(x.dtype)


@primitive("Einsum")
def einsum(*xs: Tensor, equation: str) -> Tensor:
    """TensorFlow's takes one or two operands and an explicit result, and broadcasts no named axis."""
    left, arrow, result = equation.replace(" ", "").replace("...", _DOTS).partition("->")
    if not arrow:
        once = [label for label in left if label.isalpha() and left.count(label) == 1]
        result = _DOTS * (_DOTS in left) + "".join(sorted(once))
    if _DOTS in left and _DOTS not in result:
        kept = op.Einsum(*xs, equation=f"{left}->{_DOTS}{result}".replace(_DOTS, "..."))
        return kept.sum(range(kept.rank - len(result)))
    (y, held), *rest = _without_broadcasting(xs, left.split(","))
    if not rest:
        return tf.Einsum([y], equation=f"{held}->{result}".replace(_DOTS, "..."))
    for i, (x, term) in enumerate(rest, 1):
        needed = result + "".join(later for _, later in rest[i:])
        kept = result if i == len(rest) else "".join(label for label in dict.fromkeys(held + term) if label in needed)
        y = tf.Einsum([y, x], equation=f"{held},{term}->{kept}".replace(_DOTS, "..."))
        held = kept
    return y


def _without_broadcasting(xs: tuple[Tensor, ...], terms: list[str]) -> list[tuple[Tensor, str]]:
    """Drop each axis of size 1 whose label is of another size elsewhere."""
    places = [_axes(x, term) for x, term in zip(xs, terms)]
    larger = {label for x, axes in zip(xs, places) for axis, label in axes.items() if x.shape[axis] != 1}
    operands = []
    for x, term, axes in zip(xs, terms, places):
        dropped = {axis: label for axis, label in axes.items() if x.shape[axis] == 1 and label in larger}
        operands.append((x.squeeze(list(dropped)), "".join(label for label in term if label not in dropped.values())))
    return operands


def _axes(x: Tensor, term: str) -> dict[int, str]:
    front, _, back = term.partition(_DOTS)
    return {} if x.known_shape is None else dict(enumerate(front)) | dict(enumerate(back, x.rank - len(back)))


@primitive("Det")
def determinant(x: Tensor) -> Tensor:
    return tf.MatrixDeterminant(x)
