"""`Session`: runs a graph."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from graphport import backend
from graphport.errors import InvalidInput, Unsupported, naming_file
from graphport.ir import Graph, values
from graphport.passes import legalize
from graphport.passes.lower import lower
from graphport.passes.optimise import optimise_for_inference
from graphport.passes.prepare import prepare
from graphport.runtime.feeds import Feeds
from graphport.runtime.kernels import threads as kernel_threads
from graphport.runtime.plan import Plan, deserves_kernel, is_foreign


class Session:
    """A graph that is ready to run. It may be shared between threads, and pickled to send it to other processes.

    `threads` bounds the threads of each run. `provider` names an onnxruntime execution provider, which must be there.
    """

    def __init__(
        self, graph: Graph, threads: int | None = None, provider: str | None = None, *, profile: str | None = None
    ) -> None:
        if not isinstance(graph, Graph):
            raise InvalidInput(f"Expected a graph, as `load` returns, not {type(graph).__name__}")
        if threads is not None and threads < 1:
            raise InvalidInput(f"threads must be at least 1, not {threads}")
        self.graph, self.threads, self.provider = graph, threads, backend.provider_named(provider)
        self.programs: list[backend.Program] = []
        self._profile = profile
        self._outputs = [port.name for port in graph.outputs]
        with naming_file(graph.source):
            working = graph.copy()
            self._engine = self._as_it_is(working) or self._rewritten(working)
        self._feeds = Feeds(working)
        self._defaults = {
            str(v.name): values.contents(v.const_value)
            for v in working.model.graph.inputs
            if v.const_value and isinstance(self._engine, Plan)
        }

    def run(self, feeds: Mapping[str, Any], *, seconds: dict[str, float] | None = None) -> dict[str, Any]:
        """The outputs by name, in the graph's order. They are the caller's to keep. Strings come back as `str`."""
        arrays = self._feeds.conform(feeds)
        if isinstance(self._engine, backend.Program):
            return dict(zip(self._outputs, self._engine.run(arrays)))
        arrays = self._defaults | arrays
        with kernel_threads.limit(self.threads):
            return dict(zip(self._outputs, self._engine.run([arrays[name] for name in self._engine.inputs], seconds)))

    def _as_it_is(self, graph: Graph) -> backend.Program | None:
        """An ONNX model that onnxruntime runs rightly is handed over untouched."""
        if graph.analysed or any(map(legalize.is_mistreated, graph.nodes())):
            return None
        try:
            return self._open(graph, alone=True)
        except Unsupported:
            return None

    def _rewritten(self, graph: Graph) -> backend.Program | Plan:
        prepare(graph)
        main = graph.model.graph
        lower(graph, keep=lambda node: self.provider == backend.CPU and node.graph is main and deserves_kernel(node))
        if graph.origin != "onnx":
            optimise_for_inference(graph)
        legalize.legalize(graph)
        main = graph.model.graph
        if not any(is_foreign(node, graph.opset) for node in main):
            return self._open(graph, alone=True)
        return Plan(graph, main, [], functools.partial(self._open, alone=False))

    def _open(self, graph: Graph, alone: bool) -> backend.Program:
        program = backend.Program(graph, self.threads, self.provider, alone=alone, profile=self._profile)
        self.programs.append(program)
        return program

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self.graph, self.threads, self.provider)
