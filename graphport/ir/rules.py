"""The one kind of rule table. A rule's signature is its op's schema: inputs are positional, attributes are keywords."""

from __future__ import annotations

import fnmatch
import importlib
import inspect
import pkgutil
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Annotated, Any, TypeAlias, TypeVar

import numpy as np

from graphport.errors import Unsupported

T = TypeVar("T")
RuleFunction: TypeAlias = Callable[..., Any]
_Function = TypeVar("_Function", bound=RuleFunction)

# An input that must be known while the graph is built: an int, float, bool, str, a list of one of those, or an array.
Static: TypeAlias = Annotated[T, "static"]


@dataclass(frozen=True)
class Operand:
    """What a rule asks for in one position. In a list, or where None will do, this describes the items."""

    name: str
    annotation: Any
    is_static: bool = False


class Rule:
    """A function for one op, and the attributes that it may leave unread."""

    def __init__(self, function: RuleFunction, ignores: Iterable[str] = ()) -> None:
        self.function = function
        self._ignores = tuple(ignores)

    def __call__(self, *inputs: object, **attributes: object) -> Any:
        return self.function(*inputs, **attributes)

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @cached_property
    def keywords(self) -> frozenset[str]:
        return frozenset(p.name for p in self.signature.parameters.values() if p.kind == p.KEYWORD_ONLY)

    @cached_property
    def takes_all(self) -> bool:
        return any(p.kind == p.VAR_KEYWORD for p in self.signature.parameters.values())

    def reads(self, attribute: str) -> bool:
        return self.takes_all or attribute in self.keywords

    def select(self, attributes: Mapping[str, T]) -> dict[str, T]:
        """Those of the attributes that the rule reads."""
        return {name: value for name, value in attributes.items() if self.reads(name)}

    def unread(self, attributes: Iterable[str]) -> list[str]:
        """Those that the rule neither reads nor declares harmless."""
        return [name for name in attributes if not self.reads(name) and not self._ignored(name)]

    def refuse_unread(self, attributes: Mapping[str, object], defaults: Mapping[str, object]) -> None:
        """An attribute that nothing reads must have its default, or the result could be silently wrong."""
        changed = [name for name in self.unread(attributes) if not _is_default(attributes[name], defaults.get(name))]
        if changed:
            settings = ", ".join(f"{name}={attributes[name]!r:.80}" for name in changed)
            raise Unsupported(f"graphport does not implement {settings}")

    def operand(self, position: int) -> Operand:
        """The last one stands for all further positions."""
        return self._operands[min(position, len(self._operands) - 1)]

    def _ignored(self, attribute: str) -> bool:
        return _matches_any(attribute, self._ignores)

    @cached_property
    def _operands(self) -> list[Operand]:
        parameters = inspect.signature(self.function, eval_str=True).parameters.values()
        return [_operand(p.name, p.annotation) for p in parameters if p.kind < p.KEYWORD_ONLY]


class RuleTable(dict[str, Rule]):
    """One rule for each op. `ignores` names attributes that change no result; a name may hold wildcards."""

    def __init__(self, *, ignores: Iterable[str] = (), **rows: RuleFunction) -> None:
        self._ignores = tuple(ignores)
        self.add(rows)

    def on(self, *ops: str, ignores: Iterable[str] = ()) -> Callable[[_Function], _Function]:
        """A decorator that enters a function for these ops."""

        def register(function: _Function) -> _Function:
            self.add(dict.fromkeys(ops, function), ignores=ignores)
            return function

        return register

    def add(self, rows: Mapping[str, RuleFunction], *, ignores: Iterable[str] = ()) -> None:
        for op, function in rows.items():
            assert op not in self, f"{op} has two rules"
            self[op] = Rule(function, (*self._ignores, *ignores))


def load_rules(package: str) -> None:
    """Import every module of a package, so that a new file of rules needs no entry anywhere."""
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{module.name}")


def op_set(names: str) -> frozenset[str]:
    """The ops named in a string, between spaces."""
    return frozenset(names.split())


@lru_cache(maxsize=1024)
def _matches_any(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _operand(name: str, annotation: object) -> Operand:
    container = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if container is Annotated:
        return Operand(name, arguments[0], is_static=True)
    if container in (Sequence, list):
        return _operand(name, arguments[0])
    if container in (typing.Union, types.UnionType):
        options = [option for option in arguments if option is not types.NoneType]
        if len(options) == 1:
            return _operand(name, options[0])
    return Operand(name, annotation)


def _is_default(value: object, default: object) -> bool:
    if value is None:
        return True
    if isinstance(value, np.ndarray) or isinstance(default, np.ndarray):
        return np.array_equal(value, default)  # type: ignore[arg-type]
    return value == default
