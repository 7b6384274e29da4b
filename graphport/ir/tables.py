"""Tables that are keyed by the names of ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


def op_set(names: str) -> frozenset[str]:
    """The ops named in a string, between spaces."""
    return frozenset(names.split())


class RuleTable(dict[str, Callable[..., Any]]):
    """One function for each op."""

    def on(self, *op_types: str) -> Callable[[_Function], _Function]:
        """A decorator that enters a function for these ops."""

        def register(function: _Function) -> _Function:
            self.update(dict.fromkeys(op_types, function))
            return function

        return register
