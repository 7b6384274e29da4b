"""Checks that make a model fail as it runs, where its own framework would raise.

ONNX has no control edges and no op that raises, so a check sits on the path of a tensor. It lowers to a Gather that
reads a zero from a table of one, or out of bounds if the check fails. Runtimes report the node at fault by name, so the
Gather's name holds the cause.
"""

from __future__ import annotations

import re

import numpy as np

from graphport.errors import InvalidInput
from graphport.ir import Tensor, constant, op, own_op, values, where, zero
from graphport.ir.tensor import builder_of
from graphport.maths.signs import is_never_negative

_ALARM_NAME = re.compile(r"(?P<node>.*?)(?:/check(?:_\d+)?)?/?check failed \[(?P<cause>.*)\]", re.DOTALL)


def checked(x: Tensor, ok: Tensor, cause: str) -> Tensor:
    """`x`, but the model fails with this cause unless every element of `ok` is true.

    Nothing is known of the result's contents, so guard an operand or a result rather than a vector of sizes.
    """
    if _is_proven(ok):
        return x
    return check(x, ok, cause=cause)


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


def _is_proven(ok: Tensor) -> bool:
    return ok.const is not None and bool(ok.const.all())


def _count(mask: Tensor) -> Tensor:
    if mask.known_shape != ():
        mask = mask.astype(np.float32).sum()  # every runtime sums floats, and quickly
    return mask.astype(np.int64)


def _alarm(failures: Tensor, dtype: np.dtype[np.generic], cause: str) -> Tensor:
    """A zero, which cannot be read if there are any failures."""
    alarm = op.Gather(constant([0], dtype), failures)
    node = alarm.value.producer()
    if node is not None:
        node.name = builder_of([alarm]).new_name(f"check failed [{cause}]")
    return alarm
