"""Matrix products and determinants."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from graphport.ir import Tensor, arange, op, vector
from graphport.ir.shapes import subscripts_of
from graphport.maths import linalg
from graphport.passes.decompose.registry import DECOMPOSITIONS, decomposition, plain_form

_DOTS = "…"  # an ellipsis as one character

DECOMPOSITIONS.add({"Det": linalg.determinant, "Gemm": linalg.gemm})


@plain_form("MatMul")
def product_of_matrices(a: Tensor, b: Tensor) -> Tensor | None:
    """Neither factor is seen to be a vector."""
    if a.known_shape is None or b.known_shape is None:
        return None
    if a.rank == 1:
        return (a.unsqueeze(0) @ b).squeeze(-2 if b.rank > 1 else -1)
    if b.rank == 1:
        return (a @ b.unsqueeze(1)).squeeze(-1)
    return None


class _Operand(NamedTuple):
    """Of an Einsum."""

    tensor: Tensor
    labels: str


@plain_form("Einsum")
def einsum_of_pairs(*xs: Tensor, equation: str) -> Tensor | None:
    """There are one or two operands, the result is spelled out, and no named axis is broadcast."""
    left, arrow, result = equation.replace(" ", "").replace("...", _DOTS).partition("->")
    if not arrow:
        once = [label for label in left if label.isalpha() and left.count(label) == 1]
        result = _DOTS * (_DOTS in left) + "".join(sorted(once))
    given = [_Operand(x, labels) for x, labels in zip(xs, left.split(","))]
    if _DOTS in left and _DOTS not in result:
        kept = _einsum(given, _DOTS + result)
        return kept.sum(range(kept.rank - len(result)))
    operands = _without_broadcasting(given)
    if len(operands) <= 2:
        is_plain = arrow and " " not in equation and operands == given
        return None if is_plain else _einsum(operands, result)
    first, second, *rest = operands
    needed = result + "".join(operand.labels for operand in rest)
    labels = "".join(label for label in dict.fromkeys(first.labels + second.labels) if label in needed)
    return _einsum([_Operand(_einsum([first, second], labels), labels), *rest], result)


def _einsum(operands: Sequence[_Operand], result: str) -> Tensor:
    left = ",".join(operand.labels for operand in operands)
    equation = f"{left}->{result}".replace(_DOTS, "...")
    return op.Einsum(*(operand.tensor for operand in operands), equation=equation)


def _without_broadcasting(operands: Sequence[_Operand]) -> list[_Operand]:
    """Drop each axis of size 1 whose label is of another size elsewhere."""
    larger: set[str] = set()
    for operand in operands:
        larger.update(label for axis, label in _named_axes(operand).items() if operand.tensor.shape[axis] != 1)
    narrowed = []
    for operand in operands:
        x = operand.tensor
        named = _named_axes(operand)
        dropped = {axis: label for axis, label in named.items() if x.shape[axis] == 1 and label in larger}
        labels = "".join(label for label in operand.labels if label not in dropped.values())
        narrowed.append(_Operand(x.squeeze(list(dropped)), labels))
    return narrowed


def _named_axes(operand: _Operand) -> dict[int, str]:
    if operand.tensor.known_shape is None:
        return {}
    front, _, back = operand.labels.partition(_DOTS)
    return dict(enumerate(front)) | dict(enumerate(back, operand.tensor.rank - len(back)))


@decomposition("Einsum")
def einsum_by_matmul(*xs: Tensor, equation: str) -> Tensor:
    terms, result = subscripts_of(equation, [x.rank for x in xs])
    operands = _without_broadcasting([_Operand(x, labels) for x, labels in zip(xs, terms)])
    operands = [_on_diagonals(operand) for operand in operands]
    if len(operands) == 1:
        return _arranged(_summed(operands[0], result), result)
    first, second = operands
    left = _summed(first, result + second.labels)
    right = _summed(second, result + first.labels)
    return _arranged(_contracted(left, right, result), result)


def _on_diagonals(operand: _Operand) -> _Operand:
    """Each label once: where one is repeated, only the cells at which its axes agree count."""
    x, labels = operand
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            first = labels.index(label)
            second = labels.index(label, first + 1)
            size = x.dim(first)
            square = x.moveaxis(second, -1).moveaxis(first, -2)
            x = op.Gather(square.reshape(square.dims(0, -2), size * size), arange(size) * (size + 1), axis=-1)
            labels = labels.replace(label, "", 2) + label
    return _Operand(x, labels)


def _summed(operand: _Operand, needed: str) -> _Operand:
    """Over the axes whose labels are not needed."""
    axes = [axis for axis, label in enumerate(operand.labels) if label not in needed]
    labels = "".join(label for label in operand.labels if label in needed)
    return _Operand(operand.tensor.sum(axes), labels)


def _arranged(operand: _Operand, labels: str) -> Tensor:
    return operand.tensor.transpose([operand.labels.index(label) for label in labels])


def _contracted(left: _Operand, right: _Operand, result: str) -> _Operand:
    """One MatMul of [*batch, rows, inner] and [*batch, inner, columns]."""
    batch = "".join(label for label in result if label in left.labels and label in right.labels)
    inner = "".join(label for label in left.labels if label not in result)
    rows = "".join(label for label in left.labels if label not in right.labels)
    columns = "".join(label for label in right.labels if label not in left.labels)
    a = _arranged(left, batch + rows + inner)
    b = _arranged(right, batch + inner + columns)
    row_sizes = a.dims(len(batch), len(batch + rows))
    column_sizes = b.dims(len(batch + inner))
    depth = a.dims(len(batch + rows)).prod()
    stays_a_stack = rows and not batch
    a = a.reshape(a.dims(0, len(batch)), row_sizes if stays_a_stack else row_sizes.prod(), depth)
    y = a @ b.reshape(b.dims(0, len(batch)), depth, column_sizes.prod())
    sizes = vector(y.dims(0, len(batch)), row_sizes, column_sizes)
    return _Operand(y.reshape(sizes), batch + rows + columns)
