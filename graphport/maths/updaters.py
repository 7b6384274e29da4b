"""The optimizers' arithmetic, as PyTorch does it, written once for graph tensors, NumPy arrays and vector registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar, cast


class Operand(Protocol):
    """A tensor, an array, a register or a number. A formula mixes those of one kind, and numbers."""

    def __add__(self, other: Any, /) -> Operand: ...
    def __sub__(self, other: Any, /) -> Operand: ...
    def __mul__(self, other: Any, /) -> Operand: ...
    def __truediv__(self, other: Any, /) -> Operand: ...


_Kind = TypeVar("_Kind", bound=Operand)
Operands: TypeAlias = Sequence[Operand]
Root: TypeAlias = Callable[[Any], Operand]  # the square root for that kind

COEFFICIENTS = 8  # the most that an updater takes
MOMENTS = 2  # the most that one keeps


@dataclass(frozen=True)
class Updater:
    formula: Callable[[Operand, Operand, Operands, Operands, Root], list[Operand]]
    moments: tuple[str, ...] = ()  # the names of what it keeps for each weight

    def __call__(self, w: _Kind, g: _Kind, moments: Sequence[_Kind], coefficients: Operands, sqrt: Root) -> list[_Kind]:
        """The new weight, then its new moments. The first coefficient scales the gradient, as clipping does."""
        scale, *others = coefficients
        return cast(list[_Kind], self.formula(w, _times(scale, g), moments, others, sqrt))


def _descent(w: Operand, g: Operand, moments: Operands, coefficients: Operands, sqrt: Root) -> list[Operand]:
    rate, decay = coefficients[:2]
    return [w - rate * _decayed(g, w, decay)]


def _momentum(w: Operand, g: Operand, moments: Operands, coefficients: Operands, sqrt: Root) -> list[Operand]:
    rate, decay, momentum = coefficients[:3]
    velocity = momentum * moments[0] + _decayed(g, w, decay)
    return [w - rate * velocity, velocity]


def _adam(w: Operand, g: Operand, moments: Operands, coefficients: Operands, sqrt: Root) -> list[Operand]:
    rate, decay, shrink, mean_share, square_share, correction, epsilon = coefficients
    g = _decayed(g, w, decay)
    mean = moments[0] + mean_share * (g - moments[0])
    square = moments[1] + square_share * (g * g - moments[1])
    return [_times(shrink, w) - rate * mean / (sqrt(square) * correction + epsilon), mean, square]


def before_adam(w: Operand, moments: Operands, coefficients: Operands, sqrt: Root) -> Operand:
    """The weight from which `ADAM` made this one and these moments, but for rounding."""
    _, rate, _, shrink, _, _, correction, epsilon = coefficients
    mean, square = moments
    return (w + rate * mean / (sqrt(square) * correction + epsilon)) / shrink


# NumPy makes a pass over an array for each operation, so those that change nothing are left out.


def _times(factor: Operand, x: Operand) -> Operand:
    return x if isinstance(factor, float) and factor == 1 else factor * x


def _decayed(g: Operand, w: Operand, decay: Operand) -> Operand:
    return g if isinstance(decay, float) and decay == 0 else g + decay * w


DESCENT = Updater(_descent)
MOMENTUM = Updater(_momentum, ("velocity",))
ADAM = Updater(_adam, ("mean", "square"))

UPDATERS = (DESCENT, MOMENTUM, ADAM)  # the update kernel holds each of these
