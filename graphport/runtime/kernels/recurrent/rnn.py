"""A plain recurrent layer, with Tanh or Relu."""

import numpy as np

from graphport.runtime.kernels import memory, moves
from graphport.runtime.kernels.compiler import Floats, compiled
from graphport.runtime.kernels.forking import Mailbox, offer
from graphport.runtime.kernels.functions import tanh
from graphport.runtime.kernels.recurrent.samples import (
    Packed,
    Samples,
    at_step,
    is_valid,
    last_state,
    over_samples,
    sum_at,
    times,
    weight_gradient,
)
from graphport.runtime.kernels.vector import lanes, load, maximum, store, where


def rnn_cells(
    given: np.ndarray, r: np.ndarray, h: np.ndarray, valid: np.ndarray | None = None, *, relu: bool
) -> tuple[np.ndarray, ...]:
    y = memory.empty(given.shape, h.dtype)
    over_samples(_forward, y, valid, [r.T], [given, h], relu)
    return y, last_state(h, y)


def rnn_cells_bp(
    y: np.ndarray, r: np.ndarray, h: np.ndarray, dy: np.ndarray, dh: np.ndarray, valid: np.ndarray | None = None,
    *, relu: bool,
) -> tuple[np.ndarray, ...]:  # fmt: skip
    dgiven = memory.empty(y.shape, h.dtype)
    dh = moves.copied(dh)
    over_samples(_backward, y, valid, [r], [dy, dgiven, dh], relu)
    return dgiven, weight_gradient(dgiven, h, y, out=memory.empty(r.shape, r.dtype)), dh


@compiled
def _forward(mailbox: Mailbox, samples: Samples, r: Packed, y: Floats, given: Floats, h: Floats, relu: bool) -> None:
    offer(mailbox)
    steps, _, hidden, _, rows, _, _ = samples
    for t in range(steps):
        inputs = at_step(given, steps, t)
        new_h = at_step(y, steps, t)
        times(h, rows, r, new_h, rows, False)
        for sample in range(len(rows)):
            moves = is_valid(samples, t, sample)
            for j in range(0, hidden, lanes(h)):
                count = hidden - j
                at = rows[sample] + j
                if moves:
                    total = sum_at(inputs, new_h, at, count)
                    store(new_h, at, maximum(total, 0) if relu else tanh(total), count)
                else:
                    store(new_h, at, load(h, at, count), count)
        h = new_h


@compiled
def _backward(
    mailbox: Mailbox, samples: Samples, r: Packed, y: Floats, dy: Floats, dgiven: Floats, dh: Floats, relu: bool
) -> None:
    offer(mailbox)
    steps, _, hidden, _, rows, _, _ = samples
    for t in range(steps - 1, -1, -1):
        outputs = at_step(y, steps, t)
        doutputs = at_step(dy, steps, t)
        dsums = at_step(dgiven, steps, t)
        for sample in range(len(rows)):
            moves = is_valid(samples, t, sample)
            for j in range(0, hidden, lanes(y)):
                count = hidden - j
                at = rows[sample] + j
                incoming = sum_at(dh, doutputs, at, count)
                if moves:
                    output = load(outputs, at, count)
                    store(
                        dsums, at, where(output > 0, incoming, 0) if relu else incoming * (1 - output * output), count
                    )
                    store(dh, at, 0, count)
                else:  # the state passed through this step, and so does its gradient
                    store(dsums, at, 0, count)
                    store(dh, at, incoming, count)
        times(dsums, rows, r, dh, rows, True)
