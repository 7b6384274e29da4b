"""The fused recurrent cells with their gradients, and decoding for connectionist temporal classification."""

from typing import Any

import numpy as np

from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor, arange, concat, full, loop, op, stack, vector, where, zeros_like
from graphport.maths.axes import ranked

Peepholes = tuple[Tensor, Tensor, Tensor] | None


@tf_rule("LSTMBlockCell")
def lstm_cell(
    x: Tensor,
    c: Tensor,
    h: Tensor,
    w: Tensor,
    wci: Tensor,
    wcf: Tensor,
    wco: Tensor,
    b: Tensor,
    *,
    forget_bias: float,
    cell_clip: float,
    use_peephole: bool,
) -> list[Tensor]:
    gates = _quarters(concat([x, h], 1) @ w + b)
    return _lstm_step(gates, c, (wci, wcf, wco) if use_peephole else None, forget_bias, cell_clip)


@tf_rule("BlockLSTM", "BlockLSTMV2")
def lstm(
    length: Tensor,
    x: Tensor,
    c: Tensor,
    h: Tensor,
    w: Tensor,
    wci: Tensor,
    wcf: Tensor,
    wco: Tensor,
    b: Tensor,
    *,
    cell_clip: float,
    use_peephole: bool,
    forget_bias: float = 0,
    op_name: str,
    wanted: frozenset[int],
) -> list[Tensor | None]:
    x = ranked(x, 3)
    c = ranked(c, 2)
    h = ranked(h, 2)
    numbers = sorted(wanted)
    inputs = x @ w[: x.dim(2)] + b
    recurrent = w[x.dim(2) :]

    def step(t: Tensor, c: Tensor, h: Tensor) -> Any:
        i, second, third, o = _quarters(inputs[t] + h @ recurrent)
        gates = (i, third, second, o) if op_name.endswith("V2") else (i, second, third, o)
        results = _lstm_step(gates, c, (wci, wcf, wco) if use_peephole else None, forget_bias, cell_clip)
        return None, [results[1].assume(c.shape), results[6].assume(h.shape)], [results[k] for k in numbers]

    rest = full([x.dim(0) - length, c.dims()], 0, x.dtype)
    found = {
        number: concat([steps.reshape(length, c.dims()), rest]).assume([x.shape[0], *c.shape])
        for number, steps in zip(numbers, loop(step, [c, h], trips=length)[2:])
    }
    return [found.get(number) for number in range(7)]


def _lstm_step(gates: Any, c: Tensor, peepholes: Peepholes, forget_bias: float, clip: float) -> list[Tensor]:
    """The input gate, new state, forget gate, output gate, candidate, squashed state and output."""
    i, candidate, f, o = gates
    if peepholes:
        i = i + c * peepholes[0]
        f = f + c * peepholes[1]
    i = op.Sigmoid(i)
    candidate = op.Tanh(candidate)
    f = op.Sigmoid(f + forget_bias if forget_bias else f)
    c = candidate * i + c * f
    c = op.Clip(c, -clip, clip) if clip > 0 else c
    o = op.Sigmoid(o + c * peepholes[2] if peepholes else o)
    squashed = op.Tanh(c)
    return [i, c, f, o, candidate, squashed, o * squashed]


@tf_rule("LSTMBlockCellGrad")
def lstm_cell_grad(x: Tensor, before: Tensor, h: Tensor, w: Tensor, *rest: Tensor, use_peephole: bool) -> list[Tensor]:
    """For the earlier state, the gates before their activations, and the three peepholes."""
    wci, wcf, wco, _, i, c, f, o, candidate, squashed, dc, dh = rest
    do = o * (1 - o) * dh * squashed
    dc = (1 - squashed * squashed) * dh * o + dc
    dc = dc + do * wco if use_peephole else dc
    di = i * (1 - i) * dc * candidate
    df = f * (1 - f) * dc * before
    gates = concat([di, (1 - candidate * candidate) * dc * i, df, do], 1)
    if not use_peephole:
        return [dc * f, gates, *map(zeros_like, (wci, wcf, wco))]
    return [dc * f + di * wci + df * wcf, gates, (di * before).sum(0), (df * before).sum(0), (do * c).sum(0)]


