"""An optimizer's update in one pass over memory."""

from collections.abc import Sequence

import numpy as np

from graphport.maths.updaters import COEFFICIENTS, MOMENTS, UPDATERS, Updater
from graphport.runtime.kernels import memory
from graphport.runtime.kernels.compiler import Floats, Memory, Scalar, Variable, compiled, loop, primitive, when
from graphport.runtime.kernels.forking import Mailbox, fork, offer
from graphport.runtime.kernels.layout import BYTES_PER_NANOSECOND
from graphport.runtime.kernels.strided import contiguous, inverse, memory_order
from graphport.runtime.kernels.vector import lanes, load, part, splat, sqrt, store, total, where, within


def update(
    updater: Updater, w: np.ndarray, g: np.ndarray, moments: Sequence[np.ndarray], coefficients: Sequence[float]
) -> list[np.ndarray] | None:
    """The new weight and moments, or None if the weight is not finite. It may overwrite any of these but w.

    The results lie in memory as the gradient does, which is how the kernels like to read that weight.
    """
    if any((array.shape, array.dtype) != (w.shape, w.dtype) for array in (g, *moments)):
        raise ValueError(f"a {g.dtype} gradient of shape {g.shape} does not fit a {w.dtype} weight of shape {w.shape}")
    order = memory_order(g)
    w, g, *moments = (contiguous(array.transpose(order)) for array in (w, g, *moments))
    out = g if g.flags.writeable else memory.empty(w.shape, w.dtype)
    numbers = np.zeros(COEFFICIENTS, w.dtype)
    numbers[: len(coefficients)] = coefficients
    unread = [w] * (MOMENTS - len(moments))
    arrays = [memory.flat(array) for array in (out, w, g, *moments, *unread)]
    choice = UPDATERS.index(updater)
    nanoseconds = 3 * w.nbytes / BYTES_PER_NANOSECOND
    checks = fork(_update, lambda *bounds: (*arrays, choice, numbers, *bounds), w.size, nanoseconds, multiple=lanes(w))
    if any(checks):
        return None
    return [array.transpose(inverse(order)) for array in (out, *moments)]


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
