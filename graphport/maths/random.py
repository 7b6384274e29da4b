"""Sources of random numbers, and the distributions that are drawn from them."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from graphport.ir import Iteration, Tensor, any_of, constant, full, loop, op, stack, vector, where
from graphport.maths import philox, special
from graphport.maths.arithmetic import is_finite
from graphport.maths.axes import Size, index
from graphport.maths.checks import checked
from graphport.maths.sorting import search

Sizes = Tensor | Sequence[Size]

_SINGLE = np.dtype(np.float32)
_DOUBLE = np.dtype(np.float64)


@dataclass(frozen=True)
class Stateful:
    """The runtime's own generator. Without a seed, which must fit a float32, each process gets another stream."""

    seed: int | None = None

    @classmethod
    def of(cls, seed: int, seed2: int) -> Stateful:
        """From TensorFlow's two seeds, of which two zeros stand for none."""
        if seed == seed2 == 0:
            return cls()
        return cls(zlib.crc32(f"{seed} {seed2}".encode()) % 2**24)

    def uniform(self, shape: Sizes, dtype: np.dtype = _DOUBLE) -> Tensor:
        if dtype.itemsize >= 4:
            return op.RandomUniformLike(full(shape, 0, dtype), seed=self.seed)
        steps = 2 ** ml_dtypes.finfo(dtype).nmant  # rounding to the nearest could give 1
        return (op.Floor(self.uniform(shape) * steps) / steps).astype(dtype)

    def normal(self, shape: Sizes, dtype: np.dtype) -> Tensor:
        drawn = dtype if dtype.itemsize >= 4 else _DOUBLE
        return op.RandomNormalLike(full(shape, 0, drawn), seed=self.seed).astype(dtype)

    def bits(self, shape: Sizes, dtype: np.dtype) -> Tensor:
        """As uint64s, of which at least as many bits as `dtype` has are random."""
        halves = (self.uniform([2, vector(shape)]) * 2**32).astype(np.uint64)
        return philox.joined(halves[0], halves[1])


