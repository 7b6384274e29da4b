"""Gives a backward loop the values that the forward loop had in the same iteration.

The backward body is first built as if it could see into the forward body. Whatever it turns out to use is then
recorded by the forward loop, or computed again if it is the same in every iteration.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from graphport.errors import Unsupported
from graphport.ir import Tensor, constant, dims, op, values
from graphport.ir.prune import detach, prune
from graphport.ir.rewrite import inputs_of, repeat
from graphport.ir.tensor import builder_of

_MEASURES = ("SequenceLength", "Shape", "Size")


class Tape:
    """Adds recordings to a Loop node, in place."""

    def __init__(self, node: ir.Node) -> None:
        self.node = node
        self.builder = builder_of(())
        self.body: ir.Graph = node.attributes["body"].value
        # States that are only handed on, with the outer tensors that they equal.
        self._handed_on: dict[ir.Value, Tensor] = {}
        for state, result, first in zip(self.body.inputs[2:], self.body.outputs[1:], inputs_of(node)[2:]):
            if _original(result) is state:
                self._handed_on[state] = first
        self._changing = self._find_changing()
        unchanging = [value for value in values.values_in(self.body) if value not in self._changing]
        self._fixed_sizes = set[str]().union(*map(_size_names, [*values.reads(node), *unchanging]))
        self.count = self._stack(self.body.inputs[0]).dim(0)

    def is_stackable(self, value: ir.Value) -> bool:
        """Whether a value has the same shape in every iteration."""
        shape = values.shape_of(value)
        return shape is not None and self._fixed_sizes.issuperset(dims.names_in(shape))

    def supply(self, backward: ir.Graph) -> None:
        """Make good every use of a forward value in the body of a loop that runs the iterations in reverse."""
        inside = set(values.graphs_in(backward))
        self._changing = self._find_changing()  # rules have since added outputs to inner loops and dropouts

        def users(value: ir.Value) -> list[tuple[ir.Node, int]]:
            return [(user, slot) for user, slot in value.uses() if user.graph in inside]

        for value in list(values.values_in(self.body)):
            if value in self._changing:
                self._measure_in_forward(value, [user for user, _ in users(value)])
        prune(backward)
        used = [value for value in values.values_in(self.body) if users(value)]
        again, recorded = self._plan(used)
        tapes = {value: self._record(value) for value in recorded}
        with self.builder.within(backward):
            self.builder.seek(backward[0])
            i = self.count - 1 - Tensor(backward.inputs[0])
            found = {value: _read(tape, i, value) for value, tape in tapes.items()} | self._handed_on
            found |= {value: constant(values.known(value)) for value in self.body.initializers.values()}
            for node in again:
                operands = [None if value is None else found.get(value, Tensor(value)) for value in node.inputs]
                found.update(zip(node.outputs, repeat(node, operands, found)))
            for value in used:
                for user, slot in users(value):
                    user.replace_input_with(slot, self.builder.place(found[value].value))
        prune(backward)

    def _find_changing(self) -> set[ir.Value]:
        changing = set(self.body.inputs) - self._handed_on.keys()
        for child in self.body:
            if values.is_random(child) or not changing.isdisjoint(values.reads(child)):
                changing.update(value for value in child.outputs if value.const_value is None)
        return changing

    def _measure_in_forward(self, value: ir.Value, users: Sequence[ir.Node]) -> None:
        """Where only a value's size is needed, let that be what is recorded."""
        if _is_tensor(value) and any(user.op_type not in _MEASURES for user in users):
            return
        for user in [user for user in users if user.op_type in _MEASURES]:
            with self.builder.within(self.body):
                (size,) = repeat(user, [Tensor(value)])
                with self.builder.within(user.graph):  # type: ignore[arg-type]
                    self.builder.seek(user)
                    user.outputs[0].replace_all_uses_with(op.Identity(size).value, replace_graph_outputs=True)
            self._changing.add(size.value)

    def _plan(self, used: Iterable[ir.Value]) -> tuple[list[ir.Node], list[ir.Value]]:
        """The nodes to run again, and the values to record. A tape cannot hold sequences."""
        needed = set(used)
        again: list[ir.Node] = []
        for node in reversed(self.body):
            wanted = needed.intersection(node.outputs)
            if any(value not in self._changing or not _is_tensor(value) for value in wanted):
                again.append(node)
                needed.difference_update(node.outputs)
                needed.update(values.reads(node))
        recorded = [value for value in values.values_in(self.body) if value in needed and value in self._changing]
        if not all(map(_is_tensor, recorded)) or any(map(values.is_random, again)):
            raise Unsupported("its gradient needs the elements of a sequence as they were in each iteration")
        return again[::-1], recorded

    def _record(self, value: ir.Value) -> Tensor:
        return self._stack(value) if self.is_stackable(value) else self._collect(value)

    def _stack(self, value: ir.Value) -> Tensor:
        states = len(self.body.inputs) - 2
        for result, output in zip(self.body.outputs[1 + states :], self.node.outputs[states:]):
            if _original(result) is value:
                return Tensor(output)
        with self.builder.within(self.body):
            self.body.outputs.append(op.Identity(Tensor(value)).value)
        shape = values.shape_of(value)
        stacked_shape = None if shape is None else (dims.fresh(), *shape)
        return self._add_output(len(self.node.outputs), value.type, stacked_shape)

    def _collect(self, value: ir.Value) -> Tensor:
        """Append to a sequence, which becomes the loop's last state."""
        states = len(self.body.inputs) - 2
        with self.builder.within(self.node.graph):  # type: ignore[arg-type]
            self.builder.seek(self.node)
            empty = op.SequenceEmpty(dtype=value.dtype).value
        self.body.inputs.append(ir.Value(name=self.builder.new_name("tape"), type=empty.type))
        with self.builder.within(self.body):
            self.body.outputs.insert(1 + states, op.SequenceInsert(Tensor(self.body.inputs[-1]), Tensor(value)).value)
        self.node.resize_inputs(3 + states)
        self.node.replace_input_with(2 + states, empty)
        return self._add_output(states, empty.type, None)

    def _add_output(self, position: int, kind: ir.TypeProtocol | None, shape: dims.Shape | None) -> Tensor:
        """A node's outputs cannot be inserted, so a new node takes over the old one's, which others hold."""
        output = ir.Value(name=self.builder.new_name("tape"), type=kind)
        values.set_shape(output, shape)
        old = self.node
        graph = self.node.graph
        outputs = list(self.node.outputs)
        assert graph is not None
        uses = {use: value for value in outputs for use in value.uses()}
        for user, slot in uses:
            user.replace_input_with(slot, None)
        old.resize_outputs(0)
        outputs.insert(position, output)
        self.node = ir.Node("", "Loop", old.inputs, [old.attributes.pop("body")], outputs=outputs, name=old.name)
        graph.insert_before(old, self.node)
        detach(old)
        graph.remove(old)
        for (user, slot), value in uses.items():
            user.replace_input_with(slot, value)
        return Tensor(output)


def _read(tape: Tensor, i: Tensor, like: ir.Value) -> Tensor:
    item = op.Gather(tape, i) if _is_tensor(tape.value) else op.SequenceAt(tape, i)
    values.set_shape(item.value, values.shape_of(like))
    return item


def _original(value: ir.Value) -> ir.Value:
    node = value.producer()
    if node is None or node.op_type != "Identity":
        return value
    return node.inputs[0] or value


def _is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType)


def _size_names(value: ir.Value) -> set[str]:
    """The names in a tensor's shape, and among its elements if it is a vector of sizes."""
    if not _is_tensor(value):
        return set()
    names = dims.names_in(values.shape_of(value) or ())
    items = values.items(value)
    return names if items is None else names | dims.names_in(items.flat)
