"""Convolutions, pools and the other operators that take images with their channels last."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphport.exporter.forms import as_result
from graphport.exporter.tflite.ops import as_int32, emit, lite
from graphport.exporter.tflite.registry import early_rule
from graphport.ir import Tensor, channels_first, channels_last, op, vector, zeros
from graphport.maths.convolution import filters_last
from graphport.maths.pooling import pooling_window
from graphport.maths.windows import Window, extents, pad_spatial, sizes, transposed_window_of, window_of
from graphport.passes.decompose.resize import Options, as_image_resize
from graphport.passes.decompose.windows import named_padding, named_pool_padding

_AXES = {2: "hw", 3: "dhw"}  # as the options call them


def _strides(window: Window) -> dict[str, int]:
    return {f"stride_{axis}": stride for axis, stride in zip(_AXES[len(window.strides)], window.strides)}


def _dilations(window: Window) -> dict[str, int]:
    return {f"dilation_{axis}_factor": step for axis, step in zip(_AXES[len(window.strides)], window.dilations)}


def _has_fixed_shape(w: Tensor) -> bool:
    return all(isinstance(size, int) and size > 0 for size in w.shape)


@early_rule("Conv")
def conv(outputs: Sequence[Tensor], x: Tensor, w: Tensor, b: Tensor | None = None, **attributes: Any) -> Tensor | None:
    kernel = sizes(w, 2)
    window = window_of(x, kernel, **attributes)
    if x.dtype != np.float32 or x.rank > 5 or (x.rank == 5 and window.group > 1):
        return None
    padding = named_padding(x, kernel, window, attributes.get("auto_pad", "NOTSET"))
    if padding is None:
        x = pad_spatial(x, window.pads)
    options = {"padding": padding or "VALID", **_strides(window), **_dilations(window)}
    bias = zeros(w.dim(0), np.float32) if b is None else b
    images = channels_last(x)
    if x.rank == 5:
        y = lite.CONV_3D(images, filters_last(w), bias, **options)
    elif window.group > 1 and w.shape[1] == 1 and _has_fixed_shape(w):
        multiplier = int(w.shape[0]) // window.group
        y = lite.DEPTHWISE_CONV_2D(images, w.transpose(1, 2, 3, 0), bias, depth_multiplier=multiplier, **options)
    else:
        y = lite.CONV_2D(images, channels_last(w), bias, **options)
    return as_result(y, outputs[0].assume([None] * x.rank))


@early_rule("ConvTranspose")
def conv_transpose(x: Tensor, w: Tensor, b: Tensor | None = None, **attributes: Any) -> Tensor | None:
    kernel = sizes(w, 2)
    window = transposed_window_of(x, kernel, **attributes)
    if x.dtype != np.float32 or x.rank != 4 or window.group > 1 or max(window.dilations) > 1:
        return None
    is_same = _has_fixed_shape(w) and window.is_static and list(window.pads) == _same_cropping(w, window)
    spans = window.strides if is_same else extents(kernel, window.dilations)
    spatial = [(size - 1) * stride + span for size, stride, span in zip(sizes(x, 2), window.strides, spans)]
    target = vector(x.dim(0), spatial, w.dim(1))
    # Cells beyond the kernel's reach get the bias too, so it then comes last.
    only_crops = window.is_static and all(pad >= 0 for pad in window.pads)
    bias = b if b is not None and only_crops else zeros(w.dim(1), np.float32)
    operands = [as_int32(target), w.transpose(1, 2, 3, 0), channels_last(x), bias]
    images = lite.TRANSPOSE_CONV(*operands, dtype=x.dtype, padding="SAME" if is_same else "VALID", **_strides(window))
    y = channels_first(images.assume(target.items))
    if not is_same:
        y = pad_spatial(y, [-pad for pad in window.pads])
    return y if b is None or only_crops else y + b.unsqueeze(1, 2)


def _same_cropping(w: Tensor, window: Window) -> list[int] | None:
    """The pads with which the result is a whole stride for each cell of the input."""
    totals = [int(size) - stride for size, stride in zip(w.shape[2:], window.strides)]
    if min(totals) < 0:
        return None
    return [total // 2 for total in totals] + [total - total // 2 for total in totals]


@early_rule("MaxPool", ignores=["storage_order"])
def max_pool(outputs: Sequence[Tensor], x: Tensor, **attributes: Any) -> Tensor | None:
    if x.dtype.itemsize == 1:  # float32 holds bytes exactly
        return op.MaxPool(x.astype(np.float32), **attributes).astype(x.dtype)
    return _pool("MAX_POOL_2D", x, outputs[0], **attributes)


@early_rule("AveragePool")
def average_pool(outputs: Sequence[Tensor], x: Tensor, **attributes: Any) -> Tensor | None:
    return _pool("AVERAGE_POOL_2D", x, outputs[0], **attributes)


def _pool(
    operator: str,
    x: Tensor,
    result: Tensor,
    *,
    kernel_shape: Sequence[int],
    count_include_pad: int = 0,
    **attributes: Any,
) -> Tensor | None:
    window = pooling_window(x, kernel_shape, **attributes)
    padding = named_pool_padding(x, kernel_shape, window, attributes.get("auto_pad", "NOTSET"), count_include_pad)
    if padding is None:
        return None
    if x.dtype != np.float32 or x.rank > 5:
        return None
    result.assume([None] * x.rank)
    if x.rank == 4:
        return as_result(_pooled(operator, channels_last(x), kernel_shape, window.strides, padding), result)
    # Each frame is pooled, and then the results across frames.
    volumes = channels_last(x)
    frames = volumes.reshape(volumes.dims(0, 2).prod(), volumes.dims(2))
    planes = _pooled(operator, frames, kernel_shape[1:], window.strides[1:], padding)
    planes.assume([frames.shape[0], *result.shape[3:], x.shape[1]])
    columns = planes.reshape(volumes.dims(0, 2), planes.dims(1, 3).prod(), x.dim(1))
    y = _pooled(operator, columns, [kernel_shape[0], 1], [window.strides[0], 1], padding)
    y.assume([x.shape[0], result.shape[2], *columns.shape[2:]])
    return channels_first(y.reshape(y.dims(0, 2), planes.dims(1)))


def _pooled(operator: str, images: Tensor, kernel: Sequence[int], strides: Sequence[int], padding: str) -> Tensor:
    height, width = kernel
    down, across = strides
    options = {"filter_height": height, "filter_width": width, "stride_h": down, "stride_w": across}
    return emit(operator, images, dtype=None, padding=padding, **options)


@early_rule("Resize")
def resize(x: Tensor, *inputs: Tensor | None, **attributes: Any) -> Tensor | None:
    found = as_image_resize(x, inputs, Options(**attributes))
    if found is None:
        return None
    operator = "RESIZE_BILINEAR" if found.is_bilinear else "RESIZE_NEAREST_NEIGHBOR"

    def resized(images: Tensor) -> Tensor:
        size = as_int32(found.size)
        return emit(
            operator, images, size, align_corners=found.align_corners, half_pixel_centers=found.half_pixel_centers
        )

    return found.apply(x, resized)


@early_rule("DepthToSpace")
def depth_to_space(outputs: Sequence[Tensor], x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor | None:
    return _in_blocks("DEPTH_TO_SPACE", x, outputs[0], blocksize) if mode == "DCR" else None


@early_rule("SpaceToDepth")
def space_to_depth(outputs: Sequence[Tensor], x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor | None:
    return _in_blocks("SPACE_TO_DEPTH", x, outputs[0], blocksize) if mode == "DCR" else None


def _in_blocks(operator: str, x: Tensor, result: Tensor, blocksize: int) -> Tensor | None:
    if blocksize == 1 or x.dtype not in (np.float32, np.int32, np.int64, np.uint8):
        return None
    return as_result(emit(operator, channels_last(x), block_size=blocksize), result.assume([None] * 4))
