"""Products, convolutions, pools, resizing and normalization."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.samediff.driver import RULES, Bools, Floats, Ints, padded
from graphport.importer.samediff.rules.elementwise import as_float
from graphport.ir import Tensor, along_channels, ones_like, op, vector, zeros_like
from graphport.ir.own import OWN_OPS
from graphport.ir.rules import Static
from graphport.maths import convolution, nd4j, normalization, pooling, resize
from graphport.maths.axes import along_axis
from graphport.maths.hlo import products
from graphport.maths.reshaping import repeat
from graphport.maths.windows import Layout, Padding, Sliding
from graphport.schemas import nd4j as own

# Products


@RULES.on("mmul", "matmul")
def matmul(a: Tensor, b: Tensor, *, ints: Ints = (), floats: Floats = (), bools: Bools = ()) -> Tensor:
    if any(bools) and not ints:
        raise Unsupported("it gives its transpositions only as bools, which ND4J's kernel does not read")
    flips_a, flips_b, flips_result = padded(ints, 0, 0, 0)
    alpha, beta = padded(floats, 1.0, 0.0)
    if beta:
        raise Unsupported("it adds to whatever its result's memory held")
    y = _flipped(_flipped(a, flips_a) @ _flipped(b, flips_b), flips_result)
    return y if alpha == 1 else y * alpha


def _flipped(x: Tensor, flips: int) -> Tensor:
    return x.swapaxes(-1, -2) if flips and x.rank > 1 else x


@RULES.on("tensordot", "tensormmul")
def tensordot(a: Tensor, b: Tensor, *, ints: Ints, bools: Bools = ()) -> Tensor:
    """The ints are a count and so many axes, for each operand."""
    if any(bools):
        raise Unsupported("graphport does not implement its transpositions")
    count = ints[0]
    return products.tensordot(a, b, ints[1 : 1 + count], ints[2 + count :])


@RULES.on("xw_plus_b", "relu_layer")
def dense(x: Tensor, w: Tensor, b: Tensor, *, op_name: str, ints: Ints = ()) -> Tensor:
    if any(ints):
        raise Unsupported("which operand it transposes depends on ND4J's version")
    y = x @ w + b
    return op.Relu(y) if op_name == "relu_layer" else y


@RULES.on("biasadd")
def add_bias(x: Tensor, bias: Tensor, *, bools: Bools = ()) -> Tensor:
    [is_channels_first] = padded(bools, False)
    return x + (along_channels(bias, x) if is_channels_first else bias)


# Windows


@dataclass(frozen=True)
class Geometry:
    kernel: Sequence[int]
    sliding: Sliding
    rest: Sequence[int]  # the ints after the padding's mode

    @classmethod
    def of(cls, op_name: str, ints: Ints, w: Tensor | None = None) -> Geometry:
        """The ints begin with the kernel, strides, pads and dilations, each for all axes.

        A kernel size that is not positive stands for that of the weights.
        """
        rank = next(rank for rank in (1, 2, 3) if f"{rank}d" in op_name)
        kernel, strides, pads, dilations = (ints[part * rank : (part + 1) * rank] for part in range(4))
        mode, *rest = ints[4 * rank :]
        if min(*strides, *dilations) < 1 or min(pads) < 0:
            raise InvalidModel(f"its arguments {list(ints)} describe no window")
        paddings: dict[int, Padding | Sequence[int]] = {0: [*pads, *pads], 1: Padding.SAME, 2: Padding.CAUSAL}
        if mode == 2 and not op_name.startswith(("conv1d", "conv2d")):
            raise Unsupported("ND4J has no causal padding for this op")
        if w is not None:
            kernel = [size if size > 0 else _known_size(w, axis) for axis, size in enumerate(kernel)]
        sliding = Sliding(strides, paddings[mode], dilations)
        nd4j.refuse_negative_padding(kernel, sliding)
        return cls(kernel, sliding, rest)

    def convolution(self, w: Tensor) -> tuple[Layout, Tensor]:
        """Its layout, and its weights as [*kernel, in, out]."""
        is_channels_last, order = padded(self.rest, 0, 0)
        if order:
            w = convolution.filters_last(w) if order == 1 else w.moveaxis(0, -1)
        return _layout(is_channels_last), w

    def as_attributes(self, is_channels_last: int) -> dict[str, Any]:
        """For one of our backprop ops."""
        padding = self.sliding.padding
        spatial = "DHW"[-len(self.kernel) :]
        return {
            "strides": self.sliding.strides,
            "padding": padding.name if isinstance(padding, Padding) else padding,
            "dilations": self.sliding.dilations,
            "data_format": f"N{spatial}C" if is_channels_last else f"NC{spatial}",
        }


def _known_size(w: Tensor, axis: int) -> int:
    """The least that it can be, if it is not known."""
    size = w.shape[axis]
    return size if isinstance(size, int) else 1


def _layout(is_channels_last: int) -> Layout:
    return Layout.CHANNELS_LAST if is_channels_last else Layout.CHANNELS_FIRST


def _vector(bias: Tensor | None) -> Tensor | None:
    return bias if bias is None or bias.rank == 1 else bias.reshape(-1)


@RULES.on("conv1d", "conv2d", "conv3dnew")
def conv(x: Tensor, w: Tensor, b: Tensor | None = None, *, op_name: str, ints: Ints) -> Tensor:
    if op_name == "conv1d" and len(ints) < 6:
        raise Unsupported("the meaning of so few arguments depends on ND4J's version")
    geometry = Geometry.of(op_name, ints, w)
    layout, w = geometry.convolution(w)
    return layout.leave(convolution.conv(layout.enter(x), convolution.filters_first(w), geometry.sliding, _vector(b)))


@RULES.on("conv2d_bp", "conv3dnew_bp")
def conv_bp(*tensors: Tensor, op_name: str, ints: Ints) -> tuple[Tensor, ...]:
    geometry = Geometry.of(op_name, ints, tensors[1])
    is_channels_last, order = padded(geometry.rest, 0, 0)
    if order:
        raise Unsupported("graphport implements it only for weights as [*kernel, in, out]")
    return OWN_OPS[op_name](*tensors, **geometry.as_attributes(is_channels_last))


@RULES.on("depthwise_conv2d")
def depthwise_conv(x: Tensor, w: Tensor, b: Tensor | None = None, *, op_name: str, ints: Ints) -> Tensor:
    geometry = Geometry.of(op_name, ints, w)
    layout, w = geometry.convolution(w)
    return layout.leave(convolution.depthwise_conv(layout.enter(x), w, geometry.sliding, _vector(b)))


@RULES.on("sconv2d")
def separable_conv(x: Tensor, w: Tensor, *more: Tensor, op_name: str, ints: Ints) -> Tensor:
    """Pointwise weights and a bias may follow, and either may be left out."""
    if not more or more[0].rank != 4:
        return depthwise_conv(x, w, *more, op_name=op_name, ints=ints)
    spread = depthwise_conv(x, w, op_name=op_name, ints=ints)
    return conv(spread, *more, op_name=op_name, ints=[1, 1, 1, 1, 0, 0, 1, 1, 0, *ints[9:]])


@RULES.on("deconv2d", "deconv3d")
def deconvolution(x: Tensor, w: Tensor, b: Tensor | None = None, *, op_name: str, ints: Ints) -> Tensor:
    geometry = Geometry.of(op_name, ints, w)
    layout, w = geometry.convolution(w)
    return layout.leave(nd4j.deconvolve(layout.enter(x), convolution.filters_first(w), geometry.sliding, _vector(b)))


@RULES.on("maxpool2d", "maxpool3dnew", "avgpool2d", "avgpool3dnew", "pnormpool2d")
def pool(x: Tensor, *, op_name: str, ints: Ints) -> Tensor:
    """The int before the layout is the norm's p, or whether an average counts the padding."""
    geometry = Geometry.of(op_name, ints)
    extra, is_channels_last = padded(geometry.rest, 0, 0)
    layout = _layout(is_channels_last)
    x = layout.enter(x)
    window = geometry.sliding.over(x, geometry.kernel)
    if op_name.startswith("max"):
        return layout.leave(pooling.max_pool(x, geometry.kernel, window))
    if op_name.startswith("avg"):
        return layout.leave(pooling.average_pool(x, geometry.kernel, window, count_pads=bool(extra)))
    return layout.leave(nd4j.p_norm_pool(x, extra, geometry.kernel, window))


