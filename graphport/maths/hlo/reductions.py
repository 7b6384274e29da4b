"""Reductions, windowed reductions and sorting, by a known operation or by any function of the elements."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphport.errors import Unsupported
from graphport.ir import Iteration, Tensor, any_of, arange, concat, cond, constant, full, loop, op, values, where
from graphport.maths import pooling
from graphport.maths.axes import Size, index
from graphport.maths.hlo.movement import aligned, pad
from graphport.maths.provenance import may_mark_gaps
from graphport.maths.windows import Window, has_zero, patches

# A function of scalars that is written in elementwise ops, and so takes whole tensors as well.
Computation = Callable[[Sequence[Tensor]], Sequence[Tensor]]

_MOST_POOLED_AXES = 3


class Monoid(enum.Enum):
    """The operations that have reductions of their own. On booleans, MAX is "or" and MIN is "and"."""

    ADD = "add"
    MUL = "mul"
    MAX = "max"
    MIN = "min"

    def combine(self, a: Tensor, b: Tensor) -> Tensor:
        if a.dtype == np.bool_:
            return a | b if self in (Monoid.ADD, Monoid.MAX) else a & b
        return getattr(op, self.name.title())(a, b)

    def reduce(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        if x.dtype == np.bool_:
            return any_of(x, axes) if self in (Monoid.ADD, Monoid.MAX) else ~any_of(~x, axes)
        reducers = {Monoid.ADD: x.sum, Monoid.MUL: x.prod, Monoid.MAX: x.max, Monoid.MIN: x.min}
        return reducers[self](axes)

    def is_neutral(self, value: Tensor) -> bool:
        dtype = value.dtype
        if dtype == np.bool_:
            lowest, highest = 0.0, 1.0
        elif values.is_float(dtype) or dtype.kind == "c":
            lowest, highest = -np.inf, np.inf
        else:
            lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
        neutral = {Monoid.ADD: 0, Monoid.MUL: 1, Monoid.MAX: lowest, Monoid.MIN: highest}
        return value.const is not None and bool(value.const == neutral[self])

    def started(self, init: Tensor, reduced: Tensor) -> Tensor:
        return reduced if self.is_neutral(init) else self.combine(reduced, init)


def reduce(x: Tensor, init: Tensor, axes: Sequence[int], monoid: Monoid) -> Tensor:
    return monoid.started(init, monoid.reduce(x, axes))


def reduce_by(
    inputs: Sequence[Tensor], inits: Sequence[Tensor], axes: Sequence[int], body: Computation
) -> list[Tensor]:
    """`body` takes one element of each input and then another of each, and combines them. It halves the rows."""
    kept = [axis for axis in range(inputs[0].rank) if axis not in axes]
    shape = [inputs[0].dim(axis) for axis in kept]
    count = math.prod((inputs[0].dim(axis) for axis in axes), start=constant(1))
    blanks = [full([1, shape], init, init.dtype) for init in inits]
    rows = [x.transpose([*axes, *kept]).reshape(count, shape) for x in inputs]
    rows = [concat([blank, x]) for blank, x in zip(blanks, rows)]

    def halve(_: Tensor, *rows: Tensor) -> Iteration:
        paired = rows[0].dim(0) / 2 * 2
        firsts = [x[0:paired:2] for x in rows]
        seconds = [x[1:paired:2] for x in rows]
        combined = body([*firsts, *seconds])
        fewer = [concat([y.expand(first.dims()), x[paired:]]) for y, first, x in zip(combined, firsts, rows)]
        return fewer[0].dim(0) > 1, fewer, []

    return [x[0].reshape(shape) for x in loop(halve, rows, condition=count > 0)]


def arg_extreme(x: Tensor, axis: int, largest: bool) -> Tensor:
    """The place of the first largest or smallest element, or that of the first NaN if there is one."""
    search = op.ArgMax if largest else op.ArgMin
    found = search(x, axis=axis, keepdims=0)
    if not values.is_float(x.dtype):
        return found
    is_nan = op.IsNaN(x)
    return where(any_of(is_nan, axis), op.ArgMax(is_nan.astype(np.uint8), axis=axis, keepdims=0), found)


# Windows. They have a size, a stride, a dilation and pads for every axis.


def reduce_window(
    x: Tensor, init: Tensor, kernel: Sequence[Size], window: Window, monoid: Monoid, base_dilations: Sequence[int] = ()
) -> Tensor:
    is_plain_padding = all(isinstance(amount, Tensor) or amount >= 0 for amount in window.pads)
    is_padded_first = max(base_dilations, default=1) > 1 or not is_plain_padding or not monoid.is_neutral(init)
    # The IR's MaxPool loses NaNs, and has no -inf for a window of nothing but padding.
    is_plain_maximum = monoid is Monoid.MAX and not is_padded_first and not may_mark_gaps(x)
    may_pool = monoid is Monoid.ADD or (is_plain_maximum and _has_no_blank_window(kernel, window))
    if is_padded_first:
        x = pad(x, init, window.begins, window.ends, [step - 1 for step in base_dilations])
        window = replace(window, pads=[0] * len(window.pads))
    axes = _sliding_axes(kernel, window)
    if not axes:
        return monoid.started(init, x)

    def slide() -> list[Tensor]:
        pool = _Pool.over(x.rank, kernel, window) if may_pool and values.is_float(x.dtype) else None
        if pool is None:
            return [_by_gathering(x, init, kernel, window, monoid)]
        return [pool.sum(x) if monoid is Monoid.ADD else pool.max(x)]

    if monoid is not Monoid.ADD or len(axes) > 1 or x.dtype == np.bool_:
        return monoid.started(init, *slide())

    # A running sum is a window as long as its axis, with all of the padding on one side.
    [axis] = axes
    size = x.dim(axis)
    begin = index(window.begins[axis])
    end = index(window.ends[axis])
    is_dense = window.strides[axis] == window.dilations[axis] == 1
    is_padded_on_one_side = (begin + end).eq(size - 1) & (begin * end).eq(0)
    is_running = size.eq(index(kernel[axis])) & is_padded_on_one_side & is_dense

    def running_sum() -> list[Tensor]:
        return cond(end.eq(0), lambda: [op.CumSum(x, axis)], lambda: [op.CumSum(x, axis, reverse=1)])

    is_short = isinstance(kernel[axis], int) and is_running.const is None  # a fixed window over an axis that varies
    return monoid.started(init, *(slide() if is_short else cond(is_running, running_sum, slide)))


def reduce_window_by(
    inputs: Sequence[Tensor],
    inits: Sequence[Tensor],
    kernel: Sequence[Size],
    window: Window,
    body: Computation,
    base_dilations: Sequence[int] = (),
) -> list[Tensor]:
    def windows(x: Tensor, init: Tensor) -> Tensor:
        padded = pad(x, init, window.begins, window.ends, [step - 1 for step in base_dilations])
        return patches(padded[None, None], kernel, replace(window, pads=[0] * len(window.pads))).squeeze(0, 1)

    return reduce_by(list(map(windows, inputs, inits)), inits, range(1, 2 * len(kernel), 2), body)


def max_pool_gradient(x: Tensor, g: Tensor, kernel: Sequence[int], window: Window) -> Tensor:
    """A select-and-scatter that adds each element of `g` where its window has its first maximum."""
    pool = _Pool.over(x.rank, kernel, window)
    if pool is None:
        raise Unsupported(f"its window slides along more than {_MOST_POOLED_AXES} axes")
    return pool.leave(pooling.max_pool_gradient(pool.enter(x), pool.enter(g), pool.kernel, pool.window))


def _has_no_blank_window(kernel: Sequence[Size], window: Window) -> bool:
    """Pads that vary are taken to be those that only complete a window, as "same" padding does."""
    if window.is_padded and max(window.dilations) > 1:
        return False
    sides = zip(window.pads, [*kernel, *kernel])
    return all(amount < size for amount, size in sides if isinstance(amount, int) and isinstance(size, int))


def _by_gathering(x: Tensor, init: Tensor, kernel: Sequence[Size], window: Window, monoid: Monoid) -> Tensor:
    x = pad(x, init, window.begins, window.ends)
    for axis in _sliding_axes(kernel, window):
        along = Window([window.strides[axis]], [0, 0], [window.dilations[axis]])
        taps = patches(x.moveaxis(axis, 0)[None, None], [kernel[axis]], along)
        x = monoid.reduce(taps, [3]).squeeze(0, 1).moveaxis(0, axis)
    return x


def _sliding_axes(kernel: Sequence[Size], window: Window) -> list[int]:
    def slides(axis: int) -> bool:
        is_padded = not has_zero(window.begins[axis]) or not has_zero(window.ends[axis])
        return is_padded or kernel[axis] != 1 or window.strides[axis] != 1

    return list(filter(slides, range(len(kernel))))


@dataclass(frozen=True)
class _Pool:
    """A window as the IR's pools take it: over the axes that follow a batch and channels."""

    order: list[int]  # in which the tensor's axes are taken
    added: int  # axes of size 1 that go before them
    kernel: list[int]
    window: Window

    @classmethod
    def over(cls, rank: int, kernel: Sequence[Size], window: Window) -> _Pool | None:
        fixed = [size for size in kernel if isinstance(size, int)]
        still = [axis for axis in range(rank) if axis not in _sliding_axes(kernel, window)]
        leading = [still[0], still[-1]] if len(still) > 2 else still
        spatial = [axis for axis in range(rank) if axis not in leading]
        if len(fixed) < rank or not 0 < len(spatial) <= _MOST_POOLED_AXES:
            return None
        strides = [window.strides[axis] for axis in spatial]
        dilations = [window.dilations[axis] for axis in spatial]
        pads = [side[axis] for side in (window.begins, window.ends) for axis in spatial]
        return cls(
            leading + spatial, 2 - len(leading), [fixed[axis] for axis in spatial], Window(strides, pads, dilations)
        )

    def sum(self, x: Tensor) -> Tensor:
        means = pooling.average_pool(self.enter(x), self.kernel, self.window, count_pads=True)
        return self.leave(means) * math.prod(self.kernel)

    def max(self, x: Tensor) -> Tensor:
        return self.leave(pooling.max_pool(self.enter(x), self.kernel, self.window))

    def enter(self, x: Tensor) -> Tensor:
        return x.transpose(self.order).unsqueeze(range(self.added))

    def leave(self, y: Tensor) -> Tensor:
        return y.squeeze(range(self.added)).transpose(np.argsort(self.order))


