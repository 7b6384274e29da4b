"""Convolutions, pools, and the layers that pad, crop and resize."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.dl4j.activations import Activation
from graphport.importer.dl4j.driver import RULES, Weights
from graphport.importer.dl4j.rules.core import require_rank, whole_numbers
from graphport.importer.program import Node
from graphport.ir import Tensor, constant
from graphport.maths import blocks as blocking
from graphport.maths import convolution, nd4j, pooling
from graphport.maths.axes import index
from graphport.maths.checks import checked
from graphport.maths.reshaping import repeat
from graphport.maths.windows import Layout, Padding, Sliding, extents, pad_spatial, sizes

# `Geometry.of` reads the first five. The others repeat them, or were never used.
_GEOMETRY = [
    "convolutionMode",
    "dilation",
    "kernelSize",
    "padding",
    "stride",
    "convolutionDim",
    "convolutionType",
    "mode",
]
_PADDINGS = {"Same": Padding.SAME, "Causal": Padding.CAUSAL}


@dataclass(frozen=True)
class Geometry:
    kernel: Sequence[int]
    sliding: Sliding
    layout: Layout
    is_strict: bool  # whether the windows must cover the input exactly

    @classmethod
    def of(cls, node: Node) -> Geometry:
        """A 1-D layer stores pairs, of which only the first number counts."""
        settings: Any = node.attributes
        rank = _spatial_rank(node.op)
        mode = settings.get("convolutionMode") or "Truncate"
        if mode not in ("Truncate", "Strict", *_PADDINGS):
            raise Unsupported(f"graphport does not implement convolutionMode={mode!r:.40}")
        kernel = whole_numbers(settings["kernelSize"], rank, least=1)
        strides = whole_numbers(settings["stride"], rank, least=1)
        dilations = whole_numbers(settings.get("dilation") or [1] * rank, rank, least=1)
        padding = _PADDINGS.get(mode) or 2 * whole_numbers(settings["padding"], rank, least=0)
        sliding = Sliding(strides, padding, dilations)
        nd4j.refuse_negative_padding(kernel, sliding)
        return cls(kernel, sliding, settings["layout"], mode == "Strict")

    def enter(self, x: Tensor) -> Tensor:
        require_rank(x, len(self.kernel) + 2)
        return self.layout.enter(x)

    def enter_fitting(self, x: Tensor) -> Tensor:
        x = self.enter(x)
        if not self.is_strict:
            return x
        window = self.sliding.over(x, self.kernel)
        spans = extents(self.kernel, window.dilations)
        for size, pad, span, stride in zip(sizes(x, 2), window.begins, spans, window.strides):
            if stride > 1:
                left_over = index(size + 2 * pad - span) % stride
                x = checked(x, left_over.eq(0), "in the mode Strict, the windows must cover the input exactly")
        return x


def _spatial_rank(kind: str) -> int:
    return next((rank for rank in (1, 3) if f"{rank}D" in kind), 2)


def _require_channels(x: Tensor, channels: object) -> None:
    if isinstance(x.shape[1], int) and x.shape[1] != channels:
        raise InvalidModel(f"its input has {x.shape[1]} channels, but its weights are for {channels}")


@RULES.on("Convolution1DLayer", "ConvolutionLayer", "Convolution3D", ignores=_GEOMETRY)
def conv(x: Tensor, *, node: Node, weights: Weights, activationFn: Activation, layout: Layout) -> Tensor:
    geometry = Geometry.of(node)
    x = geometry.enter_fitting(x)
    _require_channels(x, weights["W"].shape[1])
    return layout.leave(activationFn(convolution.conv(x, weights["W"], geometry.sliding, weights.get("b"), groups=1)))


@RULES.on("DepthwiseConvolution2D", ignores=[*_GEOMETRY, "depthMultiplier"])
def depthwise(
    x: Tensor, *, node: Node, weights: Weights, activationFn: Activation, layout: Layout, is_before_beta3: bool
) -> Tensor:
    w = convolution.filters_last(weights["W"]) if is_before_beta3 else weights["W"]
    return layout.leave(activationFn(_depthwise(x, w, Geometry.of(node), weights.get("b"))))


@RULES.on("SeparableConvolution2D", ignores=[*_GEOMETRY, "depthMultiplier"])
def separable(x: Tensor, *, node: Node, weights: Weights, activationFn: Activation, layout: Layout) -> Tensor:
    spread = _depthwise(x, convolution.filters_last(weights["W"]), Geometry.of(node), None)
    return layout.leave(activationFn(convolution.conv(spread, weights["pW"], Sliding([1, 1]), weights.get("b"))))


def _depthwise(x: Tensor, w: Tensor, geometry: Geometry, bias: Tensor | None) -> Tensor:
    x = geometry.enter_fitting(x)
    _require_channels(x, w.shape[2])
    return convolution.depthwise_conv(x, w, geometry.sliding, bias)


@RULES.on("Deconvolution2D", "Deconvolution3D", ignores=_GEOMETRY)
def deconvolution(x: Tensor, *, node: Node, weights: Weights, activationFn: Activation, layout: Layout) -> Tensor:
    geometry = Geometry.of(node)
    x = geometry.enter(x)
    w = weights["W"] if node.op == "Deconvolution2D" else convolution.filters_first(weights["W"])
    _require_channels(x, w.shape[0])
    return layout.leave(activationFn(nd4j.deconvolve(x, w, geometry.sliding, weights.get("b"))))


@RULES.on("SubsamplingLayer", "Subsampling1DLayer", "Subsampling3DLayer", ignores=[*_GEOMETRY, "eps"])
def subsampling(
    x: Tensor, *, node: Node, layout: Layout, poolingType: str, pnorm: int = 0, avgPoolIncludePadInDivisor: bool = True
) -> Tensor:
    geometry = Geometry.of(node)
    x = geometry.enter_fitting(x)
    kernel = geometry.kernel
    window = geometry.sliding.over(x, kernel)
    match poolingType:
        case "MAX":
            y = pooling.max_pool(x, kernel, window)
        case "AVG":
            y = pooling.average_pool(x, kernel, window, count_pads=avgPoolIncludePadInDivisor and len(kernel) < 3)
        case "PNORM" if len(kernel) < 3:
            y = nd4j.p_norm_pool(x, pnorm, kernel, window)
        case _:
            raise Unsupported(f"Deeplearning4j has no poolingType={poolingType!r:.40} for this layer")
    return layout.leave(y)


@RULES.on("GlobalPoolingLayer")
def global_pooling(
    x: Tensor,
    *,
    poolingType: str,
    poolingDimensions: Sequence[int] | None = None,
    pnorm: int = 2,
    collapseDimensions: bool = True,
) -> Tensor:
    axes = poolingDimensions or range(2, x.rank)
    if poolingType == "PNORM":
        y = nd4j.p_norm(x, pnorm, axes)
    else:
        reductions: dict[str, Callable[..., Tensor]] = {"MAX": x.max, "AVG": x.mean, "SUM": x.sum}
        y = reductions[poolingType](axes)
    return y if collapseDimensions else y.reshape(x.dims(0, 2), [1] * (x.rank - 2))


@RULES.on("ZeroPaddingLayer", "ZeroPadding1DLayer", "ZeroPadding3DLayer")
def zero_padding(x: Tensor, *, op_name: str, padding: Sequence[int], layout: Layout) -> Tensor:
    rank = _spatial_rank(op_name)
    require_rank(x, rank + 2)
    amounts = whole_numbers(padding, 2 * rank, least=0)
    return layout.leave(pad_spatial(layout.enter(x), amounts[::2] + amounts[1::2]))


@RULES.on("Cropping1D", "Cropping2D", "Cropping3D")
def crop(x: Tensor, *, op_name: str, cropping: Sequence[int], layout: Layout) -> Tensor:
    rank = _spatial_rank(op_name)
    require_rank(x, rank + 2)
    amounts = whole_numbers(cropping, 2 * rank, least=0)
    kept = [slice(before, -after or None) for before, after in zip(amounts[::2], amounts[1::2])]
    return layout.leave(layout.enter(x)[:, :, *kept])


@RULES.on("Upsampling1D", "Upsampling2D", "Upsampling3D")
def upsample(x: Tensor, *, op_name: str, size: int | Sequence[int], layout: Layout) -> Tensor:
    rank = _spatial_rank(op_name)
    require_rank(x, rank + 2)
    factors = whole_numbers([size] * rank if isinstance(size, int) else size, rank, least=1)
    for axis, factor in enumerate(factors, 2 if layout is Layout.CHANNELS_FIRST else 1):
        x = repeat(x, factor, axis)
    return x


@RULES.on("SpaceToDepthLayer")
def space_to_depth(x: Tensor, *, blockSize: int, layout: Layout) -> Tensor:
    return blocking.space_to_depth(x, blockSize, is_channels_last=layout is Layout.CHANNELS_LAST)


@RULES.on("SpaceToBatchLayer")
def space_to_batch(x: Tensor, *, blocks: Sequence[int], padding: Sequence[Sequence[int]], layout: Layout) -> Tensor:
    if layout is Layout.CHANNELS_LAST:
        return blocking.padded_space_to_batch(x, constant(blocks), constant(padding))
    return blocking.padded_space_to_batch(x, constant([1, *blocks]), constant([[0, 0], *padding]))