@RULES.on("avgpool2d_bp", "avgpool3dnew_bp", "maxpool2d_bp", "maxpool3dnew_bp")
def pool_bp(x: Tensor, g: Tensor, *, op_name: str, ints: Ints) -> Tensor:
    geometry = Geometry.of(op_name, ints)
    counts_pads, is_channels_last = padded(geometry.rest, 0, 0)
    attributes = geometry.as_attributes(is_channels_last)
    if op_name.startswith("avg"):
        attributes["count_pads"] = bool(counts_pads)
    return OWN_OPS[op_name](x, g, kernel=geometry.kernel, **attributes)


@RULES.on("upsampling2d", "upsampling3d")
def upsample(x: Tensor, *, ints: Ints) -> Tensor:
    *factors, is_channels_first = padded(ints, *[1] * (x.rank - 2), 0)
    for axis, factor in enumerate(factors, 2 if is_channels_first else 1):
        x = repeat(x, factor, axis)
    return x


@RULES.on("resize_bilinear", "resize_nearest_neighbor")
def resize_images(
    x: Tensor, size: Tensor | None = None, *, op_name: str, dtype: np.dtype | None, ints: Ints = (), bools: Bools = ()
) -> Tensor:
    """Channels come last, and the batch may be left out."""
    align_corners, half_pixel_centers = padded(bools, False, False)
    alignment = resize.Alignment.of(align_corners, half_pixel_centers)
    if size is None:
        height, width = ints
        if op_name == "resize_nearest_neighbor" and height != width:
            raise Unsupported("ND4J reads its two sizes in both orders, unless they are a tensor")
        size = vector([height, width])
    elif ints:
        raise Unsupported("it has both ints and a tensor for its size")
    images = x[None] if x.rank == 3 else x
    if op_name == "resize_bilinear":
        y = resize.bilinear(as_float(images, dtype), size, alignment)
    else:
        y = resize.nearest(images, size, alignment)
    return y[0] if x.rank == 3 else y


