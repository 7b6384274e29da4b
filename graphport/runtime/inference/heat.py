"""How the race between onnxruntime and the kernels stands, for one shape of a model's inputs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from graphport.runtime.plan import Plan

_TURN_RUNS = 3
_TURN_SECONDS = 0.3  # onnxruntime's idle threads keep the cores busy for a while
_MOST_TURNS = 4  # of the kernels, since the machine may be busier in one than it was for onnxruntime
_LEAD = 0.97  # the share of onnxruntime's time that the kernels must get below
_MOST_STRIKES = 3
_SPOT_CHECKS_APART = 8  # times as many runs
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

    @property
    def fill_a_turn(self) -> bool:
        return self.runs >= _TURN_RUNS and self.total >= _TURN_SECONDS


class Heat:
    """The kernels wait to be compiled, then take turns with onnxruntime, and win or lose."""

    def __init__(self) -> None:
        self.plan: Plan | None = None  # from the trial on, unless they lose
        self.is_won = False
        self.is_lost = False
        self.theirs = _Times()
        self._ours = _Times()
        self._lost_turns = 0
        self._runs = 0
        self._next_spot_check = _SPOT_CHECKS_APART
        self._strikes = 0
        self._compared: list[tuple[float, float]] = []  # the range of each input's peak

    @property
    def is_their_turn(self) -> bool:
        return self._lost_turns > 0 and not self.is_won and not self.theirs.fill_a_turn

    def lose(self) -> None:
        self.is_lost = True
        self.is_won = False
        self.plan = None

    def judge(self, seconds: float) -> None:
        """Take note of a run on trial."""
        if self.is_their_turn:  # which another caller has just begun
            return
        self._ours.add(seconds)
        if self._ours.best < _LEAD * self.theirs.best:
            self.is_won = True
        elif self._ours.fill_a_turn:
            self._ours = _Times()
            self.theirs = _Times()
            self._lost_turns += 1
            if self._lost_turns >= _MOST_TURNS:
                self.lose()

    def strike(self) -> None:
        """Take note of a run that onnxruntime had to do again."""
        self._strikes += 1
        if self._strikes >= _MOST_STRIKES:
            self.lose()

    def trusts(self, peaks: Sequence[float]) -> bool:
        """Whether a run may go without a comparison. Ever fewer are picked for one.

        Rounding errors follow the largest number nearby, so inputs of another size are always compared.
        """
        self._runs += 1
        if self._runs >= self._next_spot_check:
            self._next_spot_check *= _SPOT_CHECKS_APART
            return False
        return all(low / _LEEWAY <= peak <= high * _LEEWAY for peak, (low, high) in zip(peaks, self._compared))

    def note_compared(self, peaks: Sequence[float]) -> None:
        earlier = self._compared or [(peak, peak) for peak in peaks]
        self._compared = [(min(low, peak), max(high, peak)) for peak, (low, high) in zip(peaks, earlier)]
