"""Checks that make a model fail as it runs, where its own framework would raise.

ONNX has no control edges and no op that raises, so a check sits on the path of a tensor. It lowers to a Gather that
reads a zero from a table of one, or out of bounds if the check fails. Runtimes report the node at fault by name, so the
Gather's name holds the cause.
"""

from __future__ import annotations

import re

import numpy as np

from graphport.errors import InvalidInput
from graphport.ir import Dim, Tensor, constant, op, own_op, values, where, zero
from graphport.ir.own import DOMAIN
from graphport.ir.tensor import builder_of

_ALARM_NAME = re.compile(r"(?P<node>.*?)(?:/check(?:_\d+)?)?/?check failed \[(?P<cause>.*)\]", re.DOTALL)


def checked(x: Tensor, ok: Tensor, cause: str) -> Tensor:
    """`x`, but the model fails with this cause unless every element of `ok` is true.

    Nothing is known of the result's contents, so guard an operand or a result rather than a vector of sizes.
    """
    if _is_proven(ok):
        return x
    result: Tensor = check(x, ok, cause=cause)
    return result


def non_negative(x: Tensor, what: str) -> Tensor:
    """Integers that must not be negative, such as indices, which ONNX would count from the end."""
    if is_never_negative(x):
        return x
    return checked(x, x >= 0, f"{what} must not be negative")


def in_range(x: Tensor, limit: Tensor | int, what: str) -> Tensor:
    """Integers that must lie in [0, limit). Before a gather or a scatter `non_negative` is enough."""
    wide = x.astype(np.int64)
    if isinstance(limit, Tensor):
        limit = limit.astype(np.int64)
    ok = wide < limit
    if not is_never_negative(x):
        ok = ok & (wide >= 0)
    return checked(x, ok, f"{what} must be in range")


@own_op()
def check(x: Tensor, ok: Tensor, *, cause: str) -> Tensor:
    """x, or an error if any element of ok is false."""
    if ok.dtype != np.bool_:
        raise InvalidInput(f"ok must hold booleans, not {values.dtype_name(ok.dtype)}")
    if _is_proven(ok):
        return x
    failures = _count(~ok)
    if x.dtype.kind in "iuf":
        return x - _alarm(failures, x.dtype, cause)  # adding would turn -0.0 into 0.0
    never = _alarm(failures, np.dtype(bool), cause)
    if x.dtype == np.bool_:
        return x ^ never  # an optimizer would see that True | never is True
    return where(never, zero(x.dtype), x)


def is_alarm(node_name: str | None) -> bool:
    """Whether this names the node at which a lowered check fails."""
    return _ALARM_NAME.match(node_name or "") is not None


def failed_check(node_name: str | None) -> InvalidInput | None:
    """The error to report if the node at which a run failed belongs to a check."""
    match = _ALARM_NAME.match(node_name or "")
    if match is None:
        return None
    return InvalidInput(f"The model rejects these inputs: {match['cause']}", op="check", node=match["node"] or None)


def is_never_negative(x: Tensor, depth: int = 10) -> bool:
    """Whether constants, or the ops that make these integers, rule out a negative one. Overflow is not considered."""
    if x.dtype.kind in "bu":
        return True
    if x.dtype.kind != "i":
        return False
    if x.known is not None:
        return bool((x.known >= 0).all())
    if x.items is not None and all(map(_is_size, x.items.flat)):
        return True
    if depth == 0:
        return False
    if x.value.meta.get(_NEVER_NEGATIVE):
        return True
    node = x.value.producer()
    if node is None or node.domain not in ("", DOMAIN):
        return False
    if node.op_type in _COUNTING or (node.op_type in _INDEXING and x.value is not node.outputs[0]):
        return True
    operands = [Tensor(value) for value in node.inputs if value is not None]
    if node.op_type == "Max":
        return any(is_never_negative(operand, depth - 1) for operand in operands)
    if node.op_type == "Mod" and not node.attributes.get_int("fmod"):
        operands = operands[1:]  # the result has the divisor's sign
    elif node.op_type == "Where":
        operands = operands[1:]
    elif node.op_type in _MOVING:
        operands = operands[:1]
    elif node.op_type == "Range":
        operands = operands[::2]  # the start and the step
    elif node.op_type not in _KEEPING_SIGN:
        return False
    return all(is_never_negative(operand, depth - 1) for operand in operands)


def assume_never_negative(x: Tensor) -> Tensor:
    """Record what the caller knows of these integers, beyond what their ops show."""
    x.value.meta[_NEVER_NEGATIVE] = True
    return x


_NEVER_NEGATIVE = "never_negative"  # in a value's `meta`
_COUNTING = ("Abs", "ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "Shape", "Size")
_INDEXING = ("TopK", "Unique")  # all outputs but the first
_MOVING = (
    "Compress", "Expand", "Gather", "GatherElements", "GatherND", "Identity", "Reshape", "Slice", "Split", "Squeeze",
    "ReduceProd", "ReduceSum", "Tile", "Transpose", "Unsqueeze", "check",
)  # fmt: skip
_KEEPING_SIGN = ("Add", "Cast", "Concat", "CumSum", "Div", "Min", "Mul", "Sum")


def _is_size(item: Dim | None) -> bool:
    return isinstance(item, str) or (item is not None and item >= 0)


def _is_proven(ok: Tensor) -> bool:
    return ok.const is not None and bool(ok.const.all())


def _count(mask: Tensor) -> Tensor:
    if mask.known_shape != ():
        mask = mask.astype(np.float32).sum()  # every runtime sums floats, and quickly
    return mask.astype(np.int64)


def _alarm(failures: Tensor, dtype: np.dtype[np.generic], cause: str) -> Tensor:
    """A zero, which cannot be read if there are any failures."""
    alarm: Tensor = op.Gather(constant([0], dtype), failures)
    node = alarm.value.producer()
    if node is not None:
        node.name = builder_of([alarm]).new_name(f"check failed [{cause}]")
    return alarm
