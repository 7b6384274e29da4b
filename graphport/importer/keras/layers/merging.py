"""The layers that merge several tensors, and their masks."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

from graphport.errors import InvalidModel
from graphport.importer.keras.layers.core import EPSILON
from graphport.importer.keras.promotion import promoted
from graphport.importer.keras.registry import rule
from graphport.importer.keras.values import Version
from graphport.ir import Tensor, any_of, concat, full, op, where
from graphport.maths.axes import from_front
from graphport.maths.normalization import l2_normalize
from graphport.maths.reductions import all_true

Masks = Sequence[Tensor | None]


def _aligned(inputs: Sequence[Tensor]) -> list[Tensor]:
    """In one type and rank. Unlike in broadcasting, the missing axes go right after the batch."""
    rank = max(x.rank for x in inputs)
    return [x.unsqueeze(range(1, 1 + rank - x.rank)) for x in promoted(*inputs)]


@rule("Add")
def add(inputs: Sequence[Tensor]) -> Tensor:
    return functools.reduce(operator.add, _aligned(inputs))


@rule("Subtract")
def subtract(inputs: Sequence[Tensor]) -> Tensor:
    minuend, subtrahend = _aligned(inputs)
    return minuend - subtrahend


@rule("Average")
def average(inputs: Sequence[Tensor]) -> Tensor:
    total, count = promoted(add(inputs), float(len(inputs)))
    return total / count


@rule("Multiply")
def multiply(inputs: Sequence[Tensor], mask: Masks | None = None) -> Tensor:
    """A masked factor is left out. Where all are, the product is 0."""
    factors = _aligned(inputs)
    if mask is None:
        return functools.reduce(operator.mul, factors)
    factors = [x if each is None else where(each.unsqueeze(-1), x, 1) for x, each in zip(factors, mask)]
    product = functools.reduce(operator.mul, factors)
    present = [each for each in mask if each is not None]
    if len(present) < len(mask):
        return product
    return where(merged_mask(present, any_will_do=True).unsqueeze(-1), product, 0)


@rule("Maximum", "Minimum")
def extreme(inputs: Sequence[Tensor], mask: Masks | None = None, *, kind: str) -> Tensor:
    """A masked value gives way to the other."""
    pick = op.Max if kind == "Maximum" else op.Min
    masks = [None if each is None else each.unsqueeze(-1) for each in mask or [None] * len(inputs)]
    (result, result_mask), *rest = zip(_aligned(inputs), masks)
    for x, x_mask in rest:
        if x_mask is not None:
            x = where(x_mask, x, result)
        if result_mask is not None:
            result = where(result_mask, result, x)
        result = pick(result, x)
        result_mask = None if x_mask is None or result_mask is None else result_mask | x_mask
    return result


@rule("Concatenate")
def concatenate(inputs: Sequence[Tensor] | Tensor, *, axis: int = -1) -> Tensor:
    if isinstance(inputs, Tensor):  # Keras 2 writes a list of one like the tensor alone
        return inputs
    return concat(promoted(*inputs), axis)


@rule("Dot")
def dot(inputs: Sequence[Tensor], *, axes: int | Sequence[int], normalize: bool = False, version: Version) -> Tensor:
    """For each sample, the sum over one axis of each. The result has the other axes of x, then those of y."""
    x, y = promoted(*inputs)
    x_axis, y_axis = (axes, axes) if isinstance(axes, int) else axes
    if 0 in (from_front(x_axis, x), from_front(y_axis, y)):
        raise InvalidModel("it cannot sum over the batch")
    x = x.moveaxis(x_axis, -1)
    y = y.moveaxis(y_axis, 1)
    if normalize:
        smallest_square = EPSILON**2 if version >= (3, 0) else 1e-12
        x = l2_normalize(x, [x.rank - 1], smallest_square)
        y = l2_normalize(y, [1], smallest_square)
    rows = x.reshape(x.dim(0), x.dims(1, -1).prod(), x.dim(-1))
    columns = y.reshape(y.dims(0, 2), y.dims(2).prod())
    if x.rank == y.rank == 2:
        return (rows @ columns).squeeze(1)
    return (rows @ columns).reshape(x.dims(0, -1), y.dims(2))


@rule("mask.Merge")
def merged_mask(masks: Sequence[Tensor], any_will_do: bool) -> Tensor:
    combine: Callable[[Tensor, Tensor], Tensor] = operator.or_ if any_will_do else operator.and_
    return functools.reduce(combine, masks)


@rule("mask.Concatenate")
def concatenated_mask(inputs: Sequence[Tensor], masks: Masks, axis: int, any_will_do: bool) -> Tensor:
    """A tensor without a mask counts everywhere."""
    parts = []
    for x, mask in zip(inputs, masks):
        if mask is None:
            mask = full(x.dims(0, -1), True, bool)
        parts.append(mask.unsqueeze(-1) if mask.rank < x.rank else mask)
    joined = concat(parts, axis)
    return any_of(joined, -1) if any_will_do else all_true(joined, [-1])
