"""What each opset brought, in terms of what was there before. A rule returns None if the node makes no use of it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphport.errors import Unsupported
from graphport.ir import Tensor, arange, concat, constant, dims, full, loop, op, stack, vector, where, zeros_like
from graphport.ir.shapes import REDUCTIONS
from graphport.maths import elementary
from graphport.maths.normalization import mean_variance_norm
from graphport.passes.legalize.rules import RULES as LEGALIZING
from graphport.passes.shaping import fixed_target

Rule = Callable[..., Any]

RULES: dict[str, list[tuple[int, Rule]]] = defaultdict(list)


def _before(opset: int, *op_types: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for op_type in op_types:
            RULES[op_type].append((opset, function))
        return function

    return register


def _needs(opset: int, what: str) -> Unsupported:
    return Unsupported(f"{what} needs --opset {opset} or later")


_before(15, "CastLike")(lambda x, like: x.astype(like.dtype))
_before(18, "BitwiseNot")(lambda x: constant(np.invert(np.zeros((), x.dtype))) - x)
_before(18, "BitwiseAnd")(lambda a, b: _common_bits(a, b))
_before(18, "BitwiseOr")(lambda a, b: a + b - _common_bits(a, b))
_before(18, "BitwiseXor")(lambda a, b: a + b - _common_bits(a, b) * 2)
_before(29, "Expm1")(elementary.expm1)
_before(29, "Log1p")(elementary.log1p)


def _common_bits(a: Tensor, b: Tensor) -> Tensor:
    places = np.arange(8 * a.dtype.itemsize, dtype=np.uint64)
    ours, theirs = (op.BitShift(x.astype(np.uint64).unsqueeze(-1), places, direction="RIGHT") % 2 for x in (a, b))
    terms = (ours * theirs).astype(np.int64) * (np.uint64(1) << places).astype(np.int64)
    return op.Gather(op.CumSum(terms, -1), -1, axis=-1).astype(a.dtype)


@_before(14, "Reshape")
def _reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor | None:
    if not allowzero:
        return None
    if shape.items is not None and (target := fixed_target(x, shape.items.tolist())) is not None:
        return op.Reshape(x, vector(target))
    # A 0 will copy the input's size along that axis, so make every axis of an empty input 0.
    ones = full(shape.dims(), 1, np.int64)
    ends = vector(x.size(), ones * x.size())
    return op.Reshape(op.Slice(op.Reshape(x, vector(-1, ones)), ends * 0, ends), shape)


@_before(14, "Trilu")
def _trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    diagonals = arange(x.dim(-1)) - arange(x.dim(-2))[:, None]
    first = 0 if k is None else k
    return where(diagonals >= first if upper else diagonals <= first, x, zeros_like(x))


@_before(15, "Shape")
def _shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor | None:
    return None if (start, end) == (0, None) else op.Shape(x)[start:end]


@_before(16, "RoiAlign")
def _roi_align(*_: Tensor, coordinate_transformation_mode: str = "half_pixel") -> None:
    if coordinate_transformation_mode == "half_pixel":
        raise _needs(16, "RoiAlign on half pixels")


_COMBINING = {"add": op.Add, "mul": op.Mul, "max": op.Max, "min": op.Min}


def _scatter_before(opset: int, *reductions: str) -> None:
    """Indices may repeat, so the updates go in one at a time."""

    @_before(opset, "ScatterND")
    def scatter(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor | None:
        if reduction not in reductions:
            return None
        count = indices.dims(0, -1).prod()
        rows = indices.reshape(count, 1, indices.dim(-1))
        news = updates.reshape(count, 1, updates.dims(indices.rank - 1))

        def step(i: Tensor, y: Tensor) -> tuple[None, list[Tensor], list[Tensor]]:
            row = rows[i]
            return None, [op.ScatterND(y, row, _COMBINING[reduction](op.GatherND(y, row), news[i]))], []

        return loop(step, [x], trips=count)[0]

    @_before(opset, "ScatterElements")
    def elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Any:
        if reduction not in reductions:
            return None
        grid = [arange(indices.dim(i)).unsqueeze(range(1, x.rank - i)).expand(indices.dims()) for i in range(x.rank)]
        grid[axis] = indices.astype(np.int64)
        return scatter(x, stack(grid, -1), updates, reduction=reduction)


_scatter_before(16, "add", "mul")
_scatter_before(18, "max", "min")


@_before(17, "LayerNormalization")
def _layer_normalization(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5
) -> list[Tensor]:
    """In the form that onnxruntime fuses again. ONNX's own function takes E[x²] - E[x]², which cancels."""
    axes = range(axis - x.rank if axis >= 0 else axis, 0)
    wide = x.astype(np.promote_types(x.dtype, np.float32))
    mean = wide.mean(axes, keepdims=True)
    centered = wide - mean
    deviation = op.Sqrt((centered**2).mean(axes, keepdims=True) + epsilon)
    y = (centered / deviation).astype(x.dtype) * scale
    return [y if bias is None else y + bias, mean.astype(np.float32), (1 / deviation).astype(np.float32)]


