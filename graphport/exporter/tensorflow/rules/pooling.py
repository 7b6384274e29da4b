"""Pooling, and the normalizations that TensorFlow has for images."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphport.exporter.forms import as_result
from graphport.exporter.tensorflow.ops import emit, tf
from graphport.exporter.tensorflow.registry import early_rule
from graphport.ir import Tensor, channels_first, channels_last, values
from graphport.maths.pooling import pooling_window
from graphport.passes.decompose.windows import named_pool_padding

_MOST_LRN_CHANNELS = 384  # beyond this, TensorFlow may keep a sliding sum, which one large value ruins


@early_rule("MaxPool", ignores=["storage_order"])
def max_pool(outputs: Sequence[Tensor], x: Tensor, **attributes: Any) -> Tensor | None:
    return _pool("MaxPool", x, outputs[0], **attributes)


@early_rule("AveragePool")
def average_pool(outputs: Sequence[Tensor], x: Tensor, **attributes: Any) -> Tensor | None:
    return _pool("AvgPool", x, outputs[0], **attributes)


def _pool(
    op_type: str,
    x: Tensor,
    result: Tensor,
    *,
    kernel_shape: Sequence[int],
    count_include_pad: int = 0,
    **attributes: Any,
) -> Tensor | None:
    window = pooling_window(x, kernel_shape, **attributes)
    padding = named_pool_padding(x, kernel_shape, window, attributes.get("auto_pad", "NOTSET"), count_include_pad)
    if padding is None:
        return None
    if x.rank > 5 or not values.is_float(x.dtype) or x.dtype == np.float64:
        return None
    if x.rank == 5:
        op_type += "3D"
    y = emit(op_type, channels_last(x), ksize=[1, *kernel_shape, 1], strides=[1, *window.strides, 1], padding=padding)
    return as_result(y, result.assume([None] * x.rank))


@early_rule("BatchNormalization", ignores=["momentum"])
def batch_normalization(x: Tensor, *parameters: Tensor, epsilon: float = 1e-5, training_mode: int = 0) -> Tensor | None:
    if training_mode or x.rank != 4 or x.dtype == np.float64:
        return None
    images = channels_last(x)
    wide = [parameter.astype(np.float32) for parameter in parameters]
    y, *_ = tf.FusedBatchNormV3(images, *wide, epsilon=epsilon, is_training=False)
    return channels_first(y.assume(images.shape))


@early_rule("LRN")
def lrn(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor | None:
    is_narrow = x.rank == 4 and isinstance(x.shape[1], int) and x.shape[1] <= _MOST_LRN_CHANNELS
    if not is_narrow or x.dtype == np.float64 or size % 2 == 0:
        return None
    images = channels_last(x)
    # TensorFlow scales the window's sum by alpha; ONNX scales its mean.
    y = tf.LRN(images, depth_radius=size // 2, alpha=alpha / size, beta=beta, bias=bias)
    return channels_first(y.assume(images.shape))
