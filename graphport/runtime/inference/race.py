"""Decides, for each shape of a model's inputs, whether onnxruntime or graphport's kernels run it.

onnxruntime starts at once, so it takes the first runs. Once those have taken about as long as compiling does, the
kernels are compiled in the background. They take over if they give the same results in less time.
"""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from graphport import backend, headroom
from graphport.errors import GraphportError
from graphport.ir import Array, Graph, values
from graphport.runtime.inference import background
from graphport.runtime.inference.heat import Heat
from graphport.runtime.plan import Plan

Feeds = Mapping[str, Array]

COMPILE_AFTER = 2.0  # seconds on onnxruntime
RECORD_AFTER = 0.1  # and then for each further shape
SHORTEST_RUN = 1e-4  # seconds; a shorter one is mostly Python
TOLERANCE = 5e-5  # of each output's largest value

_MOST_SHAPES = 256
_COMPILER_BYTES = 400 << 20
_WEIGHT_COPIES = 8  # that the kernels may come to hold: Winograd's method takes four times the room
_PRODUCTS = {"Attention", "Conv", "ConvTranspose", "Einsum", "FusedConv", "FusedMatMul", "Gemm", "MatMul"}
_QUANTIZERS = {"DynamicQuantizeLinear", "QuantizeLinear"}


class Untrusted(Exception):
    """The kernels cannot be trusted with these inputs."""


def is_worth_racing(graph: Graph) -> bool:
    """Whether it takes and gives plain numbers, and multiplies matrices of floats."""
    dtypes = [port.dtype for port in (*graph.inputs, *graph.outputs)]
    if not all(dtype is not None and values.is_plain(dtype) for dtype in dtypes):
        return False
    op_types = {node.op_type for node in graph.nodes()}
    return bool(op_types & _PRODUCTS) and not op_types & _QUANTIZERS and any(_float32_bytes(graph))


def _float32_bytes(graph: Graph) -> Iterator[int]:
    return (tensor.nbytes for tensor in graph.stored_tensors() if tensor.dtype == ir.DataType.FLOAT)


