"""Einsums of two tensors as MatMul, whose weights onnxruntime packs in advance and whose neighbors it fuses."""

from __future__ import annotations

import functools
import operator

from graphport.ir import Tensor, dims
from graphport.ir.shapes import subscripts_of
from graphport.passes.patterns import Rules

rules = Rules()


@rules.on("Einsum")
def _matrix_product(y: Tensor, *operands: Tensor, equation: str) -> Tensor | None:
    terms, out = subscripts_of(equation, [x.rank for x in operands])
    if len(operands) != 2 or y.dtype.kind != "f" or any(len(set(term)) < len(term) for term in (*terms, out)):
        return None
    a, b = operands
    left, right = terms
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


def _sizes(x: Tensor, term: str, letters: list[str]) -> list[Tensor]:
    return [x.dims(axis, axis + 1) for axis in map(term.index, letters)]


def _grouped(x: Tensor, term: str, groups: list[list[str]]) -> Tensor:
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