# Normalization


@RULES.on("lrn", "lrn_bp")
def local_response_norm(*tensors: Tensor, op_name: str, ints: Ints, floats: Floats) -> Tensor:
    [depth] = ints
    bias, alpha, beta = floats
    function = own.lrn if op_name == "lrn" else own.lrn_bp
    return function(*tensors, depth=depth, bias=bias, alpha=alpha, beta=beta)


@RULES.on("batchnorm", "batchnorm_new")
def batch_norm(x: Tensor, mean: Tensor, variance: Tensor, *more: Tensor, ints: Ints, floats: Floats) -> Tensor:
    has_scale, has_offset, axis = padded(ints, 0, 0, -1)
    [epsilon] = floats
    if mean.rank != 1:
        raise Unsupported("graphport implements it only for statistics that are vectors")
    scale = more[0] if has_scale else ones_like(mean)
    offset = more[has_scale] if has_offset else zeros_like(mean)
    return normalization.batch_norm(x, scale, offset, mean, variance, epsilon, axis % x.rank)


@RULES.on("fused_batch_norm")
def fused_batch_norm(x: Tensor, *parameters: Tensor, ints: Ints, floats: Floats = ()) -> list[Tensor | None]:
    """The parameters are the scale, the offset, the mean and the variance."""
    is_channels_first, is_training = ints
    [epsilon] = padded(floats, 1e-3)
    if is_training:
        raise Unsupported("graphport implements it only for inference")
    scale, offset, mean, variance = parameters
    axis = 1 if is_channels_first else 3
    return [normalization.batch_norm(x, scale, offset, mean, variance, max(epsilon, 1.001e-5), axis), None, None]


@RULES.on("standardize")
def standardize(x: Tensor, axes: Static[list[int]] | None = None, *, ints: Ints = ()) -> Tensor:
    return nd4j.standardize(x, axes or ints)


@RULES.on("layer_norm")
def layer_norm(x: Tensor, gain: Tensor, bias: Tensor | None = None, *, ints: Ints, bools: Bools = ()) -> Tensor:
    [is_channels_first] = padded(bools, True)
    axis = 1 if is_channels_first else x.rank - 1
    y = nd4j.standardize(x, ints) * along_axis(gain, x, axis)
    return y if bias is None else y + along_axis(bias, x, axis)
