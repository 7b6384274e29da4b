"""Ragged tensors wrapped as variants, and lists of them: how `tf.map_fn` goes through a ragged tensor's rows."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from graphport.errors import Unsupported
from graphport.importer.tensorflow.lists import TensorList
from graphport.importer.tensorflow.registry import tf_rule
from graphport.importer.tensorflow.values import Composite
from graphport.ir import Tensor, constant, op, vector


@dataclass(frozen=True)
class Ragged(Composite):
    """One ragged tensor: the int64 lengths of its rows at each level, outermost first, and then its values."""

    columns: tuple[Tensor, ...]


@dataclass(frozen=True)
class RaggedList(Composite):
    """A list or vector of ragged tensors, as one list for each of their columns."""

    length: Tensor
    columns: tuple[TensorList, ...] = ()  # none until something is written

    def shaped_for(self, dtypes: Sequence[np.dtype]) -> Self:
        if self.columns:
            return self
        return replace(self, columns=tuple(TensorList(dtype, self.length) for dtype in dtypes))

    def form(self) -> Hashable:
        return tuple(column.form() for column in self.columns)

    def like(self, other: Self) -> Self:
        ours = self.shaped_for([column.dtype for column in other.columns])
        theirs = other.shaped_for([column.dtype for column in self.columns])
        return replace(self, columns=tuple(a.like(b) for a, b in zip(ours.columns, theirs.columns)))

    def parts(self) -> list[Tensor]:
        return [part for column in self.columns for part in column.parts()]

    def with_parts(self, parts: Iterator[Tensor]) -> Self:
        return replace(self, columns=tuple(column.with_parts(parts) for column in self.columns))


@tf_rule("RaggedTensorToVariant")
def to_variant(nested_splits: Sequence[Tensor], values: Tensor, *, batched_input: bool) -> Ragged | RaggedList:
    levels = [splits.astype(np.int64) for splits in nested_splits]
    columns = [*(splits[1:] - splits[:-1] for splits in levels), values]
    if not batched_input:
        return Ragged(tuple(columns))
    # Where each of the outermost rows starts, at each deeper level.
    starts = itertools.accumulate(levels, lambda outer, splits: splits[outer])
    lists = [TensorList.split(column, at[1:] - at[:-1]) for column, at in zip(columns[1:], starts)]
    lists = lists or [TensorList.of(values)]
    return RaggedList(lists[0].length, tuple(lists))


@tf_rule("RaggedTensorFromVariant")
def from_variant(
    encoded: Ragged | RaggedList, *, output_ragged_rank: int, Tsplits: np.dtype
) -> tuple[list[Tensor], Tensor]:
    if isinstance(encoded, Ragged):
        *levels, values = encoded.columns
    else:
        joined = [column.concatenated() for column in encoded.columns]
        _, outermost = joined[0]
        *levels, values = [outermost] + [rows for rows, _ in joined]
        if output_ragged_rank == 0:
            return [], encoded.columns[0].tensor()
    if len(levels) != output_ragged_rank:
        raise Unsupported(f"it asks for {output_ragged_rank} ragged dimensions of a tensor that has {len(levels)}")
    return [op.CumSum(vector(0, lengths), constant(0)).astype(Tsplits) for lengths in levels], values


@tf_rule("Shape", variant=True)
def shape(encoded: Composite, *, out_type: np.dtype) -> Tensor:
    return vector(encoded.length if isinstance(encoded, RaggedList) else ()).astype(out_type)


@tf_rule("TensorListReserve", variant=True)
def reserve(element_shape: Tensor, count: Tensor) -> RaggedList:
    return RaggedList(count)


@tf_rule("TensorListFromTensor", "TensorListStack", variant=True, ignores=["num_elements"])
def pass_on(rows: RaggedList, element_shape: Tensor) -> RaggedList:
    return rows


@tf_rule("TensorListGetItem", variant=True)
def get_item(rows: RaggedList, index: Tensor, element_shape: Tensor) -> Ragged:
    return Ragged(tuple(column.get(index) for column in rows.columns))


@tf_rule("TensorListSetItem", variant=True)
def set_item(rows: RaggedList, index: Tensor, item: Ragged, *, resize_if_index_out_of_bounds: bool) -> RaggedList:
    if resize_if_index_out_of_bounds:
        raise Unsupported("a list of ragged tensors cannot grow")
    lists = rows.shaped_for([column.dtype for column in item.columns]).columns
    return replace(rows, columns=tuple(a.set(index, b) for a, b in zip(lists, item.columns, strict=True)))
