"""Tells whether an output holds probabilities or logits, from how the model computes it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from graphport.ir import Tensor, values
from graphport.ir.rewrite import inputs_of, repeat
from graphport.ir.rules import op_set

Ingredients = Sequence[ir.Value | None]

_SQUASHING = op_set("HardSigmoid Sigmoid Softmax")

# Each cell of these ops' results is a cell of their first input.
_MOVING = op_set(
    "Cast CastLike Compress DepthToSpace Dropout Expand Flatten Gather GatherElements GatherND Identity Reshape "
    "ReverseSequence Slice SpaceToDepth Split Squeeze Tile Transpose Unsqueeze check"
)
# These give probabilities if their first input holds them.
_KEEPING = _MOVING | op_set(
    "AveragePool Clip ConcatFromSequence GlobalAveragePool GlobalMaxPool GridSample MaxPool Pad ReduceMax ReduceMean "
    "ReduceMin ReduceProd ReduceSum Resize SequenceAt SplitToSequence TopK"
)
# These mix probabilities with each other, or with masks and fractions. A row gives the inputs that are mixed.
_MIXING = {
    **dict.fromkeys(op_set("Add Concat Einsum MatMul Max Mean Min Mul SequenceConstruct Sum"), slice(None)),
    **dict.fromkeys(op_set("ScatterElements ScatterND"), slice(0, None, 2)),
    "SequenceInsert": slice(2),
    "Where": slice(1, None),
}


def holds_probabilities(output: Tensor) -> bool:
    """Whether all that the output is made of are probabilities, masks and fractions, with some probabilities."""
    assert output.value.graph is not None
    states = _loop_states(output.value.graph)
    found = False
    pending = [output.value]
    seen = set(pending)
    while pending:
        value = pending.pop()
        if _is_squashed(value):
            found = True
        elif not _is_fraction(value):
            parts = states.get(value) or _ingredients(value)
            if parts is None:
                return False
            fresh = {part for part in parts if part is not None} - seen
            seen |= fresh
            pending += fresh
    return found


def moved_from(output: Tensor, op_type: str, instead: Callable[[ir.Node], Tensor]) -> Tensor | None:
    """If the output only rearranges results of this op: the same arrangement of what `instead` gives for each."""
    sources = set[ir.Node]()
    moves = set[ir.Node]()
    pending: list[ir.Value | None] = [output.value]
    while pending:
        value = pending.pop()
        node = None if value is None else value.producer()
        if node is None or not (node.op_type in (op_type, "Concat") or node.op_type in _MOVING):
            return None
        if node.op_type == op_type:
            sources.add(node)
        elif node not in moves:
            moves.add(node)
            pending += node.inputs if node.op_type == "Concat" else node.inputs[:1]
    replaced = dict[Tensor, Tensor]()
    for node in list(output.value.graph or ()):
        if node in sources:
            replaced[Tensor(node.outputs[0])] = instead(node)
        elif node in moves and node.op_type == "Dropout":  # which would scale a logarithm
            replaced[Tensor(node.outputs[0])] = replaced[inputs_of(node)[0]]
        elif node in moves:
            operands = [replaced.get(x, x) for x in inputs_of(node)]
            replaced.update(zip(map(Tensor, node.outputs), repeat(node, operands)))
    return replaced[output].assume(output.known_shape)


def _is_squashed(value: ir.Value) -> bool:
    """Softmax and the sigmoids, as ops or spelled out."""
    node = value.producer()
    if node is None:
        return False
    if node.op_type == "Exp":
        return _op_behind(node.inputs[0]) == "LogSoftmax"
    if node.op_type == "Reciprocal":
        return _is_one_plus_exp(node.inputs[0])
    if node.op_type == "Div":
        dividend, divisor = node.inputs
        total = _node_behind(divisor)
        is_share = total is not None and total.op_type == "ReduceSum" and total.inputs[0] is dividend
        return (is_share and _op_behind(dividend) == "Exp") or (_is_number(dividend, 1) and _is_one_plus_exp(divisor))
    return node.op_type in _SQUASHING


def _is_fraction(value: ir.Value) -> bool:
    """A mask, or a fixed number from 0 to 1."""
    node = value.producer()
    if value.dtype is not None and not value.dtype.is_floating_point():
        return True
    if node is not None and node.op_type in ("ConstantOfShape", "SequenceEmpty"):
        fill = node.attributes.get_tensor("value")
        return fill is None or 0 <= fill.numpy().item() <= 1
    array = values.known(value)
    if array is None or (values.is_weight(value) and array.size > 1 and array.any()):
        return False
    return bool(((array >= 0) & (array <= 1)).all())


def _ingredients(value: ir.Value) -> Ingredients | None:
    """The values that decide whether this one holds probabilities, or None if it cannot."""
    node = value.producer()
    if node is None:
        return None
    if node.op_type in _KEEPING:
        return node.inputs[:1]
    if node.op_type in _MIXING:
        return node.inputs[_MIXING[node.op_type]]
    if node.op_type == "Sub" and _is_number(node.inputs[0], 1):
        return node.inputs[1:]
    if node.op_type == "Div":
        divisor = None if node.inputs[1] is None else values.known(node.inputs[1])
        if divisor is None:  # such as the sum of a mask
            return node.inputs
        return node.inputs[:1] if (divisor >= 1).all() else None
    position = value.index() or 0
    if node.op_type in ("If", "Scan"):
        return [body.outputs[position] for body in values.subgraphs(node)]
    if node.op_type == "Loop":
        return [body.outputs[position + 1] for body in values.subgraphs(node)]
    return None


def _loop_states(main: ir.Graph) -> dict[ir.Value, Ingredients]:
    """What each state of a loop starts as, and what an iteration hands on in its place."""
    states = dict[ir.Value, Ingredients]()
    for node in main.all_nodes():
        if node.op_type == "Loop":
            body = node.attributes["body"].as_graph()
            states.update(zip(body.inputs[2:], zip(node.inputs[2:], body.outputs[1:])))
    return states


def _node_behind(value: ir.Value | None) -> ir.Node | None:
    node = None if value is None else value.producer()
    while node is not None and node.op_type in _MOVING:
        node = node.inputs[0].producer()  # type: ignore[union-attr]
    return node


def _op_behind(value: ir.Value | None) -> str | None:
    node = _node_behind(value)
    return None if node is None else node.op_type


def _is_one_plus_exp(value: ir.Value | None) -> bool:
    node = _node_behind(value)
    if node is None or node.op_type != "Add":
        return False
    return any(_is_number(term, 1) for term in node.inputs) and "Exp" in map(_op_behind, node.inputs)


def _is_number(value: ir.Value | None, number: float) -> bool:
    array = None if value is None else values.known(value)
    return array is not None and bool((array == number).all())
