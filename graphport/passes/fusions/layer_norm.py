"""The spellings of layer normalization. Its telltale op is the square root of the variance."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphport.ir import Shape, Tensor, constant, dims, op
from graphport.passes.fusions.polynomials import equals, expanded, term
from graphport.passes.patterns import (
    Patterns,
    before,
    either_way,
    filling,
    is_private,
    made_by,
    numbers,
    op_of,
    parts_of,
    producer,
    producer_attributes,
    scalar,
    source_of,
)

extensions = Patterns()  # of a LayerNormalization that is already there


class _Mean(NamedTuple):
    of: Tensor
    axis: int  # the first of those that are averaged, counted from the end


@dataclass(frozen=True)
class Normalization:
    """A tensor whose mean and deviation have been found."""

    x: Tensor
    mean: Tensor
    deviation: Tensor
    axis: int
    epsilon: float

    def __call__(self, y: Tensor) -> Tensor | None:
        """The fused op, if `y` is (x - mean) / deviation · scale + bias, with or without the last two."""
        atoms = [self.x, self.mean, self.deviation]
        sizes = self.x.shape[self.axis :]
        found = expanded(y, atoms)
        parameters = {factor for monomial in found for factor, _ in monomial if factor not in atoms}
        biases = [factor for factor in parameters if term(factor) in found]
        scales = [factor for factor in parameters if factor not in biases]
        if len(biases) > 1 or len(scales) > 1 or y.shape != self.x.shape:
            return None
        if not all(_spans(parameter, sizes) for parameter in parameters):
            return None

        expected = {term(bias): 1.0 for bias in biases}
        expected[term(self.x, *scales, over=[self.deviation])] = 1.0
        expected[term(self.mean, *scales, over=[self.deviation])] = -1.0
        if not equals(found, expected):
            return None
        scales = scales or [_ones(self.x, self.axis)]
        operands = [parameter.reshape(_static(sizes)) for parameter in scales + biases]
        return op.LayerNormalization(self.x, *operands, axis=self.axis, epsilon=self.epsilon)


def suspect(deviation: Tensor, argument: Tensor) -> Normalization | None:
    for variance, addend in either_way(argument, "Add"):
        epsilon = scalar(addend)
        if epsilon is None:
            continue
        for x, mean in _moments(variance):
            mean = before(mean, "stop_gradient")  # the variance's slope along the mean is 0 anyway
            found = _as_mean(mean)
            if found is not None and found.of == x and variance.shape == mean.shape:
                return Normalization(x, mean, deviation, found.axis, epsilon)
    return None


def _moments(variance: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Guesses at x and its mean, from E[(x - mean)²], or from E[u²] - E[u]² where u is x or x - mean."""
    unclipped = [rest for rest, floor in either_way(variance, "Max") if scalar(floor) == 0]
    variance = unclipped[0] if unclipped else variance
    second_moment, *corrections = made_by(variance, "Sub") or [variance]
    squares = _as_mean(second_moment)
    if squares is None:
        return []
    u = _root(squares.of)
    if u is None:
        return [] if corrections else either_way(squares.of, "squaredsubtract")
    if not corrections:
        return either_way(u, "Sub")
    first_moment = _root(corrections[0])
    if first_moment is None or _as_mean(first_moment) != _Mean(u, squares.axis):
        return []
    return [*either_way(u, "Sub"), (u, first_moment)]


def _root(square: Tensor) -> Tensor | None:
    base, other = parts_of(square, 2, "Mul", "Pow")
    is_square = other == base if op_of(square) == "Mul" else scalar(other) == 2
    return base if is_square else None


def _as_mean(y: Tensor) -> _Mean | None:
    """If `y` averages a tensor's last axes, all of known sizes, and keeps them."""
    x, listed = parts_of(y, 2, "ReduceMean")
    axes = numbers(listed)
    if axes is None or not axes.size or not producer_attributes(y).get("keepdims", 1):
        return None
    first = -axes.size
    are_last = sorted(axes % x.rank - x.rank) == list(range(first, 0))
    return _Mean(x, first) if are_last and dims.static_size(x.shape[first:]) else None


def _static(sizes: Shape) -> list[int]:
    return [int(size) for size in sizes]


def _ones(x: Tensor, axis: int) -> Tensor:
    return constant(np.ones(_static(x.shape[axis:]), x.dtype))


def _spans(parameter: Tensor, sizes: Shape) -> bool:
    """Whether it has one number for each element that is normalized together."""
    shape = parameter.known_shape
    return shape is not None and shape == (1,) * (len(shape) - len(sizes)) + sizes


@extensions.on("Reshape")
def _rows_as_channels(y: Tensor, shifted: Tensor, shape: Tensor) -> Tensor | None:
    """Keras 2 makes each row a channel of one image, and gives that a batch norm with ones and zeros."""
    normal, zeros = parts_of(shifted, 2, "Add")
    image, scale, bias = parts_of(normal, 3, "LayerNormalization")
    x = source_of(image, "Reshape")
    if x is None or x.shape != y.shape or shifted.shape != image.shape:
        return None
    if filling(scale) != 1 or bias is not None or filling(zeros) != 0:
        return None
    attributes = producer_attributes(normal)
    row_size = dims.static_size(image.shape[attributes.get("axis", -1) :])
    for axis in range(-1, -x.rank - 1, -1):
        if dims.product(x.shape[axis:]) == row_size:
            return op.LayerNormalization(x, _ones(x, axis), **attributes | {"axis": axis})
    return None


@extensions.on("Mul", "Add")
def _scaled_or_shifted(y: Tensor, *_: Tensor) -> Tensor | None:
    op_type = producer(y).op_type
    for normal, parameter in either_way(y, op_type):
        x, scale, bias = parts_of(normal, 3, "LayerNormalization")
        if x is None or bias is not None or not is_private(normal) or y.shape != x.shape:
            continue
        attributes = producer_attributes(normal)
        sizes = x.shape[attributes.get("axis", -1) :]
        if not dims.is_static(sizes) or not _spans(parameter, sizes):
            continue
        if op_type == "Add":
            return op.LayerNormalization(x, scale, parameter.reshape(sizes), **attributes)
        if filling(scale) == 1:
            return op.LayerNormalization(x, parameter.reshape(sizes), **attributes)
    return None
