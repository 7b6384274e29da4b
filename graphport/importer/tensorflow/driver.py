"""Runs TensorFlow functions on IR tensors: picks each node's rule, and checks it against the op's signature."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TypeVar, cast

from graphport import progress
from graphport.errors import InvalidModel, Unsupported
from graphport.importer.driver import Driver, Failed, Value, expect, pass_on_failure
from graphport.importer.tensorflow.gradients import gradient_override, overridden
from graphport.importer.tensorflow.liveness import Planner, Step
from graphport.importer.tensorflow.program import (
    IDENTITIES,
    WHILES,
    Attributes,
    Function,
    Node,
    Ref,
    recorded_shapes,
    tensor_name,
)
from graphport.importer.tensorflow.records import FeatureInputs
from graphport.importer.tensorflow.registry import find_rule
from graphport.importer.tensorflow.source import Source
from graphport.importer.tensorflow.values import Deferred, Reference, Resource, Store
from graphport.ir import GraphBuilder, Tensor, constant, dims
from graphport.ir.prune import detach
from graphport.ir.rules import Rule, RuleTable
from graphport.maths.checks import checked
from graphport.schemas.tensorflow.dtypes import VARIANT, dtype_name
from graphport.schemas.tensorflow.opdefs import OpDef, find_op

T = TypeVar("T")

# Ops that run other functions. Their rules take the importer, the node, its live inputs and its wanted outputs.
STRUCTURES = RuleTable()


@dataclass
class Findings:
    """What an import learns too late to act on. It then starts again, knowing this."""

    changed_variables: list[str] = field(default_factory=list)
    has_ragged_lists: bool = False
    reads_records: bool = False  # whether records that are parsed have other uses, and so must stay an input


class Importer(Driver):
    format = "tensorflow"

    def __init__(self, source: Source, builder: GraphBuilder, findings: Findings, keeps_checks: bool = True) -> None:
        super().__init__(builder)
        self.source = source
        self.findings = findings
        self.planner = Planner(keeps_checks)
        self.store = Store()
        self.feature_inputs = FeatureInputs(builder)
        # True, as computed by every check so far. Being state, it is carried out of branches and loops.
        self._verdict = Resource(self.store, "the checks")
        self._verdict.set(constant(True))
        self.node = Node("", "", [])  # the one being imported
        self.unfed: Callable[[Node], Value] = _refuse_unfed
        self.trusts_recorded_shapes = True
        self.is_loaded = False
        self.constant_bytes = 0
        self._steps_left = source.library.limit
        self._made: dict[Hashable, Value] = {}

    def run(
        self, function: Function, arguments: Mapping[int, Value], wanted: Sequence[Ref], effects: bool = True
    ) -> list[Value]:
        """Add what computes the `wanted` tensors, and the function's effects. What was refused comes back `Failed`."""
        values = {function.params[number]: value for number, value in arguments.items()}
        steps = self.planner.plan(function, wanted, effects).steps
        for step in steps if function.name else progress.track(steps, "Importing"):
            for number, value in self._step(step, values).items():
                values[step.node.name, number] = value
        for ref in wanted:
            if ref not in values:
                values[ref] = self.fail(InvalidModel(f"the tensor {tensor_name(ref)!r} does not exist"))
        return [values[ref] for ref in wanted]

    def call(
        self, function: Function, arguments: Mapping[int, Value], wanted: Sequence[Ref], effects: bool = True
    ) -> list[Value]:
        """As `run`, for a node that fails if any of the results does."""
        results = self.run(function, arguments, wanted, effects)
        pass_on_failure(results)
        return results

    def apply(self, op: str, *inputs: Value, **attrs: object) -> Tensor:
        """What the rule of another op makes of these inputs. Attributes that are left out take their defaults."""
        rule = find_rule(op)
        opdef = find_op(op)
        assert rule is not None and opdef is not None
        keywords = rule.select(opdef.defaults() | attrs) | self._offered(rule, op, frozenset({0}))
        (result,) = self.invoke(rule, inputs, keywords)
        return expect(result, Tensor)

    def require(self, ok: Tensor, cause: str) -> None:
        """Make the model fail unless all of `ok` is true. Unlike `checked`, this leaves the data's path alone."""
        verdict = expect(self._verdict.get(), Tensor)
        following = checked(verdict, ok, cause)
        if following != verdict:
            self._verdict.set(following)

    def after_checks(self, output: Tensor) -> Tensor:
        """An output of the model, made to wait for all that `require` was asked."""
        with self.builder.labeled("outputs"):
            return checked(output, expect(self._verdict.get(), Tensor), "an earlier check failed")

    def unwrap(self, value: Value, wanted: type) -> Value:
        if isinstance(value, Reference) and isinstance(value.resource, wanted):
            return value.resource
        return value.read() if isinstance(value, Deferred) else value

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What must exist only once, though a loop's body is imported again or a function is called twice."""
        if key not in self._made:
            self._made[key] = make()
        return cast(T, self._made[key])

    def discard_since(self, mark: int) -> None:
        """Forget an abandoned subgraph: the nodes added since `builder.added` had this length, and their names."""
        for node in self.builder.added[mark:]:
            detach(node)
            self.builder.node_names.taken.discard(node.name)
            self.builder.value_names.taken.difference_update(output.name for output in node.outputs)
        del self.builder.added[mark:]

    def finish_loading(self) -> None:
        """End the restoring and initializing. An error in that comes back only if a resource that it spoilt is read."""
        self.is_loaded = True
        self.errors.clear()
        self._verdict.set(constant(True))

    def _step(self, step: Step, values: Mapping[Ref, Value]) -> dict[int, Value]:
        node = step.node
        inputs = {position: values.get(node.inputs[position]) for position in step.inputs}
        outer = self.node
        self.node = node
        try:
            with self.importing(node.op, node.name.partition(":")[0]):
                outputs = self._outputs(step, inputs)
        except Failed as failure:
            if node.has_effects:
                _spoil(inputs, failure)
            return dict.fromkeys(step.outputs, failure)
        finally:
            self.node = outer
        self._describe(node, outputs)
        return outputs

    def _outputs(self, step: Step, inputs: dict[int, Value]) -> dict[int, Value]:
        node = step.node
        self._steps_left -= 1
        if node.error is not None:
            raise node.error
        for position, value in inputs.items():
            if value is None:
                missing = InvalidModel(f"its input {tensor_name(node.inputs[position])!r} does not exist")
                inputs[position] = self.fail(missing.at(node.op, node.name))
        if node.op in IDENTITIES:
            return inputs
        if node.op in STRUCTURES:
            return self._apply_structure(step, inputs)
        if find_rule(node.op) is None or find_op(node.op) is None:
            raise self.unknown(node.op, node.name)
        pass_on_failure(inputs.values())
        return self._apply_rule(step, list(inputs.values()))

    def _apply_structure(self, step: Step, inputs: dict[int, Value]) -> dict[int, Value]:
        try:
            pass_on_failure(inputs.values())
            if self._steps_left < 0:
                raise Unsupported("its loops are nested so deeply that their shapes do not settle in reasonable time")
            outputs: dict[int, Value] = STRUCTURES[step.node.op](self, step.node, inputs, step.outputs)
            return outputs
        except Failed as failure:
            self._look_for_unknown_ops(step, failure)
            raise

    def _look_for_unknown_ops(self, step: Step, failure: Failed) -> None:
        """The node cannot be imported, but whatever else its functions lack belongs in the same report."""
        live = step.inputs if step.node.op in WHILES else step.outputs
        for callee in step.node.callees:
            wanted = [ref for k, ref in enumerate(callee.results) if k in live or len(callee.results) == 1]
            with self.store.branch():
                self.run(callee, dict.fromkeys(range(len(callee.params)), failure), wanted)

    def _apply_rule(self, step: Step, inputs: list[Value]) -> dict[int, Value]:
        node = step.node
        opdef = find_op(node.op)
        assert opdef is not None
        attrs = Attributes(node.stored, opdef)
        arguments = _by_argument(opdef, attrs, inputs)
        is_variant = any(attrs[name] is VARIANT for name in ("T", "element_dtype") if name in opdef.attrs)
        rule = find_rule(node.op, is_variant)
        assert rule is not None
        _refuse_unread(rule, node, attrs)
        keywords = {name: attrs[name] for name in opdef.attrs if rule.reads(name)}
        results = self.invoke(rule, arguments, self._offered(rule, node.op, step.outputs) | keywords)
        if override := gradient_override(node.stored):
            results = [overridden(result, inputs, override) for result in results]
        return _checked_outputs(opdef, attrs, results, step.outputs)

    def _offered(self, rule: Rule, op: str, wanted: frozenset[int]) -> dict[str, object]:
        offered = {"op_name": op, "wanted": wanted, "importer": self}
        return {name: value for name, value in offered.items() if name in rule.keywords}

    def _describe(self, node: Node, outputs: Mapping[int, Value]) -> None:
        """Give new tensors their TensorFlow names, and what the file says of their shapes."""
        if node.proto is None or node.op in IDENTITIES:
            return
        for number, tensor in outputs.items():
            if isinstance(tensor, Tensor) and tensor.value in self.builder.unnamed:
                if self.trusts_recorded_shapes and not dims.is_static(tensor.known_shape):
                    _refine(tensor, recorded_shapes(node.proto).get(number))
                self.builder.name(tensor, f"{node.name}:{number}", node.name)


