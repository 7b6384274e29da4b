"""What a reader makes of a file: nodes with attributes, joined by the names of tensors."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

from graphport.errors import GraphportError, InvalidModel
from graphport.importer.driver import flattened
from graphport.ir import Array, Port

Input: TypeAlias = "str | list[Input] | None"  # a tensor's name, a list of inputs, or one that is left out


@dataclass(eq=False)
class Node:
    name: str
    op: str
    inputs: Sequence[Input]
    outputs: Sequence[str]
    attributes: Mapping[str, object] = field(default_factory=dict)
    defaults: Mapping[str, object] = field(default_factory=dict)  # of the attributes, if the format has a schema
    keyword_inputs: Mapping[str, Input] = field(default_factory=dict)
    after: Sequence[str] = ()  # tensors that must be computed first, though the rule does not get them
    error: GraphportError | None = None  # what is wrong with it, to be reported if it is needed

    def reads(self) -> Iterator[str]:
        names = flattened([*self.inputs, *self.keyword_inputs.values(), *self.after])
        return (name for name in names if isinstance(name, str))


@dataclass(eq=False)
class Stored:
    """An array in the file. One object is one weight, however many tensors or programs refer to it."""

    name: str
    array: Array
    is_weight: bool = True  # otherwise a constant, which folds
    trainable: bool | None = None  # None if the file does not say


@dataclass(eq=False)
class Program:
    """A model, or a branch, body or nested model inside one."""

    inputs: Mapping[str, str]  # tensors, by the names that users know them by
    outputs: Mapping[str, str]
    nodes: Sequence[Node]  # in any order
    stored: Mapping[str, Stored] = field(default_factory=dict)
    declared: Mapping[str, Port] = field(default_factory=dict)  # what the file says of tensors; inputs need an entry
    effects: Sequence[str] = ()  # tensors to compute though no output needs them, such as a write to a variable

    @cached_property
    def producers(self) -> dict[str, Node]:
        found: dict[str, Node] = {}
        for node in self.nodes:
            for name in node.outputs:
                if found.setdefault(name, node) is not node:
                    raise InvalidModel(f"the tensor {name!r} is written twice", op=node.op, node=node.name)
        return found

    def schedule(self, wanted: Iterable[str], given: Collection[str]) -> list[Node]:
        """The nodes that lead from `given` to `wanted`, each after those that it reads."""
        order: dict[Node, None] = {}
        path: dict[Node, None] = {}
        pending = [iter(wanted)]
        while pending:
            name = next(pending[-1], None)
            if name is None:
                pending.pop()
                if path:
                    finished, _ = path.popitem()
                    order[finished] = None
                continue
            node = self.producers.get(name)
            if node is None or name in given or node in order:
                continue
            if node in path:
                raise InvalidModel("it is part of a cycle", op=node.op, node=node.name)
            path[node] = None
            pending.append(node.reads())
        return list(order)
