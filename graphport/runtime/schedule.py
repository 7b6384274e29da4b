"""Decides what runs each node, which nodes run together, and in what order.

Kernels keep the graph's own order, in which each gradient frees the activations that it used. The nodes between two
kernels are sorted into stages, so that they take as few passes over memory and as few onnxruntime segments as they can.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from graphport.ir import dims, values
from graphport.ir.own import DOMAIN, own
from graphport.passes import legalize
from graphport.runtime import direct, fusion, kernels


class Kind(enum.IntEnum):
    """Stages take turns in the order of the first four."""

    DIRECT = 0  # NumPy
    FUSED = 1  # one loop for many nodes
    SEGMENT = 2  # one onnxruntime session for many nodes
    FOREIGN = 3  # what onnxruntime cannot run
    KERNEL = 4


Group = tuple[Kind, list[ir.Node]]

_TURNS = 4
_NUMPY_UP_TO = 4096  # elements


def is_foreign(node: ir.Node, opset: int) -> bool:
    """Whether a node, or one nested in it, is beyond onnxruntime."""
    inner = (child for body in values.subgraphs(node) for child in body)
    return node.domain == DOMAIN or not legalize.runs(node, opset) or any(is_foreign(child, opset) for child in inner)


def has_own_kernel(node: ir.Node) -> bool:
    floats = {value.dtype for value in node.inputs if value and value.dtype and value.dtype.is_floating_point()}
    return bool(own(node) and kernels.find(node.op_type)) and floats in ({ir.DataType.FLOAT}, {ir.DataType.DOUBLE})


def schedule(nodes: Sequence[ir.Node], opset: int, native: bool) -> Iterator[Group]:
    """Without `native`, onnxruntime runs all that it can."""
    kinds = {node: _kind(node, opset, native) for node in nodes}
    waiting = dict(kinds)
    stretch = list[ir.Node]()
    for node in nodes:
        if (kind := waiting.pop(node, None)) is None:
            continue
        group = [node]
        if kind is Kind.KERNEL:
            group += _epilogue(node, waiting)
            yield from _staged(stretch, kinds)
            yield kind, group
            stretch = []
        else:
            stretch.append(node)
        for member in group[1:]:
            del waiting[member]
        # Sizes and sums are taken at once, while the tensor is at hand, rather than keep it alive or read it again.
        readers = (user for output in group[-1].outputs for user in output.consumers() if _is_summary(user, kinds))
        stretch += [user for user in readers if waiting.pop(user, None) is not None]
    yield from _staged(stretch, kinds)


def _is_summary(node: ir.Node, kinds: Mapping[ir.Node, Kind]) -> bool:
    is_sum = kinds.get(node) is Kind.FUSED and fusion.is_sum(node)
    return node.op_type in ("Shape", "Size") or (
        is_sum and not any(v and v.producer() in kinds for v in node.inputs[1:])
    )


def _kind(node: ir.Node, opset: int, native: bool) -> Kind:
    if has_own_kernel(node):
        return Kind.KERNEL
    if is_foreign(node, opset):
        return Kind.FOREIGN
    if not native or node.domain:
        return Kind.SEGMENT
    if _has_kernel(node):
        return Kind.KERNEL
    is_direct = direct.find(node) is not None
    if fusion.is_fusable(node):
        size = dims.static_size(fusion.loop_shape(node))
        return Kind.DIRECT if is_direct and size is not None and size <= _NUMPY_UP_TO else Kind.FUSED
    return Kind.DIRECT if is_direct else Kind.SEGMENT


def _normalizes_like_its_gain(node: ir.Node, x: Any, *parameters: Any) -> bool:
    return all(shape == x[node.attributes.get_int("axis", -1) :] for shape in parameters)


def _counts_no_overhang(node: ir.Node, x: Any) -> bool:
    return len(x) <= 5 and not (node.attributes.get_int("ceil_mode") and node.attributes.get_int("count_include_pad"))


# The standard ops that `kernels.layers` runs, each with a test on the node and its inputs' shapes.
_LAYERS: dict[str, Callable[..., bool]] = {
    "AveragePool": _counts_no_overhang,
    "Conv": lambda node, x, *_: len(x) <= 5,
    "ConvTranspose": lambda node, x, *_: len(x) <= 5,
    "LayerNormalization": _normalizes_like_its_gain,
    "LogSoftmax": lambda node, x: True,
    "MatMul": lambda node, a, b: len(a) > 1 and len(b) > 1,
    "MaxPool": lambda node, x: len(x) <= 5,
    "Softmax": lambda node, x: True,
}


def _has_kernel(node: ir.Node) -> bool:
    if node.op_type not in _LAYERS or any(map(values.is_used, node.outputs[1:])):
        return False
    shapes = [values.shape_of(value) for value in node.inputs if value is not None]
    return node.outputs[0].dtype == ir.DataType.FLOAT and None not in shapes and _LAYERS[node.op_type](node, *shapes)


def _epilogue(node: ir.Node, waiting: Mapping[ir.Node, Kind]) -> list[ir.Node]:
    """The bias and the Relu after a product, which its kernel applies while the result is in registers."""
    found = []
    value = node.outputs[0]
    for op_type in {"MatMul": ("Add", "Relu"), "Conv": ("Relu",)}.get(node.op_type, ()):
        user = value.consumers()[0] if len(value.uses()) == 1 and not value.is_graph_output() else None
        if user is not None and user in waiting and user.op_type == op_type and not user.domain:
            others = [other for other in user.inputs if other is not None and other is not value]
            row = (values.shape_of(value) or ())[-1:]
            if all(row and values.shape_of(other) == row and other.producer() not in waiting for other in others):
                found.append(user)
                value = user.outputs[0]
    return found


def _staged(nodes: Sequence[ir.Node], kinds: Mapping[ir.Node, Kind]) -> Iterator[Group]:
    stages: dict[ir.Node | None, int] = {}
    for node in nodes:
        sources = [source for value in values.reads(node) if (source := value.producer()) in stages]
        kind = kinds[node]
        if kind is Kind.DIRECT and any(stages[source] % _TURNS == Kind.SEGMENT for source in sources):
            kind = Kind.SEGMENT  # rather than cut it in two
        earliest = max((stages[s] + (kinds[s] is Kind.FUSED and not _share_loop(s, node)) for s in sources), default=0)  # type: ignore[index,arg-type]
        stages[node] = earliest + (kind - earliest) % _TURNS
    for node in reversed(nodes):  # what only a later loop needs is computed in that loop, and never stored
        if kinds[node] is Kind.FUSED and not node.outputs[0].is_graph_output():
            users = node.outputs[0].consumers()
            if all(kinds.get(user) is Kind.FUSED and user in stages and _share_loop(node, user) for user in users):
                stages[node] = min((stages[user] for user in users), default=stages[node])
    groups: dict[tuple[int, Any], list[ir.Node]] = defaultdict(list)
    for node in nodes:
        kind = Kind(stages[node] % _TURNS)
        together = fusion.loop_shape(node) if kind is Kind.FUSED else None if kind is Kind.SEGMENT else node
        groups[stages[node], together].append(node)
    for (stage, _), members in sorted(groups.items(), key=lambda item: item[0][0]):
        yield Kind(stage % _TURNS), members


def _share_loop(source: ir.Node, user: ir.Node) -> bool:
    return (
        fusion.is_fusable(user) and not fusion.is_sum(source) and fusion.loop_shape(source) == fusion.loop_shape(user)
    )
