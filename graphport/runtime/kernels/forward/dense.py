"""Layers that multiply matrices."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Self

import numpy as np

from graphport.runtime.kernels.forward import pointwise
from graphport.runtime.kernels.forward.layers import FLOAT, Layer, Stored, row_box
from graphport.runtime.kernels.forward.pairing import DEPTH
from graphport.runtime.kernels.forward.pieces import RESIDENT, Appetite, Box
from graphport.runtime.kernels.forward.product import TILE, Panels, multiply
from graphport.runtime.kernels.forward.routines import LANES, NO_ROWS, Ending, Rows
from graphport.runtime.kernels.forward.tape import Tape
from graphport.runtime.kernels.forward.tiles import PANEL, Patches
from graphport.runtime.kernels.matmul import Sizes
from graphport.runtime.kernels.memory import Pool

Arrangement = Callable[..., list[np.ndarray]]  # from a layer's weights to the matrices for each run of its terms

_BEYOND_CACHES = 8 << 20  # bytes
STREAMED_ROWS = 96  # with this many, the work on weights hides the time that they take to come from memory


@dataclass(frozen=True, eq=False, kw_only=True)
class Linear(Layer):
    """A layer whose kernel can add a bias and a tensor to its sums, and then clip them."""

    bias: np.ndarray | None = None
    residual: np.ndarray | None = None
    bounds: tuple[float, float] = field(default=(-math.inf, math.inf))

    @property
    def is_clipped(self) -> bool:
        return self.bounds != (-math.inf, math.inf)

    def biased(self, bias: np.ndarray) -> Self | None:
        """These three give None if it is too late for that."""
        if self.is_clipped:
            return None
        return replace(self, bias=bias if self.bias is None else self.bias + bias)

    def added_to(self, residual: Stored) -> Self | None:
        if self.is_clipped or self.residual is not None or not residual.has_rows:
            return None
        return replace(self, residual=residual.array)

    def clipped(self, low: float, high: float) -> Self | None:
        return None if self.is_clipped else replace(self, bounds=(low, high))

    def ending(self, box: Box) -> Ending:
        columns = box[-1]
        bias = no_bias(columns.stop - columns.start)
        if self.bias is not None:
            bias[:-LANES] = self.bias[columns]
        residual = NO_ROWS if self.residual is None else Rows.of(self.residual[box])
        return Ending(bias, residual, *self.bounds)


def no_bias(width: int) -> np.ndarray:
    return np.zeros(width + LANES, np.float32)


def runs_of(depth: int) -> list[slice]:
    """Even runs of terms that one call each can take."""
    count = math.ceil(depth / DEPTH)
    edges = [depth * run // count // LANES * LANES for run in range(count)]
    if any(stop - start > DEPTH for start, stop in pairwise([*edges, depth])):
        edges = list(range(0, depth, DEPTH))
    return [slice(start, stop) for start, stop in pairwise([*edges, depth])]


def by_run(matrices: np.ndarray) -> list[np.ndarray]:
    return [matrices[..., run, :] for run in runs_of(matrices.shape[-2])]


def panels_for(tape: Tape, weights: np.ndarray, arrange: Arrangement, *settings: Hashable) -> list[Panels]:
    """Those of each of `arrange(weights, *settings)`, made once."""
    return tape.layouts.of(weights, _laid_out, tape.layouts.pool, arrange, *settings)


def _laid_out(weights: np.ndarray, pool: Pool, arrange: Arrangement, *settings: Hashable) -> list[Panels]:
    return [Panels.of(matrices, pool) for matrices in arrange(weights, *settings)]


def sum_of_products(
    tape: Tape, factors: Sequence[tuple[Patches, Panels]], left: int, out: np.ndarray, ending: Ending, matrices: int = 1
) -> None:
    """Record a product as the sum over runs of its terms. `left` is the column of the weights at which `out` starts."""
    for index, (patches, panels) in enumerate(factors):
        own = ending
        if index > 0:
            own = own._replace(bias=no_bias(matrices * out.shape[-1]), residual=Rows.of(out))
        if index < len(factors) - 1:
            own = Ending(own.bias, own.residual)
        multiply(tape, patches, panels.from_column(left, patches.depth), out, own, matrices)


def with_weights(appetite: Appetite, weight_bytes: int, rows_per_product: int = 1) -> Appetite:
    """That of a layer whose source has this appetite. Threads share the columns unless each would pull the source."""
    total = appetite.weight_bytes + weight_bytes
    least_rows = STREAMED_ROWS if total > RESIDENT else TILE
    return replace(
        appetite,
        weight_bytes=total,
        least_rows=max(appetite.least_rows, least_rows * rows_per_product),
        column_granule=None if appetite.weight_bytes else PANEL,
    )


@dataclass(frozen=True, eq=False)
class Dense(Linear):
    """Each row times a constant matrix."""

    source: Layer
    weights: np.ndarray

    @property
    def shape(self) -> Sizes:
        return *self.source.shape[:-1], self.weights.shape[1]

    @property
    def appetite(self) -> Appetite:
        source = self.source.appetite
        granules = source.granules
        if granules[-1:] == (1,):
            granules = (*granules[:-1], TILE)
        own = replace(source, row_bytes=source.row_bytes + FLOAT * self.shape[-1], granules=granules)
        return with_weights(own, self.weights.nbytes)

    def write(self, tape: Tape, box: Box, out: np.ndarray) -> None:
        rows = self.source.read(tape, row_box(box, self.source))
        is_far = isinstance(self.source, Stored) and self.source.array.nbytes > _BEYOND_CACHES
        patches = [Patches.of(rows[..., run], is_far) for run in runs_of(rows.shape[-1])]
        panels = panels_for(tape, self.weights, by_run)
        sum_of_products(tape, list(zip(patches, panels)), box[-1].start, out, self.ending(box))


@dataclass(frozen=True, eq=False)
class Batched(Layer):
    """Each matrix of a stack times that of another, which changes from run to run."""

    source: Layer
    others: np.ndarray

    @property
    def shape(self) -> Sizes:
        return *self.source.shape[:-1], self.others.shape[-1]

    @property
    def appetite(self) -> Appetite:
        source = self.source.appetite
        height, width = self.shape[-2:]
        others_by_row = FLOAT * self.others.shape[-2] * width / height
        return replace(
            source,
            row_bytes=source.row_bytes + FLOAT * width + others_by_row,
            granules=(*source.granules[:-1], TILE),
            least_rows=max(source.least_rows, min(height, STREAMED_ROWS)),
            column_granule=None,
        )

    def write(self, tape: Tape, box: Box, out: np.ndarray) -> None:
        rows = self.source.read(tape, row_box(box, self.source))
        others = self.others[*box[:-2], :, box[-1]]
        runs = runs_of(rows.shape[-1])
        factors = []
        scratch = []  # held until the calls that read it are recorded
        for run in runs:
            scratch.append(_packed(tape, others[..., run, :]))
            panels = Panels(scratch[-1].ravel(), math.prod(scratch[-1].shape[-3:]))
            factors.append((Patches.of(rows[..., run]), panels))
        matrices = math.prod(out.shape[:-2])
        sum_of_products(tape, factors, 0, out, Ending(no_bias(matrices * out.shape[-1]), NO_ROWS), matrices)


def _packed(tape: Tape, matrices: np.ndarray) -> np.ndarray:
    *stack, depth, width = matrices.shape
    full, ragged = divmod(width, PANEL)
    panels = tape.scratch([*stack, full + bool(ragged), depth, PANEL])
    if full:
        columns = matrices[..., : full * PANEL].reshape((*stack, depth, full, PANEL), copy=False)
        pointwise.copy(tape, columns.swapaxes(-2, -3), panels[..., :full, :, :])
    if ragged:
        pointwise.fill(tape, 0, panels[..., full, :, :])
        pointwise.copy(tape, matrices[..., -ragged:], panels[..., full, :, :ragged])
    return panels
