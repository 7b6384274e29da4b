"""WHILE, as a Loop in the form that one would write by hand, in which a recurrent cell can be recognized.

Counters become the iteration number, and their limit the trip count. What the body hands on unchanged stays outside.
An array that gets one row in each iteration, which TFLite copies whole every time, becomes a scan output.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphport.errors import InvalidModel
from graphport.importer.dataflow import DataflowDriver
from graphport.importer.driver import Value, as_tensors, expect, pass_on_failure
from graphport.importer.program import Node, Program
from graphport.ir import Array, Tensor, concat, loop, op, vector, zeros
from graphport.maths.axes import scalar
from graphport.maths.checks import checked
from graphport.maths.signs import assume_never_negative


class _RowWrite(NamedTuple):
    row: str  # the tensor that is written
    has_axis: bool  # whether it has the array's first axis, with size 1
    is_counted: bool  # whether its place is the iteration number; otherwise it is 0
    may_grow: bool = False


def import_loop(driver: DataflowDriver, condition: Program, body: Program, initial: Sequence[Value]) -> list[Value]:
    """The last values of the body's outputs. It has none for the last inputs, if those are only read."""
    if len(condition.outputs) != 1 or not len(condition.inputs) == len(body.inputs) == len(initial):
        raise InvalidModel("its condition and body do not fit its inputs")
    if len(body.outputs) > len(initial):
        raise InvalidModel("its body gives more values than it takes")
    return _Loop(driver, _Pattern(condition), _Pattern(body), initial).build()


