"""The threads that kernels share.

Kernels release the GIL and run on one executor whose workers soon sleep when idle, so they do not fight onnxruntime's
pool for a core. Work is divided by its size and the thread count alone, which makes every run give the same result.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np

Result = TypeVar("Result")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
SHARE = 100_000  # waking a thread takes tens of microseconds, so it pays only for this many nanoseconds of work
MAILBOX_WORDS = 256
DISMISSED = 0  # the word of a mailbox that tells its worker to stop waiting there

_limit = ContextVar("threads", default=CORES)


@contextmanager
def limit(threads: int | None) -> Iterator[None]:
    """Run the kernels called inside on at most this many threads. None leaves the limit as it is."""
    token = _limit.set(threads or _limit.get())
    try:
        yield
    finally:
        _limit.reset(token)


def count() -> int:
    """How many threads a kernel called from here may use."""
    return _limit.get()


def divide(size: int, most: int, multiple: int) -> list[tuple[int, int]]:
    """The bounds of even parts of `range(size)`: at least one, and no more than `most` or the threads allowed."""
    units = -(-size // multiple)
    parts = min(count(), units, most)
    if parts <= 1:
        return [(0, size)]
    return list(pairwise(min(units * part // parts * multiple, size) for part in range(parts + 1)))


def split(task: Callable[[int, int], Result], size: int, nanoseconds: float, *, multiple: int = 1) -> list[Result]:
    """Call `task(start, stop)` on parts of `range(size)` in parallel, and return the results in order.

    `nanoseconds` is a rough time for the whole job on one core. Parts start at a multiple of `multiple`.
    Where a task is one compiled call, `forking.fork` is quicker.
    """
    first, *others = divide(size, int(nanoseconds // SHARE), multiple)
    if not others:
        return [task(*first)]

    def alone(bounds: tuple[int, int]) -> Result:
        with limit(1):
            return task(*bounds)

    pool = _pool(os.getpid())
    futures = [pool.executor.submit(alone, bounds) for bounds in others]
    for helper in pool.helpers:
        helper.mailbox[DISMISSED] = True
    try:
        # The caller takes over any part that no worker has begun, so a busy executor cannot hold it up.
        return [
            alone(first),
            *(alone(bounds) if future.cancel() else future.result() for bounds, future in zip(others, futures)),
        ]
    except BaseException:
        wait([future for future in futures if not future.cancel()])  # they write to arrays that the caller may reuse
        raise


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


def borrow(most: int) -> list[Helper]:
    """Helpers that no other thread is using. There may be fewer than asked for."""
    free = _pool(os.getpid()).free
    helpers = []
    with suppress(IndexError):
        for _ in range(most):
            helpers.append(free.pop())
    return helpers


def give_back(helpers: list[Helper]) -> None:
    _pool(os.getpid()).free.extend(reversed(helpers))


class _Pool(NamedTuple):
    executor: ThreadPoolExecutor
    helpers: list[Helper]
    free: list[Helper]


@cache
def _pool(process: int) -> _Pool:
    """One for each process, because threads do not survive a fork."""
    workers = max(CORES - 1, 1)
    executor = ThreadPoolExecutor(workers, thread_name_prefix="graphport")
    helpers = [Helper(executor) for _ in range(workers)]
    return _Pool(executor, helpers, helpers.copy())
