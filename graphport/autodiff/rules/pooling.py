"""Pooling of any rank."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphport.autodiff.registry import Gradients, gradient
from graphport.autodiff.rules.reductions import split_zeros
from graphport.ir import Tensor, op
from graphport.maths import pooling
from graphport.maths.pooling import pooling_window
from graphport.maths.windows import Window, pad_spatial, sizes, window_of
from graphport.schemas.arguments import LAYOUTS
from graphport.schemas.layers import AVERAGE_POOL_BP, MAX_POOL_BP


@gradient("MaxPool")
def max_pool(g: Tensor, out: Tensor, x: Tensor, *, kernel_shape: Sequence[int], **attributes: Any) -> Gradients:
    window = pooling_window(x, kernel_shape, **attributes)
    if window.is_static and len(kernel_shape) in MAX_POOL_BP:
        return (MAX_POOL_BP[len(kernel_shape)](x, g, **_keywords(kernel_shape, window)),)
    return (pooling.max_pool_gradient(x, g, kernel_shape, window),)


@gradient("AveragePool")
def average_pool(
    g: Tensor, out: Tensor, x: Tensor, *, kernel_shape: Sequence[int], count_include_pad: int = 0, **attributes: Any
) -> Gradients:
    window = pooling_window(x, kernel_shape, **attributes)
    spatial = sizes(x, 2)
    if not (count_include_pad and attributes.get("ceil_mode")):
        if window.is_static and len(kernel_shape) in AVERAGE_POOL_BP:
            keywords = _keywords(kernel_shape, window)
            return (AVERAGE_POOL_BP[len(kernel_shape)](x, g, count_pads=bool(count_include_pad), **keywords),)
        return (pooling.average_pool_gradient(g, spatial, kernel_shape, window, bool(count_include_pad)),)
    # The stated padding counts like x itself, but what `ceil_mode` adds does not.
    stated = window_of(x, kernel_shape, **attributes).pads
    padded = [size + begin + end for size, begin, end in zip(spatial, stated, stated[len(spatial) :])]
    dpadded = pooling.average_pool_gradient(g, padded, kernel_shape, window.beyond(stated))
    return (pad_spatial(dpadded, [-pad for pad in stated]),)


@gradient("LpPool")
def lp_pool(g: Tensor, out: Tensor, x: Tensor, *, kernel_shape: Sequence[int], p: int = 2, **rest: Any) -> Gradients:
    window = pooling_window(x, kernel_shape, **rest)
    return (pooling.spread(_per_power(g, out, p), sizes(x, 2), kernel_shape, window) * _signed_power(x, p),)


@gradient("GlobalAveragePool")
def global_average_pool(g: Tensor, out: Tensor, x: Tensor) -> Gradients:
    return ((g * (1 / x.dims(2).prod().astype("float64")).astype(g.dtype)).expand(x.dims()),)


@gradient("GlobalMaxPool")
def global_max_pool(g: Tensor, out: Tensor, x: Tensor) -> Gradients:
    hits = x.eq(out).astype(g.dtype)
    return (hits * (g / hits.sum(range(2, x.rank), keepdims=True)),)


@gradient("GlobalLpPool")
def global_lp_pool(g: Tensor, out: Tensor, x: Tensor, *, p: int = 2) -> Gradients:
    return (_per_power(g, out, p) * _signed_power(x, p),)


@gradient("MaxUnpool")
def max_unpool(g: Tensor, out: Tensor, x: Tensor, indices: Tensor, shape: Tensor | None = None) -> Gradients:
    return (op.Gather(g.reshape(-1), indices),)


def _keywords(kernel: Sequence[int], window: Window) -> dict[str, Any]:
    movement = {"strides": window.strides, "padding": window.pads, "dilations": window.dilations}
    return {"kernel": kernel, "data_format": LAYOUTS[len(kernel)][1], **movement}


def _per_power(g: Tensor, norm: Tensor, p: int) -> Tensor:
    """The derivative of a p-norm is this part, which a whole window shares, times `_signed_power`."""
    return g if p == 1 else g / split_zeros(norm)[1] ** (p - 1)


def _signed_power(x: Tensor, p: int) -> Tensor:
    return x if p == 2 else op.Sign(x) * abs(x) ** (p - 1)
