"""`Graph`: a whole model in the IR."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from graphport import sources
from graphport.errors import InvalidInput
from graphport.ir import dims, garbage, values
from graphport.ir.values import Array


@dataclass(frozen=True)
class Port:
    """An input or output. A dimension is an int, a name or None; `dtype` is None for what is not a tensor."""

    name: str
    dtype: np.dtype | None
    shape: tuple[int | str | None, ...] | None

    def __str__(self) -> str:
        dtype = "any" if self.dtype is None else values.dtype_name(self.dtype)
        return f"{self.name}: {dtype}{dims.show(self.shape)}"


@dataclass(eq=False, repr=False)
class Graph:
    """Standard ONNX ops plus graphport's own. The library never changes a graph that it is given."""

    model: ir.Model
    source: str | None = None  # the file that it was read from
    origin: str = "builder"  # the format that it was read from, for messages
    analyzed: bool = False  # whether every value carries inferred types, with a name for each unknown dimension
    declared: dict[str, ir.Shape] = field(default_factory=dict)  # outputs' shapes as their author named them
    verbatim: bool = False  # whether its nodes are an ONNX author's own, which are optimized only on request
    _collector: garbage.Collector | None = field(default=None, init=False)  # last, so that it is dropped last

    @property
    def inputs(self) -> list[Port]:
        """What must be fed. Inputs with a default value may be fed too."""
        return [self.port(value) for value in self.model.graph.inputs if not value.is_initializer()]

    @property
    def outputs(self) -> list[Port]:
        return [self.port(value) for value in self.model.graph.outputs]

    @property
    def weights(self) -> dict[str, Array]:
        sources.require_unchanged(self.stored_arrays())
        return {
            name: values.contents(value.const_value)
            for name, value in self.model.graph.initializers.items()
            if value.const_value and values.is_weight(value)
        }

    @property
    def opset(self) -> int:
        return self.model.opset_imports.get("", 0)

    def nodes(self) -> Iterator[ir.Node]:
        """Every node, those of subgraphs and functions too."""
        for graph in values.graphs_of(self.model):
            yield from graph

    def stored_tensors(self) -> Iterator[ir.TensorProtocol]:
        """The weights and the constants."""
        for graph in values.graphs_of(self.model):
            yield from (value.const_value for value in graph.initializers.values() if value.const_value is not None)
            for node in graph:
                for attribute in node.attributes.data.values():
                    if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                        yield attribute.value

    def stored_arrays(self) -> Iterator[Array]:
        """Those of them that are held as arrays, and so may be views of a file."""
        for tensor in self.stored_tensors():
            if isinstance(tensor, ir.Tensor | ir.PackedTensor) and isinstance(tensor.raw, np.ndarray):
                yield tensor.raw

    def free_when_dropped(self) -> Graph:
        """Free this graph's new weights as soon as the user drops it, not when the cycle collector next runs."""
        self._collector = garbage.collector_for(self.stored_tensors())
        return self

    def port(self, value: ir.Value) -> Port:
        dtype = value.type.dtype.numpy() if isinstance(value.type, ir.TensorType) else None
        return Port(str(value.name), dtype, self.public_shape(value))

    def public_shape(self, value: ir.Value) -> tuple[int | str | None, ...] | None:
        """The shape without the names that inference made up."""
        declared = self.declared.get(str(value.name)) if value.is_graph_output() else None
        if value.shape is None:
            return None if declared is None else tuple(map(values.plain_dim, declared))
        inferred = [dims.public(values.plain_dim(dim)) for dim in value.shape]
        if declared is None or len(declared) != len(inferred):
            return tuple(inferred)
        return tuple(values.plain_dim(theirs) if ours is None else ours for ours, theirs in zip(inferred, declared))

    def forget_analysis(self) -> None:
        """Keep the inferred shapes as a file would, without the names and contents that inference added."""
        for graph in values.graphs_in(self.model.graph):
            for value in values.values_in(graph):
                shape = self.public_shape(value)
                value.shape = None if shape is None else ir.Shape(shape)
                if value.producer() is not None:
                    value.const_value = None
                    values.track_items(value, None)
        self.analyzed = False

    def copy(self) -> Graph:
        """A graph that can be edited freely. It shares the weights' memory."""
        return replace(self, model=self.model.clone(), declared=dict(self.declared))

    def __repr__(self) -> str:
        inputs = ", ".join(map(str, self.inputs))
        outputs = ", ".join(map(str, self.outputs))
        return f"<Graph ({inputs}) -> ({outputs}), {len(self.model.graph)} nodes>"


def require_graph(given: object) -> None:
    """For the library's entries, which are easily given a path instead, or a graph whose file has since changed."""
    if not isinstance(given, Graph):
        raise InvalidInput(f"Expected a graph, as `load` returns, not {type(given).__name__}")
    sources.require_unchanged(given.stored_arrays())
