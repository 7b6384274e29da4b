"""Shape arithmetic and reshapes that the inferred shapes make needless."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from graphport.ir import Dim, Tensor, op, values, vector
from graphport.maths.axes import is_known
from graphport.passes.patterns import Patterns, is_private, made_by, op_of, producer_attributes

_RESHAPING = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")
_MEASURING = ("Shape", "Cast", "Concat", "Gather", "Reshape", "Unsqueeze", "Where")

merged_reshapes = Patterns()
fixed_reshapes = Patterns()  # after the layout pass, which cannot move a target that refers to axes by position


class _Place(NamedTuple):
    """Where a size can be read."""

    value: ir.Value
    axis: int


class Sizes:
    """A rule that reads each size from where it was first read, however the graph arrives at it again.

    That drops TensorFlow's casts to int32 and back, and whole computations of which only the shape was wanted.
    """

    def __init__(self) -> None:
        self._places: dict[ir.Graph, dict[Dim, _Place]] = {}
        self._built: dict[Hashable, Tensor] = {}  # by graph, sizes and rank

    def __call__(self, node: ir.Node) -> Tensor | None:
        if node.domain or node.op_type not in _MEASURING or node.outputs[0].dtype != ir.DataType.INT64:
            return None
        items = values.tracked_items(node.outputs[0])
        if items is None or items.ndim > 1 or node.graph is None:
            return None
        sizes = tuple(items.flat)
        places = self._places_in(node.graph)
        measured = node.inputs[0] if node.op_type == "Shape" else None
        _note_places(measured, places)
        unknown = [size for size in sizes if not isinstance(size, int)]
        if not all(size in places for size in unknown):
            return None

        key = (node.graph, sizes, items.ndim)
        if key in self._built:
            return self._built[key]
        if measured is not None and all(places[size].value is measured for size in unknown):
            self._built[key] = Tensor(node.outputs[0])
        else:
            whole = self._vector(node.graph, sizes)
            self._built[key] = whole if items.ndim else whole[0]
        return self._built[key]

    def _places_in(self, graph: ir.Graph) -> dict[Dim, _Place]:
        if graph not in self._places:
            self._places[graph] = {}
            for value in graph.inputs:
                _note_places(value, self._places[graph])
        return self._places[graph]

    def _vector(self, graph: ir.Graph, sizes: Sequence[Dim]) -> Tensor:
        first = next(self._places[graph][size].value for size in sizes if isinstance(size, str))
        if values.shape_of(first) == tuple(sizes):
            return Tensor(first).dims()
        return vector([size if isinstance(size, int) else self._single(graph, size) for size in sizes])

    def _single(self, graph: ir.Graph, size: str) -> Tensor:
        key = (graph, (size,), 1)
        if key not in self._built:
            value, axis = self._places[graph][size]
            self._built[key] = Tensor(value).dims(axis, axis + 1)
        return self._built[key]


def _note_places(value: ir.Value | None, places: dict[Dim, _Place]) -> None:
    if value is not None and isinstance(value.type, ir.TensorType):
        for axis, dim in enumerate(values.shape_of(value) or ()):
            places.setdefault(dim, _Place(value, axis))


def fixed_target(x: Tensor, wanted: Sequence[Dim | None]) -> list[int] | None:
    """A constant with which a Reshape without `allowzero` gives `x` these sizes."""
    source = x.known_shape or ()
    open_axes = [axis for axis, size in enumerate(wanted) if not (isinstance(size, int) and size > 0)]
    if all(source[axis : axis + 1] == (wanted[axis],) for axis in open_axes):
        stand_in = 0  # copies the input's size
    elif len(open_axes) == 1:
        stand_in = -1  # beside a copied size, it would be undefined once that size is 0
    else:
        return None
    return [size if isinstance(size, int) and size > 0 else stand_in for size in wanted]


def _unshaped(x: Tensor) -> Tensor:
    """The first tensor that holds the same elements in the same order."""
    while op_of(x) in _RESHAPING or _only_relabels(x):
        x = made_by(x, *_RESHAPING, "Transpose")[0]
    return x


def _only_relabels(x: Tensor) -> bool:
    """Whether `x` is a transpose that moves only axes of size 1."""
    perm = producer_attributes(x).get("perm") if op_of(x) == "Transpose" else None
    if perm is None:
        return False
    moved = [axis for axis, dim in zip(perm, x.known_shape or ()) if dim != 1]
    return moved == sorted(moved)


def _is_settled(y: Tensor) -> bool:
    """Whether the shape of `y` follows from the graph. Otherwise a Reshape's target is data that it must check."""
    return op_of(y) != "Reshape" or is_known(made_by(y, "Reshape")[1])


@merged_reshapes.on(*_RESHAPING)
def _round_trip(y: Tensor, x: Tensor, *_: Tensor | None) -> Tensor | None:
    for source in (_unshaped(x), x):
        if source.known_shape == y.shape and _is_settled(y):
            return source
    return None


@merged_reshapes.on("Reshape")
def _stacked_product(y: Tensor, x: Tensor, shape: Tensor) -> Tensor | None:
    """TensorFlow multiplies a stack of matrices as one tall matrix; MatMul takes the stack."""
    if op_of(x) != "MatMul" or x.rank != 2 or not is_private(x) or not _is_settled(y):
        return None
    tall, w = made_by(x, "MatMul")
    if w.rank != 2:
        return None
    stacked = _unshaped(tall)
    fits = stacked.known_shape == (*y.shape[:-1], w.shape[0]) and y.shape[-1:] == w.shape[1:]
    return stacked @ w if fits else None


@merged_reshapes.on("Reshape")
def _reshape_once(y: Tensor, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor | None:
    source = _unshaped(x)
    copies_no_size = allowzero or (shape.const is not None and shape.const.all())
    return op.Reshape(source, shape, allowzero=allowzero or None) if source != x and copies_no_size else None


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
