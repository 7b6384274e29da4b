"""What layers that slide a window over channels-last images share, and the direct convolution."""

import math
from dataclasses import dataclass, replace

import numpy as np

from graphport.runtime.kernels import memory
from graphport.runtime.kernels.compiler import Offsets
from graphport.runtime.kernels.forward.dense import Linear, panels_for, runs_of, sum_of_products, with_weights
from graphport.runtime.kernels.forward.layers import FLOAT, Framed, Layer, row_box
from graphport.runtime.kernels.forward.pairing import DEPTH
from graphport.runtime.kernels.forward.pieces import CACHE, Appetite, Box, whole
from graphport.runtime.kernels.forward.routines import Rows, steps_of
from graphport.runtime.kernels.forward.tape import Tape
from graphport.runtime.kernels.forward.tiles import Patches
from graphport.runtime.kernels.matmul import Sizes, offsets
from graphport.runtime.kernels.sliding import Sliding

_LINES_PER_OVERLAP = 3  # a source that is computed again where pieces overlap must give each this many times more


def source_for(tape: Tape, source: Layer, window: Sliding, weight_bytes: int) -> Layer:
    """What a window should pull from: the layer itself, unless too much of it would be computed twice."""
    appetite = source.appetite
    overlap = window.extents[0] - window.strides[0]
    is_tiled = max(appetite.granules[:-1]) > 1
    if overlap <= 0 and not (is_tiled and any(window.pads)):
        return source.as_source(tape, weight_bytes)
    lines = CACHE / (appetite.row_bytes * math.prod(window.input[1:]))
    if appetite.overlaps or is_tiled or lines < _LINES_PER_OVERLAP * overlap:
        return source.stored(tape)
    return source.as_source(tape, weight_bytes)


def window_appetite(source: Layer, window: Sliding, width: int) -> Appetite:
    own = source.appetite
    strides = (1, *window.strides)
    return replace(
        own,
        row_bytes=own.row_bytes * math.prod(strides) + FLOAT * width,
        granules=tuple(granule // math.gcd(granule, stride) for granule, stride in zip(own.granules, strides)),
        least_rows=math.ceil(own.least_rows / math.prod(strides)),
        overlaps=own.overlaps or window.extents[0] > window.strides[0],
    )


def pulled(tape: Tape, source: Layer, window: Sliding, box: Box, fill: float = 0) -> np.ndarray:
    """All that the windows of a box of outputs read, padding included. The box's last axis is the source's."""
    images, *outputs, channels = box
    frame = [images]
    for part_of_output, stride, pad, extent in zip(outputs, window.strides, window.pads, window.extents):
        frame.append(slice(part_of_output.start * stride - pad, (part_of_output.stop - 1) * stride - pad + extent))
    framed = Framed(source, (*frame, channels), fill)
    return framed.read(tape, whole(framed.shape))


def tables(images: np.ndarray, window: Sliding, outputs: Sizes) -> tuple[Rows, Offsets]:
    """Where each window starts in padded images, and how far each of its taps is from there."""
    image_step, *steps, _ = steps_of(images)
    window_steps = [step * stride for step, stride in zip(steps, window.strides)]
    tap_steps = tuple(step * dilation for step, dilation in zip(steps, window.dilations))
    return Rows(memory.span(images), offsets(outputs, (image_step, *window_steps))), offsets(window.kernel, tap_steps)


@dataclass(frozen=True, eq=False)
class Convolution(Linear):
    """A product of each window's patch with weights [group, *kernel, inputs, outputs]."""

    source: Layer
    window: Sliding
    weights: np.ndarray

    @property
    def shape(self) -> Sizes:
        return self.source.shape[0], *self.window.output, len(self.weights) * self.weights.shape[-1]

    @property
    def appetite(self) -> Appetite:
        own = with_weights(window_appetite(self.source, self.window, self.shape[-1]), self.weights.nbytes)
        return own if len(self.weights) == 1 else replace(own, column_granule=None)

    def write(self, tape: Tape, box: Box, out: np.ndarray) -> None:
        groups, *_, inputs, _ = self.weights.shape
        if groups > 1 and out.shape[-1] < self.shape[-1]:
            self.write_narrow(tape, box, out)
            return
        images = pulled(tape, self.source, self.window, row_box(box, self.source))
        pixels, taps = tables(images, self.window, out.shape[:-1])
        rows = (
            pixels
            if groups == 1
            else Rows(pixels.data, np.add.outer(np.arange(groups) * inputs, pixels.starts).ravel())
        )
        patches = []
        for some_taps, run in _parts_of_patch(len(taps), inputs):
            patches.append(_with_long_runs(Patches(rows, taps[some_taps] + run.start, run.stop - run.start)))
        factors = list(zip(patches, panels_for(tape, self.weights, _filter_by_part)))
        ending = self.ending(box)
        if self.residual is not None:
            ending = ending._replace(residual=Rows.of(_by_group(self.residual[box], groups)))
        sum_of_products(tape, factors, box[-1].start, _by_group(out, groups), ending, groups)


def _by_group(images: np.ndarray, groups: int) -> np.ndarray:
    return np.moveaxis(images.reshape((*images.shape[:-1], groups, -1), copy=False), -2, 0)


def _parts_of_patch(taps: int, channels: int) -> list[tuple[slice, slice]]:
    """The taps and the channels that each call takes."""
    together = max(DEPTH // channels, 1)
    together = math.ceil(taps / math.ceil(taps / together))
    return [(slice(tap, tap + together), run) for tap in range(0, taps, together) for run in runs_of(channels)]


def _filter_by_part(weights: np.ndarray) -> list[np.ndarray]:
    groups, *_, channels, width = weights.shape
    by_tap = weights.reshape(groups, -1, channels, width)
    parts = _parts_of_patch(by_tap.shape[1], channels)
    return [by_tap[:, taps, run].reshape(groups, -1, width) for taps, run in parts]


def _with_long_runs(patches: Patches) -> Patches:
    """Taps that lie side by side are one run, if that holds alike for all of them."""
    is_adjacent = np.append(np.diff(patches.taps) == patches.run, False)
    together = int(is_adjacent.argmin()) + 1
    if len(is_adjacent) % together or not is_adjacent.reshape(-1, together)[:, :-1].all():
        return patches
    return Patches(patches.rows, patches.taps[::together].copy(), patches.run * together)
