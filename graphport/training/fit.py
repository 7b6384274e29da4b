"""`fit`: epochs of shuffled batches, with validation and checkpoints."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from graphport import atomic, exporter, progress
from graphport.errors import Diverged, InvalidInput
from graphport.ir import Port
from graphport.training import checkpoint as checkpoints
from graphport.training.checkpoint import Position
from graphport.training.data import Samples
from graphport.training.losses import LOSSES
from graphport.training.optimizers import non_negative
from graphport.training.trainer import Trainer

_BATCH_SIZE = 32


@dataclass(frozen=True)
class Epoch:
    """`loss` is the mean over the epoch's samples, each as it was met; `validation` is from the epoch's end."""

    number: int
    loss: float
    validation: float | None = None

    def __str__(self) -> str:
        held_out = "" if self.validation is None else f", validation loss {self.validation:.6g}"
        return f"Epoch {self.number}: loss {self.loss:.6g}{held_out}"


def fit(
    trainer: Trainer,
    data: Mapping[str, Any],
    target: str | None = None,
    *,
    epochs: int = 1,
    batch_size: int | None = None,
    seed: int = 0,
    validation: Mapping[str, Any] | float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = 300,
    report: Callable[[Epoch], None] = lambda epoch: None,
) -> list[Epoch]:
    """Train on `data`, which holds an array for each input and one called `target`, with a row for each sample.

    `validation` is more such data, or the fraction of `data`, at its end, to hold out. `checkpoint` is written after
    each epoch and every `checkpoint_seconds`; if it exists, the run goes on from it, to the result that it would have
    had. `report` is called after each epoch. Returns all epochs, those before a checkpoint too.
    """
    _require_count("epochs", epochs, 1)
    _require_count("seed", seed, 0)
    ports = trainer.inputs
    supervised = trainer.loss in LOSSES
    samples = Samples.of(data, ports, target, supervised)
    held_out = None
    if isinstance(validation, Mapping):
        held_out = Samples.of(validation, ports, target, supervised)
    elif validation is not None:
        samples, held_out = samples.split(non_negative("The validation split", validation, below=1))
    size, whole = _batch_size(ports, batch_size)
    held_batches = [] if held_out is None else held_out.batches(size, whole)
    position = Position()
    path = None if checkpoint is None else Path(checkpoint)
    if path is not None:
        atomic.require_writable(path)
        recipe = _recipe(trainer, samples, size, seed)
        if path.exists():
            position = checkpoints.resume(path, trainer, recipe)
            where = f"{len(position.losses)} epochs and {position.batches} batches"
            logging.getLogger("graphport").info("Going on from %s, after %s", path, where)
    saved = time.monotonic()

    def save() -> None:
        nonlocal saved
        if path is not None:
            checkpoints.write(path, trainer, recipe, position)
        saved = time.monotonic()

    while (number := len(position.losses) + 1) <= epochs:
        batches = samples.batches(size, whole, seed=[*divmod(seed, 1 << 32), number])
        try:
            for rows in progress.track(batches[position.batches :], f"Epoch {number} of {epochs}"):
                batch = samples.take(rows)
                position.total += trainer.step(*batch) * len(rows)
                is_due = path is not None and time.monotonic() - saved >= checkpoint_seconds
                if is_due or rows is batches[-1]:  # weights are kept only once they are seen to give a finite loss
                    trainer.confirm(*batch)
                position.batches += 1
                if is_due:
                    save()
        except Diverged as error:
            raise Diverged(f"Stopped in epoch {number}, at batch {position.batches + 1}. {error}") from None
        scores = [trainer.evaluate(*held_out.take(rows)) for rows in held_batches if held_out]
        score = float(np.average(scores, weights=list(map(len, held_batches)))) if scores else None
        epoch = Epoch(number, position.total / sum(map(len, batches)), score)
        position = Position([*position.losses, [epoch.loss, epoch.validation]])
        save()
        report(epoch)
    return [Epoch(number, *losses) for number, losses in enumerate(position.losses, 1)]  # type: ignore[arg-type]


def fit_and_save(trainer: Trainer, data: Mapping[str, Any], path: Path, format: str, **options: Any) -> None:
    """`fit`, then write the model. If the run diverges, the last good weights are written."""
    exporter.translate(trainer.graph, format)  # so that a model that cannot be written costs no training
    atomic.require_writable(path)
    try:
        fit(trainer, data, **options)
    except Diverged as error:
        exporter.save(trainer.graph, path, format)
        raise Diverged(f"{error}. They are in {path}") from None
    exporter.save(trainer.graph, path, format)


def _batch_size(ports: Sequence[Port], asked: int | None) -> tuple[int, bool]:
    """The size, and whether the model takes no other."""
    if asked is not None:
        _require_count("batch_size", asked, 1)
    for port in ports:
        if port.shape and isinstance(fixed := port.shape[0], int):
            if asked not in (None, fixed) or fixed < 1:
                raise InvalidInput(f"The input {port} fixes the batch size at {fixed}, so it cannot be {asked}")
            return fixed, True
    return asked or _BATCH_SIZE, False


def _recipe(trainer: Trainer, samples: Samples, batch_size: int, seed: int) -> dict[str, Any]:
    """What decides a run's result, other than its length."""
    return {
        "model": f"{len(trainer.trainable)} trainable weights with the checksum {trainer.origin:08x}",
        "data": samples.fingerprint(),
        "loss": trainer.loss,
        "optimizer": trainer.optimizer.name,
        "lr": trainer.lr,
        **trainer.optimizer.settings,
        "batch_size": batch_size,
        "seed": seed,
    }


def _require_count(name: str, value: Any, least: int) -> None:
    if not (isinstance(value, int) and least <= value < 1 << 64):
        raise InvalidInput(f"{name} must be a whole number, at least {least}, not {value!r}")
