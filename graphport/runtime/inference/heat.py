"""How the race between onnxruntime and the kernels stands, for one shape of a model's inputs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from graphport.runtime.plan import Plan

_TRIAL_RUNS = 3
_TRIAL_SECONDS = 0.2  # onnxruntime's idle threads keep the cores busy for a while
_LEAD = 0.97  # the share of onnxruntime's time that the kernels must get below
_MOST_STRIKES = 3
_LEEWAY = 16  # how much larger or smaller an input may be than any that was compared


@dataclass
class _Times:
    runs: int = 0
    total: float = 0
    best: float = math.inf

    def add(self, seconds: float) -> None:
        self.runs += 1
        self.total += seconds
        self.best = min(self.best, seconds)


class Heat:
    """The kernels wait to be compiled, are then on trial, and win or lose."""

    def __init__(self) -> None:
        self.plan: Plan | None = None  # from the trial on, unless they lose
        self.is_won = False
        self.is_lost = False
        self.theirs = _Times()
        self._ours = _Times()
        self._strikes = 0
        self._compared: list[tuple[float, float]] = []  # the range of each input's peak

    def lose(self) -> None:
        self.is_lost = True
        self.is_won = False
        self.plan = None

    def judge(self, seconds: float) -> None:
        """Take note of a run on trial."""
        self._ours.add(seconds)
        if self._ours.best < _LEAD * self.theirs.best:
            self.is_won = True
        elif self._ours.runs >= _TRIAL_RUNS and self._ours.total >= _TRIAL_SECONDS:
            self.lose()

    def strike(self) -> None:
        """Take note of a run that onnxruntime had to do again."""
        self._strikes += 1
        if self._strikes >= _MOST_STRIKES:
            self.lose()

    def has_compared(self, peaks: Sequence[float]) -> bool:
        """Rounding errors follow the largest number nearby, so inputs of another size are compared afresh."""
        return all(low / _LEEWAY <= peak <= high * _LEEWAY for peak, (low, high) in zip(peaks, self._compared))

    def note_compared(self, peaks: Sequence[float]) -> None:
        earlier = self._compared or [(peak, peak) for peak in peaks]
        self._compared = [(min(low, peak), max(high, peak)) for peak, (low, high) in zip(peaks, earlier)]
