"""Random ops.

The stateful ones draw from onnxruntime's generator, so they match TensorFlow in distribution. The stateless ones
compute TensorFlow's own generator: their uniform, integer and normal values are its very values, and the rest are
other functions of the seed with the same distribution.
"""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from graphport.errors import Unsupported
from graphport.importer.tensorflow.registry import Static, tf_rule
from graphport.importer.tensorflow.variables import Variable
from graphport.ir import Tensor, any_of, concat, constant, full, loop, op, stack, vector, where
from graphport.maths import philox, special
from graphport.maths.axes import index, ranked, scalar
from graphport.maths.sorting import search

DType = np.dtype[Any]

_PHILOX = 1
_ANY_ALGORITHM = 3
_DOUBLE = np.dtype(np.float64)


@dataclass(frozen=True)
class Stateful:
    seed: int
    seed2: int

    def uniform(self, shape: Any, dtype: DType = _DOUBLE) -> Tensor:
        if dtype.itemsize >= 4:
            return self._draw("RandomUniformLike", shape, dtype)
        steps = 2 ** ml_dtypes.finfo(dtype).nmant  # rounding to the nearest could give 1
        return (op.Floor(self.uniform(shape) * steps) / steps).astype(dtype)

    def normal(self, shape: Any, dtype: DType) -> Tensor:
        return self._draw("RandomNormalLike", shape, dtype if dtype.itemsize >= 4 else _DOUBLE).astype(dtype)

    def bits(self, shape: Any, dtype: DType) -> Tensor:
        halves = (self.uniform([2, shape]) * 2**32).astype(np.uint64)
        return philox.joined(halves[0], halves[1])

    def _draw(self, op_type: str, shape: Any, dtype: DType) -> Tensor:
        # ONNX's seed is one float32. In TensorFlow, two zeros ask for a different stream in every process.
        seed = zlib.crc32(f"{self.seed} {self.seed2}".encode()) % 2**24 if self.seed or self.seed2 else None
        return getattr(op, op_type)(full(shape, 0, dtype), seed=seed)


