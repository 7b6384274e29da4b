"""More of ND4J's backprop family: the layers whose gradients a fused kernel computes faster than standard ops do."""

from __future__ import annotations

from collections.abc import Sequence

from graphport.errors import InvalidInput
from graphport.ir import Tensor, full, op, own_op
from graphport.ir.own import OwnOp
from graphport.maths import pooling
from graphport.maths.normalization import standardized, standardized_gradient
from graphport.maths.operands import require_floats, require_shape
from graphport.maths.resize import Taps
from graphport.maths.windows import Window, sizes
from graphport.schemas import nd4j
from graphport.schemas.arguments import LAYOUTS, Geometry, Padding, bias_and_gradient, integers


def _convolution_bp(name: str, rank: int) -> OwnOp:
    def body(
        x: Tensor,
        w: Tensor,
        b_or_g: Tensor,
        g: Tensor | None = None,
        *,
        strides: Sequence[int] = (1,) * rank,
        padding: Padding = "VALID",
        dilations: Sequence[int] = (1,) * rank,
        data_format: str = LAYOUTS[rank][0],
        groups: int = 1,
    ) -> tuple[Tensor, ...]:
        """As `conv3dnew_bp`, for fewer axes. The weights are [*kernel, in / groups, out]."""
        geometry = Geometry(rank, data_format, strides, padding, dilations)
        return nd4j.convolution_gradients(x, w, b_or_g, g, geometry, groups)

    body.__name__ = name
    return own_op(backprop=True)(body)


def _max_pool_bp(name: str, rank: int) -> OwnOp:
    def body(
        x: Tensor,
        g: Tensor,
        *,
        kernel: Sequence[int],
        strides: Sequence[int] = (1,) * rank,
        padding: Padding = "VALID",
        dilations: Sequence[int] = (1,) * rank,
        data_format: str = LAYOUTS[rank][0],
    ) -> Tensor:
        """The gradient of max pooling, which goes to each window's first maximum."""
        geometry = Geometry(rank, data_format, strides, padding, dilations)
        x, g, window = _pooling(x, g, kernel, geometry)
        dx = pooling.max_pool_gradient(x, g, kernel, window)
        return geometry.layout.leave(dx.assume(x.shape))

    body.__name__ = name
    return own_op(backprop=True)(body)


def _average_pool_bp(name: str, rank: int) -> OwnOp:
    def body(
        x: Tensor,
        g: Tensor,
        *,
        kernel: Sequence[int],
        strides: Sequence[int] = (1,) * rank,
        padding: Padding = "VALID",
        dilations: Sequence[int] = (1,) * rank,
        data_format: str = LAYOUTS[rank][0],
        count_pads: bool = False,
    ) -> Tensor:
        """The gradient of average pooling. With `count_pads`, the padding counts towards each window's size."""
        geometry = Geometry(rank, data_format, strides, padding, dilations)
        x, g, window = _pooling(x, g, kernel, geometry)
        dx = pooling.average_pool_gradient(g, sizes(x, 2), kernel, window, count_pads)
        return geometry.layout.leave(dx.assume(x.shape))

    body.__name__ = name
    return own_op(backprop=True)(body)


# By the number of spatial axes.
CONVOLUTION_BP = {1: _convolution_bp("conv1d_bp", 1), 2: _convolution_bp("conv2d_bp", 2), 3: nd4j.conv3dnew_bp}
MAX_POOL_BP = {2: _max_pool_bp("maxpool2d_bp", 2), 3: _max_pool_bp("maxpool3dnew_bp", 3)}
AVERAGE_POOL_BP = {2: _average_pool_bp("avgpool2d_bp", 2), 3: _average_pool_bp("avgpool3dnew_bp", 3)}


