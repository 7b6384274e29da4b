"""Turns what no input can change into initializers."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np
import onnx_ir as ir

from graphport.ir import Array, Graph, Tensor, attributes, constant, dims, fold, values, weight
from graphport.ir.own import DOMAIN
from graphport.ir.proto import LARGE
from graphport.ir.rules import RuleFunction

_HEIR = "heir"  # in a computed weight's `meta`: the name that it takes if the weight that it came from is gone
_MOST_COPIES = 12  # of one large weight: each stays in memory until the sweep ends


def _pad(
    x: Array, pads: Array, value: Array | None = None, axes: Array | None = None, mode: str = "constant"
) -> Array | None:
    if mode != "constant" or axes is not None:
        return None
    return np.pad(x, pads.reshape(2, -1).T, constant_values=0 if value is None else value)


def _clip(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    return x if low is None and high is None else np.clip(x, low, high)


def _trilu(x: Array, k: Array | None = None, upper: int = 1) -> Array:
    diagonal = 0 if k is None else k.item()
    return np.triu(x, diagonal) if upper else np.tril(x, diagonal)


def _norm(x: Array, axes: Array | None = None, **attributes: int) -> Array | None:
    """Weight normalization leaves one for each layer."""
    if x.dtype.kind != "f":
        return None
    squares = fold.COMPUTES["ReduceSum"](np.square(x, dtype=np.float64), axes, **attributes)
    return np.sqrt(np.asarray(squares))


# onnxruntime folds the rarer ops itself, when it loads a model.
_MOVES: dict[str, RuleFunction] = fold.MOVES | {
    "Flatten": lambda x, axis=1: x.reshape(np.prod(x.shape[:axis], dtype=int), -1),
    "Transpose": lambda x, perm=None: x.transpose(perm),  # a view: the writer copies one weight at a time
}
_COMPUTES: dict[str, RuleFunction] = fold.COMPUTES | {
    "Clip": _clip,
    "Cos": np.cos,
    "Exp": np.exp,
    "Log": np.log,
    "MatMul": np.matmul,
    "Pad": _pad,
    "Pow": lambda x, y: np.power(x, y) if x.dtype.kind == "f" else None,
    "ReduceL2": _norm,
    "Relu": lambda x: np.maximum(x, 0),
    "Sin": np.sin,
    "Tanh": np.tanh,
    "Trilu": _trilu,
}
_BY_DOMAIN: dict[str, dict[str, RuleFunction]] = {"": _COMPUTES | _MOVES, DOMAIN: {"floor_through": np.floor}}


class Folding:
    """A rule that computes the nodes that read only weights and constants, unless the model would grow by it."""

    def __init__(self) -> None:
        self._spent: dict[ir.Value, int] = {}  # bytes of each input that have paid for results
        self._copies: dict[ir.Value, int] = {}  # how many large arrays lie behind each result

    def __call__(self, node: ir.Node) -> list[Tensor] | None:
        function = _BY_DOMAIN.get(node.domain, {}).get(node.op_type)
        if function is None:
            return None
        given = [value for value in node.inputs if value is not None]
        if not _is_foldable(node, given):
            return None
        copies = max((self._copies.get(value, 0) for value in given), default=0)
        if copies >= _MOST_COPIES or not self._affords(node, given):
            return None

        arrays = [None if value is None else values.known(value) for value in node.inputs]
        results = fold.apply(function, arrays, attributes.decode(node.attributes))
        if results is None:
            return None
        tensors = []
        for array, output in zip(results if isinstance(results, list) else [results], node.outputs):
            with np.errstate(all="ignore"):
                tensors.append(derived(np.asarray(array, Tensor(output).dtype), given))
        self._copies |= {x.value: copies + 1 for x in tensors if _bytes(x.value) > LARGE}
        return tensors

    def _affords(self, node: ir.Node, given: Sequence[ir.Value]) -> bool:
        """A large result must be paid for by inputs that go: those whose other readers will fold in the same way."""
        owed = 0
        for output in node.outputs:
            size = dims.static_size(values.shape_of(output))
            if size is None:
                return False
            owed += size * Tensor(output).dtype.itemsize
        if owed <= LARGE:
            return True

        funds = {}
        for value in given:
            if not value.is_graph_output() and all(user.op_type == node.op_type for user, _ in value.uses()):
                funds[value] = _bytes(value) - self._spent.get(value, 0)
        if sum(funds.values()) + LARGE < owed:
            return False
        for value, fund in funds.items():
            paid = min(fund, owed)
            self._spent[value] = self._spent.get(value, 0) + paid
            owed -= paid
        return True


def _is_foldable(node: ir.Node, given: Sequence[ir.Value]) -> bool:
    if any(value.const_value is None or value.is_graph_input() for value in given):
        return False
    if node.op_type == "Identity" and node.outputs[0].is_graph_output():
        return False
    return node.op_type in _MOVES or all(values.is_plain(Tensor(value).dtype) for value in (*given, *node.outputs))


def derived(array: Array, sources: Sequence[ir.Value]) -> Tensor:
    """A tensor computed from `sources`. It succeeds the chief weight among them, in name and metadata."""
    weights = [value for value in sources if values.is_weight(value)]
    if not weights:
        return constant(array)
    chief = max(weights, key=lambda value: (_bytes(value), values.stated_trainable(value) is not False))
    return successor(array, chief)


def successor(array: Array, chief: ir.Value) -> Tensor:
    """A weight with the metadata of an initializer, and with its name once that is gone."""
    name = chief.meta.get(_HEIR, chief.name)
    result = weight(name, array)
    result.value.meta[_HEIR] = name
    result.value.metadata_props.update(chief.metadata_props)
    return result


def inherit_names(graph: Graph) -> None:
    """Give each computed weight the name of the one that it succeeds, if that is gone."""
    main = graph.model.graph
    for value in list(main.initializers.values()):
        name = value.meta.pop(_HEIR, None)
        if name and name not in main.initializers:
            value.name = name


def freeze(graph: Graph) -> None:
    """Store each constant once, as an initializer. Equal weights stay apart: training would tie them together."""
    inherit_names(graph)
    main = graph.model.graph
    stored: dict[Hashable, ir.Value] = {}
    for body in values.graphs_in(main):
        nodes = [node for node in body if node.op_type == "Constant" and not node.outputs[0].is_graph_output()]
        for node in nodes:
            old = node.outputs[0]
            tensor = old.const_value
            assert tensor is not None
            # Shape inference sees only a graph's own initializers, and the writer streams only the main graph's.
            home = main if tensor.nbytes >= LARGE else body
            key = old if tensor.dtype.is_string() else (home, tensor.dtype, tensor.shape.numpy(), tensor.tobytes())
            if key not in stored:
                stored[key] = values.holding(tensor, old.name)
                if tensor.dtype.is_floating_point():
                    values.set_trainable(stored[key], False)
                home.register_initializer(stored[key])
            old.replace_all_uses_with(stored[key])
        body.remove(nodes)


def hoist_weights(graph: Graph) -> None:
    """Move the weights of subgraphs to the main graph, where they can be variables and have gradients."""
    main = graph.model.graph
    for body in list(values.graphs_in(main))[1:]:
        for name, value in list(body.initializers.items()):
            if values.is_weight(value) and not value.is_graph_output():
                del body.initializers[name]
                main.register_initializer(value)  # `prepare` made the names unique


def _bytes(value: ir.Value) -> int:
    return 0 if value.const_value is None else value.const_value.nbytes