def _refuse_unfed(node: Node) -> Value:
    raise InvalidModel("nothing feeds this placeholder")


def _spoil(inputs: Mapping[int, Value], failure: Failed) -> None:
    """Whatever a refused node would have changed holds nothing that can be trusted."""
    for value in inputs.values():
        resource = value.resource if isinstance(value, Reference) else value
        if isinstance(resource, Resource):
            resource.set(failure)


def _refine(tensor: Tensor, recorded: Sequence[int | None] | None) -> None:
    inferred = tensor.known_shape
    if recorded is None or inferred is None:
        tensor.assume(recorded)
    elif len(inferred) == len(recorded):
        tensor.assume([ours if isinstance(ours, int) else theirs for ours, theirs in zip(inferred, recorded)])


def _refuse_unread(rule: Rule, node: Node, attrs: Attributes) -> None:
    """Names that start with an underscore are annotations. Any other that the op lacks is from a newer TensorFlow."""
    opdef = attrs.opdef
    given = [name for name in node.stored.attr if name not in _implied(opdef.name) and not name.startswith("_")]
    if unread := rule.unread(given):
        settings = {name: attrs[name] if name in opdef.attrs else "…" for name in sorted(unread)}
        rule.refuse_unread(settings, opdef.defaults())


@cache
def _implied(op: str) -> frozenset[str]:
    """The attributes that only repeat the types and numbers of a node's tensors."""
    opdef = find_op(op)
    assert opdef is not None
    arguments = (*opdef.inputs, *opdef.outputs)
    return frozenset(name for arg in arguments for name in (arg.type_attr, arg.number_attr, arg.type_list_attr))


