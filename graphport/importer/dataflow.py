"""Imports a `Program`: picks the part that the user asked for, and runs its nodes through a table of rules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar

from graphport import progress
from graphport.errors import InvalidInput, InvalidModel, Unsupported
from graphport.importer.driver import Driver, Failed, Value, as_tensors, distinct_from, pass_on_failure
from graphport.importer.limits import DEEPEST
from graphport.importer.program import Input, Node, Program, Stored
from graphport.importer.selection import Selection
from graphport.ir import Array, Graph, GraphBuilder, Port, Tensor, constant, values
from graphport.ir.builder import give_default
from graphport.ir.names import resolve
from graphport.ir.prune import prune
from graphport.ir.rules import Rule, RuleTable
from graphport.passes.extract import fix_shape


class DataflowDriver(Driver):
    """A format subclasses this to name its rules, and overrides `apply`, `wrap` and `unwrap` for its conventions.

    Besides attributes, a rule may name the keywords `op_name`, `node` and `driver`.
    """

    rules: ClassVar[RuleTable]

    def __init__(self) -> None:
        super().__init__(GraphBuilder())
        self._stored: dict[Stored, Tensor] = {}
        self._depth = 0

    def read(self, program: Program, selection: Selection) -> Graph:
        """The whole import. A driver serves for one."""
        outputs = _chosen(program, selection.outputs, program.outputs)
        inputs = _chosen(program, selection.inputs, program.inputs)
        if not outputs:
            raise InvalidModel("The model has no outputs")
        with self.builder:
            arguments = self._feed(program, inputs, selection)
            results = self.run(program, arguments, list(outputs.values()))
            self.raise_errors()
            tensors = {name: self._as_output(name, value) for name, value in zip(outputs, results)}
            tensors |= self.further_outputs()
        graph = self.builder.build(distinct_from(inputs, tensors))
        self._drop_idle_inputs(selection)
        return graph

    def run(self, program: Program, arguments: Mapping[str, Value], wanted: Sequence[str]) -> list[Value]:
        """Add what computes the `wanted` tensors. What was refused comes back `Failed`."""
        if self._depth > DEEPEST:
            raise Unsupported(f"models, branches or loops are nested more than {DEEPEST} deep")
        known = dict(arguments)
        nodes = program.schedule([*program.effects, *wanted], known)
        steps = nodes if self._depth else progress.track(nodes, "Importing")
        self._depth += 1
        try:
            for node in steps:
                for name, value in zip(node.outputs, self._step(program, node, known)):
                    known.setdefault(name, value)
        finally:
            self._depth -= 1
        return [self._lookup(program, name, known) for name in wanted]

    def call(self, program: Program, *arguments: Value) -> list[Value]:
        """The outputs of an inner program, for a rule that fails if any of them does."""
        if len(arguments) != len(program.inputs):
            raise InvalidModel(f"it passes {len(arguments)} values to a graph that takes {len(program.inputs)}")
        results = self.run(program, dict(zip(program.inputs.values(), arguments)), list(program.outputs.values()))
        pass_on_failure(results)
        return results

    def call_for_tensors(self, program: Program, *arguments: Value) -> list[Tensor]:
        return as_tensors(self.call(program, *arguments))

    def tensor(self, stored: Stored) -> Tensor:
        if not stored.is_weight:
            return constant(stored.array)
        if stored not in self._stored:
            self._stored[stored] = self.weight(stored.name, stored.array, stored.trainable)
        return self._stored[stored]

    # What a format may override

    def rule_for(self, node: Node) -> Rule:
        if node.op not in self.rules:
            raise self.unknown(node.op, node.name)
        return self.rules[node.op]

    def apply(self, node: Node, rule: Rule, inputs: list[Value], keywords: dict[str, object]) -> list[Value]:
        """A value for each of the node's outputs. None stands for one that cannot be computed."""
        return self.invoke(rule, inputs, keywords)

    def wrap(self, program: Program, name: str, tensor: Tensor) -> Value:
        """The value for a tensor that is fed or stored."""
        return tensor

    def as_output(self, value: Value) -> Value:
        """The tensor that users get for a value."""
        return self.unwrap(value, Tensor)

    def further_outputs(self) -> dict[str, Tensor]:
        """Those that the program does not list, such as the new state of its variables."""
        return {}

    # Nodes

    def _step(self, program: Program, node: Node, known: Mapping[str, Value]) -> list[Value]:
        try:
            with self.importing(node.op, node.name):
                results = self._results(program, node, known)
        except Failed as failure:
            return [failure] * len(node.outputs)
        for name, result in zip(node.outputs, results):
            if isinstance(result, Tensor):
                self.builder.name(result, name, node.name)
        return results

    def _results(self, program: Program, node: Node, known: Mapping[str, Value]) -> list[Value]:
        if node.error is not None:
            raise node.error
        rule = self.rule_for(node)
        rule.refuse_unread({**node.attributes, **node.keyword_inputs}, node.defaults)
        inputs = [self._lookup(program, given, known) for given in node.inputs]
        named_inputs = {key: self._lookup(program, given, known) for key, given in node.keyword_inputs.items()}
        pass_on_failure([*inputs, *named_inputs.values()])

        offered = {"op_name": node.op, "node": node, "driver": self}
        keywords = rule.select({**node.defaults, **node.attributes, **named_inputs})
        keywords |= {key: value for key, value in offered.items() if key in rule.keywords}
        return self.apply(node, rule, inputs, keywords)

    def _lookup(self, program: Program, given: Input, known: Mapping[str, Value]) -> Value:
        if given is None:
            return None
        if isinstance(given, list):
            return [self._lookup(program, item, known) for item in given]
        if known.get(given) is not None:
            return known[given]
        if given in program.stored:
            return self.wrap(program, given, self.tensor(program.stored[given]))
        if given in program.inputs.values():
            return self.fail(InvalidInput(f"The outputs also depend on {given!r}; add that to --inputs"))
        if producer := program.producers.get(given):
            message = f"its output {given!r} is in use, and graphport cannot compute that one"
            return self.fail(Unsupported(message, op=producer.op, node=producer.name))
        return self.fail(InvalidModel(f"The tensor {given!r} is read, but nothing computes it"))

    # Inputs and outputs

    def _feed(self, program: Program, inputs: Mapping[str, str], selection: Selection) -> dict[str, Value]:
        shapes = {resolve(name, inputs, "input"): sizes for name, sizes in selection.shapes.items()}
        arguments = {}
        for name, source in inputs.items():
            port = program.declared.get(source) or self._inferred(program, source)
            if port.dtype is None:
                raise Unsupported(f"{name!r} cannot be an input, since it is not a tensor")
            tensor = self.builder.input(name, port.dtype, port.shape)
            if name in shapes:
                fix_shape(tensor.value, shapes[name])
            arguments[source] = self.wrap(program, source, tensor)
        return arguments

    def _inferred(self, program: Program, name: str) -> Port:
        """The type of an inner tensor that the file does not declare, from importing what computes it."""
        if name in program.inputs.values():
            raise InvalidModel(f"The input {name!r} has no type")
        return self.fresh().read(program, Selection(outputs=[name])).outputs[0]

    def fresh(self) -> DataflowDriver:
        """Another driver like this one. A subclass whose constructor takes arguments overrides this."""
        return type(self)()

    def _as_output(self, name: str, value: Value) -> Tensor:
        tensor = self.as_output(value)
        if not isinstance(tensor, Tensor):
            raise Unsupported(f"{name!r} is a {type(value).__name__}, which cannot be an output")
        return tensor

    def _drop_idle_inputs(self, selection: Selection) -> None:
        """Choosing outputs drops the inputs that they do not need."""
        if selection.outputs is not None and selection.inputs is None:
            main = self.builder.model.graph
            used = [value for value in main.inputs if values.is_used(value)]
            main.inputs.clear()
            main.inputs.extend(used)
            prune(main)


def input_with_default(builder: GraphBuilder, name: str, default: Array) -> Tensor:
    """An input that need not be fed, such as a model's state."""
    fed = builder.input(name, default.dtype, default.shape)
    give_default(fed, default)
    return fed


def _chosen(program: Program, typed: Sequence[str] | None, ports: Mapping[str, str]) -> dict[str, str]:
    """Tensors by the names that the graph will give them. Users may name ports, or any tensor."""
    if typed is None:
        return dict(ports)
    tensors = {name: name for name in (*program.inputs.values(), *program.producers)} | dict(ports)
    names = [resolve(name, tensors) for name in typed]
    return {name: tensors[name] for name in names}
