"""`fit`: epochs of shuffled batches, with validation and checkpoints."""

from __future__ import annotations

import logging
import math
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from graphport import atomic, progress
from graphport.errors import Diverged, InvalidInput
from graphport.ir import Array, Graph
from graphport.training import checkpoint as checkpoints
from graphport.training import checks, padding, prefix, resuming, targets
from graphport.training.checkpoint import Checkpoint, Json, Progress
from graphport.training.data import Batch, Batching, Data, Samples
from graphport.training.fresh import random_stream
from graphport.training.history import Epoch, write_history
from graphport.training.losses import Classification, Supervised, Tally
from graphport.training.objective import Computation
from graphport.training.schedules import SCHEDULES, Schedule
from graphport.training.trainer import BALANCED, ClassWeight, Trainer

Take = Callable[[Array], Batch]
AnyPath = str | os.PathLike[str]

_log = logging.getLogger("graphport")


def fit(
    trainer: Trainer,
    data: Data,
    target: str | None = None,
    *,
    epochs: int = 1,
    batch_size: int | None = None,
    seed: int = 0,
    validation: Data | float | None = None,
    schedule: str = "constant",
    warmup: int = 0,
    patience: int | None = None,
    class_weight: ClassWeight = None,
    history: AnyPath | None = None,
    checkpoint: AnyPath | None = None,
    checkpoint_seconds: float = 300,
    cache_bytes: int = prefix.CACHE_BYTES,
    report: Callable[[Epoch], None] = lambda epoch: None,
) -> list[Epoch]:
    """Train on `data`, which holds an array for each input and one called `target`, with a row for each sample.

    Labels may be names. `validation` is more such data, or the fraction of `data` to hold out. The learning rate rises
    for `warmup` updates and then follows the `schedule`. With `patience`, the run stops after so many epochs without a
    lower validation loss, and leaves the trainer with the best weights.

    `history` gets a line of JSON, and `report` a call, after each epoch. `checkpoint` is written then too, and every
    `checkpoint_seconds`; if it exists, the run goes on from it, to the result that it would have had. Up to
    `cache_bytes` go to what frozen layers compute. Returns all epochs, those before a checkpoint too.
    """
    checks.row_of(SCHEDULES, schedule, "schedule")
    if patience is not None and validation is None:
        raise InvalidInput("patience goes by the validation loss, so it needs --validation or --validation-split")
    settings = Settings(
        epochs=checks.whole("epochs", epochs, 1),
        batching=Batching.for_inputs(trainer.inputs, batch_size),
        seed=checks.whole("seed", seed, 0),
        schedule=schedule,
        warmup=checks.whole("warmup", warmup, 0),
        patience=None if patience is None else checks.whole("patience", patience, 1),
        history=_destination(history),
        checkpoint=_destination(checkpoint),
        checkpoint_seconds=checks.non_negative("checkpoint_seconds", min(checkpoint_seconds, 1e18)),
        cache_bytes=checks.whole("cache_bytes", cache_bytes, 0),
    )
    if class_weight is not None:
        trainer.class_weight = class_weight
    run = Run(trainer, settings, data, target, validation)
    try:
        return run.finish(report)
    finally:
        trainer.tally = None
        trainer.lr_factor = 1.0


@dataclass(frozen=True)
class Settings:
    epochs: int
    batching: Batching
    seed: int
    schedule: str
    warmup: int
    patience: int | None
    history: Path | None
    checkpoint: Path | None
    checkpoint_seconds: float
    cache_bytes: int


