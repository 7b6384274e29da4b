"""Powers of moderate float32 numbers to about six digits, for primitives. They need no division."""

from collections.abc import Callable

import numpy as np

from graphport.maths.polynomials import polynomial
from graphport.runtime.kernels.compiler import Register, Scalar
from graphport.runtime.kernels.vector import bits_of, every, from_bits, mantissa_and_exponent

_EXPONENT_ONE = 1 << 23  # the lowest bit of the exponent field
_ROUNDER = 1.5 * _EXPONENT_ONE + 127  # adding this to x leaves the exponent field of 2ˣ, rounded, in the lowest bits


def is_moderate(x: Register, exponent: Scalar) -> Scalar:
    """Whether the power is sure to be a normal number."""
    return every((x > 2.0**-30) & (x < 2.0**30)) & (exponent > -4) & (exponent < 4)


def quick_power(x: Register, exponent: Scalar) -> Register:
    mantissa, scaled_exponent = mantissa_and_exponent(x)
    excess = mantissa - 1
    log2_over_excess = _fit(lambda excess: np.log2(1 + excess) / excess, 0.5**0.5 - 1, 2**0.5 - 1, degree=6)
    return quick_exp2(
        (scaled_exponent * (1 / _EXPONENT_ONE) + excess * polynomial(excess, log2_over_excess)) * exponent
    )


def quick_exp2(x: Register) -> Register:
    """From -126, up to 128, which gives infinity. NaN stays NaN."""
    rounded = x + _ROUNDER
    of_fraction = polynomial(x - (rounded - _ROUNDER), _fit(np.exp2, -0.5, 0.5, degree=5))
    return of_fraction * from_bits(bits_of(rounded) * _EXPONENT_ONE, x)


def _fit(function: Callable[[np.ndarray], np.ndarray], low: float, high: float, degree: int) -> list[float]:
    series = np.polynomial.Chebyshev.interpolate(function, degree, [low, high])
    return list(map(float, series.convert(kind=np.polynomial.Polynomial).coef))
