"""How a gradient rule is declared.

A rule takes the incoming gradient, the forward result, then the op's own inputs, and as keywords those attributes that
it names. It returns one gradient for each input; None, or a short tuple, means zero. The driver sums broadcast inputs
back to their shapes and drops what nobody asked for. A rule that names the keyword `wanted` is told which inputs those
are, and one that names `node` gets the node itself.

An op without a rule is differentiated through its definition, if it has one: the function given to `@definition`,
an own op's lowering, or the function by which ONNX defines it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from graphport.ir import Tensor
from graphport.ir.rules import RuleFunction, RuleTable, op_set
from graphport.ir.shapes import BROADCASTING

Update = Callable[[Tensor | None], Tensor]  # adds to an input's gradient so far, where that beats making a whole one
Gradients = Sequence[Tensor | Update | None]
Incoming = Sequence[Tensor | None]  # a gradient for each of an op's outputs; None means zero
_Function = TypeVar("_Function", bound=RuleFunction)

RULES = RuleTable()
DEFINITIONS = RuleTable()
BROADCASTING_OPS = set(BROADCASTING)
SEVERAL_OUTPUTS: set[str] = set()

# Ops whose results do not change with a small change of their inputs. So do all that give no floats.
FLAT = op_set(
    "Bernoulli Ceil ConstantOfShape EyeLike Floor Hardmax MelWeightMatrix RandomNormalLike RandomUniformLike Round "
    "Sign stop_gradient"
)


def gradient(*op_types: str, broadcasts: bool = False, several: bool = False) -> Callable[[_Function], _Function]:
    """`broadcasts` has the driver un-broadcast for an op that is not elementwise.

    With `several`, the incoming gradient and the result are lists with an entry for each output.
    """
    if broadcasts:
        BROADCASTING_OPS.update(op_types)
    if several:
        SEVERAL_OUTPUTS.update(op_types)
    return RULES.on(*op_types)


def definition(op_type: str) -> Callable[[_Function], _Function]:
    """Declare an op's forward computation in ops that have rules."""
    return DEFINITIONS.on(op_type)
