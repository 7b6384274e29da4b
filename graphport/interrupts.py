"""Lets Ctrl-C, and any other signal with a Python handler, through while native code runs.

Python runs handlers on the main thread, between two bytecodes, so one long native call holds them all up. There are
two remedies, and neither touches the program's handlers. `in_background` moves the call to another thread, which
costs about 0.1 ms. `watched` leaves it in place, for about 1 µs, and has another thread cancel it if a signal is kept
waiting.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

_PATIENCE = 0.25  # seconds that a signal may wait, and then that a canceled call gets to wind up
_NO_DESCRIPTOR = -1


def on_main_thread() -> bool:
    return threading.get_ident() == _main_thread


def in_background(call: Callable[[], Result], cancel: Callable[[], None] = lambda: None) -> Result:
    """Make a call that releases the GIL. If a handler raises meanwhile, cancel it and let it end by itself."""
    if not on_main_thread():
        return call()
    results: list[Result] = []
    errors: list[BaseException] = []
    finished = threading.Event()

    def work() -> None:
        try:
            results.append(call())
        except BaseException as error:
            errors.append(error)
        finished.set()

    worker = threading.Thread(target=contextvars.copy_context().run, args=[work], name="graphport", daemon=True)
    try:
        if not _starts(worker):
            work()
        while not finished.wait(_PATIENCE):  # a signal that goes to another thread does not wake this one
            pass
    except BaseException:
        cancel()
        finished.wait(_PATIENCE)
        raise
    if errors:
        raise errors.pop()
    return results.pop()


def _starts(thread: threading.Thread) -> bool:
    try:
        thread.start()
    except RuntimeError:  # the process is at its limit of threads, or is shutting down
        return False
    return True


def watched(
    cancel: Callable[[], None], call: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    """Make a call on the main thread, and have `cancel` called from another if a signal has to wait for it.

    Once the call is back, the handler runs. It may not raise, and then the caller has to make the call again.
    """
    watchdog = _watchdog or _start_watchdog()
    previous = signal.set_wakeup_fd(watchdog.descriptor)
    try:
        if previous != watchdog.descriptor:  # as it is if a handler raised just before the `try`, last time
            watchdog.passes_on_to = previous
        watchdog.job = [cancel]
        return call(*args, **kwargs)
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
        _starts(threading.Thread(target=self._listen, args=[react], name="graphport signals", daemon=True))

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
            cancel = job.pop()
            self.job = None
            cancel()


_watchdog: _Watchdog | None = None
_main_thread = threading.main_thread().ident


def _start_watchdog() -> _Watchdog:
    global _watchdog
    _watchdog = _Watchdog()
    return _watchdog


def _start_afresh() -> None:
    """Only the thread that forks lives on in the child, as its main thread."""
    global _watchdog, _main_thread
    _watchdog = None
    _main_thread = threading.get_ident()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
