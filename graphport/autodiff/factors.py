"""The product of all factors but one, which is the gradient of a product, where some factors may be zero."""

from __future__ import annotations

from dataclasses import dataclass

from graphport.ir import Tensor, where


@dataclass(frozen=True)
class Factors:
    """Describes each cell of a tensor, or each group of cells that are multiplied together."""

    nonzero: Tensor  # the product of the factors that are not zero
    zero_count: Tensor
    zero_sum: Tensor  # always 0, but it carries the zeros' slopes to the second derivative

    @staticmethod
    def of(x: Tensor) -> Factors:
        is_zero = x.eq(0)
        return Factors(where(is_zero, 1, x), is_zero.astype(x.dtype), where(is_zero, x, 0))

    def without(self, one: Factors) -> Tensor:
        """The product of a group's factors, leaving this one out."""
        zeros = product_of_zeros(self.zero_count - one.zero_count, self.zero_sum - one.zero_sum)
        return self.nonzero / one.nonzero * zeros


def product_of_zeros(count: Tensor, total: Tensor) -> Tensor:
    """The product of `count` zeros whose sum is `total`, with the right value and slope.

    The curvature of two or more cannot be told from their sum. That of the power 1.5 is not finite, so a third
    derivative that depends on it is not finite either, rather than wrong.
    """
    several = where(count > 1, total, 1) ** 1.5
    return where(count.eq(1), total, several)
