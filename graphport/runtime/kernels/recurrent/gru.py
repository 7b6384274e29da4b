"""A GRU. Each step keeps four vectors: the update gate, the reset gate, the candidate, and one more for the gradient.

If the reset gate comes late, that is the recurrent sum which it scales. Otherwise it is h once the gate has scaled it.
"""

import numpy as np

from graphport.runtime.kernels import memory, moves
from graphport.runtime.kernels.compiler import Floats, compiled
from graphport.runtime.kernels.forking import Mailbox, offer
from graphport.runtime.kernels.functions import sigmoid, tanh
from graphport.runtime.kernels.layout import column_sums
from graphport.runtime.kernels.matmul import matmul
from graphport.runtime.kernels.recurrent.samples import (
    Packed,
    Samples,
    as_matrix,
    at_step,
    is_valid,
    last_state,
    over_samples,
    store_gates,
    sum_at,
    times,
    weight_gradient,
)
from graphport.runtime.kernels.vector import lanes, load, part, store


def gru_cells(
    given: np.ndarray, r: np.ndarray, bias: np.ndarray, h: np.ndarray, valid: np.ndarray | None = None,
    *, resets_late: bool,
) -> tuple[np.ndarray, ...]:  # fmt: skip
    steps, batch, _ = given.shape
    hidden = len(bias)
    gates = memory.empty((steps, batch, 4 * hidden), h.dtype)
    y = memory.empty((steps, batch, hidden), h.dtype)
    over_samples(_forward, gates, valid, [r[: 2 * hidden].T, r[2 * hidden :].T], [given, bias, h, y], resets_late)
    return y, last_state(h, y), gates


def gru_cells_bp(
    gates: np.ndarray, r: np.ndarray, h: np.ndarray, y: np.ndarray, dy: np.ndarray, dh: np.ndarray,
    valid: np.ndarray | None = None, *, resets_late: bool,
) -> tuple[np.ndarray, ...]:  # fmt: skip
    hidden = r.shape[1]
    dgiven = memory.empty((*y.shape[:2], 3 * hidden), h.dtype)
    dproducts = memory.empty(y.shape, h.dtype)
    dh = moves.copied(dh)
    dkept = memory.empty(h.shape, h.dtype)
    weights = [r[: 2 * hidden], r[2 * hidden :]]
    over_samples(_backward, dgiven, valid, weights, [gates, h, y, dy, dproducts, dkept, dh], resets_late)
    dr = memory.empty(r.shape, r.dtype)
    weight_gradient(dgiven[..., : 2 * hidden], h, y, out=dr[: 2 * hidden])
    if resets_late:
        weight_gradient(dproducts, h, y, out=dr[2 * hidden :])
    else:
        matmul(as_matrix(dproducts).T, as_matrix(gates)[:, 3 * hidden :], out=dr[2 * hidden :])
    return dgiven, dr, column_sums(dproducts), dh


@compiled
def _forward(
    mailbox: Mailbox, samples: Samples, for_gates: Packed, for_candidate: Packed, gates: Floats,
    given: Floats, bias: Floats, h: Floats, y: Floats, resets_late: bool,
) -> None:  # fmt: skip
    offer(mailbox)
    steps, _, hidden, _, state_rows, gate_rows, _ = samples
    for t in range(steps):
        inputs = at_step(given, steps, t)
        now = at_step(gates, steps, t)
        new_h = at_step(y, steps, t)
        candidates = part(now, 2 * hidden)
        kept = part(now, 3 * hidden)
        times(h, state_rows, for_gates, now, gate_rows, False)
        for sample in range(len(state_rows)):
            sums = part(inputs, 3 * state_rows[sample])
            own_gates = part(now, gate_rows[sample])
            for j in range(0, hidden, lanes(h)):
                count = hidden - j
                update = sigmoid(sum_at(sums, own_gates, j, count))
                reset = sigmoid(sum_at(sums, own_gates, hidden + j, count))
                store_gates(own_gates, j, hidden, count, update, reset)
                state = load(h, state_rows[sample] + j, count)
                store(kept, gate_rows[sample] + j, state if resets_late else reset * state, count)
        times(kept, gate_rows, for_candidate, candidates, gate_rows, False)
        for sample in range(len(state_rows)):
            moves = is_valid(samples, t, sample)
            sums = part(inputs, 3 * state_rows[sample])
            for j in range(0, hidden, lanes(h)):
                count = hidden - j
                at = state_rows[sample] + j
                gate = gate_rows[sample] + j
                recurrent = load(candidates, gate, count) + load(bias, j, count)
                if resets_late:
                    store(kept, gate, recurrent, count)
                    recurrent *= load(now, gate + hidden, count)
                candidate = tanh(load(sums, 2 * hidden + j, count) + recurrent)
                store(candidates, gate, candidate, count)
                state = load(h, at, count)
                if moves:
                    state = candidate + load(now, gate, count) * (state - candidate)
                store(new_h, at, state, count)
        h = new_h


@compiled
def _backward(
    mailbox: Mailbox, samples: Samples, for_gates: Packed, for_candidate: Packed, dgiven: Floats,
    gates: Floats, h: Floats, y: Floats, dy: Floats, dproducts: Floats, dkept: Floats, dh: Floats, resets_late: bool,
) -> None:  # fmt: skip
    offer(mailbox)
    steps, _, hidden, _, state_rows, sum_rows, _ = samples
    for t in range(steps - 1, -1, -1):
        now = at_step(gates, steps, t)
        dsums = at_step(dgiven, steps, t)
        dproduct = at_step(dproducts, steps, t)
        doutputs = at_step(dy, steps, t)
        old_h = at_step(y, steps, t - 1) if t else h
        for sample in range(len(state_rows)):
            moves = is_valid(samples, t, sample)
            own_gates = part(now, 4 * state_rows[sample])
            for j in range(0, hidden, lanes(h)):
                count = hidden - j
                at = state_rows[sample] + j
                incoming = sum_at(dh, doutputs, at, count)
                if not moves:  # the state passed through this step, and so does its gradient
                    store(dh, at, incoming, count)
                    store(dproduct, at, 0, count)
                    store_gates(dsums, sum_rows[sample] + j, hidden, count, 0, 0, 0)
                    continue
                update = load(own_gates, j, count)
                candidate = load(own_gates, 2 * hidden + j, count)
                dupdate = incoming * (load(old_h, at, count) - candidate) * update * (1 - update)
                dcandidate = incoming * (1 - update) * (1 - candidate * candidate)
                store(dh, at, incoming * update, count)
                store(
                    dproduct, at, dcandidate * load(own_gates, hidden + j, count) if resets_late else dcandidate, count
                )
                store_gates(dsums, sum_rows[sample] + j, hidden, count, dupdate, 0, dcandidate)
        times(dproduct, state_rows, for_candidate, dkept, state_rows, False)
        for sample in range(len(state_rows)):
            if not is_valid(samples, t, sample):
                continue
            own_gates = part(now, 4 * state_rows[sample])
            for j in range(0, hidden, lanes(h)):
                count = hidden - j
                at = state_rows[sample] + j
                reset = load(own_gates, hidden + j, count)
                via_candidate = load(dkept, at, count)
                if resets_late:
                    scaled = load(dproduct, at, count) * load(own_gates, 3 * hidden + j, count)
                else:
                    via_candidate *= reset
                    scaled = via_candidate * load(old_h, at, count)
                store(dsums, sum_rows[sample] + hidden + j, scaled * (1 - reset), count)
                store(dh, at, load(dh, at, count) + via_candidate, count)
        times(dsums, sum_rows, for_gates, dh, state_rows, True)
