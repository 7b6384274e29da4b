"""Checkpoints: a `.npz` file of the weights and moments, with a JSON header that says which run they belong to."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from graphport import arrays, atomic
from graphport.errors import InvalidInput, Unsupported, naming_file
from graphport.ir import Array
from graphport.runtime.kernels.strided import contiguous, inverse, memory_order
from graphport.training.trainer import Trainer

FORMAT = "graphport checkpoint"
VERSION = 1


@dataclass
class Position:
    """How far a run has come."""

    losses: list[list[float | None]] = field(default_factory=list)  # of each finished epoch: training, validation
    batches: int = 0  # done in the current epoch
    total: float = 0.0  # of their losses, each times its number of samples


def write(path: Path, trainer: Trainer, recipe: Mapping[str, Any], position: Position) -> None:
    state = trainer.state()
    header = {
        "format": FORMAT,
        "version": VERSION,
        "recipe": recipe,
        "position": asdict(position),
        "steps": trainer.steps,
        "weights": {name: memory_order(weight) for name, (weight, *_) in state.items()},
    }
    members: dict[str, Any] = {
        f"{kind}/{index}": array
        for index, held in enumerate(state.values())
        for kind, array in zip(_kinds(trainer), held)
    }
    with atomic.new_file(path) as file:
        np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **members)


def resume(path: Path, trainer: Trainer, recipe: Mapping[str, Any]) -> Position:
    """Give the trainer the checkpoint's state, if it was made by the same recipe."""
    stored = arrays.in_file(path)
    with naming_file(path):
        try:
            header = json.loads(stored["header"].load().tobytes())
            _require_same(header, recipe)
            state = {
                name: [_laid_out(stored[f"{kind}/{index}"].load(), order) for kind in _kinds(trainer)]
                for index, (name, order) in enumerate(dict(header["weights"]).items())
            }
            done = header["position"]
            losses = [[float(loss), None if held is None else float(held)] for loss, held in done["losses"]]
            position = Position(losses, _count(done["batches"]), float(done["total"]))
            trainer.restore(state, _count(header["steps"]))
        except (LookupError, TypeError, ValueError, RecursionError):
            raise InvalidInput("This is not a graphport checkpoint, or it is damaged") from None
    return position


def _require_same(header: Mapping[str, Any], recipe: Mapping[str, Any]) -> None:
    if header["format"] != FORMAT:
        raise ValueError(header["format"])
    if header["version"] > VERSION:
        raise Unsupported(f"The checkpoint has version {header['version']}, and this graphport reads up to {VERSION}")
    theirs = dict(header["recipe"])
    if changed := [
        f"{key} was {theirs.get(key)}, not {ours}" for key, ours in recipe.items() if theirs.get(key) != ours
    ]:
        raise InvalidInput(f"The checkpoint belongs to another run: {'; '.join(changed)}. Remove it to start afresh")


def _laid_out(array: Array, order: list[int]) -> Array:
    """With its axes in memory as they were, since a sum over a weight is rounded in that order."""
    return contiguous(array.transpose(order)).transpose(inverse(order))


def _count(number: Any) -> int:
    if not (isinstance(number, int) and 0 <= number < 1 << 62):
        raise ValueError(number)
    return number


def _kinds(trainer: Trainer) -> tuple[str, ...]:
    return "weight", *trainer.optimizer.moments
