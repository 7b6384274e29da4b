"""`Session`: runs a graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
from numpy.typing import ArrayLike

from graphport import backend, cores, sources
from graphport.errors import GraphportError, InvalidInput, Unsupported, naming_file
from graphport.ir import Array, Graph, dims, garbage, values
from graphport.ir.graph import require_graph
from graphport.passes import pipelines
from graphport.passes.legalize import needs_repair
from graphport.passes.lower import backprop_ops
from graphport.passes.prepare import prepared
from graphport.runtime.binary import feeds_for, takes_shortcut
from graphport.runtime.engines import Engine, engine_for, own_kernel
from graphport.runtime.feeds import Feeds
from graphport.runtime.inference.race import Race, is_worth_racing
from graphport.runtime.kernels import Shape
from graphport.runtime.kernels import threads as kernel_threads
from graphport.runtime.plan import Plan, Seconds
from graphport.runtime.planner import Planner
from graphport.runtime.workload import is_large

Runner = backend.Program | Plan | Race

ENGINES = ("auto", "onnxruntime", "kernels")


class Session:
    """A graph that is ready to run. It may be shared between threads, and pickled to send it to other processes.

    `threads` bounds the threads of each run. `provider` names an onnxruntime execution provider, which must be there.
    A forward graph starts on onnxruntime, and moves to graphport's kernels once it has run for two seconds, if they
    prove faster. The `engine` "onnxruntime" stays there, and "kernels" moves at the first run.
    With `like_backward`, large runs go to graphport's kernels even though the graph has no backprop op.
    """

    def __init__(
        self,
        graph: Graph,
        threads: int | None = None,
        provider: str | None = None,
        *,
        engine: str = "auto",
        profile: str | None = None,
        like_backward: bool = False,
    ) -> None:
        require_graph(graph)
        if threads is not None and threads < 1:
            raise InvalidInput(f"threads must be at least 1, not {threads}")
        if engine not in ENGINES:
            raise InvalidInput(f"The engine must be one of {', '.join(ENGINES)}, not {engine!r}")
        self.graph = graph
        self.engine = engine
        self.threads = threads
        self.provider = backend.provider_named(provider)
        if engine == "kernels" and self.provider != backend.CPU:
            raise InvalidInput(f"graphport's kernels run on the CPU, so they cannot be used with {self.provider}")
        self._outputs = [port.name for port in graph.outputs]
        self._mapped_files = sources.behind(graph.stored_arrays())
        self._loader = _Loader(threads, self.provider, profile)
        with naming_file(graph.source):
            self._feeds, self._runners = self._loader.load(graph, like_backward)
        if engine != "onnxruntime" and isinstance(self._runners, _OneRunner):
            self._runners = _OneRunner(self._loader.raced(graph, self._runners.runner, eager=engine == "kernels"))
        self._collector = garbage.collector_for(graph.stored_tensors())  # last, so that it is dropped last

    @property
    def programs(self) -> list[backend.Program]:
        """The onnxruntime sessions that have been opened so far."""
        return self._loader.programs

    def run(self, feeds: Mapping[str, ArrayLike], *, seconds: Seconds | None = None) -> dict[str, Any]:
        """The outputs by name, in the graph's order. They are the caller's to keep. Strings come back as `str`."""
        arrays = self._feeds.conform(feeds)
        if self._mapped_files:
            self._require_unchanged()
        runner = self._runners.choose(arrays)
        results: Sequence[Array]
        if isinstance(runner, Plan):
            with kernel_threads.limit(self.threads):
                results = runner.run([arrays[name] for name in runner.inputs], seconds)
        else:
            results = runner.run(arrays)
        if self._mapped_files:
            self._require_unchanged()
        return dict(zip(self._outputs, results))

    def stream(self, feeds: Mapping[str, ArrayLike]) -> Iterator[tuple[str, Array]]:
        """Each output as soon as it exists, read-only if it shares memory. The caller limits the kernels' threads."""
        arrays = self._feeds.conform(feeds)
        self._require_unchanged()
        runner = self._runners.choose(arrays)
        if isinstance(runner, Plan):
            yield from runner.stream([arrays[name] for name in runner.inputs])
        else:
            yield from zip(self._outputs, runner.run(arrays))
        self._require_unchanged()

    def is_native(self, arrays: Mapping[str, Array]) -> bool:
        """Whether inputs of these shapes now run on graphport's kernels."""
        return self._runners.is_native(arrays)

    def _require_unchanged(self) -> None:
        for file in self._mapped_files:
            file.require_unchanged()

    def __reduce__(self) -> tuple[Callable[..., Session], tuple[Graph, int | None, str]]:
        return functools.partial(Session, engine=self.engine), (self.graph, self.threads, self.provider)


