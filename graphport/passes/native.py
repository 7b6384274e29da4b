"""Spells a graph the way that the native kernels run it fastest. Weights stay as they are."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from graphport.ir import Dim, Graph, Tensor, op, values, vector
from graphport.ir.rewrite import Results, call, inputs_of, rewrite


def for_kernels(graph: Graph) -> None:
    """Layers that are elementwise at heart become elementwise ops, which fuse with their neighbours."""
    sizes = _Sizes(graph)

    def rule(node: ir.Node) -> Results | None:
        if node.domain or node.graph is not graph.model.graph:
            return None
        if any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
            return None
        tensors = [value for value in (*node.inputs, node.outputs[0]) if value is not None]
        if node.outputs[0].dtype != ir.DataType.FLOAT or any(value.shape is None for value in tensors):
            return sizes.rule(node)
        return call(_RULES[node.op_type], node) if node.op_type in _RULES else None

    rewrite(graph, rule)


class _Sizes:
    """Takes each size from the first tensor that has it, once, in place of the arithmetic that led to it."""

    def __init__(self, graph: Graph) -> None:
        self._holders: dict[Dim, tuple[ir.Value, int]] = {}
        for value in graph.model.graph.inputs:
            for axis, dim in enumerate(values.shape_of(value) or () if isinstance(value.type, ir.TensorType) else ()):
                self._holders.setdefault(dim, (value, axis))
        self._made: dict[Any, Tensor] = {}

    def rule(self, node: ir.Node) -> Tensor | None:
        result = node.outputs[0]
        items = values.items(result) if result.const_value is None and result.dtype == ir.DataType.INT64 else None
        if (
            items is None
            or not items.size
            or not all(isinstance(item, int) or item in self._holders for item in items.flat)
        ):
            return None
        key = items.shape, tuple(items.flat)
        if key not in self._made:
            whole = vector([item if isinstance(item, int) else self._size(item) for item in items.flat])
            self._made[key] = whole.reshape(items.shape)
        return self._made[key]

    def _size(self, dim: Dim) -> Tensor:
        if dim not in self._made:
            value, axis = self._holders[dim]
            self._made[dim] = Tensor(value).dims(axis, axis + 1)
        return self._made[dim]


def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = (a.transpose() if transA else a) @ (b.transpose() if transB else b)
    y = y if alpha == 1 else y * alpha
    return y if c is None or beta == 0 else y + (c if beta == 1 else c * beta)


def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    training_mode: int = 0,
) -> Tensor | None:
    if x.rank < 2 or training_mode or any(tensor.dtype != np.float32 for tensor in (scale, mean)):
        return None
    slope, bias, mean = (y.unsqueeze(range(1, x.rank - 1)) for y in (scale / op.Sqrt(variance + epsilon), bias, mean))
    return (x - mean) * slope + bias


def _sum(x: Tensor, axes: Tensor | None = None, *, keepdims: int = 1) -> Tensor | None:
    """Two sums in a row are one."""
    inner = x.value.producer()
    if keepdims or inner is None or inner.op_type != "ReduceSum" or inner.attributes.get_int("keepdims", 1):
        return None
    source, first = [*inputs_of(inner), None][:2]
    if len(x.value.uses()) > 1 or not all(
        y is not None and y.const is not None and y.const.size for y in (axes, first)
    ):
        return None
    gone = [axis % source.rank for axis in first.const.tolist()]
    left = [axis for axis in range(source.rank) if axis not in gone]
    return source.sum(sorted(gone + [left[axis] for axis in axes.const.tolist()]))  # type: ignore[union-attr,no-any-return]


_RULES: dict[str, Any] = {
    "BatchNormalization": _batch_norm,
    "Dropout": lambda x, ratio=None, training=None: x if training is None or training.const == np.False_ else None,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean(range(2, x.rank), keepdims=True),
    "Identity": lambda x: x,
    "ReduceSum": _sum,
}
