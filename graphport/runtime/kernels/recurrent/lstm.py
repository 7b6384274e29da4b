"""An LSTM. Its gates are in ONNX's order: input, output, forget, and then the candidate for the cell."""

import numpy as np

from graphport.runtime.kernels import memory, moves
from graphport.runtime.kernels.compiler import Floats, compiled
from graphport.runtime.kernels.forking import Mailbox, offer
from graphport.runtime.kernels.functions import sigmoid, tanh
from graphport.runtime.kernels.recurrent.samples import (
    Packed,
    Samples,
    at_step,
    is_valid,
    last_state,
    over_samples,
    store_gates,
    sum_at,
    times,
    weight_gradient,
)
from graphport.runtime.kernels.vector import lanes, load, store


def lstm_cells(
    given: np.ndarray, r: np.ndarray, h: np.ndarray, c: np.ndarray, valid: np.ndarray | None = None
) -> tuple[np.ndarray, ...]:
    gates = memory.empty(given.shape, h.dtype)
    y = memory.empty((len(given), *h.shape), h.dtype)
    cells = memory.empty(y.shape, h.dtype)
    over_samples(_forward, gates, valid, [r.T], [given, h, c, y, cells])
    return y, last_state(h, y), last_state(c, cells), gates, cells


def lstm_cells_bp(
    gates: np.ndarray, r: np.ndarray, h: np.ndarray, c: np.ndarray, y: np.ndarray, cells: np.ndarray,
    dy: np.ndarray, dh: np.ndarray, dc: np.ndarray, valid: np.ndarray | None = None,
) -> tuple[np.ndarray, ...]:  # fmt: skip
    dgiven = memory.empty(gates.shape, h.dtype)
    dh = moves.copied(dh)
    dc = moves.copied(dc)
    over_samples(_backward, gates, valid, [r], [c, cells, dy, dgiven, dh, dc])
    return dgiven, weight_gradient(dgiven, h, y, out=memory.empty(r.shape, r.dtype)), dh, dc


@compiled
def _forward(
    mailbox: Mailbox, samples: Samples, r: Packed, gates: Floats,
    given: Floats, h: Floats, c: Floats, y: Floats, cells: Floats,
) -> None:  # fmt: skip
    offer(mailbox)
    steps, _, hidden, _, state_rows, gate_rows, _ = samples
    for t in range(steps):
        inputs = at_step(given, steps, t)
        now = at_step(gates, steps, t)
        new_h = at_step(y, steps, t)
        new_c = at_step(cells, steps, t)
        times(h, state_rows, r, now, gate_rows, False)
        for sample in range(len(state_rows)):
            moves = is_valid(samples, t, sample)
            for j in range(0, hidden, lanes(h)):
                count = hidden - j
                at = state_rows[sample] + j
                gate = gate_rows[sample] + j
                input_gate = sigmoid(sum_at(inputs, now, gate, count))
                output_gate = sigmoid(sum_at(inputs, now, gate + hidden, count))
                forget_gate = sigmoid(sum_at(inputs, now, gate + 2 * hidden, count))
                candidate = tanh(sum_at(inputs, now, gate + 3 * hidden, count))
                store_gates(now, gate, hidden, count, input_gate, output_gate, forget_gate, candidate)
                if moves:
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
    mailbox: Mailbox, samples: Samples, r: Packed, gates: Floats,
    c: Floats, cells: Floats, dy: Floats, dgiven: Floats, dh: Floats, dc: Floats,
) -> None:  # fmt: skip
    offer(mailbox)
    steps, _, hidden, _, state_rows, gate_rows, _ = samples
    for t in range(steps - 1, -1, -1):
        now = at_step(gates, steps, t)
        dsums = at_step(dgiven, steps, t)
        doutputs = at_step(dy, steps, t)
        new_c = at_step(cells, steps, t)
        old_c = at_step(cells, steps, t - 1) if t else c
        for sample in range(len(state_rows)):
            moves = is_valid(samples, t, sample)
            for j in range(0, hidden, lanes(c)):
                count = hidden - j
                at = state_rows[sample] + j
                gate = gate_rows[sample] + j
                incoming = sum_at(dh, doutputs, at, count)
                if not moves:  # the state passed through this step, and so does its gradient
                    store(dh, at, incoming, count)
                    store_gates(dsums, gate, hidden, count, 0, 0, 0, 0)
                    continue
                input_gate = load(now, gate, count)
                output_gate = load(now, gate + hidden, count)
                forget_gate = load(now, gate + 2 * hidden, count)
                candidate = load(now, gate + 3 * hidden, count)
                squashed = tanh(load(new_c, at, count))
                dcell = load(dc, at, count) + incoming * output_gate * (1 - squashed * squashed)
                dinput = dcell * candidate * input_gate * (1 - input_gate)
                doutput = incoming * squashed * output_gate * (1 - output_gate)
                dforget = dcell * load(old_c, at, count) * forget_gate * (1 - forget_gate)
                dcandidate = dcell * input_gate * (1 - candidate * candidate)
                store_gates(dsums, gate, hidden, count, dinput, doutput, dforget, dcandidate)
                store(dc, at, dcell * forget_gate, count)
                store(dh, at, 0, count)
        times(dsums, gate_rows, r, dh, state_rows, True)