class Race:
    def __init__(
        self, graph: Graph, program: backend.Program, compile: Callable[[], Plan | None], *, eager: bool
    ) -> None:
        """If `eager`, the first run of each shape compiles, and the kernels need not be faster."""
        self._program = program
        self._inputs = [port.name for port in graph.inputs]
        self._needed_bytes = _COMPILER_BYTES + _WEIGHT_COPIES * sum(_float32_bytes(graph))
        self._compile = compile
        self._eager = eager
        self._compiling = threading.Lock()
        self._plan: Callable[[], Plan | None] = lambda: None  # weak, so that it goes once every shape has lost
        self._seconds = 0.0  # on onnxruntime
        self._compile_after = COMPILE_AFTER
        self._heats: dict[Hashable, Heat] = {}

    def run(self, feeds: Feeds) -> Sequence[Array]:
        heat = self._heat_of(feeds)
        if heat is None or heat.is_lost:
            return self._program.run(feeds)
        plan = heat.plan
        if plan is None:
            return self._run_waiting(heat, feeds)
        return self._run_timed(heat, feeds) if heat.is_their_turn else self._run_compiled(heat, plan, feeds)

    def is_won(self, feeds: Feeds) -> bool:
        heat = self._heats.get(tuple(np.shape(feeds.get(name, ())) for name in self._inputs))
        return heat is not None and heat.is_won

    def _heat_of(self, feeds: Feeds) -> Heat | None:
        if len(feeds) != len(self._inputs):  # a default is overridden
            return None
        shapes = tuple([feeds[name].shape for name in self._inputs])
        heat = self._heats.get(shapes)
        if heat is None and len(self._heats) < _MOST_SHAPES:
            heat = self._heats.setdefault(shapes, Heat())
        return heat

    def _run_timed(self, heat: Heat, feeds: Feeds) -> Sequence[Array]:
        start = time.perf_counter()
        results = self._program.run(feeds)
        seconds = time.perf_counter() - start
        heat.theirs.add(seconds)
        self._seconds += seconds
        return results

    def _run_waiting(self, heat: Heat, feeds: Feeds) -> Sequence[Array]:
        results = self._run_timed(heat, feeds)
        if self._eager:
            return self._enter(heat, feeds, results) or results
        if heat.theirs.best < SHORTEST_RUN:
            heat.lose()
        elif self._would_repay(heat) and background.is_idle():
            self._enter_in_background(heat, feeds, results)
        return results

    def _would_repay(self, heat: Heat) -> bool:
        """However long a single run takes, nothing says that another will follow."""
        is_due = self._plan() is not None or self._seconds > self._compile_after
        return is_due and heat.theirs.total > RECORD_AFTER and heat.theirs.runs > 1

    def _enter_in_background(self, heat: Heat, feeds: Feeds, results: Sequence[Array]) -> None:
        # What the process holds includes onnxruntime's tensors, and the kernels will have about as many.
        if headroom.free_bytes() < self._needed_bytes + headroom.held_bytes():
            heat.lose()
            return
        own_feeds = {name: array.copy() for name, array in feeds.items()}
        own_results = [result.copy() for result in results]
        background.start_if_idle(lambda: self._enter(heat, own_feeds, own_results))

    def _enter(self, heat: Heat, feeds: Feeds, expected: Sequence[Array]) -> Sequence[Array] | None:
        """Compile, record this shape's tapes, and put them on trial if their results are right. Returns those."""
        peaks = _peaks(feeds)
        if peaks is None:
            return None
        try:
            plan = self._compiled()
            results = None if plan is None else _run(plan, feeds)
        except (Untrusted, GraphportError, MemoryError):
            results = None
        except Exception:
            heat.lose()
            raise
        if results is None or not _agree(results, expected):
            heat.lose()
            return None
        heat.note_compared(peaks)
        heat.is_won = self._eager
        heat.plan = plan
        return results

    def _compiled(self) -> Plan | None:
        with self._compiling:
            plan = self._plan()
            if plan is None:
                self._compile_after = 4 * self._seconds  # in case this is in vain
                plan = self._compile()
            if plan is not None:
                self._plan = weakref.ref(plan)
            return plan

    def _run_compiled(self, heat: Heat, plan: Plan, feeds: Feeds) -> Sequence[Array]:
        start = time.perf_counter()
        peaks = _peaks(feeds)
        if peaks is None:
            return self._program.run(feeds)
        try:
            results = _run(plan, feeds)
        except (Untrusted, GraphportError):
            results = None
        if results is not None and not heat.is_won:
            heat.judge(time.perf_counter() - start)
        if results is not None and heat.trusts(peaks):
            return results
        expected = self._program.run(feeds)  # which has the last word, also on what is wrong with the inputs
        if results is None or not _agree(results, expected):
            heat.strike()
            return expected
        heat.note_compared(peaks)
        return results


def _run(plan: Plan, feeds: Feeds) -> Sequence[Array]:
    return plan.run([feeds[name] for name in plan.inputs])


def _peaks(feeds: Feeds) -> list[float] | None:
    """The largest magnitude of each float input, by name. None if one is not finite."""
    floats = [feeds[name] for name in sorted(feeds) if feeds[name].dtype.kind == "f"]
    peaks = [max(float(array.max(initial=0)), -float(array.min(initial=0))) for array in floats]
    return peaks if all(map(math.isfinite, peaks)) else None


def _agree(results: Sequence[Array], expected: Sequence[Array]) -> bool:
    for ours, theirs in zip(results, expected):
        if ours.shape != theirs.shape:
            return False
        if theirs.dtype.kind != "f":
            if not np.array_equal(ours, theirs):
                return False
            continue
        largest = np.abs(theirs).max(initial=0, where=np.isfinite(theirs))
        if not np.allclose(ours, theirs, rtol=0, atol=TOLERANCE * largest, equal_nan=True):
            return False
    return True
