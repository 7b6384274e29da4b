"""Finds the first node at which two models part ways, from every inner tensor of one run of each.

Tensors are paired by name where they can be. Converters rename, fuse and transpose, so the rest are paired by value.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphport.diagnostics.difference import Difference, Tolerance, difference
from graphport.errors import GraphportError
from graphport.ir import Array, Graph, values
from graphport.passes.pipelines import optimized
from graphport.passes.prepare import inline_functions
from graphport.runtime.session import Session

Trace = dict[str, Array]

_HUGE = 1e8  # what masks add lies beyond this
_SAMPLE = 256  # elements that are compared first, to rule out most pairs cheaply


@dataclass(frozen=True)
class Divergence:
    """A node of the second model whose inputs agree with the first model and whose output `tensor` does not."""

    node: str
    op: str
    tensor: str
    counterpart: str | None  # the first model's tensor that it should equal
    difference: Difference | None
    weights: list[str]  # those of the node's weights that differ too


def traced(graph: Graph, feeds: Mapping[str, Array], only: Container[str | None] | None = None) -> tuple[Graph, Trace]:
    """Run the graph, keeping its weights and every tensor outside subgraphs, or `only` those with these names."""
    graph = graph.copy()
    inline_functions(graph)
    exposed = graph.copy()
    main = exposed.model.graph
    for node in main:
        inner = [value for value in node.outputs if value.name and value.uses() and not value.is_graph_output()]
        main.outputs.extend(value for value in inner if only is None or value.name in only)
    results = {**graph.weights, **feeds, **Session(exposed).run(feeds)}
    return graph, {name: result for name, result in results.items() if isinstance(result, np.ndarray)}


def first_divergence(
    expected: Trace, graph: Graph, actual: Trace, failed: list[str], tolerance: float
) -> Divergence | None:
    """Walk back from the `failed` outputs of `graph` until tensors agree, and blame the earliest node on the way."""
    pairing = _Pairing(expected, actual, tolerance)
    main = graph.model.graph
    suspects = {value for value in main.outputs if value.name in failed}
    upheld: set[ir.Value] = set()
    blamed = None
    varying = _varying(main)
    for node in reversed(main):
        for value in node.outputs:
            name = str(value.name)
            agrees = name in actual and name not in failed and pairing.agrees(name)
            if value in varying and (value in upheld or (agrees and _is_telling(actual[name]))):
                upheld.update(values.reads(node))
            if value in suspects and not agrees:
                suspects.update(values.reads(node))
                # A tensor with no namesake may only be a step that the other model does not spell out.
                is_step = value in upheld or value not in varying
                is_comparable = name in actual and (pairing.has_namesake(name) or not is_step)
                if (name in actual and name in failed) or (is_comparable and pairing.nearest(name)):
                    blamed = (node, name)
    if blamed is None:
        return None
    node, name = blamed
    counterpart = pairing.nearest(name)
    weights = [str(value.name) for value in node.inputs if value is not None and value.is_initializer()]
    altered = [weight for weight in weights if pairing.is_altered(weight)]
    measured = pairing.measure(name, counterpart)
    return Divergence(str(node.name or name), node.op_type, name, counterpart, measured, altered)


def altered_once_folded(weights: list[str], first: Graph, second: Graph, tolerance: float) -> list[str]:
    """Those of the weights that still differ when both models are optimized. Folding a batch norm changes a weight."""
    try:
        pairing = _Pairing(optimized(first).weights, optimized(second).weights, tolerance)
    except GraphportError:
        return weights
    survivors = pairing.expected.keys() & pairing.actual.keys()
    return [name for name in weights if name not in survivors or pairing.is_altered(name)]


def _is_telling(array: Array) -> bool:
    """Whether agreeing on this tensor vouches for what it was computed from. A shape or a run of zeros does not."""
    return array.dtype.kind in "fc" and array.size > 1 and bool((array != array.flat[0]).any())


def _varying(main: ir.Graph) -> set[ir.Value]:
    """The tensors that depend on the inputs' values. Each converter has its own arithmetic on sizes and constants."""
    found = set(main.inputs)
    for node in main:
        reads_values = node.op_type not in ("Shape", "Size") and not found.isdisjoint(values.reads(node))
        if reads_values or values.is_random(node):
            found.update(node.outputs)
    return found


