"""The chores of importing a node, for every format: operands, attributes, error locations and one report of refusals.

A rule's signature says what it wants:

- Inputs are positional. Each is a `Tensor`, unless it is annotated `Static[...]`, with a class of the format's own
  values, or `Value` for whatever arrives.
- Attributes are keyword-only. A rule names those that it needs, or takes all with `**`. Any other that differs from
  its default is refused, unless the rule's table row `ignores` it.
"""

from __future__ import annotations

import contextlib
import inspect
import logging
import typing
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import ClassVar, TypeAlias, TypeVar

from graphport.errors import GraphportError, InvalidModel, NoOpNameFound, Unsupported, raise_all
from graphport.ir import Array, GraphBuilder, Tensor
from graphport.ir.rules import Operand, Rule
from graphport.ir.values import set_trainable

Value: TypeAlias = object  # what flows along an edge: a Tensor, or one of a format's own kinds, such as a list
T = TypeVar("T")

log = logging.getLogger("graphport")


class Failed(Exception):
    """Stands for the results of a node that was refused, so that the rest of the graph can still be checked."""

    def __init__(self, error: GraphportError) -> None:
        self.error = error


class Driver:
    format: ClassVar[str]
    advice: ClassVar[str] = (
        "If they only prepare the inputs or handle the outputs, leave them out with --inputs and --outputs."
    )

    def __init__(self, builder: GraphBuilder) -> None:
        self.builder = builder
        self.errors: dict[str, GraphportError] = {}

    def weight(self, name: str, array: Array, trainable: bool | None) -> Tensor:
        """`trainable` is None where the file does not say."""
        tensor = self.builder.weight(name, array)
        if trainable is not None:
            set_trainable(tensor.value, trainable)
        return tensor

    # Refusals

    @contextlib.contextmanager
    def importing(self, op: str, node: str) -> Iterator[None]:
        """Name new nodes after this one. A refusal is recorded against it, and leaves as `Failed`."""
        try:
            with self.builder.labeled(node):
                yield
        except GraphportError as error:
            raise self.fail(error.at(op, node)) from None

    def fail(self, error: GraphportError) -> Failed:
        return Failed(self.errors.setdefault(str(error), error))

    def unknown(self, op: str, node: str) -> NoOpNameFound:
        return NoOpNameFound(self.format, {op: [node]}, self.advice)

    def raise_errors(self) -> None:
        unknown: dict[str, list[str]] = defaultdict(list)
        errors: list[GraphportError] = []
        for error in self.errors.values():
            if isinstance(error, NoOpNameFound):
                for op, nodes in error.ops.items():
                    unknown[op] += nodes
            else:
                errors.append(error)
        if unknown:
            errors.append(NoOpNameFound(self.format, unknown, self.advice))
        raise_all(errors)

    # Calling a rule

    def invoke(self, rule: Rule, inputs: Sequence[Value], keywords: Mapping[str, object]) -> list[Value]:
        """The rule's results, as one flat list. An input may be None, or a list of values."""
        try:
            arguments = [self.convert(rule.operand(position), value) for position, value in enumerate(inputs)]
            return flattened([rule(*arguments, **keywords)])
        except (ValueError, LookupError, ArithmeticError, TypeError, AttributeError) as error:
            # Rules take for granted what a framework checks when it builds a model, such as a stride for each axis.
            raise InvalidModel(f"its inputs and attributes do not fit together ({error!r})") from error

    def convert(self, operand: Operand, value: Value) -> Value:
        """An input in the form that the rule asks for."""
        if value is None or operand.annotation is Value:
            return value
        if type(value) is list:
            return [self.convert(operand, item) for item in value]
        wanted = operand.annotation
        if operand.is_static or wanted is inspect.Parameter.empty:
            wanted = Tensor
        if not isinstance(value, wanted):
            value = self.unwrap(value, wanted)
        if not isinstance(value, wanted):
            kind = type(value).__name__
            raise Unsupported(f"its input {operand.name!r} is a {kind}, which graphport cannot give to this op")
        return _static(operand, value) if operand.is_static else value

    def unwrap(self, value: Value, wanted: type) -> Value:
        """For a format with values of its own: what one of them is to a rule that wants this class, often Tensor."""
        return value


def expect(value: Value, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise Unsupported(f"it gets a {type(value).__name__} where graphport needs a {kind.__name__}")
    return value


def as_tensors(values: Iterable[Value]) -> list[Tensor]:
    return [expect(value, Tensor) for value in values]


def distinct_from(inputs: Collection[str], outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A file may use one name for an input and an output, but a graph has one name for each tensor."""
    taken = {*inputs, *outputs}
    renamed = {}
    for key, tensor in outputs.items():
        name = key
        if key in inputs and key != tensor.name:
            while name in taken:
                name += "_out"
            taken.add(name)
            log.warning("The output %s is called %s, since an input has its name", key, name)
        renamed[name] = tensor
    return renamed


def pass_on_failure(values: Iterable[Value]) -> None:
    for value in flattened(values):
        if isinstance(value, Failed):
            raise value.with_traceback(None)


def flattened(values: Iterable[Value]) -> list[Value]:
    flat = []
    for value in values:
        if isinstance(value, list | tuple):
            flat += flattened(value)
        else:
            flat.append(value)
    return flat


def _static(operand: Operand, tensor: Tensor) -> object:
    array = tensor.known
    if array is None:
        raise Unsupported(f"its input {operand.name!r} must be a constant, but is computed as the graph runs")
    container = typing.get_origin(operand.annotation)
    if container in (list, tuple, Sequence):
        items = _items(array, typing.get_args(operand.annotation)[0])
        return tuple(items) if container is tuple else items
    if operand.annotation not in (int, float, bool, str, bytes):
        return array
    if array.size != 1:
        raise InvalidModel(f"its input {operand.name!r} must be a scalar, but has the shape {list(array.shape)}")
    return _items(array, operand.annotation)[0]


def _items(array: Array, kind: type) -> list[object]:
    if kind is str:
        return [item.decode(errors="surrogateescape") for item in array.flat]
    return [kind(item) for item in array.flat]
