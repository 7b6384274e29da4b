"""A classifier that reads one token, such as [CLS], gives the others no gradient in its last layers.

So the pick moves ahead of the layers that treat each token on its own, and they compute that token alone.
"""

from __future__ import annotations

import onnx_ir as ir

from graphport.ir import Graph, GraphBuilder, Tensor, constant, op, values
from graphport.ir.prune import prune
from graphport.ir.rewrite import inputs_of, repeat
from graphport.ir.shapes import ELEMENTWISE


def pick_tokens_early(graph: Graph) -> None:
    main = graph.model.graph
    for pick in list(filter(_picks_a_token, main)):
        layers = _layers_before(pick)
        if any(node.op_type == "MatMul" for node in layers):
            with GraphBuilder(graph) as builder:
                builder.seek(pick)
                _narrow(pick, layers, builder)
            prune(main)


def _picks_a_token(node: ir.Node) -> bool:
    """As x[:, 0] does, from [batch, tokens, features]."""
    if node.domain or node.op_type != "Gather" or node.attributes.get_int("axis", 0) != 1:
        return False
    x, position = inputs_of(node)
    return len(x.known_shape or ()) == 3 and position.const is not None and position.rank == 0


def _layers_before(pick: ir.Node) -> list[ir.Node]:
    """The nodes, in order, that work token by token and of whose results nothing but this token is used."""
    tokens = inputs_of(pick)[0].shape[1]
    found = [pick]
    members = {pick}
    for node in reversed(pick.graph or ()):
        result, *others = node.outputs
        is_private = result.uses() and members.issuperset(result.consumers()) and not result.is_graph_output()
        if is_private and not any(map(values.is_used, others)) and _is_token_by_token(node, tokens):
            found.append(node)
            members.add(node)
    return found[:0:-1]


def _is_token_by_token(node: ir.Node, tokens: int | str) -> bool:
    shapes = [values.shape_of(value) for value in (*node.outputs[:1], *node.inputs) if value is not None]
    if node.domain or None in shapes:
        return False
    result, *operands = (shape or () for shape in shapes)
    if len(result) != 3 or result[1] != tokens:
        return False
    if node.op_type == "MatMul":
        return len(operands[1]) == 2
    if node.op_type == "LayerNormalization":
        return node.attributes.get_int("axis", -1) in (-1, 2) and all(len(shape) == 1 for shape in operands[1:])
    return node.op_type in ELEMENTWISE and all(shape[-2:-1] in ((), (1,), (tokens,)) for shape in operands)


def _narrow(pick: ir.Node, layers: list[ir.Node], builder: GraphBuilder) -> None:
    whole, position = inputs_of(pick)
    narrowed = dict[Tensor, Tensor]()

    def narrow(x: Tensor | None) -> Tensor | None:
        if x is None or x.shape[-2:-1] != whole.shape[1:2]:
            return x
        if x not in narrowed:
            narrowed[x] = op.Gather(x, position.unsqueeze(0), axis=x.rank - 2)
        return narrowed[x]

    for node in layers:
        first, *others = inputs_of(node)
        if node.op_type in ELEMENTWISE:
            others = list(map(narrow, others))
        narrowed[Tensor(node.outputs[0])] = repeat(node, [narrow(first), *others])[0]
    pick.replace_input_with(0, narrowed[whole].value)
    pick.replace_input_with(1, builder.place(constant(0).value))
