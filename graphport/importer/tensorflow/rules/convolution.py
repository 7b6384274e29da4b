"""Convolutions and their gradients. TensorFlow's filters are [*kernel, in / groups, out]."""

from collections.abc import Sequence

from graphport.errors import InvalidModel
from graphport.importer.tensorflow.driver import Importer
from graphport.importer.tensorflow.registry import tf_rule
from graphport.importer.tensorflow.rules.windows import DataFormat
from graphport.ir import Tensor, full, vector
from graphport.maths import convolution
from graphport.maths.axes import Size, entries, is_known, ranked
from graphport.maths.convolution import depthwise_filters, filters_first, filters_last
from graphport.maths.operands import checked_sizes
from graphport.maths.windows import has_zero, sizes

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
    order = DataFormat(data_format)
    sliding = order.sliding(strides, padding, explicit_paddings, dilations)
    x = order.enter(x)
    w = ranked(w, x.rank)
    if _is_depthwise(op_name):
        return order.leave(convolution.depthwise_conv(x, w, sliding))
    return order.leave(convolution.conv(x, filters_first(w), sliding))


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
    groups: int,
) -> Tensor:
    batched = x.reshape(x.dims(0, batch_dims).prod(), x.dims(batch_dims)) if batch_dims else x[None]
    order = DataFormat.of_rank(batched.rank, channels_last=data_format == "CHANNELS_LAST")
    channels = sizes(batched)[order.channel_axis]
    if groups not in (1, convolution.group_count(channels, sizes(w)[-2])):
        raise InvalidModel(f"its filter does not split the input's channels into {groups} groups")
    y = conv(
        batched,
        w,
        strides=strides,
        padding=padding,
        data_format=order.name,
        dilations=dilations,
        explicit_paddings=explicit_paddings,
    )
    return y.reshape(x.dims(0, batch_dims), y.dims(1))


@tf_rule("FusedPadConv2D")
def pad_conv(
    x: Tensor, pads: Tensor, w: Tensor, *, mode: str, strides: Ints, padding: str, importer: Importer
) -> Tensor:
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
    order = DataFormat(data_format)
    g = order.enter(g)
    w = ranked(w, len(data_format))
    if op_name == "Conv2DBackpropInputV2":
        shape = shape.dims()
    if shape.known_shape == (2,):  # only the height and width
        spatial = entries(shape)
        channels = sizes(w)[-2]
    else:
        wanted = entries(shape.reshape(g.rank))
        spatial = order.spatial(wanted)
        channels = wanted[order.channel_axis]
    groups = _groups(channels, sizes(w)[-2], op_name)
    w = depthwise_filters(w, groups) if _is_depthwise(op_name) else filters_first(w)
    sliding = order.sliding(strides, padding, explicit_paddings, dilations)
    counts = sliding.window(spatial, sizes(w, 2)).output_sizes(spatial, sizes(w, 2))
    if shape.const is not None or not is_known(shape):  # sizes that are multiples of others are taken to be g's
        g = checked_sizes(g, g.dims(2), vector(counts), "the input does not have the size that the output calls for")
    return order.leave(convolution.transposed_conv(g, w, spatial, sliding, groups=groups))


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
    order = DataFormat(data_format)
    x = order.enter(x)
    g = order.enter(g)
    if op_name == "Conv2DBackpropFilterV2":
        shape = shape.dims()
    if has_zero(*x.shape, *g.shape):
        return full(shape, 0, g.dtype)
    *kernel, depth, _ = entries(shape.reshape(x.rank))
    groups = _groups(sizes(x)[1], depth, op_name)
    window = order.sliding(strides, padding, explicit_paddings, dilations).window(sizes(x, 2), kernel, groups)
    return filters_last(convolution.weight_gradient(x, g, kernel, window)).reshape(shape)


def _is_depthwise(op_name: str) -> bool:
    return op_name.startswith("Depthwise")


def _groups(channels: Size, depth: Size, op_name: str) -> int:
    if _is_depthwise(op_name):
        return convolution.depthwise_group_count(channels, depth)
    return convolution.group_count(channels, depth)