@_before(17, "DFT")
def _dft(
    x: Tensor, length: Tensor | None = None, axis: Tensor | None = None, *, inverse: int = 0, onesided: int = 0
) -> Tensor:
    """As a matrix product."""
    if (axis is not None and axis.known is None) or (inverse and onesided) or isinstance(x.shape[-1], str):
        raise _needs(20, "this kind of DFT")
    along = -2 if axis is None else axis.known.item()  # type: ignore[union-attr]
    signal = x.moveaxis(along, -2)
    n = signal.dim(-2) if length is None else length.astype(np.int64).reshape([])
    signal = signal[..., :n, :]
    turns = arange(n / 2 + 1 if onesided else n)[:, None] * arange(signal.dim(-2)) % n
    angles = turns.astype(np.float64) * (2 * math.pi if inverse else -2 * math.pi) / n.astype(np.float64)
    y, turned = (function(angles).astype(x.dtype) @ signal for function in (op.Cos, op.Sin))
    if x.shape[-1] == 1:
        y = concat([y, turned], -1)
    else:
        y += turned[..., ::-1] * [-1, 1]
    return (y / n.astype(x.dtype) if inverse else y).moveaxis(-2, along)


@_before(18, "Pad")
def _pad_axes(*inputs: Tensor | None, mode: str = "constant") -> Any:
    return LEGALIZING["Pad"](*inputs, mode=mode)


@_before(19, "Pad")
def _pad_wrap(x: Tensor, pads: Tensor, *rest: Tensor | None, mode: str = "constant") -> Tensor | None:
    if mode != "wrap" or any(axes is not None for axes in rest[1:]):
        return _pad_axes(x, pads, *rest, mode=mode) if mode == "wrap" else None
    for axis in range(x.rank):
        if pads.const is None or pads.const[axis :: x.rank].any():
            begin = pads[axis]
            end = pads[x.rank + axis]
            # What is cut off does not come round
            first = op.Max(-begin, 0)
            last = x.dim(axis) + op.Min(end, 0)
            x = op.Gather(x, (arange(-begin, x.dim(axis) + end) - first) % (last - first) + first, axis=axis)
    return x


