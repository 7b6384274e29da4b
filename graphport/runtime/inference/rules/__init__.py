"""The layers that stand for ONNX's ops."""

import onnx_ir as ir

from graphport.ir import values
from graphport.runtime.inference.rules import images, moves, resampling, rows  # noqa: F401 (they fill the table)
from graphport.runtime.inference.rules.elementwise import is_elementwise
from graphport.runtime.inference.rules.table import RULES


def has_rule(node: ir.Node) -> bool:
    if is_elementwise(node):
        return True
    found = None if node.domain else RULES.get(node.op_type)
    has_one_result = node.op_type == "Split" or not any(map(values.is_used, node.outputs[1:]))
    return found is not None and has_one_result and found.covers(node)