class _Pairing:
    def __init__(self, expected: Trace, actual: Trace, tolerance: float) -> None:
        self.expected = expected
        self.actual = actual
        self.tolerance = tolerance
        self._by_size = defaultdict(list)
        for name, array in expected.items():
            self._by_size[array.size].append(name)

    def has_namesake(self, name: str) -> bool:
        return name in self.expected and self.expected[name].size == self.actual[name].size

    def agrees(self, name: str) -> bool:
        # Generated names such as "Add_3" can collide, so a namesake that differs is not the last word.
        array = self.actual[name]
        if self.has_namesake(name):
            if self._matches(name, array):
                return True
            if not _is_telling(array) or self.expected[name].shape == array.shape:
                return False
        return any(self._matches(other, array) for other in self._by_size[array.size])

    def is_altered(self, name: str) -> bool:
        return name in self.actual and self.has_namesake(name) and not self._matches(name, self.actual[name])

    def nearest(self, name: str) -> str | None:
        if self.has_namesake(name):
            return name
        array = self.actual[name]
        alike = [other for other in self._by_size[array.size] if self.expected[other].dtype.kind == array.dtype.kind]

        def distance(other: str) -> float:
            return min(_distance(view, array) for view in self._views(other, array))

        return min(alike, key=distance, default=None)

    def measure(self, name: str, counterpart: str | None) -> Difference | None:
        if counterpart is None:
            return None
        array = self.actual[name]
        view = min(self._views(counterpart, array), key=lambda view: _distance(view, array))
        tolerance = Tolerance(self.tolerance, self.tolerance * _scale(view))
        return difference(name, view.reshape(array.shape), array, tolerance)

    def _matches(self, name: str, array: Array) -> bool:
        return any(self._close(view, array) for view in self._views(name, array))

    def _views(self, name: str, like: Array) -> Iterator[Array]:
        return layouts(self.expected[name], like)

    def _close(self, expected: Array, actual: Array) -> bool:
        if expected.dtype.kind not in "fc" or actual.dtype.kind not in "fc":
            is_comparable = (expected.dtype == object) == (actual.dtype == object)
            return is_comparable and np.array_equal(expected.ravel(), actual.ravel())
        if _distance(expected, actual) > 0.1:
            return False
        slack = self.tolerance * _scale(expected)
        return bool(np.allclose(actual.ravel(), expected.ravel(), self.tolerance, slack, equal_nan=True))


def layouts(array: Array, like: Array) -> Iterator[Array]:
    """A tensor as it is, and with its channels moved if that gives the shape of `like`."""
    yield array
    if array.ndim == like.ndim > 1:
        moved = (np.moveaxis(array, -1, 1), np.moveaxis(array, 1, -1), array.swapaxes(-1, -2))
        yield from (view for view in moved if view.shape == like.shape)


def _scale(array: Array) -> float:
    """A typical magnitude, not counting the huge values that masks add."""
    if array.dtype.kind not in "fc":
        return 0.0
    sizes = np.abs(array[np.abs(array) < _HUGE]).astype(float)
    return float(np.sqrt(np.mean(sizes**2))) if sizes.size else 0.0


def _distance(a: Array, b: Array) -> float:
    """The mean relative difference over a sample: 0 for equal tensors, and at most 1."""
    if object in (a.dtype, b.dtype) or not a.size:
        return 1.0
    positions = np.linspace(0, a.size - 1, min(a.size, _SAMPLE)).astype(int)
    x = _bounded(a.flat[positions])
    y = _bounded(b.flat[positions])
    total = (np.abs(x) + np.abs(y)).sum()
    return float(np.abs(x - y).sum() / (total or 1))


def _bounded(array: Array) -> Array:
    return np.clip(np.nan_to_num(array.real.astype(float)), -_HUGE, _HUGE)