def _reduce_before_18(op_type: str) -> None:
    @_before(18, op_type)
    def reduce(x: Tensor, axes: Tensor | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        if noop_with_empty_axes and (axes is None or axes.known_shape == (0,)):
            return getattr(op, op_type)(x.unsqueeze(-1), [-1], keepdims=0)
        if axes is None or axes.known is not None:
            return None
        # The axes are data: move them to the end, as one, by gathering each cell from where it lies.
        chosen = (axes[:, None] % x.rank).eq(arange(x.rank)).astype(np.int64).sum(0) > 0
        chosen = chosen if noop_with_empty_axes else chosen | axes.size().eq(0)
        kept = where(chosen, 1, x.dims())
        gone = where(chosen, x.dims(), 1)
        grid = op.Max(x.dims(), 1)  # reducing nothing still gives results
        cells = op.Reshape(arange(grid.prod()), grid)
        starts, offsets = (op.Slice(cells, [0] * x.rank, ends).reshape(-1) for ends in (kept, gone))
        y = getattr(op, op_type)(x.reshape(-1)[starts[:, None] + offsets], [1], keepdims=0)
        return y.reshape(kept if keepdims else op.Compress(kept, ~chosen, axis=0))


for _op_type in sorted(REDUCTIONS - {"ReduceSum"}):
    _reduce_before_18(_op_type)


@_before(18, "Split")
def _split(x: Tensor, sizes: Tensor | None = None, *, axis: int = 0, num_outputs: int | None = None) -> Any:
    size = None if x.known_shape is None else x.shape[axis]
    if num_outputs is None or (isinstance(size, int) and size % num_outputs == 0):
        return None
    each = (x.dim(axis) + num_outputs - 1) / num_outputs
    sizes = vector([each] * (num_outputs - 1), x.dim(axis) - each * (num_outputs - 1))
    return op.Split(x, sizes, axis=axis, outputs=num_outputs)


@_before(19, "Resize")
def _resize_symmetric(*_: Tensor | None, coordinate_transformation_mode: str = "") -> None:
    if coordinate_transformation_mode == "half_pixel_symmetric":
        raise _needs(19, "Resize with half_pixel_symmetric")


@_before(18, "Resize")
def _resize_axes(x: Tensor, *amounts: Tensor | None, axes: Sequence[int] = (), **given: Any) -> Tensor | None:
    if given.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise _needs(18, "Resize that keeps the aspect ratio")
    if not axes:
        return None
    roi, scales, sizes = (None if v is None or v.known_shape == (0,) else v for v in (*amounts, None, None)[:3])
    places = [axis % x.rank for axis in axes]

    def whole(part: Tensor, others: Tensor) -> Tensor:
        return concat([part, others])[[places.index(i) if i in places else len(places) + i for i in range(x.rank)]]

    if roi is not None:
        roi = concat([whole(roi.reshape(2, -1)[end], full(x.rank, end, roi.dtype)) for end in (0, 1)])
    scales = None if scales is None else whole(scales, full(x.rank, 1, np.float32))
    return op.Resize(x, roi, scales, None if sizes is None else whole(sizes, x.dims()), **given)


def _pool_before(opset: int, op_type: str) -> None:
    @_before(opset, op_type)
    def pool(x: Tensor, **given: Any) -> Any:
        is_new = max(given.get("dilations", [1])) > 1 or given.get("ceil_mode")
        return LEGALIZING[op_type](x, **given) if is_new else None


_pool_before(18, "LpPool")
_pool_before(19, "AveragePool")


@_before(20, "Gelu")
def _gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    """In the forms that onnxruntime fuses again."""
    if approximate == "none":
        return x * (op.Erf(x / math.sqrt(2)) + 1) * 0.5
    return x * 0.5 * (op.Tanh((x + x**3 * 0.044715) * math.sqrt(2 / math.pi)) + 1)


@_before(20, "GridSample")
def _grid_sample(x: Tensor, grid: Tensor) -> None:
    if x.rank != 4:
        raise _needs(20, f"GridSample on a tensor of the shape {dims.show(x.shape)}")


@_before(26, "CumProd")
def _cumprod(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    axis = axis.reshape(()).astype(np.int64) % x.rank
    outer = x.dims()[:axis].prod()
    count = x.dims()[axis]
    inner = x.dims()[axis + 1 :].prod()
    rows = (x.astype(np.float32) if x.dtype.kind not in "iu" and x.dtype.itemsize < 4 else x).reshape(
        outer, count, inner
    )

    def step(i: Tensor, before: Tensor) -> tuple[None, list[Tensor], list[Tensor]]:
        after = before * rows[:, count - 1 - i if reverse else i]
        return None, [after], [before if exclusive else after]

    products = loop(step, [full(vector(outer, inner), 1, rows.dtype)], trips=count)[1].reshape(count, outer, inner)
    return (products[::-1] if reverse else products).transpose([1, 0, 2]).reshape(x.dims()).astype(x.dtype)


@_before(28, "Mod")
def _mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor | None:
    if fmod or a.dtype.kind in "iu":
        return None
    rest = op.Mod(a, b, fmod=1)
    signed_zero = where(b < 0, constant(-1, a.dtype), 1) * abs(rest)
    return where(rest.eq(0), signed_zero, where((rest < 0) ^ (b < 0), rest + b, rest))


@_before(29, "GatherND")
def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor | None:
    return None if indices.dtype == np.int64 else op.GatherND(x, indices.astype(np.int64), batch_dims=batch_dims)


@_before(29, "ScatterND")
def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, **given: Any) -> Tensor | None:
    return None if indices.dtype == np.int64 else op.ScatterND(x, indices.astype(np.int64), updates, **given)


_before(29, "MeanVarianceNormalization")(mean_variance_norm)
