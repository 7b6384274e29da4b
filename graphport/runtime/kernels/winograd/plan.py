"""How a convolution is cut into blocks of channels and chunks of tiles, and how its workspace is laid out."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from graphport.runtime.kernels.compiler import Offsets
from graphport.runtime.kernels.matmul import FLOPS_PER_NANOSECOND, Sizes, offsets, panel_pitch
from graphport.runtime.kernels.memory import round_up
from graphport.runtime.kernels.vector import lanes

TAPS = (2, 3)  # that a filter may have
OUTPUTS = 4
CHUNK_TILES = 64  # the fewest tiles that share one expansion of the weights
CHUNK_ELEMENTS = 1 << 12  # more are taken while their channels come to fewer than this
FEW_TILES = 64  # up to this many, the weights are cut into blocks ...
BLOCK_CHANNELS = 128  # ... of about this many channels
TRANSFORM_COST = 7  # multiply-adds that take as long as expanding or contracting one value

_Integer = TypeVar("_Integer")  # an int here, and a scalar in emitted code


class Axis(NamedTuple, Generic[_Integer]):
    """How one tensor is cut into tiles at one level, and where its values at the points lie in the workspace."""

    extent: _Integer  # lines in each image
    tiles: _Integer  # tiles in each image
    pad: _Integer  # zero lines before the first
    run: _Integer  # elements in a line: everything on the later axes
    pitch: _Integer  # the distance between tiles at one point
    plane: _Integer  # the distance between points
    offset: _Integer
    chunk: _Integer  # tiles at a time


# Compiled code reads the axes from a flat array. Each level has four: the image's, the result's, w's and dw's.
FIELDS = len(Axis._fields)
_, TILES, _, RUN, PITCH, PLANE, OFFSET, CHUNK = range(FIELDS)
IMAGE_AXIS, RESULT_AXIS, WEIGHTS_AXIS, DW_AXIS, NEXT_LEVEL = range(0, 5 * FIELDS, FIELDS)


class Tables(NamedTuple):
    """The offsets for the matrix products at the bottom."""

    image_rows: Offsets
    result_rows: Offsets
    inputs: Offsets
    outputs: Offsets
    dw_rows: Offsets


class Plan(NamedTuple):
    inputs: int  # channels in a block
    outputs: int
    axes: Offsets
    tables: Tables
    workspace: int  # elements
    slabs: int  # tiles at the top level
    nanoseconds: float


def phase_cost(shape: Sequence[int], inputs: int, outputs: int, taps: int) -> int:
    """The work to make a result of this shape (less its channels), in multiply-adds."""
    tiles = _count_tiles(shape)
    chunks = math.ceil(tiles / CHUNK_TILES)
    transforms = tiles * (inputs + outputs) + (1 + chunks) * inputs * outputs
    return (OUTPUTS + taps - 1) ** (len(shape) - 1) * (tiles * inputs * outputs + TRANSFORM_COST * transforms)


@lru_cache(maxsize=256)
def plan_for(
    image: Sizes, result: Sizes, pads: Sizes, taps: int, dtype: np.dtype, convolve: bool, correlate: bool
) -> Plan:
    nanoseconds = (
        2 * (convolve + correlate) * phase_cost(result[:-1], image[-1], result[-1], taps) / FLOPS_PER_NANOSECOND
    )
    inputs, outputs = _block(_count_tiles(result[:-1]), image[-1], result[-1])
    rank = len(pads)
    tiles = _tiles_by_axis(result[:-1])
    wanted_tiles = max(CHUNK_TILES, CHUNK_ELEMENTS // (inputs + outputs), min(inputs, outputs) // 2)
    packed_tap = inputs * round_up(outputs, panel_pitch(dtype, outputs)) if convolve else 0
    dw_tap = inputs * outputs if correlate else 0

    reserved = taps**rank * (packed_tap + dw_tap)  # for a block's w and dw
    workspace = _Workspace(lanes(dtype), OUTPUTS + taps - 1, reserved)
    chunk = result[0]
    for level, pad in enumerate(pads):
        enough = math.ceil(wanted_tiles / math.prod(tiles[level + 1 :])) * (1 + level)
        chunk = min(enough, chunk * tiles[level])
        is_last = level == rank - 1
        image_run = math.prod(image[level + 2 : -1]) * inputs
        result_run = math.prod(result[level + 2 : -1]) * outputs
        later_taps = taps ** (rank - 1 - level)
        image_axis = workspace.add(image[level + 1], image_run, tiles[level], chunk, pad, is_matrix=is_last)
        result_axis = workspace.add(result[level + 1], result_run, tiles[level], chunk, is_matrix=is_last)
        workspace.add(taps, later_taps * packed_tap)
        workspace.add(taps, later_taps * dw_tap)

    tables = Tables(
        image_rows=offsets((chunk,), (image_axis.pitch,)),
        result_rows=offsets((chunk,), (result_axis.pitch,)),
        inputs=offsets((inputs,), (1,)),
        outputs=offsets((outputs,), (1,)),
        dw_rows=offsets((outputs,), (inputs,)),
    )
    axes = np.array(workspace.axes, np.intp).ravel()
    return Plan(inputs, outputs, axes, tables, workspace.size, result[0] * tiles[0], nanoseconds)


class _Workspace:
    """Finds room for one tensor's values at the points after another."""

    def __init__(self, vector: int, points: int, reserved: int) -> None:
        self.axes: list[Axis[int]] = []
        self.size = round_up(reserved, vector)
        self._vector = vector
        self._points = points

    def add(
        self, extent: int, run: int, tiles: int = 1, chunk: int = 1, pad: int = 0, *, is_matrix: bool = False
    ) -> Axis[int]:
        """A matrix's rows are padded to whole vectors. Further vectors keep rows and planes off the same cache sets."""
        pitch = run
        if is_matrix:
            pitch = round_up(run, self._vector)
            if run % 256 == 0:
                pitch += self._vector
        vectors = math.ceil(chunk * pitch / self._vector) | 3
        axis = Axis(extent, tiles, pad, run, pitch, vectors * self._vector, self.size, chunk)
        self.axes.append(axis)
        self.size += self._points * axis.plane
        return axis


def _tiles_by_axis(shape: Sequence[int]) -> list[int]:
    return [math.ceil(size / OUTPUTS) for size in shape[1:]]


def _count_tiles(shape: Sequence[int]) -> int:
    return shape[0] * math.prod(_tiles_by_axis(shape))


def _block(tiles: int, inputs: int, outputs: int) -> tuple[int, int]:
    """With few tiles the weights are most of the data, so they are taken in equal blocks that stay in the cache."""
    if tiles > FEW_TILES:
        return inputs, outputs
    most_outputs = BLOCK_CHANNELS // 2 if tiles <= FEW_TILES // 2 else BLOCK_CHANNELS
    return _divisor(inputs, BLOCK_CHANNELS), _divisor(outputs, most_outputs)


def _divisor(channels: int, most: int) -> int:
    """One that fills whole vectors and is near the most, or else all of the channels."""
    return next((size for size in range(most, most // 2, -16) if channels % size == 0), channels)
