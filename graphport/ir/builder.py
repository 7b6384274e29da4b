"""`GraphBuilder`: makes a graph, or adds to one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from graphport.errors import InvalidInput
from graphport.ir import dims, values
from graphport.ir.dims import Dim
from graphport.ir.emitter import Emitter
from graphport.ir.graph import Graph
from graphport.ir.names import resolve
from graphport.ir.prune import prune
from graphport.ir.signatures import OPSET
from graphport.ir.tensor import Tensor, builder_of
from graphport.ir.values import Array

_IR_VERSION = 10  # the one that came with OPSET


class GraphBuilder(Emitter):
    """Starts an empty graph, or goes on with an analyzed one, which it changes in place."""

    def __init__(self, graph: Graph | None = None) -> None:
        if graph is None:
            main = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="main")
            graph = Graph(ir.Model(main, ir_version=_IR_VERSION, producer_name="graphport"), analyzed=True)
        if not graph.analyzed:
            raise InvalidInput("To build on a loaded model, use graphport.extend(graph)")
        self.graph = graph
        super().__init__(graph.model)

    def input(self, name: str, dtype: DTypeLike, shape: Iterable[Dim | None] | None) -> Tensor:
        """Add an input. A dimension is an int, a name or None; equal names promise equal sizes."""
        if any(value.name == name for value in self.model.graph.inputs if name in self.value_names.taken):
            raise InvalidInput(f"there is already an input called {name!r}")
        self._vacate(name)
        value = placeholder(name, dtype, shape)
        self.model.graph.inputs.append(value)
        return Tensor(value, self)

    def weight(self, name: str, data: Array | ir.TensorProtocol) -> Tensor:
        """Add a named tensor that is never folded, so that it can be differentiated and trained. It is not copied."""
        tensor = values.stored(np.asarray(data)) if isinstance(data, np.ndarray | np.generic) else data
        value = values.holding(tensor, self.value_names.new(name))
        self.model.graph.register_initializer(value)
        return Tensor(value, self)

    def tensor(self, name: str) -> Tensor:
        """One of the graph's tensors, to build on."""
        tensors = {str(value.name): value for value in values.values_in(self.model.graph)}
        return Tensor(tensors[resolve(name, tensors)], self)

    def name(self, tensor: Tensor, name: str, node: str | None = None) -> None:
        """Call a new tensor, and its node, by their names in the source. A tensor that already has one keeps it."""
        if tensor.value in self.unnamed:
            self.unnamed.discard(tensor.value)
            tensor.value.name = self.value_names.new(name)
            if node is not None and node not in self.node_names.taken:
                tensor.value.producer().name = self.node_names.new(node)  # type: ignore[union-attr]

    def build(self, outputs: Mapping[str, Tensor]) -> Graph:
        """The graph that computes `outputs`. Nodes and weights that they do not need are dropped."""
        if not outputs or not all(isinstance(tensor, Tensor) for tensor in outputs.values()):
            raise InvalidInput("outputs must map at least one name to a tensor of this builder")
        self.set_outputs({name: tensor.value for name, tensor in outputs.items()})
        prune(self.model.graph)
        return self.graph

    def _vacate(self, name: str) -> None:
        if name in self.value_names.taken:
            for graph in values.graphs_in(self.model.graph):
                for value in [value for value in values.values_in(graph) if value.name == name]:
                    value.name = self.value_names.new(name)
        self.value_names.taken.add(name)


def placeholder(name: str, dtype: DTypeLike, shape: Iterable[Dim | None] | None) -> ir.Value:
    try:
        kind = values.data_type(object if dtype == "string" else dtype)
    except TypeError:
        raise InvalidInput(f"{name!r} cannot have the dtype {dtype!r}") from None
    return ir.Value(name=name, type=ir.TensorType(kind), shape=None if shape is None else ir.Shape(dims.named(shape)))


def weight(name: str, data: Array | ir.TensorProtocol) -> Tensor:
    """Add a weight to the graph under construction."""
    builder = builder_of(())
    assert isinstance(builder, GraphBuilder)
    return builder.weight(name, data)


def frozen_weight(name: str, data: Array) -> Tensor:
    """Add a weight that training leaves alone."""
    tensor = weight(name, data)
    values.set_trainable(tensor.value, False)
    return tensor


def give_default(fed: Tensor, array: Array) -> None:
    """Make an input optional."""
    fed.value.const_value = values.stored(array)
    values.set_trainable(fed.value, False)
    builder_of([fed]).model.graph.register_initializer(fed.value)