@own_op(backprop=True)
def layer_norm_bp(
    x: Tensor, gain: Tensor, b_or_g: Tensor, g: Tensor | None = None, *, epsilon: float = 1e-5
) -> tuple[Tensor, ...]:
    """The gradients of normalizing over the last axes, those of `gain`: (dx, dgain), and db too if b is given."""
    b, g = bias_and_gradient(b_or_g, g)
    require_floats(x=x, gain=gain, g=g, b=b)
    if not 0 < gain.rank <= x.rank:
        raise InvalidInput(f"gain must have from 1 to {x.rank} axes, not {gain.rank}")
    outer = range(x.rank - gain.rank)
    axes = range(x.rank - gain.rank, x.rank)
    require_shape("gain", gain, x.shape[axes[0] :])
    if b is not None:
        require_shape("b", b, gain.shape)
    require_shape("g", g, x.shape)
    if x.dtype == "float32":  # onnxruntime has one kernel for this, instead of six passes
        ones = full(x.dims(axes[0]), 1, x.dtype)
        normal, _, reciprocal = op.LayerNormalization(x, ones, axis=axes[0], epsilon=epsilon, outputs=3)
    else:
        normal, reciprocal = standardized(x, axes, epsilon)
    dx = standardized_gradient(g * gain, normal, reciprocal, axes).assume(x.shape)
    dgain = (g * normal).sum(outer)
    if b is None:
        return dx, dgain
    return dx, dgain, g.sum(outer)


@own_op()
def dot_product_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None, *, scale: float = 1.0) -> Tensor:
    """softmax(q·kᵀ·scale + bias)·v. Each has a row for each position, in stacks of one shape; the bias broadcasts."""
    return _attention_weights(q, k, v, bias, scale) @ v


@own_op(backprop=True)
def dot_product_attention_bp(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, bias: Tensor | None = None, *, scale: float = 1.0
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `dot_product_attention` for q, k and v."""
    weights = _attention_weights(q, k, v, bias, scale)
    require_floats(q=q, g=g)
    require_shape("g", g, (*q.shape[:-1], v.shape[-1]))
    dweights = g @ v.swapaxes(-1, -2)
    dscores = weights * (dweights - (dweights * weights).sum(-1, keepdims=True)) * scale
    return dscores @ k, dscores.swapaxes(-1, -2) @ q, weights.swapaxes(-1, -2) @ g


@own_op()
def scatter_add(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """x with each update added to the row that its index names: the gradient of an embedding."""
    require_floats(x=x, updates=updates)
    require_shape("updates", updates, (*indices.shape, *x.shape[1:]))
    return op.ScatterND(x, indices.unsqueeze(-1), updates, reduction="add")


@own_op()
def resample_axis(x: Tensor, pixels: Tensor, weights: Tensor, *, axis: int) -> Tensor:
    """Along the axis, new pixel i is the sum of the old `pixels[i]` times `weights[i]`."""
    _require_taps(x, pixels, weights, axis)
    return Taps(pixels, weights).forward(x, axis)


@own_op(backprop=True)
def resample_axis_bp(x: Tensor, pixels: Tensor, weights: Tensor, g: Tensor, *, axis: int) -> Tensor:
    """The gradient of `resample_axis` for x."""
    require_floats(x=x, g=g)
    require_shape("g", g, resample_axis.body(x, pixels, weights, axis=axis).shape)
    shares = g.moveaxis(axis, 0).unsqueeze(1) * weights.unsqueeze(range(2, g.rank + 1))
    blank = full(x.moveaxis(axis, 0).dims(), 0, x.dtype)
    return scatter_add.body(blank, pixels, shares).moveaxis(0, axis).assume(x.shape)


def _require_taps(x: Tensor, pixels: Tensor, weights: Tensor, axis: int) -> None:
    require_floats(x=x, weights=weights)
    require_shape("pixels", pixels, ("size", "taps"))
    require_shape("weights", weights, pixels.shape)
    if not 0 <= axis < x.rank:
        raise InvalidInput(f"axis must be from 0 to {x.rank - 1}, not {axis}")


def _attention_weights(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    require_floats(q=q, k=k, v=v, bias=bias)
    require_shape("q", q, (*q.shape[:-2], "queries", "depth"))
    require_shape("k", k, (*q.shape[:-2], "keys", q.shape[-1]))
    require_shape("v", v, (*k.shape[:-1], "width"))
    scores = q @ k.swapaxes(-1, -2) * scale
    if bias is None:
        return op.Softmax(scores)
    biased = scores + bias
    require_shape("The scores with their bias", biased, scores.shape)
    return op.Softmax(biased.assume(scores.shape))


def _pooling(x: Tensor, g: Tensor, kernel: Sequence[int], geometry: Geometry) -> tuple[Tensor, Tensor, Window]:
    """x and g with their channels first, and the window."""
    x = geometry.enter(x)
    require_floats(x=x, g=g)
    window = geometry.window(x, integers("kernel", kernel, [geometry.rank], least=1))
    return x, geometry.enter_gradient(g, pooling.max_pool(x, kernel, window)), window
