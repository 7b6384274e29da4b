"""ND4J's ops, under its names and in its argument order. The backprop ops give the true gradients."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphport.errors import InvalidInput
from graphport.ir import Shape, Tensor, constant, dims, own_op
from graphport.maths import convolution
from graphport.maths.normalization import LocalResponse, local_response_norm
from graphport.maths.operands import require_floats, require_one_dtype, require_shape
from graphport.maths.windows import sizes
from graphport.schemas.arguments import Geometry, Padding, bias_and_gradient, integers, require_layout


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
    return local_response_norm(x, response.below, bias, alpha, beta, response.axis)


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
    geometry = Geometry(3, data_format, strides, padding, dilations)
    x, w, window = geometry.convolution(x, w, b)
    if b is not None:
        b = b.reshape(-1)
    return geometry.layout.leave(convolution.convolve(x, w, b, window))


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
    return convolution_gradients(x, w, b_or_g, g, Geometry(3, data_format, strides, padding, dilations))


def convolution_gradients(
    x: Tensor, w: Tensor, b_or_g: Tensor, g: Tensor | None, geometry: Geometry, groups: int = 1
) -> tuple[Tensor, ...]:
    """`conv3dnew_bp` for any number of spatial axes and of groups."""
    b, g = bias_and_gradient(b_or_g, g)
    require_floats(x=x, g=g)
    x, w, window = geometry.convolution(x, w, b, groups)
    g = geometry.enter_gradient(g, convolution.convolve(x, w, None, window))
    dx = convolution.input_gradient(g, w, sizes(x, 2), window).assume(x.shape)
    dw = convolution.weight_gradient(x, g, sizes(w, 2), window).assume(w.shape)
    gradients = (geometry.layout.leave(dx), convolution.filters_last(dw))
    if b is None:
        return gradients
    return *gradients, convolution.channel_sums(g).reshape(b.dims())


def _broadcast(x: Tensor, y: Tensor) -> Shape:
    if not dims.may_broadcast(x.shape, y.shape):
        raise InvalidInput(f"the shapes {dims.show(x.shape)} and {dims.show(y.shape)} do not broadcast")
    return dims.broadcast(x.shape, y.shape)


def _local_response(x: Tensor, depth: int, bias: float, alpha: float, beta: float, data_format: str) -> LocalResponse:
    require_layout(x, data_format, rank=2)
    [depth] = integers("depth", [depth], [1], least=0)
    if not all(isinstance(number, int | float | np.floating) for number in (bias, alpha, beta)):
        raise InvalidInput(f"bias, alpha and beta must be numbers, not {bias!r}, {alpha!r} and {beta!r}")
    return LocalResponse(data_format.index("C"), depth, depth, bias, alpha, beta)
