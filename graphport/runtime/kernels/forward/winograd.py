"""Winograd's convolution: tiles of the image and the filter are multiplied point by point, in far fewer products."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphport.runtime.kernels import memory, toom_cook
from graphport.runtime.kernels.compiler import Memory, Offsets, Register, Scalar, Variable, loop, when
from graphport.runtime.kernels.forward.dense import (
    Linear,
    by_run,
    no_bias,
    panels_for,
    runs_of,
    sum_of_products,
    with_weights,
)
from graphport.runtime.kernels.forward.layers import FLOAT, Layer
from graphport.runtime.kernels.forward.pieces import RESIDENT, Appetite, Box
from graphport.runtime.kernels.forward.routines import LANES, NO_ROWS, Ending, Rows, Writer, routine, whole_vectors
from graphport.runtime.kernels.forward.tape import Tape
from graphport.runtime.kernels.forward.tiles import Patches
from graphport.runtime.kernels.forward.windows import pulled, tables, window_appetite
from graphport.runtime.kernels.matmul import Sizes
from graphport.runtime.kernels.memory import round_up
from graphport.runtime.kernels.sliding import Sliding
from graphport.runtime.kernels.vector import load, maximum, minimum, part, store

TILES_PER_READING = 48  # that repay reading weights that are too many for the cache


def points_of(tile: Sizes, kernel: Sizes) -> Sizes:
    return tuple(outputs + taps - 1 for outputs, taps in zip(tile, kernel))


@dataclass(frozen=True, eq=False)
class Winograd(Linear):
    """As `Convolution`, without strides or dilations, and with a vector of inputs and of outputs at least."""

    source: Layer
    window: Sliding
    weights: np.ndarray
    tile: Sizes  # outputs along each axis

    @property
    def shape(self) -> Sizes:
        return self.source.shape[0], *self.window.output, self.weights.shape[-1]

    @property
    def _points(self) -> Sizes:
        return points_of(self.tile, self.window.kernel)

    @property
    def appetite(self) -> Appetite:
        *_, inputs, outputs = self.weights.shape
        points = math.prod(self._points)
        pixels = math.prod(self.tile)
        own = window_appetite(self.source, self.window, outputs)
        row_bytes = own.row_bytes + FLOAT * max(inputs, outputs) * points / pixels
        own = replace(own, row_bytes=row_bytes, granules=(1, *self.tile))
        own = with_weights(own, FLOAT * points * inputs * outputs, pixels)
        if own.weight_bytes > RESIDENT:
            own = replace(own, least_rows=TILES_PER_READING * pixels)
        return own

    def write(self, tape: Tape, box: Box, out: np.ndarray) -> None:
        images, *pixels, columns = box
        if columns.stop - columns.start < LANES:
            self.write_narrow(tape, box, out)
            return
        counts = [math.ceil((side.stop - side.start) / size) for side, size in zip(pixels, self.tile)]
        covered = [slice(side.start, side.start + count * size) for side, count, size in zip(pixels, counts, self.tile)]
        inputs = self.source.shape[-1]
        padded = pulled(tape, self.source, self.window, (images, *covered, slice(0, inputs)))
        tiling = replace(self.window, kernel=self._points, strides=self.tile)
        corners, taps = tables(padded, tiling, (len(out), *counts))
        tiles = len(corners.starts)

        # The products at each point take the place of the values at the one before, which are still in the cache.
        runs = runs_of(inputs)
        width = out.shape[-1]
        points = len(taps)
        lead = 1 if len(runs) == 1 else points  # unless later runs need those again
        room = tape.scratch([tiles, lead + points, _pitch(max(inputs, width))])
        values = room[:, lead:].swapaxes(0, 1)
        products = room[:, :points, :width].swapaxes(0, 1)
        settings = self.tile, self.window.kernel
        pitch = room.shape[-1]
        tape.call(_expand(*settings), (corners, taps, inputs, _by_tile(values), pitch))

        panels = panels_for(tape, self.weights, _filter_at_points, self.tile)
        factors = [(Patches.of(values[..., run]), own) for run, own in zip(runs, panels)]
        sum_of_products(tape, factors, columns.start, products, Ending(no_bias(points * width), NO_ROWS), points)

        rows = _rows_by_tile(out.shape[:-1], self.tile)
        arguments = _by_tile(products), pitch, rows, Rows.of(out), width, self.ending(box), tape.alarm
        tape.call(_contract(*settings), arguments)


def _by_tile(array: np.ndarray) -> Rows:
    """Where each tile starts, in an array [point, tile, channel]."""
    return Rows(memory.span(array), Rows.of(array[0]).starts)


def _pitch(channels: int) -> int:
    """An odd number of vectors keeps a tile's points off the same cache sets."""
    return round_up(channels, LANES) + LANES * (channels % 128 == 0)