class _Pattern:
    """Questions about how a program computes its tensors."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.parameters = list(program.inputs.values())
        self.results = list(program.outputs.values())
        self.uses = Counter([*self.results, *(name for node in program.nodes for name in node.reads())])

    def node(self, name: str, *ops: str) -> Node | None:
        node = self.program.producers.get(name)
        return node if node is not None and node.op in ops and node.error is None else None

    def operands(self, name: str, count: int, *ops: str) -> list[str]:
        """The inputs of what computes a tensor, if that is one of these ops in its plain form. Otherwise blanks."""
        node = self.node(name, *ops)
        if node is None or len(node.inputs) != count or node.attributes.get("axis", 0) != 0:
            return [""] * count
        if node.attributes.get("fused_activation_function", "NONE") != "NONE":
            return [""] * count
        return [str(given) for given in node.inputs]

    def constant(self, name: str) -> Array | None:
        stored = self.program.stored.get(name)
        return None if stored is None else stored.array

    def is_all(self, name: str, number: int) -> bool:
        array = self.constant(name)
        return array is not None and array.dtype.kind == "i" and bool((array == number).all())

    def is_successor(self, name: str, of: str) -> bool:
        first, step = self.operands(name, 2, "ADD")
        return first == of and self.is_all(step, 1) and self.program.stored[step].array.ndim == 0

    def leading(self, name: str, rest: int) -> str:
        """The scalar that a vector begins with, if all its other elements are `rest`."""
        head, tail = self.operands(name, 2, "CONCATENATION")
        if not self.is_all(tail, rest):
            head = name  # an array of scalars has no other axes
        return self.operands(head, 2, "RESHAPE", "EXPAND_DIMS")[0]


class _Loop:
    """Loop variables go by their position."""

    def __init__(self, driver: DataflowDriver, condition: _Pattern, body: _Pattern, initial: Sequence[Value]) -> None:
        self.driver = driver
        self.condition = condition
        self.body = body
        self.initial = initial
        changing = [k for k, result in enumerate(body.results) if result != body.parameters[k]]
        self.first = {k: expect(initial[k], Tensor) for k in changing}
        self.counters = [k for k in changing if self._counts(k)]
        self.trips = self._trips(condition.results[0], changing)
        writes = {k: self._row_write(k) for k in changing}
        self.collected = {k: write for k, write in writes.items() if write is not None}
        self.carried = [k for k in changing if k not in self.collected]
        if self.trips is not None:
            self.carried = [k for k in self.carried if k not in self.counters]

    def build(self) -> list[Value]:
        entered = self._test(self.initial)
        last = list(self.initial)
        if self.trips is not None and self.trips.const is not None and self.trips.const <= 0:
            return last
        state = [self.first[k] for k in self.carried]
        has_outputs = bool(state or self.collected)
        outputs = loop(self._step, state, trips=self.trips, condition=entered) if has_outputs else []
        for k, value in zip(self.carried, outputs):
            last[k] = value
        for (k, write), rows in zip(self.collected.items(), outputs[len(state) :]):
            last[k] = self._filled(self.first[k], rows, write)
        if self.trips is not None:
            for k in self.counters:
                last[k] = self.first[k] + op.Max(self.trips, 0).astype(self.first[k].dtype)
        return last

    def _step(self, iteration: Tensor, *state: Tensor) -> tuple[Tensor | None, list[Tensor], list[Tensor]]:
        assume_never_negative(iteration)
        current = list(self.initial)
        for k, value in zip(self.carried, state):
            current[k] = value
        for k in self.counters:
            done = iteration.astype(self.first[k].dtype)
            current[k] = done if self.first[k].const == 0 else done + self.first[k]

        wanted = [*(self.body.results[k] for k in self.carried), *(write.row for write in self.collected.values())]
        results = self.driver.run(self.body.program, dict(zip(self.body.parameters, current)), wanted)
        pass_on_failure(results)
        following = as_tensors(results[: len(state)])
        rows = as_tensors(results[len(state) :])
        for k, value in zip(self.carried, following):
            current[k] = value
        rows = [_only_row(row) if write.has_axis else row for row, write in zip(rows, self.collected.values())]
        return self._test(current), following, rows

    def _test(self, variables: Sequence[Value]) -> Tensor | None:
        if self.trips is not None:
            return None
        (goes_on,) = self.driver.call_for_tensors(self.condition.program, *variables)
        return scalar(goes_on)

    def _counts(self, k: int) -> bool:
        start = self.first[k]
        is_integer = start.dtype in (np.int32, np.int64) and start.known_shape == ()
        return is_integer and self.body.is_successor(self.body.results[k], self.body.parameters[k])

    def _trips(self, test: str, changing: Sequence[int], depth: int = 0) -> Tensor | None:
        """How often the loop runs, if the test only compares counters with limits."""
        left, right = self.condition.operands(test, 2, "LOGICAL_AND")
        if left and depth < 2:
            both = [self._trips(part, changing, depth + 1) for part in (left, right)]
            return None if None in both else op.Min(*both)
        counter, limit = self.condition.operands(test, 2, "LESS")
        parameters = self.condition.parameters
        is_fixed = limit in parameters and parameters.index(limit) not in changing
        if counter not in [parameters[k] for k in self.counters]:
            return None
        if not is_fixed and self.condition.constant(limit) is None:
            return None
        (end,) = self.driver.run(self.condition.program, dict(zip(parameters, self.initial)), [limit])
        start = self.first[parameters.index(counter)]
        end = scalar(expect(end, Tensor)).astype(np.int64)
        return end if start.const == 0 else end - start.astype(np.int64)

    def _row_write(self, k: int) -> _RowWrite | None:
        """How variable `k` is changed, if that is by one write and nothing else reads it."""
        body = self.body
        array = body.parameters[k]
        result = body.results[k]
        if self.condition.uses[self.condition.parameters[k]] or body.uses[result] > 1:
            return None
        counters = [body.parameters[j] for j in self.counters if self.first[j].const == 0]

        target, place, item = body.operands(result, 3, "FlexTensorListSetItem")
        if target == array and body.uses[array] == 1 and (place in counters or body.is_all(place, 0)):
            may_grow = bool(body.program.producers[result].attributes["resize_if_index_out_of_bounds"])
            return _RowWrite(item, has_axis=False, is_counted=place in counters, may_grow=may_grow)

        # The converter turns a list of fixed shape into a tensor, which it cuts around the place and joins again.
        before, row, after = body.operands(result, 3, "CONCATENATION")
        first, origin, sizes = body.operands(before, 3, "SLICE")
        second, start, rest = body.operands(after, 3, "SLICE")
        place = body.leading(sizes, -1)
        is_cut = first == second == array and body.is_all(origin, 0) and body.is_all(rest, -1)
        is_private = body.uses[array] == 2 and body.uses[before] == body.uses[after] == 1
        if is_cut and is_private and place in counters and body.is_successor(body.leading(start, 0), place):
            return _RowWrite(row, has_axis=True, is_counted=True) if self._is_one_row(row) else None

        # With one row, nothing of the old tensor is left.
        is_replaced = not body.uses[array] and body.node(result, "RESHAPE", "EXPAND_DIMS") is not None
        if is_replaced and self._is_one_row(result) and self.first[k].known_shape == self._declared(result):
            return _RowWrite(result, has_axis=True, is_counted=False)
        return None

    def _is_one_row(self, name: str) -> bool:
        return self._declared(name)[:1] == (1,)

    def _declared(self, name: str) -> tuple[int | str | None, ...]:
        return self.body.program.declared[name].shape or ()

    def _filled(self, array: Tensor, rows: Tensor, write: _RowWrite) -> Tensor:
        """The array once the loop has written these rows."""
        if self.trips is not None and self.trips.items is not None:
            rows = rows.assume([self.trips.items.item(), *rows.shape[1:]])
        if write.is_counted and rows.shape[0] == array.shape[0]:
            return rows
        has_run = isinstance(rows.shape[0], int) and rows.shape[0] > 0
        if not write.is_counted and has_run and array.shape[0] == 1:
            return rows[-1:]
        array = with_elements_like(array, rows.dims(1))
        if not write.is_counted:
            return concat([concat([array[:1], rows])[-1:], array[1:]])
        if write.may_grow:
            return concat([rows, array[rows.dim(0) :]])
        rows = checked(rows, rows.dim(0) <= array.dim(0), "the loop writes past the end of its array")
        return concat([rows, array[rows.dim(0) :]]).assume([array.shape[0], *rows.shape[1:]])


def with_elements_like(array: Tensor, sizes: Tensor) -> Tensor:
    """A list whose elements have these sizes. Until something is written to it, those that it does not know are 0."""
    if sizes.items is not None and tuple(sizes.items) == array.shape[1:]:
        return array
    if array.shape[1:] == (0,):  # not even their rank is known
        return zeros([array.dim(0), sizes], array.dtype)
    present = array.dims(1)
    array = checked(array, present.eq(sizes) | present.eq(0), "a list's elements must all have the same shape")
    amounts = concat([zeros(array.rank + 1, np.int64), op.Max(sizes - present, 0)])
    return op.Pad(array, amounts).assume(vector(array.dim(0), sizes).items)


def _only_row(x: Tensor) -> Tensor:
    node = x.value.producer()
    if node is not None and node.op_type in ("Reshape", "Unsqueeze") and node.inputs[0] is not None:
        source = Tensor(node.inputs[0], x.builder)
        if source.known_shape == x.shape[1:]:
            return source
    return x.squeeze(0)
