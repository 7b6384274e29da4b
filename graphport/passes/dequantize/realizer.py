"""Follows each quantized tensor with its real one, and hands that to whatever dequantizes it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphport.ir import Array, Tensor, constant, op, values
from graphport.ir.rewrite import Results, attributes_of, inputs_of, outputs_of, repeat
from graphport.passes.dequantize.grid import Grid, limits
from graphport.passes.freeze import derived, successor
from graphport.passes.integers import MOVES, SIGNED_WEIGHTS, pad_value
from graphport.passes.patterns import before, either_way, op_of, parts_of, producer, producer_attributes, source_of

INTEGER_PRODUCTS = ("MatMulInteger", "ConvInteger")

_RANGES = {"Sigmoid": (0, 1), "Softmax": (0, 1), "Tanh": (-1, 1)}
_SLACK = 1.5  # steps; the grid for a range such as 0 to 1 ends a step short of it


class _Real(NamedTuple):
    """What a quantized tensor would be with no rounding."""

    tensor: Tensor
    grid: Grid


class Realizer:
    """A rule. The nodes on integers are left in place, and go once nothing reads them."""

    def __init__(self, inputs: Mapping[ir.Value, Grid]) -> None:
        self._reals: dict[ir.Value | None, _Real] = {}
        self._bounded = dict(inputs)  # real tensors that stay within a grid's range

    def __call__(self, node: ir.Node) -> Results | None:
        if node.domain or not node.inputs:
            return None
        source = self._reals.get(node.inputs[0])
        match node.op_type:
            case "QuantizeLinear":
                return self._quantize(node)
            case "DynamicQuantizeLinear":
                _, scale, zero_point = outputs_of(node)
                self._reals[node.outputs[0]] = _Real(inputs_of(node)[0], Grid(scale, zero_point))
            case "DequantizeLinear":
                return self._real(inputs_of(node)[0], Grid.of(node)).astype(outputs_of(node)[0].dtype)
            case "Mul":
                return self._scaled(outputs_of(node)[0])
            case "Shape" | "Size" if source is not None:
                return repeat(node, [source.tensor])
            case _ if source is not None and source.grid.is_uniform and _only_moves(node):
                self._follow(node, source.grid)
        return None

    # From real numbers to integers

    def _quantize(self, node: ir.Node) -> Tensor | None:
        x = inputs_of(node)[0]
        grid = Grid.of(node)
        dtype = outputs_of(node)[0].dtype
        rounded = _rounded_weight(x, grid, dtype)
        if rounded is not None:
            return rounded
        if not self._is_within(x, grid, dtype):
            low, high = (grid.real(constant(limit), x).astype(x.dtype) for limit in limits(dtype))
            x = op.Clip(x, low, high) if grid.is_uniform else op.Min(op.Max(x, low), high)
        self._reals[node.outputs[0]] = _Real(x, grid)
        self._bounded[x.value] = grid
        return None

    def _is_within(self, x: Tensor, grid: Grid, dtype: np.dtype[Any]) -> bool:
        """Whether `x` cannot leave this grid's range."""
        while x.value not in self._bounded and op_of(x) in MOVES - {"Pad"}:
            x = before(x, *MOVES)
        if x.value in self._bounded:
            return grid.equals(self._bounded[x.value])
        arrays = grid.uniform_arrays()
        bounds = _RANGES.get(op_of(x) or "")
        if arrays is None or bounds is None:
            return False
        scale, zero_point = arrays
        first, last = np.array(bounds) / scale + zero_point
        least, greatest = limits(dtype)
        return bool(first >= least - _SLACK and last <= greatest + _SLACK)

    def _follow(self, node: ir.Node, grid: Grid) -> None:
        """Move the real numbers as the node moves the integers."""
        inputs = inputs_of(node)
        count = len(inputs) if node.op_type == "Concat" else 1
        inputs[:count] = [self._real(part, grid) for part in inputs[:count]]
        if node.op_type == "Pad":
            inputs[2:3] = [grid.real(pad_value(node), inputs[0])]
        for old, new in zip(node.outputs, repeat(node, inputs)):
            if values.is_float(new.dtype):
                self._reals[old] = _Real(new, grid)

    # From integers to real numbers

    def _real(self, stored: Tensor, grid: Grid) -> Tensor:
        stored = _unwidened(stored)
        followed = self._reals.get(stored.value)
        if followed is not None and followed.grid.equals(grid):
            return followed.tensor
        if followed is not None:
            return grid.real(followed.grid.steps(followed.tensor), stored)

        numbers = stored.known
        arrays = None if numbers is None else grid.arrays(numbers.shape)
        if numbers is not None and arrays is not None:
            scale, zero_point = arrays
            real = _weight(stored, (numbers.astype(np.float32) - zero_point) * scale, grid.scale.dtype)
            self._reals[stored.value] = _Real(real, grid)  # so that a shared weight stays one
            return real
        rows = self._looked_up(stored, grid)
        return grid.real(stored, stored) if rows is None else rows

    def _looked_up(self, rows: Tensor, grid: Grid) -> Tensor | None:
        """Rows of a quantized table are taken from the real one instead."""
        table, ids = parts_of(rows, 2, "Gather")
        if table is None or _unwidened(table).known is None:
            return None
        table_grid = grid if grid.uniform_arrays() else _grid_of_table(rows, ids, grid)
        if table_grid is None:
            return None
        return repeat(producer(rows), [self._real(table, table_grid), ids])[0]

    def _scaled(self, y: Tensor) -> Tensor | None:
        """A Mul that gives integers their scale: a weight's, an integer product's sums, or rows of a table."""
        for cast, scale in either_way(y, "Mul"):
            stored = source_of(cast, "Cast")
            if stored is None:
                continue
            if op_of(stored) in INTEGER_PRODUCTS:
                return self._product(producer(stored), scale)
            if stored.dtype not in SIGNED_WEIGHTS:
                continue
            if stored.known is not None and scale.known is not None:
                return _weight(stored, stored.known.astype(y.dtype) * scale.known, y.dtype)
            row_scales = source_of(scale, "Unsqueeze")
            if row_scales is not None and scale.shape == row_scales.shape + (1,) * (stored.rank - row_scales.rank):
                return self._looked_up(stored, Grid(row_scales, axis=0))
        return None

    def _product(self, node: ir.Node, scale: Tensor) -> Tensor | None:
        a, b, a_zero, b_zero = parts_of(outputs_of(node)[0], 4, *INTEGER_PRODUCTS)
        a_scale, b_scale = self._factors(a, scale)
        if b_scale is None:
            return None
        if b_scale.known is not None:
            b_scale = constant(b_scale.known.ravel())
        axis = -1 if node.op_type == "MatMulInteger" else 0
        if b_scale.shape not in ((), (1,), (b.shape[axis],)):
            return None
        x = self._real(a, Grid(a_scale, a_zero))
        w = self._real(b, Grid(b_scale, b_zero, axis))
        return x @ w if node.op_type == "MatMulInteger" else op.Conv(x, w, **node.attributes)

    def _factors(self, a: Tensor, scale: Tensor) -> tuple[Tensor, Tensor | None]:
        """The scale of a product, as those of its left operand `a` and of its weights."""
        followed = self._reals.get(a.value)
        a_scale = constant(1, scale.dtype) if followed is None else followed.grid.scale
        for first, other in either_way(scale, "Mul"):
            if first == a_scale:
                return a_scale, other
        if scale.known is None or a_scale.known is None or a_scale.known.size > 1:
            return a_scale, None
        return a_scale, constant(scale.known / a_scale.known.reshape(()))


