"""Convolutions of any rank."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from graphport.autodiff.registry import Gradients, gradient
from graphport.ir import Tensor, channels_first, channels_last, op
from graphport.ir.rewrite import attributes_of, inputs_of
from graphport.maths.convolution import (
    channel_sums,
    convolve,
    filters_first,
    filters_last,
    input_gradient,
    weight_gradient,
)
from graphport.maths.windows import Window, pad_spatial, patch_columns, sizes, transposed_window_of, window_of
from graphport.schemas.arguments import LAYOUTS
from graphport.schemas.layers import CONVOLUTION_BP


def before_channels_first(x: Tensor) -> Tensor | None:
    """The channels-last tensor that x is a transposed copy of, as in TensorFlow's models, if there is one."""
    node = x.value.producer()
    if node is None or node.op_type != "Transpose":
        return None
    channels_to_front = (0, x.rank - 1, *range(1, x.rank - 1))
    return inputs_of(node)[0] if attributes_of(node).get("perm") == channels_to_front else None


@gradient("Conv")
def conv(g: Tensor, out: Tensor, x: Tensor, w: Tensor, b: Tensor | None = None, **attributes: Any) -> Gradients:
    kernel = sizes(w, 2)
    window = window_of(x, kernel, **attributes)
    if _has_op(window) and (window.is_static or attributes["auto_pad"] == "SAME_UPPER"):
        return _fused(g, x, w, b, window)
    return input_gradient(g, w, sizes(x, 2), window), weight_gradient(x, g, kernel, window), channel_sums(g)


@gradient("ConvTranspose")
def conv_transpose(
    g: Tensor, out: Tensor, x: Tensor, w: Tensor, b: Tensor | None = None, **attributes: Any
) -> Gradients:
    """The op is a convolution's input gradient, so its gradients are that convolution and its weight gradient."""
    kernel = sizes(w, 2)
    window = transposed_window_of(x, kernel, **attributes)
    padded = g
    if not all(isinstance(pad, int) and pad >= 0 for pad in window.pads):
        padded = pad_spatial(g, window.pads)
        window = replace(window, pads=[0] * len(window.pads))
    if _has_op(window):
        _, dw = _fused(x, padded, w, None, window)
    else:
        dw = weight_gradient(padded, x, kernel, window)
    return convolve(padded, w, None, window), dw, channel_sums(g)


@gradient("Col2Im")
def col2im(g: Tensor, out: Tensor, x: Tensor, image: Tensor, block: Tensor, **attributes: Any) -> Gradients:
    kernel = [block[axis] for axis in range(g.rank - 2)]
    columns = patch_columns(g, kernel, window_of(g, kernel, **attributes))
    return (op.Reshape(columns, x.dims()),)


def _has_op(window: Window) -> bool:
    return len(window.strides) <= (3 if window.group == 1 else 2)


def _fused(g: Tensor, x: Tensor, w: Tensor, b: Tensor | None, window: Window) -> Gradients:
    source = before_channels_first(x)
    rank = w.rank - 2
    last_format, first_format = LAYOUTS[rank]
    kernel = filters_last(w)
    if source is not None:
        x = source
        g = channels_last(g)
    biases = [] if b is None else [b]
    grouping = {} if window.group == 1 else {"groups": window.group}
    dx, dw, *db = CONVOLUTION_BP[rank](
        x,
        kernel,
        *biases,
        g,
        strides=window.strides,
        padding=window.pads if window.is_static else "SAME",
        dilations=window.dilations,
        data_format=first_format if source is None else last_format,
        **grouping,
    )
    if source is not None:
        dx = channels_first(dx)
    return dx, filters_first(dw), *db
