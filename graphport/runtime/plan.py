"""Runs a graph as a list of steps: onnxruntime segments, and whatever runs between them."""

from __future__ import annotations

import copy
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from graphport.ir import Array
from graphport.runtime.kernels import memory
from graphport.runtime.kernels.strided import contiguous
from graphport.runtime.steps import Run

Seconds = dict[str, float]  # by the steps' labels


@dataclass
class Step:
    label: str
    inputs: list[str]
    outputs: list[str]
    run: Run
    release: list[str] = field(default_factory=list)  # what no later step needs


@dataclass(frozen=True)
class Plan:
    """The arrays between steps may be views in any order of axes. ONNX's sequences pass through as lists."""

    inputs: list[str]
    outputs: list[str]
    constants: dict[str, Array]
    steps: list[Step]
    passed_through: list[str]  # the outputs that no step makes
    shared: set[str]  # the outputs whose memory may also be an input's, a constant's or another output's

    def run(self, arrays: Sequence[Array], seconds: Seconds | None = None) -> list[Array]:
        """The outputs, which share memory with nothing else."""
        results = dict(self.stream(arrays, seconds))
        return [_owned(results[name]) for name in self.outputs]

    def stream(self, arrays: Sequence[Array], seconds: Seconds | None = None) -> Iterator[tuple[str, Array]]:
        """Each output as soon as it exists; read-only if it may share memory. `seconds` gains each step's time."""
        live = self.constants | dict(zip(self.inputs, arrays))
        wanted = set(self.outputs)
        for name in self.passed_through:
            yield name, self._lent(name, live)
        for step in self.steps:
            start = time.perf_counter()
            live.update(zip(step.outputs, step.run([live[name] for name in step.inputs])))
            if seconds is not None:
                seconds[step.label] = seconds.get(step.label, 0) + time.perf_counter() - start
            finished = [(name, self._lent(name, live)) for name in step.outputs if name in wanted]
            for name in step.release:
                del live[name]
            while finished:  # popped, so that an array is freed as soon as the caller drops it
                yield finished.pop()
        memory.trim()

    def _lent(self, name: str, live: Mapping[str, Array]) -> Array:
        result = live[name]
        if name in self.shared and isinstance(result, np.ndarray):
            return np.broadcast_to(result, result.shape)  # a read-only view
        return result


def _owned(result: Array) -> Array:
    if not isinstance(result, np.ndarray):
        return copy.copy(result)
    ordered = contiguous(result)
    return ordered if ordered.flags.writeable else ordered.copy()
