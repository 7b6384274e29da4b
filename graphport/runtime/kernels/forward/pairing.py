"""Winograd's inner product, which takes two terms in one multiplication and two additions:

    a₀b₀ + a₁b₁ = (a₀ + b₁)(a₁ + b₀) - a₀a₁ - b₀b₁

The last two sums belong to a row alone and to a column alone, so they cost little. AMD's cores add in two pipes while
they multiply in two others, and all four are busy if two terms of every three are paired. The first third of the terms
is paired with the last.

A sum of an input and a weight keeps the digits of both only if they are about equally large. So rows of inputs and
columns of weights are scaled to a root mean square of 1, and the result is scaled back.
"""

from collections.abc import Callable

import llvmlite.binding
import numpy as np

from graphport.runtime.kernels.compiler import VECTOR_REGISTERS, Memory, Operand, Register, Scalar, Variable, loop, when
from graphport.runtime.kernels.forward.routines import CACHE_LINE, LANES, for_vectors
from graphport.runtime.kernels.forward.tiles import Patches, Step, Sums
from graphport.runtime.kernels.vector import add_product, first_lane, load, near_root, part, splat, store, total

HAS_SPARE_ADDERS = llvmlite.binding.get_host_cpu_name().startswith("znver")

DEPTH = 1024  # the most terms in a row
HEADER = 2  # rows of a panel before its terms: each column's correction, and its size

# A balanced row holds its terms, then its correction and its size. The distance between rows is a constant, so that
# one register addresses a whole tile, and an odd number of cache lines, so that they spread over the cache.
PITCH = DEPTH + CACHE_LINE
_CORRECTION = PITCH - 2
_SIZE = PITCH - 1


