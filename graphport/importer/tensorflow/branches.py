"""If and Case, as ONNX's If. Variables and TensorArrays that a branch writes become further results."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from graphport.errors import Unsupported
from graphport.importer.driver import expect
from graphport.importer.tensorflow.driver import STRUCTURES, Importer
from graphport.importer.tensorflow.program import CASES, IFS, Function, Node
from graphport.importer.tensorflow.values import Composite, Resource, Value, resolved
from graphport.ir import Tensor, op, rank_of, where
from graphport.ir.prune import prune

Branch = Callable[[], dict[int, Value]]


@STRUCTURES.on(*IFS, *CASES)
def import_branches(
    importer: Importer, node: Node, inputs: Mapping[int, Value], wanted: frozenset[int]
) -> dict[int, Value]:
    arguments = {k - 1: value for k, value in inputs.items() if k}
    numbers = [k for k in sorted(wanted) if 0 <= k < len(node.callees[0].results)]

    def call(function: Function) -> dict[int, Value]:
        return dict(zip(numbers, importer.call(function, arguments, [function.results[k] for k in numbers])))

    branches = [partial(call, function) for function in node.callees]
    selector = as_tensor(inputs[0])
    if node.op in IFS:
        return _choose(importer, truth(selector), *branches)
    # An index out of range takes the last branch.
    return _search(importer, where(selector < 0, len(branches), selector), branches, 0)


def truth(x: Tensor) -> Tensor:
    """TensorFlow's idea of a true tensor: a scalar that is not zero or "", or anything else that is not empty."""
    if x.known_shape is None:
        return where(rank_of(x) > 0, x.size() > 0, x.astype(np.bool_).max())
    if x.rank:
        return x.size() > 0
    return ~x.eq(b"") if x.dtype.kind == "O" else x.astype(np.bool_)


def as_tensor(value: Value) -> Tensor:
    value = resolved(value)
    if not isinstance(value, Tensor):
        raise Unsupported(f"a {type(value).__name__} cannot steer a branch or a loop")
    return value


def parts_of(value: Value) -> list[Tensor]:
    if isinstance(value, Resource):
        raise Unsupported(f"whether a handle refers to {value.name!r} is decided only as the graph runs")
    return value.parts() if isinstance(value, Composite) else [as_tensor(value)]


def with_parts(value: Value, parts: Iterator[Tensor]) -> Value:
    return value.with_parts(parts) if isinstance(value, Composite) else next(parts)


def like(value: Value, other: Value) -> Value:
    """`value` in a form whose parts pair up with those of `like(other, value)`."""
    if not isinstance(value, type(other)) and not isinstance(other, type(value)):
        raise Unsupported(f"a result is a {type(value).__name__} on one path, and a {type(other).__name__} on another")
    return value.like(expect(other, Composite)) if isinstance(value, Composite) else value


def _search(importer: Importer, index: Tensor, branches: Sequence[Branch], first: int) -> dict[int, Value]:
    """Halve the cases each time, since protobuf limits how deeply subgraphs nest."""
    half = len(branches) // 2
    if not half:
        return branches[0]()
    lower = partial(_search, importer, index, branches[:half], first)
    upper = partial(_search, importer, index, branches[half:], first + half)
    return _choose(importer, index < first + half, lower, upper)


def _choose(importer: Importer, condition: Tensor, then: Branch, otherwise: Branch) -> dict[int, Value]:
    if condition.const is not None:
        return then() if condition.const else otherwise()
    builder = importer.builder
    graphs = [ir.Graph([], [], nodes=[], name=builder.node_names.new(name)) for name in ("then", "else")]
    sides: list[dict[Hashable, Value]] = []
    for graph, branch in zip(graphs, (then, otherwise)):
        with builder.within(graph), importer.store.branch() as written:
            results = branch()
        sides.append({**results, **written})  # type: ignore[dict-item]

    merged = {}
    differing = {}
    for key in sides[0] | sides[1]:
        # A resource that only one side writes keeps its contents on the other.
        first, second = [side[key] if key in side else key.get() for side in sides]  # type: ignore[attr-defined]
        if first is second or (isinstance(first, Tensor) and first == second):
            merged[key] = first
            continue
        first = resolved(first)
        second = resolved(second)
        for graph, value, other in zip(graphs, (first, second), (second, first)):
            with builder.within(graph):
                differing[key] = like(value, other)
                graph.outputs.extend([builder.claim(part.value) for part in parts_of(differing[key])])
    for graph in graphs:
        prune(graph)
    count = len(graphs[0].outputs)
    if count:
        parts = iter(op.If(condition, then_branch=graphs[0], else_branch=graphs[1], outputs=count))
        merged |= {key: with_parts(value, parts) for key, value in differing.items()}
    return apply_writes(merged)


def apply_writes(results: Mapping[Hashable, Value]) -> dict[int, Value]:
    """Store the new contents of the resources among the keys, and return the rest: the node's own outputs."""
    for key, value in results.items():
        if isinstance(key, Resource):
            key.set(value)
    return {key: value for key, value in results.items() if isinstance(key, int)}
