"""How the learning rate changes over a run."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

# The share of the full rate, from the share of the run after the warmup that is done.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


@dataclass(frozen=True)
class Schedule:
    """Rises from 0 for `warmup` updates and then follows its curve, as the schedules of Transformers do."""

    curve: Callable[[float], float]
    warmup: int
    updates: int  # in the whole run

    def factor(self, update: int) -> float:
        """For the update of this number, counting from 0."""
        if update < self.warmup:
            return update / self.warmup
        return self.curve((update - self.warmup) / (self.updates - self.warmup))