# Sorting. All of it is stable.


def total_order(x: Tensor) -> Tensor:
    """Keys that compare as x does, with NaN above infinity."""
    if not values.is_float(x.dtype):
        return x.astype(np.uint8) if x.dtype == np.bool_ else x
    limit = np.finfo(np.float64).max
    return where(op.IsNaN(x), np.inf, op.Clip(x.astype(np.float64), -limit, limit))


def order_by_key(key: Tensor, axis: int, descending: bool = False, count: Size | None = None) -> Tensor:
    """The places that sort `key`, or the first `count` of them."""
    count = index(key.dim(axis) if count is None else count)
    if count.const == 0:  # which TopK refuses
        return full([key.dims(0, axis), 0, key.dims(axis + 1)], 0, np.int64)
    return op.TopK(total_order(key), count.reshape(1), axis=axis, largest=descending)[1]


def order_by(inputs: Sequence[Tensor], axis: int, is_less: Computation) -> Tensor:
    """The places that sort the inputs together, by a bitonic network. `is_less` takes two elements of each in turn."""
    like = inputs[0]
    size = like.dim(axis)
    places = arange(size)
    # Each merge first pairs the places that mirror each other in a block, then those at half the distance, and so on.
    masks = []
    for level in range(31):
        masks.append(2 ** (level + 1) - 1)
        masks += [2**bit for bit in reversed(range(level))]
    levels = (constant(2 ** np.arange(31)) < size).astype(np.int64).sum()

    def precedes(ours: Tensor, theirs: Tensor) -> Tensor:
        pairs = [op.GatherElements(x, order, axis=axis) for x in inputs for order in (ours, theirs)]
        return is_less(pairs)[0]

    def exchange(step: Tensor, order: Tensor) -> Iteration:
        partners = places ^ constant(masks)[step]
        partners = where(partners < size, partners, places)
        theirs = op.Gather(order, partners, axis=axis)
        goes_first = precedes(order, theirs) | (~precedes(theirs, order) & (order < theirs))
        is_first = aligned(places < partners, like.rank, [axis])
        return None, [where(goes_first ^ is_first, theirs, order).assume(like.shape)], []

    start = aligned(places, like.rank, [axis]).expand(like.dims())
    return loop(exchange, [start], trips=levels * (levels + 1) / 2)[0]


def in_order(inputs: Sequence[Tensor], order: Tensor, axis: int) -> list[Tensor]:
    return [op.GatherElements(x, order, axis=axis) for x in inputs]
