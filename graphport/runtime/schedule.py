"""Decides which nodes run together, and in what order.

Kernels keep the graph's own order, in which each gradient frees the activations that it used. The nodes between two
kernels are sorted into stages, so that they take as few passes over memory and as few onnxruntime segments as they can.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from graphport.ir import values
from graphport.ir.rewrite import inputs_of
from graphport.passes.patterns import scalar
from graphport.runtime import fusion
from graphport.runtime.engines import Engine
from graphport.runtime.kernels import KERNELS

Engines = Mapping[ir.Node, Engine]

# Stages go round these engines in turn. All the others share a last turn.
_ROTATION = (Engine.NUMPY, Engine.FUSED, Engine.ONNXRUNTIME)
_TURNS = len(_ROTATION) + 1


class Group(NamedTuple):
    """Nodes that make one step."""

    engine: Engine
    nodes: list[ir.Node]


def schedule(engines: Engines) -> Iterator[Group]:
    """`engines` has the nodes to run, in the graph's order."""
    waiting = set(engines)
    stretch: list[ir.Node] = []  # the nodes since the last kernel
    for node, engine in engines.items():
        if node not in waiting:
            continue
        waiting.remove(node)
        last = node
        if engine is Engine.KERNEL:
            nodes = [node, *_absorbed(node, waiting)]
            waiting.difference_update(nodes)
            yield from _staged(stretch, engines)
            yield Group(engine, nodes)
            stretch = []
            last = nodes[-1]
        else:
            stretch.append(node)
        # Sizes and sums are taken at once, while the tensor is at hand, rather than keep it alive or read it again.
        for user in _users(last):
            if user in waiting and _is_summary(user, engines):
                waiting.remove(user)
                stretch.append(user)
    yield from _staged(stretch, engines)


def _users(node: ir.Node) -> list[ir.Node]:
    return [user for output in node.outputs for user in output.consumers()]


def _is_summary(node: ir.Node, engines: Engines) -> bool:
    if node.op_type in ("Shape", "Size"):
        return True
    needs_more = any(value is not None and value.producer() in engines for value in node.inputs[1:])
    return engines[node] is Engine.FUSED and fusion.is_sum(node) and not needs_more


def _absorbed(node: ir.Node, waiting: Container[ir.Node | None]) -> list[ir.Node]:
    """The bias and the Relu or Relu6 after a product, which its kernel applies while the result is in registers."""
    found = []
    result = node.outputs[0]
    for op_type in KERNELS[node.op_type].absorbs:
        if len(result.uses()) != 1 or result.is_graph_output():
            break
        (user,) = result.consumers()
        if user not in waiting or user.op_type != op_type or user.domain:
            continue
        if _is_absorbable(user, result, waiting):
            found.append(user)
            result = user.outputs[0]
    return found


def _is_absorbable(user: ir.Node, result: ir.Value, waiting: Container[ir.Node | None]) -> bool:
    if user.op_type == "Clip":
        return user.inputs[0] is result and ceiling_of(user) is not None
    others = [value for value in user.inputs if value is not None and value is not result]
    return all(_is_row_of(value, result) and value.producer() not in waiting for value in others)


def ceiling_of(clip: ir.Node) -> float | None:
    """The upper bound of a Clip that is a Relu with a ceiling, such as Relu6."""
    bounds = [scalar(bound) for bound in inputs_of(clip)[1:]]
    if len(bounds) < 2:
        return None
    low, high = bounds
    return high if high is not None and low == 0 < high else None


def _is_row_of(bias: ir.Value, result: ir.Value) -> bool:
    shape = values.shape_of(result)
    if not shape:
        return False
    return values.shape_of(bias) == shape[-1:]


def _staged(nodes: Sequence[ir.Node], engines: Engines) -> Iterator[Group]:
    stages = _earliest_stages(nodes, engines)
    _delay_loops(stages, engines)
    groups: dict[tuple[int, Engine, Hashable], list[ir.Node]] = defaultdict(list)
    for node, stage in stages.items():
        if _is_turn_of(Engine.ONNXRUNTIME, stage):
            groups[stage, Engine.ONNXRUNTIME, None].append(node)
        elif _is_turn_of(Engine.FUSED, stage):
            groups[stage, Engine.FUSED, fusion.loop_shape(node)].append(node)
        else:
            groups[stage, engines[node], node].append(node)
    for stage, engine, together in sorted(groups, key=lambda key: key[0]):
        yield Group(engine, groups[stage, engine, together])


def _earliest_stages(nodes: Sequence[ir.Node], engines: Engines) -> dict[ir.Node, int]:
    """Each node takes its engine's first turn at which its inputs are ready."""
    stages: dict[ir.Node, int] = {}
    for node in nodes:
        engine = engines[node]
        ready = 0
        for value in values.reads(node):
            source = value.producer()
            if source is None or source not in stages:
                continue
            if engine is Engine.NUMPY and _is_turn_of(Engine.ONNXRUNTIME, stages[source]):
                engine = Engine.ONNXRUNTIME  # rather than cut the segment in two
            if engines[source] is Engine.FUSED and not _share_loop(source, node):
                ready = max(ready, stages[source] + 1)
            else:
                ready = max(ready, stages[source])
        stages[node] = ready + (_turn(engine) - ready) % _TURNS
    return stages


def _delay_loops(stages: dict[ir.Node, int], engines: Engines) -> None:
    """What only a later loop needs is computed in that loop, and never stored."""
    for node in reversed(stages):
        if engines[node] is not Engine.FUSED or node.outputs[0].is_graph_output():
            continue
        users = _users(node)
        if users and all(
            user in stages and engines[user] is Engine.FUSED and _share_loop(node, user) for user in users
        ):
            stages[node] = min(stages[user] for user in users)


def _turn(engine: Engine) -> int:
    return _ROTATION.index(engine) if engine in _ROTATION else len(_ROTATION)


def _is_turn_of(engine: Engine, stage: int) -> bool:
    return stage % _TURNS == _turn(engine)


def _share_loop(source: ir.Node, user: ir.Node) -> bool:
    if fusion.is_sum(source) or not fusion.is_fusable(user):
        return False
    return fusion.loop_shape(source) == fusion.loop_shape(user)
