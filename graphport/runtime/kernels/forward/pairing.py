"""Winograd's inner product, which takes two terms in one multiplication and two additions:

    a₀b₀ + a₁b₁ = (a₀ + b₁)(a₁ + b₀) - a₀a₁ - b₀b₁

The last two sums belong to a row alone and to a column alone, so they cost little. AMD's cores add in two pipes while
they multiply in two others, and all four are busy if two terms of every three are paired. The first third of the terms
is paired with the last.

A sum of an input and a weight keeps the digits of both only if they are about equally large. So rows of inputs and
columns of weights are scaled to a root mean square of 1, and the result is scaled back.
"""

from collections.abc import Callable, Sequence

import llvmlite.binding
import numpy as np

from graphport.runtime.kernels.compiler import VECTOR_REGISTERS, Memory, Operand, Register, Scalar, Variable, loop, when
from graphport.runtime.kernels.forward.routines import CACHE_LINE, LANES, for_vectors
from graphport.runtime.kernels.forward.tiles import Patches, Step, Sums
from graphport.runtime.kernels.vector import add_product, load, near_root, part, splat, store, totals

HAS_SPARE_ADDERS = llvmlite.binding.get_host_cpu_name().startswith("znver")

DEPTH = 1024  # the most terms in a row
HEADER = 2  # rows of a panel before its terms: each column's correction, and its size

# The distance between a tile's rows is a constant, so that one register addresses them all, and an odd number of cache
# lines, so that they spread over the cache. The gaps after the first two hold each row's correction and size.
PITCH = DEPTH + CACHE_LINE
_CORRECTIONS = DEPTH
_SIZES = PITCH + DEPTH

_SAVED = 0.27 if VECTOR_REGISTERS == 32 else 0.115  # cycles for each pair and vector; few registers mean more loads


def pays(depth: int, width: int) -> bool:
    """Whether the cycles that pairing saves on a row are more than those that it takes to balance the row."""
    saved = _SAVED * (depth // 3) * width / LANES
    spent = 10 + (2.5 * depth + width) / LANES
    return HAS_SPARE_ADDERS and saved > spent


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


def balance(a: Patches, rows: Sequence[Scalar], gains: Memory, tile: Memory) -> None:
    """Fill a tile with these rows, times their gains and scaled."""
    depth = gains.size
    pairs = depth // 3
    sources = _adjacent_terms(a, rows, tile)
    squares = [Variable(splat(tile, 0)) for _ in rows]
    products = [Variable(splat(tile, 0)) for _ in rows]

    def add_pairs(first: Scalar, count: Scalar | None) -> None:
        second = depth - pairs + first
        first_gain = load(gains, first, count)
        second_gain = load(gains, second, count)
        for source, product in zip(sources, products):
            product.value += (load(source, first, count) * first_gain) * (load(source, second, count) * second_gain)

    def add_squares(left: Scalar, count: Scalar | None) -> None:
        gain = load(gains, left, count)
        for source, square in zip(sources, squares):
            gained = load(source, left, count) * gain
            square.value += gained * gained

    def rescale(left: Scalar, count: Scalar | None) -> None:
        gain = load(gains, left, count)
        for row, source in enumerate(sources):
            store(tile, row * PITCH + left, load(source, left, count) * gain * factors[row])

    for_vectors(pairs, add_pairs)
    for_vectors(depth, add_squares)
    sizes, scales = near_root(totals([square.value for square in squares]) * (1 / splat(tile, depth)))
    factors = [scales.shuffled([row] * LANES) for row in range(len(rows))]
    for_vectors(depth, rescale)
    store(tile, _CORRECTIONS, totals([product.value for product in products]) * scales * scales)
    store(tile, _SIZES, sizes)


def _adjacent_terms(a: Patches, rows: Sequence[Scalar], tile: Memory) -> list[Memory]:
    """Each row where it lies if it is one run, and otherwise a copy in the tile."""
    patches = [part(a.rows.data, a.rows.starts[row]) for row in rows]
    terms = [Variable(part(patch, a.taps[0])) for patch in patches]
    with when(a.taps.size > 1):
        with loop(a.taps.size) as tap:

            def copy(left: Scalar, count: Scalar | None) -> None:
                offset = a.taps[tap] + left
                for row, patch in enumerate(patches):
                    store(tile, row * PITCH + tap * a.run + left, load(patch, offset, count))

            for_vectors(a.run, copy)
        for row, variable in enumerate(terms):
            variable.value = part(tile, row * PITCH)
    return [variable.value for variable in terms]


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
            variable.value = correction - tile[_CORRECTIONS + row]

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
            variable.value = variable.value * tile[_SIZES + row] * size + addend


def _pair(sums: Sums, first: Callable[[int], Register], second: Callable[[int], Register], panel_row: Scalar) -> Step:
    weights = list(zip(sums.weights(panel_row), sums.weights(panel_row + 1)))

    def add(row: int) -> None:
        a0 = first(row)
        a1 = second(row)
        for variable, (b1, b0) in zip(sums.rows[row], weights):
            add_product(variable, a0 + b1, a1 + b0)

    return add
