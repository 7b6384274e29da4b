"""Ragged tensors: flat values, and a partition into rows for each ragged axis, outermost first."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphport.ir import Tensor, arange, concat, full, op, stack, vector, where
from graphport.ir.values import is_float
from graphport.maths.axes import Size, index
from graphport.maths.rows import Rows
from graphport.maths.sparse import Sparse


def ranges(starts: Tensor, limits: Tensor, steps: Tensor) -> tuple[Tensor, Rows]:
    """One range for each element of the bounds, which broadcast."""
    if is_float(starts.dtype):
        counts = op.Ceil((limits - starts) / steps).astype(np.int64)
    else:
        spans = index(limits) - index(starts)
        strides = index(steps)
        counts = (spans + strides - op.Sign(strides)) / strides
    rows = Rows(op.Max(counts, 0).reshape(-1))
    start = starts.expand(rows.count)[rows.ids]
    step = steps.expand(rows.count)[rows.ids]
    return start + rows.columns.astype(step.dtype) * step, rows


def gather(values: Tensor, nested_splits: Sequence[Tensor], indices: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The values and the row splits of the chosen outermost rows."""
    shape = indices.dims()
    chosen = index(indices).reshape(-1)
    levels = [arange(shape[:axis].prod() + 1) * shape[axis] for axis in range(1, indices.rank)]
    for splits in map(vector, nested_splits):
        rows = Rows(splits[chosen + 1] - splits[chosen])
        levels.append(rows.splits)
        chosen = rows.counting_from(splits[chosen])
    if indices.rank == 0:  # a single row has no rows of its own
        levels = levels[1:]
    return values[chosen], levels


def to_sparse(values: Tensor, levels: Sequence[Rows]) -> Sparse:
    uniform = [Rows(full(values.dims(0, axis).prod(), values.dim(axis), np.int64)) for axis in range(1, values.rank)]
    coordinates = [arange(levels[0].count)]
    for rows in (*levels, *uniform):
        coordinates = [outer[rows.ids] for outer in coordinates]
        coordinates.append(rows.columns)
    shape = vector(levels[0].count, [rows.widest for rows in levels], values.dims(1))
    return Sparse(stack(coordinates, 1), values.reshape(-1), shape)


def to_dense(values: Tensor, levels: Sequence[Rows], default: Tensor, sizes: Sequence[Size]) -> Tensor:
    """Cut or padded to these sizes along the outermost and the ragged axes. A negative size stands for the largest."""
    count = levels[0].count
    # Each cell holds the number of its row at the next level. One past the last row is an empty one.
    cells = op.Min(arange(_size(sizes[0], count)), count)
    for rows, size in zip(levels, sizes[1:]):
        steps = arange(_size(size, rows.widest))
        cells = cells[..., None]
        is_inside = steps < vector(rows.lengths, 0)[cells]
        cells = where(is_inside, rows.splits[cells] + steps, rows.splits[-1])
    return concat([values, default.expand(1, values.dims(1))])[cells]


def _size(wanted: Size, natural: Tensor) -> Tensor:
    if isinstance(wanted, int):
        return natural if wanted < 0 else index(wanted)
    return where(wanted < 0, natural, wanted)
