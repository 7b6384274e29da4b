"""Gathering, scattering, sorting and searching."""

from __future__ import annotations

import numpy as np

from graphport.ir import Iteration, Tensor, arange, constant, full, loop, op, values, vector, where
from graphport.maths.arithmetic import only_nans
from graphport.maths.axes import along_axis, strides_of
from graphport.maths.checks import in_range
from graphport.maths.indexing import cache_places
from graphport.maths.signs import assume_never_negative, is_never_negative
from graphport.passes.decompose.registry import decomposition, plain_form

_ON_BOOLS = {"add": "max", "mul": "min"}


def from_the_front(indices: Tensor, length: Tensor) -> Tensor:
    """Indices for a format in which a negative one is an error. One that is out of range stays so."""
    if is_never_negative(indices) or (indices.known is not None and (indices.known >= 0).all()):
        return indices
    return where(indices < 0, indices + length.astype(indices.dtype), indices)


def length_of(x: Tensor, axis: int) -> Tensor:
    """`x.dim(axis)` without a Gather, which a rule for Gather cannot use."""
    return x.dims(axis, axis + 1 or None).reshape()


def valid_indices(indices: Tensor, lengths: Tensor) -> Tensor:
    """From the front, and checked: as part of an offset, a bad index would only lead to the wrong element."""
    indices = indices.astype(np.int64)
    given = indices.known
    if given is not None and lengths.const is not None and ((given >= 0) & (given < lengths.const)).all():
        return indices
    return in_range(from_the_front(indices, lengths), lengths, "indices")


