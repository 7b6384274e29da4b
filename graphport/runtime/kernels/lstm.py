"""An LSTM's steps, forward and backward. The weights are packed once, and each thread takes some of the samples.

The gates lie side by side in ONNX's order: input, output, forget, and then the candidate for the cell.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphport.runtime.kernels import memory
from graphport.runtime.kernels.compiler import Floats, Memory, Native, Offsets, Register, Scalar, compiled, primitive
from graphport.runtime.kernels.forking import Call, Mailbox, fork, offer
from graphport.runtime.kernels.functions import sigmoid, tanh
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
from graphport.runtime.kernels.vector import lanes, load, part, store, vector_of

GATES = 4


class _Sizes(NamedTuple):
    steps: int
    batch: int
    hidden: int


class _Samples(NamedTuple):
    """One thread's samples, and what it needs to multiply them by the recurrent weights."""

    first: int
    state_rows: Offsets  # where each starts in one step's states
    gate_rows: Offsets  # and in one step's gates
    valid: NDArray[np.bool_]  # for each step and sample of the whole batch, whether it is within the sequence
    terms: Offsets
    panels: Floats


def lstm_cells(
    given: np.ndarray, r: np.ndarray, h: np.ndarray, c: np.ndarray, valid: np.ndarray | None = None
) -> tuple[np.ndarray, ...]:
    """`given` is the input's part of every gate's sum. Gives y, the last h and c, and all the gates and cells."""
    steps, batch, _ = given.shape
    sizes = _Sizes(steps, batch, r.shape[1])
    gates = memory.empty(given.shape, h.dtype)
    y = memory.empty(sizes, h.dtype)
    cells = memory.empty(sizes, h.dtype)
    _over_samples(_forward, r.T, valid, [given, h, c, gates, y, cells], sizes)
    if steps:
        h = y[-1]
        c = cells[-1]
    return y, h.copy(), c.copy(), gates, cells


def lstm_cells_bp(
    gates: np.ndarray, r: np.ndarray, h: np.ndarray, c: np.ndarray, y: np.ndarray, cells: np.ndarray,
    dy: np.ndarray, dh: np.ndarray, dc: np.ndarray, valid: np.ndarray | None = None,
) -> tuple[np.ndarray, ...]:  # fmt: skip
    steps, batch, width = gates.shape
    hidden = r.shape[1]
    dgiven = memory.empty(gates.shape, h.dtype)
    dh = dh.copy()
    dc = dc.copy()
    _over_samples(_backward, r, valid, [gates, c, cells, dy, dgiven, dh, dc], _Sizes(steps, batch, hidden))
    # Each step multiplied r by the output of the step before, and the first one by h.
    later_rows = max(steps - 1, 0) * batch
    dr = matmul(dgiven[1:].reshape(later_rows, width).T, y[:-1].reshape(later_rows, hidden))
    if steps:
        matmul(dgiven[0].T, h, out=dr, accumulate=True)
    return dgiven, dr, dh, dc


def _over_samples(
    kernel: Native, weights: np.ndarray, valid: np.ndarray | None, tensors: list[np.ndarray], sizes: _Sizes
) -> None:
    steps, batch, hidden = sizes
    if not (hidden and batch):
        return
    arrays = [memory.flat(contiguous(tensor)) for tensor in tensors]
    flags = np.ones(steps * batch, bool) if valid is None else memory.flat(valid)
    state_rows = offsets((batch,), (hidden,))
    gate_rows = offsets((batch,), (GATES * hidden,))
    terms = offsets((len(weights),), (1,))
    panels = _packed(weights)

    def some_samples(start: int, stop: int) -> Call:
        return *arrays, sizes, _Samples(start, state_rows[start:stop], gate_rows[start:stop], flags, terms, panels)

    nanoseconds = 2 * steps * batch * weights.size / FLOPS_PER_NANOSECOND
    fork(kernel, some_samples, batch, nanoseconds, multiple=2)


def _packed(weights: np.ndarray) -> Floats:
    depth, width = weights.shape
    panels = memory.workspace(packed_size(weights.dtype, depth, width), weights.dtype)
    if weights.T.flags.c_contiguous:
        pack(memory.flat(weights.T), 1, depth, depth, width, panels)
    else:
        pack(memory.flat(contiguous(weights)), width, 1, depth, width, panels)
    return panels


