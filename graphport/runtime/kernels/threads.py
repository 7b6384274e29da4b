"""The threads that kernels share.

Kernels release the GIL and run on one executor whose workers soon sleep when idle, so they do not fight onnxruntime's
pool for a core. Work is divided by its size and the thread count alone, which makes every run give the same result.
A long job is done in rounds, between which Python can handle a signal.
"""

import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import TypeVar

import numpy as np

from graphport import cores
from graphport.runtime.kernels import recorder

Result = TypeVar("Result")
Bounds = tuple[int, int]

SHARE = 100_000  # waking a thread takes tens of microseconds, so it pays only for this many nanoseconds of work
ROUND = 200_000_000  # nanoseconds
PATIENCE = 1_000_000  # nanoseconds that a worker waits for a native call before it sleeps
LONG_PATIENCE = 5_000_000
MAILBOX_WORDS = 512
DISMISSED = 0  # the word of a mailbox that tells its worker to stop waiting there


@dataclass
class _Job:
    is_abandoned: bool = False  # by the thread that shared it out, which alone hears of a signal


_limit = ContextVar[int | None]("threads", default=None)
_patience = ContextVar("patience", default=PATIENCE)
patience = _patience.get
_job = ContextVar[_Job | None]("job", default=None)  # that a worker is doing a part of


@contextmanager
def limit(threads: int | None) -> Iterator[None]:
    """Run the kernels called inside on at most this many threads. None leaves the limit as it is."""
    token = _limit.set(threads or count())
    try:
        yield
    finally:
        _limit.reset(token)


@contextmanager
def keeping_workers_awake() -> Iterator[None]:
    """For a job that pauses between kernels. On a busy machine, a sleeper may wake on the caller's own core."""
    token = _patience.set(LONG_PATIENCE)
    try:
        yield
    finally:
        _patience.reset(token)


def count() -> int:
    """How many threads a kernel called from here may use."""
    return _limit.get() or cores.usable()


def rounds(size: int, nanoseconds: float, most: int, multiple: int) -> Iterator[list[Bounds]]:
    """Even parts of `range(size)`. A round has at least one, and no more than `most` or the threads allowed."""
    units = -(-size // multiple)
    at_once = min(most, units)
    at_once = min(at_once, count()) if at_once > 1 else 1
    parts = min(at_once * math.ceil(nanoseconds / at_once / ROUND), units)
    if parts <= 1:
        yield [(0, size)]
        return
    cuts = [min(units * part // parts * multiple, size) for part in range(parts + 1)]
    bounds = list(pairwise(cuts))
    job = _job.get()
    for first in range(0, parts, at_once):
        if job is not None and job.is_abandoned:
            raise CancelledError
        yield bounds[first : first + at_once]


def split(task: Callable[[int, int], Result], size: int, nanoseconds: float, *, multiple: int = 1) -> list[Result]:
    """Call `task(start, stop)` on parts of `range(size)` in parallel, and return the results in order.

    `nanoseconds` is a rough time for the whole job on one core. Parts start at a multiple of `multiple`.
    Where a task is one compiled call, `forking.fork` is quicker.
    """
    results = []
    for parts in rounds(size, nanoseconds, int(nanoseconds // SHARE), multiple):
        results += _in_parallel(task, parts)
    return results


def _in_parallel(task: Callable[[int, int], Result], parts: list[Bounds]) -> list[Result]:
    first, *others = parts
    if not others:
        return [task(*first)]

    def alone(bounds: Bounds) -> Result:
        with limit(1):
            return task(*bounds)

    if listener := recorder.current():
        return [alone(parts[number]) for number in listener.in_parallel(len(parts))]
    job = _Job()

    def on_worker(bounds: Bounds) -> Result:
        _job.set(job)
        return alone(bounds)

    workers = pool()
    futures: list[Future[Result]] = []
    try:
        futures += (workers.executor.submit(on_worker, bounds) for bounds in others)
        workers.dismiss_helpers()
        results = [alone(first)]
        for bounds, future in zip(others, futures):
            # The caller takes over any part that no worker has begun, so a busy executor cannot hold it up.
            results.append(alone(bounds) if future.cancel() else future.result())
    except BaseException:
        job.is_abandoned = True
        wait([future for future in futures if not future.cancel()])  # they write to arrays that the caller may reuse
        raise
    return results


class Helper:
    """A mailbox for native calls, and the task that has a worker wait at it."""

    def __init__(self, executor: ThreadPoolExecutor) -> None:
        self.mailbox = np.zeros(MAILBOX_WORDS, np.intp)
        self._executor = executor
        self._waiting: Future[None] | None = None

    def summon(self, serve: Callable[[np.ndarray], None]) -> None:
        self.mailbox[DISMISSED] = False
        if self._waiting is None or self._waiting.done():
            self._waiting = self._executor.submit(serve, self.mailbox)


class Pool:
    """Workers start only when they are needed. A helper is claimed and released by one atomic step on a dict."""

    def __init__(self, workers: int) -> None:
        self.executor = ThreadPoolExecutor(workers, thread_name_prefix="graphport")
        self._helpers = [Helper(self.executor) for _ in range(workers)]
        self._owners: dict[Helper, object] = {}

    def claim(self, most: int, owner: object) -> list[Helper]:
        """Helpers that no other job is using. There may be fewer than asked for."""
        claimed = []
        for helper in self._helpers:
            if self._owners.setdefault(helper, owner) is owner:
                claimed.append(helper)
                if len(claimed) == most:
                    break
        return claimed

    def claimed_by(self, owner: object) -> list[Helper]:
        return [helper for helper in self._helpers if self._owners.get(helper) is owner]

    def release(self, helper: Helper) -> None:
        del self._owners[helper]

    def dismiss_helpers(self) -> None:
        """Free the workers that wait at a mailbox for tasks of other kinds."""
        for helper in self._helpers:
            helper.mailbox[DISMISSED] = True


def pool() -> Pool:
    return _pool_of(os.getpid())


@cache
def _pool_of(process: int) -> Pool:
    """One for each process, because threads do not survive a fork."""
    return Pool(max(cores.installed() - 1, 1))
