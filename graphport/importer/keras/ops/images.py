"""The functions over images and signals. Those that a layer also offers call its rule."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphport.errors import Unsupported
from graphport.importer.keras.layers import convolution as layers
from graphport.importer.keras.layers.convolution import PerAxis, layout_of, per_axis, sliding_of
from graphport.importer.keras.layers.images import as_channels_last, from_channels_last, resized
from graphport.importer.keras.layers.normalization import spread_over
from graphport.importer.keras.promotion import Operand, as_float, promoted
from graphport.importer.keras.registry import rule
from graphport.ir import Tensor, channels_first, op, vector
from graphport.ir.tensor import Sizes
from graphport.ir.values import is_float
from graphport.maths import blocks, color
from graphport.maths.axes import from_front
from graphport.maths.convolution import conv, depthwise_conv, filters_first
from graphport.maths.windows import patches

_LUMINANCE = [0.2989, 0.5870, 0.1140]


def _tf_data_format(data_format: str | None) -> str:
    return "channels_first" if data_format and data_format.startswith("NC") else "channels_last"


def _spatial(given: PerAxis, x: Tensor, data_format: str) -> PerAxis:
    """TensorFlow takes one number, one for each spatial axis, or one for each axis."""
    if isinstance(given, int) or len(given) == x.rank - 2:
        return given
    if len(given) == 1:
        return given[0]
    if data_format == "channels_first":
        batch, channels, *spatial = given
    else:
        batch, *spatial, channels = given
    if batch != 1 or channels != 1:
        raise Unsupported("graphport does not implement a pool across channels or across the batch")
    return spatial


@rule("ops.Conv", "ops.DepthwiseConv")
def convolve(
    x: Tensor,
    kernel: Operand,
    *,
    strides: PerAxis = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: PerAxis = 1,
    kind: str,
) -> Tensor:
    layout = layout_of(data_format)
    x, kernel = promoted(layout.enter(x), kernel)
    sliding = sliding_of(x, strides, padding, dilation_rate)
    if kind == "ops.DepthwiseConv":
        return layout.leave(depthwise_conv(x, kernel, sliding))
    return layout.leave(conv(x, filters_first(kernel), sliding))


@rule("tf.nn.max_pool", "tf.nn.max_pool1d", "tf.nn.max_pool2d", "tf.nn.max_pool3d")
@rule("tf.nn.avg_pool", "tf.nn.avg_pool1d", "tf.nn.avg_pool2d", "tf.nn.avg_pool3d")
def tf_pool(
    x: Tensor, ksize: PerAxis, strides: PerAxis, padding: str, data_format: str | None = None, *, kind: str
) -> Tensor:
    data_format = _tf_data_format(data_format)
    return layers.pool(
        x,
        pool_size=_spatial(ksize, x, data_format),
        strides=_spatial(strides, x, data_format),
        padding=padding,
        data_format=data_format,
        kind="Max" if "max" in kind else "Average",
        backend=None,
    )


@rule("ops.BatchNorm")
def batch_norm(
    x: Tensor,
    mean: Operand,
    variance: Operand,
    offset: Operand | None = None,
    scale: Operand | None = None,
    *,
    axis: int,
    epsilon: float = 1e-3,
) -> Tensor:
    def per_channel(parameter: Operand) -> Tensor:
        return spread_over(as_float(parameter), x, [from_front(axis, x)])

    y = (x - per_channel(mean)) / op.Sqrt(per_channel(variance) + epsilon)
    if scale is not None:
        y = y * per_channel(scale)
    return y if offset is None else y + per_channel(offset)


@rule("tf.image.resize")
def tf_resize(images: Tensor, size: Sizes, method: str = "bilinear", antialias: bool = False) -> Tensor:
    return resized(images, vector(size), method, antialias)


@rule("ops.ExtractPatches")
def extract_patches(
    images: Tensor,
    *,
    size: PerAxis,
    strides: PerAxis | None = None,
    dilation_rate: PerAxis = 1,
    padding: str = "valid",
    data_format: str | None = None,
) -> Tensor:
    """Each window's pixels, row by row, as the channels of one pixel."""
    x = channels_first(as_channels_last(images, data_format))
    kernel = per_axis(size, x)
    cells = patches(x, kernel, sliding_of(x, strides or kernel, padding, dilation_rate).over(x, kernel))
    windows = cells.transpose(0, 2, 4, 3, 5, 1)
    return from_channels_last(windows.reshape(windows.dims(0, 3), windows.dims(3).prod()), data_format)


@rule("tf.image.extract_patches")
def tf_extract_patches(
    images: Tensor, sizes: Sequence[int], strides: Sequence[int], rates: Sequence[int], padding: str
) -> Tensor:
    return extract_patches(images, size=sizes[1:3], strides=strides[1:3], dilation_rate=rates[1:3], padding=padding)


@rule("ops.RGBToGrayscale", "tf.image.rgb_to_grayscale")
def to_grayscale(images: Tensor, *, data_format: str | None = None) -> Tensor:
    if not is_float(images.dtype):
        raise Unsupported(f"graphport implements it for floats, not for {images.dtype}")
    gray = as_channels_last(images, data_format) @ np.array(_LUMINANCE, images.dtype)[:, None]
    return from_channels_last(gray, data_format)


@rule("ops.RGBToHSV", "tf.image.rgb_to_hsv", "ops.HSVToRGB", "tf.image.hsv_to_rgb")
def convert_colors(images: Tensor, *, data_format: str | None = None, kind: str) -> Tensor:
    convert = color.rgb_to_hsv if kind.lower().endswith("hsv") else color.hsv_to_rgb
    return from_channels_last(convert(as_channels_last(images, data_format)), data_format)


@rule("ops.DepthToSpace", "tf.nn.depth_to_space")
def depth_to_space(x: Tensor, block_size: int, data_format: str | None = None) -> Tensor:
    return blocks.depth_to_space(x, block_size, data_format not in ("NCHW", "channels_first"))


@rule("ops.SpaceToDepth", "tf.nn.space_to_depth")
def space_to_depth(x: Tensor, block_size: int, data_format: str | None = None) -> Tensor:
    return blocks.space_to_depth(x, block_size, data_format not in ("NCHW", "channels_first"))


@rule("tf.image.flip_left_right")
def flip_left_right(images: Tensor) -> Tensor:
    return images[..., ::-1, :]


@rule("tf.image.flip_up_down")
def flip_up_down(images: Tensor) -> Tensor:
    return images[..., ::-1, :, :]


@rule("tf.nn.bias_add")
def bias_add(x: Tensor, bias: Operand, data_format: str | None = None) -> Tensor:
    x, bias = promoted(x, bias)
    axis = 1 if _tf_data_format(data_format) == "channels_first" else x.rank - 1
    return x + spread_over(bias, x, [axis])
