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
from graphport.runtime.kernels.matmul import FLOPS_PER_NANOSECOND, multiply, offsets, pack, panel_pitch
from graphport.runtime.kernels.vector import lanes, load, maximum, part, splat, store, total, where

TAPS = 3
OUTPUTS = 4
POINTS = 6
FINITE_POINTS = (0, 0.625, -0.625, 1.5, -1.5)  # and infinity; these round several times less than 0, ±1, ±2
CHUNK_TILES = 64  # the fewest tiles that share one expansion of the weights
CHUNK_ELEMENTS = 1 << 12  # more are taken while their channels come to fewer than this
FEW_TILES = 64  # up to this many, the weights are cut into blocks ...
BLOCK_CHANNELS = 128  # ... of about this many channels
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
_, _TILES, _, _RUN, _PITCH, _PLANE, _OFFSET, _CHUNK = range(_FIELDS)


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
    inputs, outputs = w.shape[-2:]
    return _run(x, w, (0, inputs * outputs, outputs, 1), tuple(pads), y.shape, y, bias=bias, relu=relu)


def backward(
    x: np.ndarray, w: np.ndarray, g: np.ndarray, pads: Sequence[int], dx: np.ndarray | None, dw: np.ndarray | None
) -> bool:
    """Fill the gradients that are not None, and say whether they are finite."""
    inputs, outputs = w.shape[-2:]
    flipped = w.size - inputs * outputs, -inputs * outputs, 1, outputs
    return _run(g, w, flipped, tuple(TAPS - 1 - pad for pad in pads), x.shape, dx, None if dw is None else x, dw)


def _run(
    image: np.ndarray, w: np.ndarray, w_steps: tuple[int, ...], pads: tuple[int, ...], shape: tuple[int, ...],
    result: np.ndarray | None, partner: np.ndarray | None = None, dw: np.ndarray | None = None,
    bias: np.ndarray | None = None, relu: bool = False,
) -> bool:  # fmt: skip
    """Convolve an image into a result, and correlate it with a partner of the result's shape into dw; or do just one.

    `w_steps` has the offset in w of the first tap, and the steps to the next tap, input channel and output channel.
    """
    dtype = image.dtype
    nothing = np.empty(0, image.dtype)
    plan = _plan(image.shape, shape, pads, dtype, result is not None, dw is not None)
    inputs, outputs = plan.block
    blocks = shape[-1] // outputs
    target = nothing if result is None else memory.flat(result) if blocks == 1 else memory.empty(result.size, dtype)
    addend = nothing if bias is None else bias.reshape(blocks, 1, outputs).repeat(math.prod(shape[2:-1]), 1).ravel()
    arrays = _in_blocks(image, inputs), nothing if partner is None else _in_blocks(partner, outputs), target
    shares = [nothing if dw is None else memory.flat(dw)]

    def call(first_block: int, last_block: int, first_tile: int, last_tile: int) -> tuple[Any, ...]:
        if first_tile:
            shares.append(memory.empty(shares[0].size, dtype))
        ranges = image.shape[-1] // inputs, blocks, first_block, last_block, first_tile, last_tile
        scratch = memory.workspace(plan.workspace, dtype)
        return plan.axes, *arrays, memory.flat(w), w_steps, shares[-1], addend, relu, ranges, scratch, *plan.tables

    if blocks % threads.count() == 0 or blocks > plan.slabs:
        poisons = fork(_each_block, lambda start, stop: call(start, stop, 0, plan.slabs), blocks, plan.nanoseconds)
    else:
        poisons = fork(_each_block, lambda start, stop: call(0, blocks, start, stop), plan.slabs, plan.nanoseconds)
    for share in shares[1:]:
        shares[0] += share
    if result is not None and blocks > 1:
        result.reshape(-1, blocks, outputs)[...] = target.reshape(blocks, -1, outputs).swapaxes(0, 1)
    return sum(poisons) == 0


