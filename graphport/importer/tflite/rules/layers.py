"""Convolutions, products, pools and resizing. Images have their channels last, and so do filters."""

from dataclasses import replace
from typing import Any

import numpy as np

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.tflite.driver import RULES, MaybeQuantized, Operation
from graphport.ir import Tensor, channels_first, channels_last, op, values
from graphport.maths import convolution, integers, normalization, pooling, resize
from graphport.maths.axes import entries, ranked
from graphport.maths.integers import Quantization, Quantized, real
from graphport.maths.windows import Padding, Sliding


def sliding(padding: str, strides: list[int], dilations: list[int] | None = None) -> Sliding:
    if min(strides + (dilations or [])) < 1:
        raise InvalidModel(f"its strides {strides} and dilations must be positive")
    return Sliding(strides, Padding[padding], dilations or ())


def weights_for(x: MaybeQuantized, w: MaybeQuantized) -> MaybeQuantized:
    """Quantized weights, as the kernel for this input reads them."""
    if not isinstance(w, Quantized):
        return w
    return w.in_bytes() if isinstance(x, Quantized) else as_hybrid(w)


def as_hybrid(w: Quantized) -> Quantized:
    """Weights for real inputs. Before TFLite had int8, their symmetric bytes went under the type uint8."""
    if w.stored.dtype != np.uint8:
        return w
    signed = replace(w.quantization, zero_point=np.zeros(w.quantization.scale.shape, np.int8))
    return Quantized(w.stored.astype(np.int8), signed)


def real_bias(bias: MaybeQuantized | None, x: MaybeQuantized, w: MaybeQuantized) -> Tensor | None:
    """An integer bias is added to the sum of integer products, and so has their scale whatever it declares."""
    stored = bias.stored if isinstance(bias, Quantized) else bias
    if stored is None or values.is_float(stored.dtype):
        return stored
    if not isinstance(x, Quantized) or not isinstance(w, Quantized):
        raise InvalidModel("its bias holds integers, but its input and weights are not both quantized")
    scale = np.asarray(x.quantization.scale * w.quantization.scale)
    axis = 0 if scale.ndim else None
    return Quantization(scale, np.zeros(scale.shape, stored.dtype), axis).dequantize(stored)


# Convolutions


@RULES.on("CONV_2D", "DEPTHWISE_CONV_2D")
def conv_2d(
    x: MaybeQuantized,
    w: MaybeQuantized,
    bias: MaybeQuantized | None = None,
    *,
    padding: str,
    stride_h: int,
    stride_w: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    depth_multiplier: int = 1,
    op_name: str,
) -> Tensor:
    """Filters are [out, height, width, in / groups], or for a depthwise convolution [1, height, width, out]."""
    w = weights_for(x, w)
    images = channels_first(ranked(real(x), 4))
    groups = None
    if op_name == "CONV_2D":
        filters = real(w.transpose(0, 3, 1, 2))
    else:
        filters = real(w.transpose(3, 0, 1, 2))
        if not isinstance(images.shape[1], int):  # otherwise the shapes tell, and old files have the option wrong
            groups = int(filters.shape[0]) // depth_multiplier
    window = sliding(padding, [stride_h, stride_w], [dilation_h_factor, dilation_w_factor])
    return channels_last(convolution.conv(images, filters, window, real_bias(bias, x, w), groups))


@RULES.on("TRANSPOSE_CONV")
def transpose_conv(
    shape: Tensor,
    w: MaybeQuantized,
    x: MaybeQuantized,
    bias: MaybeQuantized | None = None,
    *,
    padding: str,
    stride_h: int,
    stride_w: int,
) -> Tensor:
    w = weights_for(x, w)
    images = channels_first(ranked(real(x), 4))
    filters = real(w.transpose(3, 0, 1, 2))
    spatial = entries(shape.reshape(4))[1:3]
    window = sliding(padding, [stride_h, stride_w])
    return channels_last(convolution.transposed_conv(images, filters, spatial, window, real_bias(bias, x, w)))


