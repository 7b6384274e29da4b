"""Recurrent cells: single steps with their gradients, and whole layers as the IR's LSTM, GRU and RNN.

Formats stack a cell's gates in different orders, which are spelled in letters: i, f, c and o for an LSTM's input,
forget, candidate and output gates; z, r and h for a GRU's update, reset and candidate.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphport.ir import Iteration, Tensor, concat, loop, op, stack, where, zeros
from graphport.maths.axes import within_lengths

Activation = Callable[[Tensor], Tensor]

_GATE_ORDERS = {"LSTM": "iofc", "GRU": "zrh", "RNN": "h"}


def split_gates(x: Tensor, order: str, axis: int = 1) -> dict[str, Tensor]:
    """The gates that are stacked along an axis, by letter."""
    if len(order) == 1:
        return {order: x}
    return dict(zip(order, op.Split(x, axis=axis, num_outputs=len(order), outputs=len(order))))


def reorder_gates(x: Tensor, order: str, wanted: str, axis: int = 1) -> Tensor:
    if order == wanted:
        return x
    gates = split_gates(x, order, axis)
    return concat([gates[letter] for letter in wanted], axis)


# Whole layers


@dataclass(frozen=True)
class LayerWeights:
    """Those of one direction. Each stacks the gates along its first axis, in this `order`."""

    order: str
    kernel: Tensor  # [gates · units, features]
    recurrent: Tensor  # [gates · units, units]
    bias: Tensor | None = None
    recurrent_bias: Tensor | None = None
    projection: Tensor | None = None  # [outputs, units], only for `projected_lstm`
    peepholes: Peepholes | None = None  # only for an "LSTM", and then in every direction


def recurrent_layer(
    op_type: str,
    x: Tensor,
    directions: Sequence[LayerWeights],
    states: Sequence[Tensor | None],
    lengths: Tensor | None = None,
    **attributes: object,
) -> tuple[Tensor, ...]:
    """An "LSTM", "GRU" or "RNN" over [steps, batch, features], with that op's attributes and results.

    `states` is h, and an LSTM's c, each as [directions, batch, units] or None for zeros. A second direction runs
    backward. The results are all outputs, as [steps, directions, batch, units], and the last states.
    """
    if len(directions) == 2:
        attributes["direction"] = "bidirectional"
    x, w, r, *rest = layer_operands(op_type, x, directions, states, lengths)
    layer = getattr(op, op_type)
    return layer(x, w, r, *rest, hidden_size=r.shape[2], outputs=1 + len(states), **attributes)


def layer_operands(
    op_type: str,
    x: Tensor,
    directions: Sequence[LayerWeights],
    states: Sequence[Tensor | None],
    lengths: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, *tuple[Tensor | None, ...]]:
    """The inputs of the op that `recurrent_layer` makes."""
    wanted = _GATE_ORDERS[op_type]

    def ordered(part: Tensor | None, weights: LayerWeights) -> Tensor:
        if part is None:
            return zeros(weights.kernel.dim(0), x.dtype)
        return reorder_gates(part, weights.order, wanted, axis=0)

    w = stack([ordered(each.kernel, each) for each in directions])
    r = stack([ordered(each.recurrent, each) for each in directions])
    b = stack([concat([ordered(each.bias, each), ordered(each.recurrent_bias, each)]) for each in directions])
    if lengths is not None:
        lengths = lengths.astype(np.int32)
    peepholes = [each.peepholes for each in directions if each.peepholes]
    p = stack([concat([each.input, each.output, each.forget]) for each in peepholes]) if peepholes else None
    return x, w, r, b, lengths, *states, p  # type: ignore[return-value]


def projected_lstm(
    x: Tensor, directions: Sequence[LayerWeights], h: Tensor, c: Tensor, lengths: Tensor | None = None
) -> list[Tensor]:
    """As `recurrent_layer`, for an LSTM that projects each output to fewer units. The IR has no op for that."""
    steps = x.dim(0)
    is_live = None if lengths is None else within_lengths(steps, lengths)

    def run(weights: LayerWeights, h: Tensor, c: Tensor, backward: bool) -> list[Tensor]:
        biases = [bias for bias in (weights.bias, weights.recurrent_bias) if bias is not None]
        from_inputs = sum(biases, x @ weights.kernel.transpose())
        recurrent = weights.recurrent.transpose()
        assert weights.projection is not None
        projection = weights.projection.transpose()

        def body(i: Tensor, h: Tensor, c: Tensor) -> Iteration:
            t = steps - 1 - i if backward else i
            step = lstm_step(split_gates(from_inputs[t] + h @ recurrent, weights.order), c)
            y = step.h @ projection
            if is_live is None:
                return None, [y, step.c], [y]
            moves = is_live[t]
            return None, [where(moves, y, h), where(moves, step.c, c)], [where(moves, y, 0)]

        last_h, last_c, outputs = loop(body, [h, c], trips=steps)
        outputs = outputs.reshape(steps, h.dims())
        return [outputs[::-1] if backward else outputs, last_h, last_c]

    runs = [run(weights, h[i], c[i], backward=i == 1) for i, weights in enumerate(directions)]
    outputs, last_h, last_c = zip(*runs)
    return [stack(outputs, 1), stack(last_h), stack(last_c)]


# Single steps


class Peepholes(NamedTuple):
    """The weights with which an LSTM's gates see its cell state."""

    input: Tensor
    forget: Tensor
    output: Tensor