def _in_blocks(array: np.ndarray, channels: int) -> np.ndarray:
    """The whole of each block of channels, one after another."""
    return memory.flat(array.reshape(-1, array.shape[-1] // channels, channels).swapaxes(0, 1))


def _tiles(shape: Sequence[int]) -> int:
    return shape[0] * math.prod(-(-size // OUTPUTS) for size in shape[1:])


def _whole(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class _Plan(NamedTuple):
    block: tuple[int, int]  # the input and output channels that are taken at a time
    axes: np.ndarray  # four `_Axis` for each level
    tables: tuple[np.ndarray, ...]  # for the matrix products
    workspace: int
    slabs: int  # tiles at the top level
    nanoseconds: float


def _block(tiles: int, inputs: int, outputs: int) -> tuple[int, int]:
    """With few tiles the weights are most of the data, so they are taken in equal blocks that stay in the cache."""

    def divisor(channels: int, most: int) -> int:
        return next((size for size in range(most, most // 2, -16) if channels % size == 0), channels)

    if tiles > FEW_TILES:
        return inputs, outputs
    return divisor(inputs, BLOCK_CHANNELS), divisor(outputs, BLOCK_CHANNELS // (2 if tiles <= FEW_TILES // 2 else 1))


@lru_cache(maxsize=256)
def _plan(
    image: tuple[int, ...],
    result: tuple[int, ...],
    pads: tuple[int, ...],
    dtype: np.dtype,
    convolve: bool,
    correlate: bool,
) -> _Plan:
    nanoseconds = 2 * (convolve + correlate) * cost(result[:-1], image[-1], result[-1]) / FLOPS_PER_NANOSECOND
    inputs, outputs = _block(_tiles(result[:-1]), image[-1], result[-1])
    rank = len(pads)
    image = (*image[:-1], inputs)
    result = (*result[:-1], outputs)
    tiles = [-(-size // OUTPUTS) for size in result[1:-1]]
    wanted = max(CHUNK_TILES, CHUNK_ELEMENTS // (inputs + outputs), min(inputs, outputs) // 2)
    vector = lanes(dtype)
    packed = inputs * _whole(outputs, panel_pitch(dtype, outputs)) * convolve
    axes: list[_Axis] = []
    # The workspace starts with a block's packed weights and its dw.
    size = _whole(TAPS**rank * (packed + inputs * outputs * correlate), vector)
    slabs = result[0]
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
    return _Plan((inputs, outputs), np.array(axes, np.intp).ravel(), tables, size, result[0] * tiles[0], nanoseconds)


@compiled
def _each_block(
    mailbox: Any, axes: Any, image: Any, partner: Any, result: Any, w: Any, w_steps: Any, dw: Any,
    addend: Any, relu: bool, ranges: Any, scratch: Any,
    image_rows: Any, result_rows: Any, inputs: Any, outputs: Any, dw_rows: Any,
) -> float:  # fmt: skip
    """Pack each block of the weights, descend with it, and put its gradient in place."""
    offer(mailbox)
    first_tap, tap_step, row_step, column_step = w_steps
    depths, widths, first_block, last_block, first_tile, last_tile = ranges
    depth = len(inputs)
    width = len(outputs)
    taps = len(w) // (depths * depth * widths * width)
    weights = part(scratch, 0, TAPS * axes[2 * _FIELDS + _RUN])
    dw_block = part(scratch, len(weights), TAPS * axes[3 * _FIELDS + _RUN])
    if width % panel_pitch(w, width):  # so that no time is lost on denormal rubbish in the last panel
        for i in range(0, len(weights), lanes(w)):
            store(weights, i, 0)
    poison = 0.0
    for j in range(first_block, last_block):
        for k in range(depths):
            corner = first_tap + k * depth * row_step + j * width * column_step
            for tap in range(taps if len(result) else 0):
                pack(part(w, corner + tap * tap_step), row_step, column_step, depth, width, _nth(weights, tap, taps))
            poison += _descend(
                axes, _nth(image, k, depths), _nth(partner, j, widths), _nth(result, j, widths), weights, dw_block,
                False, k > 0, _nth(addend, j, widths) if k == 0 else part(addend, 0, 0), relu and k == depths - 1,
                first_tile, last_tile, scratch, image_rows, result_rows, inputs, outputs, dw_rows,
            )  # fmt: skip
            for tap in range(taps if len(dw) else 0):
                for row in range(width):
                    source = (tap * width + row) * depth
                    target = (((tap * widths + j) * width + row) * depths + k) * depth
                    for i in range(0, depth, lanes(w)):
                        store(dw, target + i, load(dw_block, source + i, depth - i), depth - i)
    return poison


@primitive(lambda array, *_: array)
def _nth(array: Any, index: Any, parts: Any) -> Any:
    return part(array, array.size // parts * index, array.size // parts)


@compiled
def _descend(
    axes: Any, image: Any, partner: Any, result: Any, weights: Any, dw: Any, add_to_dw: bool,
    add_to_result: bool, addend: Any, relu: bool, first: int, last: int, scratch: Any,
    image_rows: Any, result_rows: Any, inputs: Any, outputs: Any, dw_rows: Any,
) -> float:  # fmt: skip
    """Do tiles `first` to `last` of the level that `axes` starts with. The result is zero if all were finite."""
    image_axis = axes
    result_axis = part(axes, _FIELDS)
    weights_axis = part(axes, 2 * _FIELDS)
    dw_axis = part(axes, 3 * _FIELDS)
    deeper = part(axes, 4 * _FIELDS)
    nothing = part(scratch, 0, 0)
    convolve = len(weights) > 0
    correlate = len(dw) > 0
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
            u = _at(scratch, image_axis, point, True)
            z = _at(scratch, result_axis, point, True)
            w = _at(scratch, weights_axis, point, convolve)
            dw_here = _at(scratch, dw_axis, point, correlate)
            if len(deeper):
                # Bare constants would give the call a signature of its own
                no = np.bool_(False)
                zero = np.intp(0)
                _descend(
                    deeper, u, z, z, w, dw_here, chunk > 0, no, nothing, no, zero, count * deeper[_TILES], scratch,
                    image_rows, result_rows, inputs, outputs, dw_rows,
                )  # fmt: skip
                continue
            u_rows = part(image_rows, 0, count)
            z_rows = part(result_rows, 0, count)
            if correlate:
                multiply(
                    z, outputs, z_rows, u, axes[_PITCH], 1, dw_here, dw_rows, len(inputs), nothing, chunk > 0, False
                )
            if convolve:
                pitch = panel_pitch(w, len(outputs))
                multiply(u, u_rows, inputs, w, pitch, len(inputs), z, z_rows, len(outputs), nothing, False, False)
        if convolve:
            poison += _contract_output(result, scratch, result_axis, start, count, addend, add_to_result, relu)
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
    axis = _Axis(*(fields[i] for i in range(_FIELDS)))
    size = lanes(lines)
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