@RULES.on("CONV_3D")
def conv_3d(x: Tensor, w: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    """In three dimensions, the filters are laid out as TensorFlow's."""
    volumes = channels_first(ranked(x, 5))
    return channels_last(convolution.conv(volumes, convolution.filters_first(w), _sliding_3d(**options), bias))


@RULES.on("CONV_3D_TRANSPOSE")
def conv_3d_transpose(shape: Tensor, w: Tensor, x: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    volumes = channels_first(ranked(x, 5))
    filters = convolution.filters_first(w)
    spatial = entries(shape.reshape(5))[1:4]
    return channels_last(convolution.transposed_conv(volumes, filters, spatial, _sliding_3d(**options), bias))


def _sliding_3d(*, padding: str, fused_activation_function: str, **sizes: int) -> Sliding:
    strides = [sizes.pop(f"stride_{axis}") for axis in "dhw"]
    dilations = [sizes.pop(f"dilation_{axis}_factor") for axis in "dhw"]
    if sizes:
        raise Unsupported(f"graphport does not implement {', '.join(sizes)}")
    return sliding(padding, strides, dilations)


# Products


@RULES.on("FULLY_CONNECTED")
def fully_connected(
    x: MaybeQuantized,
    w: MaybeQuantized,
    bias: MaybeQuantized | None = None,
    *,
    keep_num_dims: bool,
    asymmetric_quantize_inputs: bool,
    fused_activation_function: str,
    node: Operation,
) -> Tensor:
    """The weights are [out, in]. Without `keep_num_dims`, x is cut into rows of that length whatever its shape."""
    w = weights_for(x, w)
    offsets = real_bias(bias, x, w)
    matrix = ranked(w.stored if isinstance(w, Quantized) else w, 2)
    if not isinstance(x, Quantized):
        rows = x if keep_num_dims else _rows(x, matrix)
        y = _product(rows, w.transpose(1, 0), asymmetric_quantize_inputs)
        return node.results[0].store(y if offsets is None else y + offsets, fused_activation_function)

    # Only Gemm has an integer form with a bias, and it takes matrices alone.
    rows = x.quantization.dequantize(_rows(x.stored, matrix))
    y = node.results[0].store(op.Gemm(rows, real(w), offsets, transB=1), fused_activation_function)
    return y.reshape(x.stored.dims(0, -1), matrix.dim(0)) if keep_num_dims else y


@RULES.on("BATCH_MATMUL")
def batch_matmul(
    a: MaybeQuantized, b: MaybeQuantized, *, adj_x: bool, adj_y: bool, asymmetric_quantize_inputs: bool, node: Operation
) -> Tensor:
    a = _swapped(a) if adj_x else a
    b = _swapped(b) if adj_y else b
    result = node.results[0]
    if result.dtype == np.int32 and result.quantization is None:
        return _steps(a) @ _steps(b)
    if isinstance(a, Quantized):
        return a.real() @ real(weights_for(a, b))
    return _product(a, b, asymmetric_quantize_inputs)


def _rows(x: Tensor, w: Tensor) -> Tensor:
    if x.known_shape is not None and x.rank == 2 and x.shape[1] == w.shape[1]:
        return x
    return x.reshape(-1, w.dim(1))


def _product(x: Tensor, w: MaybeQuantized, is_asymmetric: bool) -> Tensor:
    """Of real numbers with weights. Where those are quantized, LiteRT rounds x too."""
    if not isinstance(w, Quantized) or len(w.shape) != 2 or w.quantization.axis == 0 or w.quantization.zero_point.any():
        return x @ real(w)
    return integers.hybrid_matmul(x, w.in_bytes().stored, w.quantization.scale, symmetric=not is_asymmetric)


def _swapped(x: MaybeQuantized) -> MaybeQuantized:
    rank = len(x.shape)
    return x.transpose(*range(rank - 2), rank - 1, rank - 2)


def _steps(x: MaybeQuantized) -> Tensor:
    """How far each integer is from its zero point."""
    if isinstance(x, Quantized):
        return x.stored.astype(np.int32) - x.quantization.zero_point
    return x.astype(np.int32)


# Pools, normalization and resizing


@RULES.on("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
def pool_2d(
    x: Tensor, *, padding: str, stride_h: int, stride_w: int, filter_height: int, filter_width: int, op_name: str
) -> Tensor:
    images = channels_first(ranked(x, 4))
    kernel = [filter_height, filter_width]
    window = sliding(padding, [stride_h, stride_w]).over(images, kernel)
    if op_name == "L2_POOL_2D":
        return channels_last(op.Sqrt(pooling.pool(images * images, kernel, window, is_max=False)))
    return channels_last(pooling.pool(images, kernel, window, is_max=op_name == "MAX_POOL_2D"))


@RULES.on("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(x: Tensor, *, radius: int, bias: float, alpha: float, beta: float) -> Tensor:
    return normalization.local_response_norm(ranked(x, 4), radius, bias, alpha, beta, axis=-1)


@RULES.on("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", ignores=["new_height", "new_width"])
def resize_images(x: Tensor, size: Tensor, *, align_corners: bool, half_pixel_centers: bool, op_name: str) -> Tensor:
    method = resize.bilinear if op_name == "RESIZE_BILINEAR" else resize.nearest
    return method(ranked(x, 4), size, resize.Alignment.of(align_corners, half_pixel_centers))
