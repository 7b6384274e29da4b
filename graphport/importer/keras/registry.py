"""The table of rules, for layers (`Dense`), Keras 3's ops (`ops.Add`) and TensorFlow's functions (`tf.concat`).

A rule gets a call's arguments as Keras's own `call` would, with Tensors for tensors. It names as keywords what else it
needs: entries of the layer's configuration; its weights, by their roles; its parts, as functions; and `kind`,
`version`, `backend`, `policy`, `training`, `state`, `builder` or `output_count`. An activation arrives as a function.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, TypeAlias

from graphport.ir import Tensor
from graphport.ir.rules import RuleFunction, RuleTable

Activation: TypeAlias = Callable[[Tensor], Tensor]
Part: TypeAlias = Callable[..., Tensor]  # a layer inside another, to be called as in Keras


class State(Protocol):
    """What a stateful layer keeps from one batch to the next."""

    def read(self, name: str, zeros: Tensor) -> Tensor: ...

    def write(self, name: str, value: Tensor) -> None: ...


# What serves only to build a layer, to train it or to choose among kernels. `use_bias` shows in the weights.
RULES = RuleTable(
    ignores=(
        "name",
        "trainable",
        "seed",
        "rng_type",
        "use_bias",
        "batch_input_shape",
        "input_shape",
        "input_dim",
        "input_length",
        "autocast",
        "*initializer",
        "*regularizer",
        "*constraint",
        "lora_*",  # Keras merges these into the kernel as it saves
    )
)
rule = RULES.on


def enter_rows(rows: dict[str, RuleFunction], adapt: Callable[..., RuleFunction] = lambda same: same) -> None:
    """A key holds names between spaces: `Abs` for Keras's op, and `math.abs` for TensorFlow's function."""
    for names, function in rows.items():
        kinds = [f"ops.{name}" if name[0].isupper() else f"tf.{name}" for name in names.split()]
        RULES.add(dict.fromkeys(kinds, adapt(function)))
