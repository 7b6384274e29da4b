"""Convolution with one filter for each channel. Vectors run along the channels.

There is so little arithmetic that padding the image would cost as much again. Instead, pixels are sorted into regions
whose windows have the same taps inside the image: the interior, the edges and the corners. Found the other way round,
from the input's pixels, such regions make the same kernel compute the input's gradient.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from graphport.runtime.kernels import memory, moves
from graphport.runtime.kernels.compiler import (
    Floats,
    Memory,
    Offsets,
    Scalar,
    Variable,
    compiled,
    loop,
    primitive,
    when,
)
from graphport.runtime.kernels.forking import Call, Mailbox, fork, offer
from graphport.runtime.kernels.sliding import Sliding
from graphport.runtime.kernels.vector import (
    across,
    add_widened,
    lanes,
    load,
    maximum,
    minimum,
    part,
    prefetch,
    splat,
    store,
)

PIXELS = 8  # filtered together, to hide the latency of each sum and share each load of the weights
TAPS = 9  # correlated together, for the same reasons
JOB_PIXELS = 32  # pixels whose windows stay in the level-1 cache
PRODUCTS_PER_NANOSECOND = 40

Bounds = tuple[float, float]  # that results are clipped to

_JOB_FIELDS = 4  # the bounds in the tables of a few of one region's pixels, then those of the region's taps


class _Tables(NamedTuple):
    """Offsets within one image."""

    sources: Offsets  # of each pixel's window
    targets: Offsets  # of each pixel
    shifts: Offsets  # of each tap, from the start of a window
    weights: Offsets  # of each tap's weights


def forward(
    sliding: Sliding, x: np.ndarray, w: np.ndarray, bias: np.ndarray | None, bounds: Bounds, y: np.ndarray
) -> None:
    _apply(sliding, x, w, y, bias, bounds)


def input_gradient(sliding: Sliding, w: np.ndarray, g: np.ndarray, dx: np.ndarray) -> None:
    _apply(sliding, g, w, dx, reverse=True)


def weight_gradient(sliding: Sliding, x: np.ndarray, g: np.ndarray, dw: np.ndarray) -> None:
    batch = len(x)
    channels = x.shape[-1]
    jobs, tables = _jobs(sliding, channels, reverse=False)
    arrays = memory.flat(x), memory.flat(g)
    partial_sums = []

    def some_jobs(start: int, stop: int) -> Call:
        sums = moves.zeros(dw.size, np.float64)
        partial_sums.append(sums)
        return *arrays, sums, jobs, tables, batch, channels, start, stop

    fork(_correlate, some_jobs, batch * len(jobs) // _JOB_FIELDS, _nanoseconds(dw, g))
    moves.assign(dw, moves.added_up(partial_sums).reshape(dw.shape))


def _apply(
    sliding: Sliding,
    source: np.ndarray,
    w: np.ndarray,
    target: np.ndarray,
    bias: np.ndarray | None = None,
    bounds: Bounds = (-math.inf, math.inf),
    reverse: bool = False,
) -> None:
    batch = len(source)
    jobs, tables = _jobs(sliding, source.shape[-1], reverse=reverse)
    if bias is None:
        bias = moves.zeros(w.shape[-1], w.dtype)
    arrays = [memory.flat(array) for array in (source, target, w, bias)]

    def some_jobs(start: int, stop: int) -> Call:
        return *arrays, *map(float, bounds), jobs, tables, batch, start, stop

    fork(_filter, some_jobs, batch * len(jobs) // _JOB_FIELDS, _nanoseconds(w, target))


def _nanoseconds(w: np.ndarray, result: np.ndarray) -> float:
    return math.prod(w.shape[:-1]) * result.size / PRODUCTS_PER_NANOSECOND


def _regions(sliding: Sliding, axis: int, channels: int, reverse: bool) -> Iterator[_Tables]:
    """The regions along one axis. In reverse, the output is the source and the input the target."""
    source_shape = sliding.output if reverse else sliding.input
    target_shape = sliding.input if reverse else sliding.output
    stride = sliding.strides[axis]
    shifts = np.arange(sliding.kernel[axis]) * sliding.dilations[axis] - sliding.pads[axis]

    # For each pixel of the target and each tap: the source's pixel, and whether there is one.
    target = np.arange(target_shape[axis])[:, None]
    if reverse:
        source = (target - shifts) // stride
        is_read = (target - shifts) % stride == 0
    else:
        source = target * stride + shifts
        is_read = np.True_
    is_read = is_read & (source >= 0) & (source < source_shape[axis])

    def step(shape: Sequence[int]) -> int:
        return channels * math.prod(shape[axis + 1 :])

    for pattern in np.unique(is_read, axis=0):
        pixels = np.flatnonzero((is_read == pattern).all(axis=1))
        taps = np.flatnonzero(pattern)
        reads = source[np.ix_(pixels, taps)]
        starts = reads.min(axis=1) if taps.size else np.zeros_like(pixels)
        yield _Tables(
            sources=starts * step(source_shape),
            targets=pixels * step(target_shape),
            shifts=(reads[0] - starts[0]) * step(source_shape),
            weights=taps * step(sliding.kernel),
        )


@lru_cache(maxsize=128)
def _jobs(sliding: Sliding, channels: int, reverse: bool) -> tuple[Offsets, _Tables]:
    """One image's jobs, in memory order, and the tables of all its regions end to end."""
    by_axis = [_regions(sliding, axis, channels, reverse) for axis in range(len(sliding.input))]
    regions = [_Tables(*map(_outer_sum, zip(*parts))) for parts in itertools.product(*by_axis)]
    jobs = {}  # by the offset of their first target
    pixels = 0
    taps = 0
    for region in regions:
        for first in range(0, len(region.targets), JOB_PIXELS):
            last = min(first + JOB_PIXELS, len(region.targets))
            jobs[region.targets[first], pixels] = (pixels + first, pixels + last, taps, taps + len(region.shifts))
        pixels += len(region.targets)
        taps += len(region.shifts)
    in_order = np.array([jobs[key] for key in sorted(jobs)], np.intp).ravel()
    nothing = _Tables(*[np.zeros(0, np.intp)] * len(_Tables._fields))
    return in_order, _Tables(*map(np.concatenate, zip(nothing, *regions)))


