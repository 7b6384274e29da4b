"""Convolutions with 3 taps and stride 1 on each of 1 to 3 axes, by Winograd's F(4, 3).

Along one axis, 4 outputs of 3 taps take 6 products in place of 12: expand 6 lines of the image and the 3 taps into
their values at 6 points, multiply point by point, and contract the products into 4 lines. Each of those products is a
convolution over the remaining axes, so the method recurses, and at the bottom it is a matrix product over channels.
Three axes need an eighth of the multiplications. Each level works on a chunk of tiles at a time, and that keeps the
expanded data in the cache.

The input's gradient is the convolution of g with the flipped weights. The weights' gradient pairs that same expanded g
with an expansion of x, so one descent gives both.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numba import types

from graphport.runtime.kernels import memory, threads
from graphport.runtime.kernels.compiler import Variable, compiled, either, loop, primitive, when
from graphport.runtime.kernels.forking import fork, offer
from graphport.runtime.kernels.matmul import FLOPS_PER_NANOSECOND, PANEL_VECTORS, multiply, offsets, pack, panel_pitch
from graphport.runtime.kernels.vector import lanes, load, maximum, part, splat, store, total, where

TAPS, OUTPUTS, POINTS = 3, 4, 6
FINITE_POINTS = (0, 0.625, -0.625, 1.5, -1.5)  # and infinity; these round several times less than 0, ±1, ±2
CHUNK_TILES = 64  # the fewest tiles that share one expansion of the weights
CHUNK_ELEMENTS = 1 << 12  # more are taken while their channels come to fewer than this
CHANNEL_BLOCK = 64  # the fewest output channels that share one expansion of the image
TRANSFORM_COST = 7  # multiply-adds that take as long as expanding or contracting one value


def _matrices() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """What takes an image's lines, a filter's taps and an output's lines to the points (Toom-Cook)."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(FINITE_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    roots = [[other for other in FINITE_POINTS if other != point] for point in (*FINITE_POINTS, math.inf)]
    image = np.array([np.pad(np.poly(some)[::-1], (0, POINTS - 1 - len(some))) for some in roots])
    scales = (image * evaluation(POINTS)).sum(axis=1, keepdims=True)
    return image, evaluation(TAPS) / scales, evaluation(OUTPUTS)


_IMAGE, _FILTER, _OUTPUT = _matrices()


class _Axis(NamedTuple):
    """How one tensor is cut into tiles at one level, and where its values at the points lie in the workspace."""

    extent: int  # lines in each image
    tiles: int  # tiles in each image
    pad: int  # zero lines before the first
    run: int  # elements in a line: everything on the later axes
    pitch: int  # the distance between tiles at one point
    plane: int  # the distance between points
    offset: int
    chunk: int  # tiles at a time


_FIELDS = len(_Axis._fields)
_TILES, _PITCH, _PLANE, _OFFSET, _CHUNK = map(_Axis._fields.index, ("tiles", "pitch", "plane", "offset", "chunk"))