@dataclass(frozen=True)
class Stateless:
    """The Philox stream of a key, from a counter on."""

    key: Tensor
    counter: Tensor

    def uniform(self, shape: Sizes, dtype: np.dtype = _DOUBLE) -> Tensor:
        steps = 2 ** ml_dtypes.finfo(dtype).nmant
        bits = self._numbers(shape, dtype, lambda high, low: philox.joined(low, high))
        return ((bits & (steps - 1)).astype(_DOUBLE) / steps).astype(dtype)

    def normal(self, shape: Sizes, dtype: np.dtype) -> Tensor:
        """Box and Muller's transform, which turns two uniform values into two normal ones."""
        size = vector(shape).prod()
        pairs = self.uniform([(size + 1) / 2, 2], _DOUBLE if dtype == _DOUBLE else _SINGLE)
        radius = op.Sqrt(-2 * op.Log(op.Max(pairs[:, 0], 1e-7)))
        angle = 2 * math.pi * pairs[:, 1]
        drawn = stack([radius * op.Sin(angle), radius * op.Cos(angle)], 1).reshape(-1)
        return drawn[:size].reshape(shape).astype(dtype)

    def bits(self, shape: Sizes, dtype: np.dtype) -> Tensor:
        return self._numbers(shape, dtype, philox.joined)

    def _numbers(self, shape: Sizes, dtype: np.dtype, join: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """A word for each element, or two words joined if its type is wide."""
        size = vector(shape).prod()
        if dtype.itemsize < 8:
            return philox.words(self.key, self.counter, size).reshape(shape)
        words = philox.words(self.key, self.counter, 2 * size)
        return join(words[::2], words[1::2]).reshape(shape)


Source = Stateful | Stateless


def integers(source: Source, shape: Sizes, low: Tensor, high: Tensor) -> Tensor:
    """From `low` up to, but without, `high`."""
    high = checked(high, (low < high) | vector(shape).prod().eq(0), "the range must not be empty")
    span = (index(high) - index(low)).astype(np.uint64)
    return low + (source.bits(shape, low.dtype) % span).astype(low.dtype)


def normal_between(source: Source, shape: Sizes, low: Tensor, high: Tensor) -> Tensor:
    """A standard normal, given that it lies between two doubles. The lower tail has the precision, so work there."""
    mirror = where(low + high > 0, constant(-1, _DOUBLE), 1)
    first = special.normal_cdf(low * mirror)
    last = special.normal_cdf(high * mirror)
    drawn = mirror * special.ndtri(first + (last - first) * source.uniform(shape))
    return op.Min(op.Max(drawn, low), high)


def truncated_normal(
    source: Source, shape: Sizes, mean: Tensor, deviation: Tensor, low: Tensor, high: Tensor
) -> Tensor:
    dtype = mean.dtype
    mean, deviation, low, high = (x.astype(_DOUBLE) for x in (mean, deviation, low, high))
    mean = checked(mean, (deviation > 0) & (low < high), "the deviation must be positive, and the range not empty")
    standard = normal_between(source, shape, (low - mean) / deviation, (high - mean) / deviation)
    return (mean + deviation * standard).astype(dtype)


def shuffled(source: Source, x: Tensor) -> Tensor:
    if x.known_shape == ():
        return x
    _, order = op.TopK(source.uniform(x.dim(0)), x.dims(0, 1))
    return x[order].assume(x.known_shape)


def categories(source: Source, logits: Tensor, count: Tensor) -> Tensor:
    """`count` classes for each row of logits. One whose logit is not finite is never drawn."""
    logits = logits.astype(_DOUBLE)
    logits = where(is_finite(logits), logits, -np.inf)
    totals = op.CumSum(op.Exp(logits - logits.max(1, keepdims=True)), 1)
    return search(totals, source.uniform([logits.dim(0), count]) * totals[:, -1:], right=True)


def gamma(source: Source, shape: Sizes, alpha: Tensor) -> Tensor:
    level = source.uniform(shape)
    wide = alpha.astype(_DOUBLE)

    def is_enough(logarithm: Tensor) -> Tensor:
        return special.incomplete_gamma(wide, op.Exp(logarithm), upper=False) > level

    low = full(shape, math.log(float(ml_dtypes.finfo(alpha.dtype).tiny)), _DOUBLE)
    high = op.Log(2 * wide + 60).expand(shape)
    return op.Exp(_bisected(is_enough, low, high, whole=False)).assume(level.known_shape).astype(alpha.dtype)


def poisson(source: Source, shape: Sizes, rate: Tensor) -> Tensor:
    """As doubles."""
    level = source.uniform(shape)
    rate = rate.astype(_DOUBLE)

    def is_enough(count: Tensor) -> Tensor:
        return special.incomplete_gamma(count + 1, rate, upper=True) > level

    low = full(shape, -1, _DOUBLE)
    high = op.Ceil(2 * rate + 60).expand(shape)
    return _bisected(is_enough, low, high, whole=True).assume(level.known_shape)


def binomial(source: Source, shape: Sizes, trials: Tensor, chance: Tensor) -> Tensor:
    """As doubles."""
    level = source.uniform(shape)
    trials = trials.astype(_DOUBLE)
    chance = chance.astype(_DOUBLE)

    def is_enough(count: Tensor) -> Tensor:
        return (count >= trials) | (special.betainc(trials - count, count + 1, 1 - chance) > level)

    low = full(shape, -1, _DOUBLE)
    return _bisected(is_enough, low, trials.expand(shape), whole=True).assume(level.known_shape)


def _bisected(is_enough: Callable[[Tensor], Tensor], low: Tensor, high: Tensor, *, whole: bool) -> Tensor:
    """The least value above `low`, and up to `high`, that is enough: a quantile, if that compares a distribution."""
    resolution = 1 if whole else 1e-9

    def halve(_: Tensor, low: Tensor, high: Tensor) -> Iteration:
        middle = (low + high) / 2
        if whole:
            middle = op.Ceil(middle)
        enough = is_enough(middle)
        low = where(enough, low, middle)
        high = where(enough, middle, high)
        return any_of(high - low > resolution), [low, high], []

    return loop(halve, [low, high], trips=64)[1]
