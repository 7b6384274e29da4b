"""Complex numbers. Standard ops take them in the IR; these own ops lead in and out, until `passes.complex`."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphport.errors import InvalidInput
from graphport.ir import Array, Tensor, native_op, op, opaque, where, zeros_like
from graphport.maths import elementary


def is_complex(x: Tensor) -> bool:
    return x.dtype.kind == "c"


def part_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type of a complex type's parts. A real type is its own."""
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def _join(re: Array, im: Array) -> Array:
    z = np.empty(np.broadcast_shapes(re.shape, im.shape), np.result_type(re, np.complex64))
    # Re + 1j·im would turn an infinite part into NaN
    z.real = re
    z.imag = im
    return z


@native_op(_join, tensorflow="Complex")
def complex_of(re: Tensor, im: Tensor) -> Tensor:
    """re + i·im, with broadcasting."""
    if re.dtype != im.dtype or re.dtype not in (np.float32, np.float64):
        raise InvalidInput(f"the parts must both be float32 or float64, not {re.dtype} and {im.dtype}")
    return opaque(np.result_type(re.dtype, np.complex64), (re + im).known_shape)


@native_op(lambda z: z.real.copy(), tensorflow="Real")
def real_part(z: Tensor) -> Tensor:
    """The real part. For ONNX, complex tensors inside a model become pairs of real ones."""
    return opaque(part_type(z.dtype), z.known_shape)


@native_op(lambda z: z.imag.copy(), tensorflow="Imag")
def imaginary_part(z: Tensor) -> Tensor:
    """The imaginary part."""
    return opaque(part_type(z.dtype), z.known_shape)


# These take real tensors too, so that an algorithm is written once for both kinds.


def real(z: Tensor) -> Tensor:
    return real_part(z) if is_complex(z) else z


def imag(z: Tensor) -> Tensor:
    return imaginary_part(z) if is_complex(z) else zeros_like(z)


def conj(z: Tensor) -> Tensor:
    return complex_of(real(z), -imag(z)) if is_complex(z) else z


def adjoint(x: Tensor) -> Tensor:
    """The conjugate transpose of the last two axes."""
    return conj(op.Einsum(x, equation="...ij->...ji") if x.known_shape is None else x.swapaxes(-1, -2))


def squared_modulus(z: Tensor) -> Tensor:
    return real(z * conj(z))


def modulus(z: Tensor) -> Tensor:
    if not is_complex(z):
        return abs(z)
    re = real(z)
    im = imag(z)
    # In units of the larger part, the squares neither overflow nor vanish.
    larger = op.Max(abs(re), abs(im))
    is_origin = larger.eq(0)
    unit = where(is_origin | op.IsInf(larger), 1, larger)
    re = where(is_origin, 1, re) / unit  # the root has no slope at 0
    im = im / unit
    return where(is_origin, 0, unit * op.Sqrt(re * re + im * im))


def angle(z: Tensor) -> Tensor:
    return elementary.atan2(imag(z), real(z))


def polar(size: Tensor, turn: Tensor) -> Tensor:
    return complex_of(size * op.Cos(turn), where(turn.eq(0), turn, size * op.Sin(turn)))