@decomposition("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.reshape(-1)[_element_offsets(x, indices, axis)]


@decomposition("ScatterElements")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    offsets = _element_offsets(x, indices, axis).reshape(-1)
    return scatter_rows(x.reshape(-1), offsets, updates.reshape(-1), reduction).reshape(x.dims())


def _element_offsets(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Where in the flattened `x` the elements lie that `indices` name along `axis`."""
    axis %= x.rank
    if x.rank == 1:
        return indices.astype(np.int64)
    offsets = valid_indices(indices, x.dim(axis)) * x.dims(axis + 1).prod()
    for other in range(x.rank):
        if other != axis:
            steps = arange(indices.dim(other)) * x.dims(other + 1).prod()
            offsets = offsets + along_axis(steps, x, other)
    return assume_never_negative(offsets)


@decomposition("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    rows, offsets = _as_rows(x, indices, batch_dims)
    return rows[offsets]


@plain_form("ScatterND")
def scatter_whole_rows(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor | None:
    """The indices are one column, and so name rows."""
    if x.dtype == np.bool_ and reduction in _ON_BOOLS:
        return op.ScatterND(x, indices, updates, reduction=_ON_BOOLS[reduction])
    if reduction == "mean":
        counts = op.ScatterND(full(x.dims(), 1, x.dtype), indices, full(updates.dims(), 1, x.dtype), reduction="add")
        return op.ScatterND(x, indices, updates, reduction="add") / counts
    if indices.known_shape is not None and indices.shape[1:] == (1,):
        return None
    rows, offsets = _as_rows(x, indices, 0)
    updates = updates.reshape(offsets.size(), rows.dims(1))
    return scatter_rows(rows, offsets.reshape(-1), updates, reduction).reshape(x.dims())


def _as_rows(x: Tensor, indices: Tensor, batch_dims: int) -> tuple[Tensor, Tensor]:
    """`x` with the axes that the index tuples span joined into one, and each tuple's place along that axis."""
    if batch_dims == 0 and indices.known_shape is not None and indices.shape[-1] == 1:
        return x, indices.astype(np.int64).squeeze(-1)
    end = indices.dim(-1) + batch_dims
    spanned = x.dims()[batch_dims:end]
    offsets = (valid_indices(indices, spanned) * strides_of(spanned)).sum(-1)
    if batch_dims:
        batch = x.dims(0, batch_dims)
        firsts = arange(batch.prod()) * spanned.prod()
        offsets = offsets + firsts.reshape(batch, [1] * (indices.rank - 1 - batch_dims))
    rows = x.reshape(x.dims()[:end].prod(), x.dims()[end:])
    return rows, assume_never_negative(offsets)


def scatter_rows(x: Tensor, places: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    """Combine `updates[i]` with `x[places[i]]`."""
    column = places.astype(np.int64).unsqueeze(1).assume([None, 1])
    return op.ScatterND(x, column, updates, reduction=reduction)


def with_scattered_nans(y: Tensor, x: Tensor, column: Tensor, updates: Tensor) -> Tensor:
    """The result of scattering maxima or minima into `x`, from that of a kernel which lets NaN lose."""
    if not values.is_float(x.dtype):
        return y
    marks = op.ScatterND(only_nans(x), column, only_nans(updates), reduction="add")
    return where(op.IsNaN(marks), np.nan, y)


@decomposition("TensorScatter")
def tensor_scatter(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    return op.ScatterElements(cache, cache_places(cache, update, starts, axis, mode), update, axis=axis)


@decomposition("OneHot")
def one_hot(indices: Tensor, depth: Tensor, off_and_on: Tensor, *, axis: int = -1) -> Tensor:
    axis %= indices.rank + 1
    depth = depth.reshape().astype(np.int64)
    classes = arange(depth).unsqueeze(range(1, indices.rank + 1 - axis))
    is_hot = from_the_front(indices.astype(np.int64), depth).unsqueeze(axis).eq(classes)
    return where(is_hot, off_and_on[1], off_and_on[0])


@plain_form("NonZero")
def non_zero_of_flags(x: Tensor) -> Tensor | None:
    """The input holds booleans, and if its rank is known, that is from 1 to 5."""
    if x.dtype != np.bool_:
        flags = ~x.eq(b"") if x.dtype == values.STRING else x.astype(bool)
        return op.NonZero(flags)
    if x.known_shape is None or 1 <= x.rank <= 5:
        return None
    strides = vector([x.dims(axis + 1).prod() for axis in range(x.rank)])
    offsets = op.NonZero(x.reshape(-1))
    return offsets / op.Max(strides, 1).unsqueeze(1) % op.Max(x.dims(), 1).unsqueeze(1)


@decomposition("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    if axis is None:
        x = x.reshape(-1)
        axis = 0
    flags = condition[: x.dim(axis)].assume([None])
    return op.Gather(x, op.NonZero(flags).squeeze(0), axis=axis)


@plain_form("TopK", ignores=["sorted"])
def largest_along_last_axis(x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1) -> list[Tensor] | None:
    if not largest:
        best, places = op.TopK(_in_reverse_order(x), k, axis=axis)
        return [_in_reverse_order(best), places]
    if axis == -1 or axis == x.rank - 1:
        return None
    return [y.moveaxis(-1, axis) for y in op.TopK(x.moveaxis(axis, -1), k)]


def _in_reverse_order(x: Tensor) -> Tensor:
    return -x if values.is_float(x.dtype) else ~x


def unique_results(x: Tensor, axis: int, inverse: Tensor, count: Tensor) -> list[Tensor]:
    """All that Unique gives, from the number that each entry along `axis` has among the `count` distinct ones."""
    length = x.dim(axis)
    inverse = assume_never_negative(inverse)
    firsts = assume_never_negative(scatter_rows(full(count, length, np.int64), inverse, arange(length), "min"))
    counts = scatter_rows(full(count, 0, np.int64), inverse, full(length, 1, np.int64), "add")
    return [op.Gather(x, firsts, axis=axis), firsts, inverse, counts]


def ranks_of(keys: Tensor) -> Tensor:
    """The place that each entry along the first axis would have if they were sorted lexicographically."""
    if keys.dtype == np.bool_:
        keys = keys.astype(np.uint8)
    order = _sorting_order(keys.reshape(keys.dim(0), keys.dims(1).prod()))
    return scatter_rows(order, order, arange(order.size()))


def _sorting_order(rows: Tensor) -> Tensor:
    """A stable sort by each column, from the last to the first."""
    count = vector(rows.dim(0))

    def sorted_by(column: Tensor, order: Tensor) -> Tensor:
        _, places = op.TopK(rows[:, column][order], count, largest=0)
        return order[places]

    def step(i: Tensor, order: Tensor) -> Iteration:
        return None, [sorted_by(-1 - i, order)], []

    start = arange(rows.dim(0))
    if rows.shape[1] == 1:
        return sorted_by(constant(0), start)
    return loop(step, [start], trips=rows.dim(1))[0]
