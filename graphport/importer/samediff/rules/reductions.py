"""Reductions and running totals."""

from __future__ import annotations

import typing
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from graphport.errors import Unsupported
from graphport.importer.samediff.driver import RULES, Bools, Floats, Ints, padded
from graphport.importer.samediff.rules.elementwise import as_float
from graphport.ir import Tensor, constant, op, vector
from graphport.ir.rules import Static
from graphport.maths import reductions, segments, sorting
from graphport.maths.axes import scalar
from graphport.maths.normalization import moments

Reduction = Callable[[Tensor, Sequence[int], bool], Tensor]

_ALL_AXES = 2**31 - 1
_KEEPING_TYPE: dict[str, Reduction] = {
    "all": lambda x, axes, keep: reductions.all_true(x.astype(bool), axes, keep),
    "amax": lambda x, axes, keep: reductions.maximum(abs(x), axes, keep),
    "amin": lambda x, axes, keep: reductions.minimum(abs(x), axes, keep),
    "any": lambda x, axes, keep: reductions.any_true(x.astype(bool), axes, keep),
    "asum": lambda x, axes, keep: reductions.total(abs(x), axes, keep),
    "countNonZero": lambda x, axes, keep: reductions.total((~x.eq(0)).astype(np.int64), axes, keep),
    "countZero": lambda x, axes, keep: reductions.total(x.eq(0).astype(np.int64), axes, keep),
    "reduce_max": reductions.maximum,
    "reduce_min": reductions.minimum,
    "reduce_prod": reductions.product,
    "reduce_sum": reductions.total,
}
_GIVING_FLOATS: dict[str, Reduction] = {
    "amean": lambda x, axes, keep: reductions.mean(abs(x), axes, keep),
    "reduce_mean": reductions.mean,
    "reduce_norm1": _KEEPING_TYPE["asum"],
    "reduce_norm2": reductions.euclidean_norm,
    "reduce_norm_max": _KEEPING_TYPE["amax"],
    "reduce_sqnorm": lambda x, axes, keep: reductions.total(x * x, axes, keep),
}
_SEGMENTS = {f"segment_{how}": how for how in ("max", "mean", "min", "prod", "sum")}
_UNSORTED_SEGMENTS = {f"unsorted_segment_{how}": how for how in ("max", "min", "prod", "sum")}


def _axes(x: Tensor, given: Sequence[int] | None, otherwise: Sequence[int]) -> list[int]:
    """No arguments mean all axes, but an empty tensor means none."""
    axes = (otherwise or [_ALL_AXES]) if given is None else given
    if _ALL_AXES in axes or x.rank == 0:
        return list(range(x.rank))
    return list(axes)


def _listed_axes(x: Tensor, given: Sequence[int] | None, ints: Ints) -> list[int]:
    """For the ops that have their axes among the ints. There an empty tensor means all axes too."""
    return _axes(x, None, ints if given is None else given)


@RULES.on(*_KEEPING_TYPE, *_GIVING_FLOATS)
def reduce(
    x: Tensor,
    axes: Static[list[int]] | None = None,
    *,
    op_name: str,
    dimensions: Ints,
    dtype: np.dtype | None,
    bools: Bools = (),
) -> Tensor:
    keeps_axes, _ = padded(bools, False, True)
    if op_name in _GIVING_FLOATS:
        return _GIVING_FLOATS[op_name](as_float(x, dtype), _axes(x, axes, dimensions), keeps_axes)
    return _KEEPING_TYPE[op_name](x, _axes(x, axes, dimensions), keeps_axes)


@RULES.on("reduce_logsumexp")
def log_sum_exp(x: Tensor, axes: Static[list[int]] | None = None, *, ints: Ints = (), floats: Floats = ()) -> Tensor:
    [keeps_axes] = padded(floats, 0.0)
    return x.reduce("ReduceLogSumExp", _listed_axes(x, axes, ints), bool(keeps_axes))


@RULES.on("moments")
def mean_and_variance(
    x: Tensor, axes: Static[list[int]] | None = None, *, ints: Ints = (), floats: Floats = (), bools: Bools = ()
) -> list[Tensor]:
    reduced = _listed_axes(x, axes, ints)
    mean, _, variance = moments(x, reduced)
    keeps_axes = any(floats) or any(bools)
    return [each.astype(x.dtype).squeeze([] if keeps_axes else reduced) for each in (mean, variance)]


