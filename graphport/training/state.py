"""What training changes. A `State` is replaced as a whole, so that a trainer never holds half of a step."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from graphport.ir import Array

_GROWTH = 1.25


@dataclass(frozen=True)
class Parameter:
    """A weight is never written to, so others may keep it. Its moments are updated in place."""

    weight: Array
    moments: tuple[Array, ...]

    def whole(self) -> Array:
        """The weight as the model holds it."""
        return self.weight

    def moved(self, weight: Array, moments: tuple[Array, ...]) -> Parameter:
        return Parameter(weight, moments)

    def copy(self) -> Self:
        return replace(self, weight=self.weight.copy("K"), moments=copy.deepcopy(self.moments))

    def with_zero_moments(self, count: int) -> Self:
        return replace(self, moments=tuple(np.zeros(self.weight.shape, self.weight.dtype) for _ in range(count)))


class RowGradient(NamedTuple):
    """The gradient of an embedding table: a vector for each lookup."""

    rows: Array
    vectors: Array


@dataclass(frozen=True)
class Table(Parameter):
    """An embedding table. Only the rows that have had a gradient take part in updates; the rest can only decay.

    `weight` and the moments hold those rows in the order of `rows`, and then some room for more.
    """

    first: Array  # the whole table as it began
    rows: Array
    decay: float = 1.0  # what all other rows have been multiplied by

    @staticmethod
    def of(first: Array) -> Table:
        return Table(first[:0], (), first, np.zeros(0, np.int64))

    def whole(self) -> Array:
        table = self.first * self.first.dtype.type(self.decay)
        table[self.rows] = self.weight[: len(self.rows)]
        return table

    def moved(self, weight: Array, moments: tuple[Array, ...]) -> Table:
        return replace(self, weight=weight, moments=moments)

    def look_up(self, rows: Array) -> Array:
        slots = self._slots[rows]
        is_held = slots >= 0
        vectors = self.first[rows] * self.first.dtype.type(self.decay)
        vectors[is_held] = self.weight[slots[is_held]]
        return vectors

    def holding(self, rows: Array) -> Table:
        """The same table, in which these rows too take part in updates."""
        new = np.unique(rows[self._slots[rows] < 0] % len(self.first))
        if not new.size:
            return self
        count = len(self.rows) + len(new)
        table = self if count <= len(self.weight) else self._enlarged(min(int(count * _GROWTH), len(self.first)))
        table.weight[len(self.rows) : count] = self.look_up(new)  # the spare room means nothing to `self`
        return replace(table, rows=np.concatenate([self.rows, new]))

    def summed(self, gradient: RowGradient) -> Array:
        """The gradient of `weight`. The table must hold all the rows."""
        width = self.weight.shape[1]
        cells = self._slots[gradient.rows].reshape(-1, 1) * width + np.arange(width)
        # `add.at` is quick only along a single axis, and with NumPy's own dtype object rather than an equal one.
        dtype = np.dtype(self.weight.dtype.name)
        total = np.zeros(self.weight.size, dtype)
        np.add.at(total, cells.ravel(), gradient.vectors.astype(dtype, copy=False).ravel().view(dtype))
        return total.reshape(self.weight.shape)

    @cached_property
    def _slots(self) -> Array:
        """Where each row of the table lies in `weight`, or -1."""
        slots = np.full(len(self.first), -1)
        slots[self.rows] = np.arange(len(self.rows))
        return slots

    def _enlarged(self, capacity: int) -> Table:
        room = [(0, capacity - len(self.weight)), (0, 0)]
        moments = tuple(np.pad(moment, room) for moment in self.moments)
        return replace(self, weight=np.pad(self.weight, room), moments=moments)


Gradient = Array | RowGradient


@dataclass(frozen=True)
class Previous:
    """The way back to the weights from before the last update, which gave a finite loss."""

    kept: Mapping[str, Parameter]  # the others are found by undoing the update
    statistics: Mapping[str, Array]
    coefficients: tuple[float, ...]


@dataclass(frozen=True)
class State:
    parameters: Mapping[str, Parameter]
    statistics: Mapping[str, Array]  # the running means and variances of batch norms in training mode
    steps: int = 0  # updates since the optimizer started
    batches: int = 0  # in all; with the seed, it decides what dropout draws
    pending: Mapping[str, Gradient] = field(default_factory=dict)  # summed over the batches since the last update
    pending_batches: int = 0
    previous: Previous | None = None

    def weight_bytes(self) -> int:
        return sum(parameter.weight.nbytes for parameter in self.parameters.values())

    def proven(self) -> State:
        """The same, once its weights have given a finite loss and need no way back."""
        return State(self.parameters, self.statistics, self.steps, self.batches, self.pending, self.pending_batches)

    def arrays(self) -> Iterator[Array]:
        """Those that may still be views of the model's file."""
        for parameter in self.parameters.values():
            yield parameter.first if isinstance(parameter, Table) else parameter.weight
        yield from self.statistics.values()

    def copy(self) -> State:
        """One that shares nothing that is written to."""
        parameters = {name: parameter.copy() for name, parameter in self.parameters.items()}
        return replace(self, parameters=parameters, pending=copy.deepcopy(self.pending))

    def restarted(self, moment_count: int) -> State:
        """The same weights, for an optimizer that starts afresh. With no moments, it is a cheap snapshot."""
        parameters = {name: each.with_zero_moments(moment_count) for name, each in self.parameters.items()}
        return State(parameters, self.statistics, batches=self.batches)
