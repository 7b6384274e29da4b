"""Ops in terms of others, for the types and attributes that onnxruntime lacks or gets wrong."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphport.ir import Tensor, full, op, values, where
from graphport.ir.rules import RuleTable
from graphport.maths import arithmetic, blocks, convolution, elementary, linalg, normalization
from graphport.maths.axes import numbered
from graphport.maths.pooling import global_average_pool, global_max_pool, lowest, pooling_window
from graphport.maths.windows import Window, pad_spatial, pads_for_all_axes, patches, sizes, window_of

RULES = RuleTable(
    Acos=elementary.acos,
    Acosh=elementary.acosh,
    Asin=elementary.asin,
    Asinh=elementary.asinh,
    Atan=elementary.atan,
    Atanh=elementary.atanh,
    ConvTranspose=convolution.conv_transpose_by_conv,
    Cosh=elementary.cosh,
    DepthToSpace=blocks.depth_to_space_by_transpose,
    Det=linalg.determinant,
    Erf=elementary.erf,
    Gemm=linalg.gemm,
    GlobalAveragePool=global_average_pool,
    GlobalMaxPool=global_max_pool,
    InstanceNormalization=normalization.instance_norm,
    LRN=normalization.lrn,
    Mean=arithmetic.mean_of,
    Relu=lambda x: where(x < 0, 0, x),
    Sinh=elementary.sinh,
    Softplus=elementary.softplus,
    SpaceToDepth=blocks.space_to_depth_by_transpose,
    Sum=arithmetic.sum_of,
    Tan=elementary.tan,
)


@RULES.on("Pad")
def pad(
    x: Tensor, pads: Tensor, value: Tensor | None = None, axes: Tensor | None = None, *, mode: str = "constant"
) -> Tensor | None:
    if axes is not None:
        return op.Pad(x, pads_for_all_axes(x, pads, axes), value, mode=mode)
    if x.dtype != values.STRING:
        return None
    positions = op.Pad(numbered(x.dims()), pads, -1, mode=mode)  # the last is the filler's
    strings = x.reshape(x.size())
    filler = full(1, b"" if value is None else value, x.dtype)
    return op.Concat(strings, filler, axis=0)[positions]


@RULES.on("Conv")
def _conv(x: Tensor, w: Tensor, b: Tensor | None = None, **attributes: Any) -> Tensor:
    kernel = sizes(w, 2)
    window = window_of(x, kernel, **attributes)
    if attributes.get("auto_pad", "").startswith("SAME"):
        return convolution.convolve(x, w, b, window)
    return convolution.convolve_patches(x, w, b, window)


@RULES.on("MaxPool")
def _max_pool(x: Tensor, *, kernel_shape: Sequence[int], **attributes: Any) -> Tensor:
    windows = patches(x, kernel_shape, pooling_window(x, kernel_shape, **attributes), lowest(x.dtype))
    return windows.max(range(3, windows.rank, 2))


@RULES.on("AveragePool")
def _average_pool(x: Tensor, *, kernel_shape: Sequence[int], count_include_pad: int = 0, **attributes: Any) -> Tensor:
    window = pooling_window(x, kernel_shape, **attributes)
    counted = full([1, 1, x.dims(2)], 1, x.dtype)
    total = _window_sums(x, kernel_shape, window)
    stated = window_of(x, kernel_shape, **attributes).pads
    if count_include_pad:  # the stated padding counts, but not what `ceil_mode` adds
        counted = pad_spatial(counted, stated, 1)
        window = window.beyond(stated)
    return total / _window_sums(counted, kernel_shape, window)


@RULES.on("LpPool")
def _lp_pool(x: Tensor, *, kernel_shape: Sequence[int], p: int = 2, **attributes: Any) -> Tensor:
    return _window_sums(abs(x) ** p, kernel_shape, pooling_window(x, kernel_shape, **attributes)) ** (1 / p)


def _window_sums(x: Tensor, kernel: Sequence[int], window: Window) -> Tensor:
    windows = patches(x, kernel, window)
    return windows.sum(range(3, windows.rank, 2))