def _only_moves(node: ir.Node) -> bool:
    if node.op_type == "Resize":
        return attributes_of(node).get("mode", "nearest") == "nearest"
    return node.op_type in MOVES or node.op_type == "Concat"


def _rounded_weight(x: Tensor, grid: Grid, dtype: np.dtype[Any]) -> Tensor | None:
    """A weight that is quantized as the model runs was trained with that rounding, and keeps it."""
    numbers = x.known
    arrays = None if numbers is None else grid.arrays(numbers.shape)
    if numbers is None or arrays is None:
        return None
    scale, zero_point = arrays
    steps = numbers / scale
    if not values.is_float(dtype):
        steps = np.rint(steps) + zero_point
    return derived(np.asarray(np.clip(steps, *limits(dtype)), dtype), [x.value])


def _grid_of_table(rows: Tensor, ids: Tensor, grid: Grid) -> Grid | None:
    """The grid of a whole table, if each row's parameters are looked up as the row itself is."""

    def whole(parameter: Tensor | None) -> Tensor | None:
        table, its_ids = parts_of(parameter, 2, "Gather")
        return table if its_ids == ids else None

    scale = whole(grid.scale)
    zero_point = whole(grid.zero_point)
    is_by_row = producer_attributes(rows).get("axis", 0) == 0 and (grid.axis == 0 or grid.block_size)
    if not is_by_row or scale is None or (zero_point is None and grid.zero_point is not None):
        return None
    return grid._replace(scale=scale, zero_point=zero_point)


def _unwidened(stored: Tensor) -> Tensor:
    """The integers of less than a byte that these were cast from for a kernel, if they were."""
    source = before(stored, "Cast")
    return source if values.is_extension(source.dtype) and stored.dtype == np.int8 else stored


def _weight(stored: Tensor, array: Array, dtype: np.dtype[Any]) -> Tensor:
    """It takes the place of the integers, even of a bias that was too small to count as a weight."""
    array = np.asarray(array, dtype)
    return successor(array, stored.value) if stored.value.is_initializer() else constant(array)