@compiled
def _forward(
    mailbox: Mailbox, given: Floats, h: Floats, c: Floats, gates: Floats, y: Floats, cells: Floats,
    sizes: _Sizes, samples: _Samples,
) -> None:  # fmt: skip
    offer(mailbox)
    steps, batch, hidden = sizes
    first, state_rows, gate_rows, valid, terms, panels = samples
    width = GATES * hidden
    pitch = panel_pitch(h, width)
    no_bias = part(h, 0, 0)
    for t in range(steps):
        inputs = part(given, t * batch * width)
        now = part(gates, t * batch * width)
        new_h = part(y, t * batch * hidden)
        new_c = part(cells, t * batch * hidden)
        multiply(h, state_rows, terms, panels, pitch, hidden, now, gate_rows, width, no_bias, False, False)
        for sample in range(len(state_rows)):
            is_valid = valid[t * batch + first + sample]
            for j in range(0, hidden, lanes(h)):
                count = hidden - j
                at = state_rows[sample] + j
                gate = gate_rows[sample] + j
                input_gate = sigmoid(_sum_at(inputs, now, gate, count))
                output_gate = sigmoid(_sum_at(inputs, now, gate + hidden, count))
                forget_gate = sigmoid(_sum_at(inputs, now, gate + 2 * hidden, count))
                candidate = tanh(_sum_at(inputs, now, gate + 3 * hidden, count))
                _store_gates(now, gate, hidden, count, input_gate, output_gate, forget_gate, candidate)
                if is_valid:
                    cell = forget_gate * load(c, at, count) + input_gate * candidate
                    store(new_c, at, cell, count)
                    store(new_h, at, output_gate * tanh(cell), count)
                else:
                    store(new_c, at, load(c, at, count), count)
                    store(new_h, at, load(h, at, count), count)
        h = new_h
        c = new_c


@compiled
def _backward(
    mailbox: Mailbox, gates: Floats, c: Floats, cells: Floats, dy: Floats, dgiven: Floats, dh: Floats, dc: Floats,
    sizes: _Sizes, samples: _Samples,
) -> None:  # fmt: skip
    offer(mailbox)
    steps, batch, hidden = sizes
    first, state_rows, gate_rows, valid, terms, panels = samples
    width = GATES * hidden
    pitch = panel_pitch(c, hidden)
    no_bias = part(c, 0, 0)
    for t in range(steps - 1, -1, -1):
        now = part(gates, t * batch * width)
        dsums = part(dgiven, t * batch * width)
        step = t * batch * hidden
        earlier_cells = part(cells, step - batch * hidden) if t else c
        for sample in range(len(state_rows)):
            is_valid = valid[t * batch + first + sample]
            for j in range(0, hidden, lanes(c)):
                count = hidden - j
                at = state_rows[sample] + j
                gate = gate_rows[sample] + j
                incoming = load(dh, at, count) + load(dy, step + at, count)
                if not is_valid:  # the state passed through this step, and so does its gradient
                    store(dh, at, incoming, count)
                    _store_gates(dsums, gate, hidden, count, 0, 0, 0, 0)
                    continue
                input_gate = load(now, gate, count)
                output_gate = load(now, gate + hidden, count)
                forget_gate = load(now, gate + 2 * hidden, count)
                candidate = load(now, gate + 3 * hidden, count)
                squashed = tanh(load(cells, step + at, count))
                dcell = load(dc, at, count) + incoming * output_gate * (1 - squashed * squashed)
                dinput = dcell * candidate * input_gate * (1 - input_gate)
                doutput = incoming * squashed * output_gate * (1 - output_gate)
                dforget = dcell * load(earlier_cells, at, count) * forget_gate * (1 - forget_gate)
                dcandidate = dcell * input_gate * (1 - candidate * candidate)
                _store_gates(dsums, gate, hidden, count, dinput, doutput, dforget, dcandidate)
                store(dc, at, dcell * forget_gate, count)
                store(dh, at, 0, count)
        multiply(dsums, gate_rows, terms, panels, pitch, width, dh, state_rows, hidden, no_bias, True, False)


@primitive(vector_of)
def _sum_at(a: Memory, b: Memory, index: Scalar, count: Scalar) -> Register:
    return load(a, index, count) + load(b, index, count)


@primitive()
def _store_gates(target: Memory, index: Scalar, hidden: Scalar, count: Scalar, *gates: Register) -> None:
    for number, gate in enumerate(gates):
        store(target, index + number * hidden, gate, count)
