"""Turns a quantized model into one that computes in floats.

Rounding goes, but saturation stays, as a Clip: quantizers drop the activations that it makes needless, such as ReLU.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir

from graphport.errors import Unsupported, naming_file, raise_all
from graphport.ir import Array, Graph, GraphBuilder, Tensor, constant, op, values
from graphport.ir.graph import require_graph
from graphport.ir.own import DOMAIN, own
from graphport.ir.rewrite import Results, attributes_of, inputs_of, outputs_of, repeat, rewrite
from graphport.maths.integers import bias_scale, dequantized, hybrid_matmul, spread
from graphport.passes.contrib import expand_contrib
from graphport.passes.freeze import Folding, derived, inherit_names, successor
from graphport.passes.integers import MOVES
from graphport.passes.patterns import either_way, first_of, made_by, op_of, parts_of, producer, producer_attributes

log = logging.getLogger("graphport")

_INTEGER_PRODUCTS = ("MatMulInteger", "ConvInteger")
_BOUNDED = ("Sigmoid", "Softmax", "Tanh")  # whose range quantizers always cover


def dequantize(graph: Graph) -> Graph:
    """The same model with float weights and arithmetic. Quantized inputs and outputs become the real values too."""
    require_graph(graph)
    graph = graph.copy()
    with naming_file(graph.source):
        expand_contrib(graph)
        rewrite(graph, first_of(Folding(), _spelled_out))
        inputs = _real_inputs(graph)
        changed = [*(str(value.name) for value in inputs), *_real_outputs(graph)]
        rewrite(graph, _Realizer(inputs))
        rewrite(graph, Folding())
        inherit_names(graph)
        if not any(map(own, graph.nodes())):
            graph.model.opset_imports.pop(DOMAIN, None)
        raise_all(map(_refusal, graph.nodes()))
    if changed:
        log.warning("These are now floats, the real values that their integers stood for: %s", ", ".join(changed))
    return graph


class _Grid(NamedTuple):
    """The parameters of a QuantizeLinear or its inverse."""

    scale: Tensor
    zero_point: Tensor | None
    axis: int = 1
    block_size: int = 0

    @classmethod
    def of(cls, node: ir.Node) -> _Grid:
        _, scale, zero_point = _operands(node, 3)
        return cls(scale, zero_point, node.attributes.get_int("axis", 1), node.attributes.get_int("block_size", 0))

    @property
    def is_uniform(self) -> bool:
        return self.scale.size().const == 1

    def equals(self, other: _Grid) -> bool:
        has_same_axes = self.is_uniform or (self.axis, self.block_size) == (other.axis, other.block_size)
        return has_same_axes and _same(self.scale, other.scale) and _same(self.zero_point, other.zero_point)

    def real(self, steps: Tensor, like: Tensor) -> Tensor:
        """What these numbers stand for in the tensor `like`."""
        steps = steps.astype(self.scale.dtype)
        if not _same(self.zero_point, None):
            steps = steps - self._spread(self.zero_point, like)
        return steps * self._spread(self.scale, like)

    def steps(self, x: Tensor) -> Tensor:
        """The inverse of `real`, with no rounding."""
        steps = x / self._spread(self.scale, x)
        return steps if self.zero_point is None else steps + self._spread(self.zero_point, x)

    def arrays(self, shape: tuple[int, ...]) -> tuple[Array, Array] | None:
        """The scale and zero point, to broadcast against a weight of this shape; None if they are computed."""
        scale = self.scale.known
        zero_point = np.zeros(()) if self.zero_point is None else self.zero_point.known
        if scale is None or zero_point is None:
            return None

        def over(parameter: Array) -> Array:
            parameter = parameter.astype(np.float32)
            if parameter.size == 1:
                return parameter.reshape(())
            if self.block_size:
                return parameter.take(np.arange(shape[self.axis]) // self.block_size, self.axis)
            return parameter.reshape(-1, *[1] * (len(shape) - self.axis % len(shape) - 1))

        return over(scale), over(zero_point)

    def _spread(self, parameter: Any, like: Tensor) -> Tensor:
        return spread(parameter.astype(self.scale.dtype), like, self.axis, self.block_size)


class _Real(NamedTuple):
    """What a quantized tensor would be with no rounding."""

    tensor: Tensor
    grid: _Grid


class _Realizer:
    """A rule that follows each quantized tensor with its real one, and hands that to whatever dequantizes it."""

    def __init__(self, inputs: Mapping[ir.Value, _Grid]) -> None:
        self.reals: dict[ir.Value, _Real] = {}
        self._ranges = dict(inputs)  # real tensors that stay within a grid's range

    def __call__(self, node: ir.Node) -> Results | None:
        if node.domain or not node.inputs:
            return None
        source = self.reals.get(node.inputs[0])  # type: ignore[arg-type]
        match node.op_type:
            case "QuantizeLinear":
                return self._quantize(node)
            case "DynamicQuantizeLinear":
                _, scale, zero_point = outputs_of(node)
                self.reals[node.outputs[0]] = _Real(inputs_of(node)[0], _Grid(scale, zero_point))
            case "DequantizeLinear":
                return self._real(inputs_of(node)[0], _Grid.of(node)).astype(outputs_of(node)[0].dtype)
            case "Mul":
                return self._scaled(outputs_of(node)[0])
            case "Shape" | "Size" if source is not None:
                return repeat(node, [source.tensor])
            case _ if source is not None and source.grid.is_uniform:
                self._follow(node, source.grid)
        return None

    def _quantize(self, node: ir.Node) -> Tensor | None:
        x = inputs_of(node)[0]
        grid = _Grid.of(node)
        dtype = outputs_of(node)[0].dtype
        limits = ml_dtypes.finfo(dtype) if values.is_float(dtype) else ml_dtypes.iinfo(dtype)
        arrays = None if x.known is None else grid.arrays(x.known.shape)
        if arrays is not None:  # a weight that was trained with its rounding keeps it
            steps = x.known / arrays[0] if values.is_float(dtype) else np.rint(x.known / arrays[0]) + arrays[1]
            return derived(np.clip(steps, float(limits.min), float(limits.max)).astype(dtype), [x.value])
        if not self._is_within(x, grid):
            low = grid.real(constant(float(limits.min)), x).astype(x.dtype)
            high = grid.real(constant(float(limits.max)), x).astype(x.dtype)
            x = op.Clip(x, low, high) if grid.is_uniform else op.Min(op.Max(x, low), high)
        self.reals[node.outputs[0]] = _Real(x, grid)
        self._ranges[x.value] = grid
        return None

    def _is_within(self, x: Tensor, grid: _Grid) -> bool:
        """Whether `x` cannot leave this grid's range."""
        while x.value not in self._ranges and op_of(x) in MOVES - {"Pad"}:
            x = made_by(x, *MOVES)[0]
        return grid.equals(self._ranges[x.value]) if x.value in self._ranges else op_of(x) in _BOUNDED

    def _follow(self, node: ir.Node, grid: _Grid) -> None:
        """Repeat on real numbers what a node does with integers, if it only moves them."""
        inputs = inputs_of(node)
        if node.op_type == "Concat":
            inputs = [self._real(part, grid) for part in inputs]
        elif node.op_type in MOVES or (
            node.op_type == "Resize" and attributes_of(node).get("mode") in (None, "nearest")
        ):
            inputs[0] = self._real(inputs[0], grid)
        else:
            return
        if node.op_type == "Pad":
            inputs += [None] * (3 - len(inputs))
            inputs[2] = grid.real(constant(0) if inputs[2] is None else inputs[2], inputs[0])
        for old, new in zip(node.outputs, repeat(node, inputs)):
            if values.is_float(new.dtype):
                self.reals[old] = _Real(new, grid)

    def _real(self, stored: Tensor, grid: _Grid) -> Tensor:
        stored = _unwidened(stored)
        known = self.reals.get(stored.value)
        if known is not None and known.grid.equals(grid):
            return known.tensor
        if known is not None:
            return grid.real(known.grid.steps(known.tensor), stored)
        numbers = stored.known
        arrays = None if numbers is None else grid.arrays(numbers.shape)
        if numbers is not None and arrays is not None:
            scale, zero_point = arrays
            real = _weight(stored, (numbers.astype(np.float32) - zero_point) * scale, grid.scale.dtype)
            self.reals[stored.value] = _Real(real, grid)  # so that a shared weight stays one
            return real
        rows = self._looked_up(stored, grid)
        return grid.real(stored, stored) if rows is None else rows

    def _looked_up(self, rows: Tensor, grid: _Grid) -> Tensor | None:
        """Rows of a quantized table are taken from the real one instead."""
        table, ids = parts_of(rows, 2, "Gather")
        if table is None or _unwidened(table).known is None:
            return None
        if grid.scale.known is None or not grid.is_uniform:  # then each row must bring its own parameters
            scale, scale_ids = parts_of(grid.scale, 2, "Gather")
            is_by_row = producer_attributes(rows).get("axis", 0) == 0 and (grid.axis == 0 or grid.block_size)
            if scale_ids != ids or not is_by_row:
                return None
            zero_point = None if grid.zero_point is None else parts_of(grid.zero_point, 1, "Gather")[0]
            if zero_point is None and grid.zero_point is not None:
                return None
            grid = grid._replace(scale=scale, zero_point=zero_point)
        return repeat(producer(rows), [self._real(table, grid), ids])[0]

    def _scaled(self, y: Tensor) -> Tensor | None:
        """A Mul that gives integers their scale: a weight's, an integer product's sums, or rows of a table."""
        for cast, scale in either_way(y, "Mul"):
            (stored,) = parts_of(cast, 1, "Cast")
            if stored is None:
                continue
            if stored.known is not None and stored.dtype == np.int8 and scale.known is not None:
                return _weight(stored, stored.known * scale.known, y.dtype)
            if op_of(stored) in _INTEGER_PRODUCTS:
                return self._product(producer(stored), scale)
            (row_scales,) = parts_of(scale, 1, "Unsqueeze")
            if (
                row_scales is not None
                and stored.dtype == np.int8
                and scale.shape[: row_scales.rank] == row_scales.shape
            ):
                return self._looked_up(stored, _Grid(row_scales, None, axis=0)) if scale.rank == stored.rank else None
        return None

    def _product(self, node: ir.Node, scale: Tensor) -> Tensor | None:
        a, b, a_zero, b_zero = _operands(node, 4)
        a_scale, b_scale = self._factors(a, scale)
        if b_scale is None:
            return None
        if b_scale.rank > 1 and b_scale.known is not None:
            b_scale = constant(b_scale.known.ravel())
        channels = b.shape[-1 if node.op_type == "MatMulInteger" else 0]
        if b_scale.shape not in ((), (1,), (channels,)):
            return None
        x = self._real(a, _Grid(a_scale, a_zero))
        if node.op_type == "MatMulInteger":
            return x @ self._real(b, _Grid(b_scale, b_zero, axis=-1))
        return op.Conv(x, self._real(b, _Grid(b_scale, b_zero, axis=0)), **node.attributes)

    def _factors(self, a: Tensor, scale: Tensor) -> tuple[Tensor, Tensor | None]:
        """The scale of a product, as those of its left operand `a` and of its weights."""
        a_scale = self.reals[a.value].grid.scale if a.value in self.reals else constant(1, scale.dtype)
        for first, other in either_way(scale, "Mul"):
            if first == a_scale:
                return a_scale, other
        if scale.known is None or a_scale.known is None or a_scale.known.size > 1:
            return a_scale, None
        return a_scale, constant(scale.known / a_scale.known.reshape(()))