@dataclass(frozen=True)
class Stateless:
    key: Tensor
    counter: Tensor

    def uniform(self, shape: Any, dtype: DType = _DOUBLE) -> Tensor:
        steps = 2 ** ml_dtypes.finfo(dtype).nmant
        bits = self._numbers(shape, dtype, lambda first, second: philox.joined(second, first))
        return ((bits & (steps - 1)).astype(np.float64) / steps).astype(dtype)

    def normal(self, shape: Any, dtype: DType) -> Tensor:
        """Box and Muller's transform, which turns two uniform values into two normal ones."""
        size = vector(shape).prod()
        pairs = self.uniform([(size + 1) / 2, 2], dtype if dtype == _DOUBLE else np.dtype(np.float32))
        radius = op.Sqrt(-2 * op.Log(op.Max(pairs[:, 0], 1e-7)))
        turn = 2 * math.pi * pairs[:, 1]
        return stack([radius * op.Sin(turn), radius * op.Cos(turn)], 1).reshape(-1)[:size].reshape(shape).astype(dtype)

    def bits(self, shape: Any, dtype: DType) -> Tensor:
        return self._numbers(shape, dtype, philox.joined)

    def _numbers(self, shape: Any, dtype: DType, join: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """A word for each element, or two words joined if its type is wide."""
        size = vector(shape).prod()
        if dtype.itemsize < 8:
            return philox.words(self.key, self.counter, size).reshape(shape)
        words = philox.words(self.key, self.counter, 2 * size)
        return join(words[::2], words[1::2]).reshape(shape)


Source = Stateful | Stateless


def seeded(seed: Tensor) -> Stateless:
    """TensorFlow scrambles a seed into a key and a counter, with one block of a fixed stream."""
    mixed = philox.words(constant(0x02461E293EC8F720, np.uint64), index(seed).astype(np.uint64), constant(4))
    counter = stack([constant(0, np.uint64), philox.joined(mixed[2], mixed[3])])
    return Stateless(philox.joined(mixed[0], mixed[1]), counter)


def keyed(key: Tensor, counter: Tensor, algorithm: int) -> Stateless:
    _require_philox(algorithm)
    return Stateless(scalar(key), counter)


def _require_philox(algorithm: int) -> None:
    if algorithm not in (_PHILOX, _ANY_ALGORITHM):
        raise Unsupported(f"its algorithm number is {algorithm}, and graphport has only Philox ({_PHILOX})")


# Distributions


def _floats(source: Source, op_name: str, shape: Tensor, dtype: DType) -> Tensor:
    if "Truncated" in op_name:
        return _between(source, shape, constant(-2.0, _DOUBLE), constant(2.0, _DOUBLE)).astype(dtype)
    return source.normal(shape, dtype) if "Normal" in op_name else source.uniform(shape, dtype)


def _integers(source: Source, shape: Tensor, low: Tensor, high: Tensor) -> Tensor:
    span = (index(high) - index(low)).astype(np.uint64)
    return low + (source.bits(shape, low.dtype) % span).astype(low.dtype)


def _between(source: Source, shape: Any, low: Tensor, high: Tensor) -> Tensor:
    """A standard normal, given that it lies between the bounds. The lower tail has the precision, so work there."""
    mirror = where(low + high > 0, constant(-1, _DOUBLE), 1)
    first = special.normal_cdf(low * mirror)
    last = special.normal_cdf(high * mirror)
    return op.Min(op.Max(mirror * special.ndtri(first + (last - first) * source.uniform(shape)), low), high)


def _truncated(source: Source, shape: Tensor, *parameters: Tensor) -> Tensor:
    mean, deviation, low, high = (x.astype(_DOUBLE) for x in parameters)
    standard = _between(source, shape, (low - mean) / deviation, (high - mean) / deviation)
    return (mean + deviation * standard).astype(parameters[0].dtype)


def _shuffled(source: Source, x: Tensor) -> Tensor:
    return x if x.known_shape == () else x[op.TopK(source.uniform(x.dim(0)), x.dims(0, 1))[1]].assume(x.known_shape)


def _categories(source: Source, logits: Tensor, count: Tensor) -> Tensor:
    logits = ranked(logits, 2).astype(_DOUBLE)
    logits = where(abs(logits) < np.inf, logits, -np.inf)  # TensorFlow never draws what is not finite
    totals = op.CumSum(op.Exp(logits - logits.max(1, keepdims=True)), 1)
    return search(totals, source.uniform([logits.dim(0), count]) * totals[:, -1:], right=True)


def _bisected(is_enough: Callable[[Tensor], Tensor], low: Tensor, high: Tensor, *, whole: bool) -> Tensor:
    """The least value above `low`, and up to `high`, that is enough: a quantile, if that compares a distribution."""

    def halve(_: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        middle = op.Ceil((low + high) / 2) if whole else (low + high) / 2
        enough = is_enough(middle)
        low = where(enough, low, middle)
        high = where(enough, middle, high)
        return any_of(high - low > (1 if whole else 1e-9)), [low, high], []

    return loop(halve, [low, high], trips=64)[1]


def _gamma(source: Source, shape: Any, alpha: Tensor) -> Tensor:
    u = source.uniform(shape)
    a = alpha.astype(_DOUBLE)
    least = math.log(float(ml_dtypes.finfo(alpha.dtype).tiny))
    low = full(shape, least, _DOUBLE)
    high = op.Log(2 * a + 60).expand(shape)
    logarithm = _bisected(lambda y: special.incomplete_gamma(a, op.Exp(y), upper=False) > u, low, high, whole=False)
    return op.Exp(logarithm).assume(u.known_shape).astype(alpha.dtype)


def _poisson(source: Source, shape: Any, rate: Tensor) -> Tensor:
    u = source.uniform(shape)
    rate = rate.astype(_DOUBLE)
    low = full(shape, -1, _DOUBLE)
    high = op.Ceil(2 * rate + 60).expand(shape)
    k = _bisected(lambda k: special.incomplete_gamma(k + 1, rate, upper=True) > u, low, high, whole=True)
    return k.assume(u.known_shape)


# Stateful ops


@tf_rule("RandomUniform", "RandomStandardNormal", "TruncatedNormal")
def random_floats(shape: Tensor, *, op_name: str, dtype: DType, seed: int, seed2: int) -> Tensor:
    return _floats(Stateful(seed, seed2), op_name, shape, dtype)


@tf_rule("RandomUniformInt")
def random_uniform_int(shape: Tensor, low: Tensor, high: Tensor, *, seed: int, seed2: int) -> Tensor:
    return _integers(Stateful(seed, seed2), shape, low, high)


@tf_rule("ParameterizedTruncatedNormal")
def parameterized_truncated_normal(shape: Tensor, *parameters: Tensor, seed: int, seed2: int) -> Tensor:
    """Each parameter is a scalar, or has one value for each index of the first axis."""
    by_row = (x.reshape(-1, full(shape.size() - 1, 1, np.int64)) for x in parameters)
    return _truncated(Stateful(seed, seed2), shape, *by_row)


@tf_rule("RandomShuffle")
def random_shuffle(x: Tensor, *, seed: int, seed2: int) -> Tensor:
    return _shuffled(Stateful(seed, seed2), x)


@tf_rule("Multinomial")
def multinomial(logits: Tensor, count: Tensor, *, seed: int, seed2: int, output_dtype: DType) -> Tensor:
    return _categories(Stateful(seed, seed2), logits, count).astype(output_dtype)


@tf_rule("RandomGamma")
def random_gamma(shape: Tensor, alpha: Tensor, *, seed: int, seed2: int) -> Tensor:
    return _gamma(Stateful(seed, seed2), vector(shape, alpha.dims()), alpha)


@tf_rule("RandomPoisson", "RandomPoissonV2")
def random_poisson(shape: Tensor, rate: Tensor, *, seed: int, seed2: int, dtype: DType) -> Tensor:
    return _poisson(Stateful(seed, seed2), vector(shape, rate.dims()), rate).astype(dtype)


# Stateless ops, from a seed


@tf_rule("StatelessRandomUniform", "StatelessRandomNormal", "StatelessTruncatedNormal")
def stateless_floats(shape: Tensor, seed: Tensor, *, op_name: str, dtype: DType) -> Tensor:
    return _floats(seeded(seed), op_name, shape, dtype)


@tf_rule("StatelessRandomUniformInt")
def stateless_int(shape: Tensor, seed: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return _integers(seeded(seed), shape, low, high)


@tf_rule("StatelessRandomUniformFullInt")
def stateless_full_int(shape: Tensor, seed: Tensor, *, dtype: DType) -> Tensor:
    return seeded(seed).bits(shape, dtype).astype(dtype)


@tf_rule("StatelessParameterizedTruncatedNormal")
def stateless_parameterized_truncated_normal(shape: Tensor, seed: Tensor, *parameters: Tensor) -> Tensor:
    return _truncated(seeded(seed), shape, *parameters)


@tf_rule("StatelessMultinomial")
def stateless_multinomial(logits: Tensor, count: Tensor, seed: Tensor, *, output_dtype: DType) -> Tensor:
    return _categories(seeded(seed), logits, count).astype(output_dtype)


@tf_rule("StatelessRandomGammaV2")
def stateless_gamma(shape: Tensor, seed: Tensor, alpha: Tensor) -> Tensor:
    return _gamma(seeded(seed), shape, alpha)


@tf_rule("StatelessRandomPoisson")
def stateless_poisson(shape: Tensor, seed: Tensor, rate: Tensor, *, dtype: DType) -> Tensor:
    return _poisson(seeded(seed), shape, rate).astype(dtype)


@tf_rule("StatelessRandomBinomial")
def stateless_binomial(shape: Tensor, seed: Tensor, counts: Tensor, chances: Tensor, *, dtype: DType) -> Tensor:
    u = seeded(seed).uniform(shape)
    n = counts.astype(_DOUBLE)
    p = chances.astype(_DOUBLE)
    low = full(shape, -1, _DOUBLE)
    high = n.expand(shape)
    k = _bisected(lambda k: (k >= n) | (special.betainc(n - k, k + 1, 1 - p) > u), low, high, whole=True)
    return k.assume(u.known_shape).astype(dtype)


# Stateless ops, from a key and a counter


@tf_rule("StatelessRandomGetKeyCounter", "StatelessRandomGetKeyCounterAlg")
def get_key_counter(seed: Tensor) -> list[Tensor]:
    source = seeded(seed)
    return [source.key[None], source.counter, get_algorithm()]


@tf_rule("StatelessRandomGetAlg")
def get_algorithm() -> Tensor:
    return constant(_PHILOX, np.int32)


@tf_rule("StatelessRandomUniformV2", "StatelessRandomNormalV2", "StatelessTruncatedNormalV2")
def keyed_floats(
    shape: Tensor, key: Tensor, counter: Tensor, alg: Static[int], *, op_name: str, dtype: DType
) -> Tensor:
    return _floats(keyed(key, counter, alg), op_name, shape, dtype)


@tf_rule("StatelessRandomUniformIntV2")
def keyed_int(shape: Tensor, key: Tensor, counter: Tensor, alg: Static[int], low: Tensor, high: Tensor) -> Tensor:
    return _integers(keyed(key, counter, alg), shape, low, high)


@tf_rule("StatelessRandomUniformFullIntV2")
def keyed_full_int(shape: Tensor, key: Tensor, counter: Tensor, alg: Static[int], *, dtype: DType) -> Tensor:
    return keyed(key, counter, alg).bits(shape, dtype).astype(dtype)


@tf_rule("StatelessRandomGammaV3")
def keyed_gamma(shape: Tensor, key: Tensor, counter: Tensor, alg: Static[int], alpha: Tensor) -> Tensor:
    return _gamma(keyed(key, counter, alg), shape, alpha)


@tf_rule("StatelessShuffle")
def keyed_shuffle(x: Tensor, key: Tensor, counter: Tensor, alg: Static[int]) -> Tensor:
    return _shuffled(keyed(key, counter, alg), x)


@tf_rule("RngReadAndSkip")
def read_and_skip(generator: Variable, alg: Static[int], count: Tensor) -> Tensor:
    """The state of a `tf.random.Generator`: a counter and a key. It moves on by 256 blocks for each value drawn."""
    _require_philox(alg)
    state = generator.get()
    counter = stack(philox.advanced(state.astype(np.uint64), count * 256))
    generator.set(concat([counter.astype(np.int64), state[2:]]))
    return state[:3]
