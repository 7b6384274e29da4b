"""Layers that behave otherwise in training. A reader writes their inference form, which keeps what training needs."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from graphport.ir import Array, Tensor, constant, native_op, op, opaque

# Keys in the metadata of a node.
SHARED_AXES = "dropout_shared_axes"  # such as "1,2"
BIASED_VARIANCE = "biased_running_variance"  # present or not


def dropout(x: Tensor, rate: float, shared_axes: Sequence[int] = ()) -> Tensor:
    """`x`, until training drops this share of it. One draw decides for all cells along `shared_axes`."""
    if not rate:
        return x
    y = op.Dropout(x, constant(rate, np.float32))
    if shared_axes:
        _mark(y, SHARED_AXES, ",".join(map(str, shared_axes)))
    return y


def _draw_mask(key: Array, shape: Array, rate: Array, *, layer: int) -> Array:
    size = math.prod(shape.tolist())
    words = np.random.PCG64([*key.tolist(), layer]).random_raw(-(-size // 4))
    draws = words.view(np.uint16)[:size]
    return (draws >= min(round(rate.item() * 65536), 65535)).reshape(shape)


@native_op(_draw_mask)
def dropout_mask(key: Tensor, shape: Tensor, rate: Tensor, *, layer: int) -> Tensor:
    """Which cells dropout keeps. The same key draws the same mask, so that a run can be repeated."""
    return opaque(np.bool_, shape.items)


def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    biased_variance: bool = False,
) -> Tensor:
    """Normalize axis 1 by its running statistics, of which a training step keeps the share `momentum`.

    The running variance follows the batch's with Bessel's correction, as in PyTorch, unless `biased_variance`.
    """
    y = op.BatchNormalization(x, scale, bias, mean, variance, epsilon=epsilon, momentum=momentum)
    if biased_variance:
        _mark(y, BIASED_VARIANCE, "true")
    return y


def _mark(result: Tensor, key: str, text: str) -> None:
    node: ir.Node | None = result.value.producer()
    if node is not None:  # a constant has none
        node.metadata_props[key] = text