def _spelled_out(node: ir.Node) -> Tensor | None:
    """A fused op, as the float one between DequantizeLinear and QuantizeLinear."""
    if own(node) is hybrid_matmul:
        x, w, scale = inputs_of(node)
        return x @ dequantized(w, scale)
    if node.domain or node.op_type not in ("QLinearConv", "QLinearMatMul"):
        return None
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero_point, *bias = inputs_of(node)
    if node.op_type == "QLinearMatMul":
        return op.QuantizeLinear(
            dequantized(x, x_scale, x_zero, -2) @ dequantized(w, w_scale, w_zero), scale, zero_point
        )
    offsets = [dequantized(part, bias_scale(x_scale, w_scale), axis=0) for part in bias if part is not None]
    y = op.Conv(dequantized(x, x_scale, x_zero), dequantized(w, w_scale, w_zero, axis=0), *offsets, **node.attributes)
    return op.QuantizeLinear(y, scale, zero_point)


def _unwidened(stored: Tensor) -> Tensor:
    """The integers of less than a byte that these were cast from for a kernel, if they were."""
    (source,) = parts_of(stored, 1, "Cast")
    return source if source is not None and source.dtype.kind == "V" and stored.dtype == np.int8 else stored


def _operands(node: ir.Node, count: int) -> list[Any]:
    """Its first inputs, with None for those that are left out."""
    return [*inputs_of(node), *[None] * count][:count]


