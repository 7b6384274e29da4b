"""Running totals along an axis, of what the IR has no op for."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from graphport.ir import Iteration, Tensor, constant, full, loop, op, vector, widened
from graphport.maths.arithmetic import log_add_exp
from graphport.maths.axes import Size

Round = Callable[..., Sequence[Tensor]]  # from a distance and the state, to the new state


def doubling(one_round: Round, state: Sequence[Tensor], length: Tensor) -> Sequence[Tensor]:
    """Repeat a round at the distances 1, 2, 4... below `length`.

    If each round joins a row with the one that lies so far away, every row ends up with all the rows on that side.
    """
    if length.const is not None:
        for bit in range(max(int(length.const) - 1, 0).bit_length()):
            state = one_round(2**bit, *state)
        return state

    def body(_: Tensor, distance: Tensor, *current: Tensor) -> Iteration:
        farther = 2 * distance
        return farther < length, [farther, *one_round(distance, *current)], []

    return loop(body, [constant(1), *state], condition=length > 1)[1:]


def shifted(rows: Tensor, distance: Size, fill: float, *, backward: bool = False) -> Tensor:
    """Each row moved on by `distance` along the first axis, or moved back."""
    rest = [0] * (rows.rank - 1)
    if backward:
        moved = op.Pad(rows, vector(0, rest, distance, rest), fill)[distance:]
    else:
        moved = op.Pad(rows, vector(distance, rest, 0, rest), fill)[: rows.dim(0)]
    return moved.assume(rows.shape)


def running(
    combine: Callable[[Tensor, Tensor], Tensor],
    unit: float,
    rows: Tensor,
    exclusive: bool = False,
    reverse: bool = False,
) -> Tensor:
    """Running totals along the first axis, by an associative function for which `unit` changes nothing."""

    def one_round(distance: Size, totals: Tensor) -> list[Tensor]:
        return [combine(shifted(totals, distance, unit, backward=reverse), totals)]

    if exclusive:
        rows = shifted(rows, 1, unit, backward=reverse)
    return doubling(one_round, [rows], rows.dim(0))[0]


def log_sum_exp(x: Tensor, axis: int, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return running(log_add_exp, -np.inf, x.moveaxis(axis, 0), exclusive, reverse).moveaxis(0, axis)


def product(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    """The IR's CumProd, one factor at a time. In any other order, large factors could overflow before a 0 met them."""
    rows = rows_along(widened(x), axis)

    def step(i: Tensor, before: Tensor) -> Iteration:
        after = before * rows[rows.dim(0) - 1 - i if reverse else i]
        return None, [after], [before if exclusive else after]

    _, products = loop(step, [full(rows.dims(1), 1, rows.dtype)], trips=rows.dim(0))
    products = products.reshape(rows.dims())  # with no steps, what a loop stacks has no shape
    if reverse:
        products = products[::-1]
    return from_rows(products, x).astype(x.dtype)


def rows_along(x: Tensor, axis: Tensor) -> Tensor:
    """x as [that axis, the axes before it, the axes after it]. Neither the axis nor the rank need be known."""
    sizes = x.dims()
    axis = axis.reshape().astype(np.int64) % sizes.size()
    return x.reshape(sizes[:axis].prod(), sizes[axis], sizes[axis + 1 :].prod()).swapaxes(0, 1)


def from_rows(rows: Tensor, like: Tensor) -> Tensor:
    """The inverse of `rows_along`."""
    return rows.swapaxes(0, 1).reshape(like.dims())
