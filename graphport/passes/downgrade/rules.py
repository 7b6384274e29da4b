"""What each opset brought, in terms of what was there before. A rule returns None if the node makes no use of it."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np

from graphport.errors import Unsupported
from graphport.ir import (
    Iteration,
    Tensor,
    arange,
    concat,
    constant,
    dims,
    full,
    loop,
    op,
    stack,
    vector,
    where,
    widened,
)
from graphport.ir.rules import RuleTable
from graphport.ir.shapes import REDUCTIONS
from graphport.ir.tensor import emit
from graphport.maths import cumulative, elementary
from graphport.maths.axes import numbered, places_along
from graphport.maths.diagonals import trilu
from graphport.maths.normalization import mean_variance_norm
from graphport.passes.legalize.rules import RULES as LEGALIZING
from graphport.passes.shaping import fixed_target

RULES: dict[int, RuleTable] = defaultdict(RuleTable)  # by the opset that made each needless


def _needs(opset: int, what: str) -> Unsupported:
    return Unsupported(f"{what} needs --opset {opset} or later")


def _common_bits(a: Tensor, b: Tensor) -> Tensor:
    places = np.arange(8 * a.dtype.itemsize, dtype=np.uint64)

    def bits(x: Tensor) -> Tensor:
        return op.BitShift(x.astype(np.uint64).unsqueeze(-1), places, direction="RIGHT") % 2

    terms = (bits(a) * bits(b)).astype(np.int64) * (np.uint64(1) << places).astype(np.int64)
    return op.Gather(op.CumSum(terms, -1), -1, axis=-1).astype(a.dtype)


RULES[14].add({"Trilu": trilu})
RULES[15].add({"CastLike": lambda x, like: x.astype(like.dtype)})
RULES[18].add(
    {
        "BitwiseAnd": _common_bits,
        "BitwiseNot": lambda x: constant(np.invert(np.zeros((), x.dtype))) - x,
        "BitwiseOr": lambda a, b: a + b - _common_bits(a, b),
        "BitwiseXor": lambda a, b: a + b - _common_bits(a, b) * 2,
        "Pad": LEGALIZING["Pad"],  # its axes
    }
)
RULES[26].add({"CumProd": cumulative.product})
RULES[29].add({"Expm1": elementary.expm1, "Log1p": elementary.log1p, "MeanVarianceNormalization": mean_variance_norm})


@RULES[14].on("Reshape")
def _reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor | None:
    if not allowzero:
        return None
    target = None if shape.items is None else fixed_target(x, shape.items.tolist())
    if target is not None:
        return op.Reshape(x, vector(target))
    # A 0 will copy the input's size along that axis, so make every axis of an empty input 0.
    ones = full(shape.dims(), 1, np.int64)
    ends = vector(x.size(), ones * x.size())
    return op.Reshape(op.Slice(op.Reshape(x, vector(-1, ones)), ends * 0, ends), shape)


@RULES[15].on("Shape")
def _shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor | None:
    return None if (start, end) == (0, None) else op.Shape(x)[start:end]


@RULES[16].on("RoiAlign")
def _roi_align(*_: Tensor, coordinate_transformation_mode: str = "half_pixel") -> None:
    if coordinate_transformation_mode == "half_pixel":
        raise _needs(16, "RoiAlign on half pixels")


_COMBINING = {"add": op.Add, "mul": op.Mul, "max": op.Max, "min": op.Min}


def _scatter_nd_in_turn(
    lacking: Sequence[str], x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor | None:
    """Indices may repeat, so the updates go in one at a time."""
    if reduction not in lacking:
        return None
    count = indices.dims(0, -1).prod()
    places = indices.reshape(count, 1, indices.dim(-1))
    rows = updates.reshape(count, 1, updates.dims(indices.rank - 1))

    def step(i: Tensor, y: Tensor) -> Iteration:
        place = places[i]
        combined = _COMBINING[reduction](op.GatherND(y, place), rows[i])
        return None, [op.ScatterND(y, place, combined)], []

    return loop(step, [x], trips=count)[0]


def _scatter_elements_in_turn(
    lacking: Sequence[str], x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor | None:
    if reduction not in lacking:
        return None
    coordinates = [places_along(indices, each).expand(indices.dims()) for each in range(x.rank)]
    coordinates[axis] = indices.astype(np.int64)
    return _scatter_nd_in_turn(lacking, x, stack(coordinates, -1), updates, reduction=reduction)


for _opset, _reductions in {16: ("add", "mul"), 18: ("max", "min")}.items():
    RULES[_opset].add({"ScatterND": functools.partial(_scatter_nd_in_turn, _reductions)})
    RULES[_opset].add({"ScatterElements": functools.partial(_scatter_elements_in_turn, _reductions)})


@RULES[17].on("LayerNormalization")
def _layer_normalization(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5
) -> list[Tensor]:
    """In the form that onnxruntime fuses again. ONNX's own function takes E[x²] - E[x]², which cancels."""
    axes = range(axis - x.rank if axis >= 0 else axis, 0)
    wide = widened(x)
    mean = wide.mean(axes, keepdims=True)
    centered = wide - mean
    deviation = op.Sqrt((centered**2).mean(axes, keepdims=True) + epsilon)
    y = (centered / deviation).astype(x.dtype) * scale
    if bias is not None:
        y = y + bias
    return [y, mean.astype(np.float32), (1 / deviation).astype(np.float32)]