def _real_inputs(graph: Graph) -> dict[ir.Value, _Grid]:
    """Make floats of the quantized inputs, each followed by a QuantizeLinear for its old readers."""
    main = graph.model.graph
    changed = {}
    with GraphBuilder(graph) as builder:
        builder.seek(next(iter(main), None))
        for index, old in enumerate(list(main.inputs)):
            grid = _grid_ahead(old)
            if grid is None or grid.scale.known is None or old.is_graph_output():
                continue
            scale = constant(grid.scale.known.reshape(()))
            zero_point = constant(np.zeros((), Tensor(old).dtype) if grid.zero_point is None else grid.zero_point.known)
            new = ir.Value(name=old.name, type=scale.value.type, shape=old.shape, metadata_props=old.metadata_props)
            main.inputs[index] = new
            if old.const_value is not None:  # it has a default value
                del main.initializers[str(old.name)]
                default = (values.contents(old.const_value).astype(scale.dtype) - zero_point.known) * scale.known
                new.const_value = values.stored(default)
                main.register_initializer(new)
            old.replace_all_uses_with(op.QuantizeLinear(Tensor(new), scale, zero_point).value)
            changed[new] = _Grid(scale, zero_point)
    return changed


def _grid_ahead(value: ir.Value, depth: int = 16) -> _Grid | None:
    """How the integers are dequantized, perhaps once they have been moved about."""
    for user, position in value.uses():
        if position or user.domain or not depth:
            continue
        if user.op_type == "DequantizeLinear":
            grid = _Grid.of(user)
            is_fixed = grid.is_uniform and (grid.zero_point is None or grid.zero_point.known is not None)
            return grid if is_fixed and Tensor(value).dtype.itemsize <= 2 else None
        if user.op_type in MOVES and (further := _grid_ahead(user.outputs[0], depth - 1)) is not None:
            return further
    return None


