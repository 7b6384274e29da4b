"""Rounds weights to a few bits so that a layer's result, rather than each weight, changes least.

Inputs are correlated, so the weights that are not yet rounded can make up for the error of those that are. This is the
method of GPTQ, in the form that needs one Cholesky factor and no inverse.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graphport.compression.calibration import Moments
from graphport.ir import Array

_DAMPING = 0.03  # of each input's variance, since other data will be correlated a little differently
_CHUNK = 64  # rows whose errors reach the later ones in one matrix product
_SHRINKINGS = (1.0, 0.9, 0.8, 0.7)  # of the full range, to try


@dataclass(frozen=True)
class Grid:
    """The numbers (q - zero) · scale for q from `low` to `high`. A scale serves `block` rows of one column."""

    scale: Array  # [groups, blocks, units]
    zero: Array
    low: int
    high: int
    block: int

    def by_row(self, rows: int) -> tuple[Array, Array]:
        blocks = np.arange(rows) // self.block
        return self.scale[:, blocks], self.zero[:, blocks]

    def nearest(self, matrices: Array) -> Array:
        scale, zero = self.by_row(matrices.shape[1])
        return np.clip(np.rint(matrices / scale) + zero, self.low, self.high)

    def values(self, levels: Array) -> Array:
        scale, zero = self.by_row(levels.shape[1])
        return (levels - zero) * scale


def symmetric_grid(matrices: Array, largest: int, least_scale: Array | float = 0.0) -> Grid:
    """A scale for each column."""
    scale = _positive(np.maximum(np.abs(matrices).max(1, keepdims=True) / largest, least_scale))
    return Grid(scale, np.zeros_like(scale), -largest, largest, block=matrices.shape[1])


def block_grid(matrices: Array, largest: int, block: int) -> Grid:
    """A scale and a zero point for each block of a column. Cutting off its extremes may serve the rest better."""
    starts = np.arange(0, matrices.shape[1], block)
    low = np.minimum(np.minimum.reduceat(matrices, starts, 1), 0)
    high = np.maximum(np.maximum.reduceat(matrices, starts, 1), 0)
    grids = []
    errors = []
    for shrinking in _SHRINKINGS:
        scale = _positive((high - low) * np.float32(shrinking / largest))
        grid = Grid(scale, np.rint(np.clip(-low * shrinking / scale, 0, largest)), 0, largest, block)
        grids.append(grid)
        errors.append(np.add.reduceat(np.square(grid.values(grid.nearest(matrices)) - matrices), starts, 1))
    best = np.argmin(errors, 0)
    scale = np.choose(best, [grid.scale for grid in grids])
    return Grid(scale, np.choose(best, [grid.zero for grid in grids]), 0, largest, block)


@dataclass(frozen=True)
class Rounded:
    levels: Array  # [groups, inputs, units]
    grid: Grid
    shift: Array  # what to add to each unit's bias
    error: float  # the mean square that rounding adds to the layer's result


def round_weights(matrices: Array, grid: Grid, moments: Moments, gains: Array | None, has_bias: bool) -> Rounded:
    """The layer's inputs are those of `moments` times `gains`. A bias takes up the mean of the error."""
    gains = np.ones(matrices.shape[1], np.float32) if gains is None else gains
    scale, zero = grid.by_row(matrices.shape[1])
    levels = np.empty_like(matrices)
    error = 0.0
    for block in moments.blocks:
        rows = slice(block.start, block.stop)
        second = moments.second(block, centered=has_bias) * np.outer(gains[rows], gains[rows])
        levels[:, rows] = _compensated(matrices[:, rows] / scale[:, rows], scale[:, rows], zero[:, rows], second, grid)
        lost = matrices[:, rows] - (levels[:, rows] - zero[:, rows]) * scale[:, rows]
        error += float(np.vdot(lost, second @ lost))

    units = matrices.shape[0] * matrices.shape[2]
    shift = np.zeros(units, np.float32)
    if has_bias:
        shift = ((moments.mean * gains)[:, None] @ (matrices - grid.values(levels))).reshape(units)
    return Rounded(levels.astype(np.int8), grid, shift, max(error, 0) / units)


def _compensated(steps: Array, scale: Array, zero: Array, second: Array, grid: Grid) -> Array:
    """`steps` are the weights in units of their scales. The strongest inputs go first, while most can still help."""
    order = np.argsort(-np.einsum("gii->i", second), kind="stable")
    feedback = _feedback(second.take(order, 1).take(order, 2))
    scale = scale.take(order, 1)  # which leaves each row contiguous, as indexing does not
    zero = zero.take(order, 1)
    wanted = steps.take(order, 1)
    levels = np.empty_like(wanted)
    lost = np.zeros_like(wanted)
    for start in range(0, len(order), _CHUNK):
        stop = min(start + _CHUNK, len(order))
        owed = feedback[:, start:stop, :start] @ lost[:, :start]
        for row in range(start, stop):
            debt = owed[:, row - start] + (feedback[:, row, None, start:row] @ lost[:, start:row])[:, 0]
            level = np.rint(wanted[:, row] + debt / scale[:, row] + zero[:, row]).clip(grid.low, grid.high)
            levels[:, row] = level
            lost[:, row] = (wanted[:, row] + zero[:, row] - level) * scale[:, row]
    return levels[:, np.argsort(order)]


def _feedback(second: Array) -> Array:
    """How much of each earlier row's error each row takes on: the unit lower triangle L of second = Lᵀ D L."""
    second = second.astype(np.float64)
    variances = np.einsum("gii->gi", second)  # a view
    np.maximum(variances, 0, out=variances)
    variances += _DAMPING * (variances + variances.mean(1, keepdims=True)) + 1e-30
    try:
        upper = np.linalg.cholesky(second[:, ::-1, ::-1])[:, ::-1, ::-1]
    except np.linalg.LinAlgError:  # inputs that hardly vary leave only rounding noise as their covariance
        return np.zeros(second.shape, np.float32)
    unit_upper = upper / np.einsum("gii->gi", upper)[:, None, :]
    return np.ascontiguousarray(unit_upper.swapaxes(1, 2), np.float32)


def _positive(scale: Array) -> Array:
    """Any scale serves a column of zeros."""
    return np.where(scale >= np.finfo(np.float32).tiny, scale, 1).astype(np.float32)
