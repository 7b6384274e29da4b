"""What makes a graph run fast, in the order in which it is applied. Each `rewrite` is one sweep."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from graphport.ir import Graph
from graphport.ir.rewrite import Rule, rewrite
from graphport.passes.freeze import Folding, freeze
from graphport.passes.fusions import affine, einsum, recurrent, strides, windows
from graphport.passes.fusions.formulas import Formulas
from graphport.passes.layout import cancel_transposes
from graphport.passes.lower import lower
from graphport.passes.patterns import first_of
from graphport.passes.shaping import Sizes, fixed_reshapes, merged_reshapes
from graphport.passes.simplify import redundant, sharing

_CELL_BY_CELL = ("cube", "erfc", "squaredsubtract", "stop_gradient")


def optimize(graph: Graph) -> None:
    """For a prepared graph. Every weight stays as it is, so the result can be differentiated and trained."""
    simplify(graph)
    recognize(graph)
    cancel_transposes(graph, _CELL_BY_CELL)
    simplify(graph, windows.rules)


def optimize_for_inference(graph: Graph, keep: Callable[[ir.Node], bool] = lambda node: False) -> None:
    """For a prepared graph whose weights will not change again. It lowers the own ops, but for those to `keep`."""
    simplify(graph, Folding())
    recognize(graph)
    lower(graph, keep)
    cancel_transposes(graph, _CELL_BY_CELL)
    simplify(graph, Folding(), windows.rules, affine.squeezes, fixed_reshapes)
    rewrite(graph, first_of(affine.rules, strides.rules, recurrent.guards))
    strides.stride_early(graph)
    freeze(graph)


def simplify(graph: Graph, *more: Rule) -> None:
    """Drop repeated and needless nodes, and apply `more` in the same sweep."""
    rewrite(graph, sharing(first_of(redundant, *more, Sizes(), merged_reshapes)))


def recognize(graph: Graph) -> None:
    """In a simplified graph, find the spelled-out forms of GELU, layer norm, LSTM and the like."""
    rewrite(graph, first_of(Formulas(), einsum.rules, windows.dilations, recurrent.fuse_loop))
