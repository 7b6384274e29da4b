"""`Session`: runs a graph."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import onnx_ir as ir

from graphport import backend
from graphport.errors import InvalidInput, Unsupported, naming_file
from graphport.ir import Graph, dims, values
from graphport.ir.graph import require_graph
from graphport.passes import pipelines
from graphport.passes.lower import backprop_ops
from graphport.passes.prepare import prepare, without_declared_shapes
from graphport.runtime.feeds import Feeds
from graphport.runtime.kernels import threads as kernel_threads
from graphport.runtime.plan import Plan
from graphport.runtime.schedule import has_own_kernel, is_foreign
from graphport.runtime.workload import is_large


class Session:
    """A graph that is ready to run. It may be shared between threads, and pickled to send it to other processes.

    `threads` bounds the threads of each run. `provider` names an onnxruntime execution provider, which must be there.
    """

    def __init__(
        self, graph: Graph, threads: int | None = None, provider: str | None = None, *, profile: str | None = None
    ) -> None:
        require_graph(graph)
        if threads is not None and threads < 1:
            raise InvalidInput(f"threads must be at least 1, not {threads}")
        self.graph = graph
        self.threads = threads
        self.provider = backend.provider_named(provider)
        self.programs: list[backend.Program] = []
        self._profile = profile
        self._outputs = [port.name for port in graph.outputs]
        self._engines: dict[bool, backend.Program | Plan] = {}  # by whether they are native
        self._working = working = graph.copy()
        with naming_file(graph.source):
            if (untouched := self._as_it_is(working)) is not None:
                self._engines[False] = untouched
            else:
                prepare(working)
        main = working.model.graph
        self._feeds = Feeds(working)
        self._defaults = {
            str(v.name): values.contents(v.const_value) for v in main.inputs if v.const_value and not untouched
        }
        self._is_backward = self.provider == backend.CPU and bool(backprop_ops(working))
        self._varying = [str(value.name) for value in main.inputs if not dims.is_static(values.shape_of(value))]
        self._is_large = functools.lru_cache(256)(lambda shapes: is_large(working, dict(zip(self._varying, shapes))))
        self._engine(self._is_backward and (bool(self._varying) or self._is_large(())))

    def run(self, feeds: Mapping[str, Any], *, seconds: dict[str, float] | None = None) -> dict[str, Any]:
        """The outputs by name, in the graph's order. They are the caller's to keep. Strings come back as `str`."""
        arrays = self._defaults | self._feeds.conform(feeds)
        engine = self._engine(self.is_native(arrays))
        if isinstance(engine, backend.Program):
            return dict(zip(self._outputs, engine.run(arrays)))
        with kernel_threads.limit(self.threads):
            return dict(zip(self._outputs, engine.run([arrays[name] for name in engine.inputs], seconds)))

    def stream(self, feeds: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        """Each output as soon as it exists, read-only if it shares memory. The caller limits the kernels' threads."""
        arrays = self._defaults | self._feeds.conform(feeds)
        engine = self._engine(self.is_native(arrays))
        if isinstance(engine, backend.Program):
            yield from zip(self._outputs, engine.run(arrays))
        else:
            yield from engine.stream([arrays[name] for name in engine.inputs])

    def is_native(self, arrays: Mapping[str, Any]) -> bool:
        """Large backward passes run on the kernels throughout. Small ones are spared loading Numba."""
        return self._is_backward and self._is_large(
            tuple(getattr(arrays.get(name), "shape", ()) for name in self._varying)
        )

    def _as_it_is(self, graph: Graph) -> backend.Program | None:
        """An ONNX model that onnxruntime runs rightly is handed over untouched."""
        if not pipelines.runs_as_it_is(graph):
            return None
        try:
            return self._open(without_declared_shapes(graph), alone=True)
        except Unsupported:
            return None

    def _engine(self, native: bool) -> backend.Program | Plan:
        if native not in self._engines:
            with naming_file(self.graph.source):
                self._engines[native] = self._rewritten(
                    self._working.copy() if self._is_backward else self._working, native
                )
        return self._engines[native]

    def _rewritten(self, graph: Graph, native: bool) -> backend.Program | Plan:
        main = graph.model.graph

        def keep(node: ir.Node) -> bool:
            return native and node.graph is main and has_own_kernel(node)

        pipelines.for_session(graph, keep, on_kernels=native)
        main = graph.model.graph
        if not native and not any(is_foreign(node, graph.opset) for node in main):
            return self._open(graph, alone=True)
        return Plan(graph, main, [], functools.partial(self._open, alone=False), native)

    def _open(self, graph: Graph, alone: bool) -> backend.Program:
        program = backend.Program(graph, self.threads, self.provider, alone=alone, profile=self._profile)
        self.programs.append(program)
        return program

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self.graph, self.threads, self.provider)
