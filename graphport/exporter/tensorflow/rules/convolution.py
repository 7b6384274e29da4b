"""Convolutions, channels last. Only forms that TensorFlow can also differentiate on any CPU build are used."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphport.exporter.tensorflow.ops import emit, tf
from graphport.exporter.tensorflow.registry import composite
from graphport.ir import Tensor, channels_first, channels_last, concat, op, vector
from graphport.maths import convolution
from graphport.maths.convolution import Size, Window, extents, pad_spatial, same_pads, sizes, window_of
from graphport.passes.legalize.rules import RULES

_MOST_GROUPS = 64  # beyond this, one product over all groups' patches does better than a convolution for each


def padding_of(x: Tensor, kernel: Sequence[Size], window: Window, auto_pad: str = "NOTSET") -> str | None:
    """TensorFlow's name for the window's padding, if it has one."""
    if window.is_static and not any(window.pads):
        return "VALID"
    if auto_pad == "SAME_UPPER":
        return "SAME"
    same = same_pads(sizes(x, 2), kernel, window.strides, window.dilations)
    return "SAME" if window.is_static and list(window.pads) == same else None


def with_height(window: Window) -> Window:
    """A window over one axis as one over two, since TensorFlow has no ops for fewer."""
    begin, end = window.pads
    return Window([1, *window.strides], [0, begin, 0, end], [1, *window.dilations], window.group)


@composite("Conv")
def conv(outputs: Sequence[Tensor], x: Tensor, w: Tensor, b: Tensor | None = None, **attributes: Any) -> Tensor:
    x.assume(w.known_shape and [None] * w.rank)
    kernel = sizes(w, 2)
    window = window_of(x, kernel, **attributes)
    if x.rank > 5 or (window.group > _MOST_GROUPS and not _is_depthwise(w, window)):
        return convolution.convolve_patches(x, w, b, window)
    padding = padding_of(x, kernel, window, attributes.get("auto_pad", "NOTSET"))
    if padding is None or max(window.dilations) > 1:
        x = pad_spatial(x, window.pads)
        padding = "VALID"
    if x.rank == 3:
        y = _convolve(channels_last(x).unsqueeze(1), w.unsqueeze(2), with_height(window), padding)
        y = _biased(y, b).assume([None, 1, None, None]).squeeze(1)
    else:
        y = _biased(_convolve(channels_last(x), w, window, padding), b)
    batch, channels, *spatial = outputs[0].assume([None] * x.rank).shape
    return channels_first(y.assume([batch, *spatial, channels]))


def _biased(y: Tensor, b: Tensor | None) -> Tensor:
    return y if b is None else tf.BiasAdd(y, b).assume(y.known_shape)


def _is_depthwise(w: Tensor, window: Window) -> bool:
    return window.group > 1 and w.shape[1] == 1 and w.rank <= 4


def _convolve(x: Tensor, w: Tensor, window: Window, padding: str) -> Tensor:
    """`x` and the result are channels last; `w` is in ONNX's layout."""
    unknown = [None] * x.rank
    strides = list(window.strides)
    group = window.group
    if max(window.dilations) > 1:
        return _dilated(x, w, window)
    filters = w.transpose(*range(2, w.rank), 1, 0)
    if _is_depthwise(w, window):
        filters = filters.reshape(w.dims(2), group, w.dim(0) / group)
        if strides[0] == strides[1] or (x.shape[1] == 1 and w.shape[2] == 1):
            equal = [1, strides[1], strides[1], 1]  # it takes no others
            return tf.DepthwiseConv2dNative(x, filters, strides=equal, padding=padding).assume(unknown)
        x = x if padding == "VALID" else channels_last(pad_spatial(channels_first(x), window.pads))
        y = tf.DepthwiseConv2dNative(x, filters, strides=[1] * 4, padding="VALID").assume(unknown)
        return _subsampled(y, strides)
    op_type = "Conv2D" if x.rank == 4 else "Conv3D"  # their own groups have no gradient on the CPU
    parts = zip(_groups(x, group, -1), _groups(filters, group, -1))
    results = [emit(op_type, *part, strides=[1, *strides, 1], padding=padding) for part in parts]
    return concat([y.assume(unknown) for y in results], -1)


def _groups(x: Tensor, group: int, axis: int) -> Sequence[Tensor]:
    return [x] if group == 1 else op.Split(x, axis=axis, num_outputs=group, outputs=group)


def _dilated(x: Tensor, w: Tensor, window: Window) -> Tensor:
    """As `tf.nn.convolution` does: cells that lie a dilation apart go into one batch entry. `x` is already padded."""
    rank = x.rank - 2
    unknown = [None] * x.rank
    extra = vector([[0, -size % dilation] for size, dilation in zip(sizes(x)[1:-1], window.dilations)]).reshape(rank, 2)
    x = tf.SpaceToBatchND(x, list(window.dilations), extra).assume([*unknown[1:], x.shape[-1]])
    y = _convolve(x, w, replace(window, strides=[1] * rank, dilations=[1] * rank), "VALID")
    return _subsampled(tf.BatchToSpaceND(y, list(window.dilations), extra).assume(unknown), window.strides)


def _subsampled(y: Tensor, strides: Sequence[int]) -> Tensor:
    return y[(slice(None), *(slice(None, None, stride if stride > 1 else None) for stride in strides))]


@composite("ConvTranspose")
def conv_transpose(x: Tensor, w: Tensor, b: Tensor | None = None, **attributes: Any) -> Tensor:
    kernel = sizes(w, 2)
    window = convolution.transposed_window_of(x, kernel, **attributes)
    if x.rank > 5 or window.group > 1 or max(window.dilations) > 1:
        return RULES["ConvTranspose"](x, w, b, **attributes)
    is_flat = x.rank == 3
    x, w, window = (x.unsqueeze(2), w.unsqueeze(2), with_height(window)) if is_flat else (x, w, window)
    spans = extents(sizes(w, 2), window.dilations)
    covered = [(size - 1) * stride + span for size, stride, span in zip(sizes(x, 2), window.strides, spans)]
    target = vector(x.dim(0), covered, w.dim(1)).astype(np.int32)
    op_type = "Conv2DBackpropInput" if x.rank == 4 else "Conv3DBackpropInputV2"
    filters = w.transpose(*range(2, w.rank), 1, 0)
    y = emit(op_type, target, filters, channels_last(x), strides=[1, *window.strides, 1], padding="VALID")
    y = pad_spatial(channels_first(y.assume(target.items)), [-pad for pad in window.pads])
    y = channels_first(_biased(channels_last(y), b))
    return y.squeeze(2) if is_flat else y
