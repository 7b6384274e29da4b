"""Random ops.

The stateful ones draw from onnxruntime's generator, so they match TensorFlow in distribution. The stateless ones
compute TensorFlow's own generator: their uniform, integer and normal values are its very values, and the rest are
other functions of the seed with the same distribution.
"""

import numpy as np

from graphport.errors import Unsupported
from graphport.importer.tensorflow.registry import Static, tf_rule
from graphport.importer.tensorflow.variables import Variable
from graphport.ir import Tensor, concat, constant, full, stack, vector
from graphport.maths import philox, random
from graphport.maths.axes import index, ranked, scalar
from graphport.maths.random import Source, Stateful, Stateless

_PHILOX = 1
_ANY_ALGORITHM = 3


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


def _floats(source: Source, op_name: str, shape: Tensor, dtype: np.dtype) -> Tensor:
    if "Truncated" in op_name:
        bound = constant(2, np.float64)
        return random.normal_between(source, shape, -bound, bound).astype(dtype)
    if "Normal" in op_name:
        return source.normal(shape, dtype)
    return source.uniform(shape, dtype)


# Stateful ops


@tf_rule("RandomUniform", "RandomStandardNormal", "TruncatedNormal")
def random_floats(shape: Tensor, *, op_name: str, dtype: np.dtype, seed: int, seed2: int) -> Tensor:
    return _floats(Stateful.of(seed, seed2), op_name, shape, dtype)


@tf_rule("RandomUniformInt")
def random_uniform_int(shape: Tensor, low: Tensor, high: Tensor, *, seed: int, seed2: int) -> Tensor:
    return random.integers(Stateful.of(seed, seed2), shape, low, high)


@tf_rule("ParameterizedTruncatedNormal")
def parameterized_truncated_normal(shape: Tensor, *parameters: Tensor, seed: int, seed2: int) -> Tensor:
    """Each parameter is a scalar, or has one value for each index of the first axis."""
    by_row = (x.reshape(-1, full(shape.size() - 1, 1, np.int64)) for x in parameters)
    return random.truncated_normal(Stateful.of(seed, seed2), shape, *by_row)


@tf_rule("RandomShuffle")
def random_shuffle(x: Tensor, *, seed: int, seed2: int) -> Tensor:
    return random.shuffled(Stateful.of(seed, seed2), x)


@tf_rule("Multinomial")
def multinomial(logits: Tensor, count: Tensor, *, seed: int, seed2: int, output_dtype: np.dtype) -> Tensor:
    return random.categories(Stateful.of(seed, seed2), ranked(logits, 2), count).astype(output_dtype)


@tf_rule("RandomGamma")
def random_gamma(shape: Tensor, alpha: Tensor, *, seed: int, seed2: int) -> Tensor:
    return random.gamma(Stateful.of(seed, seed2), vector(shape, alpha.dims()), alpha)


@tf_rule("RandomPoisson", "RandomPoissonV2")
def random_poisson(shape: Tensor, rate: Tensor, *, seed: int, seed2: int, dtype: np.dtype) -> Tensor:
    return random.poisson(Stateful.of(seed, seed2), vector(shape, rate.dims()), rate).astype(dtype)


# Stateless ops, from a seed


@tf_rule("StatelessRandomUniform", "StatelessRandomNormal", "StatelessTruncatedNormal")
def stateless_floats(shape: Tensor, seed: Tensor, *, op_name: str, dtype: np.dtype) -> Tensor:
    return _floats(seeded(seed), op_name, shape, dtype)


@tf_rule("StatelessRandomUniformInt")
def stateless_int(shape: Tensor, seed: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return random.integers(seeded(seed), shape, low, high)


@tf_rule("StatelessRandomUniformFullInt")
def stateless_full_int(shape: Tensor, seed: Tensor, *, dtype: np.dtype) -> Tensor:
    return seeded(seed).bits(shape, dtype).astype(dtype)


@tf_rule("StatelessParameterizedTruncatedNormal")
def stateless_parameterized_truncated_normal(shape: Tensor, seed: Tensor, *parameters: Tensor) -> Tensor:
    return random.truncated_normal(seeded(seed), shape, *parameters)


@tf_rule("StatelessMultinomial")
def stateless_multinomial(logits: Tensor, count: Tensor, seed: Tensor, *, output_dtype: np.dtype) -> Tensor:
    return random.categories(seeded(seed), ranked(logits, 2), count).astype(output_dtype)


@tf_rule("StatelessRandomGammaV2")
def stateless_gamma(shape: Tensor, seed: Tensor, alpha: Tensor) -> Tensor:
    return random.gamma(seeded(seed), shape, alpha)


@tf_rule("StatelessRandomPoisson")
def stateless_poisson(shape: Tensor, seed: Tensor, rate: Tensor, *, dtype: np.dtype) -> Tensor:
    return random.poisson(seeded(seed), shape, rate).astype(dtype)


@tf_rule("StatelessRandomBinomial")
def stateless_binomial(shape: Tensor, seed: Tensor, counts: Tensor, chances: Tensor, *, dtype: np.dtype) -> Tensor:
    return random.binomial(seeded(seed), shape, counts, chances).astype(dtype)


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
    shape: Tensor, key: Tensor, counter: Tensor, alg: Static[int], *, op_name: str, dtype: np.dtype
) -> Tensor:
    return _floats(keyed(key, counter, alg), op_name, shape, dtype)


@tf_rule("StatelessRandomUniformIntV2")
def keyed_int(shape: Tensor, key: Tensor, counter: Tensor, alg: Static[int], low: Tensor, high: Tensor) -> Tensor:
    return random.integers(keyed(key, counter, alg), shape, low, high)


@tf_rule("StatelessRandomUniformFullIntV2")
def keyed_full_int(shape: Tensor, key: Tensor, counter: Tensor, alg: Static[int], *, dtype: np.dtype) -> Tensor:
    return keyed(key, counter, alg).bits(shape, dtype).astype(dtype)


@tf_rule("StatelessRandomGammaV3")
def keyed_gamma(shape: Tensor, key: Tensor, counter: Tensor, alg: Static[int], alpha: Tensor) -> Tensor:
    return random.gamma(keyed(key, counter, alg), shape, alpha)


@tf_rule("StatelessShuffle")
def keyed_shuffle(x: Tensor, key: Tensor, counter: Tensor, alg: Static[int]) -> Tensor:
    return random.shuffled(keyed(key, counter, alg), x)


@tf_rule("RngReadAndSkip")
def read_and_skip(generator: Variable, alg: Static[int], count: Tensor) -> Tensor:
    """The state of a `tf.random.Generator`: a counter and a key. It moves on by 256 blocks for each value drawn."""
    _require_philox(alg)
    state = generator.get()
    counter = stack(philox.advanced(state.astype(np.uint64), count * 256))
    generator.set(concat([counter.astype(np.int64), state[2:]]))
    return state[:3]
