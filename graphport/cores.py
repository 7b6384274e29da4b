"""How many cores this process may use: those of its affinity mask, within its container's CPU quota."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def usable() -> int:
    """Asked afresh each time, since a worker may narrow its mask after it has imported graphport."""
    allowed = installed()
    if hasattr(os, "sched_getaffinity"):
        allowed = len(os.sched_getaffinity(0))
    return min(allowed, quota() or allowed)


@functools.cache
def installed() -> int:
    return os.cpu_count() or 1


@functools.cache
def quota(root: Path = Path("/")) -> int | None:
    """The tightest quota of the process's control group and those above it, rounded up to whole cores."""
    quotas = filter(None, map(_quota_of, control_groups(root, "cpu")))
    return min(quotas, default=None)


def control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders that may hold a limit. A container often sees its own group as the topmost."""
    mounts = root / "sys/fs/cgroup"
    for line in read_setting(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:  # version 2
            top = mounts
        elif controller in controllers.split(","):
            top = mounts / controller
        else:
            continue
        group = PurePosixPath(name.lstrip("/"))
        yield top / group
        yield from (top / parent for parent in group.parents)


def _quota_of(group: Path) -> int | None:
    words = read_setting(group / "cpu.max").split()
    if not words:
        words = [read_setting(group / "cpu.cfs_quota_us"), read_setting(group / "cpu.cfs_period_us")]
    if not all(word.isdecimal() for word in words):  # no quota is spelled "max" or "-1"
        return None
    runtime, period = map(int, words)
    return math.ceil(runtime / period)


def read_setting(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
