"""While, as a Loop in the form that one would write by hand.

Counters become the iteration number and their limits the trip count. What the body hands on unchanged stays outside.
A list that gets one element in each iteration becomes a scan output, and most other lists a log of their writes
(see `list_logs`). The rest is carried.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.driver import expect
from graphport.importer.tensorflow.branches import apply_writes, as_tensor, like, parts_of, truth, with_parts
from graphport.importer.tensorflow.counting import Counting
from graphport.importer.tensorflow.driver import STRUCTURES, Importer
from graphport.importer.tensorflow.list_logs import History, Log, LoggedList, difference
from graphport.importer.tensorflow.lists import Flow, ListWasRead, TensorList, padded
from graphport.importer.tensorflow.program import WHILES, Attributes, Node
from graphport.importer.tensorflow.values import Composite, Failed, Resource, Value, resolved
from graphport.ir import Tensor, concat, constant, dims, loop, op, where, zeros_like
from graphport.ir.builder import placeholder
from graphport.maths.axes import dimension
from graphport.maths.signs import assume_never_negative
from graphport.schemas.tensorflow.opdefs import find_op


@STRUCTURES.on(*WHILES)
def import_loop(
    importer: Importer, node: Node, inputs: Mapping[int, Value], wanted: frozenset[int]
) -> dict[int, Value]:
    return _Loop(importer, node, inputs, wanted).build()


class _Retrace(Exception):
    """The body turned out to need other loop variables than it was given."""


@dataclass(frozen=True)
class _HistoryOf:
    """The key of the variable that goes with a logged list."""

    key: Hashable


class _Scanned(NamedTuple):
    """A list that gets one element in each iteration."""

    made: TensorList  # what the body made of it
    appends: bool  # or else it writes at the iteration's number


class _Overwritten(NamedTuple):
    """A list of which each iteration writes the same element."""

    place: Tensor
    twin: Hashable  # the carried variable that equals that element


class _Loop:
    """Loop variables are keyed by their number, or by the resource whose contents they are."""

    def __init__(self, importer: Importer, node: Node, inputs: Mapping[int, Value], wanted: frozenset[int]) -> None:
        self.importer = importer
        self.node = node
        self.condition, self.body = node.callees
        self.fixed = {
            k: _ready_to_read(value)
            for k, value in inputs.items()
            if k in self.body.unchanged or isinstance(value, Resource | Flow)
        }
        changing = {k: resolved(value) for k, value in inputs.items() if k not in self.fixed}
        self.initial = {**self.fixed, **changing}
        counting = Counting(importer, node, self.fixed, changing)
        self.counters = counting.counters
        self.trips = counting.trips
        self.tests = counting.tests
        self.entered = self._test(self.initial)

        self.carried: dict[Hashable, Value] = {}
        self.collected: dict[Hashable, TensorList] = {}
        self.logs: dict[Hashable, Log] = {}
        for k, value in changing.items():
            if k not in self.counters or (self.tests and k in wanted):
                self._add_variable(k, value)
        self.mark = 0  # where the nodes of the body begin in `builder.added`
        self.revised: dict[Hashable, Value] = {}  # the variables to change, each with an example of what it becomes
        self.first_inner_dim = 0  # dimensions that inference names are numbered in the order of their making
        # How each collected list was written in the last trace
        self.scanned: dict[Hashable, _Scanned] = {}
        self.logged: dict[Hashable, LoggedList] = {}  # what the body made of each list that has a log
        self.histories: dict[Hashable, int] = {}  # the logs to change, each with the number of writes to carry
        self.overwritten: dict[Hashable, _Overwritten] = {}

    def build(self) -> dict[int, Value]:
        ran = self._ran().const
        if ran is not None and not ran:
            return self.initial
        errors = dict(self.importer.errors)
        while True:
            state = [part for value in self.carried.values() for part in parts_of(value)]
            trips = None if self.trips is None else self.trips.astype(np.int64)
            self.mark = len(self.importer.builder.added)
            self.first_inner_dim = int(dims.fresh()[1:])
            try:
                outputs = loop(self._trace, state, trips=trips, condition=self.entered)
                break
            except ListWasRead as read:
                if not isinstance(read.key, tuple) or read.key[0] is not self:
                    raise
                key = read.key[1]
                self.revised = {key: self.logs[key].first if key in self.logs else self.collected[key]}
                self.histories = {}
            except Failed as failure:
                # The first iteration's shapes may not fit a branch that only later iterations take.
                self.importer.discard_since(self.mark)
                if not isinstance(failure.error, InvalidModel) or not self._forget_sizes():
                    raise
                self.importer.errors = dict(errors)
                continue
            except _Retrace:
                pass
            self.importer.discard_since(self.mark)
            self._revise()
        return apply_writes(self._results(iter(outputs)))

    # Before the loop

    def _test(self, variables: Mapping[int, Value]) -> Tensor | None:
        if not self.tests:
            return None
        terms = self.importer.call(self.condition, variables, self.tests)
        return reduce(op.And, (truth(as_tensor(term)) for term in terms))

    def _add_variable(self, key: Hashable, value: Value) -> None:
        if isinstance(value, TensorList):
            self.collected[key] = value
        else:
            self.carried[key] = value

    def _forget_sizes(self) -> bool:
        """Keep of each variable's shape only what TensorFlow says all iterations share; tell if that is less."""
        opdef = find_op(self.node.op)
        proto = self.node.proto
        declared = {}
        if proto and opdef:
            declared = dict(enumerate(Attributes(proto, opdef)["output_shapes"]))
        forgot = False
        for key, x in self.carried.items():
            if not isinstance(key, int) or not isinstance(x, Tensor) or not x.known_shape:
                continue
            shared = declared.get(key) or [None] * x.rank
            if any(size is None and isinstance(dim, int) for size, dim in zip(shared, x.shape)):
                kept = [None if size is None else dim for size, dim in zip(shared, x.shape)]
                vague = placeholder("", x.dtype, kept)
                self.importer.builder.add("", "Identity", [x.value], {}, [vague])
                self.carried[key] = Tensor(vague, self.importer.builder)
                forgot = True
        return forgot

    def _is_outer(self, dim: dims.Dim) -> bool:
        """Whether a dimension is known from outside the loop, and so the same in every iteration."""
        return all(int(number) < self.first_inner_dim for number in re.findall(r"\?(\d+)", str(dim)))

    # The body

    def _trace(self, iteration: Tensor, *state: Tensor) -> tuple[Tensor | None, list[Tensor], list[Tensor]]:
        self.importer.discard_since(self.mark)
        assume_never_negative(iteration)
        parts = iter(state)
        before: dict[Hashable, Value] = {key: with_parts(value, parts) for key, value in self.carried.items()}
        for key, first in self.collected.items():
            before[key] = TensorList(first.dtype, first.length, first.declared, probe=(self, key))
        for key, log in self.logs.items():
            before[key] = log.start_trace(_history(before, key), (self, key))
        for k, start in self.counters.items():
            steps = iteration.astype(start.dtype)
            before[k] = steps if start.const == 0 else steps + start

        with self.importer.store.branch() as written:
            arguments = self.fixed | apply_writes(before)
            results = self.importer.call(self.body, arguments, [self.body.results[k] for k in arguments])
            following = dict(zip(arguments, results))
            go_on = self._test(following)
        for k, handle in self.fixed.items():
            if isinstance(handle, Resource) and following[k] is not handle:
                raise Unsupported(f"it swaps the handle of {handle.name!r} for another as it runs")
        for value in written.values():
            if isinstance(value, Failed):
                raise value
        after = {key: resolved(value) for key, value in [*following.items(), *written.items()] if key not in self.fixed}

        self.logged = {}
        for key in self.logs:
            made = after[key]
            if not isinstance(made, LoggedList) or made.probe != (self, key):
                raise ListWasRead((self, key))
            self.logged[key] = made
            after[_HistoryOf(key)] = _history(before, key).after(made)

        self._review(iteration, before, after)
        carried = [part for key in self.carried for part in parts_of(like(after[key], before[key]))]
        scanned = [each.made.writes[0].item for each in self.scanned.values()]
        for logged in self.logged.values():
            scanned += logged.written()
        return go_on, carried, scanned

    def _review(self, iteration: Tensor, before: Mapping[Hashable, Value], after: Mapping[Hashable, Value]) -> None:
        """See how the body uses each variable, and ask for another trace if that is not as assumed."""
        self.revised = {key: value for key, value in after.items() if key not in before}
        self.scanned = {}
        self.overwritten = {}
        for key in self.collected:
            if not self._note_write(key, before, after):
                self.revised[key] = after[key]
        for key, first in self.carried.items():
            if isinstance(first, Composite):
                needed = expect(like(before[key], after[key]), Composite)
                if needed.form() != first.form():
                    self.revised[key] = needed
        self.histories = {}
        if self.logs and not self.revised:  # while other variables are unsettled, so are the elements' shapes
            self._review_logs(self._strides(iteration, before, after))
        if self.revised or self.histories:
            raise _Retrace

    def _review_logs(self, strides: Mapping[ir.Value, int | None]) -> None:
        main = self.importer.builder.model.graph
        inner = set(self.importer.builder.added[self.mark :])

        def stride(term: ir.Value) -> int | None:
            node = term.producer()
            is_outer = term.graph is main if node is None else node not in inner
            return 0 if is_outer else strides.get(term)

        for key, made in self.logged.items():
            if not made.writes:
                continue
            shape = self.logs[key].shape_for(made)
            count = self.logs[key].needed_history(made, stride)
            if shape is None or not all(map(self._is_outer, shape)) or count is None or made.was_popped:
                self.revised[key] = made
            elif count > len(made.history.indices):
                self.histories[key] = count

    def _strides(
        self, iteration: Tensor, before: Mapping[Hashable, Value], after: Mapping[Hashable, Value]
    ) -> dict[ir.Value, int | None]:
        """By how much each carried integer grows in an iteration."""
        strides: dict[ir.Value, int | None] = {iteration.value: 1}
        for key in self.carried:
            old = before[key]
            new = after[key]
            if isinstance(old, History) and isinstance(new, History):
                old = old.length
                new = new.length
            if isinstance(old, Tensor) and isinstance(new, Tensor) and old.dtype.kind == "i" and old.known_shape == ():
                strides[old.value] = difference(new, old)
        return strides

    def _note_write(self, key: Hashable, before: Mapping[Hashable, Value], after: Mapping[Hashable, Value]) -> bool:
        """Whether a list is written once, in a way that needs no carrying."""
        first = self.collected[key]
        made = after[key]
        if not isinstance(made, TensorList) or made.probe != (self, key) or len(made.writes) != 1:
            return False
        ((index, item),) = made.writes
        appends = made.appended
        if appends or any(start.const == 0 and index == before[k] for k, start in self.counters.items()):
            uniform = item.known_shape is not None and all(self._is_outer(dim) for dim in item.shape)
            if not uniform and self.importer.findings.has_ragged_lists:
                return False
            self.scanned[key] = _Scanned(replace(made, assumed_uniform=not uniform), appends)
            return first.is_blank or (first.sizes is None and first.element_shapes() == [item.known_shape])
        twin = next((k for k in self.carried if isinstance(after[k], Tensor) and after[k] == item), None)
        if index.const is None or twin is None or not first.is_blank or made.length != first.length:
            return False
        self.overwritten[key] = _Overwritten(index, twin)
        return True

    def _revise(self) -> None:
        """A list is collected if it can be, or else logged, or else carried."""
        for key, count in self.histories.items():
            self.carried[_HistoryOf(key)] = self.logs[key].history(count)
        for key, example in self.revised.items():
            if key in self.collected:
                self.logs[key] = Log(self.collected.pop(key))
                self.carried[_HistoryOf(key)] = self.logs[key].history()
            elif key in self.logs:
                del self.carried[_HistoryOf(key)]
                self.carried[key] = like(self.logs.pop(key).first, _plain(example))
            elif key in self.carried:
                self.carried[key] = like(self.carried[key], example)
            else:
                assert isinstance(key, Resource)
                self._add_variable(key, key.get())

    # After the loop

    def _results(self, outputs: Iterator[Tensor]) -> dict[Hashable, Value]:
        results: dict[Hashable, Value] = {key: with_parts(value, outputs) for key, value in self.carried.items()}
        for key, (made, appends) in self.scanned.items():
            whole = self._filled(self.collected[key], next(outputs), made, appends)
            results[key] = replace(whole, assumed_uniform=made.assumed_uniform or self.collected[key].assumed_uniform)
        for key, logged in self.logged.items():
            count = _history(results, key).length
            results[key] = self.logs[key].replayed(count, [next(outputs) for _ in logged.written()])
        for key, (index, twin) in self.overwritten.items():
            first = self.collected[key]
            item = expect(results[twin], Tensor)
            # If the loop never ran, TensorFlow makes zeros of a shape that it knows, and otherwise fails.
            ran = self._ran()
            if dims.is_static(item.known_shape) and ran.const is None:
                item = where(ran, item, zeros_like(item))
            results[key] = first.set(index, item)
        if not self.tests and self.trips is not None:
            count = op.Max(self.trips, 0)
            results |= {k: start + count.astype(start.dtype) for k, start in self.counters.items()}
        return {**self.fixed, **results}  # type: ignore[dict-item]

    def _filled(self, first: TensorList, rows: Tensor, made: TensorList, appends: bool) -> TensorList:
        """The list that `first` becomes, once the loop has written `rows` to it."""
        grows = made.length != first.length
        if first.length.const == 0:
            return TensorList.of(rows)
        if appends:
            head = padded(rows[:0], {0: first.length}) if first.is_blank else first.tensor()
            return TensorList.of(concat([head, rows]))
        size = dimension(first.length)
        counted = None if self.tests else self.trips
        if counted is not None and (counted == first.length or (size is not None and size == dimension(counted))):
            return TensorList.of(rows.assume([size, *rows.shape[1:]]), first.length)
        if not grows:
            fits = rows.dim(0) <= first.length.astype(np.int64)
            self.importer.require(fits, "a list's index must be less than its length")
        length = op.Max(first.length, rows.dim(0).astype(np.int32)) if grows else first.length
        if first.is_blank:
            return TensorList.of(padded(rows, {0: length}), length)
        return TensorList.of(concat([rows, first.tensor()[rows.dim(0) :]]), length)

    def _ran(self) -> Tensor:
        ran = constant(True) if self.trips is None else self.trips > 0
        return ran if self.entered is None else ran & self.entered


def _ready_to_read(value: Value) -> Value:
    """A list's pending writes are applied before the loop, or each iteration's read would apply them again."""
    if isinstance(value, TensorList) and value.writes and value.probe is None:
        return value.settled()
    return value


def _history(variables: Mapping[Hashable, Value], key: Hashable) -> History:
    return expect(variables[_HistoryOf(key)], History)


def _plain(elements: Value) -> Value:
    """Of a logged list, only what its writes show of the elements' shapes."""
    if isinstance(elements, LoggedList):
        return TensorList(elements.dtype, elements.length, writes=elements.writes)
    return elements
