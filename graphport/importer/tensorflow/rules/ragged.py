"""Ragged tensors: flat values, and a partition into rows for each ragged axis, outermost first."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphport.errors import Unsupported
from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor, arange, concat, full, op, stack, vector, where
from graphport.ir.values import is_float
from graphport.maths.axes import entries, index, ranked
from graphport.maths.rows import Rows


@tf_rule("RaggedRange")
def ragged_range(starts: Tensor, limits: Tensor, deltas: Tensor, *, Tsplits: np.dtype[Any]) -> tuple[Tensor, Tensor]:
    if is_float(starts.dtype):
        counts = op.Ceil((limits - starts) / deltas).astype(np.int64)
    else:
        spans = index(limits) - index(starts)
        steps = index(deltas)
        counts = (spans + steps - op.Sign(steps)) / steps
    rows = Rows(op.Max(counts, 0).reshape(-1))
    start, delta = (x.expand(rows.count)[rows.ids] for x in (starts, deltas))
    return rows.splits.astype(Tsplits), start + rows.columns.astype(delta.dtype) * delta


@tf_rule("RaggedGather")
def ragged_gather(
    nested_splits: Sequence[Tensor], values: Tensor, indices: Tensor, *, Tsplits: np.dtype[Any]
) -> tuple[list[Tensor], Tensor]:
    shape = indices.dims()
    chosen = index(indices).reshape(-1)
    levels = [arange(shape[:axis].prod() + 1) * shape[axis] for axis in range(1, indices.rank)]
    for splits in map(vector, nested_splits):
        rows = Rows(splits[chosen + 1] - splits[chosen])
        levels.append(rows.splits)
        chosen = rows.counting_from(splits[chosen])
    levels = levels if indices.rank else levels[1:]  # a single row has no rows of its own
    return [splits.astype(Tsplits) for splits in levels], values[chosen]


@tf_rule("RaggedTensorToSparse")
def to_sparse(nested_splits: Sequence[Tensor], values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    levels = [Rows.from_splits(splits) for splits in nested_splits]
    levels += [Rows(full(values.dims(0, axis).prod(), values.dim(axis), np.int64)) for axis in range(1, values.rank)]
    coordinates = [arange(levels[0].count)]
    for rows in levels:
        coordinates = [*(outer[rows.ids] for outer in coordinates), rows.columns]
    shape = vector(levels[0].count, [rows.widest for rows in levels[: len(nested_splits)]], values.dims(1))
    return stack(coordinates, 1), values.reshape(-1), shape


@tf_rule("RaggedTensorToTensor")
def to_tensor(
    shape: Tensor, values: Tensor, default: Tensor, partitions: Sequence[Tensor], *, row_partition_types: Sequence[str]
) -> Tensor:
    count, levels = _levels(partitions, row_partition_types)
    asked = entries(shape) if shape.known_shape != () else [-1] * (len(levels) + 1)
    sizes = [_size(wanted, natural) for wanted, natural in zip(asked, [count, *(rows.widest for rows, _ in levels)])]
    # Each cell holds the number of its row at the next level. One past the last row is an empty one.
    cells = op.Min(arange(sizes[0]), count)
    for (rows, total), size in zip(levels, sizes[1:]):
        steps = arange(size)
        cells = cells[..., None]
        cells = where(steps < vector(rows.lengths, 0)[cells], rows.splits[cells] + steps, total)
    return concat([values, default.expand(1, values.dims(1))])[cells]


def _levels(partitions: Sequence[Tensor], kinds: Sequence[str]) -> tuple[Tensor, list[tuple[Rows, Tensor]]]:
    """The number of outermost rows; and each level's rows, with the number of their elements."""
    first = index(partitions[0]).reshape() if kinds[0] == "FIRST_DIM_SIZE" else partitions[0].size() - 1
    count = first
    levels = []
    for partition, kind in list(zip(partitions, kinds, strict=True))[kinds[0] == "FIRST_DIM_SIZE" :]:
        if kind not in ("ROW_SPLITS", "VALUE_ROWIDS"):
            raise Unsupported(f"one of its partitions is {kind}")
        partition = index(ranked(partition, 1))
        rows = Rows.from_splits(partition) if kind == "ROW_SPLITS" else Rows.from_ids(partition, count)
        count = rows.splits[-1]
        levels.append((rows, count))
    return first, levels


def _size(wanted: int | Tensor, natural: Tensor) -> Tensor:
    if isinstance(wanted, int):
        return natural if wanted < 0 else index(wanted)
    return where(wanted < 0, natural, wanted)
