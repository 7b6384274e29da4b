"""Runs a graph as a list of steps: onnxruntime segments, and whatever runs between them."""

from __future__ import annotations

import copy
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from graphport.ir import Array
from graphport.runtime.engines import Engine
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
    engine: Engine
    reads_values: bool = True  # and not only shapes
    is_random: bool = False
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
        results = dict(self.step_by_step(arrays, seconds))
        return [_owned(results[name]) for name in self.outputs]

    def stream(self, arrays: Sequence[Array]) -> Iterator[tuple[str, Array]]:
        """Each output as soon as it exists; read-only if it may share memory."""
        return self.step_by_step(arrays)

    def step_by_step(self, arrays: Sequence[Array], seconds: Seconds | None = None) -> Iterator[tuple[str, Array]]:
        """`seconds` gains each step's time."""
        live = self.constants | dict(zip(self.inputs, arrays))
        wanted = set(self.outputs)
        for name in self.passed_through:
            yield name, self.lent(name, live[name])
        for step in self.steps:
            start = time.perf_counter()
            live.update(zip(step.outputs, step.run([live[name] for name in step.inputs])))
            if seconds is not None:
                seconds[step.label] = seconds.get(step.label, 0) + time.perf_counter() - start
            finished = [(name, self.lent(name, live[name])) for name in step.outputs if name in wanted]
            for name in step.release:
                del live[name]
            while finished:  # popped, so that an array is freed as soon as the caller drops it
                yield finished.pop()
        memory.trim()

    def lent(self, name: str, result: Array) -> Array:
        if name in self.shared and isinstance(result, np.ndarray):
            return np.broadcast_to(result, result.shape)  # a read-only view
        return result


def is_plain(array: object) -> bool:
    """Whether kernels can take it as it is."""
    return isinstance(array, np.ndarray) and array.dtype.kind in "biuf" and array.flags.aligned


def _owned(result: Array) -> Array:
    if not isinstance(result, np.ndarray):
        return copy.copy(result)
    ordered = contiguous(result)
    return ordered if ordered.flags.writeable else ordered.copy()
