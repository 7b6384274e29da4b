"""Turns a graph of TensorFlow ops, constants, If and Loop into NodeDefs. Subgraphs become library functions."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import onnx_ir as ir

from graphport.exporter.dtypes import DType
from graphport.exporter.tensorflow import ops
from graphport.exporter.tensorflow.kernels import dtype_of
from graphport.exporter.tensorflow.names import Names
from graphport.exporter.tensorflow.scope import Ref, Scope
from graphport.ir import Array, values
from graphport.ir.rules import op_set
from graphport.schemas.tensorflow.attributes import FunctionRef
from graphport.schemas.tensorflow.dtypes import VARIANT, encode_dtype
from graphport.schemas.tensorflow.messages import Message
from graphport.schemas.tensorflow.tensors import Shape

_BOOL = np.dtype(np.bool_)
_INT32 = np.dtype(np.int32)
_INT64 = np.dtype(np.int64)

# TensorFlow's optimizer moves these ahead of a monotonic function, which loses its NaNs and the ties that it makes.
_LEFT_ALONE = op_set("ArgMax ArgMin Max MaxPool Min")

_Item = TypeVar("_Item")


def array_of(value: ir.Value) -> Array:
    assert value.const_value is not None
    return values.contents(value.const_value).astype(dtype_of(value), copy=False)


def static_shape(value: ir.Value) -> Shape:
    if not isinstance(value.type, ir.TensorType):
        return ()
    if value.shape is None:
        return None
    return tuple(dim if isinstance(dim, int) else None for dim in value.shape)


def element_shape(shape: Shape) -> Array:
    """A shape as the TensorList ops take it."""
    if shape is None:
        return np.array(-1, _INT32)
    return np.array([-1 if dim is None else dim for dim in shape], _INT32)


@dataclass
class _Carried(Generic[_Item]):
    """What a While passes from one iteration to the next. Its gradient relies on the first two being as they are."""

    counter: _Item  # int32
    bound: _Item  # int32, and -1 for none
    trips: _Item
    goes_on: _Item
    states: Sequence[_Item]
    lists: Sequence[_Item]  # of the values that are to be stacked
    captured: Sequence[_Item]

    def flat(self) -> list[_Item]:
        return [self.counter, self.bound, self.trips, self.goes_on, *self.states, *self.lists, *self.captured]

    def like(self, items: Sequence[Ref]) -> _Carried[Ref]:
        """Other tensors in the same roles."""
        counter, bound, trips, goes_on, *rest = items
        first_list = len(self.states)
        first_captured = first_list + len(self.lists)
        lists = rest[first_list:first_captured]
        return _Carried(counter, bound, trips, goes_on, rest[:first_list], lists, rest[first_captured:])


class Body:
    """Writes one graph of the IR into one scope. `refs` starts with what the graph is given."""

    def __init__(self, scope: Scope, library: Message, refs: Mapping[ir.Value, Ref]) -> None:
        self.scope = scope
        self.library = library
        self.refs = dict(refs)

    def ref(self, value: ir.Value) -> Ref:
        if value not in self.refs:  # a constant is written when it is first used
            self.refs[value] = self.scope.constant(array_of(value))
        return self.refs[value]

    def scalar(self, value: ir.Value) -> Ref:
        ref = self.ref(value)
        return ref if static_shape(value) == () else _reshaped(self.scope, ref, [])

    def write(self, graph: ir.Graph) -> list[Ref]:
        for node in graph:
            if node.op_type != "Constant":
                self.refs.update(zip(node.outputs, self._results(node)))
        return [self.ref(value) for value in graph.outputs]

    def _results(self, node: ir.Node) -> list[Ref]:
        if node.op_type == "If":
            return self._if(node)
        if node.op_type == "Loop":
            return self._loop(node)
        inputs = [self.ref(value) for value in node.inputs if value is not None]
        return self._op(node, inputs) if node.domain == ops.DOMAIN else inputs

    def _op(self, node: ir.Node, inputs: Sequence[Ref]) -> list[Ref]:
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        added = self.scope.node(self.scope.names.new(node.name), node.op_type, [x.name for x in inputs], attributes)
        if node.op_type in _LEFT_ALONE:
            added.attr["_grappler_do_not_remove"].b = True
        if not ops.signature(node.op_type).outputs:
            return [Ref(f"^{added.name}", VARIANT)]
        return [self.scope.output(added, index, dtype_of(value)) for index, value in enumerate(node.outputs)]

    def _if(self, node: ir.Node) -> list[Ref]:
        captured = _captured(node)
        outer = [self.ref(value) for value in captured]
        branches = {}
        for name in ("then_branch", "else_branch"):
            branch = _Function(self.library, name, outer)
            body = Body(branch.scope, self.library, dict(zip(captured, branch.parameters)))
            branch.finish(body.write(node.attributes[name].as_graph()))
            branches[name] = branch
        dtypes = [dtype_of(y) for y in node.outputs]
        attributes = {
            "Tcond": _BOOL,
            "Tin": [x.dtype for x in outer],
            "Tout": dtypes,
            "output_shapes": [static_shape(y) for y in node.outputs],
        }
        assert node.inputs[0] is not None
        return self._call(node, "If", [self.scalar(node.inputs[0]), *outer], branches, dtypes, attributes)

    def _loop(self, node: ir.Node) -> list[Ref]:
        graph = node.attributes["body"].as_graph()
        trips, condition = [*node.inputs, None, None][:2]
        states = graph.inputs[2:]
        stacked = graph.outputs[1 + len(states) :]
        captured = _captured(node)
        unbounded = self.scope.constant(np.array(-1, _INT32))
        first = _Carried(
            counter=self.scope.constant(np.array(0, _INT32)),
            bound=unbounded,
            trips=self.scalar(trips) if trips else self.scope.constant(np.array(np.iinfo(_INT64).max)),
            goes_on=self.scalar(condition) if condition else self.scope.constant(np.array(True)),
            states=[self.ref(value) for value in node.inputs[2:] if value is not None],
            lists=[self._empty_list(value, unbounded) for value in stacked],
            captured=[self.ref(value) for value in captured],
        )
        inputs = first.flat()
        test = _Function(self.library, "while_cond", inputs)
        step = _Function(self.library, "while_body", inputs)
        test.finish([_goes_on(test.scope, first.like(test.parameters), is_counted=trips is not None)])
        step.finish(self._iteration(step.scope, first.like(step.parameters), graph, captured).flat())
        dtypes = [x.dtype for x in inputs]
        attributes = {"T": dtypes, "output_shapes": _carried_shapes(states, stacked, captured)}
        last = first.like(self._call(node, "While", inputs, {"cond": test, "body": step}, dtypes, attributes))
        return [*last.states, *(self._stack(items, value, last.counter) for items, value in zip(last.lists, stacked))]

    def _iteration(
        self, scope: Scope, given: _Carried[Ref], graph: ir.Graph, captured: Sequence[ir.Value]
    ) -> _Carried[Ref]:
        body = Body(scope, self.library, dict(zip([*graph.inputs[2:], *captured], [*given.states, *given.captured])))
        for value, scalar in zip(graph.inputs, (_as_int64(scope, given.counter), given.goes_on)):
            # Some files declare these as vectors.
            body.refs[value] = _reshaped(scope, scalar, [1] * len(value.shape)) if value.shape else scalar
        results = body.write(graph)[1:]
        states = results[: len(given.states)]
        lists = [
            scope.apply("TensorListPushBack", [items, item], VARIANT, element_dtype=item.dtype)
            for items, item in zip(given.lists, results[len(states) :])
        ]
        counter = scope.apply("AddV2", [given.counter, scope.constant(np.array(1, _INT32))], _INT32, T=_INT32)
        goes_on = body.scalar(graph.outputs[0])
        return _Carried(counter, given.bound, given.trips, goes_on, states, lists, given.captured)

    def _empty_list(self, element: ir.Value, unbounded: Ref) -> Ref:
        inputs = [self.scope.constant(element_shape(static_shape(element))), unbounded]
        return self.scope.apply("EmptyTensorList", inputs, VARIANT, element_dtype=dtype_of(element), shape_type=_INT32)

    def _stack(self, items: Ref, element: ir.Value, count: Ref) -> Ref:
        scope = self.scope
        sizes = element_shape(static_shape(element))
        shape = scope.constant(sizes)
        if sizes.ndim and (sizes < 0).any():  # after no iteration at all, TensorFlow must be told every size: 0 will do
            is_empty = scope.apply("Equal", [count, scope.constant(np.array(0, _INT32))], _BOOL, T=_INT32)
            fallback = scope.constant(np.maximum(sizes, 0).astype(_INT32))
            shape = scope.apply("SelectV2", [is_empty, fallback, shape], _INT32, T=_INT32)
        return scope.apply("TensorListStack", [items, shape], dtype_of(element), element_dtype=dtype_of(element))

    def _call(
        self,
        node: ir.Node,
        op_type: str,
        inputs: Sequence[Ref],
        functions: Mapping[str, _Function],
        dtypes: Sequence[DType],
        attributes: ops.Attributes,
    ) -> list[Ref]:
        if not any(function.scope.is_stateful for function in functions.values()):
            op_type = f"Stateless{op_type}"
        references = {key: function.ref for key, function in functions.items()}
        name = self.scope.names.new(node.name)
        added = self.scope.add(name, op_type, [x.name for x in inputs], **attributes, **references)
        added.attr["_lower_using_switch_merge"].b = True
        return [self.scope.output(added, index, dtype) for index, dtype in enumerate(dtypes)]


class _Function:
    """A library function that takes tensors like `inputs`."""

    def __init__(self, library: Message, stem: str, inputs: Sequence[Ref]) -> None:
        self._proto = library.function.add(signature={"name": f"{stem}_{len(library.function)}"})
        self.scope = Scope(self._proto.node_def, Names(), is_function=True)
        self.parameters = [Ref(self.scope.names.new("arg"), x.dtype) for x in inputs]
        for name, dtype in self.parameters:
            self._proto.signature.input_arg.add(name=name, type=encode_dtype(dtype))

    def finish(self, results: Sequence[Ref]) -> None:
        for result in results:
            if result not in self.parameters:
                result = self.scope.apply("Identity", [result], result.dtype, T=result.dtype)
            name = self.scope.names.new("result")
            self._proto.signature.output_arg.add(name=name, type=encode_dtype(result.dtype))
            self._proto.ret[name] = result.name
        self._proto.signature.is_stateful = self.scope.is_stateful
        # All the models in one TensorFlow process share a namespace of functions.
        digest = hashlib.sha256(self._proto.SerializeToString(deterministic=True)).hexdigest()
        self._proto.signature.name += f"_{digest[:12]}"

    @property
    def ref(self) -> FunctionRef:
        return FunctionRef(self._proto.signature.name)


def _carried_shapes(
    states: Sequence[ir.Value], stacked: Sequence[ir.Value], captured: Sequence[ir.Value]
) -> list[Shape]:
    scalar: Shape = ()
    shapes = _Carried(
        counter=scalar,
        bound=scalar,
        trips=scalar,
        goes_on=scalar,
        states=[static_shape(value) for value in states],
        lists=[scalar for _ in stacked],
        captured=[static_shape(value) for value in captured],
    )
    return shapes.flat()


def _goes_on(scope: Scope, given: _Carried[Ref], is_counted: bool) -> Ref:
    if not is_counted:
        return given.goes_on
    is_within = scope.apply("Less", [_as_int64(scope, given.counter), given.trips], _BOOL, T=_INT64)
    return scope.apply("LogicalAnd", [is_within, given.goes_on], _BOOL)


def _as_int64(scope: Scope, counter: Ref) -> Ref:
    return scope.apply("Cast", [counter], _INT64, SrcT=_INT32, DstT=_INT64)


def _reshaped(scope: Scope, x: Ref, shape: Sequence[int]) -> Ref:
    return scope.apply("Reshape", [x, scope.constant(np.array(shape, _INT32))], x.dtype, T=x.dtype)


def _captured(node: ir.Node) -> list[ir.Value]:
    """The outer values that the node's subgraphs use, but for small constants: those are better written again."""
    return [value for value in values.captures(node) if not _is_small_constant(value)]


def _is_small_constant(value: ir.Value) -> bool:
    array = values.const(value)
    return array is not None and array.size <= values.SMALL
