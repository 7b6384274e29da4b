"""Checkpoints: a `.npz` file of a trainer's state, with a JSON header that says which run it belongs to."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from graphport import arrays, atomic
from graphport.errors import InvalidInput, Unsupported, naming_file
from graphport.ir import Array
from graphport.runtime.kernels.strided import inverse, memory_order
from graphport.training.history import Epoch
from graphport.training.losses import Tally
from graphport.training.state import Parameter, State, Table

FORMAT = "graphport checkpoint"
VERSION = 2

Json = dict[str, Any]


@dataclass
class Progress:
    """How far a run has come."""

    epochs: list[Epoch] = field(default_factory=list)
    batches: int = 0  # done in the current epoch
    tally: Tally = field(default_factory=Tally)  # of those batches
    best: State | None = None  # the weights after the best epoch, if the run has patience


def write(path: Path, recipe: Json, progress: Progress, state: State, moments: tuple[str, ...]) -> None:
    """The state must have no pending gradients."""
    members = dict[str, Any]()
    header = {
        "format": FORMAT,
        "version": VERSION,
        "recipe": recipe,
        "epochs": [asdict(epoch) for epoch in progress.epochs],
        "position": {"batches": progress.batches, "tally": asdict(progress.tally)},
        **_store(state, "", moments, members),
    }
    if progress.best is not None:
        header["best"] = _store(progress.best, "best/", (), members)
    with atomic.new_file(path) as file:
        np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **members)


class Checkpoint:
    """A file of any version, of which only the header has been read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._members = arrays.in_file(path)
        with self.reading():
            self._header = json.loads(self._members["header"].load().tobytes())
            if self._header["format"] != FORMAT:
                raise ValueError(self._header["format"])
            self.version = _count(self._header["version"])
            if self.version > VERSION:
                raise Unsupported(f"The checkpoint has version {self.version}; this graphport reads up to {VERSION}")
            self.recipe: Json = dict(self._header["recipe"])
            self.weights = list(self._header["weights"])

    def require_recipe(self, ours: Json, implied: Json) -> None:
        """`implied` has the settings that the checkpoint's version knew nothing of."""
        theirs = implied | self.recipe
        ours = json.loads(json.dumps(ours))  # in which tuples are lists
        changed = [f"{key} was {theirs.get(key)}, not {now}" for key, now in ours.items() if theirs.get(key) != now]
        if changed:
            with naming_file(self.path):
                raise InvalidInput(
                    f"The checkpoint belongs to another run: {'; '.join(changed)}. Remove it to start afresh"
                )

    def state(self, like: State, moments: tuple[str, ...]) -> State:
        with self.reading():
            return self._load(self._header, "", like, moments)

    def progress(self, like: State) -> Progress:
        with self.reading():
            position = self._header["position"]
            batches = _count(position["batches"])
            if self.version == 1:
                epochs = [Epoch(number, *_figures(pair)) for number, pair in enumerate(position["losses"], 1)]
                samples = batches * self.recipe["batch_size"]
                return Progress(epochs, batches, Tally(float(position["total"]), samples))
            epochs = [_epoch(entry) for entry in self._header["epochs"]]
            progress = Progress(epochs, batches, Tally(*map(float, position["tally"].values())))
            if "best" in self._header:
                progress.best = self._load(self._header["best"], "best/", like, ())
            return progress

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        with naming_file(self.path):
            try:
                yield
            except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
                raise InvalidInput("This is not a graphport checkpoint, or it is damaged") from None

    def _load(self, entry: Json, folder: str, like: State, moments: tuple[str, ...]) -> State:
        parameters = dict[str, Parameter]()
        for index, (name, order) in enumerate(entry["weights"].items()):
            stored = [self._members[f"{folder}{kind}/{index}"].load() for kind in ("weight", *moments)]
            ours = like.parameters[name]
            if isinstance(ours, Table):
                rows = self._members.get(f"{folder}rows/{index}")
                held = np.arange(len(ours.first)) if rows is None else rows.load()
                capacity = len(stored[0])
                ours = _with_rows(ours, held, capacity, float(entry.get("decays", {}).get(name, 1)))
                shape = (capacity, *ours.first.shape[1:])
            else:
                shape = ours.weight.shape
            for array in stored:
                _require_like(name, array, ours.weight.dtype, shape)
            weight, *others = (_laid_out(array, order) for array in stored)
            parameters[name] = replace(ours, weight=weight, moments=tuple(others))
        statistics = dict[str, Array]()
        for index, (name, first) in enumerate(like.statistics.items()):
            statistics[name] = self._members[f"{folder}statistic/{index}"].load()
            _require_like(name, statistics[name], first.dtype, first.shape)
        return State(parameters, statistics, _count(entry["steps"]), _count(entry.get("batches", entry["steps"])))


def _store(state: State, folder: str, moments: tuple[str, ...], members: dict[str, Array]) -> Json:
    """Add a state's arrays to `members`, and return its part of the header."""
    for index, parameter in enumerate(state.parameters.values()):
        for kind, array in zip(("weight", *moments), (parameter.weight, *parameter.moments)):
            members[f"{folder}{kind}/{index}"] = array
        if isinstance(parameter, Table):
            members[f"{folder}rows/{index}"] = parameter.rows
    for index, array in enumerate(state.statistics.values()):
        members[f"{folder}statistic/{index}"] = array
    return {
        "steps": state.steps,
        "batches": state.batches,
        "weights": {name: memory_order(parameter.weight) for name, parameter in state.parameters.items()},
        "decays": {name: table.decay for name, table in state.parameters.items() if isinstance(table, Table)},
    }


def _with_rows(table: Table, rows: Array, capacity: int, decay: float) -> Table:
    is_valid = rows.dtype == np.int64 and rows.ndim == 1 and len(rows) <= capacity
    if not is_valid or ((rows < 0) | (rows >= len(table.first))).any():
        raise ValueError("rows")
    return replace(table, rows=rows, decay=decay)


def _require_like(name: str, array: Array, dtype: np.dtype, shape: tuple[int, ...]) -> None:
    if (array.dtype, array.shape) != (dtype, shape):
        raise InvalidInput(f"The state of {name!r} is {array.dtype}{list(array.shape)}, not {dtype}{list(shape)}")


def _laid_out(array: Array, order: list[int]) -> Array:
    """A copy with its axes in memory as they were, since a sum over a weight is rounded in that order."""
    return np.array(array.transpose(order), order="C").transpose(inverse(order))


def _epoch(entry: Json) -> Epoch:
    number, *figures = entry.values()
    return Epoch(_count(number), *_figures(figures))


def _figures(numbers: list[float | None]) -> list[Any]:
    return [None if number is None else float(number) for number in numbers]


def _count(number: object) -> int:
    if not (isinstance(number, int) and 0 <= number < 1 << 62):
        raise ValueError(number)
    return number
