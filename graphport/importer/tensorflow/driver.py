"""Runs TensorFlow functions on IR tensors: picks each node's rule, checks types, names results and gathers errors."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from graphport import progress
from graphport.errors import GraphportError, InvalidModel, NoOpNameFound, Unsupported, raise_all
from graphport.importer.tensorflow import branches, loops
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
from graphport.importer.tensorflow.registry import find_rule
from graphport.importer.tensorflow.source import Source
from graphport.importer.tensorflow.values import Failed, Reference, Resource, Store, Value
from graphport.ir import GraphBuilder, Tensor, dims
from graphport.ir.prune import detach
from graphport.schemas.tensorflow.dtypes import VARIANT, dtype_name
from graphport.schemas.tensorflow.opdefs import OpDef, find_op

T = TypeVar("T")

_ADVICE = "If they only prepare the inputs or handle the outputs, leave them out with --inputs and --outputs."


@dataclass
class Findings:
    """What an import learns too late to act on. It then starts again, knowing this."""

    changed_variables: list[str] = field(default_factory=list)
    has_ragged_lists: bool = False


class Importer:
    def __init__(self, source: Source, builder: GraphBuilder, findings: Findings) -> None:
        self.source = source
        self.builder = builder
        self.findings = findings
        self.planner = Planner()
        self.store = Store()
        self.node = Node("", "", [])  # the one being imported
        self.unfed: Callable[[Node], Value] = _refuse_unfed
        self.trusts_recorded_shapes = True
        self.is_loaded = False
        self.constant_bytes = 0
        self._steps_left = source.library.limit
        self.errors: dict[str, GraphportError] = {}
        self._made: dict[Hashable, Any] = {}

    def run(
        self, function: Function, arguments: Mapping[int, Value], wanted: Sequence[Ref], effects: bool = True
    ) -> list[Value]:
        """Add what computes the `wanted` tensors, and the function's effects. What was refused comes back `Failed`."""
        values = {function.params[number]: value for number, value in arguments.items()}
        steps = self.planner.plan(function, wanted, effects).steps
        for step in steps if function.name else progress.track(steps, "Importing"):
            outputs = self._step(step, values)
            values.update(((step.node.name, number), value) for number, value in outputs.items())
        missing = (tensor_name(ref) for ref in wanted if ref not in values)
        failures = [self.fail(InvalidModel(f"the tensor {name!r} does not exist")) for name in missing]
        return [values[ref] if ref in values else failures[0] for ref in wanted]

    def call(
        self, function: Function, arguments: Mapping[int, Value], wanted: Sequence[Ref], effects: bool = True
    ) -> list[Value]:
        """As `run`, for a node that fails if any of the results does."""
        results = self.run(function, arguments, wanted, effects)
        for result in results:
            if isinstance(result, Failed):
                raise result.with_traceback(None)
        return results

    def apply(self, op: str, *inputs: Value, **attrs: Any) -> Any:
        """What the rule of another op makes of these inputs. Attributes that are left out take their defaults."""
        rule = find_rule(op)
        opdef = find_op(op)
        assert rule is not None and opdef is not None
        offered = {"op_name": op, "wanted": frozenset({0}), "importer": self, **opdef.defaults(), **attrs}
        arguments = [rule.convert(k, arg.name, value) for k, (arg, value) in enumerate(zip(opdef.inputs, inputs))]
        return rule.function(
            *arguments, **{name: offered[name] for name in rule.keywords_for(opdef) if name in offered}
        )

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What must exist only once, though a loop's body is imported again or a function is called twice."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def discard_since(self, mark: int) -> None:
        """Forget an abandoned subgraph: the nodes added since `builder.added` had this length, and their names."""
        for node in self.builder.added[mark:]:
            detach(node)
            self.builder.node_names.taken.discard(node.name)
            self.builder.value_names.taken.difference_update(output.name for output in node.outputs)
        del self.builder.added[mark:]

    def fail(self, error: GraphportError) -> Failed:
        return Failed(self.errors.setdefault(str(error), error))

    def finish_loading(self) -> None:
        """End the restoring and initializing. An error in that comes back only if a resource that it spoilt is read."""
        self.is_loaded = True
        self.errors.clear()

    def raise_errors(self) -> None:
        unknown: dict[str, list[str]] = defaultdict(list)
        others = []
        for error in self.errors.values():
            if isinstance(error, NoOpNameFound):
                for op, nodes in error.ops.items():
                    unknown[op] += nodes
            else:
                others.append(error)
        raise_all([NoOpNameFound("tensorflow", unknown, _ADVICE) if unknown else None, *others])

    def _step(self, step: Step, values: Mapping[Ref, Value]) -> dict[int, Value]:
        node = step.node
        inputs = {k: values.get(node.inputs[k]) for k in step.inputs}
        outer = self.node
        self.node = node
        try:
            with self.builder.labeled(node.name.partition(":")[0]):
                outputs = self._outputs(step, inputs)
        except GraphportError as error:
            failure = self.fail(error.at(node.op, node.name.partition(":")[0]))
        except Failed as passed_on:
            failure = passed_on
        else:
            self._describe(node, outputs)
            return outputs
        finally:
            self.node = outer
        if node.has_effects:
            for value in inputs.values():
                if isinstance(resource := value.resource if isinstance(value, Reference) else value, Resource):
                    resource.set(failure)
        return dict.fromkeys(step.outputs, failure)

    def _outputs(self, step: Step, inputs: dict[int, Value]) -> dict[int, Value]:
        node = step.node
        self._steps_left -= 1
        if node.error is not None:
            raise node.error
        for k, value in inputs.items():
            if value is None:
                inputs[k] = self.fail(
                    InvalidModel(
                        f"its input {tensor_name(node.inputs[k])!r} does not exist", op=node.op, node=node.name
                    )
                )
        if node.op in IDENTITIES:
            return inputs
        if not node.callees and (find_rule(node.op) is None or find_op(node.op) is None):
            raise NoOpNameFound("tensorflow", {node.op: [node.name]}, _ADVICE)
        try:
            for value in inputs.values():
                if isinstance(value, Failed):
                    raise value.with_traceback(None)
            return (
                self._apply_control_flow(step, inputs) if node.callees else self._apply_rule(step, [*inputs.values()])
            )
        except Failed as failure:
            self._look_for_unknown_ops(step, failure)
            raise

    def _apply_control_flow(self, step: Step, inputs: dict[int, Value]) -> dict[int, Value]:
        if self._steps_left < 0:
            raise Unsupported("its loops are nested so deeply that their shapes do not settle in reasonable time")
        importing = loops.import_loop if step.node.op in WHILES else branches.import_branches
        return importing(self, step.node, inputs, step.outputs)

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
        attrs = Attributes(node.proto, opdef)
        given = [arg.dtypes(attrs) for arg in opdef.inputs]
        made = [dtype for arg in opdef.outputs for dtype in arg.dtypes(attrs)]
        groups = _grouped(opdef, given, inputs)
        is_variant = any(attrs[name] is VARIANT for name in ("T", "element_dtype") if name in opdef.attrs)
        rule = find_rule(node.op, is_variant)
        assert rule is not None

        offered = {"op_name": node.op, "wanted": step.outputs, "importer": self}
        keywords = {
            k: attrs[k] if k in opdef.attrs else offered[k]
            for k in rule.keywords_for(opdef)
            if k in opdef.attrs or k in offered
        }
        arguments = []
        for position, (arg, group) in enumerate(zip(opdef.inputs, groups)):
            converted = [rule.convert(position, arg.name, value) for value in group]
            arguments.append(converted if arg.is_list else converted[0])
        try:
            results = _flattened([rule.function(*arguments, **keywords)])
        except (ValueError, LookupError, ArithmeticError) as error:
            # Rules take for granted what TensorFlow checks when it builds a graph, such as four strides for Conv2D.
            raise InvalidModel(f"its inputs and attributes do not fit together ({error!r})") from error

        outputs = {}
        for number in sorted(step.outputs):
            if 0 <= number < len(made):
                result = outputs[number] = results[number] if number < len(results) else None
                if result is None:
                    raise Unsupported(f"its output {number} is in use, and graphport cannot compute that one")
                if isinstance(result, Tensor) and result.dtype != made[number]:
                    raise Unsupported(
                        f"its output {number} must be {dtype_name(made[number])}, "
                        f"but graphport can only make it {dtype_name(result.dtype)}"
                    )
        return outputs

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


def _refine(tensor: Tensor, shape: Sequence[int | None] | None) -> None:
    ours = tensor.known_shape
    if shape is not None and (ours is None or len(ours) == len(shape)):
        tensor.assume(shape if ours is None else [a if isinstance(a, int) else b for a, b in zip(ours, shape)])


def _grouped(opdef: OpDef, dtypes: list[list[np.dtype]], inputs: list[Value]) -> list[list[Value]]:
    """A node's inputs by argument, once their number and types are checked."""
    if len(inputs) != (count := sum(map(len, dtypes))):
        raise InvalidModel(f"it takes {count} inputs, but has {len(inputs)}")
    remaining = iter(inputs)
    groups = [list(itertools.islice(remaining, len(group))) for group in dtypes]
    for arg, group, expected in zip(opdef.inputs, groups, dtypes):
        for value, dtype in zip(group, expected):
            if isinstance(value, Tensor) and value.dtype != dtype:
                raise InvalidModel(
                    f"its input {arg.name!r} must be {dtype_name(dtype)}, but is {dtype_name(value.dtype)}"
                )
    return groups


def _flattened(results: Iterable[Value]) -> list[Value]:
    return [x for result in results for x in (_flattened(result) if type(result) in (list, tuple) else [result])]
