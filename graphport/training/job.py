"""Training from files to a file, as the command line does it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from graphport import arrays, atomic, exporter
from graphport.datasets.columns import Column
from graphport.datasets.reader import LABEL, Preparation, Reader, is_dataset
from graphport.errors import Diverged, InvalidInput
from graphport.ir import Graph
from graphport.ir.names import resolve
from graphport.training.checkpoint import Checkpoint
from graphport.training.fit import fit
from graphport.training.losses import Classification, Supervised
from graphport.training.resuming import begun_with
from graphport.training.trainer import Trainer

Sources = dict[str, arrays.Stored | Column]


class Job:
    def __init__(self, trainer: Trainer, preparation: Preparation, target: str | None) -> None:
        loss = trainer.objective.loss
        self._trainer = trainer
        self._target = target
        self._usual_target = LABEL if isinstance(loss, Supervised) else None
        has_labels = isinstance(loss, Classification)
        self._reader = Reader(trainer.inputs, preparation, target or self._usual_target, has_labels=has_labels)

    def read(self, specs: Sequence[str]) -> Sources:
        """What `--data` options say: a path, with `NAME=` ahead of it to say what it is for."""
        found = Sources()
        for spec in specs:
            name, _, file = spec.partition("=")
            if not file or os.path.exists(spec):  # noqa: PTH110  (Path's own raises for a name that is too long)
                new = self._read(atomic.as_path(spec), None)
            else:
                new = self._read(atomic.as_path(file), name)
            if is_dataset(atomic.as_path(file or spec)) and new.keys() & found.keys() - {self._target, LABEL}:
                raise InvalidInput(f"{spec} has data for the same inputs as an earlier file; join them into one")
            found |= new
        return found

    def fit_and_save(self, data: Sources, path: Path, format: str, **options: Any) -> exporter.Written:
        """If the run diverges, the last good weights are written."""
        exporter.translate(self._tuned(), format)  # so that a model that cannot be written costs no training
        target = self._target or (self._usual_target if self._usual_target in data else None)
        try:
            fit(self._trainer, data, target, **options)
        except Diverged as error:
            exporter.save(self._tuned(), path, format)
            raise Diverged(f"{error}. They are in {path}") from None
        return exporter.export(self._tuned(), path, format)

    def _read(self, path: Path, name: str | None) -> Sources:
        if is_dataset(path):
            inputs = [port.name for port in self._trainer.inputs]
            return dict(self._reader.read(path, name and resolve(name, inputs, "input")))
        if path.suffix.lower() == ".npy":
            return {name or path.stem: arrays.Stored(path)}
        members = arrays.in_file(path)
        if name is None:
            return dict(members)
        return {name: members[next(iter(members)) if len(members) == 1 else resolve(name, members, "array")]}

    def _tuned(self) -> Graph:
        graph = self._trainer.graph
        self._reader.preparation.store(graph)
        return graph


def default_train_mode(checkpoint: Path | None) -> bool | None:
    """On, unless the run began otherwise. The first release left the layers as the file had them."""
    if checkpoint is None or not checkpoint.exists():
        return True
    return True if begun_with(Checkpoint(checkpoint))["train_mode"] else None