@dataclass(frozen=True)
class _Loader:
    """Turns graphs into runners, with one session's settings."""

    threads: int | None
    provider: str
    profile: str | None
    programs: list[backend.Program] = field(default_factory=list)

    def load(self, source: Graph, like_backward: bool) -> tuple[Feeds, _OneRunner | _RunnerBySize]:
        """An ONNX model that onnxruntime runs rightly is handed over as it is. Any other is rewritten."""
        may_hand_over = not (like_backward or source.analyzed)
        try:
            graph = prepared(source)
        except GraphportError:  # it cannot be repaired either, and onnxruntime is more lenient than ONNX
            if may_hand_over and (untouched := self._hand_over(source)):
                return untouched
            raise
        if may_hand_over and not needs_repair(graph, portable=False) and (untouched := self._hand_over(source)):
            return untouched

        feeds = feeds_for(graph, fills_defaults=True)  # the rewrites may cut the graph up, and its defaults off
        if self.provider == backend.CPU and (like_backward or backprop_ops(graph)):
            return feeds, _RunnerBySize(graph, self)
        return feeds, _OneRunner(self.rewrite_and_open(graph, native=False))

    def raced(self, source: Graph, runner: Runner, *, eager: bool) -> Runner:
        """The runner with graphport's kernels as its rival, if they stand a chance."""
        is_plain_run = self.provider == backend.CPU and self.profile is None
        if not (isinstance(runner, backend.Program) and is_plain_run and is_worth_racing(source)):
            return runner

        def compile() -> Plan | None:
            from graphport.runtime.inference.compiling import plan_for  # which loads Numba

            return plan_for(source, self.threads or cores.usable())

        return Race(source, runner, compile, eager=eager)

    def open(self, graph: Graph, alone: bool = True) -> backend.Program:
        program = backend.Program(graph, self.threads, self.provider, alone=alone, profile=self.profile)
        self.programs.append(program)
        return program

    def _hand_over(self, source: Graph) -> tuple[Feeds, _OneRunner] | None:
        """None if onnxruntime does not load it."""
        try:
            program = self.open(source)
        except Unsupported:
            return None
        return feeds_for(source), _OneRunner(program)

    def rewrite_and_open(self, graph: Graph, native: bool) -> Runner:
        """Changes the graph, which must be prepared."""
        main = graph.model.graph

        def stays_unlowered(node: ir.Node) -> bool:
            return takes_shortcut(node) or (native and node.graph is main and own_kernel(node) is not None)

        pipelines.for_session(graph, stays_unlowered, on_kernels=native)
        main = graph.model.graph
        if not native and all(engine_for(node, graph.opset, native) is Engine.ONNXRUNTIME for node in main):
            return self.open(graph)
        return Planner(graph, main, functools.partial(self.open, alone=False)).plan(native)


@dataclass(frozen=True)
class _OneRunner:
    runner: Runner

    def choose(self, arrays: Mapping[str, Array]) -> Runner:
        return self.runner

    def is_native(self, arrays: Mapping[str, Array]) -> bool:
        return isinstance(self.runner, Race) and self.runner.is_won(arrays)


class _RunnerBySize:
    """A backward pass has a native runner for large runs and a lowered one for small ones, each made on demand."""

    def __init__(self, graph: Graph, loader: _Loader) -> None:
        inputs = graph.model.graph.inputs
        varying = [str(value.name) for value in inputs if not dims.is_static(values.shape_of(value))]

        # These do not refer to `self`, which would be a cycle, and keep a dropped session's memory.
        @functools.lru_cache(maxsize=256)
        def is_large_with(*shapes: Shape) -> bool:
            return is_large(graph, dict(zip(varying, shapes)))

        @functools.cache
        def runner(native: bool) -> Runner:
            with naming_file(graph.source):
                return loader.rewrite_and_open(graph.copy(), native)

        self._varying = varying
        self._is_large = is_large_with
        self._runner = runner
        runner(bool(varying) or is_large_with())  # so that what cannot run is refused now

    def choose(self, arrays: Mapping[str, Array]) -> Runner:
        return self._runner(self.is_native(arrays))

    def is_native(self, arrays: Mapping[str, Array]) -> bool:
        return self._is_large(*[getattr(arrays.get(name), "shape", ()) for name in self._varying])
