"""Products of matrices, and ops that sum along an axis."""

from __future__ import annotations

import functools
import math

import numpy as np
import onnx_ir as ir

from graphport.ir import Array
from graphport.runtime import fusion
from graphport.runtime.inference.rules.elementwise import broadcast
from graphport.runtime.inference.rules.table import has_constant_parameters, rank_of, rule
from graphport.runtime.inference.traced import Operand, Traced
from graphport.runtime.kernels import rows
from graphport.runtime.kernels.forward.dense import Batched, Dense
from graphport.runtime.kernels.forward.rows import RowByRow, Summed
from graphport.runtime.kernels.forward.tape import Tape


@rule("MatMul", covers=lambda node: min(map(rank_of, node.inputs)) > 1)
def _matmul(tape: Tape, a: Operand, b: Operand) -> Traced:
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"cannot multiply {a.shape} by {b.shape}")
    if isinstance(b, np.ndarray) and b.ndim == 2:
        x = Traced.of(a).with_last(tape, -1)
        return Traced(Dense(x.layer.as_source(tape, b.nbytes), b), x.order)
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    order = tuple(range(len(stack) + 2))
    left = Traced.of(a)
    if left.shape[:-2] == stack:
        source = left.in_order(tape, order).as_source(tape, 1)
    else:
        source = broadcast(tape, left, (*stack, *a.shape[-2:]), order)
    others = broadcast(tape, Traced.of(b), (*stack, *b.shape[-2:]), order)
    return Traced(Batched(source, others.array), order)


def _reduce(tape: Tape, x: Traced, axes: Array | None = None, *, keepdims: int = 1, mean: bool, **_: object) -> Traced:
    summed = range(x.ndim) if axes is None else sorted({int(axis) % x.ndim for axis in axes})
    source = x.layer.stored(tape).with_rows(tape)
    count = math.prod(x.shape[axis] for axis in summed)
    sums = Traced(Summed(source, tuple(map(x.order.index, summed)), 1 / count if mean else 1.0), x.order)
    return sums if keepdims else Traced.of(sums.array(tape).squeeze(tuple(summed)))


rule("ReduceMean", covers=fusion.is_fusable)(functools.partial(_reduce, mean=True))
rule("ReduceSum", covers=fusion.is_fusable)(functools.partial(_reduce, mean=False))


@rule("Softmax")
def _softmax(tape: Tape, x: Traced, *, axis: int = -1, logarithm: bool = False) -> Traced:
    x = x.with_last(tape, axis)
    return Traced(RowByRow(x.layer.as_source(tape, 1), rows.softmax_rows, (x.shape[axis], logarithm)), x.order)


rule("LogSoftmax")(functools.partial(_softmax, logarithm=True))


def _normalizes_rows(node: ir.Node) -> bool:
    x, *parameters = node.inputs
    is_last = node.attributes.get_int("axis", -1) in (-1, rank_of(x) - 1)
    return is_last and has_constant_parameters(node) and all(rank_of(value) <= 1 for value in parameters)


@rule("LayerNormalization", covers=_normalizes_rows)
def _layer_norm(
    tape: Tape, x: Traced, gain: Array, bias: Array | None = None, *, epsilon: float = 1e-5, **_: object
) -> Traced:
    x = x.with_last(tape, -1)
    parameters = [np.full(x.shape[-1], 0 if given is None else given, np.float32) for given in (gain, bias)]
    return Traced(RowByRow(x.layer.as_source(tape, 1), rows.normalize_rows, (*parameters, epsilon)), x.order)
