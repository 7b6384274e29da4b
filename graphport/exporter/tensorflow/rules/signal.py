"""Fourier transforms. ONNX keeps real and imaginary parts along a last axis; TensorFlow has complex numbers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphport.exporter.tensorflow.ops import tf
from graphport.exporter.tensorflow.registry import composite, setting
from graphport.exporter.tensorflow.rules.shapes import swapping
from graphport.ir import Tensor, arange, constant, op, stack, vector, where, widened


def _complex(x: Tensor) -> Tensor:
    """From a last axis that holds the real part, and perhaps the imaginary one."""
    parts = _fitted(widened(x), constant(2))
    dtype = np.result_type(parts.dtype, np.complex64)
    return tf.Complex(parts[..., 0], parts[..., 1], Tout=dtype).assume(x.shape[:-1])


def _fitted(x: Tensor, length: Tensor) -> Tensor:
    """The last axis cut, or padded with zeros, to this length."""
    return op.Pad(x, vector(0, length - x.dim(-1)), None, [-1])


def _transformed(z: Tensor, length: Tensor, inverse: int, onesided: int) -> Tensor:
    """Along the last axis, with the parts of the result along a further one."""
    real = np.finfo(z.dtype).dtype
    shape = [*z.shape[:-1], None]
    if inverse and onesided:
        y = tf.IRFFT(_fitted(z, length / 2 + 1), vector(length), Treal=real)
        return y.assume(shape).unsqueeze(-1)
    z = (tf.IFFT if inverse else tf.FFT)(_fitted(z, length)).assume(shape)
    z = z[..., : length / 2 + 1] if onesided else z
    return stack([part(z, Tout=real).assume(z.shape) for part in (tf.Real, tf.Imag)], -1)


@composite("DFT")
def dft(
    x: Tensor, length: Tensor | None = None, axis: Tensor | None = None, *, inverse: int = 0, onesided: int = 0
) -> Tensor:
    order = swapping(x.rank, x.rank - 2, (constant(-2) if axis is None else axis.reshape()) % x.rank)

    def swapped(y: Tensor) -> Tensor:
        return tf.Transpose(y, order).assume([None] * x.rank) if order.const is None else y.transpose(order.const)

    z = _complex(swapped(x))
    if length is None:
        length = 2 * (z.dim(-1) - 1) if inverse and onesided else z.dim(-1)
    return swapped(_transformed(z, length.reshape().astype(np.int64), inverse, onesided)).astype(x.dtype)


@composite("STFT")
def stft(
    x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None, *, onesided: int = 1
) -> Tensor:
    x = x.unsqueeze(-1) if x.rank == 2 else x
    length = length.reshape().astype(np.int64) if length is not None else x.dim(1) if window is None else window.dim(0)
    frames = x[:, arange(0, x.dim(1) - length + 1, step.reshape())[:, None] + arange(length)]
    frames = frames if window is None else widened(frames) * widened(setting(window))[:, None]
    return _transformed(_complex(frames), length, 0, onesided).astype(x.dtype)


@composite("MelWeightMatrix")
def mel_weight_matrix(outputs: Sequence[Tensor], *inputs: Tensor) -> Tensor:
    bands, length, rate, low, high = (setting(x).reshape().astype(np.float64) for x in inputs)
    # On the mel scale, but for a factor
    low = op.Log(1 + low / 700)
    high = op.Log(1 + high / 700)
    hertz = 700 * (op.Exp(arange(bands + 2).astype(np.float64) * ((high - low) / (bands + 2)) + low) - 1)
    edges = op.Floor((length + 1) * hertz / rate)
    left = edges[:-2]
    center = edges[1:-1]
    right = edges[2:]
    bins = arange(op.Floor(length / 2) + 1).astype(np.float64)[:, None]
    rising = (bins - left) / op.Max(center - left, 1)
    falling = (right - bins) / op.Max(right - center, 1)
    return op.Max(where(bins.eq(center), 1, where(bins < center, rising, falling)), 0).astype(outputs[0].dtype)
