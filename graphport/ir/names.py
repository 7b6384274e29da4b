"""Matches the tensor names that users type to those in a graph."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable

from graphport.errors import InvalidInput

_SHOWN = 8


def listed(names: str | Iterable[str]) -> list[str]:
    """One name stands for a list of it."""
    return list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]


def resolve(typed: str, names: Collection[str], what: str = "tensor") -> str:
    """The name meant by `typed`: itself, or `typed:0` as TensorFlow spells a node's first output."""
    for name in (typed, f"{typed}:0"):
        if name in names:
            return name
    if len(names) <= _SHOWN:
        hint = f"; it has {', '.join(map(repr, names)) or 'none'}"
    else:
        close = difflib.get_close_matches(typed, [name for name in names if name][:20_000], 3)
        hint = f"; did you mean {' or '.join(map(repr, close))}?" if close else ""
    raise InvalidInput(f"The model has no {what} called {typed!r}{hint}")
