"""The kernels under the signatures of the ops that they serve: ONNX's and ND4J's.

Images may have their channels first. They are worked on channels last, and come back as views of that memory, so a
network changes its layout once, at its input.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypedDict, Unpack, cast

import numpy as np

from graphport.maths.pooling import pooling_window
from graphport.maths.windows import Window, extents, transposed_window_of, window_of
from graphport.runtime.kernels import conv, moves, pooling
from graphport.runtime.kernels.matmul import matmul
from graphport.runtime.kernels.sliding import Movement
from graphport.runtime.kernels.strided import contiguous, reshaped
from graphport.schemas.arguments import Padding, explicit_pads

_CHANNELS_FIRST = "NCHW"  # ONNX's layout, whatever the rank


class _Nd4jMovement(TypedDict):
    strides: Sequence[int]
    padding: Padding
    dilations: Sequence[int]


def dense(a: np.ndarray, b: np.ndarray, bias: np.ndarray | None = None, *, relu: bool = False) -> np.ndarray:
    if b.ndim > 2:
        return matmul(a, b, bias=bias, relu=relu)
    *stack, depth = a.shape
    y = matmul(reshaped(a, (math.prod(stack), depth)), b, bias=bias, relu=relu)
    return y.reshape(*stack, b.shape[1])


def convolution(
    x: np.ndarray,
    w: np.ndarray,
    b: np.ndarray | None = None,
    *,
    relu: bool = False,
    ceiling: float = math.inf,
    **attributes: object,
) -> np.ndarray:
    window = _window(window_of, x, w.shape[2:], attributes)
    _require_groups(x.shape[1], w.shape[1], window.group)
    y = conv.conv_forward(_channels_last(x), _taps_first(w), b, relu=relu, ceiling=ceiling, **_movement(window))
    return _as_given(y)


def transposed_convolution(
    x: np.ndarray, w: np.ndarray, b: np.ndarray | None = None, **attributes: object
) -> np.ndarray:
    """It is the input gradient of a convolution with the same weights."""
    kernel = w.shape[2:]
    window = _window(transposed_window_of, x, kernel, attributes)
    movement = _movement(window)
    pads = movement["pads"]
    image = []
    for axis, extent in enumerate(extents(kernel, window.dilations)):
        padded = (x.shape[2 + axis] - 1) * window.strides[axis] + cast(int, extent)
        image.append(padded - pads[axis] - pads[len(kernel) + axis])
    shape = (len(x), *image, w.shape[1] * window.group)
    y = conv.input_gradient(shape, _taps_first(w), _channels_last(x), **movement)
    if b is not None:
        moves.combine(np.add, y, b.reshape(y.shape[-1]))
    return _as_given(y)


def max_pool(x: np.ndarray, *, kernel_shape: Sequence[int], **attributes: object) -> np.ndarray:
    movement = _movement(_window(pooling_window, x, kernel_shape, attributes))
    return _as_given(pooling.max_pool(_channels_last(x), kernel=kernel_shape, **movement))


def average_pool(
    x: np.ndarray, *, kernel_shape: Sequence[int], count_include_pad: int = 0, **attributes: object
) -> np.ndarray:
    movement = _movement(_window(pooling_window, x, kernel_shape, attributes))
    counts_pads = bool(count_include_pad)
    return _as_given(
        pooling.average_pool(_channels_last(x), kernel=kernel_shape, count_include_pad=counts_pads, **movement)
    )


def convolution_bp(
    x: np.ndarray,
    w: np.ndarray,
    *others: np.ndarray | None,
    data_format: str,
    groups: int = 1,
    wanted: Sequence[bool],
    **attributes: Unpack[_Nd4jMovement],
) -> list[np.ndarray | None]:
    """`others` are the bias, if there is one, and then the incoming gradient."""
    *bias, g = (array for array in others if array is not None)
    x = _channels_last(x, data_format)
    g = _channels_last(g, data_format)
    _require_groups(x.shape[-1], w.shape[-2], groups)
    movement = _explicit(x.shape, w.shape[:-2], **attributes)
    dx, dw, db = conv.conv_backward(x, contiguous(w), g, wanted=(*wanted, False)[:3], **movement)
    if dx is not None:
        dx = _as_given(dx, data_format)
    if db is not None:
        db = db.reshape(bias[0].shape)
    return [dx, dw, db][: len(wanted)]


def max_pool_bp(
    x: np.ndarray, g: np.ndarray, *, kernel: Sequence[int], data_format: str, **attributes: Unpack[_Nd4jMovement]
) -> np.ndarray:
    x = _channels_last(x, data_format)
    g = _channels_last(g, data_format)
    dx = pooling.max_pool_backward(x, g, kernel=kernel, **_explicit(x.shape, kernel, **attributes))
    return _as_given(dx, data_format)


def average_pool_bp(
    x: np.ndarray,
    g: np.ndarray,
    *,
    kernel: Sequence[int],
    data_format: str,
    count_pads: bool,
    **attributes: Unpack[_Nd4jMovement],
) -> np.ndarray:
    shape = _viewed_channels_last(x, data_format).shape
    g = _channels_last(g, data_format)
    movement = _explicit(shape, kernel, **attributes)
    dx = pooling.average_pool_backward(shape, g, kernel=kernel, count_include_pad=bool(count_pads), **movement)
    return _as_given(dx, data_format)


def _viewed_channels_last(x: np.ndarray, data_format: str) -> np.ndarray:
    return x if data_format.endswith("C") else x.transpose(0, *range(2, x.ndim), 1)


def _channels_last(x: np.ndarray, data_format: str = _CHANNELS_FIRST) -> np.ndarray:
    return contiguous(_viewed_channels_last(x, data_format))


def _as_given(y: np.ndarray, data_format: str = _CHANNELS_FIRST) -> np.ndarray:
    """A view of a channels-last result in the caller's layout."""
    return y if data_format.endswith("C") else y.transpose(0, -1, *range(1, y.ndim - 1))


def _taps_first(w: np.ndarray) -> np.ndarray:
    return contiguous(w.transpose(*range(2, w.ndim), 1, 0))


def _window(read: Callable[..., Window], x: np.ndarray, kernel: Sequence[int], attributes: dict[str, object]) -> Window:
    """What reads a window off a tensor's attributes does as well for an array, whose sizes are all known."""
    return read(x, kernel, **attributes)


def _movement(window: Window) -> Movement:
    return Movement(strides=window.strides, pads=cast(Sequence[int], window.pads), dilations=window.dilations)


def _explicit(
    shape: Sequence[int], kernel: Sequence[int], *, strides: Sequence[int], padding: Padding, dilations: Sequence[int]
) -> Movement:
    pads = explicit_pads(padding, shape[1:-1], kernel, strides, dilations)
    return Movement(strides=strides, pads=cast(Sequence[int], pads), dilations=dilations)  # as all sizes are known


def _require_groups(channels: int, each: int, groups: int) -> None:
    if channels != each * groups:
        raise ValueError(f"the weights are for {each * groups} channels, not {channels}")
