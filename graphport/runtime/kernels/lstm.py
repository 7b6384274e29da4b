"""An LSTM's steps, forward and backward. The weights are packed once, and each thread takes some of the samples."""

from typing import Any

import numpy as np

from graphport.runtime.kernels import memory
from graphport.runtime.kernels.compiler import compiled, primitive
from graphport.runtime.kernels.forking import fork, offer
from graphport.runtime.kernels.functions import sigmoid, tanh
from graphport.runtime.kernels.matmul import (
    FLOPS_PER_NANOSECOND,
    PANEL_VECTORS,
    matmul,
    multiply,
    offsets,
    pack,
    panel_pitch,
)
from graphport.runtime.kernels.strided import contiguous
from graphport.runtime.kernels.vector import lanes, load, part, store, vector_of


def lstm_cells(
    given: np.ndarray, r: np.ndarray, h: np.ndarray, c: np.ndarray, valid: np.ndarray | None = None
) -> tuple[np.ndarray, ...]:
    steps, batch, width = given.shape
    size = r.shape[1]
    gates, y, cells = (memory.empty((steps, batch, count), h.dtype) for count in (width, size, size))
    _over_samples(_forward, r.T, valid, [given, h, c, gates, y, cells], steps, batch, size)
    return y, (y[-1] if steps else h).copy(), (cells[-1] if steps else c).copy(), gates, cells


def lstm_cells_bp(
    gates: np.ndarray, r: np.ndarray, h: np.ndarray, c: np.ndarray, y: np.ndarray, cells: np.ndarray,
    dy: np.ndarray, dh: np.ndarray, dc: np.ndarray, valid: np.ndarray | None = None,
) -> tuple[np.ndarray, ...]:  # fmt: skip
    steps, batch, width = gates.shape
    size = r.shape[1]
    dgiven = memory.empty(gates.shape, h.dtype)
    dh = dh.copy()
    dc = dc.copy()
    _over_samples(_backward, r, valid, [gates, c, cells, dy, dgiven, dh, dc], steps, batch, size)
    later = max(steps - 1, 0) * batch
    dr = matmul(dgiven[1:].reshape(later, width).T, y[:-1].reshape(later, size))
    return dgiven, matmul(dgiven[0].T, h, out=dr, accumulate=True) if steps else dr, dh, dc


def _over_samples(
    kernel: Any,
    weights: np.ndarray,
    valid: np.ndarray | None,
    tensors: list[np.ndarray],
    steps: int,
    batch: int,
    size: int,
) -> None:
    if not (size and batch):
        return
    depth, width = weights.shape
    panel = PANEL_VECTORS * lanes(weights)
    panels = memory.workspace(depth * -(-width // panel) * panel, weights.dtype)
    if weights.T.flags.c_contiguous:
        pack(memory.flat(weights.T), 1, depth, depth, width, panels)
    else:
        pack(memory.flat(contiguous(weights)), width, 1, depth, width, panels)
    arrays = [memory.flat(contiguous(tensor)) for tensor in tensors]
    live = np.ones(steps * batch, bool) if valid is None else memory.flat(valid)
    states = offsets((batch,), (size,))
    gates = offsets((batch,), (4 * size,))
    terms = offsets((depth,), (1,))

    def some(start: int, stop: int) -> tuple[Any, ...]:
        return *arrays, live, panels, states[start:stop], gates[start:stop], terms, start, steps, batch, size

    fork(kernel, some, batch, 2 * steps * batch * weights.size / FLOPS_PER_NANOSECOND, multiple=2)


@compiled
def _forward(
    mailbox: Any, given: Any, h: Any, c: Any, gates: Any, y: Any, cells: Any, live: Any,
    panels: Any, state_rows: Any, gate_rows: Any, terms: Any, first: int, steps: int, batch: int, size: int,
) -> None:  # fmt: skip
    offer(mailbox)
    for t in range(steps):
        inputs = part(given, t * batch * 4 * size)
        now = part(gates, t * batch * 4 * size)
        new_h = part(y, t * batch * size)
        new_c = part(cells, t * batch * size)
        pitch = panel_pitch(h, 4 * size)
        none = part(h, 0, 0)
        multiply(h, state_rows, terms, panels, pitch, size, now, gate_rows, 4 * size, none, False, False)
        for sample in range(len(state_rows)):
            is_live = live[t * batch + first + sample]
            for j in range(0, size, lanes(h)):
                n = size - j
                at = state_rows[sample] + j
                gate = gate_rows[sample] + j
                entering = sigmoid(_total(inputs, now, gate, n))
                leaving = sigmoid(_total(inputs, now, gate + size, n))
                kept = sigmoid(_total(inputs, now, gate + 2 * size, n))
                candidate = tanh(_total(inputs, now, gate + 3 * size, n))
                _store_gates(now, gate, size, n, entering, leaving, kept, candidate)
                cell = kept * load(c, at, n) + entering * candidate
                store(new_c, at, cell if is_live else load(c, at, n), n)
                store(new_h, at, leaving * tanh(cell) if is_live else load(h, at, n), n)
        h = new_h
        c = new_c


@compiled
def _backward(
    mailbox: Any, gates: Any, c: Any, cells: Any, dy: Any, dgiven: Any, dh: Any, dc: Any, live: Any,
    panels: Any, state_rows: Any, gate_rows: Any, terms: Any, first: int, steps: int, batch: int, size: int,
) -> None:  # fmt: skip
    offer(mailbox)
    for t in range(steps - 1, -1, -1):
        now = part(gates, t * batch * 4 * size)
        dsums = part(dgiven, t * batch * 4 * size)
        step = t * batch * size
        earlier = part(cells, (t - 1) * batch * size) if t else c
        for sample in range(len(state_rows)):
            is_live = live[t * batch + first + sample]
            for j in range(0, size, lanes(c)):
                n = size - j
                at = state_rows[sample] + j
                gate = gate_rows[sample] + j
                incoming = load(dh, at, n) + load(dy, step + at, n)
                zero = load(dh, at, 0)
                store(dh, at, zero if is_live else incoming, n)
                if not is_live:
                    _store_gates(dsums, gate, size, n, zero, zero, zero, zero)
                    continue
                entering = load(now, gate, n)
                leaving = load(now, gate + size, n)
                kept = load(now, gate + 2 * size, n)
                candidate = load(now, gate + 3 * size, n)
                squashed = tanh(load(cells, step + at, n))
                total = load(dc, at, n) + incoming * leaving * (1 - squashed * squashed)
                _store_gates(
                    dsums, gate, size, n,
                    total * candidate * entering * (1 - entering),
                    incoming * squashed * leaving * (1 - leaving),
                    total * load(earlier, at, n) * kept * (1 - kept),
                    total * entering * (1 - candidate * candidate),
                )  # fmt: skip
                store(dc, at, total * kept, n)
        pitch = panel_pitch(c, size)
        none = part(c, 0, 0)
        multiply(dsums, gate_rows, terms, panels, pitch, 4 * size, dh, state_rows, size, none, True, False)


@primitive(vector_of)
def _total(a: Any, b: Any, index: Any, count: Any) -> Any:
    return load(a, index, count) + load(b, index, count)


@primitive()
def _store_gates(target: Any, index: Any, size: Any, count: Any, *gates: Any) -> None:
    for number, gate in enumerate(gates):
        store(target, index + number * size, gate, count)