@RULES.on("var", "std")
def spread(
    x: Tensor, axes: Static[list[int]] | None = None, *, op_name: str, dimensions: Ints, flags: Mapping[str, bool]
) -> Tensor:
    if not {"biasCorrected", "keepDims"} <= flags.keys():
        raise Unsupported("the file does not say whether it corrects the bias and keeps the axes")
    if axes == []:
        raise Unsupported("graphport does not implement it for an empty tensor of axes")
    variance = _variance(x, _axes(x, axes, dimensions), flags["keepDims"], flags["biasCorrected"])
    return (op.Sqrt(variance) if op_name == "std" else variance).astype(x.dtype)


@RULES.on("reduce_variance")
def reduce_variance(
    x: Tensor,
    axes: Static[list[int]] | None = None,
    *,
    dtype: np.dtype | None,
    ints: Ints = (),
    floats: Floats = (),
    bools: Bools = (),
) -> Tensor:
    keeps_axes, corrects_bias = padded(bools or [bool(each) for each in floats], False, False)
    x = as_float(x, dtype)
    return _variance(x, _listed_axes(x, axes, ints), keeps_axes, corrects_bias).astype(x.dtype)


def _variance(x: Tensor, axes: list[int], keeps_axes: bool, corrects_bias: bool) -> Tensor:
    """In at least 32 bits. That of a single element is 0 either way."""
    _, _, variance = moments(x, axes)
    if corrects_bias:
        count = x.dims()[axes].prod().astype(variance.dtype)
        variance = variance * count / op.Max(count - 1, 1)
    return variance if keeps_axes else variance.squeeze(axes)


@RULES.on("argmax", "argmin", "imax", "imin")
def arg_extreme(
    x: Tensor,
    axes: Static[list[int]] | None = None,
    *,
    op_name: str,
    dimensions: Ints,
    dtype: np.dtype | None,
    ints: Ints = (),
    bools: Bools = (),
) -> Tensor:
    """Over several axes, the index counts through them in C order."""
    reduced = sorted(axis % x.rank for axis in _axes(x, axes, ints or dimensions))
    kept = [axis for axis in range(x.rank) if axis not in reduced]
    rows = x.transpose([*kept, *reduced]).reshape([x.dim(axis) for axis in kept], x.dims()[reduced].prod())
    found = (reductions.argmax if op_name.endswith("max") else reductions.argmin)(rows, len(kept))
    keeps_axes, _ = padded(bools, False, True)
    return found.unsqueeze(reduced if keeps_axes else []).astype(dtype or np.int64)


@RULES.on("cumsum")
def cumulative_sum(x: Tensor, axes: Static[list[int]] | None = None, *, ints: Ints) -> Tensor:
    exclusive, reverse, *listed = ints
    if axes is None and not listed:  # it runs through all elements
        return op.CumSum(x.reshape(-1), constant(0), exclusive=exclusive, reverse=reverse).reshape(x.dims())
    [axis] = axes or listed
    return op.CumSum(x, constant(axis), exclusive=exclusive, reverse=reverse)


@RULES.on("top_k")
def top_k(x: Tensor, k: Tensor | None = None, *, ints: Ints = (), bools: Bools = ()) -> list[Tensor]:
    """Unless they are sorted, they stay in the order that they have in x."""
    if len(ints) > 1 or (ints and not bools):
        raise Unsupported("which of its ints says whether to sort depends on ND4J's version")
    [is_sorted] = padded(bools, True)
    count = constant(padded(ints, 1)[0]) if k is None else scalar(k)
    largest, positions = sorting.top_k(x, count)
    if not is_sorted:
        positions, _ = op.TopK(positions, vector(count), largest=0)
        largest = op.GatherElements(x, positions, axis=-1)
    return [largest, positions.astype(np.int32)]


@RULES.on(*_SEGMENTS)
def reduce_segments(x: Tensor, ids: Tensor, *, op_name: str) -> Tensor:
    how = typing.cast(segments.Reduction, _SEGMENTS[op_name])
    return segments.reduce_segments(how, x, ids, segments.segment_count(ids))


@RULES.on(*_UNSORTED_SEGMENTS)
def reduce_unsorted_segments(
    x: Tensor, ids: Tensor, count: Tensor | None = None, *, op_name: str, ints: Ints = ()
) -> Tensor:
    how = typing.cast(segments.Reduction, _UNSORTED_SEGMENTS[op_name])
    return segments.reduce_unsorted_segments(how, x, ids, constant(ints[0]) if count is None else scalar(count))
