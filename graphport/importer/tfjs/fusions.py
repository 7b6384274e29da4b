"""Takes apart the fused ops that TensorFlow.js's converter makes, which are not among TensorFlow's public ones."""

from __future__ import annotations

from collections.abc import MutableSequence

from graphport.errors import InvalidModel, Unsupported
from graphport.schemas.tensorflow import messages
from graphport.schemas.tensorflow.messages import Message
from graphport.schemas.tensorflow.opdefs import OpDef, find_op

_PRODUCTS = {"_FusedConv2D": "Conv2D", "_FusedMatMul": "MatMul", "FusedDepthwiseConv2dNative": "DepthwiseConv2dNative"}
_ACTIVATIONS = ("Relu", "Relu6", "Elu", "Sigmoid", "Tanh", "LeakyRelu")
_FLOAT = 1  # DT_FLOAT


def unfuse(graph: Message) -> None:
    _unfuse_nodes(graph.node, in_function=False)
    for function in graph.library.function:
        fused = _unfuse_nodes(function.node_def, in_function=True)
        for node in function.node_def:
            node.input[:] = [_renamed(name, fused) for name in node.input]
        for key in function.ret:
            function.ret[key] = _renamed(function.ret[key], fused)


def _renamed(tensor: str, fused: set[str]) -> str:
    """Inside a function, a tensor's name holds that of the op's output, and each fused op ends in an Identity."""
    node, colon, _ = tensor.partition(":")
    return f"{node}:output:0" if colon and node in fused else tensor


def _unfuse_nodes(nodes: MutableSequence[Message], *, in_function: bool) -> set[str]:
    """Returns the names of the nodes that were fused."""
    fused = [node for node in nodes if node.op in _PRODUCTS or node.op == "Prelu"]
    for node in fused:
        parts = _Parts(node, in_function)
        result = parts.expand()
        nodes.extend(parts.nodes)
        identity = parts.make("Identity", result, *(name for name in node.input if name.startswith("^")))
        identity.name = node.name
        node.CopyFrom(identity)
    return {node.name for node in fused}


class _Parts:
    """The plain nodes that one fused node stands for."""

    def __init__(self, fused: Message, in_function: bool) -> None:
        self.nodes: list[Message] = []
        self._fused = fused
        self._in_function = in_function
        self._operands = iter([name for name in fused.input if not name.startswith("^")])

    def expand(self) -> str:
        """Returns the name of the result."""
        fused = self._fused
        if fused.op == "Prelu":
            return self._apply("Prelu", self._next_operand())
        result = self._add(_PRODUCTS[fused.op], self._next_operand(), self._next_operand())
        for step in fused.attr["fused_ops"].list.s:
            result = self._apply(step.decode(errors="replace"), result)
        return result

    def _apply(self, step: str, x: str) -> str:
        if step == "NoOp":
            return x
        if step in _ACTIVATIONS:
            return self._add(step, x)
        if step in ("BiasAdd", "Add"):
            return self._add(step, x, self._next_operand())
        if step == "Prelu":
            negative_part = self._add("Relu", self._add("Neg", x))
            return self._add("Sub", self._add("Relu", x), self._add("Mul", self._next_operand(), negative_part))
        raise Unsupported(f"graphport does not implement the fused op {step}", op=self._fused.op, node=self._fused.name)

    def _next_operand(self) -> str:
        name = next(self._operands, None)
        if name is None:
            raise InvalidModel("it has too few inputs", op=self._fused.op, node=self._fused.name)
        return name

    def _add(self, op: str, *inputs: str) -> str:
        node = self.make(op, *inputs)
        self.nodes.append(node)
        if self._in_function:
            return f"{node.name}:{_definition(op).outputs[0].name}:0"
        return str(node.name)

    def make(self, op: str, *inputs: str) -> Message:
        """A node with those of the fused one's attributes that its op has."""
        fused = self._fused
        node = messages.NodeDef(name=f"{fused.name}/unfused_{len(self.nodes)}", op=op, input=inputs)
        node.attr["T"].type = _FLOAT
        for attribute in _definition(op).attrs:
            source = "leakyrelu_alpha" if attribute == "alpha" else attribute
            if source in fused.attr:
                node.attr[attribute].CopyFrom(fused.attr[source])
        return node


def _definition(op: str) -> OpDef:
    definition = find_op(op)
    assert definition is not None
    return definition
