"""Where the time of one run goes, node by node."""

from __future__ import annotations

import json
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphport.ir import Array, Graph
from graphport.runtime.session import Session


@dataclass(frozen=True)
class Timing:
    op: str
    node: str
    seconds: float


def profile(graph: Graph, feeds: Mapping[str, Array], threads: int | None, provider: str | None) -> list[Timing]:
    """The slowest first. Nodes are those that ran, after onnxruntime's own fusions; a first run warms up."""
    with tempfile.TemporaryDirectory() as folder:
        session = Session(graph, threads, provider, profile=f"{folder}/trace")
        steps: dict[str, float] = {}
        session.run(feeds)
        session.run(feeds, seconds=steps)
        traces = [json.loads(Path(program.session.end_profiling()).read_bytes()) for program in session.programs]
    seconds = defaultdict[tuple[str, str], float](float)
    for trace in traces:
        for op, node, duration in _last_run(trace):
            seconds[op, node] += duration
    for label, duration in steps.items():
        op, _, node = label.partition(" ")
        if op != "onnxruntime":
            seconds[op, node] += duration
    timings = [Timing(op, node, duration) for (op, node), duration in seconds.items()]
    return sorted(timings, key=lambda timing: -timing.seconds)


def _last_run(trace: list[dict[str, Any]]) -> Iterator[tuple[str, str, float]]:
    start = max((event["ts"] for event in trace if event["name"] == "model_run"), default=0)
    for event in trace:
        op = event.get("args", {}).get("op_name")
        if event["ts"] >= start and event["name"].endswith("_kernel_time") and op not in ("If", "Loop", "Scan"):
            yield op, event["name"].removesuffix("_kernel_time"), event["dur"] / 1e6