def _filter_at_points(weights: np.ndarray, tile: Sizes) -> list[np.ndarray]:
    *kernel, inputs, outputs = weights.shape
    along_axes = [toom_cook.transforms(size, taps).filter for size, taps in zip(tile, kernel)]
    matrix = functools.reduce(np.kron, along_axes).astype(np.float32)
    return by_run((matrix @ weights.reshape(-1, inputs * outputs)).reshape(-1, inputs, outputs))


@functools.lru_cache(maxsize=256)
def _rows_by_tile(shape: Sizes, tile: Sizes) -> Offsets:
    """For each output of each tile, its row among those of this shape, or -1 if it lies beyond them."""
    rows = np.arange(math.prod(shape)).reshape(shape)
    rows = np.pad(rows, [(0, 0), *((0, -size % step) for size, step in zip(shape[1:], tile))], constant_values=-1)
    spatial = range(1, len(shape))
    windows = np.lib.stride_tricks.sliding_window_view(rows, tile, axis=tuple(spatial))
    return windows[:, *(slice(None, None, step) for step in tile)].flatten()


Transform = Callable[[Sequence[Register]], list[Register]]


def _along_each_axis(
    transforms: Sequence[Transform], sizes: Sizes, fetch: Callable[[int], Register], first: int = 0
) -> list[Register]:
    """Transform a block of vectors, whose flat indices `fetch` takes. Each is fetched just before its first use."""
    if not sizes:
        return [fetch(first)]
    step = math.prod(sizes[1:])
    slabs = [_along_each_axis(transforms[1:], sizes[1:], fetch, first + line * step) for line in range(sizes[0])]
    columns = [transforms[0](column) for column in zip(*slabs)]
    return [vector for slab in zip(*columns) for vector in slab]


@routine
def _expand(tile: Sizes, kernel: Sizes, images: Rows, taps: Memory, width: Scalar, out: Rows, pitch: Scalar) -> None:
    points = points_of(tile, kernel)
    transforms = [
        functools.partial(toom_cook.expanded, toom_cook.transforms(*axis).image) for axis in zip(tile, kernel)
    ]
    with loop(images.starts.size) as index, whole_vectors(width) as left:
        corner = part(images.data, images.starts[index] + left)
        target = part(out.data, out.starts[index] + left)
        for point, vector in enumerate(_along_each_axis(transforms, points, lambda tap: load(corner, taps[tap]))):
            store(target, point * pitch, vector)


@routine
def _contract(
    tile: Sizes, kernel: Sizes,
    products: Rows, pitch: Scalar, rows: Memory, out: Rows, width: Scalar, ending: Ending, alarm: Memory,
) -> None:  # fmt: skip
    points = points_of(tile, kernel)
    pixels = math.prod(tile)
    transforms = [
        functools.partial(toom_cook.contracted, toom_cook.transforms(*axis).output) for axis in zip(tile, kernel)
    ]
    writer = Writer(out, ending, alarm)
    with loop(products.starts.size) as index, whole_vectors(width) as left:
        source = part(products.data, products.starts[index] + left)
        results = _along_each_axis(transforms, points, lambda point: load(source, point * pitch))
        bias = load(ending.bias, left)
        later = minimum(index + 1, products.starts.size - 1) * pixels
        writer.prepare(left, [(maximum(rows[later + pixel], 0), [Variable(bias)]) for pixel in range(pixels)])
        for pixel, vector in enumerate(results):
            row = rows[index * pixels + pixel]
            with when(row >= 0):
                writer.write(left, [(row, [Variable(vector + bias)])])
    writer.finish()
