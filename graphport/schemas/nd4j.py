"""ND4J's ops, under its names and in its argument order. The backprop ops give the true gradients."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphport.errors import InvalidInput
from graphport.ir import Shape, Tensor, channels_first, channels_last, constant, dims, op, own_op
from graphport.maths import convolution
from graphport.maths.convolution import Window
from graphport.maths.normalization import LocalResponse
from graphport.maths.operands import require_floats, require_one_dtype, require_shape

Padding = str | Sequence[int]

LAYOUTS = {1: ("NWC", "NCW"), 2: ("NHWC", "NCHW"), 3: ("NDHWC", "NCDHW")}  # by the number of spatial axes


@own_op()
def cube(x: Tensor) -> Tensor:
    """x³."""
    return x * x * x


@own_op(backprop=True)
def cubederivative(x: Tensor) -> Tensor:
    """3x², the derivative of `cube`. It takes no incoming gradient."""
    require_floats(x=x)
    return 3 * x * x


@own_op(backprop=True)
def cube_bp(x: Tensor, g: Tensor) -> Tensor:
    """The gradient of `cube`: 3x²g."""
    require_floats(x=x, g=g)
    require_shape("g", g, x.shape)
    return 3 * x * x * g


@own_op(tensorflow="SquaredDifference")
def squaredsubtract(x: Tensor, y: Tensor) -> Tensor:
    """(x - y)², with broadcasting."""
    require_one_dtype(x=x, y=y)
    if x.known_shape is not None and y.known_shape is not None:
        _broadcast(x, y)
    difference = x - y
    return difference * difference


@own_op(backprop=True)
def squaredsubtract_bp(x: Tensor, y: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `squaredsubtract` for x and y, each in its input's shape and dtype."""
    require_floats(x=x, y=y)
    require_floats(g=g)
    require_shape("g", g, _broadcast(x, y))
    dx = 2 * (x - y) * g.astype(x.dtype)
    return dx.sum_like(x), -dx.sum_like(y)


@own_op(backprop=True)
def gradientbackwards(variable: Tensor | None = None, one: Tensor | None = None) -> Tensor:
    """Where a backward graph begins: the float32 scalar 1, whatever its inputs."""
    return constant(1.0)


@own_op(tensorflow="StopGradient")
def stop_gradient(x: Tensor) -> Tensor:
    """x, through which no gradient passes."""
    return x


def lrn(
    x: Tensor, *, depth: int = 5, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5, data_format: str = "NHWC"
) -> Tensor:
    """x · (bias + alpha · Σ x²)^-beta, summing over the channels within `depth` of each."""
    response = _local_response(x, depth, bias, alpha, beta, data_format)
    if x.dtype == np.float64:  # ONNX's attributes are only float32
        return response.forward(x)
    last = data_format == "NHWC"
    size = 2 * depth + 1
    # ND4J scales the window's sum by alpha; ONNX scales its mean.
    y = op.LRN(channels_first(x) if last else x, size=size, alpha=alpha * size, beta=beta, bias=bias)
    return channels_last(y) if last else y


@own_op(backprop=True)
def lrn_bp(
    x: Tensor,
    g: Tensor,
    *,
    depth: int = 5,
    bias: float = 1.0,
    alpha: float = 1.0,
    beta: float = 0.5,
    data_format: str = "NHWC",
) -> Tensor:
    """The gradient of `lrn`."""
    require_floats(x=x, g=g)
    require_shape("g", g, x.shape)
    return _local_response(x, depth, bias, alpha, beta, data_format).backward(x, g)


def conv3dnew(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    strides: Sequence[int] = (1, 1, 1),
    padding: Padding = "VALID",
    dilations: Sequence[int] = (1, 1, 1),
    data_format: str = "NDHWC",
) -> Tensor:
    """3-D convolution with weights [kD, kH, kW, in, out]. `padding` is "SAME", "VALID", or 3 or 6 ints."""
    x, w, window = _convolution(3, x, w, b, strides, padding, dilations, data_format)
    y = convolution.convolve(x, w, None if b is None else b.reshape(-1), window)
    return channels_last(y) if data_format == "NDHWC" else y


@own_op(backprop=True)
def conv3dnew_bp(
    x: Tensor,
    w: Tensor,
    b_or_g: Tensor,
    g: Tensor | None = None,
    *,
    strides: Sequence[int] = (1, 1, 1),
    padding: Padding = "VALID",
    dilations: Sequence[int] = (1, 1, 1),
    data_format: str = "NDHWC",
) -> tuple[Tensor, ...]:
    """The gradients of `conv3dnew`: (x, w, g) gives (dx, dw), and (x, w, b, g) gives (dx, dw, db)."""
    return convolution_gradients(3, x, w, b_or_g, g, strides, padding, dilations, data_format)


