"""What a run reports of each epoch."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from graphport import atomic
from graphport.training.losses import Tally


@dataclass(frozen=True)
class Epoch:
    """`loss` is the mean over the epoch's samples, each as it was met; `validation` is from the epoch's end.

    A classifier also has an accuracy, and a regression the mean of its absolute errors. `lr` is the last one used.
    """

    number: int
    loss: float
    validation: float | None = None
    accuracy: float | None = None
    validation_accuracy: float | None = None
    mean_error: float | None = None
    validation_mean_error: float | None = None
    lr: float | None = None

    @staticmethod
    def of(number: int, metric: str | None, trained: Tally, held_out: Tally | None, lr: float) -> Epoch:
        figures: dict[str, float] = {"lr": lr}
        if held_out is not None:
            figures["validation"] = held_out.mean_loss
        if metric is not None:
            figures[metric] = trained.mean_metric
        if metric is not None and held_out is not None:
            figures[f"validation_{metric}"] = held_out.mean_metric
        return Epoch(number, trained.mean_loss, **figures)

    def figures(self) -> dict[str, float]:
        named = {
            "loss": self.loss,
            "accuracy": self.accuracy,
            "mean_error": self.mean_error,
            "validation_loss": self.validation,
            "validation_accuracy": self.validation_accuracy,
            "validation_mean_error": self.validation_mean_error,
        }
        return {name: figure for name, figure in named.items() if figure is not None}

    def __str__(self) -> str:
        parts = []
        for name, figure in self.figures().items():
            style = ".1%" if name.endswith("accuracy") else ".6g"
            parts.append(f"{name.replace('_', ' ')} {figure:{style}}")
        return f"Epoch {self.number}: {', '.join(parts)}"


def write_history(path: Path, epochs: Iterable[Epoch]) -> None:
    """A line of JSON for each epoch, in which a figure that is not finite is null."""
    with atomic.new_file(path) as file:
        for epoch in epochs:
            figures = {name: figure if math.isfinite(figure) else None for name, figure in epoch.figures().items()}
            file.write(json.dumps({"epoch": epoch.number, **figures, "lr": epoch.lr}).encode() + b"\n")
