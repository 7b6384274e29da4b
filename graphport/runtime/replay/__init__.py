"""Runs a plan that is fed the same shapes again and again, as in training, with almost no Python.

One run is recorded. Its native calls are then played on fresh memory, with their addresses changed, so they give the
same bits. Steps that only work on sizes or make views vanish. A step that cannot be recorded is run as usual.
"""

import logging
import zlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from graphport.ir import Array
from graphport.runtime.engines import Engine
from graphport.runtime.kernels import threads
from graphport.runtime.kernels.strided import memory_order
from graphport.runtime.plan import Plan, is_plain

REHEARSALS = 4  # runs on the same shapes before one is recorded, which costs about what as many spend in Python

_NATIVE = (Engine.KERNEL, Engine.FUSED)
_SHAPES = 64  # that are remembered

_log = logging.getLogger("graphport")


@dataclass
class _History:
    """Of the runs on one set of shapes."""

    runs: int = 0
    play: Callable[[Sequence[Array]], Iterator[tuple[str, Array]]] | None = None


@dataclass(frozen=True)
class RepeatedPlan(Plan):
    """The outputs of one `stream` may lie in one piece of memory, which is freed only with the last of them."""

    _histories: OrderedDict[Hashable, _History] = field(default_factory=OrderedDict)

    def stream(self, arrays: Sequence[Array]) -> Iterator[tuple[str, Array]]:
        if not all(map(is_plain, arrays)):
            return self.step_by_step(arrays)
        history = self._history(arrays)
        history.runs += 1
        if history.play is not None:
            return history.play(arrays)
        if history.runs != REHEARSALS + 1 or not any(step.engine in _NATIVE for step in self.steps):
            return self.step_by_step(arrays)
        return self._record(history, arrays)

    def _record(self, history: _History, arrays: Sequence[Array]) -> Iterator[tuple[str, Array]]:
        """A recording is trusted only once it has given the results of its own run. Random ops rule that out."""
        from graphport.runtime.replay.take import Take  # which loads Numba

        take = Take(self._plain(), arrays)
        recording = take.recording()
        if recording is None:
            return take.outputs()
        expected = _checksums(take.outputs())
        played = dict(recording.stream(arrays))
        if _checksums(played.items()) != expected:
            _log.debug("A recorded run gave other results when it was played, so it is not used")
            return self.step_by_step(arrays)
        history.play = recording.stream
        return iter(played.items())

    def _plain(self) -> Plan:
        """Without the histories, since a recording that held them would be a cycle, and keep its memory."""
        return Plan(self.inputs, self.outputs, self.constants, self.steps, self.passed_through, self.shared)

    def _history(self, arrays: Sequence[Array]) -> _History:
        key = threads.count(), *[(array.shape, array.strides) for array in arrays]
        history = self._histories.pop(key, None) or _History()
        self._histories[key] = history
        if len(self._histories) > _SHAPES:
            self._histories.popitem(last=False)
        return history


def _checksums(outputs: Iterable[tuple[str, Array]]) -> dict[str, int]:
    """Unlike the arrays themselves, they add nothing to the peak of memory."""
    return {
        name: zlib.crc32(np.ascontiguousarray(array.transpose(memory_order(array))).data) for name, array in outputs
    }
