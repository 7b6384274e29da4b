"""Convolutions and their gradients. TensorFlow's filters are [*kernel, in / groups, out]."""

from collections.abc import Sequence
from typing import Any

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.tensorflow.driver import Importer
from graphport.importer.tensorflow.registry import tf_rule
from graphport.importer.tensorflow.rules.windows import Layout, has_zero, output_sizes
from graphport.ir import Tensor, full
from graphport.maths.axes import entries, ranked
from graphport.maths.convolution import Size, convolve, input_gradient, sizes, weight_gradient

Ints = Sequence[int]


@tf_rule("Conv2D", "Conv3D", "DepthwiseConv2dNative")
def conv(
    x: Tensor,
    w: Tensor,
    *,
    strides: Ints,
    padding: str,
    data_format: str,
    dilations: Ints = (),
    explicit_paddings: Ints = (),
    op_name: str = "",
) -> Tensor:
    layout = Layout(data_format)
    x = layout.enter(x)
    w, group = _weights(ranked(w, x.rank), sizes(x)[1], op_name)
    spatial = sizes(x, 2)
    kernel = sizes(w, 2)
    window = layout.window(spatial, kernel, strides, padding, explicit_paddings, dilations, group)
    out = output_sizes(spatial, kernel, window)
    if has_zero(*x.shape[1:], *w.shape, *out):
        return layout.leave(full([x.dim(0), w.dim(0), out], 0, x.dtype))
    return layout.leave(convolve(x, w, None, window))


@tf_rule("Conv")
def any_conv(
    x: Tensor,
    w: Tensor,
    *,
    strides: Ints,
    padding: str,
    data_format: str,
    dilations: Ints,
    explicit_paddings: Ints,
    batch_dims: int,
) -> Tensor:
    axes = "DHW"[batch_dims + 1 - x.rank :]
    y = conv(
        x.reshape(x.dims(0, batch_dims).prod(), x.dims(batch_dims)) if batch_dims else x[None],
        w,
        strides=strides,
        padding=padding,
        data_format=f"N{axes}C" if data_format == "CHANNELS_LAST" else f"NC{axes}",
        dilations=dilations,
        explicit_paddings=explicit_paddings,
    )
    return y.reshape(x.dims(0, batch_dims), y.dims(1))


@tf_rule("FusedPadConv2D")
def pad_conv(x: Tensor, pads: Tensor, w: Tensor, *, mode: str, strides: Ints, padding: str, importer: Importer) -> Any:
    x = importer.apply("MirrorPad", x, pads, mode=mode)
    return conv(x, w, strides=strides, padding=padding, data_format="NHWC")


@tf_rule("FusedResizeAndPadConv2D")
def resize_pad_conv(
    x: Tensor,
    size: Tensor,
    pads: Tensor,
    w: Tensor,
    *,
    resize_align_corners: bool,
    mode: str,
    strides: Ints,
    padding: str,
    importer: Importer,
) -> Tensor:
    x = importer.apply("ResizeBilinear", x, size, align_corners=resize_align_corners).astype(x.dtype)
    return pad_conv(x, pads, w, mode=mode, strides=strides, padding=padding, importer=importer)


# The ops that take the whole input or filter use only its shape. "V2" marks them in 2-D, but not in 3-D.


@tf_rule("Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput")
@tf_rule("Conv2DBackpropInputV2")
def backprop_input(
    shape: Tensor,
    w: Tensor,
    g: Tensor,
    *,
    strides: Ints,
    padding: str,
    dilations: Ints,
    data_format: str,
    explicit_paddings: Ints = (),
    op_name: str,
) -> Tensor:
    layout = Layout(data_format)
    g = layout.enter(g)
    w = ranked(w, len(data_format))
    if op_name == "Conv2DBackpropInputV2":
        shape = shape.dims()
    if shape.known_shape == (2,):  # only the height and width
        spatial = entries(shape)
        channels = sizes(w)[-2]
    else:
        wanted = entries(shape.reshape(g.rank))
        spatial = layout.spatial(wanted)
        channels = wanted[layout.channel_axis]
    w, group = _weights(w, channels, op_name)
    window = layout.window(spatial, sizes(w, 2), strides, padding, explicit_paddings, dilations, group)
    if has_zero(*g.shape[1:], *w.shape, *spatial):
        return layout.leave(full([g.dim(0), channels, spatial], 0, g.dtype))
    known = [size if isinstance(size, int) else None for size in spatial]
    return layout.leave(input_gradient(g, w, spatial, window).assume([None, None, *known]))


@tf_rule("Conv2DBackpropFilter", "Conv3DBackpropFilterV2", "DepthwiseConv2dNativeBackpropFilter")
@tf_rule("Conv2DBackpropFilterV2")
def backprop_filter(
    x: Tensor,
    shape: Tensor,
    g: Tensor,
    *,
    strides: Ints,
    padding: str,
    dilations: Ints,
    data_format: str,
    explicit_paddings: Ints = (),
    op_name: str,
) -> Tensor:
    layout = Layout(data_format)
    x = layout.enter(x)
    g = layout.enter(g)
    if op_name == "Conv2DBackpropFilterV2":
        shape = shape.dims()
    if has_zero(*x.shape, *g.shape):
        return full(shape, 0, g.dtype)
    *kernel, depth, _ = entries(shape.reshape(x.rank))
    group = _groups(sizes(x)[1], depth, op_name)
    window = layout.window(sizes(x, 2), kernel, strides, padding, explicit_paddings, dilations, group)
    return weight_gradient(x, g, kernel, window).transpose(*range(2, x.rank), 1, 0).reshape(shape)


def _weights(w: Tensor, channels: Size, op_name: str) -> tuple[Tensor, int]:
    """ONNX's weights and number of groups, for an input with this many channels."""
    group = _groups(channels, sizes(w)[-2], op_name)
    if op_name.startswith("Depthwise"):
        w = w.reshape(w.dims(0, 2), 1, w.dim(3) * group)
    return w.transpose(-1, -2, *range(w.rank - 2)), group


def _groups(channels: Size, depth: Size, op_name: str) -> int:
    if op_name.startswith("Depthwise"):
        group = depth if isinstance(depth, int) else channels
        if not isinstance(group, int):
            raise Unsupported("its number of channels must be known; --shape gives the inputs' shapes")
        return max(group, 1)
    if not (isinstance(channels, int) and isinstance(depth, int)) or has_zero(channels, depth):
        return 1  # onnxruntime checks this
    if channels % depth:
        raise InvalidModel(f"its input has {channels} channels, which is no multiple of the filter's {depth}")
    return channels // depth
