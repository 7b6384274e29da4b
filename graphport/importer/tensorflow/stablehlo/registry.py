"""The table of StableHLO's operations. `importer.driver` has the basics of a rule.

- Attributes are decoded as `reader` does it. One that is absent takes the rule's default.
- More keywords are on offer: `types` (the results'), `regions`, a custom call's `options`, and `translator`.
- A `custom_call` is entered as "@target", and a `composite` may be as "@name"; else its decomposition is used.
- The operands of an `ELEMENTWISE` rule may lack the axes along which they are only repeated.
"""

from __future__ import annotations

from graphport.ir.rules import RuleTable

# They ask for less precision than we give, or say how to lay out or distribute the work.
_HARMLESS = (
    "algorithm",
    "precision_config",
    "result_accuracy",
    "indices_are_sorted",
    "unique_indices",
    "known_*expanding_dimensions",
    "jax.*",
    "mhlo.*",
    "sdy.*",
    "xla_shape",
)
CALL_ATTRIBUTES = ("api_version", "call_target_name", "has_side_effect", "operand_layouts", "result_layouts")

RULES = RuleTable(ignores=_HARMLESS)
ELEMENTWISE = RuleTable(ignores=_HARMLESS)
