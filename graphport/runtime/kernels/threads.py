"""The threads that kernels share.

Kernels release the GIL and run on one executor whose workers sleep when idle, so they never fight onnxruntime's pool
for a core. Work is divided by its size and the thread count alone, which makes every run give the same result.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import pairwise
from typing import TypeVar

Result = TypeVar("Result")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
SHARE = 150_000  # waking a thread takes tens of microseconds, so it pays only for this many nanoseconds of work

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


def split(task: Callable[[int, int], Result], size: int, nanoseconds: float, *, multiple: int = 1) -> list[Result]:
    """Call `task(start, stop)` on parts of `range(size)` in parallel, and return the results in order.

    `nanoseconds` is a rough time for the whole job on one core. Parts start at a multiple of `multiple`.
    """
    units = -(-size // multiple)
    parts = min(count(), units, int(nanoseconds // SHARE))
    if parts <= 1:
        return [task(0, size)]
    first, *others = pairwise(min(units * part // parts * multiple, size) for part in range(parts + 1))

    def alone(bounds: tuple[int, int]) -> Result:
        with limit(1):
            return task(*bounds)

    futures = [_executor(os.getpid()).submit(alone, bounds) for bounds in others]
    try:
        # The caller takes over any part that no worker has begun, so a busy executor cannot hold it up.
        return [
            alone(first),
            *(alone(bounds) if future.cancel() else future.result() for bounds, future in zip(others, futures)),
        ]
    except BaseException:
        wait([future for future in futures if not future.cancel()])  # they write to arrays that the caller may reuse
        raise


@cache
def _executor(process: int) -> ThreadPoolExecutor:
    """One executor for each process, because threads do not survive a fork."""
    return ThreadPoolExecutor(max(CORES - 1, 1), thread_name_prefix="graphport")
