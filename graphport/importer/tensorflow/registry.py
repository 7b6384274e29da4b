"""`@tf_rule`: how one TensorFlow op becomes IR. Rules live in `rules/`, by family; `importer.driver` has the basics.

- Inputs come in the OpDef's order, and one that is a list comes as a list. `values.py` has the kinds besides `Tensor`.
- Attributes are decoded as `schemas.tensorflow.attributes` describes. The OpDef's defaults fill the gaps; the rule's
  own default serves for an op that has no such attribute.
- Three more keywords are on offer: `op_name`, `wanted` (the numbers of the outputs in use) and `importer`.

A rule returns its output, or a sequence of them in the OpDef's order. Outputs that it cannot give may be None, or left
off the end; the node is refused only if they are in use.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable
from functools import cache
from typing import TypeVar

from graphport.ir.rules import Rule, RuleFunction, RuleTable, Static, load_rules, op_set

__all__ = ["Static", "find_rule", "rule_names", "tf_rule"]

_Function = TypeVar("_Function", bound=RuleFunction)

_PLACEMENT = op_set("allowed_devices container sharding unspecified_dims use_cudnn_on_gpu use_locking")
_SPEED_HINTS = op_set(
    "a_is_sparse b_is_sparse grad_a grad_b grad_x grad_y sparse_gradient initial_num_buckets max_load_factor "
    "clear_after_read identical_element_shapes use_node_name_sharing"
)
_LOGGING = op_set(
    "debug_* tfdbg_* tensor_debug_mode tensor_name tensor_array_name device_name gated_grpc circular_buffer_size "
    "io_index io_of_node is_input output_slot output_stream first_n message summarize"
)
_HARMLESS = (*_PLACEMENT, *_SPEED_HINTS, *_LOGGING)

# Attributes that only some ops may leave unread, with those ops.
_HARMLESS_FOR = {
    # Taken from the node itself, as a weight or an input
    "value": op_set("Const HostConst"),
    # They repeat what the operands show
    "shape": op_set("AccumulateNV2 ParallelConcat Placeholder PlaceholderV2 PlaceholderWithDefault"),
    "element_dtype": op_set("TensorListReserve"),
    "output_shapes": op_set("OptionalGetValue"),
    "input_ragged_rank": op_set("RaggedTensorFromVariant"),
    "internal_type": op_set("SparseCross"),
    "validate_shape": op_set("Assign AssignVariableOp"),
    **dict.fromkeys(("ksize", "padding", "strides"), op_set("MaxPoolGradWithArgmax MaxPoolGradGradWithArgmax")),
    # Their other values allow any result, and so the default's too
    "init": op_set("Empty"),
    "sorted": op_set("TopK TopKV2"),
    "partial_pivoting": op_set("TridiagonalSolve"),
    "validate_indices": op_set("Gather ResourceGather"),
    # Logging
    "end": op_set("PrintV2"),
    "op_name": op_set("DebugIdentityV2"),
}

# Most networks need no others, and importing those too would add a tenth to the time that graphport takes to start.
_COMMON_FAMILIES = """
    activations arithmetic bits checks convolution indexing lists normalization pooling products reductions shapes
    slicing special structure variables
"""

RULES = RuleTable(ignores=_HARMLESS)
VARIANT_RULES = RuleTable(ignores=_HARMLESS)  # for nodes whose `T` or `element_dtype` is variant


def tf_rule(*ops: str, variant: bool = False, ignores: Iterable[str] = ()) -> Callable[[_Function], _Function]:
    table = VARIANT_RULES if variant else RULES
    harmless = [attribute for attribute, owners in _HARMLESS_FOR.items() if not owners.isdisjoint(ops)]
    return table.on(*ops, ignores=(*ignores, *harmless))


def find_rule(op: str, variant: bool = False) -> Rule | None:
    _load_common_families()
    if variant or op not in RULES:
        _load_all_families()
    if variant and op in VARIANT_RULES:
        return VARIANT_RULES[op]
    return RULES.get(op)


def rule_names() -> set[str]:
    _load_all_families()
    return {*RULES, *VARIANT_RULES}


@cache
def _load_common_families() -> None:
    for family in _COMMON_FAMILIES.split():
        importlib.import_module(f"{__package__}.rules.{family}")


@cache
def _load_all_families() -> None:
    load_rules(f"{__package__}.rules")