def cost(shape: Sequence[int], inputs: int, outputs: int) -> int:
    """The work to make a result of this shape (less its channels), in multiply-adds."""
    tiles = _tiles(shape)
    transforms = tiles * (inputs + outputs) + (1 + -(-tiles // CHUNK_TILES)) * inputs * outputs
    return POINTS ** (len(shape) - 1) * (tiles * inputs * outputs + TRANSFORM_COST * transforms)


def forward(
    x: np.ndarray, w: np.ndarray, bias: np.ndarray | None, relu: bool, pads: Sequence[int], y: np.ndarray
) -> bool:
    """Fill y, given the pads before each axis, and say whether it is finite.

    The method spreads a NaN or an infinity over a whole tile, so then the caller has to convolve directly.
    """
    return _Job(x, w, tuple(pads), y.shape, result=y, bias=bias, relu=relu).run()


def backward(
    x: np.ndarray, w: np.ndarray, g: np.ndarray, pads: Sequence[int], dx: np.ndarray | None, dw: np.ndarray | None
) -> bool:
    """Fill the gradients that are not None, and say whether they are finite."""
    flipped = w.reshape(-1, *w.shape[-2:])[::-1].swapaxes(1, 2)
    pads = tuple(TAPS - 1 - pad for pad in pads)
    return _Job(g, flipped, pads, x.shape, result=dx, partner=None if dw is None else x, dw=dw).run()


class _Job(NamedTuple):
    """Convolve an image into a result, and correlate it with a partner of the result's shape into dw; or just one."""

    image: np.ndarray
    weights: np.ndarray
    pads: tuple[int, ...]
    shape: tuple[int, ...]
    result: np.ndarray | None
    partner: np.ndarray | None = None
    dw: np.ndarray | None = None
    bias: np.ndarray | None = None
    relu: bool = False

    def run(self) -> bool:
        """With few tiles and many channels the weights are most of the data, so the job is divided by channels."""
        outputs, panel = self.shape[-1], PANEL_VECTORS * lanes(self.image)
        block = _whole(max(_tiles(self.shape[:-1]), CHANNEL_BLOCK), panel)
        if outputs < 2 * block:
            return self._run_tiles()

        def some_channels(start: int, stop: int) -> bool:
            return all(
                self._run_channels(slice(first, min(first + block, stop))) for first in range(start, stop, block)
            )

        return all(threads.split(some_channels, outputs, self._nanoseconds(), multiple=panel))

    def _run_channels(self, channels: slice) -> bool:
        shape, dtype = (*self.shape[:-1], channels.stop - channels.start), self.image.dtype
        job = self._replace(weights=self.weights[..., channels], shape=shape)
        if self.result is not None:
            job = job._replace(
                result=memory.empty(shape, dtype), bias=None if self.bias is None else self.bias[channels]
            )
        if self.partner is not None and self.dw is not None:
            job = job._replace(
                partner=self.partner[..., channels], dw=memory.empty(self.dw[..., channels, :].shape, dtype)
            )
        finite = job._run_tiles()
        if self.result is not None:
            self.result[..., channels] = job.result
        if self.dw is not None:
            self.dw[..., channels, :] = job.dw
        return finite

    def _run_tiles(self) -> bool:
        dtype = self.image.dtype
        weights = None if self.result is None else _packed(self.weights)
        addend = None if self.bias is None else np.tile(self.bias, math.prod(self.shape[2:-1]))
        *arrays, dw, addend = (
            np.empty(0, dtype) if array is None else memory.flat(array)
            for array in (self.image, self.partner, self.result, weights, self.dw, addend)
        )
        axes, tables, workspace, slabs = _plan(self.image.shape, self.shape, self.pads, dtype, self.dw is not None)

        shares = []

        def some_tiles(start: int, stop: int) -> tuple[Any, ...]:
            shares.append(memory.empty(dw.size, dtype) if start else dw)
            scratch = memory.workspace(workspace, dtype)
            return axes, *arrays, shares[-1], False, addend, self.relu, start, stop, scratch, *tables

        poisons = fork(_descend, some_tiles, slabs, self._nanoseconds())
        for share in shares[1:]:
            dw += share
        return sum(poisons) == 0

    def _nanoseconds(self) -> float:
        products = (self.result is not None) + (self.dw is not None)
        return 2 * products * cost(self.shape[:-1], *self.weights.shape[-2:]) / FLOPS_PER_NANOSECOND


def _tiles(shape: Sequence[int]) -> int:
    return shape[0] * math.prod(-(-size // OUTPUTS) for size in shape[1:])


def _whole(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _packed(weights: np.ndarray) -> np.ndarray:
    """Each tap's matrix, in panels."""
    depth, width = weights.shape[-2:]
    matrices = weights.reshape(-1, depth, width)
    padded = _whole(width, panel_pitch(weights, width))
    panels = (memory.empty if padded == width else memory.zeros)((len(matrices), depth * padded), weights.dtype)
    tap_step, row_step, column_step = (stride // weights.itemsize for stride in matrices.strides)
    data = memory.span(matrices if tap_step > 0 else matrices[::-1])
    for tap, target in enumerate(panels if tap_step > 0 else panels[::-1]):
        pack(data[tap * abs(tap_step) :], row_step, column_step if width > 1 else 1, depth, width, target)
    return panels


@lru_cache(maxsize=256)
def _plan(
    image: tuple[int, ...], result: tuple[int, ...], pads: tuple[int, ...], dtype: np.dtype, correlate: bool
) -> tuple[np.ndarray, tuple[np.ndarray, ...], int, int]:
    """The axes of every level, the matrix products' tables, the workspace's size, and the tiles at the top level."""
    inputs, outputs, rank = image[-1], result[-1], len(pads)
    tiles = [-(-size // OUTPUTS) for size in result[1:-1]]
    wanted = max(CHUNK_TILES, CHUNK_ELEMENTS // (inputs + outputs), min(inputs, outputs) // 2)
    vector, packed = lanes(dtype), inputs * _whole(outputs, panel_pitch(dtype, outputs))
    axes: list[_Axis] = []
    size, slabs = 0, result[0]
    for level, pad in enumerate(pads):
        chunk = slabs = min(-(-wanted // math.prod(tiles[level + 1 :])) * (1 + level), slabs * tiles[level])
        taps = TAPS ** (rank - 1 - level)
        for tensor, (extent, count, before, run, copies) in enumerate([
            (image[level + 1], tiles[level], pad, math.prod(image[level + 2 :]), chunk),
            (result[level + 1], tiles[level], 0, math.prod(result[level + 2 :]), chunk),
            (TAPS, 1, 0, taps * packed, 1),
            (TAPS, 1, 0, taps * inputs * outputs * correlate, 1),
        ]):  # fmt: skip
            # Channels are padded to whole vectors. Further vectors keep rows and planes off the same cache sets.
            pitch = _whole(run, vector) + vector * (run % 256 == 0) if level == rank - 1 and tensor < 2 else run
            plane = (_whole(copies * pitch, vector) // vector | 3) * vector
            axes.append(_Axis(extent, count, before, run, pitch, plane, size, copies))
            size += POINTS * plane
    image_axis, result_axis = axes[-4:-2]
    tables = (
        offsets((slabs,), (image_axis.pitch,)),
        offsets((slabs,), (result_axis.pitch,)),
        offsets((inputs,), (1,)),
        offsets((outputs,), (1,)),
        offsets((outputs,), (inputs,)),
    )
    return np.array(axes, np.intp).ravel(), tables, size, result[0] * tiles[0]


@compiled
def _descend(
    mailbox: Any, axes: Any, image: Any, partner: Any, result: Any, weights: Any, dw: Any, add_to_dw: bool,
    addend: Any, relu: bool, first: int, last: int, scratch: Any,
    image_rows: Any, result_rows: Any, inputs: Any, outputs: Any, dw_rows: Any,
) -> float:  # fmt: skip
    """Do tiles `first` to `last` of the level that `axes` starts with. The result is zero if all were finite."""
    offer(mailbox)
    image_axis, result_axis = axes, part(axes, _FIELDS)
    weights_axis, dw_axis = part(axes, 2 * _FIELDS), part(axes, 3 * _FIELDS)
    deeper, nothing = part(axes, 4 * _FIELDS), part(scratch, 0, 0)
    convolve, correlate = len(weights) > 0, len(dw) > 0
    poison = 0.0
    if convolve:
        _expand_filter(weights, scratch, weights_axis, 0, 1)
    chunks = -((first - last) // axes[_CHUNK])
    for chunk in range(chunks):
        start = first + (last - first) * chunk // chunks
        count = first + (last - first) * (chunk + 1) // chunks - start
        _expand_image(image, scratch, image_axis, start, count)
        if correlate:
            _expand_output(partner, scratch, result_axis, start, count)
        for point in range(POINTS):
            # The result takes the partner's place, once that has been used.
            u, z = _at(scratch, image_axis, point, True), _at(scratch, result_axis, point, True)
            w, dw_here = _at(scratch, weights_axis, point, convolve), _at(scratch, dw_axis, point, correlate)
            if len(deeper):
                _descend(  # a bare constant would give the recursive call a signature of its own
                    mailbox, deeper, u, z, z, w, dw_here, chunk > 0, nothing, np.bool_(False), np.intp(0),
                    count * deeper[_TILES], scratch, image_rows, result_rows, inputs, outputs, dw_rows,
                )  # fmt: skip
                continue
            u_rows, z_rows = part(image_rows, 0, count), part(result_rows, 0, count)
            if correlate:
                multiply(
                    z, outputs, z_rows, u, axes[_PITCH], 1, dw_here, dw_rows, len(inputs), nothing, chunk > 0, False
                )
            if convolve:
                pitch = panel_pitch(w, len(outputs))
                multiply(u, u_rows, inputs, w, pitch, len(inputs), z, z_rows, len(outputs), nothing, False, False)
        if convolve:
            poison += _contract_output(result, scratch, result_axis, start, count, addend, False, relu)
    if correlate:
        poison += _contract_flipped_filter(dw, scratch, dw_axis, 0, 1, nothing, add_to_dw, False)
    return poison


@primitive(lambda scratch, *_: scratch)
def _at(scratch: Any, axis: Any, point: Any, used: Any) -> Any:
    """A tensor's values at one point, or an empty array if it is not used."""
    return part(scratch, axis[_OFFSET] + point * axis[_PLANE], where(used, axis[_PLANE], 0))


def _sweep(
    lines: Any, scratch: Any, fields: Any, first: Any, count: Any, height: int, step: Callable[..., None]
) -> None:
    """Call `step(lines, points, index, line_lanes, point_lanes)` at each vector of some tiles, `height` lines each.

    `lines` has a tile's lines, each with whether it is inside the image, and `points` has the tile at each point.
    """
    axis, size = _Axis(*(fields[i] for i in range(_FIELDS))), lanes(lines)
    image = Variable(first // axis.tiles)
    tile = Variable(first - image.value * axis.tiles)
    whole = axis.run & -size
    with loop(count) as slab:
        top = tile.value * OUTPUTS - axis.pad
        corner = (image.value * axis.extent + top) * axis.run
        tile_lines = [(corner + i * axis.run, (top >= -i) & (top < axis.extent - i)) for i in range(height)]
        points = [axis.offset + point * axis.plane + slab * axis.pitch for point in range(POINTS)]
        with either(tile_lines[0][1] & tile_lines[-1][1]) as (interior, border):
            with interior, loop(whole, size) as index:
                step([(line, first.convert(True, types.boolean)) for line, _ in tile_lines], points, index, None, None)
            with border, loop(whole, size) as index:
                step(tile_lines, points, index, None, None)
        with when(whole < axis.run):
            step(tile_lines, points, whole, axis.run - whole, axis.pitch - whole)
        wraps = tile.value + 1 == axis.tiles
        image.value, tile.value = where(wraps, image.value + 1, image.value), where(wraps, 0, tile.value + 1)


def _apply(matrix: np.ndarray, vectors: Sequence[Any]) -> list[Any]:
    """The matrix times a column of vectors, with no work for its zeros and ones."""
    results = []
    for row in matrix:
        terms = [vector if factor == 1 else vector * float(factor) for factor, vector in zip(row, vectors) if factor]
        results.append(sum(terms[-2::-1], terms[-1]))
    return results


def _expansion(matrix: np.ndarray) -> Any:
    @primitive()
    def expand(source: Any, scratch: Any, axis: Any, first: Any, count: Any) -> None:
        def step(lines: Any, points: Any, index: Any, line_lanes: Any, point_lanes: Any) -> None:
            vectors = [Variable(splat(source, 0)) for _ in lines]
            for vector, (line, inside) in zip(vectors, lines):
                with when(inside):
                    vector.value = load(source, line + index, line_lanes)
            for point, vector in zip(points, _apply(matrix, [vector.value for vector in vectors])):
                store(scratch, point + index, vector, point_lanes)

        _sweep(source, scratch, axis, first, count, matrix.shape[1], step)

    return expand


def _contraction(matrix: np.ndarray) -> Any:
    @primitive(lambda target, *_: target.dtype)
    def contract(
        target: Any, scratch: Any, axis: Any, first: Any, count: Any, addend: Any, accumulate: Any, relu: Any
    ) -> Any:
        poison = Variable(splat(target, 0))

        def step(lines: Any, points: Any, index: Any, line_lanes: Any, _: Any) -> None:
            results = _apply(matrix, [load(scratch, point + index, line_lanes) for point in points])
            poison.value += sum(results[1:], results[0]) * 0
            for result, (line, inside) in zip(map(Variable, results), lines):
                with when(inside):
                    with when(addend.size > 0):
                        result.value += load(addend, index, line_lanes)
                    with when(accumulate):
                        result.value += load(target, line + index, line_lanes)
                    store(target, line + index, where(relu, maximum(result.value, 0), result.value), line_lanes)

        _sweep(target, scratch, axis, first, count, len(matrix), step)
        return total(poison.value)

    return contract


_expand_image, _expand_filter, _expand_output = map(_expansion, (_IMAGE, _FILTER, _OUTPUT))
_contract_output, _contract_flipped_filter = map(_contraction, (_OUTPUT.T, _FILTER.T[::-1]))