def _outer_sum(by_axis: Sequence[Offsets]) -> Offsets:
    return reduce(np.add.outer, by_axis).ravel()


@compiled
def _job(jobs: Offsets, tables: _Tables, index: int) -> tuple[int, _Tables]:
    """The image that a job of the whole batch is on, and its part of the tables."""
    image, at = divmod(_JOB_FIELDS * index, len(jobs))
    first_pixel = jobs[at]
    pixels = jobs[at + 1] - first_pixel
    first_tap = jobs[at + 2]
    taps = jobs[at + 3] - first_tap
    return image, _Tables(
        part(tables.sources, first_pixel, pixels),
        part(tables.targets, first_pixel, pixels),
        part(tables.shifts, first_tap, taps),
        part(tables.weights, first_tap, taps),
    )


@compiled
def _filter(
    mailbox: Mailbox, source: Floats, target: Floats, w: Floats, bias: Floats, low: float, high: float,
    jobs: Offsets, tables: _Tables, batch: int, start: int, stop: int,
) -> None:  # fmt: skip
    offer(mailbox)
    for index in range(start, stop):
        image, job = _job(jobs, tables, index)
        source_image = part(source, len(source) // batch * image)
        target_image = part(target, len(target) // batch * image)
        for i in range(0, len(job.sources), PIXELS):
            _filter_pixels(
                source_image, target_image, w, bias, low, high,
                part(job.sources, i), part(job.targets, i), job.shifts, job.weights,
            )  # fmt: skip


@primitive()
def _filter_pixels(
    source: Memory, target: Memory, w: Memory, bias: Memory, low: Scalar, high: Scalar,
    sources: Memory, targets: Memory, shifts: Memory, weights: Memory,
) -> None:  # fmt: skip
    """Past the end, the last pixel is done again."""
    indices = [minimum(sources.size - 1, i) for i in range(PIXELS)]
    windows = [part(source, sources[index]) for index in indices]
    last_shift = Variable(sources.convert(0, sources.type.dtype))
    with when(shifts.size > 0):
        last_shift.value = maximum(shifts[0], shifts[shifts.size - 1])
    ahead = last_shift.value + 2 * (sources[indices[-1]] - sources[0] + bias.size)

    def some_channels(c: Scalar, count: Scalar | None) -> None:
        sums = [Variable(load(bias, c, count)) for _ in indices]
        with loop(shifts.size) as tap:
            shift = shifts[tap] + c
            weight = load(w, weights[tap] + c, count)
            for window, variable in zip(windows, sums):
                variable.value += load(window, shift, count) * weight
        for index, variable in zip(indices, sums):
            prefetch(source, sources[index] + c + ahead)
            prefetch(target, targets[index] + c + 2 * PIXELS * bias.size)
            store(target, targets[index] + c, minimum(maximum(variable.value, low), high), count)

    across(bias.size, lanes(w), some_channels)


@compiled
def _correlate(
    mailbox: Mailbox, x: Floats, g: Floats, dw: Floats,
    jobs: Offsets, tables: _Tables, batch: int, channels: int, start: int, stop: int,
) -> None:  # fmt: skip
    offer(mailbox)
    for index in range(start, stop):
        image, job = _job(jobs, tables, index)
        x_image = part(x, len(x) // batch * image)
        g_image = part(g, len(g) // batch * image)
        for i in range(0, len(job.shifts), TAPS):
            _correlate_taps(
                x_image, g_image, dw, channels, job.sources, job.targets, part(job.shifts, i), part(job.weights, i)
            )


@primitive()
def _correlate_taps(
    x: Memory, g: Memory, dw: Memory, channels: Scalar,
    sources: Memory, targets: Memory, shifts: Memory, weights: Memory,
) -> None:  # fmt: skip
    """Past the end, the last tap is done again and dropped."""
    tap_shifts = [shifts[minimum(shifts.size - 1, tap)] for tap in range(TAPS)]
    # The next job's pixels mostly follow these, and only their last tap reads what no earlier job has.
    last_shift = tap_shifts[-1]
    ahead = sources[sources.size - 1] - sources[0] + channels

    def some_channels(c: Scalar, count: Scalar | None) -> None:
        sums = [Variable(splat(x, 0)) for _ in tap_shifts]
        with loop(sources.size) as i:
            window = part(x, sources[i] + c)
            gradient = load(g, targets[i] + c, count)
            prefetch(window, last_shift + ahead)
            prefetch(g, targets[i] + c + JOB_PIXELS * channels)
            for shift, variable in zip(tap_shifts, sums):
                variable.value += load(window, shift, count) * gradient
        for tap, variable in enumerate(sums):
            with when(shifts.size > tap):
                add_widened(dw, weights[tap] + c, variable.value, channels - c)

    across(channels, lanes(x), some_channels)
