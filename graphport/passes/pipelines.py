"""Every order in which passes are run, each named once. A `rewrite` is one sweep over the graph.

The names that start with `for_` say what the graph is being made ready for.
"""

from __future__ import annotations

import onnx_ir as ir

from graphport.errors import naming_file
from graphport.ir import Graph
from graphport.ir.graph import require_graph
from graphport.ir.own import own
from graphport.ir.prune import prune
from graphport.ir.rewrite import Rewriter, rewrite
from graphport.maths.checks import check
from graphport.passes import native
from graphport.passes.complex import split_complex
from graphport.passes.contrib import expand_contrib
from graphport.passes.freeze import Folding, freeze, hoist_weights
from graphport.passes.fusions import affine, einsum, recurrent, softmax, strides, windows
from graphport.passes.fusions.formulas import Formulas
from graphport.passes.gradient_stops import is_stop, read_stops
from graphport.passes.integers import suit_integer_kernels
from graphport.passes.layout import cancel_transposes
from graphport.passes.legalize import legalize
from graphport.passes.lower import is_backprop, keep_all, keep_none, lower, lower_keeping_stops
from graphport.passes.opset import prefer_default_opset, suit_runtime
from graphport.passes.patterns import NodeTest, first_of
from graphport.passes.prepare import prepare, prepared
from graphport.passes.shaping import Sizes, fixed_reshapes, merged_reshapes
from graphport.passes.short_maps import reject_short_maps
from graphport.passes.simplify import chosen_branch, redundant, sharing
from graphport.passes.zipmap import unzip_maps

_ELEMENTWISE_OWN_OPS = ("cube", "erfc", "squaredsubtract", "stop_gradient")


def optimized(graph: Graph) -> Graph:
    """The same function in fewer and faster nodes. Weights are folded together, so train before this."""
    require_graph(graph)
    with naming_file(graph.source):
        copy = prepared(graph)
        read_stops(copy)
        optimize_for_inference(copy, keep_all, for_onnxruntime=False)  # it may yet be written in any format
    return copy.free_when_dropped()


def for_session(graph: Graph, keep: NodeTest = keep_none, *, on_kernels: bool = False) -> None:
    """A prepared graph, to be run here. The own ops to `keep` are left for graphport's kernels."""
    if not graph.verbatim:
        optimize_for_inference(graph, keep)
        reject_short_maps(graph)
    lower(graph, keep)
    split_complex(graph)
    suit_runtime(graph)
    if on_kernels:
        rewrite(graph, native.fusible_forms(graph))
        simplify(graph, Folding())
    legalize(graph, portable=False)


def for_forward_kernels(graph: Graph) -> None:
    """A prepared graph, to be run on the kernels for inference. Even an ONNX author's own nodes are optimized."""
    expand_contrib(graph)
    optimize_for_inference(graph, for_onnxruntime=False)
    split_complex(graph)
    suit_runtime(graph)
    rewrite(graph, native.fusible_forms(graph))
    simplify(graph, Folding())
    legalize(graph, portable=False)
    freeze(graph)


def for_onnx_file(graph: Graph, opset: int | None) -> None:
    """Any graph, to be run by stock onnxruntime on any machine."""
    prepare(graph)
    read_stops(graph)
    if not graph.verbatim:
        optimize_for_inference(graph, is_stop)
        reject_short_maps(graph)
    lower_keeping_stops(graph)
    if opset is None:
        if not graph.verbatim:
            prefer_default_opset(graph)
        suit_runtime(graph)
    is_frozen = all(node.op_type != "Constant" for node in graph.nodes())
    legalize(graph)
    if is_frozen:
        freeze(graph)


def for_compression(graph: Graph) -> None:
    """Any graph, so that each layer is one standard op with its batch norm folded in."""

    def keep(node: ir.Node) -> bool:
        return is_backprop(node) or is_stop(node) or own(node) is check

    expand_contrib(graph)
    read_stops(graph)
    hoist_weights(graph)
    optimize_for_inference(graph, keep, for_onnxruntime=False)
    graph.verbatim = False


def for_translation(graph: Graph) -> None:
    """Any graph, for rules that know only standard ops and look for weights only in the main graph."""
    unzip_maps(graph)
    expand_contrib(graph)
    read_stops(graph)
    prune(graph.model.graph)
    hoist_weights(graph)


def for_differentiation(graph: Graph, *, trust_names: bool = False) -> None:
    """Any graph, for the gradient rules, which know no complex numbers either. `trust_names` is as for `prepare`."""
    prepare(graph, trust_names=trust_names)
    expand_contrib(graph)
    read_stops(graph)
    split_complex(graph)
    hoist_weights(graph)


def for_training(graph: Graph) -> None:
    """An optimized graph that is about to be differentiated: forms whose gradients cost less."""
    rewrite(graph, native.cheap_gradient_forms(graph))


def optimize(graph: Graph) -> None:
    """For a prepared graph. Every weight stays as it is, so the result can be differentiated and trained."""
    simplify(graph)
    recognize(graph)
    cancel_transposes(graph, _ELEMENTWISE_OWN_OPS)
    simplify(graph, windows.rules)


def optimize_for_inference(graph: Graph, keep: NodeTest = keep_none, *, for_onnxruntime: bool = True) -> None:
    """For a prepared graph whose weights will not change again. It lowers the own ops, but for those to `keep`."""
    simplify(graph, Folding())
    recognize(graph)
    lower(graph, keep)
    cancel_transposes(graph, _ELEMENTWISE_OWN_OPS)
    simplify(graph, Folding(), windows.rules, affine.squeezes, fixed_reshapes)
    rewrite(graph, first_of(affine.rules, strides.rules))
    strides.stride_early(graph)
    if for_onnxruntime:
        suit_integer_kernels(graph)
    freeze(graph)


def simplify(graph: Graph, *more: Rewriter) -> None:
    """Drop repeated and needless nodes, and apply `more` in the same sweep."""
    rewrite(graph, sharing(first_of(redundant, chosen_branch, *more, Sizes(), merged_reshapes)))


def recognize(graph: Graph) -> None:
    """In a simplified graph, find the spelled-out forms of GELU, layer norm, LSTM and the like."""
    rewrite(graph, first_of(Formulas(), softmax.rules, einsum.rules, windows.dilations, recurrent.fuse_loop))
