"""Shape arithmetic and reshapes that the inferred shapes make needless."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import onnx_ir as ir

from graphport.ir import Dim, Tensor, op, values, vector
from graphport.passes.patterns import Rules, is_private, made_by, op_of, settings

_RESHAPING = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")
_MEASURING = ("Shape", "Cast", "Concat", "Gather", "Reshape", "Unsqueeze")

merged_reshapes = Rules()
fixed_reshapes = Rules()  # after the layout pass, which cannot move a target that refers to axes by position


class Sizes:
    """A rule that reads each size from where it was first read, however the graph arrives at it again.

    That drops TensorFlow's casts to int32 and back, and whole computations of which only the shape was wanted.
    """

    def __init__(self) -> None:
        self._sources: dict[ir.Graph, dict[Dim, tuple[ir.Value, int]]] = {}
        self._built: dict[Hashable, Tensor] = {}

    def __call__(self, node: ir.Node) -> Tensor | None:
        if node.domain or node.op_type not in _MEASURING or node.outputs[0].dtype != ir.DataType.INT64:
            return None
        items = node.outputs[0].meta.get("items")
        if items is None or node.graph is None:
            return None
        sizes = tuple(items.flat)
        sources = self._sources_in(node.graph)
        if node.op_type == "Shape":
            _offer(sources, node.inputs[0])
        if not all(isinstance(size, int) or size in sources for size in sizes):
            return None
        key = (node.graph, sizes, items.ndim)
        if key not in self._built:
            if node.op_type == "Shape" and all(sources[s][0] is node.inputs[0] for s in sizes if isinstance(s, str)):
                self._built[key] = Tensor(node.outputs[0])
            else:
                whole = self._vector(node.graph, sizes)
                self._built[key] = whole if items.ndim else whole[0]
        return self._built[key]

    def _sources_in(self, graph: ir.Graph) -> dict[Dim, tuple[ir.Value, int]]:
        if graph not in self._sources:
            self._sources[graph] = {}
            for value in graph.inputs:
                _offer(self._sources[graph], value)
        return self._sources[graph]

    def _vector(self, graph: ir.Graph, sizes: Sequence[Dim]) -> Tensor:
        first = next(self._sources[graph][size][0] for size in sizes if isinstance(size, str))
        if values.shape_of(first) == tuple(sizes):
            return Tensor(first).dims()
        parts: list[Any] = []
        for size in sizes:
            if isinstance(size, str) and (graph, (size,), 1) not in self._built:
                source, axis = self._sources[graph][size]
                self._built[graph, (size,), 1] = Tensor(source).dims(axis, axis + 1)
            parts.append(size if isinstance(size, int) else self._built[graph, (size,), 1])
        return vector(parts)


def _offer(sources: dict[Dim, tuple[ir.Value, int]], value: ir.Value | None) -> None:
    if value is not None and isinstance(value.type, ir.TensorType):
        for axis, dim in enumerate(values.shape_of(value) or ()):
            sources.setdefault(dim, (value, axis))


def fixed_target(x: Tensor, wanted: Sequence[Dim | None]) -> list[int] | None:
    """A constant with which a Reshape without `allowzero` gives `x` these sizes."""
    source = x.known_shape or ()
    sizes = [size if isinstance(size, int) and size > 0 else None for size in wanted]
    copied = [size or (0 if source[i : i + 1] == (wanted[i],) else None) for i, size in enumerate(sizes)]
    if None not in copied:
        return copied  # type: ignore[return-value]
    # -1 beside a copied size would be undefined once that size is 0.
    return [size or -1 for size in sizes] if sizes.count(None) == 1 else None


def _unshaped(x: Tensor) -> Tensor:
    """The first tensor that holds the same elements in the same order."""
    while operands := made_by(x, *_RESHAPING) or (made_by(x, "Transpose") if _only_relabels(x) else []):
        x = operands[0]
    return x


def _only_relabels(x: Tensor) -> bool:
    perm = settings(x).get("perm") if op_of(x) == "Transpose" else None
    moved = [axis for axis, dim in zip(perm or (), x.known_shape or ()) if dim != 1]
    return perm is not None and moved == sorted(moved)


def _is_settled(y: Tensor) -> bool:
    """Whether the shape of `y` follows from the graph. Otherwise a Reshape's target is data that it must check."""
    items = made_by(y, "Reshape")[1].items if op_of(y) == "Reshape" else ()
    return items is not None and None not in items


@merged_reshapes.on(*_RESHAPING)
def _round_trip(y: Tensor, x: Tensor, *_: Any) -> Tensor | None:
    return next((source for source in (_unshaped(x), x) if source.known_shape == y.shape and _is_settled(y)), None)


@merged_reshapes.on("Reshape")
def _stacked_product(y: Tensor, x: Tensor, shape: Tensor) -> Tensor | None:
    """TensorFlow multiplies a stack of matrices as one tall matrix; MatMul takes the stack."""
    operands = made_by(x, "MatMul") if x.rank == 2 and is_private(x) and _is_settled(y) else []
    if not operands or operands[1].rank != 2:
        return None
    stacked = _unshaped(operands[0])
    w = operands[1]
    return stacked @ w if (stacked.known_shape, y.shape[-1:]) == ((*y.shape[:-1], w.shape[0]), w.shape[1:]) else None


@merged_reshapes.on("Reshape")
def _reshape_once(y: Tensor, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor | None:
    source = _unshaped(x)
    is_absolute = allowzero or (shape.const is not None and shape.const.all())
    return op.Reshape(source, shape, allowzero=allowzero or None) if source != x and is_absolute else None


@fixed_reshapes.on(*_RESHAPING, "Transpose")
def _fix_target(y: Tensor, x: Tensor, shape: Tensor | None = None) -> Tensor | None:
    if not _is_settled(y) or (op_of(y) == "Transpose" and not _only_relabels(y)):
        return None
    source = _unshaped(x)
    if source.known_shape == y.shape:
        return source
    if source == x and (shape is None or shape.const is not None):
        return None
    target = fixed_target(source, y.shape)
    return None if target is None else op.Reshape(source, vector(target))
