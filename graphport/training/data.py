"""Samples: which arrays go with which inputs, which are held out, and how they are dealt into batches."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from graphport import sources
from graphport.arrays import Stored
from graphport.datasets.columns import Column, Lazy
from graphport.errors import InvalidInput
from graphport.ir import Array, Port
from graphport.training import checks
from graphport.training.identity import checksum

Data = Mapping[str, ArrayLike | Stored | Lazy]
Batch = tuple[dict[str, Array], Array | None]

PART_TOKENS = 1024  # products are no faster with more rows

_BATCH_SIZE = 32
_SORTED_BATCHES = 32  # how many batches' samples are sorted by length together
_CHUNK_BYTES = 1 << 24


@dataclass(frozen=True)
class Batching:
    size: int
    is_fixed: bool  # whether the model takes no other size

    @staticmethod
    def for_inputs(ports: Sequence[Port], asked: int | None) -> Batching:
        if asked is not None:
            checks.whole("batch_size", asked, 1)
        for port in ports:
            fixed = port.shape[0] if port.shape else None
            if isinstance(fixed, int):
                if asked not in (None, fixed) or fixed < 1:
                    raise InvalidInput(f"The input {port} fixes the batch size at {fixed}, so it cannot be {asked}")
                return Batching(fixed, is_fixed=True)
        return Batching(asked or _BATCH_SIZE, is_fixed=False)

    def deal(self, rows: Array) -> list[Array]:
        """If the size is fixed, a last short batch is left out."""
        if self.is_fixed and len(rows) < self.size:
            raise InvalidInput(f"The model takes batches of {self.size}, and there are only {len(rows)} samples")
        end = len(rows) - len(rows) % self.size if self.is_fixed else len(rows)
        return [rows[start : start + self.size] for start in range(0, end, self.size)]


@dataclass(frozen=True)
class Padding:
    """How far each sample's sequence goes, and which arrays can be cut off there."""

    lengths: Array
    inputs: frozenset[str]
    in_target: bool
    is_divisible: bool = False  # whether a batch with many tokens is to be computed in parts