class LSTMStep(NamedTuple):
    """What one step computes. The gates are those after their activations."""

    input: Tensor
    c: Tensor
    forget: Tensor
    output: Tensor
    candidate: Tensor
    squashed_c: Tensor
    h: Tensor


class GRUStep(NamedTuple):
    reset: Tensor
    update: Tensor
    candidate: Tensor
    h: Tensor


def lstm_step(
    sums: dict[str, Tensor],
    c: Tensor,
    peepholes: Peepholes | None = None,
    *,
    forget_bias: float = 0,
    clip: float = 0,
    gate: Activation = op.Sigmoid,
    squash: Activation = op.Tanh,
    norm: Callable[[str, Tensor], Tensor] = lambda letter, total: total,
) -> LSTMStep:
    """`sums` holds each gate before its activation, by letter. Without an "i", what is forgotten is let in.

    A positive `clip` limits the new cell state. `norm` acts on each gate's sum, once the peephole is added.
    """
    forget_sum = sums["f"]
    output_sum = sums["o"]
    if peepholes:
        forget_sum = forget_sum + c * peepholes.forget
    if forget_bias:
        forget_sum = forget_sum + forget_bias
    forget_gate = gate(norm("f", forget_sum))
    if "i" in sums:
        input_sum = sums["i"] + c * peepholes.input if peepholes else sums["i"]
        input_gate = gate(norm("i", input_sum))
    else:
        input_gate = 1 - forget_gate
    candidate = squash(norm("c", sums["c"]))
    c = candidate * input_gate + c * forget_gate
    if clip > 0:
        c = op.Clip(c, -clip, clip)
    if peepholes:
        output_sum = output_sum + c * peepholes.output
    output_gate = gate(norm("o", output_sum))
    squashed_c = squash(c)
    return LSTMStep(input_gate, c, forget_gate, output_gate, candidate, squashed_c, output_gate * squashed_c)


def lstm_step_gradients(
    step: LSTMStep, old_c: Tensor, peepholes: Peepholes | None, dc: Tensor, dh: Tensor
) -> tuple[Tensor, dict[str, Tensor], Peepholes | None]:
    """For the old cell state, the sums and the peepholes, with the usual activations. Clipping is passed through."""
    doutput = step.output * (1 - step.output) * dh * step.squashed_c
    dc = (1 - step.squashed_c * step.squashed_c) * dh * step.output + dc
    if peepholes:
        dc = dc + doutput * peepholes.output
    dinput = step.input * (1 - step.input) * dc * step.candidate
    dforget = step.forget * (1 - step.forget) * dc * old_c
    dcandidate = (1 - step.candidate * step.candidate) * dc * step.input
    dsums = {"i": dinput, "c": dcandidate, "f": dforget, "o": doutput}
    if not peepholes:
        return dc * step.forget, dsums, None
    dold_c = dc * step.forget + dinput * peepholes.input + dforget * peepholes.forget
    dpeepholes = Peepholes((dinput * old_c).sum(0), (dforget * old_c).sum(0), (doutput * step.c).sum(0))
    return dold_c, dsums, dpeepholes


def gru_step(x: Tensor, h: Tensor, w_gates: Tensor, w: Tensor, b_gates: Tensor, b: Tensor) -> GRUStep:
    """The weights take x and h side by side. `w_gates` gives the reset and then the update gate, `w` the candidate."""
    gates = split_gates(op.Sigmoid(concat([x, h], 1) @ w_gates + b_gates), "rz")
    candidate = op.Tanh(concat([x, h * gates["r"]], 1) @ w + b)
    return GRUStep(gates["r"], gates["z"], candidate, gates["z"] * (h - candidate) + candidate)


def gru_step_gradients(
    x: Tensor, h: Tensor, w_gates: Tensor, w: Tensor, reset: Tensor, update: Tensor, candidate: Tensor, g: Tensor
) -> list[Tensor]:
    """For x, for h, and for the candidate and the gates before their activations."""
    width = x.dim(1)
    dcandidate = g * (1 - update) * (1 - candidate * candidate)
    via_candidate = dcandidate @ w.transpose(1, 0)
    dreset = via_candidate[:, width:] * h * reset * (1 - reset)
    dupdate = g * (h - candidate) * update * (1 - update)
    dgates = concat([dreset, dupdate], 1)
    via_gates = dgates @ w_gates.transpose(1, 0)
    dh = via_gates[:, width:] + via_candidate[:, width:] * reset + g * update
    dx = via_gates[:, :width] + via_candidate[:, :width]
    return [dx, dh, dcandidate, dgates]
