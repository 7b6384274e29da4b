"""A tile of a product, summed in registers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from graphport.runtime.kernels.compiler import Memory, Operand, Register, Scalar, Variable, loop
from graphport.runtime.kernels.forward.routines import CACHE_LINE, LANES, Both, Rows
from graphport.runtime.kernels.vector import add_product, load, part, prefetch, splat

PANEL = 2 * LANES  # the columns of the right operand that lie together

Step = Callable[[int], None]  # emits the work on one row of a tile


class Patches(NamedTuple):
    """Left operands, one below the other. From a row's start, its terms lie in a run at each tap."""

    rows: Rows
    taps: Both
    run: Both
    is_far: Both = False  # from the core, so that it pays to ask for rows early

    @classmethod
    def of(cls, matrices: np.ndarray, is_far: bool = False) -> "Patches":
        return cls(Rows.of(matrices), np.zeros(1, np.intp), matrices.shape[-1], is_far)

    @property
    def depth(self) -> Both:
        return self.taps.size * self.run


class Ahead(NamedTuple):
    """Fetches the next block of weights from memory, at a pace that takes as long as the work on this one."""

    weights: Memory
    at: Variable
    pace: Scalar  # elements for each row of a panel that is read

    def step(self, most: int) -> None:
        for offset in range(0, most, CACHE_LINE):
            prefetch(self.weights, self.at.value + offset, level=2)
        self.at.value += self.pace


class Sums:
    """`rows` holds the vectors of each row. A tile that is not `tall` may be the only one to read its panel."""

    def __init__(self, panel: Memory, height: int, vectors: int, ahead: Ahead, tall: bool) -> None:
        self.rows = [[Variable(splat(panel, 0)) for _ in range(vectors)] for _ in range(height)]
        self._panel = panel
        self._ahead = ahead
        self._most_ahead = 1 if tall else PANEL

    def across(self, array: Memory, start: Operand) -> list[Register]:
        """A vector for each column of the tile."""
        return [load(array, start + column * LANES) for column in range(len(self.rows[0]))]

    def weights(self, panel_row: Operand) -> list[Register]:
        self._ahead.step(self._most_ahead)
        return self.across(self._panel, panel_row * PANEL)

    def term(self, factor: Callable[[int], Register], panel_row: Operand) -> Step:
        """Adding each row's factor times a row of the panel."""
        weights = self.weights(panel_row)

        def add(row: int) -> None:
            own = factor(row)
            for variable, weight in zip(self.rows[row], weights):
                add_product(variable, own, weight)

        return add

    def for_each_row(self, step: Step) -> None:
        for row in range(len(self.rows)):
            step(row)


def add_up(sums: Sums, a: Patches, rows: Sequence[Scalar], bias: Memory) -> None:
    """The plain way, which reads these rows of the left operand where they lie."""
    for variables in sums.rows:
        for variable, vector in zip(variables, sums.across(bias, 0)):
            variable.value = vector
    data, starts = a.rows
    inputs = [part(data, starts[row]) for row in rows]
    with loop(a.taps.size) as tap:
        offset = a.taps[tap]
        with loop(a.run) as term:
            step = sums.term(lambda row: splat(data, inputs[row][offset + term]), tap * a.run + term)
            sums.for_each_row(step)
