"""Types a graph again with a name for its batch size, and mends the constants that held the old size."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphport.ir import Dim, Graph, Shape, Tensor, dims, op, values, vector
from graphport.ir.rewrite import Results, attributes_of, inputs_of, repeat, rewrite
from graphport.ir.shapes import BROADCASTING

Operands = list[Tensor | None]


@dataclass(frozen=True)
class Batch:
    name: str
    size: int  # as it was fixed
    axes: dict[str, int]  # its axis in each input that has it


def rebuild(graph: Graph, batch: Batch) -> None:
    main = graph.model.graph
    old_shapes = {node: values.shape_of(node.outputs[0]) for node in main}
    for node in main:
        for value in node.outputs if node.op_type != "Constant" else ():
            value.shape = None
            value.const_value = None
            values.track_items(value, None)
    for value in main.inputs:
        if value.name in batch.axes:
            shape = list(Tensor(value).shape)
            shape[batch.axes[str(value.name)]] = batch.name
            values.set_shape(value, tuple(shape))
    graph.declared = {}
    rewrite(graph, _Mender(batch, old_shapes))


class _Mender:
    def __init__(self, batch: Batch, old_shapes: dict[ir.Node, Shape | None]) -> None:
        self._batch = batch
        self._old_shapes = old_shapes
        self._outer: dict[Dim, int] = {}  # for an axis into which the batch was merged, the size of what lies before it

    def __call__(self, node: ir.Node) -> Results | None:
        if node not in self._old_shapes or node.op_type == "Constant":
            return None  # a subgraph is typed again along with its node
        inputs = inputs_of(node)
        old_shape = self._old_shapes[node]
        if node.op_type == "Expand" and self._axis(inputs[0]) is None:
            inputs[0] = self._expandable(*inputs)
        if node.domain or old_shape is None or all(self._axis(x) is None for x in inputs):
            return repeat(node, inputs)
        if node.op_type in ("Reshape", "Squeeze") and self._is_baked(node, inputs):
            return self._reshaped(inputs[0], old_shape)
        if node.op_type in BROADCASTING | {"Gemm", "MatMul"}:
            inputs = self._broadcast(inputs, node.op_type)
        elif node.op_type == "Concat":
            inputs = self._concat(inputs, attributes_of(node)["axis"])
        elif node.op_type in ("GRU", "LSTM", "RNN") and not attributes_of(node).get("layout"):
            inputs = self._recurrent(inputs)
        elif node.op_type in ("Expand", "Resize", "Slice") and self._axis(inputs[0]) is not None:
            inputs = self._sparing_the_batch(node, inputs, old_shape)
        return repeat(node, inputs)

    def _axis(self, x: Tensor | None) -> int | None:
        """The axis whose size depends on the batch's."""
        shape = () if x is None else x.known_shape or ()
        return next((axis for axis, dim in enumerate(shape) if self._batch.name in dims.names_in([dim])), None)

    def _old(self, dim: Dim) -> int:
        return dims.evaluate(dim, {self._batch.name: self._batch.size}, guess=1)

    def _is_baked(self, node: ir.Node, inputs: list[Tensor]) -> bool:
        axis = self._axis(inputs[0])
        given = inputs[1] if len(inputs) > 1 else None
        if axis is None or (given is not None and given.const is None):
            return False
        return node.op_type == "Reshape" or given is None or axis in np.asarray(given.const) % inputs[0].rank

    def _reshaped(self, x: Tensor, old_shape: Shape) -> Tensor:
        """The batch goes to the axis that has as many elements before it as it had in `x`."""
        axis = self._axis(x) or 0
        before = math.prod(map(self._old, x.shape[:axis])) * self._outer.get(x.shape[axis], 1)
        sizes = list(map(self._old, old_shape)) or [1]
        starts = [math.prod(sizes[:index]) for index in range(len(sizes))]
        fitting = [
            index
            for index, (start, size) in enumerate(zip(starts, sizes))
            if before % start == 0 and (start * size) % (before * self._batch.size) == 0
        ]

        def unlikeliness(index: int) -> tuple[bool, bool, bool]:
            is_own_axis = sizes[index] == self._batch.size and starts[index] == before
            return not is_own_axis, index == len(sizes) - 1, starts[index] != before

        chosen = min(fitting, key=unlikeliness, default=0)
        if self._batch.size == 1 and sizes[chosen] != 1 and 1 in sizes and dims.is_static(old_shape):
            return _transposed(x, before, sizes)
        target: list[int | Tensor] = list(sizes)
        for index, dim in enumerate(old_shape):
            if isinstance(dim, str) and dim in x.shape:
                target[index] = x.dim(x.shape.index(dim))
        target[chosen] = -1
        y = x.reshape(target)
        self._outer[y.shape[chosen]] = before // starts[chosen]
        return y

    def _broadcast(self, inputs: list[Tensor], op_type: str) -> list[Tensor]:
        """An operand with a copy for each example keeps only the first."""
        lead = next(x for x in inputs if self._axis(x) is not None)
        axis = (self._axis(lead) or 0) - lead.rank
        first = {"Gemm": 2, "MatMul": 0 if axis < -2 else 2}.get(op_type, 0)  # a product's matrices do not broadcast
        size = self._old(lead.shape[axis])
        mended = list(inputs)
        for index, x in enumerate(inputs[first:], first):
            if x is not None and size > 1 and x.rank >= -axis and x.shape[axis] == size:
                mended[index] = _first_along(x, axis)
        return mended

    def _expandable(self, x: Tensor, shape: Tensor) -> Tensor:
        """A first state, for one, may be stored for each example and then expanded to the batch all the same."""
        wanted = [] if shape.items is None or x.known_shape is None else shape.items.tolist()
        for axis in range(-min(len(wanted), len(x.known_shape or ())), 0):
            if wanted[axis] == self._batch.name and x.shape[axis] == self._batch.size:
                x = _first_along(x, axis)
        return x

    def _concat(self, parts: list[Tensor], along: int) -> list[Tensor]:
        """A part such as a class token is repeated for each example."""
        lead = next(x for x in parts if self._axis(x) is not None)
        axis = self._axis(lead) or 0
        if axis == along % lead.rank:
            return parts
        return [self._repeated(x, axis, lead.dim(axis)) for x in parts]

    def _recurrent(self, inputs: list[Tensor]) -> list[Tensor]:
        mended = list(inputs)
        for index, axis in ((4, 0), (5, 1), (6, 1)):  # the lengths, and the first states
            if index < len(inputs) and inputs[index] is not None:
                mended[index] = self._repeated(inputs[index], axis, inputs[0].dim(1))
        return mended

    def _repeated(self, x: Tensor, axis: int, count: Tensor) -> Tensor:
        if not isinstance(x.shape[axis], int):
            return x
        return _first_along(x, axis).expand(count, [1] * (x.rank - axis - 1))

    def _sparing_the_batch(self, node: ir.Node, inputs: list[Tensor], old_shape: Shape) -> Operands:
        """For the ops whose constant spells a size that they leave as it is."""
        x = inputs[0]
        axis = self._axis(x) or 0
        position = {"Expand": 1, "Resize": 3, "Slice": 2}[node.op_type]
        given = inputs[position] if position < len(inputs) else None
        if given is None or given.const is None or old_shape[axis - x.rank] != self._old(x.shape[axis]):
            return list(inputs)
        sizes: list[int | Tensor] = given.const.tolist()
        axes = _axes_of(node, inputs, len(sizes))
        if axis in axes:
            unlimited = 1 if node.op_type == "Expand" else int(np.iinfo(given.dtype).max)
            sizes[axes.index(axis)] = x.dim(axis) if node.op_type == "Resize" else unlimited
        return [*inputs[:position], vector(sizes).astype(given.dtype), *inputs[position + 1 :]]


def _transposed(x: Tensor, before: int, sizes: list[int]) -> Tensor:
    """Optimizers write a Reshape for a Transpose that moves only a size of 1, so the batch goes to where that is."""
    place = sizes.index(1)
    by_example = x.reshape(before, -1, math.prod(sizes) // before).transpose(1, 0, 2)
    return by_example.reshape(-1, sizes[:place], sizes[place + 1 :]).moveaxis(0, place)


def _axes_of(node: ir.Node, inputs: list[Tensor], count: int) -> list[int]:
    """The axes of the first input to which an Expand's, a Resize's or a Slice's numbers apply."""
    rank = inputs[0].rank
    if node.op_type == "Expand":
        return list(range(rank - count, rank))
    listed = attributes_of(node).get("axes")
    if node.op_type == "Slice" and len(inputs) > 3 and inputs[3] is not None:
        listed = inputs[3].const
    return list(range(count)) if listed is None else [int(axis) % rank for axis in listed]


def _first_along(x: Tensor, axis: int) -> Tensor:
    return x if x.shape[axis] == 1 else op.Slice(x, [0], [1], [axis])
