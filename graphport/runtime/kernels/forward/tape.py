"""Where layers record their kernel calls, and get their memory."""

import math
from collections.abc import Callable, Hashable, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from graphport.runtime.kernels import memory
from graphport.runtime.kernels.compiler import Native
from graphport.runtime.kernels.forking import recorded
from graphport.runtime.kernels.recorder import arrays_in
from graphport.runtime.kernels.stages import Stages

Job = Callable[[], None]  # records the calls for one piece of work
_Made = TypeVar("_Made")

_JOBS_IN_TASK = 64  # so that a stage is over soon enough for Python to handle a signal


class Layouts:
    """What has been made of a model's weights, which all its tapes share."""

    def __init__(self) -> None:
        self.pool = memory.Pool()  # whose chunks are large enough to get huge pages
        self._made: dict[Hashable, tuple[np.ndarray, Any]] = {}

    def of(self, weights: np.ndarray, make: Callable[..., _Made], *settings: Hashable) -> _Made:
        """`make(weights, *settings)`, computed once."""
        key = (weights.ctypes.data, weights.shape, weights.strides, make, settings)
        if key not in self._made:
            self._made[key] = weights, make(weights, *settings)  # the weights keep their address taken
        made: _Made = self._made[key][1]
        return made


class Arena:
    """The memory of tapes that never play at the same time. What a recording drops, its later calls use again."""

    def __init__(self, thread_count: int) -> None:
        self.tensors = memory.Pool()
        self.scratch = [memory.Pool() for _ in range(thread_count)]


class Tape:
    def __init__(self, arena: Arena, layouts: Layouts) -> None:
        self.layouts = layouts
        self.threads = len(arena.scratch)
        self.alarm = np.zeros(1, np.float32)  # set by a kernel that meets a number that it cannot be trusted with
        self._arena = arena
        self._tasks: list[list[np.ndarray]] = []
        self._kept: dict[int, object] = {}  # the owners of the memory that the calls point to

    def tensor(self, shape: Sequence[int]) -> np.ndarray:
        """Memory that lasts from one stage to others."""
        return floats_from(self._arena.tensors, shape)

    def scratch(self, shape: Sequence[int]) -> np.ndarray:
        """Memory for the job that is being recorded."""
        return floats_from(self._arena.scratch[(len(self._tasks) - 1) % self.threads], shape)

    def share(self, jobs: Sequence[Job]) -> None:
        """Record jobs that may run at the same time, and after all earlier ones."""
        most = _JOBS_IN_TASK * self.threads
        for first in range(0, len(jobs), most):
            stage = jobs[first : first + most]
            cuts = [-(-len(stage) * task // self.threads) for task in range(self.threads + 1)]
            for start, stop in pairwise(cuts):
                self._tasks.append([])
                for job in stage[start:stop]:
                    job()

    def call(self, kernel: Native, *arguments: object) -> None:
        """Record a call of a kernel that starts with `offer`, as part of the current job."""
        self._tasks[-1].append(recorded(kernel, *arguments))
        for owner in map(memory.owner_of, arrays_in(arguments)):
            self._kept[id(owner)] = owner

    def finish(self) -> None:
        self._stages = Stages(self._tasks, self.threads)
        self._tasks.clear()

    def play(self) -> bool:
        """False if a kernel has raised the alarm, and the results are of no use."""
        self.alarm.fill(0)
        self._stages.play()
        return not self.alarm[0]


def lasting(tensor: np.ndarray) -> np.ndarray:
    """A view of a tape's tensor that does not keep other tapes from using its memory."""
    chunk = np.frombuffer(memory.owner_of(tensor), np.uint8)
    return np.ndarray(tensor.shape, tensor.dtype, chunk, tensor.ctypes.data - chunk.ctypes.data, tensor.strides)


def floats_from(pool: memory.Pool, shape: Sequence[int]) -> np.ndarray:
    count = math.prod(shape)
    return pool.lend(count, np.float32, memory.round_up(4 * count, memory.ALIGNMENT)).reshape(shape)
