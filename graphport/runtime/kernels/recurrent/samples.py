"""What the layers share. A series is [steps, batch, vectors · hidden], with each sample's vectors side by side."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphport.runtime.kernels import memory, moves, recorder
from graphport.runtime.kernels.compiler import (
    Floats,
    Memory,
    Native,
    Offsets,
    Register,
    Scalar,
    compiled,
    like_first,
    primitive,
)
from graphport.runtime.kernels.forking import Call, Mailbox, call_alone, fork, offer
from graphport.runtime.kernels.matmul import (
    FLOPS_PER_NANOSECOND,
    matmul,
    multiply,
    offsets,
    pack,
    packed_size,
    panel_pitch,
)
from graphport.runtime.kernels.strided import contiguous
from graphport.runtime.kernels.vector import load, part, store, vector_of


class Samples(NamedTuple):
    """One thread's share of the batch."""

    steps: int
    batch: int
    hidden: int
    first: int
    state_rows: Offsets  # where each sample starts in one step's states
    gate_rows: Offsets  # and in one step's gates
    valid: NDArray[np.bool_]  # for each step and sample of the whole batch, whether it is within the sequence


class Packed(NamedTuple):
    """A matrix of weights, ready to be a right operand."""

    panels: Floats
    terms: Offsets
    width: int


def over_samples(
    kernel: Native,
    gates: np.ndarray,
    valid: np.ndarray | None,
    weights: Sequence[np.ndarray],
    tensors: Sequence[np.ndarray],
    *flags: bool,
) -> None:
    """Call `kernel(mailbox, samples, *weights, gates, *tensors, *flags)` with the weights packed and the rest flat."""
    steps, batch, width = gates.shape
    hidden = min(weights[0].shape)
    if not (hidden and batch):
        return
    arrays = [memory.flat(contiguous(tensor)) for tensor in (gates, *tensors)]
    is_valid = recorder.constant(np.ones(steps * batch, bool)) if valid is None else memory.flat(contiguous(valid))
    state_rows = offsets((batch,), (hidden,))
    gate_rows = offsets((batch,), (width,))
    matrices = [_packed(matrix) for matrix in weights]

    def some_samples(start: int, stop: int) -> Call:
        samples = Samples(steps, batch, hidden, start, state_rows[start:stop], gate_rows[start:stop], is_valid)
        return samples, *matrices, *arrays, *map(bool, flags)

    products = steps * batch * sum(matrix.size for matrix in weights)
    fork(kernel, some_samples, batch, 2 * products / FLOPS_PER_NANOSECOND, multiple=2)


def last_state(first: np.ndarray, series: np.ndarray) -> np.ndarray:
    return moves.copied(series[-1] if len(series) else first)


def weight_gradient(dsums: np.ndarray, h: np.ndarray, y: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Each step multiplied the weights by the output of the step before, and the first one by h."""
    matmul(as_matrix(dsums[1:]).T, as_matrix(y[:-1]), out=out)
    if len(dsums):
        matmul(dsums[0].T, h, out=out, accumulate=True)
    return out


def as_matrix(series: np.ndarray) -> np.ndarray:
    steps, batch, width = series.shape
    return series.reshape(steps * batch, width)


def _packed(weights: np.ndarray) -> Packed:
    depth, width = weights.shape
    panels = memory.workspace(packed_size(weights.dtype, depth, width), weights.dtype)
    if weights.T.flags.c_contiguous:
        call_alone(_pack, memory.flat(weights.T), 1, depth, depth, width, panels)
    else:
        call_alone(_pack, memory.flat(contiguous(weights)), width, 1, depth, width, panels)
    return Packed(panels, offsets((depth,), (1,)), width)


@compiled
def _pack(mailbox: Mailbox, b: Floats, row_step: int, column_step: int, depth: int, width: int, panels: Floats) -> None:
    offer(mailbox)
    pack(b, row_step, column_step, depth, width, panels)


@compiled
def times(a: Floats, a_rows: Offsets, weights: Packed, c: Floats, c_rows: Offsets, accumulate: bool) -> None:
    """`c = a @ weights` for one step's samples, or `+=`."""
    panels, terms, width = weights
    pitch = panel_pitch(panels, width)
    multiply(a, a_rows, terms, panels, pitch, len(terms), c, c_rows, width, part(panels, 0, 0), accumulate, False)


@primitive(like_first)
def at_step(series: Memory, steps: Scalar, t: Scalar) -> Memory:
    size = series.size // steps
    return part(series, t * size, size)


@compiled
def is_valid(samples: Samples, t: int, sample: int) -> bool:
    return samples.valid[t * samples.batch + samples.first + sample]


@primitive(vector_of)
def sum_at(a: Memory, b: Memory, index: Scalar, count: Scalar) -> Register:
    return load(a, index, count) + load(b, index, count)


@primitive()
def store_gates(target: Memory, index: Scalar, hidden: Scalar, count: Scalar, *gates: Register) -> None:
    for number, gate in enumerate(gates):
        store(target, index + number * hidden, gate, count)
