"""Convolutions, channels last. Only forms that TensorFlow can also differentiate on any CPU build are used."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphport.exporter.forms import as_result
from graphport.exporter.tensorflow.ops import emit, tf
from graphport.exporter.tensorflow.registry import early_rule
from graphport.ir import Tensor, channels_first, channels_last, concat, op, vector
from graphport.maths.convolution import filters_last
from graphport.maths.windows import Window, extents, pad_spatial, sizes, transposed_window_of, window_of
from graphport.passes.decompose.windows import named_padding

_MOST_GROUPS = 64  # beyond this, one product over all groups' patches does better than a convolution for each


@early_rule("Conv")
def conv(outputs: Sequence[Tensor], x: Tensor, w: Tensor, b: Tensor | None = None, **attributes: Any) -> Tensor | None:
    kernel = sizes(w, 2)
    window = window_of(x, kernel, **attributes)
    if x.rank > 5 or (window.group > _MOST_GROUPS and not _is_depthwise(w, window)):
        return None
    padding = named_padding(x, kernel, window, attributes.get("auto_pad", "NOTSET"))
    if padding is None or max(window.dilations) > 1:
        x = pad_spatial(x, window.pads)
        padding = "VALID"
    y = _biased(_convolve(channels_last(x), w, window, padding), b)
    return as_result(y, outputs[0].assume([None] * x.rank))


def _biased(y: Tensor, b: Tensor | None) -> Tensor:
    return y if b is None else tf.BiasAdd(y, b).assume(y.known_shape)


def _is_depthwise(w: Tensor, window: Window) -> bool:
    return window.group > 1 and w.shape[1] == 1 and w.rank == 4


def _convolve(x: Tensor, w: Tensor, window: Window, padding: str) -> Tensor:
    """`x` and the result are channels last; `w` is in ONNX's layout."""
    if max(window.dilations) > 1:
        return _dilated(x, w, window)
    if _is_depthwise(w, window):
        return _depthwise(x, w, window, padding)
    # These ops have groups of their own, but no gradient for them on the CPU.
    op_type = "Conv2D" if x.rank == 4 else "Conv3D"
    parts = []
    for channels, filters in zip(_groups(x, window.group), _groups(filters_last(w), window.group)):
        y = emit(op_type, channels, filters, strides=[1, *window.strides, 1], padding=padding)
        parts.append(y.assume([None] * x.rank))
    return concat(parts, -1)


def _groups(x: Tensor, count: int) -> Sequence[Tensor]:
    return [x] if count == 1 else op.Split(x, axis=-1, num_outputs=count, outputs=count)


def _depthwise(x: Tensor, w: Tensor, window: Window, padding: str) -> Tensor:
    """TensorFlow's takes only equal strides."""
    filters = filters_last(w).reshape(w.dims(2), window.group, w.dim(0) / window.group)
    down, across = window.strides
    is_one_row = x.shape[1] == 1 and w.shape[2] == 1
    if down == across or is_one_row:
        return tf.DepthwiseConv2dNative(x, filters, strides=[1, across, across, 1], padding=padding).assume([None] * 4)
    if padding != "VALID":
        x = channels_last(pad_spatial(channels_first(x), window.pads))
    y = tf.DepthwiseConv2dNative(x, filters, strides=[1] * 4, padding="VALID").assume([None] * 4)
    return _subsampled(y, window.strides)


def _dilated(x: Tensor, w: Tensor, window: Window) -> Tensor:
    """As `tf.nn.convolution` does: cells that lie a dilation apart go into one batch entry. `x` is already padded."""
    rank = x.rank - 2
    blocks = list(window.dilations)
    unknown = [None] * x.rank
    to_whole_blocks = [[0, -size % block] for size, block in zip(sizes(x)[1:-1], blocks)]
    extra = vector(to_whole_blocks).reshape(rank, 2)
    batched = tf.SpaceToBatchND(x, blocks, extra).assume([*unknown[1:], x.shape[-1]])
    y = _convolve(batched, w, replace(window, strides=[1] * rank, dilations=[1] * rank), "VALID")
    return _subsampled(tf.BatchToSpaceND(y, blocks, extra).assume(unknown), window.strides)


def _subsampled(y: Tensor, strides: Sequence[int]) -> Tensor:
    steps = [slice(None) if stride == 1 else slice(None, None, stride) for stride in (1, *strides)]
    return y[tuple(steps)]


@early_rule("ConvTranspose")
def conv_transpose(x: Tensor, w: Tensor, b: Tensor | None = None, **attributes: Any) -> Tensor | None:
    kernel = sizes(w, 2)
    window = transposed_window_of(x, kernel, **attributes)
    if x.rank > 5 or window.group > 1 or max(window.dilations) > 1:
        return None
    spans = extents(kernel, window.dilations)
    covered = [(size - 1) * stride + span for size, stride, span in zip(sizes(x, 2), window.strides, spans)]
    target = vector(x.dim(0), covered, w.dim(1)).astype(np.int32)
    op_type = "Conv2DBackpropInput" if x.rank == 4 else "Conv3DBackpropInputV2"
    whole = emit(op_type, target, filters_last(w), channels_last(x), strides=[1, *window.strides, 1], padding="VALID")
    cropped = pad_spatial(channels_first(whole.assume(target.items)), [-pad for pad in window.pads])
    return channels_first(_biased(channels_last(cropped), b))