@dataclass(frozen=True)
class Samples:
    """Some `rows` of the columns. An input with no axes goes with every batch."""

    inputs: dict[str, Column]
    target: Column | None
    rows: Array
    padding: Padding | None = None

    @staticmethod
    def of(data: Data, ports: Sequence[Port], target: str | None, needs_target: bool) -> Samples:
        """Pick the model's inputs and the target out of `data`, which may hold more."""
        keys = _keys(data, ports, target, needs_target)
        used = {key: _column(data[key]) for key in keys.values()}
        if needs_target:
            used[str(target)] = _column(data[str(target)])
        counts = {key: column.shape[0] for key, column in used.items() if column.shape}
        if len(set(counts.values())) != 1 or 0 in counts.values():
            found = ", ".join(f"{key!r} has {count}" for key, count in counts.items()) or "none has an axis"
            raise InvalidInput(f"Each array must have the same number of samples, at least one, but {found}")
        inputs = {name: used[key] for name, key in keys.items()}
        return Samples(inputs, used[str(target)] if needs_target else None, np.arange(max(counts.values())))

    def split(self, fraction: float, evenly: bool) -> tuple[Samples, Samples]:
        """Set apart the last `fraction` of the samples, or with `evenly` that share of each value of the target."""
        count = round(fraction * len(self.rows))
        if not 0 < count < len(self.rows):
            raise InvalidInput(
                f"A validation split of {fraction} leaves none of the {len(self.rows)} samples on one side"
            )
        targets = self._targets() if evenly else None
        held_out = self.rows[-count:] if targets is None else self._evenly_spaced(targets, count)
        kept = np.setdiff1d(self.rows, held_out)
        return replace(self, rows=kept), replace(self, rows=np.sort(held_out))

    def _evenly_spaced(self, targets: Array, count: int) -> Array:
        """So many rows, at even steps through the sorted targets. A class with a single sample stays to be learned."""
        by_target = self.rows[np.argsort(targets, kind="stable")]
        places = (np.arange(count) + 0.5) * len(self.rows) / count
        chosen = by_target[places.astype(int)]
        if targets.dtype.kind == "f":
            return chosen
        _, first, counts = np.unique(targets, return_index=True, return_counts=True)
        spare = np.setdiff1d(chosen, self.rows[first[counts == 1]])
        return spare if spare.size else chosen

    def has_skewed_end(self, fraction: float) -> bool:
        """Whether the samples are sorted or grouped by their target, or the end holds all of some class."""
        targets = self._targets()
        if targets is None or len(targets) < 2:
            return False
        _, classes, counts = np.unique(targets, return_inverse=True, return_counts=True)
        rises = np.diff(classes)
        changes_if_shuffled = 1 - np.square(counts / len(targets)).sum()
        is_sorted = (rises >= 0).all() or (rises <= 0).all()
        is_grouped = (rises != 0).mean() < changes_if_shuffled / 2
        if is_sorted or is_grouped:
            return True
        kept = classes[: len(classes) - round(fraction * len(classes))]
        return len(counts) <= len(classes) / 2 and len(np.unique(kept)) < len(counts)

    def shuffled(self, batching: Batching, rng: np.random.RandomState, by_length: bool) -> list[Array]:
        """The rows of each batch. `by_length` puts samples of like length together, so that few need padding."""
        batches = batching.deal(rng.permutation(self.rows))
        if not by_length or self.padding is None:
            return batches
        for start in range(0, len(batches), _SORTED_BATCHES):
            some = slice(start, start + _SORTED_BATCHES)
            batches[some] = batching.deal(self.by_length(np.concatenate(batches[some])))
        return [batches[index] for index in rng.permutation(len(batches))]

    def parts(self, rows: Array) -> list[Array]:
        """A batch in pieces of a bounded number of tokens, each padded only to its own longest."""
        if self.padding is None or not self.padding.is_divisible:
            return [rows]
        found = []
        left = self.by_length(rows)
        while left.size:
            count = math.ceil(self.lengths(left)[0] * len(left) / PART_TOKENS)
            size = math.ceil(len(left) / count)
            found.append(left[:size])
            left = left[size:]
        return found

    def by_length(self, rows: Array) -> Array:
        """The longest first."""
        return rows if self.padding is None else rows[np.argsort(-self.lengths(rows), kind="stable")]

    def lengths(self, rows: Array) -> Array:
        assert self.padding is not None
        return self.padding.lengths[rows]

    def take(self, rows: Array, names: Iterable[str] | None = None) -> Batch:
        """These inputs, by default all, and the target."""
        columns = [*self.inputs.values(), self.target]
        sources.require_unchanged(column for column in columns if isinstance(column, np.ndarray))
        inputs = {name: _rows(self.inputs[name], rows) for name in (self.inputs if names is None else names)}
        target = None if self.target is None else _rows(self.target, rows)
        if self.padding is not None:
            width = self.lengths(rows).max()
            inputs |= {name: inputs[name][:, :width] for name in self.padding.inputs & inputs.keys()}
            if self.padding.in_target and target is not None:
                target = target[:, :width]
        return inputs, target

    def fingerprint(self) -> str:
        """The number of samples, and a checksum of them all."""
        columns = [column for column in (*self.inputs.values(), self.target) if column is not None]
        parts = (part for column in columns for part in chunks(column, self.rows))
        return f"{len(self.rows)} samples with the checksum {checksum(parts)}"

    def _targets(self) -> Array | None:
        """One number for each sample, if the target has that: a label, a value, or the hot cell of a row."""
        if self.target is None or not 1 <= len(self.target.shape) <= 2:
            return None
        targets = self.target[self.rows].reshape(len(self.rows), -1)
        if targets.shape[1] == 1:
            return targets[:, 0]
        return targets.argmax(1) if np.isin(targets, (0, 1)).all() else None


def chunks(column: Column, rows: Array) -> Iterator[Array]:
    """These rows, a few megabytes at a time."""
    if not column.shape:
        yield _rows(column, rows)
        return
    row_bytes = column.dtype.itemsize * int(np.prod(column.shape[1:]))
    count = max(_CHUNK_BYTES // max(row_bytes, 1), 1)
    for start in range(0, len(rows), count):
        yield column[rows[start : start + count]]


def _keys(data: Data, ports: Sequence[Port], target: str | None, needs_target: bool) -> dict[str, str]:
    """Which array feeds each input."""
    if not isinstance(data, Mapping):
        raise InvalidInput(f"Data is given as a dict from names to arrays, not as {type(data).__name__}")
    found = _listed(data) or "nothing"
    if target is None and needs_target:
        raise InvalidInput(f"Say which array is the target (--target); the data holds {found}")
    if target is not None and target not in data:
        raise InvalidInput(f"There is no target {target!r}; the data holds {found}")
    keys = {port.name: port.name if port.name in data else port.name.removesuffix(":0") for port in ports}
    others = [key for key in data if key != target]
    if len(ports) == len(others) == 1 and keys[ports[0].name] not in data:  # there is only one way to pair them
        keys = {ports[0].name: others[0]}
    missing = [name for name, key in keys.items() if key not in data]
    if len(missing) == 1 and not needs_target and target is not None and target not in keys.values():
        keys[missing.pop()] = target  # the model computes its own loss, from that input
    if missing:
        raise InvalidInput(f"The data has nothing for the input {_listed(missing)}; it holds {found}")
    return keys


def _listed(names: Collection[str]) -> str:
    return ", ".join(map(repr, names))


def _column(source: ArrayLike | Stored | Lazy) -> Column:
    if isinstance(source, Lazy):
        return source
    return source.load() if isinstance(source, Stored) else np.asarray(source)


def _rows(column: Column, rows: Array) -> Array:
    return column[rows] if column.shape else np.asarray(column)
