"""Measures a whole process, from its start to its exit."""

import os
import resource
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

GRAPHPORT = Path(sys.executable).with_name("graphport")

_LIMITS = ["timeout", "900", "prlimit", f"--data={12 << 30}"]
_PEAK_MEMORY = ["/usr/bin/time", "--format=%M"]  # a small parent, since a child's peak starts from its parent's


@dataclass(frozen=True)
class Process:
    seconds: float
    cpu_seconds: float
    megabytes: float  # the peak resident set, mapped files included
    status: int


def measure(*command: object) -> Process:
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # an installed package has its bytecode
    cpu_before = _cpu_seconds_of_children()
    start = time.perf_counter()
    done = subprocess.run([*_PEAK_MEMORY, *_LIMITS, *map(str, command)], capture_output=True, env=environment)
    seconds = time.perf_counter() - start
    kibibytes = int(done.stderr.split()[-1])
    return Process(seconds, _cpu_seconds_of_children() - cpu_before, kibibytes * 1024 / 1e6, done.returncode)


def graphport(*arguments: object, runs: int = 1) -> Process:
    """The fastest run of a command, which has to succeed."""
    best = min((measure(GRAPHPORT, *arguments) for _ in range(runs)), key=lambda process: process.seconds)
    if best.status:
        sys.exit(f"`graphport {' '.join(map(str, arguments))}` ended with status {best.status}")
    return best


def _cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
