"""Convolution and its gradients: any rank, channels first, weights as [out, in / groups, *kernel]."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from graphport.errors import InvalidModel, Unsupported
from graphport.ir import Tensor, along_channels, arange, channels_first, channels_last, concat, full, op
from graphport.maths.axes import Size
from graphport.maths.windows import (
    Sliding,
    Window,
    extents,
    has_zero,
    pad_spatial,
    patch_columns,
    sizes,
    transposed_window_of,
)

_WIDE = 16  # channels, from which on gathering pixels is cheap
_MOST_TAPS = 64


# Layers


def conv(x: Tensor, w: Tensor, sliding: Sliding, bias: Tensor | None = None, groups: int | None = None) -> Tensor:
    """Without `groups`, the shapes tell how many there are."""
    if groups is None:
        groups = group_count(sizes(x, 1)[0], sizes(w)[1])
    spatial = sizes(x, 2)
    kernel = sizes(w, 2)
    window = sliding.window(spatial, kernel, groups)
    out = window.output_sizes(spatial, kernel)
    if has_zero(*x.shape[1:], *w.shape, *out):
        return _biased(full([x.dim(0), w.dim(0), out], 0, x.dtype), bias)
    return convolve(x, w, bias, window)


def depthwise_conv(x: Tensor, w: Tensor, sliding: Sliding, bias: Tensor | None = None) -> Tensor:
    """Each channel has filters of its own. Here `w` is [*kernel, channels, multiplier]."""
    groups = depthwise_group_count(sizes(x, 1)[0], sizes(w)[-2])
    return conv(x, depthwise_filters(w, groups), sliding, bias, groups)


def transposed_conv(
    x: Tensor, w: Tensor, spatial: Sequence[Size], sliding: Sliding, bias: Tensor | None = None, groups: int = 1
) -> Tensor:
    """Reverses the `conv` of an input whose spatial sizes are `spatial`. So `w` is [in, out / groups, *kernel]."""
    window = sliding.window(spatial, sizes(w, 2), groups)
    if has_zero(*x.shape[1:], *w.shape, *spatial):
        return _biased(full([x.dim(0), w.dim(1) * groups, spatial], 0, x.dtype), bias)
    known = [size if isinstance(size, int) else None for size in spatial]
    y = input_gradient(x, w, spatial, window).assume([None, None, *known])
    return _biased(y, bias)


def filters_first(w: Tensor) -> Tensor:
    """Weights that are stored as [*kernel, in / groups, out], in our order."""
    return w.transpose(-1, -2, *range(w.rank - 2))


def filters_last(w: Tensor) -> Tensor:
    """Undoes `filters_first`."""
    return w.transpose(*range(2, w.rank), 1, 0)


def depthwise_filters(w: Tensor, channels: int) -> Tensor:
    """Weights that are stored as [*kernel, channels, multiplier], in our order."""
    return filters_first(w.reshape(w.dims(0, w.rank - 2), 1, w.dim(w.rank - 1) * channels))


def group_count(channels: Size, depth: Size) -> int:
    """For an input with this many channels, of which a filter reads `depth`."""
    if not isinstance(channels, int) or not isinstance(depth, int) or has_zero(channels, depth):
        return 1  # onnxruntime checks this
    if channels % depth:
        raise InvalidModel(f"its input has {channels} channels, which is no multiple of the filter's {depth}")
    return channels // depth


def depthwise_group_count(channels: Size, filter_channels: Size) -> int:
    """One for each channel, whose number the input or the filter must tell."""
    for count in (filter_channels, channels):
        if isinstance(count, int):
            return max(count, 1)
    raise Unsupported("its number of channels must be known; --shape gives the inputs' shapes")


# On a window that is already laid over the input


def convolve(x: Tensor, w: Tensor, b: Tensor | None, window: Window) -> Tensor:
    pads = None
    if window.is_static:
        pads = window.pads
    else:
        x = pad_spatial(x, window.pads)
    return op.Conv(x, w, b, strides=window.strides, pads=pads, dilations=window.dilations, group=window.group)


def convolve_patches(x: Tensor, w: Tensor, b: Tensor | None, window: Window) -> Tensor:
    """Without a Conv: one matrix product of the weights with every window's elements."""
    columns = patch_columns(x, sizes(w, 2), window)
    batch = x.dims(0, 1)
    out = columns.dims(x.rank)
    depth = w.dims(1).prod()
    filters = w.reshape(window.group, w.dim(0) / window.group, depth)
    y = filters @ columns.reshape(batch, window.group, depth, out.prod())
    return _biased(y.reshape(batch, w.dims(0, 1), out), b)


def conv_transpose_by_conv(x: Tensor, w: Tensor, b: Tensor | None = None, **attributes: Any) -> Tensor:
    """The IR's ConvTranspose: spread the input out with zeros, then convolve with the reversed kernel."""
    kernel = sizes(w, 2)
    window = transposed_window_of(x, kernel, **attributes)
    for axis, stride in enumerate(window.strides, 2):
        if stride > 1:
            spread = op.Pad(x.unsqueeze(axis + 1), [0, stride - 1], None, [axis + 1])
            x = spread.reshape(x.dims(0, axis), x.dim(axis) * stride, x.dims(axis + 1))
    spans = extents(kernel, window.dilations)
    begins = [span - 1 - pad for span, pad in zip(spans, window.begins)]
    ends = [span - stride - pad for span, stride, pad in zip(spans, window.strides, window.ends)]
    padded = pad_spatial(x, begins + ends)
    return op.Conv(padded, reversed_kernel(w, window.group), b, dilations=window.dilations, group=window.group)