def _real_outputs(graph: Graph) -> list[str]:
    """Put a DequantizeLinear after each output that a QuantizeLinear makes."""
    outputs = {str(value.name): Tensor(value) for value in graph.model.graph.outputs}
    changed = []
    with GraphBuilder(graph) as builder:
        for name, y in outputs.items():
            source = y
            while op_of(source) in MOVES:
                source = made_by(source, *MOVES)[0]
            if op_of(source) != "QuantizeLinear" or y.dtype != source.dtype:
                continue
            grid = _Grid.of(producer(source))
            if source == y or grid.is_uniform:
                outputs[name] = op.DequantizeLinear(y, *grid[:2], axis=grid.axis, block_size=grid.block_size)
                changed.append(name)
        builder.set_outputs({name: y.value for name, y in outputs.items()})
    return changed


def _refusal(node: ir.Node) -> Unsupported | None:
    is_quantized = node.domain and ("Quant" in node.op_type or node.op_type.startswith(("QLinear", "QOrdered", "QMoE")))
    if is_quantized or node.op_type in (*_INTEGER_PRODUCTS, "MatMulNBits", "MatMulBnb4", "QAttention", "QGemm"):
        return Unsupported("graphport cannot tell which float op this stands for", op=node.op_type, node=node.name)
    return None


def _weight(stored: Tensor, array: Array, dtype: np.dtype[Any]) -> Tensor:
    """It takes the place of the integers, even of a bias that was too small to count as a weight."""
    array = np.asarray(array, dtype)
    return successor(array, stored.value) if stored.value.is_initializer() else constant(array)


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    """Whether two parameters are known to be equal. One that is left out is 0."""
    if a == b:
        return True
    arrays = [np.zeros(()) if x is None else x.known for x in (a, b)]
    if arrays[0] is None or arrays[1] is None:
        return False
    first, second = (array.astype(np.float64).ravel() for array in arrays)  # type: ignore[union-attr]
    return (first.size == second.size or 1 in (first.size, second.size)) and bool((first == second).all())
