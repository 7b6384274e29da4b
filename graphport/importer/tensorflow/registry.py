"""`@tf_rule`: how one TensorFlow op becomes IR. Rules live in `rules/`, by family.

A rule's signature says what it wants:

- Inputs are positional, in the OpDef's order; one that is a list comes as a list. Each is a `Tensor`, unless it is
  annotated `Static[...]`, with a class from `values.py` or a subclass of one, or `Value` for whatever arrives.
- Attributes are keyword-only, decoded as `schemas.tensorflow.attributes` describes. A rule names only those that it
  needs, or takes all with `**`. The OpDef's defaults fill the gaps; the rule's own default serves for an op that has
  no such attribute.
- Three more keywords are on offer: `op_name`, `wanted` (the numbers of the outputs in use) and `importer`.

It returns its output, or a sequence of them in the OpDef's order. Outputs that it cannot give may be None, or left
off the end; the node is refused only if they are in use.
"""

from __future__ import annotations

import importlib
import inspect
import pkgutil
import types
import typing
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Annotated, Any, TypeAlias, TypeVar

import numpy as np

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.tensorflow.values import Deferred, Reference, Value, resolved
from graphport.ir import Tensor
from graphport.schemas.tensorflow.opdefs import OpDef

T = TypeVar("T")
RuleFunction = TypeVar("RuleFunction", bound=Callable[..., Any])

# An input that must be known on import, as an int, float, bool, str, a list of one of those, or an array.
Static: TypeAlias = Annotated[T, "static"]

_RULES: dict[tuple[str, bool], Rule] = {}


def tf_rule(*names: str, variant: bool = False) -> Callable[[RuleFunction], RuleFunction]:
    """Register a rule for these ops; with `variant`, for their nodes whose `T` or `element_dtype` is variant."""

    def register(function: RuleFunction) -> RuleFunction:
        for name in names:
            assert (name, variant) not in _RULES, f"{name} has two rules"
            _RULES[name, variant] = Rule(function)
        return function

    return register


def find_rule(name: str, variant: bool = False) -> Rule | None:
    rules = _all_rules()
    return rules.get((name, variant)) or rules.get((name, False))


def rule_names() -> set[str]:
    return {name for name, _ in _all_rules()}


class Rule:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    @cached_property
    def keywords(self) -> list[str]:
        return [p.name for p in self._parameters if p.kind == p.KEYWORD_ONLY]

    def keywords_for(self, opdef: OpDef) -> list[str]:
        takes_all = any(p.kind == p.VAR_KEYWORD for p in self._parameters)
        return [*self.keywords, *opdef.attrs] if takes_all else self.keywords

    def convert(self, position: int, name: str, value: Value) -> Any:
        """The input called `name` in the form that the rule asks for."""
        return self._converters[min(position, len(self._converters) - 1)](name, value)

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function, eval_str=True).parameters.values())

    @cached_property
    def _converters(self) -> list[Callable[[str, Value], Any]]:
        return [_converter(p.annotation) for p in self._parameters if p.kind < p.KEYWORD_ONLY]


@cache
def _all_rules() -> dict[tuple[str, bool], Rule]:
    package = importlib.import_module(f"{__package__}.rules")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
    return _RULES


def _converter(annotation: Any) -> Callable[[str, Value], Any]:
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if annotation is Value:
        return lambda name, value: value
    if origin is Annotated:
        return lambda name, value: _static(name, value, arguments[0])
    if origin in (Sequence, list):
        return _converter(arguments[0])
    if origin in (typing.Union, types.UnionType):
        options = [option for option in arguments if option is not type(None)]
        if len(options) == 1:
            return _converter(options[0])
    classes = Tensor if annotation is inspect.Parameter.empty else annotation
    return lambda name, value: _instance(name, value, classes)


def _instance(name: str, value: Value, classes: Any) -> Value:
    if isinstance(value, Deferred) and not isinstance(value, classes):
        value = value.resource if isinstance(value, Reference) and isinstance(value.resource, classes) else value.read()
    if not isinstance(value, classes):
        raise Unsupported(f"its input {name!r} is a {type(value).__name__}, which graphport cannot give to this op")
    return value


def _static(name: str, value: Value, kind: Any) -> Any:
    array = _instance(name, resolved(value), Tensor).known
    if array is None:
        raise Unsupported(f"its input {name!r} must be a constant, but is computed as the graph runs")
    origin = typing.get_origin(kind)
    if origin in (list, tuple, Sequence):
        items = [_scalar(item, typing.get_args(kind)[0]) for item in array.flat]
        return tuple(items) if origin is tuple else items
    if kind not in (int, float, bool, str, bytes):
        return array
    if array.size != 1:
        raise InvalidModel(f"its input {name!r} must be a scalar, but has the shape {list(array.shape)}")
    return _scalar(np.ravel(array)[0], kind)


def _scalar(item: Any, kind: type) -> Any:
    return item.decode(errors="surrogateescape") if kind is str else kind(item)
