"""An optimizer's update in one pass over memory."""

import functools
from collections.abc import Sequence

import numpy as np

from graphport.maths.updaters import COEFFICIENTS, MOMENTS, UPDATERS, Updater
from graphport.runtime.kernels import memory
from graphport.runtime.kernels.compiler import Floats, Memory, Scalar, Variable, compiled, loop, primitive, when
from graphport.runtime.kernels.forking import Mailbox, fork, offer
from graphport.runtime.kernels.layout import BYTES_PER_NANOSECOND
from graphport.runtime.kernels.strided import contiguous, inverse, memory_order
from graphport.runtime.kernels.vector import lanes, load, part, splat, sqrt, store, total, where, within

ALIGNED_ELEMENTS = 16  # threads' shares start at multiples of this, and so on cache lines of their own


def update(
    updater: Updater, w: np.ndarray, g: np.ndarray, moments: Sequence[np.ndarray], coefficients: Sequence[float]
) -> list[np.ndarray] | None:
    """The new weight and moments, or None if the weight is not finite. It may overwrite any of these but w.

    The results lie in memory as the gradient does, which is how the kernels like to read that weight.
    """
    for array in g, *moments:
        if array.shape != w.shape or array.dtype != w.dtype:
            raise ValueError(f"{array.dtype} of shape {array.shape} does not fit a {w.dtype} weight of shape {w.shape}")
    order = None if g.flags.c_contiguous else memory_order(g)
    w, g, *moments = [contiguous(array if order is None else array.transpose(order)) for array in (w, g, *moments)]
    out = g if g.flags.writeable else memory.empty(w.shape, w.dtype)
    unread = [w] * (MOMENTS - len(moments))
    arrays = map(memory.flat, (out, w, g, *moments, *unread))
    fixed = *arrays, UPDATERS.index(updater), _numbers(tuple(coefficients), w.dtype)
    nanoseconds = 3 * w.nbytes / BYTES_PER_NANOSECOND
    if any(fork(_update, lambda *bounds: fixed + bounds, w.size, nanoseconds, multiple=ALIGNED_ELEMENTS)):
        return None
    if order is None:
        return [out, *moments]
    original_order = inverse(order)
    return [array.transpose(original_order) for array in (out, *moments)]


@functools.lru_cache(maxsize=4)
def _numbers(coefficients: tuple[float, ...], dtype: np.dtype) -> Floats:
    numbers = np.zeros(COEFFICIENTS, dtype)
    numbers[: len(coefficients)] = coefficients
    return numbers


@compiled
def _update(
    mailbox: Mailbox, out: Floats, w: Floats, g: Floats, first: Floats, second: Floats,
    choice: int, numbers: Floats, start: int, stop: int,
) -> float:  # fmt: skip
    """Returns 0, or NaN if a result is not finite."""
    offer(mailbox)
    count = stop - start
    return _sweep(
        choice, numbers, part(out, start, count), part(w, start, count), part(g, start, count),
        part(first, start, count), part(second, start, count),
    )  # fmt: skip


@primitive(lambda choice, numbers, *_: numbers.dtype)
def _sweep(choice: Scalar, numbers: Memory, out: Memory, w: Memory, g: Memory, *moments: Memory) -> Scalar:
    coefficients = [splat(w, numbers[index]) for index in range(COEFFICIENTS)]
    check = Variable(splat(w, 0))
    for number, updater in enumerate(UPDATERS):
        with when(choice == number), loop(w.size, lanes(w)) as i:
            count = w.size - i
            kept = moments[: len(updater.moments)]
            weight, gradient, *old = (load(array, i, count) for array in (w, g, *kept))
            results = updater(weight, gradient, old, coefficients, sqrt)
            for array, result in zip((out, *kept), results):
                store(array, i, result, count)
            check.value += where(within(weight, count), results[0] * 0, 0)
    return total(check.value)
