"""Reads a GraphDef's nodes and library functions into `Function`s, as far as they are asked for."""

import functools
from collections.abc import Callable, Iterable, Sequence

from graphport.errors import GraphportError, InvalidModel, Unsupported
from graphport.importer.limits import most_steps
from graphport.importer.tensorflow.frames import check_depth, make_function
from graphport.importer.tensorflow.gradients import gradient_override, saved_gradient
from graphport.importer.tensorflow.program import (
    CALLS,
    CASES,
    CUSTOM_GRADIENT,
    IFS,
    WHILES,
    Attributes,
    Backward,
    Function,
    Node,
    Ref,
    parse_ref,
)
from graphport.schemas.tensorflow.messages import Message
from graphport.schemas.tensorflow.opdefs import find_op

_FUNCTION_ATTRS = {
    **dict.fromkeys(CALLS, ("f",)),
    **dict.fromkeys(IFS, ("then_branch", "else_branch")),
    **dict.fromkeys(CASES, ("branches",)),
    **dict.fromkeys(WHILES, ("cond", "body")),
}


class Library:
    def __init__(self, graph: Message, objects: Message) -> None:
        """`objects` is a SavedModel's object graph, which other files leave empty."""
        self._graph = graph
        self._objects = objects
        self.nodes = _by_name(graph.node, "the graph")
        self.definitions = {function.signature.name: function for function in graph.library.function}
        self._functions: dict[str, Function] = {}
        self._open: list[str] = []  # the functions being read, each called by the one before
        stored = len(self.nodes) + sum(len(function.node_def) for function in self.definitions.values())
        self.limit = most_steps(stored)
        self._budget = self.limit

    def main(self, feeds: Sequence[Ref], fetches: Sequence[Ref], targets: Iterable[str] = ()) -> Function:
        """The part of the main graph that leads from `feeds` to `fetches` and `targets`."""
        return make_function("", feeds, self._finder(self.nodes, lambda text: [parse_ref(text)]), fetches, targets)

    def callee_names(self, proto: Message) -> list[str]:
        """The library functions that a node runs."""
        if proto.op in self.definitions:
            return [proto.op]
        attrs = [proto.attr[name] for name in _FUNCTION_ATTRS.get(proto.op, ()) if name in proto.attr]
        return [func.name for attr in attrs for func in attr.list.func or [attr.func]]

    def _finder(
        self, protos: dict[str, Message], parse: Callable[[str], list[Ref]], owner: Message | None = None
    ) -> Callable[[str], Node | None]:
        def find(name: str) -> Node | None:
            if name not in protos:
                return None
            proto = protos[name]
            node = Node(name, "PartitionedCall" if proto.op in self.definitions else proto.op, [], proto=proto)
            try:
                for text in proto.input:
                    if not text.startswith("^"):
                        node.inputs += parse(text)
                    elif text[1:] in protos:
                        node.controls.append(text[1:])
                    elif protos is self.nodes:  # in a function it may name an argument
                        raise InvalidModel(f"its control input {text!r} does not exist")
                if node.op in _FUNCTION_ATTRS:
                    node.callees = self._callees(node)
                elif node.op == "IdentityN" and gradient_override(proto):
                    node.op = CUSTOM_GRADIENT
                    self._attach_backward(node, owner)
            except GraphportError as error:
                node.error = error
            return node

        return find

    def _attach_backward(self, node: Node, owner: Message | None) -> None:
        if owner is None:
            return
        saved = saved_gradient(self._graph, self._objects, node.stored, owner)
        if not saved:
            return
        try:
            function = self.function(saved.function)
        except GraphportError:  # the forward pass can do without it
            return
        count = len(node.inputs)
        fits = len(function.params) == count + len(saved.captures) and len(function.results) == len(saved.positions)
        if fits and max(saved.positions, default=count) < count:
            arguments = {arg.name for arg in owner.signature.input_arg}
            for name, number in map(parse_ref, saved.captures):
                node.inputs.append((name, -1 if name in arguments else number))
            node.backward = Backward(function, count, saved.positions)

    def _callees(self, node: Node) -> list[Function]:
        callees = [self.function(name) for name in self.callee_names(node.stored)]
        if len(callees) < len(_FUNCTION_ATTRS[node.op]):
            raise InvalidModel(f"it needs the attributes {_FUNCTION_ATTRS[node.op]}")
        arguments = len(node.inputs)
        if node.op in IFS | CASES:
            arguments -= 1  # the first input chooses the branch
        # A loop's condition gives one result, and its body one for each variable.
        result_counts = [1, arguments] if node.op in WHILES else [len(callees[0].results)] * len(callees)
        for callee, results in zip(callees, result_counts):
            if (len(callee.params), len(callee.results)) != (arguments, results):
                raise InvalidModel(
                    f"the function {callee.name!r} has {len(callee.params)} arguments and {len(callee.results)} "
                    f"results, but {arguments} and {results} are needed"
                )
        self._budget -= sum(callee.size for callee in callees)
        if self._budget < 0:
            raise Unsupported(f"expanding the graph's function calls takes more than the limit of {self.limit:,} nodes")
        return callees

    def function(self, name: str) -> Function:
        if name in self._open:
            chain = " -> ".join([*self._open[self._open.index(name) :], name])
            raise Unsupported(f"the function {name!r} is recursive ({chain}), which a dataflow graph cannot express")
        if name not in self.definitions:
            raise InvalidModel(f"the function {name!r} is not in the graph's library")
        if name not in self._functions:
            check_depth(len(self._open))
            self._open.append(name)
            try:
                self._functions[name] = self._read_function(self.definitions[name])
            finally:
                self._open.pop()
        return self._functions[name]

    def _read_function(self, definition: Message) -> Function:
        name = definition.signature.name
        protos = _by_name(definition.node_def, f"the function {name!r}")

        @functools.cache  # a RestoreV2 has an output for every variable, and lists the types of all
        def output_range(node: str, output: str) -> range:
            return self._output_range(protos[node], output)

        def parse(text: str) -> list[Ref]:
            """From "argument", "node:output" (a whole list) or "node:output:i"."""
            node, _, rest = text.partition(":")
            if not rest or rest == "0":
                return [(node, -1)]
            output, index = parse_ref(rest)
            outputs = output_range(node, output) if node in protos else range(index + 1)
            if index >= len(outputs):
                raise InvalidModel(f"its input {text!r} does not exist")
            if ":" in rest:
                return [(node, outputs[index])]
            return [(node, number) for number in outputs]

        params = [(arg.name, -1) for arg in definition.signature.input_arg]
        results = [ref for arg in definition.signature.output_arg for ref in parse(definition.ret.get(arg.name, ""))]
        targets = sorted(definition.control_ret.values())
        return make_function(name, params, self._finder(protos, parse, definition), results, targets, len(self._open))

    def _output_range(self, proto: Message, output: str) -> range:
        """Which of a node's outputs make up one output argument."""
        if proto.op in self.definitions:
            names = [arg.name for arg in self.definitions[proto.op].signature.output_arg]
            if output not in names:
                return range(0)
            position = names.index(output)
            return range(position, position + 1)
        opdef = find_op(proto.op)
        if opdef is None:
            return range(1024)  # any will do: the node itself is reported
        start = 0
        attrs = Attributes(proto, opdef)
        for arg in opdef.outputs:
            count = arg.count(attrs)
            if arg.name == output:
                return range(start, start + count)
            start += count
        return range(0)


def _by_name(protos: Iterable[Message], owner: str) -> dict[str, Message]:
    nodes = {}
    for proto in protos:
        if proto.name in nodes:
            raise InvalidModel(f"{owner} has two nodes named {proto.name!r}")
        nodes[proto.name] = proto
    return nodes
