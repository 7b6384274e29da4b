"""Turns subgraphs into programs for the driver.

A program is pure, whereas TFLite's operators read and write resources (variables, tables, the states of recurrent
layers) in the order of the file. So each write makes a new tensor, which later reads refer to. A branch or loop takes
the resources that it uses as further inputs, and gives those that it writes as further outputs.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from graphport.errors import GraphportError, InvalidModel, Unsupported
from graphport.importer.limits import DEEPEST, most_steps
from graphport.importer.program import Program, Stored
from graphport.importer.tflite.attributes import describe
from graphport.importer.tflite.driver import Operation, Slot
from graphport.importer.tflite.file import DTYPES, File, element_count, numbered
from graphport.ir import Port
from graphport.ir.values import SMALL, is_float
from graphport.schemas.tflite import tables
from graphport.schemas.tflite.options import OPTIONS

NODELESS_OPS = frozenset({"VAR_HANDLE", "HASHTABLE", "CALL_ONCE"})

_READS = ("READ_VARIABLE", "HASHTABLE_FIND", "HASHTABLE_SIZE")
_WRITES = ("ASSIGN_VARIABLE", "HASHTABLE_IMPORT")
_SHARED_FROM = 1 << 16  # bytes; the converter also stores smaller weights once if they happen to be equal
_MOST_STATE = 1 << 26  # elements of a recurrent layer's state, which the file only declares
_TRACES = 3  # how often a loop's body may be imported before its shapes settle

# The inputs that an operator overwrites. Its rule returns their new values after its outputs.
_STATE_INPUTS = {
    "RNN": (4,),
    "UNIDIRECTIONAL_SEQUENCE_RNN": (4,),
    "BIDIRECTIONAL_SEQUENCE_RNN": (4, 8),
    "SVDF": (4,),
    "LSTM": (18, 19),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (18, 19),
    "BIDIRECTIONAL_SEQUENCE_LSTM": (35, 36, 37, 38),
    "_BASIC_LSTM": (1, 4),
}


@dataclass(eq=False)
class Resource:
    name: str
    slot: Slot | None = None  # what it holds, once an operator has shown that
    is_table: bool = False
    starts_at_zero: bool = False


class Translator:
    """What the subgraphs of one import share."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.resources: dict[Hashable, Resource] = {}
        self.stored: dict[Hashable, Stored] = {}
        self.most_steps = most_steps(sum(len(subgraph.operators) for subgraph in file.model.subgraphs))
        self._done: dict[Hashable, Body] = {}
        self._open: list[int] = []

    def body(self, index: int, handles: Sequence[Resource | None] = ()) -> Body:
        """A subgraph, whose inputs are tensors except where `handles` has a resource."""
        key = (index, tuple(handles) if any(handles) else ())
        if key not in self._done:
            if index in self._open:
                raise InvalidModel(f"subgraph {index} calls itself")
            if len(self._open) > DEEPEST or len(self._done) > 8 * len(self.file.model.subgraphs):
                raise Unsupported("its subgraphs are nested too deeply")
            self._open.append(index)
            try:
                self._done[key] = Body(self, index, handles)
            finally:
                self._open.pop()
        return self._done[key]


@dataclass
class _Step:
    """An operator on its way to becoming a node."""

    op: str
    inputs: list[Slot | None]
    outputs: list[Slot]
    attributes: dict[str, object] = field(default_factory=dict)


