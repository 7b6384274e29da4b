"""Turns a graph of TensorFlow ops, constants, If and Loop into NodeDefs. Subgraphs become library functions."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphport.exporter.tensorflow import ops
from graphport.exporter.tensorflow.kernels import dtype_of
from graphport.exporter.tensorflow.names import Names
from graphport.exporter.tensorflow.scope import Ref, Scope
from graphport.ir import Array, values
from graphport.schemas.tensorflow.attributes import FunctionRef
from graphport.schemas.tensorflow.dtypes import VARIANT, encode_dtype
from graphport.schemas.tensorflow.messages import Message
from graphport.schemas.tensorflow.tensors import Shape

STRUCTURAL = frozenset({"Constant", "Identity", "If", "Loop"})  # the standard ops that need no rule

_BOOL, _INT32, _INT64 = map(np.dtype, ("bool", "int32", "int64"))


def array_of(value: ir.Value) -> Array:
    assert value.const_value is not None
    return values.contents(value.const_value).astype(dtype_of(value), copy=False)


def static_shape(value: ir.Value) -> Shape:
    if not isinstance(value.type, ir.TensorType):
        return ()
    return None if value.shape is None else tuple(dim if isinstance(dim, int) else None for dim in value.shape)


class Body:
    """Writes one graph of the IR into one scope. `refs` starts with what the graph is given."""

    def __init__(self, scope: Scope, library: Message, refs: Mapping[ir.Value, Ref]) -> None:
        self.scope = scope
        self.library = library
        self.refs = dict(refs)

    def ref(self, value: ir.Value) -> Ref:
        if value not in self.refs:
            self.refs[value] = self.scope.constant(array_of(value))
        return self.refs[value]

    def write(self, graph: ir.Graph) -> list[Ref]:
        for node in graph:
            if node.domain == ops.DOMAIN:
                inputs = [self.ref(value).name for value in node.inputs if value is not None]
                attributes = {name: attribute.value for name, attribute in node.attributes.items()}
                added = self.scope.node(self.scope.names.new(node.name), node.op_type, inputs, attributes)
                results = [self.scope.output(added, i, dtype_of(value)) for i, value in enumerate(node.outputs)]
            elif node.op_type == "Identity":
                results = [self.ref(value) for value in node.inputs if value is not None]
            elif node.op_type == "Constant":
                continue  # written when first used
            else:
                results = {"If": self._if, "Loop": self._loop}[node.op_type](node)
            self.refs.update(zip(node.outputs, results))
        return [self.ref(value) for value in graph.outputs]

    def _if(self, node: ir.Node) -> list[Ref]:
        captured = _captured(node)
        outer = [self.ref(value) for value in captured]
        branches = {}
        for name in ("then_branch", "else_branch"):
            branches[name] = branch = _Function(self.library, name, outer)
            body = Body(branch.scope, self.library, dict(zip(captured, branch.parameters)))
            branch.finish(body.write(node.attributes[name].as_graph()))
        dtypes = [dtype_of(y) for y in node.outputs]
        shapes = [static_shape(y) for y in node.outputs]
        inputs = [self._scalar(node.inputs[0]), *outer]  # type: ignore[arg-type]
        types = {"Tcond": _BOOL, "Tin": [x.dtype for x in outer], "Tout": dtypes}
        return self._call(node, "If", inputs, branches, dtypes, output_shapes=shapes, **types)

    def _loop(self, node: ir.Node) -> list[Ref]:
        """As in TensorFlow's own loops, whose gradient relies on it, an int32 counter and its bound come first."""
        graph = node.attributes["body"].as_graph()
        trips, condition = [*node.inputs, None, None][:2]
        states = graph.inputs[2:]
        captured = _captured(node)
        scope = self.scope
        stacked = graph.outputs[1 + len(states) :]
        unbounded = scope.constant(np.array(-1, _INT32))
        inputs = [
            scope.constant(np.array(0, _INT32)),
            unbounded,
            self._scalar(trips) if trips else scope.constant(np.array(np.iinfo(_INT64).max)),
            self._scalar(condition) if condition else scope.constant(np.array(True)),
            *(self.ref(value) for value in node.inputs[2:] if value is not None),
            *(self._empty_list(value, unbounded) for value in stacked),
            *map(self.ref, captured),
        ]
        shapes = [*[()] * 4, *map(static_shape, states), *[()] * len(stacked), *map(static_shape, captured)]
        test = _Function(self.library, "while_cond", inputs)
        step = _Function(self.library, "while_body", inputs)
        test.finish([_goes_on(test, counted=trips is not None)])
        step.finish(self._iteration(step, graph, captured))
        dtypes = [x.dtype for x in inputs]
        results = self._call(
            node, "While", inputs, {"cond": test, "body": step}, dtypes, T=dtypes, output_shapes=shapes
        )
        lists = zip(results[4 + len(states) :], stacked)
        return [*results[4 : 4 + len(states)], *(self._stack(items, value, results[0]) for items, value in lists)]

    def _iteration(self, function: _Function, graph: ir.Graph, captured: Sequence[ir.Value]) -> list[Ref]:
        scope = function.scope
        counter, bound, trips, going, *rest = function.parameters
        count = len(graph.inputs) - 2
        carried = len(graph.outputs) - 1
        index = scope.apply("Cast", [counter], _INT64, SrcT=_INT32, DstT=_INT64)
        body = Body(scope, self.library, dict(zip([*graph.inputs[2:], *captured], rest[:count] + rest[carried:])))
        for value, scalar in zip(graph.inputs, (index, going)):  # some files declare these as vectors
            body.refs[value] = _reshaped(scope, scalar, [1] * len(value.shape)) if value.shape else scalar
        results = body.write(graph)[1:]
        pushed = [
            scope.apply("TensorListPushBack", [items, item], VARIANT, element_dtype=item.dtype)
            for items, item in zip(rest[count:carried], results[count:])
        ]
        counter = scope.apply("AddV2", [counter, scope.constant(np.array(1, _INT32))], _INT32, T=_INT32)
        return [counter, bound, trips, body._scalar(graph.outputs[0]), *results[:count], *pushed, *rest[carried:]]

    def _empty_list(self, element: ir.Value, unbounded: Ref) -> Ref:
        inputs = [self.scope.constant(element_shape(static_shape(element))), unbounded]
        return self.scope.apply("EmptyTensorList", inputs, VARIANT, element_dtype=dtype_of(element), shape_type=_INT32)

    def _stack(self, items: Ref, element: ir.Value, count: Ref) -> Ref:
        sizes = element_shape(static_shape(element))
        scope = self.scope
        shape = scope.constant(sizes)
        if (sizes < 0).any():  # after no iteration at all, TensorFlow must be told every size: 0 will do
            none = scope.apply("Equal", [count, scope.constant(np.array(0, _INT32))], _BOOL, T=_INT32)
            fallback = scope.constant(np.maximum(sizes, 0).astype(_INT32))
            shape = scope.apply("SelectV2", [none, fallback, shape], _INT32, T=_INT32) if sizes.ndim else shape
        return scope.apply("TensorListStack", [items, shape], dtype_of(element), element_dtype=dtype_of(element))

    def _scalar(self, value: ir.Value) -> Ref:
        return self.ref(value) if static_shape(value) == () else _reshaped(self.scope, self.ref(value), [])

    def _call(
        self,
        node: ir.Node,
        op_type: str,
        inputs: Sequence[Ref],
        functions: Mapping[str, _Function],
        dtypes: Sequence[Any],
        **attributes: Any,
    ) -> list[Ref]:
        if not any(function.scope.is_stateful for function in functions.values()):
            op_type = f"Stateless{op_type}"
        name = self.scope.names.new(node.name)
        attributes |= {key: function.ref for key, function in functions.items()}
        added = self.scope.add(name, op_type, [x.name for x in inputs], **attributes)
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


def element_shape(shape: Shape) -> Array:
    """A shape as the TensorList ops take it."""
    return np.array(-1 if shape is None else [-1 if dim is None else dim for dim in shape], _INT32)


def _goes_on(function: _Function, counted: bool) -> Ref:
    scope = function.scope
    counter, _, trips, going, *_ = function.parameters
    if not counted:
        return going
    index = scope.apply("Cast", [counter], _INT64, SrcT=_INT32, DstT=_INT64)
    within = scope.apply("Less", [index, trips], _BOOL, T=_INT64)
    return scope.apply("LogicalAnd", [within, going], _BOOL)


def _reshaped(scope: Scope, x: Ref, shape: Sequence[int]) -> Ref:
    return scope.apply("Reshape", [x, scope.constant(np.array(shape, _INT32))], x.dtype, T=x.dtype)


def _captured(node: ir.Node) -> list[ir.Value]:
    """The outer values that the node's subgraphs use, but for small constants: those are better written again."""
    return [v for v in values.captures(node) if (array := values.const(v)) is None or array.size > values.SMALL]
