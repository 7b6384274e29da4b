"""What the benchmarks share: timing, tables, and running a heavy peer in a process of its own."""

import argparse
import ctypes
import json
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

# What holds each library to AVX2. They read these as they load. onnxruntime has no such setting.
AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi,+bmi2",
    "ATEN_CPU_CAPABILITY": "avx2",  # PyTorch's own kernels, and the code that torch.compile writes
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",  # inside PyTorch, TensorFlow and OpenVINO
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}
_BEYOND_AVX2 = range(29, 53)  # the flags for AVX-512, AVX10 and AMX in `struct cpuinfo_x86_isa`


def add_avx2_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--avx2", action="store_true", help="hold every library to AVX2 on a CPU that has AVX-512")


def hold_to_avx2() -> None:
    """For the libraries that are imported from now on, here and in child processes."""
    os.environ.update(AVX2)


def import_tensorflow() -> Any:
    """XLA's products ignore its flag and ask the cpuinfo library, so under `hold_to_avx2` its answer is changed."""
    import tensorflow as tf

    if os.environ.get("XLA_FLAGS") == AVX2["XLA_FLAGS"]:
        framework = ctypes.CDLL(str(Path(tf.__file__).with_name("libtensorflow_framework.so.2")))
        framework.cpuinfo_initialize()
        features = (ctypes.c_bool * _BEYOND_AVX2.stop).in_dll(framework, "cpuinfo_isa")
        for index in _BEYOND_AVX2:
            features[index] = False
    return tf


def bind_to_cores(threads: int) -> None:
    """XLA sizes its pool by this alone."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-threads:])


def clock_for(threads: int) -> Callable[[], float]:
    return time.process_time if threads == 1 else time.perf_counter


def best_time(
    function: Callable[[], Any], *, seconds: float = 0.3, clock: Callable[[], float] = time.perf_counter
) -> float:
    """The shortest of as many calls as fit in about this long, and at least two. Warm the function up first."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < deadline:
        start = clock()
        function()
        times.append(clock() - start)
    return min(times)


def in_turns(
    functions: Sequence[Callable[[], Any]],
    rounds: int,
    *,
    seconds: float = 0.3,
    clock: Callable[[], float] = time.process_time,
) -> list[float]:
    """The `best_time` of each function over rounds in which they take turns, so that noise hits all alike."""
    times = [[best_time(function, seconds=seconds, clock=clock) for function in functions] for _ in range(rounds)]
    return [min(column) for column in zip(*times)]


def peak_megabytes() -> float:
    """The most memory that this process has held."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """A Markdown table, aligned so that it also reads well in a terminal."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def machine(*packages: str) -> str:
    """The CPU, its usable cores, and the versions of Python and of these packages."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    versions = (f"{package} {version(package)}" for package in packages)
    return ", ".join([model, f"{len(os.sched_getaffinity(0))} cores", f"Python {platform.python_version()}", *versions])


def run_isolated(script: str, *arguments: Any, seconds: float, gigabytes: int = 12, **environment: str) -> list[Any]:
    """The JSON lines that a script prints under limits of time and memory, even if it is stopped."""
    limits = ["timeout", str(seconds), "prlimit", f"--data={gigabytes << 30}"]
    command = [*limits, sys.executable, "-u", script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    if done.returncode:
        print(f"{' '.join(command)} ended with status {done.returncode}\n{done.stderr[-2000:]}", file=sys.stderr)
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith(("{", "["))]
