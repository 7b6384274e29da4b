"""Every way in which graphport refuses. Anything else that escapes is a bug."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

_LISTED = 20  # further errors that a message spells out
_FEW = 3  # errors with one cause


@dataclass(frozen=True)
class Problem:
    """One thing in the way. `code` is the name of the error class that reports it."""

    code: str
    message: str
    op: str | None = None
    node: str | None = None

    def __str__(self) -> str:
        where = f"node {self.node!r} ({self.op}): " if self.node is not None else ""
        return where + self.message


class GraphportError(Exception):
    """The base of all refusals; `problems` lists everything that is in the way."""

    def __init__(self, message: str, *, op: str | None = None, node: str | None = None) -> None:
        super().__init__(message)
        self.problems = [Problem(type(self).__name__, message, op, node)]
        self.file: str | None = None
        self.others: list[GraphportError] = []

    def describe(self) -> str:
        return str(self.problems[0])

    def __str__(self) -> str:
        """Errors that differ only in their node are told once, unless they are few."""
        by_cause: dict[str, list[GraphportError]] = {}
        for error in (self, *self.others):
            by_cause.setdefault(error.args[0], []).append(error)
        lines = []
        for errors in by_cause.values():
            told = [f"{type(error).__name__}: {error.describe()}" for error in errors]
            if len(told) > _FEW:
                told = [f"{told[0]} (and at {len(told) - 1} more nodes)"]
            lines += told
        lines[0] = lines[0].removeprefix(f"{type(self).__name__}: ")
        if self.file:
            lines[0] += f" [in {self.file}]"
        if len(lines) > 1 + _LISTED:
            lines[1 + _LISTED :] = [f"... and {len(lines) - 1 - _LISTED} more; `graphport validate` lists them all"]
        return "\n".join(lines)

    def at(self, op: str, node: str | None) -> GraphportError:
        """Name the node at fault, unless a deeper caller already has."""
        self.problems = [
            replace(problem, op=op, node=node) if problem.node is None else problem for problem in self.problems
        ]
        return self

    def __reduce__(self) -> tuple[object, ...]:
        # Subclasses have their own constructors, and errors cross process boundaries on a cluster.
        return Exception.__new__, (type(self), *self.args), self.__dict__


class InvalidModel(GraphportError):
    """A model file is damaged, or breaks its format's rules."""


class InvalidInput(GraphportError):
    """A tensor, name or option does not fit the model."""


class Unsupported(GraphportError):
    """The model is sound, but graphport or the target cannot do this exactly."""


class Diverged(GraphportError):
    """Training met a loss or a weight that is not finite. The trainer holds the last good weights."""


class WriteFailed(GraphportError):
    """An output could not be written. Whatever stood at its path is untouched."""


class _OpsError(GraphportError):
    """An error about kinds of op; `ops` maps each op's name to the names of its nodes."""

    def __init__(self, headline: str, ops: Mapping[str, Sequence[str]], advice: str) -> None:
        self.ops = {op: list(nodes) for op, nodes in sorted(ops.items())}
        listing = ", ".join(f"{op} ({_count(nodes)})" for op, nodes in self.ops.items())
        super().__init__(f"{headline} {listing}. {advice}")
        self.problems = [
            Problem(type(self).__name__, f"{headline} {op}. {advice}", op, node)
            for op, nodes in self.ops.items()
            for node in nodes
        ]

    def describe(self) -> str:
        return str(self.args[0])


class NoOpNameFound(_OpsError):
    """Ops have no name in `format`: they cannot be written to it, or nothing maps to them on import."""

    def __init__(self, format: str, ops: Mapping[str, Sequence[str]], advice: str) -> None:
        super().__init__(f"No {format} op name found for", ops, advice)
        self.format = format


class NotDifferentiable(_OpsError):
    """Ops on the path of a gradient have no derivative."""

    def __init__(self, ops: Mapping[str, Sequence[str]], advice: str) -> None:
        super().__init__("No derivative for", ops, advice)


def raise_all(errors: Iterable[GraphportError | None]) -> None:
    """Raise the errors as one, if there are any. Missing ops lead, since they often cause the rest."""
    found = sorted(filter(None, errors), key=lambda error: not isinstance(error, _OpsError))
    if found:
        first, *rest = found
        for error in rest:
            first.problems += error.problems
            first.others += [error, *error.others]
        raise first


@contextlib.contextmanager
def naming_file(file: object) -> Iterator[None]:
    """Name the file at fault in any refusal, unless a deeper caller already has."""
    try:
        yield
    except GraphportError as error:
        if error.file is None and file is not None:
            error.file = str(file)
        raise


@contextlib.contextmanager
def reading(file: object, what: str = "data") -> Iterator[None]:
    """As `naming_file`, for a file other than a model. The system's failure to read it becomes a refusal too."""
    with naming_file(file):
        try:
            yield
        except OSError as error:
            raise InvalidInput(f"Cannot read the {what}: {error.strerror or error}") from None


def abridged(items: Sequence[str], most: int) -> str:
    """A list for a message, such as "a, b and 3 more"."""
    shown = ", ".join(items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def _count(nodes: Sequence[str]) -> str:
    return f"node {nodes[0]!r}" if len(nodes) == 1 else f"{len(nodes)} nodes, first {nodes[0]!r}"
