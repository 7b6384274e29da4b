"""Weights that are stored in 8 bits and computed with in float32: tables, and whatever no integer op can take."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphport.compression.layers import is_compressible
from graphport.compression.method import Part
from graphport.compression.rounding import symmetric_grid
from graphport.ir import Array, Graph, GraphBuilder, Tensor, op, values
from graphport.ir.builder import frozen_weight
from graphport.ir.prune import prune
from graphport.ir.rewrite import inputs_of

_FEWEST = 128  # elements; below this, the scales and the nodes take what rounding saves
_FEWEST_PER_SCALE = 8
_UNIT_AXES = {"Conv": 0, "ConvTranspose": 1, "Gather": 0, "GRU": 1, "LSTM": 1, "RNN": 1}
_READERS = (*_UNIT_AXES, "Einsum", "Gemm", "MatMul", "Transpose")  # other tensors may be masks, anchors or filters


@dataclass(frozen=True)
class StoredWeight:
    levels: Array
    scales: Array
    axis: int
    part: Part


def round_stored(graph: Graph, taken: Collection[ir.Value]) -> dict[str, StoredWeight]:
    """Every large weight but those that are `taken`, with a scale for each unit or each row of a table."""
    found = {}
    for name, value in graph.model.graph.initializers.items():
        if value in taken or not is_compressible(value) or not _is_matrix(value):
            continue
        numbers = np.asarray(values.known(value))
        axis = _unit_axis(value, numbers.ndim)
        if numbers.size >= max(_FEWEST, _FEWEST_PER_SCALE * numbers.shape[axis]):
            found[name] = _rounded(numbers, axis)
    return found


def large_weights(graph: Graph) -> list[ir.Value]:
    candidates = filter(is_compressible, graph.model.graph.initializers.values())
    return [value for value in candidates if _is_matrix(value) and np.asarray(values.known(value)).size >= _FEWEST]


def _is_matrix(value: ir.Value) -> bool:
    return len(value.shape or ()) > 1 and any(node.op_type in _READERS for node in value.consumers())


def _unit_axis(value: ir.Value, rank: int) -> int:
    for node in value.consumers():
        if node.op_type in _UNIT_AXES:
            return _UNIT_AXES[node.op_type]
        if node.op_type == "Gemm" and node.attributes.get_int("transB"):
            return 0
    return rank - 1


def _rounded(numbers: Array, axis: int) -> StoredWeight:
    by_unit = np.moveaxis(numbers, axis, -1)
    matrix = by_unit.reshape(1, -1, by_unit.shape[-1])
    scales = symmetric_grid(matrix, 127).scale.ravel()
    levels = np.moveaxis(np.rint(by_unit / scales).astype(np.int8), -1, axis)
    noise = float(np.mean(np.square(scales, dtype=np.float64))) / 12
    return StoredWeight(np.ascontiguousarray(levels), scales, axis, Part(noise, numbers.size))


def store(graph: Graph, rounded: dict[str, StoredWeight]) -> None:
    """Put these weights into the graph, in place."""
    main = graph.model.graph
    with GraphBuilder(graph) as builder:
        for name, stored in rounded.items():
            old = main.initializers[name]
            levels = frozen_weight(f"{name}/levels", stored.levels)
            scales = frozen_weight(f"{name}/scales", stored.scales)
            for node in [node for node in old.consumers() if _looks_up_rows(node, old, stored)]:
                with builder.within(main):
                    builder.seek(node)
                    _look_up(node, levels, scales)
            with builder.within(main):
                builder.seek(main[0])
                old.replace_all_uses_with(op.DequantizeLinear(levels, scales, axis=stored.axis).value)
    prune(main)


def _looks_up_rows(node: ir.Node, table: ir.Value, stored: StoredWeight) -> bool:
    is_lookup = node.op_type == "Gather" and node.attributes.get_int("axis", 0) == stored.axis == 0
    return is_lookup and node.graph is table.graph and not node.outputs[0].is_graph_output()


def _look_up(node: ir.Node, levels: Tensor, scales: Tensor) -> None:
    """Only the rows that are read become floats."""
    indices = inputs_of(node)[1]
    row_scales = op.Gather(scales, indices).unsqueeze(range(1 - levels.rank, 0))
    rows = (op.Gather(levels, indices).astype(np.float32) * row_scales).value
    old = node.outputs[0]
    old.replace_all_uses_with(rows)
    name = old.name
    old.name = None
    rows.name = name