@RULES[17].on("DFT")
def _dft(
    x: Tensor, length: Tensor | None = None, axis: Tensor | None = None, *, inverse: int = 0, onesided: int = 0
) -> Tensor:
    """As a matrix product."""
    known_axis = np.array(-2) if axis is None else axis.known
    if known_axis is None or (inverse and onesided) or isinstance(x.shape[-1], str):
        raise _needs(20, "this kind of DFT")
    along = known_axis.item()
    signal = x.moveaxis(along, -2)
    n = signal.dim(-2) if length is None else length.astype(np.int64).reshape([])
    signal = signal[..., :n, :]
    frequencies = arange(n / 2 + 1 if onesided else n)
    turns = frequencies[:, None] * arange(signal.dim(-2)) % n
    full_turn = 2 * math.pi if inverse else -2 * math.pi
    angles = turns.astype(np.float64) * full_turn / n.astype(np.float64)
    by_cosines = op.Cos(angles).astype(x.dtype) @ signal
    by_sines = op.Sin(angles).astype(x.dtype) @ signal
    if x.shape[-1] == 1:  # a real signal
        y = concat([by_cosines, by_sines], -1)
    else:
        y = by_cosines + by_sines[..., ::-1] * [-1, 1]  # i · (a + ib) is -b + ia
    if inverse:
        y = y / n.astype(x.dtype)
    return y.moveaxis(-2, along)


@RULES[19].on("Pad")
def _pad_wrap(
    x: Tensor, pads: Tensor, value: Tensor | None = None, axes: Tensor | None = None, *, mode: str = "constant"
) -> Tensor | None:
    if mode != "wrap":
        return None
    if axes is not None:
        return LEGALIZING["Pad"](x, pads, value, axes, mode=mode)
    for axis in range(x.rank):
        if pads.const is None or pads.const[axis :: x.rank].any():
            begin = pads[axis]
            end = pads[x.rank + axis]
            first = op.Max(-begin, 0)  # what is cut off does not come round
            last = x.dim(axis) + op.Min(end, 0)
            positions = (arange(-begin, x.dim(axis) + end) - first) % (last - first) + first
            x = op.Gather(x, positions, axis=axis)
    return x


