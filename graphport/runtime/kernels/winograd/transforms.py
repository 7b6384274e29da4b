"""Along one axis: expanding lines into their values at Winograd's points, and contracting those into lines again.

`taps` is a tuple with a member for each. Its length is part of its type, so each count is compiled apart.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numba import types

from graphport.runtime.kernels.compiler import (
    Memory,
    Native,
    Scalar,
    Value,
    Variable,
    either,
    loop,
    primitive,
    when,
)
from graphport.runtime.kernels.toom_cook import Transforms, contracted, expanded, transforms
from graphport.runtime.kernels.vector import lanes, load, maximum, splat, store, total, where
from graphport.runtime.kernels.winograd.plan import FIELDS, OUTPUTS, Axis

Choice = Callable[[Transforms], np.ndarray]  # of a matrix, with a row for each point


class _Line(NamedTuple):
    start: Scalar
    is_inside: Scalar  # the image, rather than its padding


class _Place(NamedTuple):
    """One vector of one tile. The lanes are counted only for the ragged vector at the end of a line."""

    lines: Sequence[_Line]
    points: Sequence[Scalar]  # where the tile starts at each
    offset: Scalar  # from those starts
    line_lanes: Scalar | None = None
    point_lanes: Scalar | None = None


def _sweep(
    tensor: Memory, fields: Memory, first: Scalar, count: Scalar, matrix: np.ndarray, step: Callable[[_Place], None]
) -> None:
    """Emit `step` for each vector of `count` tiles, with a line for each of the matrix's columns."""
    point_count, height = matrix.shape
    axis = Axis(*(fields[i] for i in range(FIELDS)))
    size = lanes(tensor)
    image = Variable(first // axis.tiles)
    tile = Variable(first - image.value * axis.tiles)
    whole_vectors = axis.run & -size
    with loop(count) as slab:
        top = tile.value * OUTPUTS - axis.pad
        corner = (image.value * axis.extent + top) * axis.run
        lines = [_Line(corner + i * axis.run, (top >= -i) & (top < axis.extent - i)) for i in range(height)]
        inner_lines = [_Line(line.start, tensor.convert(True, types.boolean)) for line in lines]
        points = [axis.offset + point * axis.plane + slab * axis.pitch for point in range(point_count)]
        with either(lines[0].is_inside & lines[-1].is_inside) as (interior, border):
            with interior, loop(whole_vectors, size) as offset:
                step(_Place(inner_lines, points, offset))
            with border, loop(whole_vectors, size) as offset:
                step(_Place(lines, points, offset))
        with when(whole_vectors < axis.run):
            step(_Place(lines, points, whole_vectors, axis.run - whole_vectors, axis.pitch - whole_vectors))
        ends_image = tile.value + 1 == axis.tiles
        image.value = where(ends_image, image.value + 1, image.value)
        tile.value = where(ends_image, 0, tile.value + 1)


def _expansion(choose: Choice) -> Native:
    @primitive()
    def expand(taps: Value, source: Memory, scratch: Memory, axis: Memory, first: Scalar, count: Scalar) -> None:
        matrix = choose(transforms(OUTPUTS, len(taps.type)))

        def step(place: _Place) -> None:
            vectors = [Variable(splat(source, 0)) for _ in place.lines]
            for vector, line in zip(vectors, place.lines):
                with when(line.is_inside):
                    vector.value = load(source, line.start + place.offset, place.line_lanes)
            results = expanded(matrix, [vector.value for vector in vectors])
            for point, result in zip(place.points, results):
                store(scratch, point + place.offset, result, place.point_lanes)

        _sweep(source, axis, first, count, matrix, step)

    return expand


def _contraction(choose: Choice) -> Native:
    @primitive(lambda taps, target, *_: target.dtype)
    def contract(
        taps: Value, target: Memory, scratch: Memory, axis: Memory, first: Scalar, count: Scalar,
        bias: Memory, accumulate: Scalar, relu: Scalar,
    ) -> Scalar:  # fmt: skip
        """Returns 0 if all the results are finite, and else NaN."""
        matrix = choose(transforms(OUTPUTS, len(taps.type)))
        poison = Variable(splat(target, 0))

        def step(place: _Place) -> None:
            count = place.line_lanes
            results = contracted(matrix, [load(scratch, point + place.offset, count) for point in place.points])
            poison.value += sum(results[1:], start=results[0]) * 0
            for result, line in zip(map(Variable, results), place.lines):
                at = line.start + place.offset
                with when(line.is_inside):
                    with when(bias.size > 0):
                        result.value += load(bias, place.offset, count)
                    with when(accumulate):
                        result.value += load(target, at, count)
                    store(target, at, where(relu, maximum(result.value, 0), result.value), count)

        _sweep(target, axis, first, count, matrix, step)
        return total(poison.value)

    return contract


expand_image = _expansion(lambda matrices: matrices.image)
expand_filter = _expansion(lambda matrices: matrices.filter)
expand_output = _expansion(lambda matrices: matrices.output)
contract_output = _contraction(lambda matrices: matrices.output)
contract_flipped_filter = _contraction(lambda matrices: matrices.filter[:, ::-1])
