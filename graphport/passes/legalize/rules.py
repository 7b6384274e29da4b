"""Ops in terms of others, for the types and attributes that onnxruntime lacks or gets wrong."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from graphport.ir import Tensor, arange, full, op, values, where
from graphport.ir.rules import RuleTable
from graphport.maths import convolution, elementary, linalg, normalization
from graphport.maths.pooling import lowest, pooling_window
from graphport.maths.windows import Window, pad_spatial, pads_for_all_axes, patches, sizes, window_of

RULES = RuleTable(
    Acos=elementary.acos,
    Acosh=elementary.acosh,
    Asin=elementary.asin,
    Asinh=elementary.asinh,
    Atan=elementary.atan,
    Atanh=elementary.atanh,
    Cosh=elementary.cosh,
    Det=linalg.determinant,
    Erf=elementary.erf,
    Sinh=elementary.sinh,
    Softplus=elementary.softplus,
    Tan=elementary.tan,
    Gemm=linalg.gemm,
    GlobalAveragePool=lambda x: x.mean(range(2, x.rank), keepdims=True),
    GlobalMaxPool=lambda x: x.max(range(2, x.rank), keepdims=True),
    InstanceNormalization=normalization.instance_norm,
    LRN=normalization.lrn,
    Mean=lambda *xs: functools.reduce(operator.add, xs) / len(xs),
    Sum=lambda *xs: functools.reduce(operator.add, xs),
    Relu=lambda x: where(x < 0, 0, x),
)


@RULES.on("Pad")
def pad(
    x: Tensor, pads: Tensor, value: Tensor | None = None, axes: Tensor | None = None, *, mode: str = "constant"
) -> Tensor | None:
    if axes is not None:
        return op.Pad(x, pads_for_all_axes(x, pads, axes), value, mode=mode)
    if x.dtype != values.STRING:
        return None
    positions = op.Pad(arange(x.size()).reshape(x.dims()), pads, -1, mode=mode)  # the last is the filler's
    strings = x.reshape(x.size())
    filler = full(1, b"" if value is None else value, x.dtype)
    return op.Concat(strings, filler, axis=0)[positions]


@RULES.on("SpaceToDepth")
def _space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    n = x.dim(0)
    c = x.dim(1)
    h = x.dim(2) / blocksize
    w = x.dim(3) / blocksize
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return x.reshape(n, c, h, blocksize, w, blocksize).transpose(order).reshape(n, c * blocksize**2, h, w)


@RULES.on("DepthToSpace")
def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    n = x.dim(0)
    c = x.dim(1) / blocksize**2
    h = x.dim(2)
    w = x.dim(3)
    if mode == "DCR":
        blocks = x.reshape(n, blocksize, blocksize, c, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(n, c, blocksize, blocksize, h, w).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(n, c, h * blocksize, w * blocksize)


@RULES.on("Conv")
def _conv(x: Tensor, w: Tensor, b: Tensor | None = None, **attributes: Any) -> Tensor:
    kernel = sizes(w, 2)
    window = window_of(x, kernel, **attributes)
    if attributes.get("auto_pad", "").startswith("SAME"):
        return convolution.convolve(x, w, b, window)
    return convolution.convolve_patches(x, w, b, window)


@RULES.on("ConvTranspose")
def _conv_transpose(x: Tensor, w: Tensor, b: Tensor | None = None, **attributes: Any) -> Tensor:
    from graphport.passes.decompose.windows import conv_transpose_by_conv  # that package is slow to load

    return conv_transpose_by_conv(x, w, b, **attributes)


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
        window = replace(window, pads=[pad - part for pad, part in zip(window.pads, stated)])
    return total / _window_sums(counted, kernel_shape, window)


@RULES.on("LpPool")
def _lp_pool(x: Tensor, *, kernel_shape: Sequence[int], p: int = 2, **attributes: Any) -> Tensor:
    return _window_sums(abs(x) ** p, kernel_shape, pooling_window(x, kernel_shape, **attributes)) ** (1 / p)


def _window_sums(x: Tensor, kernel: Sequence[int], window: Window) -> Tensor:
    windows = patches(x, kernel, window)
    return windows.sum(range(3, windows.rank, 2))
