"""Fourier transforms. ONNX keeps real and imaginary parts along a last axis; TensorFlow has complex numbers."""

from __future__ import annotations

import numpy as np

from graphport.exporter.tensorflow.ops import emit, tf
from graphport.exporter.tensorflow.registry import early_rule
from graphport.ir import Tensor, constant, stack, vector, widened
from graphport.passes.decompose.shapes import swapping
from graphport.passes.decompose.signal import fitted, transform_length


@early_rule("DFT")
def dft(
    x: Tensor, length: Tensor | None = None, axis: Tensor | None = None, *, inverse: int = 0, onesided: int = 0
) -> Tensor:
    axis = constant(-2) if axis is None else axis.reshape()
    order = swapping(x.rank, x.rank - 2, axis % x.rank)
    z = _as_complex(_reordered(x, order))
    length = transform_length(length, z.dim(-1), inverse, onesided)
    y = _real_inverse(z, length) if inverse and onesided else _transformed(z, length, inverse, onesided)
    return _reordered(y, order).astype(x.dtype)


def _reordered(x: Tensor, order: Tensor) -> Tensor:
    if order.const is not None:
        return x.transpose(order.const)
    return tf.Transpose(x, order).assume([None] * x.rank)


def _as_complex(x: Tensor) -> Tensor:
    """From a last axis that holds the real part, and perhaps the imaginary one."""
    parts = fitted(widened(x), constant(2))
    dtype = np.result_type(parts.dtype, np.complex64)
    return tf.Complex(parts[..., 0], parts[..., 1], Tout=dtype).assume(x.shape[:-1])


def _real_inverse(z: Tensor, length: Tensor) -> Tensor:
    y = tf.IRFFT(fitted(z, length / 2 + 1), vector(length), Treal=np.finfo(z.dtype).dtype)
    return y.assume([*z.shape[:-1], None]).unsqueeze(-1)


def _transformed(z: Tensor, length: Tensor, inverse: int, onesided: int) -> Tensor:
    """Along the last axis, with the parts of the result along a further one."""
    spectrum = emit("IFFT" if inverse else "FFT", fitted(z, length)).assume([*z.shape[:-1], None])
    if onesided:
        spectrum = spectrum[..., : length / 2 + 1]
    parts = [emit(part, spectrum, Tout=np.finfo(z.dtype).dtype) for part in ("Real", "Imag")]
    return stack([part.assume(spectrum.shape) for part in parts], -1)
