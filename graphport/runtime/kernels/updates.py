"""An optimizer's update in one pass over memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphport.maths.updaters import COEFFICIENTS, UPDATERS
from graphport.runtime.kernels import memory
from graphport.runtime.kernels.compiler import Variable, compiled, loop, primitive, when
from graphport.runtime.kernels.forking import fork, offer
from graphport.runtime.kernels.layout import BYTES_PER_NANOSECOND
from graphport.runtime.kernels.strided import contiguous, inverse, memory_order
from graphport.runtime.kernels.vector import lanes, load, part, splat, sqrt, store, total, where, within


def update(
    w: np.ndarray, g: np.ndarray, moments: Sequence[np.ndarray], coefficients: Sequence[float]
) -> tuple[list[np.ndarray], bool]:
    """The new weight and moments, and whether the weight is finite. It may overwrite any of these but w.

    The results lie in memory as the gradient does, which is how the kernels like to read that weight.
    """
    if any((array.shape, array.dtype) != (w.shape, w.dtype) for array in (g, *moments)):
        raise ValueError(f"a {g.dtype} gradient of shape {g.shape} does not fit a {w.dtype} weight of shape {w.shape}")
    order = memory_order(g)
    w, g, *moments = (contiguous(array.transpose(order)) for array in (w, g, *moments))
    out = g if g.flags.writeable else memory.empty(w.shape, w.dtype)
    numbers = np.zeros(COEFFICIENTS, w.dtype)
    numbers[: len(coefficients)] = coefficients
    arrays = [memory.flat(array) for array in (out, w, g, *moments, w, w)[:5]]
    nanoseconds = 3 * w.nbytes / BYTES_PER_NANOSECOND
    checks = fork(
        _update, lambda *bounds: (*arrays, len(moments), numbers, *bounds), w.size, nanoseconds, multiple=lanes(w)
    )
    return [array.transpose(inverse(order)) for array in (out, *moments)], not any(checks)


@compiled
def _update(
    mailbox: Any, out: Any, w: Any, g: Any, first: Any, second: Any, kept: int, numbers: Any, start: int, stop: int
) -> Any:
    """Returns 0, or NaN if a result is not finite."""
    offer(mailbox)
    count = stop - start
    return _sweep(
        kept, numbers, part(out, start, count), part(w, start, count), part(g, start, count),
        part(first, start, count), part(second, start, count),
    )  # fmt: skip


@primitive(lambda kept, numbers, *_: numbers.dtype)
def _sweep(kept: Any, numbers: Any, out: Any, w: Any, g: Any, *moments: Any) -> Any:
    coefficients = [splat(w, numbers[index]) for index in range(COEFFICIENTS)]
    check = Variable(splat(w, 0))
    for number, updater in enumerate(UPDATERS):
        with when(kept == number), loop(w.size, lanes(w)) as i:
            count = w.size - i
            weight, gradient, *old = (load(array, i, count) for array in (w, g, *moments[:number]))
            results = updater(weight, gradient, old, coefficients, sqrt)
            for array, result in zip((out, *moments), results):
                store(array, i, result, count)
            check.value += where(within(weight, count), results[0] * 0, 0)
    return total(check.value)