@tf_rule("BlockLSTMGrad", "BlockLSTMGradV2")
def lstm_grad(
    length: Tensor, x: Tensor, c: Tensor, h: Tensor, w: Tensor, *rest: Tensor, use_peephole: bool, op_name: str
) -> list[Tensor]:
    x = ranked(x, 3)
    c = ranked(c, 2)
    h = ranked(h, 2)
    w = ranked(w, 2)
    parameters = rest[:4]
    *steps, outputs, state_grads, output_grads = rest[4:]
    states = concat([c[None], steps[1]])
    outputs = concat([h[None], outputs])

    def step(count: Tensor, dc: Tensor, dh: Tensor, *sums: Tensor) -> Any:
        t = length - 1 - count
        forward = [each[t] for each in steps]
        incoming = (state_grads[t] + dc, output_grads[t] + dh)
        dc, gates, *peepholes = lstm_cell_grad(
            x, states[t], h, w, *parameters, *forward, *incoming, use_peephole=use_peephole
        )
        if op_name.endswith("V2"):
            di, dcandidate, df, do = _quarters(gates)
            gates = concat([di, df, dcandidate, do], 1)
        back = gates @ w.transpose()
        shares = concat([x[t], outputs[t]], 1).transpose() @ gates, *peepholes, gates.sum(0)
        return None, [dc, back[:, x.dim(2) :], *(a + b for a, b in zip(sums, shares))], [back[:, : x.dim(2)]]

    *gradients, dx = loop(step, [zeros_like(each) for each in (c, h, w, *parameters)], trips=length)
    return [concat([dx.reshape(length, x.dims(1))[::-1], zeros_like(x[length:])]), *gradients]


def _quarters(x: Tensor) -> tuple[Tensor, ...]:
    return op.Split(x, axis=1, num_outputs=4, outputs=4)


@tf_rule("GRUBlockCell")
def gru_cell(x: Tensor, h: Tensor, w_gates: Tensor, w: Tensor, b_gates: Tensor, b: Tensor) -> list[Tensor]:
    reset, update = op.Split(op.Sigmoid(concat([x, h], 1) @ w_gates + b_gates), axis=1, num_outputs=2, outputs=2)
    candidate = op.Tanh(concat([x, h * reset], 1) @ w + b)
    return [reset, update, candidate, update * (h - candidate) + candidate]


@tf_rule("GRUBlockCellGrad")
def gru_cell_grad(x: Tensor, h: Tensor, w_gates: Tensor, w: Tensor, *rest: Tensor) -> list[Tensor]:
    _, _, reset, update, candidate, g = rest
    width = x.dim(1)
    dc = g * (1 - update) * (1 - candidate * candidate)
    via_candidate = dc @ w.transpose(1, 0)
    dr = via_candidate[:, width:] * h * reset * (1 - reset)
    gates = concat([dr, g * (h - candidate) * update * (1 - update)], 1)
    via_gates = gates @ w_gates.transpose(1, 0)
    dh = via_gates[:, width:] + via_candidate[:, width:] * reset + g * update
    return [via_gates[:, :width] + via_candidate[:, :width], dh, dc, gates]


@tf_rule("CTCGreedyDecoder")
def greedy_decoder(logits: Tensor, lengths: Tensor, *, merge_repeated: bool, blank_index: int) -> list[Tensor]:
    logits = ranked(logits, 3).swapaxes(0, 1)
    labels = op.ArgMax(logits, axis=2, keepdims=0)
    within = arange(logits.dim(1)) < vector(lengths)[:, None]
    kept = within & ~labels.eq(logits.dim(2) + blank_index if blank_index < 0 else blank_index)
    if merge_repeated:
        kept &= ~labels.eq(op.Pad(labels, [0, 1, 0, 0], -1)[:, :-1])
    cells = op.NonZero(kept).transpose()
    counts = op.CumSum(kept.astype(np.int64), 1)
    indices = stack([cells[:, 0], op.GatherND(counts, cells) - 1], 1)
    shape = vector(logits.dim(0), op.Max(counts.max(), 0))
    return [indices, op.GatherND(labels, cells), shape, -where(within, logits.max(2), 0).sum(1, keepdims=True)]
