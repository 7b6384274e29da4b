"""Times models side by side. Each runs in a process of its own, so that it has its own peak of memory."""

from __future__ import annotations

import multiprocessing
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from graphport import arrays, backend, headroom
from graphport.datasets import inputs
from graphport.datasets.reader import Preparation
from graphport.diagnostics import samples
from graphport.errors import GraphportError, Unsupported, naming_file
from graphport.importer import load
from graphport.ir import Port
from graphport.runtime.session import Session

_SECONDS = 2.0  # of runs for each model
_FEWEST_RUNS = 10
_MOST_RUNS = 10_000


@dataclass(frozen=True)
class Job:
    model: Path
    part: Mapping[str, Any]  # the keywords of `load`
    data: Sequence[str]  # as `-i` takes it; the other inputs are random
    preparing: Mapping[str, Any]  # the keywords of `Preparation.of`
    threads: int | None
    engine: str
    seed: int


@dataclass(frozen=True)
class Measurement:
    """Times are in seconds. Loading includes making the session, and the percentiles leave out the first run."""

    model: str
    inputs: list[str]
    load: float
    first_run: float
    runs: int
    p50: float
    p90: float
    p99: float
    peak_bytes: int


def bench(job: Job) -> Measurement:
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    worker = context.Process(target=_report, args=(job, sender))
    worker.start()
    sender.close()
    try:
        result: Measurement | GraphportError = receiver.recv()
    except EOFError:
        raise Unsupported(f"The process that ran {job.model} died, perhaps for want of memory") from None
    finally:
        worker.kill()
        worker.join()
    if isinstance(result, GraphportError):
        raise result
    return result


def _report(job: Job, pipe: Connection) -> None:
    try:
        with naming_file(job.model):
            pipe.send(_measure(job))
    except GraphportError as error:
        pipe.send(error)
    except KeyboardInterrupt:  # which reaches the command too
        pass


def _measure(job: Job) -> Measurement:
    backend.runtime()
    started = time.perf_counter()
    graph = load(job.model, **job.part)
    session = Session(graph, job.threads, engine=job.engine)
    load_time = time.perf_counter() - started

    given = arrays.loaded(inputs.gather(job.data, graph, Preparation.of(graph, **job.preparing)))
    feeds = samples.fill_in(graph, given, job.seed)

    def timed_run() -> float:
        started = time.perf_counter()
        session.run(feeds)
        return time.perf_counter() - started

    with samples.owning_up(given, feeds):
        first_run = timed_run()
    times: list[float] = []
    deadline = time.perf_counter() + _SECONDS
    while len(times) < _FEWEST_RUNS or (time.perf_counter() < deadline and len(times) < _MOST_RUNS):
        times.append(timed_run())

    p50, p90, p99 = np.percentile(times, [50, 90, 99]).tolist()
    peak_bytes = headroom.peak_bytes()
    ports = [str(Port(name, array.dtype, array.shape)) for name, array in feeds.items()]
    return Measurement(str(job.model), ports, load_time, first_run, len(times), p50, p90, p99, peak_bytes)
