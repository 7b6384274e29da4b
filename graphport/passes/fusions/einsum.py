"""Einsums of two tensors as MatMul, whose weights onnxruntime packs in advance and whose neighbors it fuses."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from graphport.ir import Dim, Tensor, dims
from graphport.ir.shapes import subscripts_of
from graphport.passes.patterns import Patterns

rules = Patterns()


class _Operand(NamedTuple):
    tensor: Tensor
    letters: str

    def dim(self, letter: str) -> Dim:
        return self.tensor.shape[self.letters.index(letter)]

    def sizes(self, letters: Sequence[str]) -> list[Tensor]:
        return [self.tensor.dims(axis, axis + 1) for axis in map(self.letters.index, letters)]

    def grouped(self, *groups: Sequence[str]) -> Tensor:
        """The tensor with one axis for each group of letters."""
        order = [self.letters.index(letter) for group in groups for letter in group]
        if all(len(group) == 1 for group in groups):
            return self.tensor.transpose(order)
        sizes = [self._merged_size(group) for group in groups]
        return self.tensor.transpose(order).reshape(sizes)

    def _merged_size(self, letters: Sequence[str]) -> int | Tensor:
        size = dims.product(map(self.dim, letters))
        return size if isinstance(size, int) else functools.reduce(operator.mul, self.sizes(letters))


@rules.on("Einsum")
def _matrix_product(y: Tensor, *tensors: Tensor, equation: str) -> Tensor | None:
    terms, result = subscripts_of(equation, [x.rank for x in tensors])
    if len(tensors) != 2 or y.dtype.kind != "f" or not _is_plain_product(terms, result):
        return None
    left, right = map(_Operand, tensors, terms)
    # The operand that gives the result's last axis goes on the right, which spares a Transpose.
    if result and result[-1] not in right.letters and right.tensor.value.const_value is None:
        left, right = right, left

    inner = [letter for letter in left.letters if letter not in result]
    batch = [letter for letter in result if letter in left.letters and letter in right.letters]
    rows = [letter for letter in result if letter not in right.letters]
    columns = [letter for letter in result if letter not in left.letters]
    if not inner or any(_broadcasts(left.dim(letter), right.dim(letter)) for letter in inner):
        return None

    keeps_rows_apart = bool(rows) and not batch  # MatMul takes any number of axes as rows
    if keeps_rows_apart:
        product = left.grouped(*rows, inner) @ right.grouped(inner, columns)
    else:
        product = left.grouped(*batch, rows, inner) @ right.grouped(*batch, inner, columns)
    if len(columns) != 1 or not (len(rows) == 1 or keeps_rows_apart):
        product = product.reshape(product.dims(0, len(batch)), left.sizes(rows), right.sizes(columns))
    if not result:
        return product
    axes = [*batch, *rows, *columns]
    return product.transpose([axes.index(letter) for letter in result])


def _is_plain_product(terms: list[str], result: str) -> bool:
    """No diagonals, and no axis that one operand sums over by itself."""
    if any(len(set(term)) < len(term) for term in (*terms, result)):
        return False
    left, right = map(set, terms)
    return left ^ right <= set(result)


def _broadcasts(a: Dim, b: Dim) -> bool:
    return a != b and 1 in (a, b)
