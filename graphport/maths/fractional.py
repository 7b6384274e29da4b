"""Fractional pooling (Graham, 2014) of images, [batch, height, width, channels], and its gradients."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graphport.ir import Iteration, Tensor, arange, concat, constant, loop, op, stack, vector
from graphport.maths import pooling
from graphport.maths.resize import Taps


def pseudo_random_edges(size: Tensor, count: Tensor, draw: Tensor) -> Tensor:
    """The edges of `count` regions that are as even as can be, shifted by a uniform double."""
    ratio = size.astype(np.float64) / count.astype(np.float64)
    narrow = size / count
    # Beyond these shifts, the first region would be too wide, or the last too narrow.
    by_first = (narrow + 2).astype(np.float64) / ratio - 1
    by_last = (size + 1 - narrow).astype(np.float64) / ratio - (count - 1).astype(np.float64)
    shift = draw * op.Min(by_first, by_last)
    inner = op.Ceil(ratio * (arange(1, count).astype(np.float64) + shift)).astype(np.int64) - 1
    return vector(0, inner, size)


def random_edges(size: Tensor, count: Tensor, words: Tensor) -> Tensor:
    """The edges of narrow regions and ones that are 1 wider, shuffled by `count` random words."""
    widths = size / count + (arange(count) < size % count).astype(np.int64)

    def swap(i: Tensor, widths: Tensor) -> Iteration:
        pair = stack([i, i + words[i].astype(np.int64) % (count - i)])
        return None, [op.ScatterElements(widths, pair, widths[pair[::-1]])], []

    [widths] = loop(swap, [widths], trips=count - 1)
    return concat([constant([0]), op.CumSum(widths, 0)])


@dataclass(frozen=True)
class Regions:
    """Along one axis, the pixels of each region, as [regions, widest]. A narrower one repeats its last."""

    pixels: Tensor
    is_own: Tensor  # false for those repeats

    @classmethod
    def between(cls, edges: Tensor, size: Tensor, overlapping: bool) -> Regions:
        """If they overlap, the pixel after an edge belongs to both sides."""
        first = edges[:-1, None]
        last = op.Min(edges[1:, None] - int(not overlapping), size - 1)
        pixels = first + arange((last - first).max() + 1)
        return cls(op.Min(pixels, last), pixels <= last)

    @property
    def sums(self) -> Taps:
        return Taps(self.pixels, self.is_own)

    @property
    def widths(self) -> Tensor:
        return self.is_own.astype(np.int64).sum(1)


def max_pool(x: Tensor, rows: Regions, columns: Regions) -> Tensor:
    by_row = pooling.without_gaps(x)[:, rows.pixels].max(2)
    return by_row[:, :, columns.pixels].max(3)


def average_pool(x: Tensor, rows: Regions, columns: Regions) -> Tensor:
    return columns.sums.forward(rows.sums.forward(x, 1), 2) / _areas(rows, columns, x.dtype)


def max_pool_gradient(x: Tensor, g: Tensor, rows: Regions, columns: Regions) -> Tensor:
    """All of a region's gradient goes to its first maximum."""
    positions = rows.pixels[:, None, :, None] * x.dim(2) + columns.pixels[:, None]
    positions = op.Flatten(positions, axis=2)
    planes = x.moveaxis(3, 1)
    candidates = planes.reshape(planes.dims(0, 2), -1)[:, :, positions]
    best = op.ArgMax(candidates, axis=3)
    chosen = op.GatherElements(positions.expand(candidates.dims()), best, axis=3)
    return pooling.add_at_positions(planes, chosen, g.moveaxis(3, 1)).moveaxis(1, 3)


def average_pool_gradient(g: Tensor, height: Tensor, width: Tensor, rows: Regions, columns: Regions) -> Tensor:
    shares = g.astype(np.float64) / _areas(rows, columns, np.dtype(np.float64))
    return columns.sums.backward(rows.sums.backward(shares, 1, height), 2, width).astype(g.dtype)


def _areas(rows: Regions, columns: Regions, dtype: np.dtype) -> Tensor:
    return (rows.widths[:, None, None] * columns.widths[:, None]).astype(dtype)
