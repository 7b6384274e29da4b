"""The tables of rules, and how a rule meets a node.

A rule has its op's signature, and returns None to leave the node as it is. If its first parameter is called `outputs`,
it is given the node's outputs, for their number, types and shapes. An op outside the standard domain is entered as
`domain.Op`.
"""

from __future__ import annotations

import onnx_ir as ir

from graphport.ir import Tensor, constant
from graphport.ir.rewrite import Results, attributes_of, inputs_of, outputs_of
from graphport.ir.rules import RuleTable
from graphport.ir.signatures import signature
from graphport.ir.tensor import builder_of

PLAIN_FORMS = RuleTable()
DECOMPOSITIONS = RuleTable()

plain_form = PLAIN_FORMS.on
decomposition = DECOMPOSITIONS.on


def qualified_name(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def apply_rule(table: RuleTable, node: ir.Node) -> Results | None:
    """What the table's rule makes of the node. An attribute that the rule would drop is refused."""
    rule = table.get(qualified_name(node))
    if rule is None:
        return None
    attributes = attributes_of(node)
    arguments = inputs_of(node)
    if next(iter(rule.signature.parameters), None) == "outputs":
        arguments.insert(0, outputs_of(node))
    results: Results | None = rule(*arguments, **rule.select(attributes))
    if results is not None:
        rule.refuse_unread(attributes, _defaults(node))
    return results


def fixed(x: Tensor) -> Tensor:
    """An input that configures an op, such as a scale or a bound, is no weight even if a file stores it as one."""
    return x if x.known is None else constant(x.known)


def _defaults(node: ir.Node) -> dict[str, object]:
    opset = builder_of(()).model.opset_imports.get(node.domain, 1)
    found = signature(node.op_type, opset, node.domain)
    return {} if found is None else found.defaults
