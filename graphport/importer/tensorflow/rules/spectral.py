"""Complex numbers, Fourier transforms and spectrograms."""

import math
from collections.abc import Callable

import numpy as np

from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor, arange, op, stack, where
from graphport.maths.axes import entries, ranked
from graphport.maths.complex import angle, complex_of, conj, imag, modulus, real
from graphport.maths.reshaping import transpose

_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "Complex": complex_of,
    "Real": real,
    "Imag": imag,
    "Conj": conj,
    "Angle": angle,
    "ComplexAbs": modulus,
}
_RANKS = {"": 1, "2D": 2, "3D": 3}


@tf_rule(*_ELEMENTWISE)
def elementwise(*inputs: Tensor, op_name: str) -> Tensor:
    return _ELEMENTWISE[op_name](*inputs)


@tf_rule("ConjugateTranspose")
def conjugate_transpose(x: Tensor, perm: Tensor) -> Tensor:
    return conj(transpose(x, perm))


@tf_rule(*(f"{kind}FFT{rank}" for kind in ("", "I") for rank in _RANKS))
def fft(z: Tensor, *, op_name: str) -> Tensor:
    kind, _, rank = op_name.partition("FFT")
    pairs = _pairs(z)
    for axis in range(z.rank - _RANKS[rank], z.rank):
        pairs = _dft(pairs, axis, inverse=kind == "I")
    return _from_pairs(pairs)


@tf_rule(*(f"RFFT{rank}" for rank in _RANKS))
def rfft(x: Tensor, lengths: Tensor) -> Tensor:
    sizes = entries(lengths)
    pairs = _dft(x[..., *(slice(size) for size in sizes), None], x.rank - 1, onesided=True)
    for axis in range(x.rank - len(sizes), x.rank - 1):
        pairs = _dft(pairs, axis)
    return _from_pairs(pairs)


@tf_rule(*(f"IRFFT{rank}" for rank in _RANKS))
def irfft(z: Tensor, lengths: Tensor) -> Tensor:
    *outer, last = entries(lengths)
    pairs = _pairs(z[..., *(slice(size) for size in outer), :])
    for axis in range(z.rank - 1 - len(outer), z.rank - 1):
        pairs = _dft(pairs, axis, inverse=True)
    # The upper half of a real signal's spectrum is the conjugate of the lower, backwards.
    at = arange(last)
    signs = where((2 * at > last)[:, None], np.array([1, -1], pairs.dtype), 1)
    return _dft(pairs[..., op.Min(at, last - at), :] * signs, z.rank - 1, inverse=True)[..., 0]


@tf_rule("AudioSpectrogram")
def audio_spectrogram(x: Tensor, *, window_size: int, stride: int, magnitude_squared: bool) -> Tensor:
    """From [samples, channels] to [channels, frames, bins], with a periodic Hann window."""
    x = ranked(x, 2)
    at = arange(window_size)
    starts = arange(0, x.dim(0) - window_size + 1, stride)
    window = 0.5 - 0.5 * op.Cos(at.astype(np.float64) * (2 * math.pi / window_size))
    frames = x.transpose().astype(np.float64)[:, starts[:, None] + at] * window
    padded = op.Pad(frames, [0] * 5 + [2 ** (window_size - 1).bit_length() - window_size])
    pairs = _dft(padded[..., None], 2, onesided=True)
    power = (pairs * pairs).sum(3)
    return (power if magnitude_squared else op.Sqrt(power)).astype(np.float32)


@tf_rule("Mfcc")
def mfcc(
    power: Tensor,
    rate: Tensor,
    *,
    lower_frequency_limit: float,
    upper_frequency_limit: float,
    filterbank_channel_count: int,
    dct_coefficient_count: int,
) -> Tensor:
    """The cosine transform of the logarithms of triangular filters, which are evenly spaced in mels."""
    power = ranked(power, 3).astype(np.float64)
    filters = filterbank_channel_count
    bins, channels, orders = (arange(n).astype(np.float64) for n in (power.dim(2), filters, dct_coefficient_count))
    hertz = rate.astype(np.float64) / (2 * power.dim(2) - 2).astype(np.float64)  # of one bin
    low, high = (math.log1p(limit / 700) for limit in (lower_frequency_limit, upper_frequency_limit))
    places = (op.Log(1 + bins * hertz / 700) - low) * ((filters + 1) / (high - low)) - 1
    used = (bins >= op.Floor(1.5 + lower_frequency_limit / hertz)) & (bins <= upper_frequency_limit / hertz)
    weights = where(used[:, None], op.Max(1 - abs(places[:, None] - channels), 0), 0)
    cosines = op.Cos((channels[:, None] + 0.5) * orders * (math.pi / filters)) * math.sqrt(2 / filters)
    return (op.Log(op.Max(op.Sqrt(power) @ weights, 1e-12)) @ cosines).astype(np.float32)


def _pairs(z: Tensor) -> Tensor:
    """ONNX holds the real and the imaginary part in a last axis."""
    return stack([real(z), imag(z)], -1)


def _from_pairs(pairs: Tensor) -> Tensor:
    return complex_of(pairs[..., 0], pairs[..., 1])


def _dft(pairs: Tensor, axis: int, *, inverse: bool = False, onesided: bool = False) -> Tensor:
    size = pairs.shape[axis]
    # Unless the length is a power of two, onnxruntime loses three of float32's seven digits.
    wide = pairs if isinstance(size, int) and size.bit_count() == 1 else pairs.astype(np.float64)
    y = op.DFT(wide, None, axis, inverse=inverse or None, onesided=onesided or None)
    return y.astype(pairs.dtype)