def _by_argument(opdef: OpDef, attrs: Attributes, inputs: list[Value]) -> list[Value]:
    """A node's inputs with its lists gathered, once their number and types are checked."""
    dtypes = [arg.dtypes(attrs) for arg in opdef.inputs]
    count = sum(map(len, dtypes))
    if len(inputs) != count:
        raise InvalidModel(f"it takes {count} inputs, but has {len(inputs)}")
    remaining = iter(inputs)
    arguments = []
    for arg, expected in zip(opdef.inputs, dtypes):
        group = list(itertools.islice(remaining, len(expected)))
        for value, dtype in zip(group, expected):
            if isinstance(value, Tensor) and value.dtype != dtype:
                found = dtype_name(value.dtype)
                raise InvalidModel(f"its input {arg.name!r} must be {dtype_name(dtype)}, but is {found}")
        arguments.append(group if arg.is_list else group[0])
    return arguments


def _checked_outputs(opdef: OpDef, attrs: Attributes, results: list[Value], wanted: frozenset[int]) -> dict[int, Value]:
    dtypes = opdef.output_dtypes(attrs)
    outputs = {}
    for number, (dtype, result) in enumerate(itertools.zip_longest(dtypes, results[: len(dtypes)])):
        if number not in wanted:
            continue
        if result is None:
            raise Unsupported(f"its output {number} is in use, and graphport cannot compute that one")
        if isinstance(result, Tensor) and result.dtype != dtype:
            found = dtype_name(result.dtype)
            raise Unsupported(f"its output {number} must be {dtype_name(dtype)}, but graphport makes it {found}")
        outputs[number] = result
    return outputs
