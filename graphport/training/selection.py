"""Which weights are trained, and the learning rate that suits them."""

from __future__ import annotations

import fnmatch
import glob
from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from graphport.autodiff.pytorch import PARAMETER
from graphport.autodiff.weights import influential, parameters
from graphport.errors import InvalidInput, abridged
from graphport.ir import Graph
from graphport.ir.names import listed
from graphport.ir.rules import op_set
from graphport.passes.dequantize import quantized_advice
from graphport.training.fresh import is_fresh

_REARRANGING = op_set("Cast Identity Reshape Squeeze Transpose Unsqueeze")
_SHOWN = 8

# Adam's rate, by the least number of pretrained parameters that it is for. Larger steps would undo their training.
_RATES = {50_000_000: 3e-5, 100_000: 1e-4, 0: 1e-3}


def aliases(graph: Graph) -> dict[str, list[str]]:
    """What else each weight answers to: its name in its framework, and the nodes that read it."""
    return {name: _aliases(weight) for name, weight in graph.model.graph.initializers.items()}


def choose(graph: Graph, patterns: str | Iterable[str] | None, other_names: Mapping[str, list[str]]) -> list[str]:
    """A pattern picks among the parameters; one that matches none of them may pick statistics and constants too."""
    usual = parameters(graph)
    possible = influential(graph)
    if patterns is None:
        if not usual:
            others = f"; `trainable` can name {_some(possible)}" if possible else ""
            advice = others + quantized_advice(graph)
            raise InvalidInput(f"There is nothing to train: the loss depends on no parameters{advice}")
        return usual
    chosen = set[str]()
    for pattern in listed(patterns):
        chosen.update(_matching(str(pattern), usual, possible, other_names))
    if not chosen:
        raise InvalidInput("There is nothing to train: `trainable` is empty")
    return [name for name in possible if name in chosen or is_fresh(graph, name)]


def suitable_rate(pretrained_parameters: int) -> float:
    return next(rate for least, rate in _RATES.items() if pretrained_parameters >= least)


def _matching(pattern: str, usual: list[str], possible: list[str], other_names: Mapping[str, list[str]]) -> list[str]:
    for exact in (pattern, f"{pattern}:0"):
        if exact in possible:
            return [exact]
    for candidates in (usual, possible):
        for spelling in (glob.escape(pattern), pattern, f"{pattern}:0"):
            found = [name for name in candidates if fnmatch.filter([name, *other_names.get(name, ())], spelling)]
            if found:
                return found
    raise InvalidInput(
        f"No weight that the loss depends on matches {pattern!r}; they are {_some(usual or possible) or 'none'}. "
        "`graphport inspect --weights` lists them"
    )


def _aliases(weight: ir.Value) -> list[str]:
    names = [weight.metadata_props[PARAMETER]] if PARAMETER in weight.metadata_props else []
    readers = list(weight.consumers())
    while readers:
        node = readers.pop()
        if node.op_type in _REARRANGING:
            readers += node.outputs[0].consumers()
        elif node.name and node.name != node.outputs[0].name:  # a node without a name goes by its output's
            names.append(node.name)
    return names


def _some(names: Sequence[str]) -> str:
    return abridged([repr(name) for name in names], _SHOWN)
