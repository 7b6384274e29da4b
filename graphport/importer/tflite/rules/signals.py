"""Spectra, bits and random numbers."""

import numpy as np

from graphport.importer.tflite.driver import RULES, Operation
from graphport.ir import Tensor, op, vector
from graphport.maths import bits, random, spectral
from graphport.maths.axes import entries, index, ranked, scalar, single


@RULES.on("RFFT2D")
def rfft_2d(x: Tensor, lengths: Tensor) -> Tensor:
    """The signal is cut to these lengths, or padded with zeros."""
    missing = op.Max(vector(lengths) - x.dims(-2), 0)
    if missing.const is None or missing.const.any():
        x = op.Pad(x, vector(0, 0, missing), None, [-2, -1])
    return spectral.rfft(x, entries(lengths))


@RULES.on("AudioSpectrogram")
def audio_spectrogram(x: Tensor, *, window_size: int, stride: int, magnitude_squared: bool = False) -> Tensor:
    return spectral.spectrogram(x, window_size, stride, squared=magnitude_squared)


@RULES.on("Mfcc")
def mfcc(
    power: Tensor,
    rate: Tensor,
    *,
    lower_frequency_limit: float,
    upper_frequency_limit: float,
    filterbank_channel_count: int,
    dct_coefficient_count: int,
) -> Tensor:
    """LiteRT reads the limits as whole numbers."""
    hertz = (int(lower_frequency_limit), int(upper_frequency_limit))
    counts = (filterbank_channel_count, dct_coefficient_count)
    return single(spectral.mfcc(ranked(power, 3), scalar(rate), *hertz, *counts))


@RULES.on("BITCAST")
def bitcast(x: Tensor, *, node: Operation) -> Tensor:
    return bits.bitcast(x, np.dtype(node.results[0].dtype))


@RULES.on("RIGHT_SHIFT")
def right_shift(x: Tensor, distance: Tensor) -> Tensor:
    return bits.shift_right(x, op.Min(op.Max(distance, 0), 8 * x.dtype.itemsize - 1))


# Random numbers match LiteRT's in distribution only.


@RULES.on("RANDOM_UNIFORM")
def random_uniform(shape: Tensor, *, seed: int, seed2: int) -> Tensor:
    return random.Stateful.of(seed, seed2).uniform(shape, np.dtype(np.float32))


@RULES.on("RANDOM_STANDARD_NORMAL")
def random_normal(shape: Tensor, *, seed: int, seed2: int) -> Tensor:
    return random.Stateful.of(seed, seed2).normal(shape, np.dtype(np.float32))


@RULES.on("MULTINOMIAL")
def multinomial(logits: Tensor, count: Tensor, *, seed: int, seed2: int) -> Tensor:
    return random.categories(random.Stateful.of(seed, seed2), ranked(logits, 2), index(scalar(count)))
