"""Einsums of two tensors as MatMul, whose weights onnxruntime packs in advance and whose neighbours it fuses."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

from graphport.ir import Tensor, dims
from graphport.passes.patterns import Rules

rules = Rules()


@rules.on("Einsum")
def _matrix_product(y: Tensor, *operands: Tensor, equation: str) -> Tensor | None:
    terms = _terms(equation, [*operands, y])
    if terms is None or len(operands) != 2 or y.dtype.kind != "f":
        return None
    (a, b), (left, right, out) = operands, terms
    if any(set(one) - set(other) - set(out) for one, other in ((left, right), (right, left))):
        return None
    # The operand that gives the result's last axis goes on the right, which spares a Transpose.
    if out and out[-1] not in right and b.value.const_value is None:
        a, b, left, right = b, a, right, left
    inner = [letter for letter in left if letter not in out]
    batch = [letter for letter in out if letter in left and letter in right]
    rows, columns = ([letter for letter in out if letter not in other] for other in (right, left))
    sizes = [(a.shape[left.index(letter)], b.shape[right.index(letter)]) for letter in inner]
    if not inner or any(ours != theirs and 1 in (ours, theirs) for ours, theirs in sizes):
        return None
    stacked = [[letter] for letter in batch]
    if not batch and rows:  # MatMul takes any number of axes as rows
        product = _grouped(a, left, [*([letter] for letter in rows), inner]) @ _grouped(b, right, [inner, columns])
    else:
        product = _grouped(a, left, [*stacked, rows, inner]) @ _grouped(b, right, [*stacked, inner, columns])
    if len(columns) != 1 or (len(rows) != 1 and (batch or not rows)):
        product = product.reshape(product.dims(0, len(batch)), _sizes(a, left, rows), _sizes(b, right, columns))
    return product.transpose([[*batch, *rows, *columns].index(letter) for letter in out]) if out else product


def _terms(equation: str, tensors: Sequence[Tensor]) -> list[list[Any]] | None:
    """Each tensor's letters, with the axes of an ellipsis as numbers from its end; None if a letter repeats."""
    texts = equation.replace(" ", "").replace("->", ",").split(",")
    if len(texts) != len(tensors):
        return None
    terms = []
    for text, tensor in zip(texts, tensors):
        before, _, after = text.partition("...")
        terms.append([*before, *range(len(before) + len(after) - tensor.rank, 0), *after])
    return terms if all(len(set(term)) == len(term) for term in terms) else None


def _sizes(x: Tensor, term: list[Any], letters: list[Any]) -> list[Tensor]:
    return [x.dims(axis, axis + 1) for axis in map(term.index, letters)]


def _grouped(x: Tensor, term: list[Any], groups: list[list[Any]]) -> Tensor:
    """`x` with one axis for each group of letters."""
    order = [term.index(letter) for group in groups for letter in group]
    if all(len(group) == 1 for group in groups):
        return x.transpose(order)
    merged = [dims.product(x.shape[term.index(letter)] for letter in group) for group in groups]
    sizes = [
        size if isinstance(size, int) else functools.reduce(operator.mul, _sizes(x, term, group))
        for size, group in zip(merged, groups)
    ]
    return x.transpose(order).reshape(sizes)
