"""Puts nodes into a model: where they go, what they are called, and the constants that they share."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar, Token
from dataclasses import dataclass, field
from typing import Self, TypeVar

import onnx_ir as ir

from graphport.errors import InvalidInput
from graphport.ir import values

T = TypeVar("T")

_active: ContextVar[Emitter | None] = ContextVar("emitter", default=None)


def active() -> Emitter | None:
    return _active.get()


@dataclass
class _Scope:
    graph: ir.Graph
    before: ir.Node | None = None  # None appends
    constants: dict[object, ir.Value] = field(default_factory=dict)


class _Names:
    """Names that are unique across a model and its subgraphs. They are gathered only once one is needed."""

    def __init__(self, existing: Iterable[ir.Value | ir.Node]) -> None:
        self._existing = existing
        self._repeats: dict[str, int] = {}

    @functools.cached_property
    def taken(self) -> set[str | None]:
        return {thing.name for thing in self._existing}

    def new(self, stem: str) -> str:
        name = stem
        while name in self.taken:
            self._repeats[stem] = self._repeats.get(stem, 0) + 1
            name = f"{stem}_{self._repeats[stem]}"
        self.taken.add(name)
        return name


def _everywhere(model: ir.Model, things_in: Callable[[ir.Graph], Iterable[T]]) -> Iterator[T]:
    for graph in values.graphs_in(model.graph):
        yield from things_in(graph)


class Emitter:
    """Inside `with emitter:`, ops whose inputs name no builder add their nodes here."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.unnamed: set[ir.Value] = set()  # new values whose names nobody depends on yet
        self.added: list[ir.Node] = []
        self._scopes = [_Scope(model.graph)]
        self.label: str | None = None  # what new nodes and values are named after
        self._tokens: list[Token[Emitter | None]] = []
        self.value_names = _Names(_everywhere(model, values.values_in))
        self.node_names = _Names(_everywhere(model, iter))

    def __enter__(self) -> Self:
        self._tokens.append(_active.set(self))
        return self

    def __exit__(self, *_: object) -> None:
        _active.reset(self._tokens.pop())

    @property
    def opset(self) -> int:
        return self.model.opset_imports[""]

    @property
    def scope(self) -> ir.Graph:
        """The graph that new nodes go to."""
        return self._scopes[-1].graph

    @contextlib.contextmanager
    def labeled(self, label: str | None) -> Iterator[None]:
        """Name new nodes and values after `label`, such as the source node that they come from."""
        outer = self.label
        self.label = label
        try:
            yield
        finally:
            self.label = outer

    @contextlib.contextmanager
    def within(self, graph: ir.Graph) -> Iterator[None]:
        """Send new nodes to the end of `graph`."""
        self._scopes.append(_Scope(graph))
        try:
            with self:
                yield
        finally:
            self._scopes.pop()

    def seek(self, before: ir.Node | None) -> None:
        """Send new nodes ahead of `before`. Within one scope, only ever move forward: constants are reused."""
        self._scopes[-1].before = before

    def new_name(self, stem: str) -> str:
        return self.value_names.new(self._labeled(stem))

    def _labeled(self, stem: str) -> str:
        return f"{self.label}/{stem}" if self.label else stem

    def add(
        self,
        domain: str,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: Mapping[str, ir.Attr],
        outputs: Sequence[ir.Value],
    ) -> ir.Node:
        operands = [None if value is None else self.place(value) for value in inputs]
        for output in outputs:
            output.name = self.new_name(op_type)
        name = self.node_names.new(self._labeled(op_type))
        node = ir.Node(domain, op_type, operands, attributes, outputs=outputs, name=name)
        scope = self._scopes[-1]
        if scope.before is None:
            scope.graph.append(node)
        else:
            scope.graph.insert_before(scope.before, node)
        self.model.opset_imports.setdefault(domain, 1)
        self.unnamed.update(outputs)
        self.added.append(node)
        return node

    def place(self, value: ir.Value) -> ir.Value:
        """A constant lives outside any graph until a node uses it; then it gets one Constant node per scope."""
        tensor = value.const_value
        producer = value.producer()
        if tensor is None or value.is_initializer() or (producer is not None and producer.op_type == "Constant"):
            return value
        small = tensor.size <= values.SMALL and tensor.dtype != ir.DataType.STRING
        key: object = (tensor.dtype, tensor.shape.numpy(), tensor.tobytes()) if small else tensor
        constants = self._scopes[-1].constants
        if key not in constants:
            placed = values.holding(tensor)
            constants[key] = placed
            self.add("", "Constant", [], {"value": ir.AttrTensor("value", tensor)}, [placed])
            self.unnamed.discard(placed)  # shared, so nobody may claim it
        return constants[key]

    def claim(self, value: ir.Value) -> ir.Value:
        """A value of the current graph that equals `value` and is free to be named or to become an output."""
        if value not in self.unnamed or value.graph is not self._scopes[-1].graph:
            copy = ir.Value(type=value.type, shape=value.shape)
            if value.const_value is not None and not value.is_initializer():
                copy.const_value = value.const_value
                self.add("", "Constant", [], {"value": ir.AttrTensor("value", value.const_value)}, [copy])
            else:
                self.add("", "Identity", [value], {}, [copy])
            value = copy
        self.unnamed.discard(value)
        return value

    def set_outputs(self, outputs: Mapping[str, ir.Value]) -> None:
        """Make these the model's outputs, under exactly these names. Inner values give way."""
        graph = self.model.graph
        graph.outputs.clear()
        holders = {value.name: value for value in _everywhere(self.model, values.values_in) if value.name in outputs}
        self.value_names.taken.update(outputs)
        for name, value in outputs.items():
            holder = holders.get(name)
            if holder is not value:
                if holder is not None and holder.graph is graph and holder.is_graph_input():
                    raise InvalidInput(f"an output cannot be called {name!r}: an input is")
                if holder is not None:
                    holder.name = self.value_names.new(name)
                value = self.claim(value)
                holders.pop(value.name, None)
                value.name = name
            self.unnamed.discard(value)
            graph.outputs.append(value)
