"""Reductions, running totals and softmax."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from graphport.autodiff.factors import others_along_first_axis, others_in_group
from graphport.autodiff.registry import Gradients, gradient
from graphport.ir import Tensor, op
from graphport.maths.axes import Size, numbered
from graphport.maths.cumulative import doubling, from_rows, rows_along, shifted


@dataclass(frozen=True)
class _Reduction:
    """What a node reduces. `axes` is None for everything."""

    x: Tensor
    axes: Tensor | None
    noop_with_empty_axes: int

    def again(self, op_type: str, x: Tensor) -> Tensor:
        """Reduce another tensor over the same axes, keeping them."""
        return getattr(op, op_type)(x, self.axes, noop_with_empty_axes=self.noop_with_empty_axes or None)

    def known_axes(self) -> list[int] | None:
        """Counted from the front. None unless the rank is known too, and there is an axis."""
        if not self.x.known_shape:
            return None
        if self.axes is None:
            return None if self.noop_with_empty_axes else list(range(self.x.rank))
        if self.axes.const is None:
            return None
        return np.unique(self.axes.const % self.x.rank).tolist()

    def count(self, out: Tensor) -> Tensor:
        """How many elements went into each one of `out`."""
        axes = self.known_axes()
        if axes is None:
            return self.x.size() / op.Max(out.size(), 1)
        return self.x.dims()[axes].prod()


_Rule = Callable[[Tensor, Tensor, Tensor, _Reduction], Tensor]


def _reduction(*op_types: str) -> Callable[[_Rule], _Rule]:
    """These rules get `g` and `out` with the reduced axes in place, and may leave their result to be broadcast."""

    def register(function: _Rule) -> _Rule:
        @gradient(*op_types)
        def rule(
            g: Tensor,
            out: Tensor,
            x: Tensor,
            axes: Tensor | None = None,
            *,
            keepdims: int = 1,
            noop_with_empty_axes: int = 0,
        ) -> Gradients:
            axes = None if axes is None or axes.known_shape == (0,) else axes
            if axes is not None and not keepdims:
                g = g.unsqueeze(axes)
                out = out.unsqueeze(axes)
            return (function(g, out, x, _Reduction(x, axes, noop_with_empty_axes)).expand(x.dims()),)

        return function

    return register


@_reduction("ReduceSum")
def reduce_sum(g: Tensor, out: Tensor, x: Tensor, over: _Reduction) -> Tensor:
    return g


@_reduction("ReduceMean")
def reduce_mean(g: Tensor, out: Tensor, x: Tensor, over: _Reduction) -> Tensor:
    # float16 cannot hold a count beyond 65504.
    return g * (1 / over.count(out).astype("float64")).astype(g.dtype)


@_reduction("ReduceMax", "ReduceMin")
def reduce_extreme(g: Tensor, out: Tensor, x: Tensor, over: _Reduction) -> Tensor:
    hits = x.eq(out).astype(g.dtype)
    return hits * (g / over.again("ReduceSum", hits))


@_reduction("ReduceProd")
def reduce_prod(g: Tensor, out: Tensor, x: Tensor, over: _Reduction) -> Tensor:
    axes = over.known_axes()
    if axes is None:
        groups = numbered(over.again("ReduceProd", x).dims())
        return g * others_in_group(x, groups.expand(x.dims()))
    order = axes + [axis for axis in range(x.rank) if axis not in axes]
    moved = x.transpose(order)
    rows = moved.reshape(moved.dims(0, len(axes)).prod(), moved.dims(len(axes)))
    return g * others_along_first_axis(rows).reshape(moved.dims()).transpose(np.argsort(order))


@_reduction("ReduceSumSquare")
def reduce_sum_square(g: Tensor, out: Tensor, x: Tensor, over: _Reduction) -> Tensor:
    return (g + g) * x


@_reduction("ReduceL1")
def reduce_l1(g: Tensor, out: Tensor, x: Tensor, over: _Reduction) -> Tensor:
    return g * op.Sign(x)


@_reduction("ReduceL2")
def reduce_l2(g: Tensor, out: Tensor, x: Tensor, over: _Reduction) -> Tensor:
    return g / split_zeros(out)[1] * x


@_reduction("ReduceLogSum")
def reduce_log_sum(g: Tensor, out: Tensor, x: Tensor, over: _Reduction) -> Tensor:
    return g / over.again("ReduceSum", x)


@_reduction("ReduceLogSumExp")
def reduce_log_sum_exp(g: Tensor, out: Tensor, x: Tensor, over: _Reduction) -> Tensor:
    return g * op.Exp(x - out)


@gradient("CumSum")
def cumsum(g: Tensor, out: Tensor, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Gradients:
    return (op.CumSum(g, axis, exclusive=exclusive, reverse=not reverse),)


@gradient("CumProd")
def cumprod(g: Tensor, out: Tensor, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Gradients:
    """A factor's gradient is the product of those before it, times the sum s[i] = g[i] + x[i + 1] · s[i + 1]."""

    def later(rows: Tensor, distance: Size) -> Tensor:
        return shifted(rows, distance, 0, backward=not reverse)

    def one_round(distance: Size, sums: Tensor, links: Tensor) -> list[Tensor]:
        return [sums + links * later(sums, distance), links * later(links, distance)]

    factors = rows_along(x, axis)
    incoming = rows_along(g, axis).assume(factors.shape)
    if exclusive:
        incoming = later(incoming, 1)
    sums, _ = doubling(one_round, [incoming, later(factors, 1)], factors.dim(0))
    earlier = out if exclusive else op.CumProd(x, axis, exclusive=1, reverse=reverse)
    return (earlier * from_rows(sums, x),)


@gradient("Softmax")
def softmax(g: Tensor, out: Tensor, x: Tensor, *, axis: int = -1) -> Gradients:
    return (out * (g - (g * out).sum(axis, keepdims=True)),)


@gradient("LogSoftmax")
def log_softmax(g: Tensor, out: Tensor, x: Tensor, *, axis: int = -1) -> Gradients:
    return (g - op.Exp(out) * g.sum(axis, keepdims=True),)


def split_zeros(x: Tensor) -> tuple[Tensor, Tensor]:
    """Ones where x is zero, and x with ones in those places."""
    is_zero = x.eq(0).astype(x.dtype)
    return is_zero, x + is_zero
