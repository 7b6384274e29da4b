"""What flows along a TensorFlow edge while a graph is imported: a `Tensor`, or one of the kinds here."""

from __future__ import annotations

import contextlib
import dataclasses
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Hashable, Iterator
from typing import Self

from graphport.importer.driver import Failed, Value
from graphport.ir import Tensor


class Composite:
    """A value made of tensors, such as a list. Subclass it with a frozen dataclass.

    Its `Tensor` fields, and its tuples of them, are carried through If and Loop one by one.
    """

    def parts(self) -> list[Tensor]:
        parts: list[Tensor] = []
        for field in self._fields().values():
            parts += field if isinstance(field, tuple) else [field]
        return parts

    def with_parts(self, parts: Iterator[Tensor]) -> Self:
        """The same kind of value, made of as many tensors as it takes from `parts`."""
        changes: dict[str, Tensor | tuple[Tensor, ...]] = {}
        for name, field in self._fields().items():
            if isinstance(field, tuple):
                changes[name] = tuple(next(parts) for _ in field)
            else:
                changes[name] = next(parts)
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def like(self, other: Self) -> Self:
        """This value in a form whose parts pair up with those of `other.like(self)`."""
        return self

    def form(self) -> Hashable:
        """Equal for two values whose parts pair up as they are."""
        return len(self.parts())

    def _fields(self) -> dict[str, Tensor | tuple[Tensor, ...]]:
        return {name: field for name, field in vars(self).items() if _holds_tensors(field)}


def _holds_tensors(field: object) -> bool:
    if isinstance(field, tuple):
        return all(isinstance(item, Tensor) for item in field)
    return isinstance(field, Tensor)


class Deferred(ABC):
    """Stands for a tensor until a rule needs one."""

    @abstractmethod
    def read(self) -> Value: ...


def resolved(value: Value) -> Value:
    return value.read() if isinstance(value, Deferred) else value


class Restart(Exception):
    """The import made an assumption that proved false. It has taken note, and must begin again."""


class Store:
    """The current contents of every resource."""

    def __init__(self) -> None:
        self.contents: ChainMap[Resource, Value] = ChainMap()

    @contextlib.contextmanager
    def branch(self) -> Iterator[dict[Resource, Value]]:
        """Undo all writes on leaving. By then the dict holds those to resources that were there before."""
        outer = self.contents
        written: dict[Resource, Value] = {}
        self.contents = outer.new_child(written)
        try:
            yield written
        finally:
            self.contents = outer
            for resource in [resource for resource in written if resource not in outer]:
                del written[resource]


class Resource:
    """A handle to something that ops change in place: a variable, a table or a TensorArray."""

    def __init__(self, store: Store, name: str) -> None:
        self.store = store
        self.name = name

    def get(self) -> Value:
        value = self.store.contents[self]
        if isinstance(value, Failed):
            raise value.error
        return resolved(value)

    def set(self, value: Value) -> None:
        self.store.contents[self] = value


@dataclasses.dataclass(frozen=True)
class Reference(Deferred):
    """A TensorFlow 1 variable, which is both a handle and, to the ops that take no handle, its value."""

    resource: Resource

    def read(self) -> Value:
        return self.resource.get()
