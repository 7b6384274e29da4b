"""The matrices of Winograd's convolution, which takes m + r - 1 products for m outputs of a filter with r taps."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphport.runtime.kernels.compiler import Register

# By the number of products, the points besides 0 and infinity, each with its negative. ±5/8 and ±3/2 round several
# times less than the usual ±1 and ±2.
POSITIVE_POINTS = {4: (1,), 6: (0.625, 1.5), 8: (0.5, 1, 2)}
_LONE_POINT = 0.5  # one more, for five products


class Transforms(NamedTuple):
    """What takes an image's lines, a filter's taps and an output's lines to their values at the points."""

    image: np.ndarray
    filter: np.ndarray
    output: np.ndarray


@functools.cache
def transforms(outputs: int, taps: int) -> Transforms:
    if taps == 1:
        return Transforms(np.eye(outputs), np.ones((outputs, 1)), np.eye(outputs))
    count = outputs + taps - 1
    pairs = [sign * point for point in POSITIVE_POINTS[count & ~1] for sign in (1, -1)]
    finite = [0, *pairs, *[_LONE_POINT] * (count % 2)]

    def evaluation(terms: int) -> np.ndarray:
        """Takes a polynomial's coefficients to its values. That at infinity is the leading coefficient."""
        return np.vstack([np.vander(finite, terms, increasing=True), np.eye(terms)[-1]])

    def vanishing_elsewhere(point: float) -> np.ndarray:
        """The coefficients of the polynomial that is zero at every other finite point."""
        coefficients = np.poly([other for other in finite if other != point])[::-1]
        return np.pad(coefficients, (0, count - len(coefficients)))

    image = np.array([vanishing_elsewhere(point) for point in (*finite, math.inf)])
    values_at_own_point = (image * evaluation(count)).sum(axis=1, keepdims=True)
    return Transforms(image, evaluation(taps) / values_at_own_point, evaluation(outputs))


def expanded(matrix: np.ndarray, lines: Sequence[Register]) -> list[Register]:
    """`matrix @ lines`, in a primitive. The rows of a point and its negative differ in signs alone, and share terms."""
    if len(matrix) == 1:
        return list(lines)
    at_zero, *paired, _ = matrix
    results = [_combined(at_zero, lines)]
    for positive, negative in zip(paired[::2], paired[1::2]):
        even = _combined((positive + negative) / 2, lines)
        odd = (positive - negative) / 2
        factor = float(odd[np.flatnonzero(odd)[-1]])
        rest = _combined(odd / factor, lines)
        results += [_combined([1, factor], [even, rest]), _combined([1, -factor], [even, rest])]
    return [*results, *(_combined(row, lines) for row in matrix[len(results) :])]


def contracted(matrix: np.ndarray, values: Sequence[Register]) -> list[Register]:
    """`matrix.T @ values`, in a primitive, through the sum and the difference of each pair of points."""
    if len(matrix) == 1:
        return list(values)
    unpaired = [0, *range(len(matrix) - 1 - len(matrix) % 2, len(matrix))]
    rows = [matrix[point] for point in unpaired]
    terms = [values[point] for point in unpaired]
    for positive in range(1, len(matrix) - 2, 2):
        negative = positive + 1
        rows += [(matrix[positive] + matrix[negative]) / 2, (matrix[positive] - matrix[negative]) / 2]
        terms += [values[positive] + values[negative], values[positive] - values[negative]]
    return [_combined(factors, terms) for factors in np.transpose(rows)]


def _combined(factors: Sequence[float] | np.ndarray, vectors: Sequence[Register]) -> Register:
    """A linear combination, with no work for zeros and ones."""
    terms = [(float(factor), vector) for factor, vector in zip(factors, vectors)]
    plain = [vector for factor, vector in terms if factor == 1]
    scaled = [vector * factor for factor, vector in terms if factor not in (0, 1)]
    first, *others = plain + scaled
    return sum(others, start=first)
