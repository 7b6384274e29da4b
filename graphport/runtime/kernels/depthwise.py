"""Convolution with one filter for each channel. Vectors run along the channels.

There is so little arithmetic that padding the image would cost as much again. Instead, pixels are sorted into regions
whose windows have the same taps inside the image: the interior, the edges and the corners. Found the other way round,
from the input's pixels, such regions make the same kernel compute the input's gradient.
"""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from graphport.runtime.kernels import memory
from graphport.runtime.kernels.compiler import Variable, compiled, loop, primitive, when
from graphport.runtime.kernels.forking import fork, offer
from graphport.runtime.kernels.sliding import Sliding
from graphport.runtime.kernels.vector import add_widened, lanes, load, maximum, minimum, part, splat, store, where

PIXELS = 8  # filtered together, to hide the latency of each sum and share each load of the weights
TAPS = 9  # correlated together, for the same reasons
JOB_PIXELS = 32  # pixels whose windows stay in the level-1 cache
PRODUCTS_PER_NANOSECOND = 40


def forward(sliding: Sliding, x: np.ndarray, w: np.ndarray, bias: np.ndarray | None, relu: bool, y: np.ndarray) -> None:
    _apply(_jobs(sliding, x.shape[-1], False), x, w, bias, relu, y)


def input_gradient(sliding: Sliding, w: np.ndarray, g: np.ndarray, dx: np.ndarray) -> None:
    _apply(_jobs(sliding, g.shape[-1], True), g, w, None, False, dx)


