"""Polynomials of anything with arithmetic: a graph's tensors, and a kernel's vector registers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, Self, TypeVar


class _Arithmetic(Protocol):
    def __add__(self, other: float, /) -> Self: ...
    def __mul__(self, other: Self | float, /) -> Self: ...


_Number = TypeVar("_Number", bound=_Arithmetic)


def polynomial(x: _Number, coefficients: Sequence[float]) -> _Number:
    """By Horner's rule. The constant term comes first, and there is at least one more."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total
