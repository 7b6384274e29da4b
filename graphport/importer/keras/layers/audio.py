"""Spectrograms."""

from __future__ import annotations

import math

import numpy as np

from graphport.errors import Unsupported
from graphport.importer.keras.layers.convolution import layout_of, sliding_of
from graphport.importer.keras.layers.core import EPSILON
from graphport.importer.keras.registry import rule
from graphport.ir import Array, Tensor, arange, concat, op, widened
from graphport.maths import special
from graphport.maths.complex import squared_modulus
from graphport.maths.convolution import conv, filters_first
from graphport.maths.spectral import rfft
from graphport.maths.windows import Layout

_WINDOW_OFFSETS = {"hann": 0.5, "hamming": 0.54}


@rule("MelSpectrogram")
def mel_spectrogram(
    x: Tensor,
    *,
    fft_length: int,
    sequence_stride: int,
    sequence_length: int,
    window: str | None,
    sampling_rate: float,
    num_mel_bins: int,
    min_freq: float,
    max_freq: float,
    power_to_db: bool,
    top_db: float,
    mag_exp: float,
    min_power: float,
    ref_power: float,
) -> Tensor:
    """From [..., samples] to [..., mels, frames]."""
    signal = op.Pad(widened(x), [fft_length // 2] * 2, None, [x.rank - 1], mode="reflect")
    starts = arange(0, signal.dim(-1) - fft_length + 1, sequence_stride)
    frames = op.Gather(signal, starts[:, None] + arange(fft_length), axis=-1)
    tapered = frames * _window(window, sequence_length, fft_length).astype(frames.dtype)
    magnitudes = squared_modulus(rfft(tapered, [fft_length])) ** (mag_exp / 2)
    filters = _mel_filters(fft_length // 2 + 1, num_mel_bins, sampling_rate, min_freq, max_freq)
    mels = magnitudes @ filters.astype(magnitudes.dtype)
    if power_to_db:
        reference = 10 * math.log10(max(abs(ref_power), min_power))
        decibels = op.Log(op.Max(mels, min_power)) * (10 / math.log(10)) - reference
        mels = op.Max(decibels, decibels.max() - top_db)
    return mels.swapaxes(-1, -2).astype(x.dtype)


def _window(name: str | None, length: int, fft_length: int) -> Array:
    """In the middle of a frame. TensorFlow's windows are periodic only if their length is even."""
    if name is None:
        return np.ones(fft_length)
    if name not in _WINDOW_OFFSETS:
        raise Unsupported(f"graphport does not implement window={name!r}")
    offset = _WINDOW_OFFSETS[name]
    taper = offset - (1 - offset) * np.cos(2 * np.pi * np.arange(length) / (length - length % 2))
    before = (fft_length - length) // 2
    return np.pad(taper, (before, fft_length - length - before))


def _mel_filters(bins: int, count: int, rate: float, low: float, high: float) -> Array:
    """[bins, count]: triangles that are evenly spaced in mels. The constant term counts for none."""

    def mels(hertz: Array | float) -> Array:
        return np.asarray(1127 * np.log1p(np.divide(hertz, 700)))

    centers = mels(np.linspace(0, rate / 2, bins))[:, None]
    edges = np.linspace(mels(low), mels(high), count + 2)
    filters = np.maximum(0, 1 - abs(centers - edges[1:-1]) / (edges[1] - edges[0]))
    filters[0] = 0
    return filters


@rule("STFTSpectrogram", ignores=["fft_length", "window", "periodic", "scaling"])  # which made the kernels
def stft_spectrogram(
    x: Tensor,
    *,
    real_kernel: Tensor | None = None,
    imag_kernel: Tensor | None = None,
    mode: str,
    frame_length: int,
    frame_step: int | None,
    padding: str,
    expand_dims: bool,
    data_format: str | None,
) -> Tensor:
    layout = layout_of(data_format)
    x = layout.enter(x)
    signals = x.reshape(x.dim(0) * x.dim(1), 1, x.dim(2))
    sliding = sliding_of(signals, frame_step or frame_length // 2, padding)
    parts = [
        conv(signals, filters_first(kernel), sliding) for kernel in (real_kernel, imag_kernel) if kernel is not None
    ]
    spectrum = _spectrum(parts, mode)
    spectra = spectrum.reshape(x.dims(0, 2), spectrum.dims(1))  # [batch, channels, frequencies, frames]
    if not expand_dims:
        return layout.leave(spectra.reshape(x.dim(0), x.dim(1) * spectrum.dim(1), spectrum.dim(2)))
    return spectra.transpose(0, 3, 2, 1) if layout is Layout.CHANNELS_LAST else spectra.swapaxes(2, 3)


def _spectrum(parts: list[Tensor], mode: str) -> Tensor:
    if mode in ("real", "imag", "stft"):
        return concat(parts, 1)
    real, imaginary = parts
    if mode == "angle":
        return special.atan2(imaginary, real)
    power = real * real + imaginary * imaginary
    if mode == "psd":  # the frequencies between the ends stand for their mirror images too
        return power + op.Pad(power[:, 1:-1], [1, 1], None, [1])
    magnitude = op.Sqrt(op.Max(power, EPSILON))
    return magnitude if mode == "magnitude" else op.Log(magnitude)
