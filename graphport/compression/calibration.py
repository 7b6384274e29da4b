"""Runs a model on examples, and keeps what quantization needs to know of its inner tensors."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphport import progress
from graphport.compression.examples import Batch
from graphport.compression.layers import Layer, sample_positions
from graphport.compression.ranges import Range
from graphport.ir import Array, Graph, values
from graphport.runtime.session import Session

_SAMPLED_NUMBERS = 1 << 19  # of each tensor
_FEWEST_POSITIONS = 512
_ROWS = 4096  # of each layer's input
_WIDEST_BLOCK = 1536  # inputs whose correlations are kept together; time grows with the cube of this


@dataclass
class Spread:
    """The finite values that a tensor took."""

    low: Array  # by channel
    high: Array
    samples: Array  # [positions, channels]
    peaks: Array  # the largest magnitude in each example
    size: float  # elements in a batch

    @property
    def reach(self) -> Array:
        """By channel, the largest magnitude."""
        return np.maximum(self.high, -self.low)

    @property
    def extent(self) -> Range:
        return Range(float(self.low.min(initial=0)), float(self.high.max(initial=0)))

    @property
    def volatility(self) -> float:
        """How far the strongest example goes beyond a usual one."""
        usual = float(np.median(self.peaks))
        return float(self.peaks.max()) / usual if usual else 1.0

    def without(self, channels: Array) -> Spread:
        """As if these channels held zeros."""
        kept = np.ones(len(self.low), np.float32)
        kept[channels] = 0
        return replace(self, low=self.low * kept, high=self.high * kept, samples=self.samples * kept)

    def pooled(self) -> Spread:
        """As if there were one channel."""
        low = self.low.min(keepdims=True)
        return replace(self, low=low, high=self.high.max(keepdims=True), samples=self.samples.reshape(-1, 1))


class Moments:
    """Sums over rows of a layer's input, from which its mean and covariance follow."""

    def __init__(self) -> None:
        self.blocks: list[range] = []  # of the inputs
        self._count = 0
        self._total: Array = np.zeros((), np.float32)  # [groups, inputs]
        self._products: dict[range, Array] = {}  # for each block, [groups, block, block]
        self._pending: list[Array] = []  # rows that are not in the products yet

    def add(self, rows: Array) -> None:
        """[groups, rows, inputs]. They wait to fill a square, since a product of a few rows is mostly copying."""
        self.blocks = _blocks(rows.shape[2])
        self._count += rows.shape[1]
        self._total = self._total + rows.sum(1)
        self._pending.append(rows)
        if sum(each.shape[1] for each in self._pending) >= len(self.blocks[0]):
            self._multiply_pending()

    def _multiply_pending(self) -> None:
        if not self._pending:
            return
        for block in self.blocks:
            part = np.concatenate([rows[:, :, block.start : block.stop] for rows in self._pending], 1)
            product = part.swapaxes(1, 2) @ part
            product += self._products.get(block, 0)
            self._products[block] = product
        self._pending.clear()

    @property
    def mean(self) -> Array:
        return self._total / max(self._count, 1)

    def second(self, block: range, *, centered: bool) -> Array:
        self._multiply_pending()
        moments = self._products[block] / max(self._count, 1)
        if not centered:
            return moments
        mean = self.mean[:, block.start : block.stop]
        return moments - mean[:, :, None] * mean[:, None, :]


@dataclass
class Calibration:
    spreads: dict[str, Spread]  # by tensor
    moments: dict[str, Moments]  # by layer


def calibrate(
    graph: Graph, batches: Sequence[Batch], channel_axes: Mapping[str, int], layers: Collection[Layer] = ()
) -> Calibration:
    """The spreads of the tensors in `channel_axes`, and the moments of the layers' inputs."""
    rng = np.random.default_rng(0)
    parts: dict[str, list[Spread]] = {name: [] for name in channel_axes}
    readers = {_view(layer): layer for layer in layers}
    moments = {view: Moments() for view in readers}
    for tensors in inner_tensors(graph, {*channel_axes, *(layer.input for layer in layers)}, batches):
        finite = {name: _finite(x) for name, x in tensors.items()}
        for name, axis in channel_axes.items():
            parts[name].append(_spread(finite[name], axis, len(batches), rng))
        for view, layer in readers.items():
            moments[view].add(layer.sample_rows(finite[layer.input], math.ceil(_ROWS / len(batches)), rng))
    spreads = {name: _joined(spreads) for name, spreads in parts.items()}
    return Calibration(spreads, {layer.name: moments[_view(layer)] for layer in layers})


def inner_tensors(graph: Graph, names: Collection[str], batches: Sequence[Batch]) -> Iterator[dict[str, Array]]:
    """These tensors of the main graph, for each batch in turn."""
    if not names:
        return
    opened = graph.copy()
    main = opened.model.graph
    wanted = [value for value in values.values_in(main) if value.name in names]
    main.outputs.clear()
    main.outputs.extend(wanted)
    session = Session(opened, engine="onnxruntime")
    for batch in progress.track(batches, "Calibrating"):
        yield session.run(batch)


def _view(layer: Layer) -> str:
    """Layers with one view see the same rows, as attention's three projections do."""
    return f"{layer.name} {layer.input}" if layer.is_conv else layer.input


def _blocks(width: int) -> list[range]:
    size = math.ceil(width / math.ceil(width / _WIDEST_BLOCK))
    return [range(start, min(start + size, width)) for start in range(0, width, size)]


def _finite(x: Array) -> Array:
    return x if np.isfinite(x.sum()) else np.nan_to_num(x, posinf=0, neginf=0)


def _spread(x: Array, axis: int, batches: int, rng: np.random.Generator) -> Spread:
    x = np.atleast_2d(x)
    channels = x.shape[axis]
    others = tuple(other for other in range(x.ndim) if other != axis % x.ndim)
    positions = max(_SAMPLED_NUMBERS // max(channels, 1), _FEWEST_POSITIONS)
    samples = sample_positions(x, axis, math.ceil(positions / batches), rng)
    peaks = np.abs(x).max(tuple(range(1, x.ndim)), initial=0)
    return Spread(x.min(others, initial=0), x.max(others, initial=0), samples, peaks, x.size)


def _joined(parts: list[Spread]) -> Spread:
    if len({len(part.low) for part in parts}) > 1:  # the axis is not one of channels after all
        parts = [part.pooled() for part in parts]
    return Spread(
        low=np.min([part.low for part in parts], 0),
        high=np.max([part.high for part in parts], 0),
        samples=np.concatenate([part.samples for part in parts]),
        peaks=np.concatenate([part.peaks for part in parts]),
        size=float(np.mean([part.size for part in parts])),
    )
