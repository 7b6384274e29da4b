"""The kernels under the signatures of the ops that they serve: ONNX's in capitals, and ND4J's.

Images may have their channels first. They are worked on channels last, and come back as views of that memory, so a
network changes its layout once, at its input.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphport.maths.convolution import Window, extents, transposed_window_of, window_of
from graphport.maths.pooling import pooling_window
from graphport.runtime.kernels import conv, pooling, rows
from graphport.runtime.kernels.matmul import matmul
from graphport.runtime.kernels.strided import contiguous, reshaped
from graphport.schemas.nd4j import Padding, explicit_pads


def MatMul(a: np.ndarray, b: np.ndarray, bias: np.ndarray | None = None, *, relu: bool = False) -> np.ndarray:
    if b.ndim == 2:
        y = matmul(reshaped(a, (math.prod(a.shape[:-1]), a.shape[-1])), b, bias=bias, relu=relu)
        return y.reshape(*a.shape[:-1], b.shape[1])
    return matmul(a, b, bias=bias, relu=relu)


def Conv(x: Any, w: np.ndarray, b: np.ndarray | None = None, *, relu: bool = False, **attributes: Any) -> np.ndarray:
    window = window_of(x, w.shape[2:], **attributes)
    _require_groups(x.shape[1], w.shape[1], window.group)
    y = conv.conv_forward(_last(x), _taps_first(w), b, relu=relu, **_keywords(window))
    return _first(y)


def ConvTranspose(x: Any, w: np.ndarray, b: np.ndarray | None = None, **attributes: Any) -> np.ndarray:
    """It is the input gradient of a convolution with the same weights."""
    window = transposed_window_of(x, w.shape[2:], **attributes)
    rank = w.ndim - 2
    axes = zip(x.shape[2:], window.strides, extents(w.shape[2:], window.dilations), window.pads, window.pads[rank:])
    image = [(size - 1) * stride + span - before - after for size, stride, span, before, after in axes]
    unread = np.broadcast_to(np.zeros((), x.dtype), (len(x), *image, w.shape[1] * window.group))
    y, _, _ = conv.conv_backward(unread, _taps_first(w), _last(x), wanted=(True, False, False), **_keywords(window))
    assert y is not None
    return _first(y if b is None else np.add(y, b.reshape(y.shape[-1]), out=y))


def MaxPool(x: Any, *, kernel_shape: Sequence[int], **attributes: Any) -> np.ndarray:
    window = pooling_window(x, kernel_shape, **attributes)
    return _first(pooling.max_pool(_last(x), kernel=kernel_shape, **_keywords(window)))


def AveragePool(x: Any, *, kernel_shape: Sequence[int], count_include_pad: int = 0, **attributes: Any) -> np.ndarray:
    window = _keywords(pooling_window(x, kernel_shape, **attributes))
    return _first(
        pooling.average_pool(_last(x), kernel=kernel_shape, count_include_pad=bool(count_include_pad), **window)
    )


def Softmax(x: np.ndarray, *, axis: int = -1) -> np.ndarray:
    return np.moveaxis(rows.softmax(np.moveaxis(x, axis, -1), logarithm=False), -1, axis)


def LogSoftmax(x: np.ndarray, *, axis: int = -1) -> np.ndarray:
    return np.moveaxis(rows.softmax(np.moveaxis(x, axis, -1), logarithm=True), -1, axis)


def LayerNormalization(
    x: np.ndarray, gain: np.ndarray, bias: np.ndarray | None = None, *, epsilon: float = 1e-5, **_: Any
) -> np.ndarray:
    return rows.layer_norm(x, gain, bias, epsilon=epsilon)


def convolution_bp(
    x: np.ndarray, w: np.ndarray, b_or_g: np.ndarray, g: np.ndarray | None = None, *,
    data_format: str, groups: int = 1, wanted: Sequence[bool], **window: Any,
) -> tuple[np.ndarray | None, ...]:  # fmt: skip
    x = _last(x, data_format)
    incoming = _last(b_or_g if g is None else g, data_format)
    _require_groups(x.shape[-1], w.shape[-2], groups)
    dx, dw, db = conv.conv_backward(
        x, contiguous(w), incoming, wanted=(*wanted, False)[:3], **_explicit(x, w.shape[:-2], **window)
    )
    gradients = None if dx is None else _first(dx, data_format), dw, None if db is None else db.reshape(b_or_g.shape)
    return gradients[: len(wanted)]


def max_pool_bp(x: np.ndarray, g: np.ndarray, *, kernel: Sequence[int], data_format: str, **window: Any) -> np.ndarray:
    x = _last(x, data_format)
    g = _last(g, data_format)
    return _first(pooling.max_pool_backward(x, g, kernel=kernel, **_explicit(x, kernel, **window)), data_format)


def average_pool_bp(
    x: np.ndarray, g: np.ndarray, *, kernel: Sequence[int], data_format: str, count_pads: bool, **window: Any
) -> np.ndarray:
    x = x if data_format.endswith("C") else np.moveaxis(x, 1, -1)
    window = {"kernel": kernel, "count_include_pad": bool(count_pads), **_explicit(x, kernel, **window)}
    return _first(pooling.average_pool_backward(x.shape, _last(g, data_format), **window), data_format)


def _last(x: np.ndarray, data_format: str = "") -> np.ndarray:
    return contiguous(x if data_format.endswith("C") else x.transpose(0, *range(2, x.ndim), 1))


def _first(x: np.ndarray, data_format: str = "") -> np.ndarray:
    return x if data_format.endswith("C") else x.transpose(0, -1, *range(1, x.ndim - 1))


def _taps_first(w: np.ndarray) -> np.ndarray:
    return contiguous(w.transpose(*range(2, w.ndim), 1, 0))


def _keywords(window: Window) -> dict[str, Any]:
    return {"strides": window.strides, "pads": window.pads, "dilations": window.dilations}


def _explicit(
    x: np.ndarray, kernel: Sequence[int], *, strides: Sequence[int], padding: Padding, dilations: Sequence[int]
) -> dict[str, Any]:
    return _keywords(Window(strides, explicit_pads(padding, x.shape[1:-1], kernel, strides, dilations), dilations))


def _require_groups(channels: int, each: int, groups: int) -> None:
    if channels != each * groups:
        raise ValueError(f"the weights are for {each * groups} channels, not {channels}")
