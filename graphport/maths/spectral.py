"""Fourier transforms over the last axes, and the features of sound that are built on them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from graphport.ir import Tensor, arange, op, stack, where, widened
from graphport.maths.axes import Size, index, ranked, scalar, single
from graphport.maths.complex import complex_of, imag, real

_MEL_CORNER = 700  # hertz, above which the mel scale turns from linear to logarithmic


def fft(z: Tensor, rank: int = 1, inverse: bool = False) -> Tensor:
    pairs = _pairs(z)
    for axis in range(z.rank - rank, z.rank):
        pairs = _dft(pairs, axis, inverse=inverse)
    return _from_pairs(pairs)


def rfft(x: Tensor, lengths: Sequence[Size]) -> Tensor:
    """The lower half of a real signal's spectrum. The last axes are first cut to these lengths."""
    signal = _cut(x, lengths).unsqueeze(x.rank)
    pairs = _dft(signal, x.rank - 1, onesided=True)
    for axis in range(x.rank - len(lengths), x.rank - 1):
        pairs = _dft(pairs, axis)
    return _from_pairs(pairs)


def irfft(z: Tensor, lengths: Sequence[Size]) -> Tensor:
    """The real signal, with last axes of these lengths, that has this lower half of a spectrum."""
    *outer, last = lengths
    pairs = _pairs(_cut(z, [*outer, None]))
    for axis in range(z.rank - len(lengths), z.rank - 1):
        pairs = _dft(pairs, axis, inverse=True)
    # The upper half is the conjugate of the lower, backward.
    bins = arange(last)
    signs = where((2 * bins > last)[:, None], np.array([1, -1], pairs.dtype), 1)
    spectrum = pairs[..., op.Min(bins, last - bins), :] * signs
    return _dft(spectrum, z.rank - 1, inverse=True)[..., 0]


def stft(
    x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None, *, onesided: int = 1
) -> Tensor:
    """The IR's STFT, as the DFT of its frames."""
    if x.rank == 2:
        x = x.unsqueeze(-1)
    if length is None:
        length = x.dim(1) if window is None else window.dim(0)
    length = index(scalar(length))
    starts = arange(0, x.dim(1) - length + 1, scalar(step))
    frames = widened(x[:, starts[:, None] + arange(length)])
    if window is not None:
        frames = frames * widened(window)[:, None]
    return op.DFT(frames, None, -2, onesided=onesided).astype(x.dtype)


def spectrogram(x: Tensor, window_size: int, stride: int, *, squared: bool) -> Tensor:
    """From [samples, channels] to magnitudes [channels, frames, bins], with a periodic Hann window.

    Frames are padded to a power of two. The work is in double precision, and the result in single.
    """
    x = ranked(x, 2)
    offsets = arange(window_size)
    starts = arange(0, x.dim(0) - window_size + 1, stride)
    window = 0.5 - 0.5 * op.Cos(offsets.astype(np.float64) * (2 * math.pi / window_size))
    frames = x.transpose().astype(np.float64)[:, starts[:, None] + offsets] * window
    fft_length = 2 ** (window_size - 1).bit_length()
    padded = op.Pad(frames, [0, 0, 0, 0, 0, fft_length - window_size])
    pairs = _dft(padded[..., None], 2, onesided=True)
    power = (pairs * pairs).sum(3)
    return single(power if squared else op.Sqrt(power))


def mfcc(power: Tensor, rate: Tensor, low_hertz: float, high_hertz: float, filters: int, coefficients: int) -> Tensor:
    """Of a squared `spectrogram`: the cosine transform of the logs of triangular filters, evenly spaced in mels."""
    power = power.astype(np.float64)
    bins = arange(power.dim(2)).astype(np.float64)
    bands = arange(filters).astype(np.float64)
    orders = arange(coefficients).astype(np.float64)
    bin_hertz = rate.astype(np.float64) / (2 * power.dim(2) - 2).astype(np.float64)
    low_mel = math.log1p(low_hertz / _MEL_CORNER)
    high_mel = math.log1p(high_hertz / _MEL_CORNER)
    mels = op.Log(1 + bins * bin_hertz / _MEL_CORNER)
    places = (mels - low_mel) * ((filters + 1) / (high_mel - low_mel)) - 1  # of the bins, among the bands
    is_used = (bins >= op.Floor(1.5 + low_hertz / bin_hertz)) & (bins <= high_hertz / bin_hertz)
    weights = where(is_used[:, None], op.Max(1 - abs(places[:, None] - bands), 0), 0)
    cosines = op.Cos((bands[:, None] + 0.5) * orders * (math.pi / filters)) * math.sqrt(2 / filters)
    energies = op.Max(op.Sqrt(power) @ weights, 1e-12)
    return op.Log(energies) @ cosines


def _cut(x: Tensor, lengths: Sequence[Size | None]) -> Tensor:
    """The beginnings of the last axes."""
    leading = [slice(None)] * (x.rank - len(lengths))
    return x[*leading, *map(slice, lengths)]


def _pairs(z: Tensor) -> Tensor:
    """The IR's DFT holds the real and the imaginary part in a last axis."""
    return stack([real(z), imag(z)], -1)


def _from_pairs(pairs: Tensor) -> Tensor:
    return complex_of(pairs[..., 0], pairs[..., 1])


def _dft(pairs: Tensor, axis: int, *, inverse: bool = False, onesided: bool = False) -> Tensor:
    size = pairs.shape[axis]
    is_power_of_two = isinstance(size, int) and size.bit_count() == 1
    # At other lengths, onnxruntime loses three of float32's seven digits.
    wide = pairs if is_power_of_two else pairs.astype(np.float64)
    y = op.DFT(wide, None, axis, inverse=inverse or None, onesided=onesided or None)
    return y.astype(pairs.dtype)
