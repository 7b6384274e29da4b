"""Recorded kernel calls, played by all threads with no Python between them.

Each stage has a task for each thread, and begins when the one before it is done. A thread takes its own task first,
whose data its cache may still hold, and then any that is left. So the work gets done even if no other thread turns up.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from graphport.runtime.kernels import atomics, threads
from graphport.runtime.kernels.compiler import Offsets, compiled
from graphport.runtime.kernels.forking import Mailbox, fork, offer, replay

Task = Sequence[Mailbox]  # calls that have been `recorded`

_LINE = 16  # words between counters that threads write, to keep them off each other's cache lines
_FINISHED = 0  # the counter of the tasks that are done. Those of the stages that each task has begun follow it.
_FAILED = 1


class Stages:
    def __init__(self, tasks: Sequence[Task], thread_count: int) -> None:
        """`tasks` are those of the first stage, then those of the next."""
        calls = [call for task in tasks for call in task]
        self.words = np.concatenate([np.empty(0, np.intp), *calls])
        self._starts = np.array([0, *accumulate(sum(map(len, task)) for task in tasks)], np.intp)
        self._threads = thread_count

    def play(self, words: np.ndarray | None = None) -> None:
        """`words` may be a copy of `self.words` with other addresses in it."""
        counters = np.zeros((1 + self._threads) * _LINE, np.intp)
        arguments = self.words if words is None else words, self._starts, counters, self._threads
        with threads.limit(self._threads):
            while counters[_FINISHED] < len(self._starts) - 1:
                fork(_play, lambda thread, _: (*arguments, thread), self._threads, threads.ROUND)
        if counters[_FAILED]:
            raise IndexError("index is out of bounds")  # which is all that a kernel can raise


@compiled
def _play(mailbox: Mailbox, words: Offsets, starts: Offsets, counters: Offsets, tasks: int, own: int) -> None:
    """Returns at the end, or else after a round's time."""
    offer(mailbox)
    began = atomics.now(counters)
    last_worked = began
    while abs(atomics.now(counters) - began) < threads.ROUND:
        stage = atomics.read(counters, _FINISHED) // tasks
        if stage * tasks == len(starts) - 1:
            return
        for turn in range(tasks):
            task = (own + turn) % tasks
            if atomics.read(counters, (1 + task) * _LINE) != stage:
                continue
            if atomics.exchange(counters, (1 + task) * _LINE, stage, stage + 1):
                if not replay(words, starts[stage * tasks + task], starts[stage * tasks + task + 1]):
                    counters[_FAILED] = True
                atomics.increment(counters, _FINISHED)
                last_worked = atomics.now(counters)
        atomics.wait(counters, last_worked)
