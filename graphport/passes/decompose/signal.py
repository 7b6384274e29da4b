"""Fourier transforms and mel filters. ONNX keeps real and imaginary parts along a last axis."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from graphport.errors import Unsupported
from graphport.ir import Tensor, arange, constant, op, stack, vector, where, widened
from graphport.maths import spectral
from graphport.passes.decompose.registry import decomposition, fixed

_LONGEST_BY_MATRIX = 4096  # samples; the matrices of a longer transform would take more than 128 MiB


def fitted(x: Tensor, length: Tensor) -> Tensor:
    """The last axis cut, or padded with zeros, to this length."""
    return op.Pad(x, vector(0, length - x.dim(-1)), None, [-1])


def transform_length(given: Tensor | None, samples: Tensor, inverse: int, onesided: int) -> Tensor:
    if given is not None:
        return given.reshape().astype(np.int64)
    return 2 * (samples - 1) if inverse and onesided else samples


@decomposition("DFT")
def dft_by_matmul(
    x: Tensor, length: Tensor | None = None, axis: Tensor | None = None, *, inverse: int = 0, onesided: int = 0
) -> Tensor:
    if axis is not None and axis.const is None:
        raise Unsupported("its axis is computed")
    along = -2 if axis is None or axis.const is None else axis.const.item()
    along %= x.rank
    length = transform_length(length, x.dim(along), inverse, onesided)
    if length.const is None or length.const > _LONGEST_BY_MATRIX:
        raise Unsupported(f"its length must be fixed, and at most {_LONGEST_BY_MATRIX}")
    cosines, sines = _fourier_matrices(int(length.const), bool(inverse), bool(onesided))
    parts = widened(x).moveaxis(along, -2)
    samples = constant(len(cosines))
    cosines_of = constant(cosines, parts.dtype)
    sines_of = constant(sines, parts.dtype)
    given_real = fitted(parts[..., 0], samples)
    real = given_real @ cosines_of
    imaginary = given_real @ sines_of
    if x.shape[-1] != 1:
        given_imaginary = fitted(fitted(parts, constant(2))[..., 1], samples)
        real = real - given_imaginary @ sines_of
        imaginary = imaginary + given_imaginary @ cosines_of
    y = stack([real] if inverse and onesided else [real, imaginary], -1)
    return y.moveaxis(-2, along).astype(x.dtype)


def _fourier_matrices(length: int, inverse: bool, onesided: bool) -> tuple[np.ndarray, np.ndarray]:
    """The real and the imaginary part of the transform, as [given, resulting]."""
    half = length // 2 + 1
    given = np.arange(half if onesided and inverse else length)
    resulting = np.arange(half if onesided and not inverse else length)
    turns = np.outer(given, resulting) % length / length
    factors = np.exp((2j if inverse else -2j) * math.pi * turns)
    if inverse:
        factors /= length
    if inverse and onesided:  # each bin but the outer ones also stands for its mirror image
        factors[1 : (length + 1) // 2] *= 2
    return factors.real, factors.imag


@decomposition("STFT")
def stft(
    x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None, *, onesided: int = 1
) -> Tensor:
    return spectral.stft(x, step, None if window is None else fixed(window), length, onesided=onesided)


@decomposition("MelWeightMatrix", ignores=["output_datatype"])
def mel_weight_matrix(outputs: Sequence[Tensor], *inputs: Tensor) -> Tensor:
    bands, length, rate, low, high = (fixed(x).reshape().astype(np.float64) for x in inputs)
    # On the mel scale, but for a factor
    low = op.Log(1 + low / 700)
    high = op.Log(1 + high / 700)
    mels = arange(bands + 2).astype(np.float64) * ((high - low) / (bands + 2)) + low
    hertz = 700 * (op.Exp(mels) - 1)
    edges = op.Floor((length + 1) * hertz / rate)
    left = edges[:-2]
    center = edges[1:-1]
    right = edges[2:]
    bins = arange(op.Floor(length / 2) + 1).astype(np.float64)[:, None]
    rising = (bins - left) / op.Max(center - left, 1)
    falling = (right - bins) / op.Max(right - center, 1)
    triangles = where(bins.eq(center), 1, where(bins < center, rising, falling))
    return op.Max(triangles, 0).astype(outputs[0].dtype)