def _reduce_by_attribute(
    op_type: str, x: Tensor, axes: Tensor | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Tensor | None:
    if noop_with_empty_axes and (axes is None or axes.known_shape == (0,)):
        return emit(op_type, x.unsqueeze(-1), [-1], keepdims=0)
    if axes is None or axes.known is not None:
        return None
    # The axes are data: move them to the end, as one, by gathering each element from where it lies.
    is_reduced = (axes[:, None] % x.rank).eq(arange(x.rank)).astype(np.int64).sum(0) > 0
    if not noop_with_empty_axes:
        is_reduced = is_reduced | axes.size().eq(0)
    kept = where(is_reduced, 1, x.dims())
    gone = where(is_reduced, x.dims(), 1)
    grid = op.Max(x.dims(), 1)  # reducing nothing still gives results
    positions = numbered(grid)
    starts = op.Slice(positions, [0] * x.rank, kept).reshape(-1)
    offsets = op.Slice(positions, [0] * x.rank, gone).reshape(-1)
    y = emit(op_type, x.reshape(-1)[starts[:, None] + offsets], [1], keepdims=0)
    return y.reshape(kept if keepdims else op.Compress(kept, ~is_reduced, axis=0))


RULES[18].add({op_type: functools.partial(_reduce_by_attribute, op_type) for op_type in REDUCTIONS - {"ReduceSum"}})


@RULES[18].on("Split")
def _split(
    x: Tensor, sizes: Tensor | None = None, *, axis: int = 0, num_outputs: int | None = None
) -> Sequence[Tensor] | None:
    size = None if x.known_shape is None else x.shape[axis]
    if num_outputs is None or (isinstance(size, int) and size % num_outputs == 0):
        return None
    each = (x.dim(axis) + num_outputs - 1) / num_outputs
    sizes = vector([each] * (num_outputs - 1), x.dim(axis) - each * (num_outputs - 1))
    return op.Split(x, sizes, axis=axis, outputs=num_outputs)


@RULES[19].on("Resize")
def _resize_symmetric(*_: Tensor | None, coordinate_transformation_mode: str = "") -> None:
    if coordinate_transformation_mode == "half_pixel_symmetric":
        raise _needs(19, "Resize with half_pixel_symmetric")


@RULES[18].on("Resize")
def _resize_axes(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    axes: Sequence[int] = (),
    **attributes: object,
) -> Tensor | None:
    if attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise _needs(18, "Resize that keeps the aspect ratio")
    if not axes:
        return None
    places = [axis % x.rank for axis in axes]

    def for_all_axes(listed: Tensor, others: Tensor) -> Tensor:
        order = [places.index(axis) if axis in places else len(places) + axis for axis in range(x.rank)]
        return concat([listed, others])[order]

    amounts: list[Tensor | None] = [None, None, None]
    if _is_given(roi):
        amounts[0] = concat([for_all_axes(roi.reshape(2, -1)[end], full(x.rank, end, roi.dtype)) for end in (0, 1)])
    if _is_given(scales):
        amounts[1] = for_all_axes(scales, full(x.rank, 1, np.float32))
    if _is_given(sizes):
        amounts[2] = for_all_axes(sizes, x.dims())
    return op.Resize(x, *amounts, **attributes)


def _is_given(x: Tensor | None) -> TypeGuard[Tensor]:
    return x is not None and x.known_shape != (0,)


def _dense_pool(op_type: str, x: Tensor, **attributes: Any) -> Tensor | None:
    is_new = max(attributes.get("dilations", [1])) > 1 or attributes.get("ceil_mode")
    return LEGALIZING[op_type](x, **attributes) if is_new else None


RULES[18].add({"LpPool": functools.partial(_dense_pool, "LpPool")})
RULES[19].add({"AveragePool": functools.partial(_dense_pool, "AveragePool")})


@RULES[20].on("Gelu")
def _gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    """In the forms that onnxruntime fuses again."""
    if approximate == "none":
        return x * (op.Erf(x / math.sqrt(2)) + 1) * 0.5
    half = x * 0.5
    inner = (x + x**3 * 0.044715) * math.sqrt(2 / math.pi)
    return half * (op.Tanh(inner) + 1)


@RULES[20].on("GridSample")
def _grid_sample(x: Tensor, grid: Tensor) -> None:
    if x.rank != 4:
        raise _needs(20, f"GridSample on a tensor of the shape {dims.show(x.shape)}")


@RULES[28].on("Mod")
def _mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor | None:
    if fmod or a.dtype.kind in "iu":
        return None
    rest = op.Mod(a, b, fmod=1)
    signed_zero = where(b < 0, constant(-1, a.dtype), 1) * abs(rest)
    return where(rest.eq(0), signed_zero, where((rest < 0) ^ (b < 0), rest + b, rest))


@RULES[29].on("GatherND")
def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor | None:
    if indices.dtype == np.int64:
        return None
    return op.GatherND(x, indices.astype(np.int64), batch_dims=batch_dims)


@RULES[29].on("ScatterND")
def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str | None = None) -> Tensor | None:
    if indices.dtype == np.int64:
        return None
    return op.ScatterND(x, indices.astype(np.int64), updates, reduction=reduction)