def convolution_gradients(
    rank: int,
    x: Tensor,
    w: Tensor,
    b_or_g: Tensor,
    g: Tensor | None,
    strides: Sequence[int],
    padding: Padding,
    dilations: Sequence[int],
    data_format: str,
    groups: int = 1,
) -> tuple[Tensor, ...]:
    """`conv3dnew_bp` for any number of spatial axes and of groups."""
    b, g = (None, b_or_g) if g is None else (b_or_g, g)
    require_floats(x=x, g=g)
    x, w, window = _convolution(rank, x, w, b, strides, padding, dilations, data_format, groups)
    last = data_format.endswith("C")
    y = convolution.convolve(x, w, None, window)
    require_shape("g", g, (channels_last(y) if last else y).shape)
    g = channels_first(g) if last else g
    dx = convolution.input_gradient(g, w, convolution.sizes(x, 2), window).assume(x.shape)
    dw = convolution.weight_gradient(x, g, convolution.sizes(w, 2), window).assume(w.shape)
    gradients = (channels_last(dx) if last else dx, dw.transpose(*range(2, w.rank), 1, 0))
    return gradients if b is None else (*gradients, convolution.channel_sums(g).reshape(b.dims()))


def window_over(
    x: Tensor, kernel: Sequence[Any], strides: Sequence[int], padding: Padding, dilations: Sequence[int]
) -> Window:
    """Check how a kernel moves over x, whose channels come first."""
    rank = len(kernel)
    spatial = convolution.sizes(x, 2)
    strides = integers("strides", strides, (rank,), 1)
    dilations = integers("dilations", dilations, (rank,), 1)
    pads = explicit_pads(padding, spatial, kernel, strides, dilations)
    for size, begin, end, extent in zip(spatial, pads, pads[rank:], convolution.extents(kernel, dilations)):
        if isinstance(room := size + begin + end, int) and isinstance(extent, int) and not 0 < extent <= room:
            raise InvalidInput(f"a kernel that spans {extent} cells does not fit an axis of {room}, padding included")
    return Window(strides, pads, dilations)


def explicit_pads(
    padding: Padding, spatial: Sequence[Any], kernel: Sequence[Any], strides: Sequence[int], dilations: Sequence[int]
) -> Sequence[Any]:
    """What `conv3dnew`'s padding comes to: all beginnings, then all ends."""
    rank = len(kernel)
    if not isinstance(padding, str):
        return (integers("padding", np.transpose(padding).ravel().tolist(), (rank, 2 * rank), 0) * 2)[: 2 * rank]
    if padding not in ("SAME", "VALID"):
        raise InvalidInput(f"padding must be 'SAME', 'VALID', or {rank} or {2 * rank} ints, not {padding!r}")
    return convolution.same_pads(spatial, kernel, strides, dilations) if padding == "SAME" else [0] * 2 * rank


def _broadcast(x: Tensor, y: Tensor) -> Shape:
    if not dims.may_broadcast(x.shape, y.shape):
        raise InvalidInput(f"the shapes {dims.show(x.shape)} and {dims.show(y.shape)} do not broadcast")
    return dims.broadcast(x.shape, y.shape)


def _local_response(x: Tensor, depth: int, bias: float, alpha: float, beta: float, data_format: str) -> LocalResponse:
    require_layout(x, data_format, ("NHWC", "NCHW"))
    (depth,) = integers("depth", [depth], counts=(1,), least=0)
    if not all(isinstance(number, int | float | np.floating) for number in (bias, alpha, beta)):
        raise InvalidInput(f"bias, alpha and beta must be numbers, not {bias!r}, {alpha!r} and {beta!r}")
    return LocalResponse(data_format.index("C"), depth, depth, bias, alpha, beta)


def _convolution(
    rank: int,
    x: Tensor,
    w: Tensor,
    b: Tensor | None,
    strides: Sequence[int],
    padding: Padding,
    dilations: Sequence[int],
    data_format: str,
    groups: int = 1,
) -> tuple[Tensor, Tensor, Window]:
    """Check the arguments, and put them in ONNX's layout."""
    require_layout(x, data_format, LAYOUTS[rank])
    require_floats(x=x, w=w, **({} if b is None else {"b": b}))
    x = channels_first(x) if data_format.endswith("C") else x
    (groups,) = integers("groups", [groups], (1,), 1)
    channels = x.shape[1]
    require_shape(
        "w", w, (*("kD", "kH", "kW")[-rank:], channels // groups if isinstance(channels, int) else "in", "out")
    )
    w = w.transpose(rank + 1, rank, *range(rank))
    if any(isinstance(size, int) and size % groups for size in (channels, w.shape[0])):
        raise InvalidInput(f"{groups} groups do not divide {channels} input and {w.shape[0]} output channels")
    if b is not None and (
        b.rank > 2 or (dims.is_static([*b.shape, w.shape[0]]) and dims.product(b.shape) != w.shape[0])
    ):
        raise InvalidInput(
            f"b must have one element for each of {w.shape[0]} channels, not the shape {dims.show(b.shape)}"
        )
    return x, w, replace(window_over(x, convolution.sizes(w, 2), strides, padding, dilations), group=groups)


def require_layout(x: Tensor, data_format: str, choices: tuple[str, ...]) -> None:
    if data_format not in choices:
        raise InvalidInput(f"data_format must be {' or '.join(choices)}, not {data_format!r}")
    require_floats(x=x)
    require_shape("x", x, tuple(data_format))


def integers(name: str, given: Any, counts: tuple[int, ...], least: int) -> list[int]:
    try:
        numbers = [operator.index(number) for number in given]
    except TypeError:
        numbers = []
    if len(numbers) not in counts or min(numbers) < least:
        raise InvalidInput(f"{name} must be {' or '.join(map(str, counts))} int(s) of at least {least}, not {given!r}")
    return numbers
