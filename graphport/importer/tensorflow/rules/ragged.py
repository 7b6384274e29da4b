"""Ragged tensors, which come as their values and the partition of each ragged axis."""

from collections.abc import Sequence

import numpy as np

from graphport.errors import Unsupported
from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor
from graphport.maths import ragged
from graphport.maths.axes import entries, index, ranked, scalar
from graphport.maths.checks import checked, non_negative
from graphport.maths.rows import Rows
from graphport.maths.sparse import Sparse


@tf_rule("RaggedRange")
def ragged_range(starts: Tensor, limits: Tensor, deltas: Tensor, *, Tsplits: np.dtype) -> tuple[Tensor, Tensor]:
    deltas = checked(deltas, ~deltas.eq(0), "a range's step must not be 0")
    values, rows = ragged.ranges(starts, limits, deltas)
    return rows.splits.astype(Tsplits), values


@tf_rule("RaggedGather")
def ragged_gather(
    nested_splits: Sequence[Tensor], values: Tensor, indices: Tensor, *, Tsplits: np.dtype
) -> tuple[list[Tensor], Tensor]:
    indices = non_negative(indices, "indices")
    values, levels = ragged.gather(values, nested_splits, indices)
    return [splits.astype(Tsplits) for splits in levels], values


@tf_rule("RaggedTensorToSparse")
def to_sparse(nested_splits: Sequence[Tensor], values: Tensor) -> Sparse:
    return ragged.to_sparse(values, [Rows.from_splits(splits) for splits in nested_splits])


@tf_rule("RaggedTensorToTensor")
def to_tensor(
    shape: Tensor, values: Tensor, default: Tensor, partitions: Sequence[Tensor], *, row_partition_types: Sequence[str]
) -> Tensor:
    levels = _levels(partitions, row_partition_types)
    if shape.known_shape == ():
        return ragged.to_dense(values, levels, default, [-1] * (len(levels) + 1))
    return ragged.to_dense(values, levels, default, entries(shape))


def _levels(partitions: Sequence[Tensor], kinds: Sequence[str]) -> list[Rows]:
    levels: list[Rows] = []
    for place, (partition, kind) in enumerate(zip(partitions, kinds, strict=True)):
        if kind == "ROW_SPLITS":
            levels.append(Rows.from_splits(ranked(partition, 1)))
        elif kind == "VALUE_ROWIDS":
            count = levels[-1].splits[-1] if levels else index(scalar(partitions[0]))
            levels.append(Rows.from_ids(index(ranked(partition, 1)), count))
        elif kind != "FIRST_DIM_SIZE" or place > 0:
            raise Unsupported(f"one of its partitions is {kind}")
    return levels
