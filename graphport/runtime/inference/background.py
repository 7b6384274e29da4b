"""The one thread that compiles for all sessions, while they go on running on onnxruntime.

It stops before the process exits or forks, since neither is safe while a thread is inside LLVM or onnxruntime.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import threading
from collections.abc import Callable

_starting = threading.Lock()
_stopping = threading.Event()
_worker: threading.Thread | None = None


class _Stopped(BaseException):
    pass


def is_idle() -> bool:
    return not _stopping.is_set() and not (_worker and _worker.is_alive())


def start_if_idle(work: Callable[[], object]) -> None:
    """The work may not be done, or not to its end. Whoever still wants it then asks again."""
    global _worker
    if not _starting.acquire(blocking=False):
        return
    try:
        if is_idle():
            _stop_before_exit_and_fork()
            worker = threading.Thread(target=_until_stopped, args=[work], name="graphport compiler", daemon=True)
            with contextlib.suppress(RuntimeError):  # the process is at its limit of threads
                worker.start()
                _worker = worker
    finally:
        _starting.release()


def stop_if_asked() -> None:
    """For the work to call wherever it can safely end."""
    if _stopping.is_set() and threading.current_thread() is _worker:
        raise _Stopped


def _until_stopped(work: Callable[[], object]) -> None:
    with contextlib.suppress(_Stopped):
        work()


def _stop() -> None:
    with _starting:
        _stopping.set()
    if _worker is not None and _worker is not threading.current_thread():
        _worker.join()


def _start_afresh() -> None:
    global _starting, _stopping
    _starting = threading.Lock()
    _stopping = threading.Event()


@functools.cache
def _stop_before_exit_and_fork() -> None:
    """Not on import: later hooks run earlier, and `logging`'s takes a lock that the thread needs to get to its end."""
    atexit.register(_stop)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_stop, after_in_parent=_start_afresh, after_in_child=_start_afresh)
