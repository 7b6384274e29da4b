"""A TensorFlow program as plain data: functions of sorted nodes, with control flow as nodes that call functions."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from graphport.errors import GraphportError, InvalidModel
from graphport.schemas.tensorflow.attributes import decode_attribute
from graphport.schemas.tensorflow.dtypes import RESOURCE, encode_dtype
from graphport.schemas.tensorflow.messages import Message
from graphport.schemas.tensorflow.opdefs import OpDef, find_op
from graphport.schemas.tensorflow.tensors import Shape, decode_shape

Ref = tuple[str, int]  # a tensor: a node's name and one of its outputs, numbered across all output arguments

PLACEHOLDERS = frozenset({"Placeholder", "PlaceholderV2"})
CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
IFS = frozenset({"If", "StatelessIf"})
CASES = frozenset({"Case", "StatelessCase"})
WHILES = frozenset({"While", "StatelessWhile"})
CUSTOM_GRADIENT = "tf.custom_gradient"  # stands for an IdentityN that names a gradient
CHECKS = frozenset({"Assert", "CheckNumerics", "CheckNumericsV2"})  # they run whether or not anything reads them
# Output i is input i.
IDENTITIES = frozenset({"Identity", "IdentityN", "RefIdentity", "Snapshot", "DeepCopy"})

_READS = ("Read", "Gather", "Find", "Size", "Export", "Concat", "Pack", "Shape", "Initialized", "Close")


@dataclass(slots=True, eq=False)
class Node:
    name: str
    op: str
    inputs: list[Ref]
    controls: list[str] = field(default_factory=list)
    proto: Message | None = None  # None for a node that stands for others
    callees: Sequence[Function] = ()  # then and else; the cases; a loop's condition and body; a call's function
    backward: Backward | None = None  # of a custom gradient, if the file holds it
    cause: str = ""  # what an Assert says if it fails
    is_cut_off: bool = False  # whether it depends on an input that --inputs leaves out
    error: GraphportError | None = None  # what is wrong with it, to be reported if it is needed

    @property
    def stored(self) -> Message:
        """The NodeDef of a node that is known to come from the file."""
        assert self.proto is not None
        return self.proto

    @property
    def has_effects(self) -> bool:
        """Whether running it may change a variable, a table or a TensorArray."""
        if self.callees:
            return any(callee.has_effects for callee in self.callees)
        return _writes_state(self.op) or (self.error is not None and self.op in CALLS | IFS | CASES | WHILES)

    @property
    def has_checks(self) -> bool:
        """Whether it must run because it may reject the model's inputs."""
        if self.is_cut_off:
            return False
        return self.op in CHECKS or any(callee.has_checks for callee in self.callees)

    def dependencies(self, given: Collection[Ref]) -> Iterator[str]:
        """The nodes that run before this one, if the tensors in `given` need no computing."""
        yield from (ref[0] for ref in self.inputs if ref not in given)
        yield from self.controls


@dataclass(eq=False)
class Function:
    """A library function, a branch, a loop's condition or body, or the needed part of the main graph.

    Once made, it holds no calls: they are inlined.
    """

    name: str
    params: Sequence[Ref]
    nodes: Mapping[str, Node]  # each after those that it depends on
    results: Sequence[Ref]

    @cached_property
    def has_effects(self) -> bool:
        return any(node.has_effects for node in self.nodes.values())

    @cached_property
    def has_checks(self) -> bool:
        return any(node.has_checks for node in self.nodes.values())

    @cached_property
    def depth(self) -> int:
        return 1 + max((callee.depth for node in self.nodes.values() for callee in node.callees), default=0)

    @cached_property
    def size(self) -> int:
        """The number of nodes, with those of its callees once for each node that runs them."""
        called = sum(callee.size for node in self.nodes.values() for callee in node.callees)
        return len(self.nodes) + called

    @cached_property
    def param_numbers(self) -> dict[Ref, int]:
        return {ref: number for number, ref in enumerate(self.params)}

    @cached_property
    def unchanged(self) -> frozenset[int]:
        """For a loop's body: the variables that it hands on as they came."""
        origins = map(self.origin, self.results)
        return frozenset(k for k, (param, origin) in enumerate(zip(self.params, origins)) if origin == param)

    def origin(self, ref: Ref) -> Ref:
        """The tensor that `ref` is a copy of."""
        while ref not in self.param_numbers and (node := self.nodes.get(ref[0])) and node.error is None:
            copies = node.op in IDENTITIES or (node.op in WHILES and ref[1] in node.callees[1].unchanged)
            if not copies or not 0 <= ref[1] < len(node.inputs):
                break
            ref = node.inputs[ref[1]]
        return ref


