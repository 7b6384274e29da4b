"""The optimizers' arithmetic, as PyTorch does it, written once for graph tensors, NumPy arrays and vector registers.

An updater takes a weight, its gradient, its moments and some coefficients. It returns the new weight and moments.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

Updater = Callable[[Any, Any, Sequence[Any], Sequence[Any], Callable[[Any], Any]], list[Any]]


def _descent(w: Any, g: Any, moments: Sequence[Any], coefficients: Sequence[Any], sqrt: Any) -> list[Any]:
    rate, decay = coefficients[:2]
    return [w - rate * (g + decay * w)]


def _momentum(w: Any, g: Any, moments: Sequence[Any], coefficients: Sequence[Any], sqrt: Any) -> list[Any]:
    rate, decay, momentum = coefficients[:3]
    velocity = momentum * moments[0] + (g + decay * w)
    return [w - rate * velocity, velocity]


def _adam(w: Any, g: Any, moments: Sequence[Any], coefficients: Sequence[Any], sqrt: Any) -> list[Any]:
    rate, decay, shrink, mean_share, square_share, correction, epsilon = coefficients
    g = g + decay * w
    mean = moments[0] + mean_share * (g - moments[0])
    square = moments[1] + square_share * (g * g - moments[1])
    return [shrink * w - rate * mean / (sqrt(square) * correction + epsilon), mean, square]


UPDATERS: tuple[Updater, ...] = (_descent, _momentum, _adam)  # by how many moments each keeps
COEFFICIENTS = 7  # the most that one takes
