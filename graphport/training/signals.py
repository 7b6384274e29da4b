"""Keeps Ctrl-C, and any other signal with a Python handler, out of a block that must not be left half done."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator

_SIGNALS = signal.valid_signals()


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Handlers run when the block is over. Masking would not do, as another thread would then take the signal."""
    if threading.current_thread() is not threading.main_thread():  # where alone handlers run
        yield
        return
    arrived = list[int]()
    with contextlib.ExitStack() as stack:
        stack.callback(_raise_again, arrived)
        for number in _SIGNALS:
            handler = signal.getsignal(number)
            if callable(handler):
                stack.callback(signal.signal, number, handler)
                signal.signal(number, lambda caught, frame: arrived.append(caught))
        yield


def _raise_again(numbers: list[int]) -> None:
    for number in numbers:
        signal.raise_signal(number)
