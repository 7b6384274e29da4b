"""graphport's own ops that TensorFlow has too."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from graphport.exporter.tensorflow import ops
from graphport.exporter.tensorflow.registry import LATE_RULES, rule
from graphport.ir import Tensor, constant, op, where
from graphport.ir.own import DOMAIN, OWN_OPS
from graphport.ir.rewrite import Results
from graphport.schemas.nd4j import stop_gradient


def enter_declared_ops() -> None:
    """An op may be declared at any time, so this is called before each export."""
    for name, declared in OWN_OPS.items():
        if declared.tensorflow is not None and f"{DOMAIN}.{name}" not in LATE_RULES:
            LATE_RULES.add({f"{DOMAIN}.{name}": functools.partial(_as_declared, declared.tensorflow)})


def _as_declared(op_type: str, outputs: Sequence[Tensor], *inputs: Tensor, **attributes: object) -> Results:
    """The TensorFlow op that takes the same inputs."""
    found = ops.signature(op_type)
    given = {name: value for name, value in attributes.items() if name in found.attrs and value is not None}
    types = {arg.type_attr: output.dtype for arg, output in zip(found.outputs, outputs) if arg.type_attr}
    for arg in found.inputs:
        types.pop(arg.type_attr, None)
    return ops.emit(op_type, *inputs, **types | given)


@rule(f"{DOMAIN}.fake_quant")
def fake_quant(x: Tensor, least: Tensor, most: Tensor, *, bits: int, narrow: bool) -> Tensor | None:
    """By the ops that pass gradients straight through, as the lowering would not."""
    is_per_channel = least.rank == 1 and least.shape == most.shape == x.shape[-1:]
    if x.dtype != np.float32 or not (is_per_channel or least.rank == most.rank == 0):
        return None
    op_type = "FakeQuantWithMinMaxVarsPerChannel" if is_per_channel else "FakeQuantWithMinMaxVars"
    return ops.emit(op_type, x, least, most, num_bits=bits, narrow_range=narrow)


@rule(f"{DOMAIN}.floor_through")
def floor_through(x: Tensor) -> Tensor:
    still = stop_gradient(x)
    return op.Floor(still) + where(op.IsInf(still), 0, x - still)


@rule(f"{DOMAIN}.check")
def check(x: Tensor, ok: Tensor, *, cause: str) -> Tensor:
    if ok.known_shape != ():
        ok = op.ReduceMin(ok, keepdims=0)
    return ops.after(ops.tf.Assert(ok, [constant(cause.encode(), object)]), x)
