"""Checks on the numbers and names that configure a run."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import TypeVar

from graphport.errors import InvalidInput

_Row = TypeVar("_Row")


def non_negative(name: str, value: object, below: float = math.inf) -> float:
    if isinstance(value, float | numbers.Real) and 0 <= float(value) < below:
        return float(value)
    limit = "" if below == math.inf else f" and below {below}"
    raise InvalidInput(f"{name} must be a finite number, at least 0{limit}, not {value!r}")


def positive(name: str, value: object) -> float:
    if isinstance(value, numbers.Real) and 0 < float(value) < math.inf:
        return float(value)
    raise InvalidInput(f"{name} must be a finite number above 0, not {value!r}")


def whole(name: str, value: object, least: int) -> int:
    if isinstance(value, numbers.Integral) and least <= int(value) < 1 << 64:
        return int(value)
    raise InvalidInput(f"{name} must be a whole number, at least {least}, not {value!r}")


def row_of(table: Mapping[str, _Row], name: object, what: str) -> _Row:
    if isinstance(name, str) and name in table:
        return table[name]
    raise InvalidInput(f"There is no {what} called {name!r}; choose one of {', '.join(table)}")
