"""The model that a trainer hands back: the original, with other weights."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from graphport.autodiff import differentiable_copy
from graphport.autodiff.pytorch import restore_parameters
from graphport.ir import Array, Graph, Tensor, values
from graphport.runtime.kernels import memory
from graphport.training import modes
from graphport.training.adapters import Adapter
from graphport.training.fresh import FRESH


def working_copy(graph: Graph, inference_mode: bool) -> Graph:
    """A copy with tensors of its own. Those of a loaded file would keep all of the file in memory."""
    copy = graph.copy()
    for body in values.graphs_in(copy.model.graph):
        for value in values.values_in(body):
            if isinstance(value.const_value, ir.serde.TensorProtoTensor):
                value.const_value = _pooled(value.const_value)
    for node in copy.nodes():
        for name, attribute in list(node.attributes.items()):
            if isinstance(attribute.value, ir.serde.TensorProtoTensor):
                node.attributes[name] = ir.AttrTensor(name, _pooled(attribute.value))
    restore_parameters(copy)
    if inference_mode:
        modes.switch_off(copy)
    return copy


class Model:
    """Holds no first value of a weight that is trained, since nothing needs it again."""

    def __init__(self, graph: Graph, trained: Collection[str], adapters: list[Adapter]) -> None:
        thin = {name for adapter in adapters for name in (adapter.down, adapter.up)}
        self._replaced = [name for name in trained if name not in thin]
        self._adapters = adapters
        if not {*self._replaced, *(adapter.weight for adapter in adapters)} <= graph.model.graph.initializers.keys():
            graph = differentiable_copy(graph)  # which moves the weights of subgraphs to the main graph
        self._graph = graph
        for name in self._replaced:
            weight = graph.model.graph.initializers[name]
            weight.const_value = None
            weight.metadata_props.pop(FRESH, None)

    def with_weights(self, trained: Mapping[str, Array]) -> Graph:
        graph = self._graph.copy()
        weights = graph.model.graph.initializers
        for name in self._replaced:
            _store(weights[name], trained[name])
        for adapter in self._adapters:
            frozen = weights[adapter.weight].const_value
            assert frozen is not None
            _store(weights[adapter.weight], adapter.merged(values.contents(frozen), trained))
        return graph


def _store(weight: ir.Value, contents: Array) -> None:
    array = np.asarray(contents, Tensor(weight).dtype, order="C").view()
    array.flags.writeable = False  # a step writes its weights anew, so there is no need for a copy
    weight.const_value = values.stored(array)


def _pooled(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """A copy in the kernels' pool, so that later weights can take over a first weight's memory."""
    array = values.contents(tensor)
    if array.dtype.kind != "f":
        return values.stored(array)
    copy = memory.empty(array.shape, array.dtype)
    np.copyto(copy, array)
    return values.stored(copy)