class Body:
    """One subgraph's nodes, and what they do to resources."""

    def __init__(self, translator: Translator, index: int, handles: Sequence[Resource | None]) -> None:
        self.translator = translator
        self.file = translator.file
        self.index = index
        self.subgraph = self.file.subgraph(index)
        self.nodes: list[Operation] = []
        self.stored: dict[str, Stored] = {}
        self.handles = {number: handle for number, handle in zip(self.subgraph.inputs, handles) if handle}
        self.before: dict[Resource, Slot] = {}  # what each resource that is used holds on entry
        self.after: dict[Resource, Slot] = {}  # what those that are written hold on leaving
        self.initializers: list[Body] = []  # the subgraphs that are called once, to set resources up
        self.steps = 0  # the work of importing it, with all that it calls

        self._names: set[str] = set()
        self._node_names: set[str] = set()
        self._ports = {*self.subgraph.inputs, *self.subgraph.outputs}
        self._computed = {*self.subgraph.inputs, *(n for operator in self.subgraph.operators for n in operator.outputs)}
        self.slots = [self._slot(number, tensor) for number, tensor in enumerate(self.subgraph.tensors)]
        for operator in self.subgraph.operators:
            self._add(operator)
        self.inputs = [self.slot(number) for number in self.subgraph.inputs if number not in self.handles]
        self.outputs = [self.read(number) for number in self.subgraph.outputs if number not in self.handles]

    def program(self, inputs: Mapping[str, Slot], outputs: Mapping[str, Slot]) -> Program:
        slots = [*self.slots, *self.before.values(), *(slot for node in self.nodes for slot in node.results)]
        return Program(
            inputs={key: slot.name for key, slot in inputs.items()},
            outputs={key: slot.name for key, slot in outputs.items()},
            nodes=self.nodes,
            stored=self.stored,
            declared={slot.name: Port(slot.name, slot.dtype, slot.shape) for slot in slots},
        )

    def inner_program(self, used: Iterable[Resource], written: Iterable[Resource]) -> Program:
        """As a branch or a loop's part, which takes and gives the contents of these resources too."""
        inputs = [*self.inputs, *map(self.on_entry, used)]
        outputs = [*self.outputs, *map(self.contents, written)]
        return self.program(_by_position(inputs), _by_position(outputs))

    # Tensors

    def slot(self, number: int) -> Slot:
        return numbered(self.slots, number, "tensor")

    def read(self, number: int) -> Slot:
        """What an operator gets for this tensor now."""
        slot = self.slot(number)
        tensor = self.subgraph.tensors[number]
        if number in self.handles:
            return self.contents(self.handles[number])
        if number in self._computed:
            return slot
        if tensor.is_variable:
            return self.contents(self._state(number))
        if slot.name not in self.stored:
            self.stored[slot.name] = self._constant(slot, tensor)
        return slot

    def new_slot(self, stem: str, like: Slot | None) -> Slot:
        name = unique_name(stem, self._names)
        return Slot(name) if like is None else Slot(name, like.dtype, like.shape, like.quantization)

    def _slot(self, number: int, tensor: tables.Tensor) -> Slot:
        name = unique_name(tensor.name or f"tensor_{number}", self._names)
        shape = self.file.shape(tensor, is_port=number in self._ports)
        return Slot(name, DTYPES.get(tensor.type), shape, self.file.quantization(tensor, self.subgraph))

    def _constant(self, slot: Slot, tensor: tables.Tensor) -> Stored:
        key: tuple[Hashable, ...] = (tensor.buffer, tensor.type, tuple(tensor.shape))
        if tensor.sparsity is not None or self.file.buffer(tensor.buffer).size < _SHARED_FROM:
            key = (*key, slot.name)
        if key not in self.translator.stored:
            array = self.file.array(tensor)
            is_real = is_float(array.dtype) or slot.quantization is not None
            is_scalar = array.size <= 1 and array.ndim != 1
            is_weight = (is_real and not is_scalar) or (array.size > SMALL and array.dtype != object)
            self.translator.stored[key] = Stored(slot.name, array, is_weight)
        return self.translator.stored[key]

    # Resources

    def on_entry(self, resource: Resource) -> Slot:
        if resource not in self.before:
            self.before[resource] = self.new_slot(f"{resource.name}/before", resource.slot)
        return self.before[resource]

    def contents(self, resource: Resource) -> Slot:
        return self.after.get(resource) or self.on_entry(resource)

    def initial_contents(self) -> dict[Resource, Slot]:
        """Add a call of the initializer for each resource that it sets up, so that only those in use matter."""
        initial = {}
        for initializer in dict.fromkeys(self.initializers):
            whole = initializer.program({}, {})
            for resource, written in initializer.after.items():
                initial[resource] = slot = self.new_slot(f"{resource.name}/initial", resource.slot)
                part = replace(whole, outputs={"0": written.name})
                self.add_node(slot.name, "_CALL", [], [slot], {"decomposition": part})
        return initial

    def _write(self, resource: Resource) -> Slot:
        self.after[resource] = self.new_slot(f"{resource.name}/written", resource.slot)
        return self.after[resource]

    def _state(self, number: int) -> Resource:
        slot = self.slot(number)
        if element_count(self.subgraph.tensors[number]) > _MOST_STATE or slot.dtype in (None, np.dtype(object)):
            raise Unsupported(f"the state {slot.name!r} is too large, or does not hold numbers")
        fixed = Slot(slot.name, slot.dtype, tuple(self.subgraph.tensors[number].shape), slot.quantization)
        return self.translator.resources.setdefault((self.index, number), Resource("state", fixed, starts_at_zero=True))

    def _handle(self, op: str, options: Mapping[str, object]) -> Resource:
        if op == "HASHTABLE":
            return self.translator.resources.setdefault(options["table_id"], Resource("table", is_table=True))
        key = (options["container"], options["shared_name"])
        return self.translator.resources.setdefault(key, Resource(str(options["shared_name"]) or "variable"))

    def _resource_at(self, operator: tables.Operator) -> Resource:
        if not operator.inputs or operator.inputs[0] not in self.handles:
            raise Unsupported("which variable or table it uses is decided only as the model runs")
        return self.handles[operator.inputs[0]]

    # Operators

    def _add(self, operator: tables.Operator) -> None:
        code = self.file.code(operator)
        step = _Step(code.name, [], [self.slot(number) for number in operator.outputs])
        stem = _stem(step.outputs[0]) if step.outputs else code.name
        defaults: Mapping[str, object] = {}
        error = None
        try:
            step.op, step.attributes, defaults = describe(operator, code, self.file)
            if not self._connect(step, operator):
                return
        except GraphportError as refusal:
            touches_resources = _subgraph_options(code.name) or not self.handles.keys().isdisjoint(operator.inputs)
            if touches_resources or not step.outputs:  # its effect may matter, whether or not its outputs do
                raise refusal.at(step.op, stem) from None
            error = refusal
        if not step.outputs:
            step.outputs = [self.new_slot(stem, None)]
        self.steps += 1
        self.add_node(stem, step.op, step.inputs, step.outputs, step.attributes, defaults, error)

    def add_node(
        self,
        stem: str,
        op: str,
        inputs: Sequence[Slot | None],
        outputs: Sequence[Slot],
        attributes: Mapping[str, object],
        defaults: Mapping[str, object] | None = None,
        error: GraphportError | None = None,
    ) -> None:
        node = Operation(
            name=unique_name(stem, self._node_names),
            op=op,
            inputs=[None if slot is None else slot.name for slot in inputs],
            outputs=[slot.name for slot in outputs],
            attributes=attributes,
            defaults=defaults or {},
            error=error,
            operands=inputs,
            results=outputs,
        )
        self.nodes.append(node)

    def _connect(self, step: _Step, operator: tables.Operator) -> bool:
        """Give the step its inputs, and the outputs that it has beyond the file's. Say whether it needs a node."""
        if step.op in ("VAR_HANDLE", "HASHTABLE"):
            self.handles.update(dict.fromkeys(operator.outputs, self._handle(step.op, step.attributes)))
            return False
        if step.op == "CALL_ONCE":
            self.initializers.append(self.translator.body(operator.options(step.op)["init_subgraph_index"]))
            return False
        if step.op in _WRITES:
            resource = self._resource_at(operator)
            step.inputs = [self.read(number) for number in operator.inputs[1:]]
            if not resource.is_table and step.inputs:
                resource.slot = resource.slot or step.inputs[0]
            step.outputs = [self._write(resource)]
            return True
        if step.op == "READ_VARIABLE" and step.outputs:
            resource = self._resource_at(operator)
            resource.slot = resource.slot or step.outputs[0]
        if _subgraph_options(step.op):
            self._connect_subgraphs(step, operator)
            return True
        if step.op not in _READS and any(number in self.handles for number in operator.inputs):
            raise Unsupported("graphport does not know what it does to the variable or table that it is given")
        step.inputs = [None if number == tables.ABSENT else self.read(number) for number in operator.inputs]
        for position in _STATE_INPUTS.get(step.op, ()):
            number = numbered(operator.inputs, position, "input")
            is_state = numbered(self.subgraph.tensors, number, "tensor").is_variable and number not in self._computed
            step.outputs.append(self._write(self._state(number)) if is_state else self.new_slot("state", None))
        return True

    def _connect_subgraphs(self, step: _Step, operator: tables.Operator) -> None:
        """Replace each option `NAME_subgraph_index` with a program called `NAME`, and the same for several."""
        is_loop = step.op.endswith("WHILE")
        has_selector = step.op in ("IF", "STABLEHLO_CASE")
        handles = [self.handles.get(number) for number in operator.inputs[has_selector:]]
        bodies: dict[str, list[Body]] = {}
        for option in _subgraph_options(step.op):
            indices = np.atleast_1d(step.attributes.pop(option)).tolist()  # type: ignore[call-overload]
            bodies[option] = [self.translator.body(index, handles) for index in indices]
        callees = [body for group in bodies.values() for body in group]
        self._count(callees, _TRACES if is_loop else 1)
        if is_loop and bodies["cond_subgraph_index"][0].after:
            raise Unsupported("its condition changes a variable")

        written = dict.fromkeys(resource for body in callees for resource in body.after)
        used = written | dict.fromkeys(resource for body in callees for resource in body.before)
        for option, group in bodies.items():
            gives = () if option == "cond_subgraph_index" else written
            programs = [body.inner_program(used, gives) for body in group]
            name, _, suffix = option.partition("_subgraph_")
            step.attributes[name] = programs[0] if suffix == "index" else programs

        step.inputs = [self.read(number) for number in operator.inputs if number not in self.handles]
        step.inputs += map(self.contents, used)
        for position, number in enumerate(operator.outputs):
            given = {body.handle_of_output(position) for body in callees[is_loop:]}
            if is_loop:
                given.add(numbered(handles, position, "input"))
            if len(given) > 1:
                raise Unsupported("which variable or table it gives is decided only as the model runs")
            if handle := next(iter(given), None):
                self.handles[number] = handle
        step.outputs = [self.slot(number) for number in operator.outputs if number not in self.handles]
        step.outputs += map(self._write, written)

    def handle_of_output(self, position: int) -> Resource | None:
        return self.handles.get(numbered(self.subgraph.outputs, position, "output"))

    def _count(self, callees: Sequence[Body], times: int) -> None:
        self.steps += times * sum(body.steps + 1 for body in callees)
        if self.steps > self.translator.most_steps:
            raise Unsupported(f"its subgraphs expand to more than {self.translator.most_steps:,} operators")


def _subgraph_options(op: str) -> list[str]:
    """The options of a builtin that hold the numbers of subgraphs."""
    names = OPTIONS[op].record.defaults if op in OPTIONS else {}
    return [name for name in names if name.endswith(("_subgraph_index", "_subgraph_indices"))]


def _stem(slot: Slot) -> str:
    """The converter names a tensor after all the nodes that it fused, with semicolons between them."""
    return slot.name.partition(";")[0] or slot.name


def _by_position(slots: Sequence[Slot]) -> dict[str, Slot]:
    return {str(position): slot for position, slot in enumerate(slots)}


def unique_name(stem: str, taken: set[str]) -> str:
    """A new name, which is then taken."""
    name = stem
    while name in taken:
        name = f"{name}_{len(taken)}"
    taken.add(name)
    return name
