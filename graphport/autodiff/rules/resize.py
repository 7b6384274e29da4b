"""Resize, in every mode.

The op is linear and treats each axis on its own. So rather than restate its many conventions, the rule runs it on unit
vectors along each axis, and transposes the response.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from graphport.autodiff.driver import pullback
from graphport.autodiff.registry import Gradients, gradient
from graphport.autodiff.rules.indexing import scatter_add
from graphport.ir import Tensor, arange, constant, op, vector
from graphport.schemas import layers

Response = Callable[..., Tensor]  # resizes each row of a float32 matrix; keywords override the attributes

_LONGEST_DENSE = 2048  # cells on an axis, beyond which a matrix of all weights is wasteful


@gradient("Resize")
def resize(
    g: Tensor,
    out: Tensor,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
    **attributes: object,
) -> Gradients:
    axes = [axis % x.rank for axis in axes] or range(x.rank)
    crops = attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    scales = None if sizes is not None and sizes.known_shape != (0,) else scales
    keeps_aspect = scales is None and keep_aspect_ratio_policy != "stretch"
    region = roi if crops else None
    linear = attributes | {"extrapolation_value": 0.0}

    def respond_alone(i: int, rows: Tensor, **overrides: object) -> Tensor:
        bounds = None
        if region is not None:
            end = i + len(axes)
            bounds = _only(region[[i, i, end, end]], 1, 2)
        if scales is None:
            return op.Resize(rows, bounds, None, vector(rows.dim(0), out.dim(axes[i])), **linear | overrides)
        return op.Resize(rows, bounds, op.Pad(scales[i : i + 1], [1, 0], 1), **linear | overrides)

    def respond_with_others(i: int, rows: Tensor, **overrides: object) -> Tensor:
        """Where the aspect ratio is kept, the scale depends on the other axes too."""
        others = [2 + k for k in range(len(axes)) if k != i]
        block = rows.unsqueeze(1, others).expand(1, 1, x.dims()[list(axes)])
        bounds = None if region is None else _only(region, i, len(axes))
        policy = {"axes": range(2, block.rank), "keep_aspect_ratio_policy": keep_aspect_ratio_policy}
        return op.Resize(block, bounds, None, sizes, **linear | overrides | policy).mean([1, *others])

    respond = respond_with_others if keeps_aspect else respond_alone
    for i, axis in enumerate(axes):
        is_unscaled = scales is None or (scales.known is not None and scales.known[i] == 1)
        if is_unscaled and x.shape[axis] == out.shape[axis] and not crops:
            continue
        size = x.shape[axis]
        response = functools.partial(respond, i)
        # The axes of an image are short, while that of a signal may be very long.
        is_short = size <= _LONGEST_DENSE if isinstance(size, int) else x.rank > 3
        if is_short and not keeps_aspect:
            g = _densely(g, axis, x.dim(axis), response)
        else:
            g = _sparsely(g, axis, x.dim(axis), response, bool(attributes.get("antialias")))
    return (g,)


@gradient("resample_axis")
def resample_axis(
    g: Tensor, out: Tensor, x: Tensor, pixels: Tensor, weights: Tensor, *, axis: int, wanted: Sequence[bool]
) -> Gradients:
    if wanted[2]:
        return pullback(lambda: layers.resample_axis.body(x, pixels, weights, axis=axis), [g], [x, pixels, weights])
    return (layers.resample_axis_bp(x, pixels, weights, g, axis=axis),)


def _densely(g: Tensor, axis: int, size: Tensor, respond: Response) -> Tensor:
    weights = respond(arange(size)[:, None].eq(arange(size)).astype(np.float32)).astype(g.dtype)
    weights = weights.assume([None, g.shape[axis]])
    if axis == g.rank - 1:
        return g @ weights.transpose()
    return (weights @ g.moveaxis(axis, -2)).moveaxis(-2, axis)


def _sparsely(g: Tensor, axis: int, size: Tensor, respond: Response, antialias: bool) -> Tensor:
    """A result reads at most `reach` neighboring cells, so each of as many combs shows the weight of one of them."""
    reach = 4 * (size / op.Max(g.dim(axis), 1) + 2) if antialias else constant(6)
    teeth = arange(reach)[:, None]
    weights = respond((arange(size) % reach).eq(teeth).astype(np.float32)).astype(g.dtype)
    centers = respond(arange(size).astype(np.float32)[None], mode="nearest", antialias=0).astype(np.int64)
    first = centers - reach / 2
    cells = op.Clip(first + (teeth - first) % reach, 0, size - 1)
    return scatter_add(g.unsqueeze(axis) * weights.unsqueeze(range(2, g.rank - axis + 1)), cells, axis, size)


def _only(roi: Tensor, i: int, count: int) -> Tensor:
    """A region of interest that is whole on all axes but the i-th."""
    chosen = np.arange(2 * count) % count == i
    return op.Where(chosen, roi, constant(np.repeat([0, 1], count), roi.dtype))
