"""Loop as WHILE can run it: on a condition alone, with its own counter, and with what it stacks among its states."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import onnx_ir as ir

from graphport.exporter.tflite.ops import as_int32, lite
from graphport.exporter.tflite.registry import early_rule
from graphport.ir import Shape, Tensor, concat, constant, loop, op, values, vector, zeros
from graphport.ir.infer import never_stops
from graphport.ir.rewrite import replay
from graphport.maths.signs import assume_never_negative


class _Stack(Protocol):
    """Collects one value of each iteration."""

    start: list[Tensor]  # the states that it needs

    def pushed(self, states: Sequence[Tensor], counter: Tensor, item: Tensor) -> list[Tensor]: ...

    def whole(self, states: Sequence[Tensor], count: Tensor) -> Tensor: ...


class _Preallocated:
    """For a loop whose number of iterations and items' sizes are known before it starts."""

    def __init__(self, trips: Tensor, sizes: Tensor, dtype: np.dtype) -> None:
        self.start = [zeros(vector(op.Max(trips, 0), sizes), dtype)]

    def pushed(self, states: Sequence[Tensor], counter: Tensor, item: Tensor) -> list[Tensor]:
        (items,) = states
        corner = concat([counter.unsqueeze(0), constant([0] * item.rank, np.int32)])
        return [lite.DYNAMIC_UPDATE_SLICE(items, item.unsqueeze(0), corner).assume(items.shape)]

    def whole(self, states: Sequence[Tensor], count: Tensor) -> Tensor:
        return states[0]


class _Growing:
    """The items' elements in one vector, and the shape of the latest item."""

    def __init__(self, shape: Shape, dtype: np.dtype) -> None:
        before_any = [size if isinstance(size, int) else 0 for size in shape]
        self.start = [zeros([0], dtype), constant([0, *before_any], np.int32)]

    def pushed(self, states: Sequence[Tensor], counter: Tensor, item: Tensor) -> list[Tensor]:
        return [concat([states[0], item.reshape(-1)]), as_int32(vector(0, item.dims()))]

    def whole(self, states: Sequence[Tensor], count: Tensor) -> Tensor:
        elements, sizes = states
        return elements.reshape(count, sizes[1:])


@early_rule("Loop")
def while_loop(
    outputs: Sequence[Tensor], trips: Tensor | None, condition: Tensor | None, *first: Tensor, body: ir.Graph
) -> list[Tensor | None] | None:
    if trips is None and condition is not None and len(outputs) == len(first) and not values.is_used(body.inputs[0]):
        return None
    stacked = [index for index in range(len(first), len(outputs)) if values.is_used(outputs[index].value)]
    items = [Tensor(body.outputs[1 + index]) for index in stacked]
    if trips is not None:
        trips = trips.reshape()
    is_counted = trips is not None and never_stops(None if condition is None else condition.value, body)
    stacks = [_stack_for(item, trips if is_counted else None, first, body) for item in items]

    def goes_on(wanted: Tensor, counter: Tensor) -> Tensor:
        if trips is None:
            return wanted.reshape()
        is_within = counter.astype(np.int64) < trips
        return is_within if is_counted else wanted.reshape() & is_within

    def step(_: Tensor, counter: Tensor, *carried: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        iteration = assume_never_negative(assume_never_negative(counter).astype(np.int64))
        # Some files declare these two as vectors.
        given = [x.reshape([1] * len(value.shape or ())) for x, value in zip((iteration, constant(True)), body.inputs)]
        wanted, *results = replay(body, [*given, *carried[: len(first)]])
        following = results[: len(first)]
        for stack, states, index in zip(stacks, _dealt(carried[len(first) :], stacks), stacked):
            following += stack.pushed(states, counter, results[index])
        count = counter + 1
        return goes_on(wanted, count), [count, *following], []

    start = constant(0, np.int32)
    carried = [*first, *(state for stack in stacks for state in stack.start)]
    starts = goes_on(constant(True) if condition is None else condition, start)
    count, *last = loop(step, [start, *carried], condition=starts)
    finals = dict(enumerate(last[: len(first)]))
    for stack, states, index in zip(stacks, _dealt(last[len(first) :], stacks), stacked):
        finals[index] = stack.whole(states, count)
    return [finals.get(index) for index in range(len(outputs))]


def _dealt(states: Sequence[Tensor], stacks: Sequence[_Stack]) -> list[list[Tensor]]:
    """Each stack's own states."""
    remaining = iter(states)
    return [[next(remaining) for _ in stack.start] for stack in stacks]


def _stack_for(item: Tensor, trips: Tensor | None, first: Sequence[Tensor], body: ir.Graph) -> _Stack:
    outer = [*first, *(Tensor(value) for node in body for value in values.reads(node) if _is_outside(value, body))]
    sizes = [_size_outside(size, outer) for size in item.shape]
    known = [size for size in sizes if size is not None]
    if trips is None or len(known) < len(sizes) or item.dtype not in (np.float32, np.int32, np.bool_):
        return _Growing(item.shape, item.dtype)
    return _Preallocated(trips, vector(known), item.dtype)


def _is_outside(value: ir.Value, body: ir.Graph) -> bool:
    return value.graph is not body and isinstance(value.type, ir.TensorType)


def _size_outside(size: int | str, outer: Sequence[Tensor]) -> Tensor | int | None:
    if isinstance(size, int):
        return size
    holders = (x for x in outer if size in (x.known_shape or ()))
    return next((x.dim(x.shape.index(size)) for x in holders), None)
