"""A command that is told to stop does so within two seconds, whatever it is doing, and leaves no draft behind."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterator
from types import FrameType

from graphport import atomic, interrupts

_GRACE = 1.5  # seconds for the command to unwind by itself
_STDERR = 2
_SHOW_CURSOR = b"\x1b[?25h\n"  # a progress bar hides it


class Stopped(BaseException):
    """Not an `Exception`, so that nothing mistakes it for a fault of the model's."""

    def __init__(self, number: int) -> None:
        self.number = number


@contextlib.contextmanager
def stopping_on_signals() -> Iterator[None]:
    """The exit status is 128 plus the signal's number, as shells have it."""
    numbers = _stop_signals()
    for number in numbers:
        signal.signal(number, _raise_stopped)

    def exit_after_grace(heard: bytes) -> None:
        """For a main thread that is stuck in native code, or has lost the exception."""
        for number in numbers.intersection(heard):
            time.sleep(_GRACE)
            _exit(number)

    signal.set_wakeup_fd(interrupts.Listener(exit_after_grace).descriptor)
    sys.unraisablehook = _exit_if_stopped
    try:
        yield
    except Stopped as stopped:
        _exit(stopped.number)


def _stop_signals() -> set[int]:
    """But for those that the parent told us to ignore, as `nohup` does."""
    known = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    return {number for number in known if signal.getsignal(number) != signal.SIG_IGN}


def _raise_stopped(number: int, frame: FrameType | None) -> None:
    raise Stopped(number)


def _exit_if_stopped(unraisable: sys.UnraisableHookArgs) -> None:
    """Python discards an exception that is raised inside a finalizer."""
    if isinstance(unraisable.exc_value, Stopped):
        _exit(unraisable.exc_value.number)
    sys.__unraisablehook__(unraisable)


def _exit(number: int) -> None:
    """At once: an abandoned native call may still be running, and could crash an orderly shutdown."""
    atomic.discard_drafts()
    if os.isatty(_STDERR):
        os.write(_STDERR, _SHOW_CURSOR)
    os._exit(128 + number)