def weight_gradient(sliding: Sliding, x: np.ndarray, g: np.ndarray, dw: np.ndarray) -> None:
    jobs = _jobs(sliding, x.shape[-1], False)
    shares = []
    given = memory.flat(x), memory.flat(g), *jobs, len(x), x.shape[-1]

    def some_jobs(start: int, stop: int) -> tuple[Any, ...]:
        shares.append(np.zeros(dw.size))
        return *given, shares[-1], start, stop

    fork(_correlate, some_jobs, len(x) * len(jobs[0]) // 4, _nanoseconds(dw, g))
    dw[...] = sum(shares[1:], shares[0]).reshape(dw.shape)


def _apply(
    jobs: tuple[np.ndarray, ...],
    source: np.ndarray,
    w: np.ndarray,
    bias: np.ndarray | None,
    relu: bool,
    target: np.ndarray,
) -> None:
    bias = np.zeros(w.shape[-1], w.dtype) if bias is None else bias
    given = *map(memory.flat, (source, target, w, bias)), relu, *jobs, len(source)
    fork(_filter, lambda *bounds: (*given, *bounds), len(source) * len(jobs[0]) // 4, _nanoseconds(w, target))


def _nanoseconds(w: np.ndarray, result: np.ndarray) -> float:
    return math.prod(w.shape[:-1]) * result.size / PRODUCTS_PER_NANOSECOND


def _regions(sliding: Sliding, axis: int, channels: int, reverse: bool) -> Iterator[tuple[np.ndarray, ...]]:
    """Along one axis, the offsets of each region's pixels in source and target, and of its taps in source and w."""
    sources, targets = (sliding.output, sliding.input) if reverse else (sliding.input, sliding.output)
    stride = sliding.strides[axis]
    shifts = np.arange(sliding.kernel[axis]) * sliding.dilations[axis] - sliding.pads[axis]
    target = np.arange(targets[axis])[:, None]
    source, skipped = np.divmod(target - shifts, stride) if reverse else (target * stride + shifts, 0)
    inside = (source >= 0) & (source < sources[axis]) & (skipped == 0)
    source_step, target_step, tap_step = (
        channels * math.prod(s[axis + 1 :]) for s in (sources, targets, sliding.kernel)
    )
    for used in np.unique(inside, axis=0):
        pixels = np.flatnonzero((inside == used).all(1))
        taps = np.flatnonzero(used)
        first = source[np.ix_(pixels, taps)].min(1) if used.any() else 0 * pixels
        yield (
            first * source_step,
            pixels * target_step,
            (source[pixels[0], taps] - first[0]) * source_step,
            taps * tap_step,
        )


@lru_cache(maxsize=128)
def _jobs(sliding: Sliding, channels: int, reverse: bool) -> tuple[np.ndarray, ...]:
    """One image's jobs, in memory order, and the four tables of `_regions` over all axes.

    A job is four numbers: the bounds in those tables of a few of one region's pixels, and of the region's taps.
    """
    jobs = []
    tables = [[np.zeros(0, np.intp)] for _ in range(4)]
    pixels = 0
    taps = 0
    for axes in itertools.product(*(_regions(sliding, axis, channels, reverse) for axis in range(len(sliding.input)))):
        for table, offsets in zip(tables, zip(*axes)):
            table.append(reduce(np.add.outer, offsets).ravel())
        targets = tables[1][-1]
        count = len(tables[2][-1])
        for first in range(0, len(targets), JOB_PIXELS):
            last = min(first + JOB_PIXELS, len(targets))
            jobs.append((targets[first], pixels + first, pixels + last, taps, taps + count))
        pixels = pixels + len(targets)
        taps = taps + count
    return np.array([job[1:] for job in sorted(jobs)], np.intp).ravel(), *map(np.concatenate, tables)


@compiled
def _filter(
    mailbox: Any, source: Any, target: Any, w: Any, bias: Any, relu: bool,
    jobs: Any, sources: Any, targets: Any, shifts: Any, weights: Any, batch: int, start: int, stop: int,
) -> None:  # fmt: skip
    offer(mailbox)
    for index in range(start, stop):
        image, job = divmod(4 * index, len(jobs))
        here = part(source, len(source) // batch * image)
        there = part(target, len(target) // batch * image)
        first_pixel = jobs[job]
        last_pixel = jobs[job + 1]
        first_tap = jobs[job + 2]
        last_tap = jobs[job + 3]
        taps = part(shifts, first_tap, last_tap - first_tap)
        tap_weights = part(weights, first_tap)
        for i in range(first_pixel, last_pixel, PIXELS):
            pixels = part(sources, i, last_pixel - i)
            _filter_pixels(here, there, w, bias, relu, pixels, part(targets, i), taps, tap_weights)


@primitive()
def _filter_pixels(
    source: Any, target: Any, w: Any, bias: Any, relu: Any, sources: Any, targets: Any, shifts: Any, weights: Any
) -> None:
    """Past the end, the last pixel is done again."""
    indices = [minimum(sources.size - 1, i) for i in range(PIXELS)]
    windows = [part(source, sources[index]) for index in indices]

    def some_channels(c: Any, count: Any) -> None:
        sums = [Variable(load(bias, c, count)) for _ in indices]
        with loop(shifts.size) as tap:
            shift = shifts[tap] + c
            weight = load(w, weights[tap] + c, count)
            for window, variable in zip(windows, sums):
                variable.value += load(window, shift, count) * weight
        for index, variable in zip(indices, sums):
            store(target, targets[index] + c, where(relu, maximum(variable.value, 0), variable.value), count)

    _across(bias.size, lanes(w), some_channels)


@compiled
def _correlate(
    mailbox: Any, x: Any, g: Any, jobs: Any, sources: Any, targets: Any, shifts: Any, weights: Any,
    batch: int, channels: int, dw: Any, start: int, stop: int,
) -> None:  # fmt: skip
    offer(mailbox)
    for index in range(start, stop):
        image, job = divmod(4 * index, len(jobs))
        here = part(x, len(x) // batch * image)
        there = part(g, len(g) // batch * image)
        first_pixel = jobs[job]
        last_pixel = jobs[job + 1]
        first_tap = jobs[job + 2]
        last_tap = jobs[job + 3]
        pixels = part(sources, first_pixel, last_pixel - first_pixel)
        gradients = part(targets, first_pixel)
        for i in range(first_tap, last_tap, TAPS):
            taps = part(shifts, i, last_tap - i)
            _correlate_taps(here, there, dw, channels, pixels, gradients, taps, part(weights, i))


@primitive()
def _correlate_taps(
    x: Any, g: Any, dw: Any, channels: Any, sources: Any, targets: Any, shifts: Any, weights: Any
) -> None:
    shifted = [shifts[minimum(shifts.size - 1, tap)] for tap in range(TAPS)]

    def some_channels(c: Any, count: Any) -> None:
        sums = [Variable(splat(x, 0)) for _ in shifted]
        with loop(sources.size) as i:
            window = part(x, sources[i] + c)
            gradient = load(g, targets[i] + c, count)
            for shift, variable in zip(shifted, sums):
                variable.value += load(window, shift, count) * gradient
        for tap, variable in enumerate(sums):
            with when(shifts.size > tap):
                add_widened(dw, weights[tap] + c, variable.value, count)

    _across(channels, lanes(x), some_channels)


def _across(channels: Any, size: int, step: Any) -> None:
    """Emit `step(channel, count)` for whole vectors, which need no masks, and again for a last ragged one."""
    whole = channels & -size
    with loop(whole, size) as c:
        step(c, channels.convert(size, channels.type))
    with when(whole < channels):
        step(whole, channels - whole)
