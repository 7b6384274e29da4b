"""Reductions, running totals and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from graphport.autodiff.factors import Factors, product_of_zeros
from graphport.autodiff.registry import Gradients, gradient
from graphport.ir import Tensor, constant, dims, op, where


@dataclass(frozen=True)
class _Reduction:
    """What a node reduces. `axes` is None for everything."""

    x: Tensor
    axes: Tensor | None
    noop_with_empty_axes: int

    def again(self, op_type: str, x: Tensor) -> Tensor:
        """Reduce another tensor over the same axes, keeping them."""
        return getattr(op, op_type)(x, self.axes, noop_with_empty_axes=self.noop_with_empty_axes or None)

    def count(self, out: Tensor) -> Tensor:
        """How many elements went into each one of `out`."""
        shape = self.x.known_shape
        axes = None if self.axes is None else self.axes.const
        if shape is not None and axes is not None and axes.size:
            reduced = [shape[axis] for axis in axes.flat]
            return constant(math.prod(reduced)) if dims.is_static(reduced) else self.x.dims()[axes.ravel()].prod()
        return self.x.size() / op.Max(out.size(), 1)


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
    factors = Factors.of(x)
    totals = Factors(
        over.again("ReduceProd", factors.nonzero),
        over.again("ReduceSum", factors.zero_count),
        over.again("ReduceSum", factors.zero_sum),
    )
    return g * totals.without(factors)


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
    def before(terms: Tensor) -> Tensor:
        return op.CumSum(terms, axis, exclusive=exclusive, reverse=reverse)

    def after(terms: Tensor) -> Tensor:
        return op.CumSum(terms, axis, exclusive=exclusive, reverse=not reverse)

    # Dividing by x will not do at a zero, for which the products are taken again without the zeros.
    factors = Factors.of(x)
    scaled = g * op.CumProd(factors.nonzero, axis, exclusive=exclusive, reverse=reverse)
    other_zeros = before(factors.zero_count) - 1
    with_own_zero = after(scaled * product_of_zeros(other_zeros, before(factors.zero_sum)))
    own_zero = factors.zero_sum * after(where(other_zeros.eq(1), scaled, 0))
    return (where(x.eq(0), with_own_zero - own_zero, after(g * out) / factors.nonzero),)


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