@dataclass(frozen=True)
class Backward:
    """A custom gradient. Its node's first `count` inputs are passed on, and the rest are what `function` captured."""

    function: Function
    count: int
    positions: Sequence[int]  # for each result of the function, the input that it is the gradient for


class Attributes(dict[str, Any]):
    """A node's attributes, decoded when first asked for, with the op's defaults for those that it leaves out."""

    def __init__(self, proto: Message, opdef: OpDef) -> None:
        self._given = proto.attr
        self.opdef = opdef

    def __missing__(self, name: str) -> Any:
        attr = self.opdef.attrs[name]
        proto = self._given.get(name, attr.default)
        if proto is None:
            raise InvalidModel(f"the attribute {name!r} is missing")
        try:
            value = self[name] = decode_attribute(proto, attr.kind)
        except InvalidModel as error:
            raise InvalidModel(f"attribute {name!r}: {error}") from None
        if attr.kind == "string" and attr.allowed and value not in attr.allowed:
            raise InvalidModel(f"attribute {name!r} is {value!r}, but must be one of {sorted(attr.allowed)}")
        return value


def copy_node(name: str, *inputs: Ref, controls: Iterable[str] = ()) -> Node:
    """A node whose outputs are its inputs."""
    return Node(name, "IdentityN", list(inputs), list(controls))


def sort_nodes(find: Callable[[str], Node | None], roots: Iterable[str], given: Collection[Ref]) -> dict[str, Node]:
    """The roots and all that they depend on, dependencies first. The node that closes a cycle gets an error."""
    order: dict[str, Node] = {}
    path: dict[str, Node] = {}
    pending = list(roots)
    for root in pending:
        stack = [iter([root])]
        while stack:
            name = next(stack[-1], None)
            if name is None:
                stack.pop()
                if path:
                    name, node = path.popitem()
                    order[name] = node
            elif name in path:
                closer = next(reversed(path.values()))
                closer.error = InvalidModel(f"it is part of a cycle: its input {name!r} depends on it")
            elif name not in order and (found := find(name)):
                if path and found.op in ("NextIteration", "RefNextIteration"):
                    pending.append(name)  # the one kind of edge that may point backwards
                else:
                    path[name] = found
                    stack.append(found.dependencies(given))
    return order


def recorded_shapes(proto: Message) -> dict[int, Shape]:
    """The shapes that TensorFlow had inferred for a node's outputs, if the file keeps them."""
    attr = proto.attr.get("_output_shapes")
    return {} if attr is None else dict(enumerate(map(decode_shape, attr.list.shape)))


def parse_ref(text: str) -> Ref:
    """From "node:1", or "node" for the first output."""
    name, colon, index = text.rpartition(":")
    return (name, int(index)) if colon and index.isdecimal() and len(index) < 10 else (text, 0)


def tensor_name(ref: Ref) -> str:
    return f"{ref[0]}:{ref[1]}" if ref[1] >= 0 else ref[0]


@cache
def _writes_state(op: str) -> bool:
    opdef = find_op(op)
    if opdef is None:
        return op != CUSTOM_GRADIENT  # for all we know
    takes_handle = any(arg.is_ref or arg.type == encode_dtype(RESOURCE) for arg in opdef.inputs)
    return takes_handle and not op.startswith("Ref") and not any(verb in op for verb in _READS)
