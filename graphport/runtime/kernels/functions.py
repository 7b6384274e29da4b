"""The activation functions that need more than `vector` has, within a few units in the last place."""

import math
from typing import Any

from graphport.runtime.kernels.compiler import primitive
from graphport.runtime.kernels.vector import absolute, exp, polynomial, where

# Near zero, the closed forms subtract nearly equal numbers, so a few terms of the Taylor series stand in.
_TANH_SERIES = [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835]
_ERF_SERIES = [2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(6)]
_ERFC_FIT = [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]  # Abramowitz and Stegun, 7.1.26


@primitive(lambda x: x)
def sigmoid(x: Any) -> Any:
    return 1 / (1 + exp(-x))


@primitive(lambda x: x)
def tanh(x: Any) -> Any:
    near = 0.3 if x.type.dtype.bitwidth == 32 else 0.03
    return where(absolute(x) < near, x * polynomial(x * x, _TANH_SERIES), 1 - 2 / (1 + exp(2 * x)))


@primitive(lambda x: x)
def erf(x: Any) -> Any:
    """For float32."""
    size = absolute(x)
    far = 1 - polynomial(1 / (1 + 0.3275911 * size), _ERFC_FIT) * exp(-x * x)
    return where(size < 0.5, x * polynomial(x * x, _ERF_SERIES), where(x < 0, -far, far))
