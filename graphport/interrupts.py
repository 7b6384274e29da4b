"""Lets Ctrl-C, and any other signal with a Python handler, through while native code runs.

Python runs handlers on the main thread, between two bytecodes, so one long native call holds them all up. There are
two remedies, and neither touches the program's handlers. `in_background` moves the call to another thread, which
costs tens of microseconds. `watched` leaves it in place, for about 1 µs, and has another thread cancel it if a
signal is kept waiting.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
import queue
import signal
import socket
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

Result = TypeVar("Result")

_PATIENCE = 0.25  # seconds that a signal may wait, and then that a canceled call gets to wind up
_NO_DESCRIPTOR = -1


def on_main_thread() -> bool:
    return threading.get_ident() == _main_thread


def in_background(call: Callable[[], Result], cancel: Callable[[], None] = lambda: None) -> Result:
    """Make a call that releases the GIL. If a handler raises meanwhile, cancel it and let it end by itself."""
    if not on_main_thread():
        return call()
    try:
        worker = _idle_workers.pop() if _idle_workers else _start_worker()
    except RuntimeError:  # the process is at its limit of threads, or is shutting down
        return call()
    task = _Task(call)
    try:
        worker.put(task)
        while not task.unfinished.acquire(timeout=_PATIENCE):  # a signal that another thread gets does not wake us
            pass
    except BaseException:
        cancel()
        worker.put(None)
        task.unfinished.acquire(timeout=_PATIENCE)
        raise
    _idle_workers.append(worker)
    return task.outcome()


class _Task(Generic[Result]):
    """A call for a worker to make as this thread would: in its context, and on its cores."""

    def __init__(self, call: Callable[[], Result]) -> None:
        self._calls = [call]
        self._context = contextvars.copy_context()
        self._cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        self._results: list[Result] = []
        self._errors: list[BaseException] = []
        self.unfinished = threading.Lock()
        self.unfinished.acquire()

    def run(self) -> None:
        """All is handed on by `pop`, so that an idle worker's last task holds no memory."""
        if self._cores is not None:
            with contextlib.suppress(OSError):  # which some sandboxes forbid
                os.sched_setaffinity(0, self._cores)
        try:
            self._results.append(self._context.run(self._calls.pop()))
        except BaseException as error:
            self._errors.append(error)
        del self._context
        self.unfinished.release()

    def outcome(self) -> Result:
        if self._errors:
            raise self._errors.pop()
        return self._results.pop()


_Worker = queue.SimpleQueue[_Task | None]  # a thread's queue of tasks, which None ends


def _start_worker() -> _Worker:
    tasks = _Worker()

    def work() -> None:
        for task in iter(tasks.get, None):
            task.run()

    threading.Thread(target=work, name="graphport", daemon=True).start()
    return tasks


def watched(cancel: Callable[[], None], call: Callable[..., Result], *arguments: object) -> Result:
    """Make a call on the main thread, and have `cancel` called from another if a signal has to wait for it.

    Once the call is back, the handler runs. It may not raise, and then the caller has to make the call again.
    """
    watchdog = _watchdog or _start_watchdog()
    previous = signal.set_wakeup_fd(watchdog.descriptor)
    try:
        if previous != watchdog.descriptor:  # as it is if a handler raised just before the `try`, last time
            watchdog.passes_on_to = previous
        watchdog.job = [cancel]
        return call(*arguments)
    finally:
        watchdog.job = None
        signal.set_wakeup_fd(watchdog.passes_on_to)


class Listener:
    """A thread that hears of signals at once, while its `descriptor` is Python's wakeup descriptor."""

    def __init__(self, react: Callable[[bytes], None]) -> None:
        """`react` gets the numbers of the signals, a byte each."""
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(True)
        self._writer.setblocking(False)
        self.descriptor = self._writer.fileno()
        with contextlib.suppress(RuntimeError):  # at the limit of threads, signals wait as they otherwise would
            threading.Thread(target=self._listen, args=[react], name="graphport signals", daemon=True).start()

    def _listen(self, react: Callable[[bytes], None]) -> None:
        while numbers := self._reader.recv(4096):
            react(numbers)


class _Watchdog(Listener):
    def __init__(self) -> None:
        self.job: list[Callable[[], None]] | None = None  # a new list for each call, to tell them apart
        self.passes_on_to = _NO_DESCRIPTOR  # the program's own wakeup descriptor, such as asyncio's
        super().__init__(self._react)

    def _react(self, numbers: bytes) -> None:
        job = self.job
        if self.passes_on_to != _NO_DESCRIPTOR:
            with contextlib.suppress(OSError):
                os.write(self.passes_on_to, numbers)
        if job is None:
            return
        time.sleep(_PATIENCE)
        if self.job is job:
            job[0]()


_idle_workers: list[_Worker] = []
_watchdog: _Watchdog | None = None
_main_thread = threading.main_thread().ident


def _start_watchdog() -> _Watchdog:
    global _watchdog
    _watchdog = _Watchdog()
    return _watchdog


def _start_afresh() -> None:
    """Only the thread that forks lives on in the child, as its main thread."""
    global _watchdog, _main_thread
    _idle_workers.clear()
    _watchdog = None
    _main_thread = threading.get_ident()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
