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

from graphport.runtime.kernels import memory, threads
from graphport.runtime.kernels.compiler import Variable, compiled, loop, primitive, when
from graphport.runtime.kernels.matmul import FLOPS_PER_NANOSECOND, multiply, offsets, pack, panel_pitch
from graphport.runtime.kernels.vector import lanes, load, maximum, part, splat, store, total, where

TAPS, OUTPUTS, POINTS = 3, 4, 6
FINITE_POINTS = (0, 0.625, -0.625, 1.5, -1.5)  # and infinity; these round several times less than 0, ±1, ±2
CHUNK_TILES = 48  # the fewest tiles that share one expansion of the weights
CHUNK_BYTES = 1 << 14  # more are taken while their channels fit in this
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
    tiles = shape[0] * math.prod(-(-size // OUTPUTS) for size in shape[1:])
    transforms = tiles * (inputs + outputs) + -(-tiles // CHUNK_TILES) * inputs * outputs
    return POINTS ** (len(shape) - 1) * (tiles * inputs * outputs + TRANSFORM_COST * transforms)


def forward(
    x: np.ndarray, w: np.ndarray, bias: np.ndarray | None, relu: bool, pads: Sequence[int], shape: tuple[int, ...]
) -> np.ndarray | None:
    """The convolution, given the pads before each axis; None if it is not finite.

    The method spreads a NaN or an infinity over a whole tile, so then the caller has to convolve directly.
    """
    y = memory.empty(shape, x.dtype)
    finite, _ = _convolve(x, _packed(w, backward=False), y, None, bias, relu, tuple(pads))
    return y if finite else None


def backward(
    x: np.ndarray, w: np.ndarray, g: np.ndarray, pads: Sequence[int], want_dx: bool, want_dw: bool
) -> tuple[np.ndarray | None, np.ndarray | None] | None:
    """The gradients of x and w; None if they are not finite."""
    dx = memory.empty(x.shape, x.dtype) if want_dx else None
    weights = _packed(w, backward=True) if want_dx else None
    finite, dw = _convolve(g, weights, dx, x if want_dw else None, None, False, tuple(TAPS - 1 - pad for pad in pads))
    return (dx, dw.reshape(w.shape) if want_dw else None) if finite else None


def _convolve(
    image: np.ndarray, weights: np.ndarray | None, result: np.ndarray | None, partner: np.ndarray | None,
    bias: np.ndarray | None, relu: bool, pads: tuple[int, ...],
) -> tuple[bool, np.ndarray]:  # fmt: skip
    """Convolve the image into the result, and correlate it with a partner of the result's shape. Either may be None."""
    like = partner if result is None else result
    assert like is not None
    nothing = np.empty(0, image.dtype)
    arrays = [nothing if array is None else memory.flat(array) for array in (image, partner, result, weights)]
    axes, tables, workspace, slabs = _plan(image.shape, like.shape, pads, image.dtype, partner is not None)
    inputs, outputs = image.shape[-1], like.shape[-1]
    addend = nothing if bias is None else np.tile(bias.ravel(), math.prod(like.shape[2:-1]))

    def some_slabs(start: int, stop: int) -> tuple[float, np.ndarray]:
        dw = nothing if partner is None else memory.empty(TAPS ** len(pads) * inputs * outputs, image.dtype)
        scratch = memory.empty(workspace, image.dtype)
        return _descend(axes, *arrays, dw, False, addend, relu, start, stop, scratch, *tables), dw

    products = (result is not None) + (partner is not None)
    nanoseconds = 2 * products * cost(like.shape[:-1], inputs, outputs) / FLOPS_PER_NANOSECOND
    (poison, dw), *others = threads.split(some_slabs, slabs, nanoseconds)
    for more_poison, more_dw in others:
        poison += more_poison
        dw += more_dw
    return poison == 0, dw


def _whole(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _packed(w: np.ndarray, *, backward: bool) -> np.ndarray:
    """Each tap's matrix in panels. For the backward pass the taps are flipped and the matrices transposed."""
    taps, (inputs, outputs) = math.prod(w.shape[:-2]), w.shape[-2:]
    geometry = (1, outputs, outputs, inputs) if backward else (outputs, 1, inputs, outputs)
    depth, width = geometry[2:]
    padded = _whole(width, panel_pitch(w, width))
    panels = (memory.empty if padded == width else memory.zeros)((taps, depth * padded), w.dtype)
    matrices = memory.flat(w).reshape(taps, -1)
    for matrix, target in zip(matrices[::-1] if backward else matrices, panels):
        pack(matrix, *geometry, target)
    return panels


@lru_cache(maxsize=256)
def _plan(
    image: tuple[int, ...], result: tuple[int, ...], pads: tuple[int, ...], dtype: np.dtype, correlate: bool
) -> tuple[np.ndarray, tuple[np.ndarray, ...], int, int]:
    """The axes of every level, the matrix products' tables, the workspace's size, and the tiles at the top level."""
    inputs, outputs, rank = image[-1], result[-1], len(pads)
    tiles = [-(-size // OUTPUTS) for size in result[1:-1]]
    wanted = max(CHUNK_TILES, CHUNK_BYTES // 4 // (inputs + outputs))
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
            plane = (_whole(copies * pitch, vector) // vector | 1) * vector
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
    axes: Any, image: Any, partner: Any, result: Any, weights: Any, dw: Any, add_to_dw: bool,
    addend: Any, relu: bool, first: int, last: int, scratch: Any,
    image_rows: Any, result_rows: Any, inputs: Any, outputs: Any, dw_rows: Any,
) -> float:  # fmt: skip
    """Do tiles `first` to `last` of the level that `axes` starts with. The result is zero if all were finite."""
    image_axis, result_axis, weights_axis, dw_axis = (
        axes,
        part(axes, _FIELDS),
        part(axes, 2 * _FIELDS),
        part(axes, 3 * _FIELDS),
    )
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
                    deeper, u, z, z, w, dw_here, chunk > 0, nothing, np.bool_(False), np.intp(0), count * deeper[_TILES], scratch,
                    image_rows, result_rows, inputs, outputs, dw_rows,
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
    image = Variable(first.new(first.type, first.builder.sdiv(first.code, axis.tiles.code)))
    tile = Variable(first - image.value * axis.tiles)
    whole = axis.run & -size
    with loop(count) as slab:
        top = tile.value * OUTPUTS - axis.pad
        rows = [top + i for i in range(height)]
        tile_lines = [((image.value * axis.extent + row) * axis.run, (row >= 0) & (row < axis.extent)) for row in rows]
        points = [axis.offset + point * axis.plane + slab * axis.pitch for point in range(POINTS)]
        with loop(whole, size) as index:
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