class Run:
    """One call of `fit`. Once it is constructed, it stands where its checkpoint did."""

    def __init__(
        self, trainer: Trainer, settings: Settings, data: Data, target: str | None, validation: Data | float | None
    ) -> None:
        self._trainer = trainer
        self._settings = settings
        path = settings.checkpoint
        saved = Checkpoint(path) if path is not None and path.exists() else None
        begun = resuming.begun_with(saved)
        if trainer.lr == trainer.default_lr:
            trainer.lr = begun.get("lr", trainer.lr)
        self._by_length = bool(begun.get("batch_by_length", True))
        self._split_evenly: bool | None = begun.get("split_evenly")
        self._samples, self._held_out = self._divide(data, target, validation)
        loss = trainer.objective.loss
        if trainer.class_weight == BALANCED and isinstance(loss, Classification):
            trainer.class_weight = targets.balanced_weights(self._samples, loss)
        self._recipe = {} if path is None else self._describe()
        self._find_padding()
        self._held_out_batches = self._validation_batches()
        self._progress = Progress() if saved is None else self._resume(saved)
        self._saved_at = time.monotonic()

    def finish(self, report: Callable[[Epoch], None]) -> list[Epoch]:
        trainer = self._trainer
        if not self._is_over():
            if trainer.task.trainable or trainer.task.lora or trainer.default_lr:  # say what was picked for the user
                _log.info("Training %s", trainer.describe())
            take, take_held_out = self._sources()
        while not self._is_over():
            self._train_epoch(take)
            report(self._close_epoch(take_held_out))
        self._write_history()
        if self._progress.best is not None:
            trainer.state = self._progress.best.restarted(len(trainer.optimizer.updater.moments))
            _log.info("Keeping the weights of epoch %d, whose validation loss was the lowest", self._best_epoch())
        return self._progress.epochs

    # Getting ready

    def _divide(
        self, data: Data, target: str | None, validation: Data | float | None
    ) -> tuple[Samples, Samples | None]:
        trainer = self._trainer
        needs_target = isinstance(trainer.objective.loss, Supervised)
        samples = Samples.of(data, trainer.inputs, target, needs_target)
        samples = targets.numbered(samples, trainer, may_name_classes=True)
        if validation is None:
            return samples, None
        if isinstance(validation, Mapping):
            held_out = Samples.of(validation, trainer.inputs, target, needs_target)
            return samples, targets.numbered(held_out, trainer, may_name_classes=False)
        fraction = checks.non_negative("The validation split", validation, below=1)
        if self._split_evenly is None:
            self._split_evenly = samples.has_skewed_end(fraction)
        return samples.split(fraction, self._split_evenly)

    def _describe(self) -> Json:
        """What decides the run's result. Its length does only if the schedule depends on it."""
        settings = self._settings
        return resuming.recipe_of(self._trainer) | {
            "data": self._samples.fingerprint(),
            "validation": self._held_out and self._held_out.fingerprint(),
            "split_evenly": bool(self._split_evenly),
            "batch_by_length": self._by_length,
            "batch_size": settings.batching.size,
            "seed": settings.seed,
            "schedule": settings.schedule,
            "warmup": settings.warmup,
            "epochs": None if settings.schedule == "constant" else settings.epochs,
            "patience": settings.patience,
        }

    def _find_padding(self) -> None:
        """This comes before any resuming, so that the first weights always decide."""
        batching = self._settings.batching
        self._samples = padding.without_padding(self._samples, self._trainer, batching)
        if self._held_out is not None:
            self._held_out = padding.without_padding(self._held_out, self._trainer, batching)

    def _validation_batches(self) -> list[Array]:
        if self._held_out is None:
            return []
        batches = self._settings.batching.deal(self._held_out.by_length(self._held_out.rows))
        return [part for rows in batches for part in self._held_out.parts(rows)]

    def _resume(self, saved: Checkpoint) -> Progress:
        state = resuming.resumed_state(saved, self._trainer, self._recipe, self._samples)
        done = saved.progress(self._trainer.state)
        where = f"{len(done.epochs)} epochs and {done.batches} batches"
        if (len(done.epochs), done.batches) > (self._settings.epochs, 0):
            raise InvalidInput(
                f"{saved.path} is from after {where}, which is past the {self._settings.epochs} that were asked for. "
                "Remove it to start afresh"
            )
        self._trainer.state = state
        _log.info("Going on from %s, after %s", saved.path, where)
        return done

    def _sources(self) -> tuple[Take, Take | None]:
        """Where the training batches and the validation batches come from."""
        objective = self._trainer.objective
        budget = self._settings.cache_bytes
        take, used = self._source(self._samples, objective.backward, objective.training, budget)
        if self._held_out is None:
            return take, None
        take_held_out, _ = self._source(self._held_out, objective.forward, objective.forward.graph, budget - used)
        return take, take_held_out

    def _source(self, samples: Samples, computation: Computation, forward: Graph, budget: int) -> tuple[Take, int]:
        """A function that gives batches, and the bytes of the budget that it holds."""
        objective = self._trainer.objective
        cut = prefix.split(computation, forward, objective.inputs, objective.tables.values()) if budget > 0 else None
        if cut is not None:
            cache = prefix.Cache(cut, samples, self._settings.batching)
            if cache.is_faithful():
                cache.fill(budget)
                return cache.take, cache.bytes
        return samples.take, 0

    # Training

    def _is_over(self) -> bool:
        done = len(self._progress.epochs)
        patience = self._settings.patience
        return done >= self._settings.epochs or (patience is not None and done - self._best_epoch() >= patience)

    def _best_epoch(self) -> int:
        """The first with the lowest validation loss, or 0 if none has a finite one."""
        losses = {epoch.number: epoch.validation for epoch in self._progress.epochs}
        finite = {number: loss for number, loss in losses.items() if loss is not None and math.isfinite(loss)}
        return min(finite, key=finite.__getitem__, default=0)

    def _train_epoch(self, take: Take) -> None:
        trainer = self._trainer
        settings = self._settings
        done = self._progress
        number = len(done.epochs) + 1
        batches = self._samples.shuffled(settings.batching, random_stream(settings.seed, number), self._by_length)
        per_epoch = math.ceil(len(batches) / trainer.accumulate)
        schedule = Schedule(SCHEDULES[settings.schedule], settings.warmup, settings.epochs * per_epoch)
        trainer.flush()  # of what came before this run
        trainer.tally = done.tally
        try:
            for rows in progress.track(batches[done.batches :], f"Epoch {number} of {settings.epochs}"):
                updates = (number - 1) * per_epoch + done.batches // trainer.accumulate
                trainer.lr_factor = schedule.factor(updates)
                parts = [take(part) for part in self._samples.parts(rows)]
                self._train_batch(parts, is_last=rows is batches[-1])
        except Diverged as error:
            raise Diverged(f"Stopped in epoch {number}, at batch {done.batches + 1}. {error}") from None

    def _train_batch(self, parts: list[Batch], is_last: bool) -> None:
        trainer = self._trainer
        if len(parts) == 1:
            trainer.step(*parts[0])
        else:
            trainer.step_in_parts(parts)
        if is_last:
            trainer.flush()
        is_due = self._is_time_to_save() and not (is_last or trainer.state.pending_batches)
        if is_due or is_last:  # weights are kept only once they are seen to give a finite loss
            trainer.confirm(*parts[-1])
        assert trainer.tally is not None
        self._progress.batches += 1
        self._progress.tally = trainer.tally
        if is_due:
            self._save()

    def _close_epoch(self, take_held_out: Take | None) -> Epoch:
        trainer = self._trainer
        done = self._progress
        validation = None if take_held_out is None else self._validate(take_held_out)
        lr = trainer.lr * trainer.lr_factor
        epoch = Epoch.of(len(done.epochs) + 1, trainer.objective.loss.metric, done.tally, validation, lr)
        self._progress = Progress([*done.epochs, epoch], best=done.best)
        if self._settings.patience is not None and self._best_epoch() == epoch.number:
            self._progress = replace(self._progress, best=trainer.state.restarted(0))
        self._save()
        self._write_history()
        trainer.tally = None
        return epoch

    def _validate(self, take: Take) -> Tally:
        self._trainer.tally = Tally()
        for rows in progress.track(self._held_out_batches, "Validating"):
            self._trainer.evaluate(*take(rows))
        return self._trainer.tally

    def _is_time_to_save(self) -> bool:
        elapsed = time.monotonic() - self._saved_at
        return self._settings.checkpoint is not None and elapsed >= self._settings.checkpoint_seconds

    def _save(self) -> None:
        if self._settings.checkpoint is not None:
            moments = self._trainer.optimizer.updater.moments
            checkpoints.write(self._settings.checkpoint, self._recipe, self._progress, self._trainer.state, moments)
        self._saved_at = time.monotonic()

    def _write_history(self) -> None:
        if self._settings.history is not None:
            write_history(self._settings.history, self._progress.epochs)


def _destination(given: AnyPath | None) -> Path | None:
    if given is None:
        return None
    path = atomic.as_path(given)
    atomic.require_writable(path)
    return path
