"""Resizing along one axis: each new line of an image is a weighted sum of a few old ones."""

import math

import numpy as np

from graphport.runtime.kernels import memory
from graphport.runtime.kernels.compiler import Floats, Native, Offsets, compiled
from graphport.runtime.kernels.forking import Call, Mailbox, fork, offer
from graphport.runtime.kernels.layout import BYTES_PER_NANOSECOND
from graphport.runtime.kernels.strided import contiguous, inverse, memory_order
from graphport.runtime.kernels.vector import lanes, load, minimum, splat, store

RUN = 512  # elements of each line that are taken at a time, so that the lines stay in the cache between their uses


def resample_axis(x: np.ndarray, pixels: np.ndarray, weights: np.ndarray, *, axis: int) -> np.ndarray:
    return _along(_gather, x, pixels, weights, axis, old=x.shape[axis], length=len(pixels))


def resample_axis_bp(x: np.ndarray, pixels: np.ndarray, weights: np.ndarray, g: np.ndarray, *, axis: int) -> np.ndarray:
    return _along(_scatter, g, pixels, weights, axis, old=x.shape[axis], length=x.shape[axis])


def _along(
    kernel: Native, source: np.ndarray, pixels: np.ndarray, weights: np.ndarray, axis: int, old: int, length: int
) -> np.ndarray:
    """The result has this length on the axis."""
    if pixels.size and not 0 <= pixels.min() <= pixels.max() < old:
        raise IndexError(f"a pixel is out of range for a size of {old}")
    axis %= source.ndim
    order = memory_order(source)
    if order[-1] == axis and source.ndim > 2:  # vectors then run along the channels
        order = [0, *range(2, source.ndim), 1]
    source = contiguous(source.transpose(order))
    place = order.index(axis)
    target = memory.empty((*source.shape[:place], length, *source.shape[place + 1 :]), source.dtype)
    width = math.prod(source.shape[place + 1 :])
    arrays = [memory.flat(array) for array in (source, target, pixels.astype(np.intp, copy=False), weights)]

    def some_runs(start: int, stop: int) -> Call:
        return *arrays, old, len(pixels), width, start, stop

    if target.size:
        runs = math.prod(source.shape[:place]) * math.ceil(width / RUN)
        fork(kernel, some_runs, runs, (source.nbytes + target.nbytes) / BYTES_PER_NANOSECOND)
    return target.transpose(inverse(order))


@compiled
def _gather(
    mailbox: Mailbox, x: Floats, y: Floats, pixels: Offsets, weights: Floats,
    old: int, new: int, width: int, start: int, stop: int,
) -> None:  # fmt: skip
    offer(mailbox)
    taps = len(pixels) // new
    for run in range(start, stop):
        image, left = divmod(run, -(-width // RUN))
        right = minimum((left + 1) * RUN, width)
        for line in range(new):
            for j in range(left * RUN, right, lanes(x)):
                total = splat(x, 0)
                for tap in range(line * taps, (line + 1) * taps):
                    total += weights[tap] * load(x, (image * old + pixels[tap]) * width + j, right - j)
                store(y, (image * new + line) * width + j, total, right - j)


@compiled
def _scatter(
    mailbox: Mailbox, g: Floats, dx: Floats, pixels: Offsets, weights: Floats,
    old: int, new: int, width: int, start: int, stop: int,
) -> None:  # fmt: skip
    offer(mailbox)
    taps = len(pixels) // new if new else 0
    for run in range(start, stop):
        image, left = divmod(run, -(-width // RUN))
        right = minimum((left + 1) * RUN, width)
        for line in range(old):
            for j in range(left * RUN, right, lanes(g)):
                store(dx, (image * old + line) * width + j, 0, right - j)
        for line in range(new):
            for j in range(left * RUN, right, lanes(g)):
                incoming = load(g, (image * new + line) * width + j, right - j)
                for tap in range(line * taps, (line + 1) * taps):
                    at = (image * old + pixels[tap]) * width + j
                    store(dx, at, load(dx, at, right - j) + weights[tap] * incoming, right - j)