def pays(depth: int, width: int) -> bool:
    """Whether the cycles that pairing saves on a row are well above those that it takes to balance the row."""
    saved = 0.4 * (depth // 3) * width / LANES
    spent = 25 + (2.5 * depth + width) / LANES
    return HAS_SPARE_ADDERS and saved > 2.5 * spent


def paired_weights(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The header and the reordered terms of each matrix, and the gains for the inputs that meet its rows.

    A gain takes over the size of its row, so that an input is as large as what it adds to the result.
    """
    count, depth, width = matrices.shape
    pairs = depth // 3
    gains = _root_mean_square(matrices, "skn,skn->sk", width)
    gains[:, :pairs:2] *= -1  # so that the products of inputs that are never negative cancel out
    terms = matrices * _reciprocal(gains)[:, :, None]
    sizes = _root_mean_square(terms, "skn,skn->sn", depth)
    terms *= _reciprocal(sizes)[:, None]

    first, alone, rest, second = np.split(terms, [pairs, 2 * pairs, depth - pairs], axis=1)
    rows = np.empty((count, HEADER + depth, width), np.float32)
    rows[:, 0] = -np.einsum("skn,skn->sn", first, second, dtype=np.float64)
    rows[:, 1] = sizes
    for place, third in enumerate([second, first, alone]):
        rows[:, HEADER + place : HEADER + 3 * pairs : 3] = third
    rows[:, HEADER + 3 * pairs :] = rest
    return rows, gains


def _root_mean_square(matrices: np.ndarray, along: str, count: int) -> np.ndarray:
    return np.sqrt(np.einsum(along, matrices, matrices, dtype=np.float64) / count).astype(np.float32)


def _reciprocal(sizes: np.ndarray) -> np.ndarray:
    """Zero for a size too small to have one, such as that of a pruned channel."""
    return np.divide(1, sizes, out=np.zeros_like(sizes), where=abs(sizes) > np.finfo(np.float32).tiny)


def balance(a: Patches, row_of: Callable[[Scalar], Scalar], count: Scalar, gains: Memory, tile: Memory) -> None:
    """Fill `count` rows of a tile. In two loops, so that no row waits for its own sums."""
    with loop(count) as index:
        row = part(tile, index * PITCH)
        _measure(_adjacent_terms(a, a.rows.starts[row_of(index)], row), gains, row)
    with loop(count) as index:
        row = part(tile, index * PITCH)
        size, scale = near_root(splat(row, row[_SIZE]))
        with loop(gains.size, LANES) as left:
            store(row, left, load(row, left) * scale)
        row[_CORRECTION] = row[_CORRECTION] * first_lane(scale) * first_lane(scale)
        row[_SIZE] = first_lane(size)


def _adjacent_terms(a: Patches, start: Scalar, room: Memory) -> Memory:
    terms = Variable(part(a.rows.data, start + a.taps[0]))
    with when(a.taps.size > 1):
        with loop(a.taps.size) as tap:
            source = part(a.rows.data, start + a.taps[tap])
            target = part(room, tap * a.run)
            for_vectors(a.run, lambda left, count: store(target, left, load(source, left, count)))
        terms.value = room
    return terms.value


def _measure(terms: Memory, gains: Memory, row: Memory) -> None:
    """Apply the gains, and note the mean square and the sum of the pairs' products. `terms` may be the row itself."""
    depth = gains.size
    pairs = depth // 3
    squares = Variable(splat(row, 0))
    products = Variable(splat(row, 0))

    def gained(left: Scalar, count: Scalar | None) -> Register:
        return load(terms, left, count) * load(gains, left, count)

    def add_pairs(left: Scalar, count: Scalar | None) -> None:
        products.value += gained(left, count) * gained(depth - pairs + left, count)

    def add_squares(left: Scalar, count: Scalar | None) -> None:
        vector = gained(left, count)
        squares.value += vector * vector
        store(row, left, vector)

    for_vectors(pairs, add_pairs)
    for_vectors(depth, add_squares)
    row[_SIZE] = total(squares.value) * (1 / row.convert(depth, row.type.dtype))
    row[_CORRECTION] = total(products.value)


def add_up(sums: Sums, tile: Memory, depth: Scalar, bias: Memory) -> None:
    """For a tile of balanced rows."""
    pairs = depth // 3
    height = len(sums.rows)

    def inputs(term: Operand) -> Callable[[int], Register]:
        column = part(tile, term)
        return lambda row: splat(column, column[row * PITCH])

    corrections = sums.weights(0)
    for row, variables in enumerate(sums.rows):
        for variable, correction in zip(variables, corrections):
            variable.value = correction - inputs(_CORRECTION)(row)

    with loop(pairs) as term:
        panel_row = HEADER + 3 * term
        add_pair = _pair(sums, inputs(term), inputs(depth - pairs + term), panel_row)
        if VECTOR_REGISTERS == 32:  # room to mix both kinds of term, which keeps the pipes evenly busy
            add_alone = sums.term(inputs(pairs + term), panel_row + 2)
            for row in range(height):
                add_pair(row)
                add_alone((row + height // 2) % height)
        else:
            sums.for_each_row(add_pair)
            sums.for_each_row(sums.term(inputs(pairs + term), panel_row + 2))
    with loop(depth - 3 * pairs) as term:
        sums.for_each_row(sums.term(inputs(2 * pairs + term), HEADER + 3 * pairs + term))

    columns = list(zip(sums.weights(1), sums.across(bias, 0)))
    for row, variables in enumerate(sums.rows):
        for variable, (size, addend) in zip(variables, columns):
            variable.value = variable.value * inputs(_SIZE)(row) * size + addend


def _pair(sums: Sums, first: Callable[[int], Register], second: Callable[[int], Register], panel_row: Scalar) -> Step:
    weights = list(zip(sums.weights(panel_row), sums.weights(panel_row + 1)))

    def add(row: int) -> None:
        a0 = first(row)
        a1 = second(row)
        for variable, (b1, b0) in zip(sums.rows[row], weights):
            add_product(variable, a0 + b1, a1 + b0)

    return add
