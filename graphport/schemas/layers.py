"""More of ND4J's backprop family: the layers whose gradients a fused kernel computes faster than standard ops do."""

from __future__ import annotations

from collections.abc import Sequence

from graphport.errors import InvalidInput
from graphport.ir import Tensor, channels_first, channels_last, full, op, own_op
from graphport.ir.own import OwnOp
from graphport.maths import pooling
from graphport.maths.convolution import Window, sizes
from graphport.maths.normalization import standardized, standardized_gradient
from graphport.maths.operands import require_floats, require_shape
from graphport.schemas import nd4j
from graphport.schemas.nd4j import LAYOUTS, Padding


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
        return nd4j.convolution_gradients(rank, x, w, b_or_g, g, strides, padding, dilations, data_format, groups)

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
        x, g, window = _pooling(rank, x, g, kernel, strides, padding, dilations, data_format)
        return _laid_out(pooling.max_pool_gradient(x, g, kernel, window).assume(x.shape), data_format)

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
        x, g, window = _pooling(rank, x, g, kernel, strides, padding, dilations, data_format)
        dx = pooling.average_pool_gradient(g, sizes(x, 2), kernel, window, count_pads)
        return _laid_out(dx.assume(x.shape), data_format)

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
    b, g = (None, b_or_g) if g is None else (b_or_g, g)
    require_floats(x=x, gain=gain, g=g, **({} if b is None else {"b": b}))
    if not 0 < gain.rank <= x.rank:
        raise InvalidInput(f"gain must have from 1 to {x.rank} axes, not {gain.rank}")
    outer = range(x.rank - gain.rank)
    axes = range(x.rank - gain.rank, x.rank)
    require_shape("gain", gain, x.shape[axes[0] :])
    require_shape("b", gain if b is None else b, gain.shape)
    require_shape("g", g, x.shape)
    if x.dtype == "float32":  # onnxruntime has one kernel for this, instead of six passes
        ones = full(x.dims(axes[0]), 1, x.dtype)
        normal, _, reciprocal = op.LayerNormalization(x, ones, axis=axes[0], epsilon=epsilon, outputs=3)
    else:
        normal, reciprocal = standardized(x, axes, epsilon)
    gradients = standardized_gradient(g * gain, normal, reciprocal, axes).assume(x.shape), (g * normal).sum(outer)
    return gradients if b is None else (*gradients, g.sum(outer))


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
    pulls = g @ v.swapaxes(-1, -2)
    dscores = weights * (pulls - (pulls * weights).sum(-1, keepdims=True)) * scale
    return dscores @ k, dscores.swapaxes(-1, -2) @ q, weights.swapaxes(-1, -2) @ g


@own_op()
def scatter_add(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """x with each update added to the row that its index names: the gradient of an embedding."""
    require_floats(x=x, updates=updates)
    require_shape("updates", updates, (*indices.shape, *x.shape[1:]))
    return op.ScatterND(x, indices.unsqueeze(-1), updates, reduction="add")


def _attention_weights(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    require_floats(q=q, k=k, v=v, **({} if bias is None else {"bias": bias}))
    require_shape("q", q, (*q.shape[:-2], "queries", "depth"))
    require_shape("k", k, (*q.shape[:-2], "keys", q.shape[-1]))
    require_shape("v", v, (*k.shape[:-1], "width"))
    scores = q @ k.swapaxes(-1, -2) * scale
    if bias is not None:
        require_shape("The scores with their bias", scores + bias, scores.shape)
    return op.Softmax(scores if bias is None else (scores + bias).assume(scores.shape))


def _pooling(
    rank: int,
    x: Tensor,
    g: Tensor,
    kernel: Sequence[int],
    strides: Sequence[int],
    padding: Padding,
    dilations: Sequence[int],
    data_format: str,
) -> tuple[Tensor, Tensor, Window]:
    """Check the arguments, and put them in ONNX's layout."""
    nd4j.require_layout(x, data_format, LAYOUTS[rank])
    require_floats(x=x, g=g)
    first = channels_first(x) if data_format.endswith("C") else x
    window = nd4j.window_over(first, nd4j.integers("kernel", kernel, (rank,), 1), strides, padding, dilations)
    require_shape("g", g, _laid_out(pooling.max_pool(first, kernel, window), data_format).shape)
    return first, channels_first(g) if data_format.endswith("C") else g, window


def _laid_out(x: Tensor, data_format: str) -> Tensor:
    return channels_last(x) if data_format.endswith("C") else x