def input_gradient(g: Tensor, w: Tensor, spatial: Sequence[Size], window: Window) -> Tensor:
    """The gradient for the input, whose spatial sizes are `spatial`."""
    spans = extents(sizes(w, 2), window.dilations)
    attributes = {"dilations": window.dilations, "group": window.group}
    reverse_pads = [span - 1 - pad for span, pad in zip(spans * 2, window.pads)]
    if set(window.strides) == {1} and all(isinstance(pad, int) and pad >= 0 for pad in reverse_pads):
        # onnxruntime's Conv is much faster than its ConvTranspose.
        return op.Conv(g, reversed_kernel(w, window.group), pads=reverse_pads, **attributes)

    covered = [(size - 1) * stride + span for size, stride, span in zip(sizes(g, 2), window.strides, spans)]
    missed = [
        size + begin + end - reach for size, begin, end, reach in zip(spatial, window.begins, window.ends, covered)
    ]
    is_output_padding = all(isinstance(rest, int) and 0 <= rest < s for rest, s in zip(missed, window.strides))
    if window.is_static and is_output_padding:
        return op.ConvTranspose(g, w, strides=window.strides, pads=window.pads, output_padding=missed, **attributes)

    whole = op.ConvTranspose(g, w, strides=window.strides, **attributes)
    whole = pad_spatial(whole, [0] * len(spatial) + list(window.strides))  # what no window reached gets no gradient
    unpadded = [slice(begin, begin + size) for begin, size in zip(window.begins, spatial)]
    return whole[:, :, *unpadded]


def weight_gradient(x: Tensor, g: Tensor, kernel: Sequence[Size], window: Window) -> Tensor:
    """The gradient for the weights, in the form that onnxruntime runs faster."""
    channels = x.shape[1]
    fixed_kernel = [size for size in kernel if isinstance(size, int)]
    is_wide = window.group == 1 and isinstance(channels, int) and channels >= _WIDE
    is_small = len(fixed_kernel) == len(kernel) and 0 < math.prod(fixed_kernel) <= _MOST_TAPS
    if is_wide and is_small:
        return _by_products(x, g, fixed_kernel, window)
    return _by_convolution(x, g, kernel, window)


def channel_sums(g: Tensor) -> Tensor:
    return g.sum(range(2, g.rank)).sum(0)  # onnxruntime is quick only where the summed axes are adjacent


def reversed_kernel(w: Tensor, group: int) -> Tensor:
    """[out, in / group, *kernel] to [in, out / group, *kernel], with the kernel flipped."""
    _, depth, *kernel = sizes(w)
    if group == 1:
        w = w.swapaxes(0, 1)
    else:
        w = w.reshape(group, -1, depth, kernel).swapaxes(1, 2).reshape(group * depth, -1, kernel)
    flips = [slice(None) if size == 1 else slice(None, None, -1) for size in kernel]
    return w[:, :, *flips]


def _by_products(x: Tensor, g: Tensor, kernel: Sequence[int], window: Window) -> Tensor:
    """One matrix product for each row of the kernel, so that x is repeated only as often as a row is long."""
    x = pad_spatial(x, window.pads)
    pixels = channels_last(x).reshape(x.dim(0), x.dims(2).prod(), x.dim(1))
    steps = [x.dims(axis + 1).prod() for axis in range(2, x.rank - 1)] + [1]  # between neighbors, in `pixels`
    first_row = arange(kernel[-1]) * window.dilations[-1]
    for axis, (stride, step) in enumerate(zip(window.strides, steps), 2):
        starts = arange(g.dim(axis)) * (stride * step)
        first_row += starts.unsqueeze(range(1, x.rank - axis + 1))
    incoming = op.Flatten(channels_last(g), axis=-1)
    parts = []
    for row in itertools.product(*map(range, kernel[:-1])):
        offset = sum(tap * dilation * step for tap, dilation, step in zip(row, window.dilations, steps))
        seen = op.Gather(pixels, first_row + offset, axis=1)
        parts.append(op.Gemm(incoming, op.Flatten(seen, axis=-2), transA=1))
    return channels_first(concat(parts, 1).reshape(g.dim(1), kernel, x.dim(1)))


def _by_convolution(x: Tensor, g: Tensor, kernel: Sequence[Size], window: Window) -> Tensor:
    """A convolution in which batch and channels, and strides and dilations, swap roles."""
    swapped = Window(window.dilations, window.pads, window.strides, window.group)
    batch, channels, *spatial = sizes(x)
    if window.group == 1:
        x = x.swapaxes(0, 1)
    else:
        depth = channels // window.group if isinstance(channels, int) else channels / window.group
        x = x.reshape(batch, window.group, depth, spatial).swapaxes(0, 2).reshape(depth, window.group * batch, spatial)
    dw = convolve(x, g.swapaxes(0, 1), None, swapped).swapaxes(0, 1)
    crops = [slice(None) if size == found else slice(size) for size, found in zip(kernel, dw.shape[2:])]
    return dw[:, :, *crops]


def _biased(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + along_channels(bias, y)
