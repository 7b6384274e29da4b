"""Progress bars for long jobs. They appear only on a terminal, and only once a job has proved to be slow."""

from __future__ import annotations

import sys
import time
from collections.abc import Collection, Iterator
from typing import TypeVar

_Item = TypeVar("_Item")

_PATIENCE = 1.0  # seconds


def track(items: Collection[_Item], label: str) -> Iterator[_Item]:
    remaining = iter(items)
    if not (sys.stderr and sys.stderr.isatty()):
        return remaining
    return _tracked(remaining, len(items), label)


def _tracked(remaining: Iterator[_Item], length: int, label: str) -> Iterator[_Item]:
    import click

    deadline = time.monotonic() + _PATIENCE
    items_per_redraw = length // 200 + 1
    for done, item in enumerate(remaining, 1):
        yield item
        if done < length and time.monotonic() > deadline:
            with click.progressbar(remaining, length, label, file=sys.stderr, update_min_steps=items_per_redraw) as bar:
                bar.update(done)
                yield from bar
