"""The product of all factors but one, which is the gradient of a product.

Dividing the whole product by that factor would fail at zeros, and where the whole overflows or vanishes. These only
multiply, so their own derivatives are right too, to any order.
"""

from __future__ import annotations

from graphport.ir import Tensor, where
from graphport.maths.axes import Size
from graphport.maths.cumulative import doubling, shifted
from graphport.maths.rows import inverse_permutation, stable_order


def others_along_first_axis(x: Tensor) -> Tensor:
    return _one_side(x, None, backward=False) * _one_side(x, None, backward=True)


def others_in_group(x: Tensor, groups: Tensor) -> Tensor:
    """`groups` has the shape of x, and the number of each element's group."""
    groups = groups.reshape(x.size())
    order = stable_order(groups)
    factors = x.reshape(x.size())[order]
    groups = groups[order]
    others = _one_side(factors, groups, backward=False) * _one_side(factors, groups, backward=True)
    return others[inverse_permutation(order)].reshape(x.dims())


def _one_side(x: Tensor, sorted_groups: Tensor | None, *, backward: bool) -> Tensor:
    """The product of the rows of its group that lie before each row, or after it."""

    def neighbors(rows: Tensor, distance: Size) -> Tensor:
        moved = shifted(rows, distance, 1, backward=backward)
        if sorted_groups is None:
            return moved
        is_same_group = shifted(sorted_groups, distance, -1, backward=backward).eq(sorted_groups)
        return where(is_same_group, moved, 1)

    def one_round(distance: Size, products: Tensor) -> list[Tensor]:
        return [products * neighbors(products, distance)]

    return doubling(one_round, [neighbors(x, 1)], x.dim(0) - 1)[0]
