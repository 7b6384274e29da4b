"""Makes floats of a model's quantized inputs and outputs, by quantizing and dequantizing them inside it."""

from __future__ import annotations

import onnx_ir as ir

from graphport.ir import Graph, GraphBuilder, Tensor, constant, op, values
from graphport.passes.dequantize.grid import Grid
from graphport.passes.integers import MOVES
from graphport.passes.patterns import copied_from, op_of, producer

_MOST_MOVES = 16  # between an input and where it is dequantized


def real_inputs(graph: Graph) -> dict[ir.Value, Grid]:
    """Returns the new inputs, each with the grid of the one that it replaces."""
    main = graph.model.graph
    changed = {}
    with GraphBuilder(graph) as builder:
        builder.seek(next(iter(main), None))
        for index, old in enumerate(list(main.inputs)):
            ahead = _grid_ahead(old, _MOST_MOVES)
            arrays = None if ahead is None else ahead.uniform_arrays()
            if not ahead or not arrays or old.is_graph_output() or Tensor(old).dtype.itemsize > 2:
                continue
            scale, zero_point = arrays
            grid = Grid(constant(scale, ahead.scale.dtype), constant(zero_point, Tensor(old).dtype))
            new = ir.Value(name=old.name, type=grid.scale.value.type, shape=old.shape)
            new.metadata_props.update(old.metadata_props)
            main.inputs[index] = new
            if old.const_value is not None:  # it has a default value
                del main.initializers[str(old.name)]
                default = (values.contents(old.const_value) - zero_point) * scale
                new.const_value = values.stored(default.astype(grid.scale.dtype))
                main.register_initializer(new)
            old.replace_all_uses_with(op.QuantizeLinear(Tensor(new), grid.scale, grid.zero_point).value)
            changed[new] = grid
    return changed


def real_outputs(graph: Graph) -> list[str]:
    """Returns the names of those that changed."""
    outputs = {str(value.name): Tensor(value) for value in graph.model.graph.outputs}
    changed = []
    with GraphBuilder(graph) as builder:
        for name, y in outputs.items():
            source = copied_from(y, MOVES)
            if op_of(source) != "QuantizeLinear" or y.dtype != source.dtype:
                continue
            grid = Grid.of(producer(source))
            if source == y or grid.is_uniform:
                outputs[name] = op.DequantizeLinear(
                    y, grid.scale, grid.zero_point, axis=grid.axis, block_size=grid.block_size
                )
                changed.append(name)
        builder.set_outputs({name: y.value for name, y in outputs.items()})
    return changed


def _grid_ahead(value: ir.Value, moves_left: int) -> Grid | None:
    """How the integers are dequantized, perhaps once they have been moved about."""
    for user, position in value.uses():
        if position or user.domain:
            continue
        if user.op_type == "DequantizeLinear":
            return Grid.of(user)
        if user.op_type in MOVES and moves_left:
            further = _grid_ahead(user.outputs[0], moves_left - 1)
            if further is not None:
                return further
    return None
