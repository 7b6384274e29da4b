"""Rewrites standard ops into simpler standard ops, so that a writer only lists the ops that its format has.

There are two tables. A *plain form* takes the variants out of an op (a Max of three operands, a Pad that also crops),
and is applied before a writer sees the node. A *decomposition* replaces an op that the writer lacks or declines. A new
file in this folder is found by itself.
"""

from __future__ import annotations

import onnx
import onnx_ir as ir

from graphport.errors import Unsupported
from graphport.ir.own import own
from graphport.ir.rewrite import Results, call, expand
from graphport.ir.rules import load_rules
from graphport.ir.signatures import has_function
from graphport.passes.decompose.registry import DECOMPOSITIONS, PLAIN_FORMS, apply_rule

load_rules(__name__)


def in_plain_form(node: ir.Node) -> Results | None:
    """The node's results by way of its op's plain form. None if it has that form already."""
    return apply_rule(PLAIN_FORMS, node)


def decomposed(node: ir.Node) -> Results | None:
    """The node's results in simpler ops: by our rule, or else by the op's definition. None if there is neither."""
    declared = own(node)
    if declared is not None and declared.compute is None:
        return call(declared.body, node)
    results = apply_rule(DECOMPOSITIONS, node)
    if results is None:
        results = expand(node)
    if results is None and not node.domain and _is_function(node.op_type):
        raise Unsupported("ONNX's definition of it needs more of its inputs' shapes; --shape gives them")
    return results


def decomposable_ops() -> set[str]:
    """Each with its domain in front, unless it is a standard op."""
    functions = {schema.name for schema in onnx.defs.get_all_schemas() if _is_function(schema.name)}
    return functions | set(DECOMPOSITIONS)


def _is_function(op_type: str) -> bool:
    """Whether ONNX defines this standard op by others."""
    return onnx.defs.has(op_type) and has_function(onnx.defs.get_schema(op_type))
