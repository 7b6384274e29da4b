"""The type in which Keras computes with operands of different types. It is JAX's lattice, in 32 bits."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from graphport.ir import Array, Tensor, constant, stack, values

Operand: TypeAlias = Tensor | Array | float | Sequence["Operand"]


def promoted(*operands: Operand) -> list[Tensor]:
    """The operands as tensors of one type. A Python number counts only by its kind."""
    tensors = [as_tensor(each) for each in operands if not _is_weak(each)]
    dtype: np.dtype = functools.reduce(_join, (x.dtype for x in tensors), np.dtype(bool))
    for number in filter(_is_weak, operands):
        kind = np.asarray(number).dtype.kind
        if kind == "f" and dtype.kind in "biu":
            dtype = np.dtype(np.float32)
        elif kind in "iu" and dtype.kind == "b":
            dtype = np.dtype(np.int32)
    return [constant(each, dtype) if _is_weak(each) else as_tensor(each).astype(dtype) for each in operands]


def as_tensor(operand: Operand) -> Tensor:
    """Python's ints are int32, and its floats float32."""
    if isinstance(operand, Tensor):
        return operand
    if _is_weak(operand):
        return promoted(operand)[0]
    if isinstance(operand, list):
        return stack(promoted(*operand))
    return constant(operand)


def as_float(operand: Operand) -> Tensor:
    x = as_tensor(operand)
    return x.astype(np.float32) if x.dtype.kind in "biu" else x


def _is_weak(operand: Operand) -> bool:
    if isinstance(operand, list):
        return all(map(_is_weak, operand))
    return isinstance(operand, bool | int | float)


def _join(a: np.dtype, b: np.dtype) -> np.dtype:
    if a == b or b.kind == "b":
        return a
    if a.kind == "b":
        return b
    floats = [dtype for dtype in (a, b) if values.is_float(dtype)]
    if len(floats) == 1 and "c" not in (a.kind, b.kind):
        return floats[0]
    if len(floats) == 2:  # float16 and bfloat16 meet in float32
        return np.dtype(np.float64 if np.float64 in floats else np.float32)
    return np.promote_types(a, b)
