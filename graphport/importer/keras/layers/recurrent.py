"""Recurrent layers, as loops over their cells. A later pass turns the usual ones into the IR's LSTM, GRU and RNN."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.keras.layers.convolution import PerAxis, layout_of, refuse_theano, sliding_of
from graphport.importer.keras.layers.core import biased
from graphport.importer.keras.layers.noise import drop
from graphport.importer.keras.registry import Activation, State, rule
from graphport.importer.keras.values import Nest, flatten
from graphport.ir import Tensor, concat, constant, loop, op, where, zeros
from graphport.maths.cells import lstm_step, split_gates
from graphport.maths.convolution import conv, filters_first
from graphport.maths.operands import require_shape
from graphport.maths.windows import sizes

_KERNEL_CHOICES = ["implementation", "unroll", "use_cudnn", "unit_forget_bias", "enable_caching_device"]


@dataclass(frozen=True)
class Cell:
    """What a cell's rule makes for inputs like those of one step."""

    step: Callable[..., list[Tensor]]  # from the input and the states to the next states
    zeros: list[Tensor]  # the states to start from
    output: int = 0  # which state is also the output
    dropout: float = 0  # of the inputs
    recurrent_dropout: float = 0


# Cells


def _zero_state(x: Tensor, kernel: Tensor, recurrent_kernel: Tensor, units: int, gates: int) -> Tensor:
    require_shape("the kernel", kernel, (x.shape[-1], gates * units))
    require_shape("the recurrent kernel", recurrent_kernel, (units, gates * units))
    return zeros([x.dim(0), units], kernel.dtype)


@rule("SimpleRNNCell", ignores=_KERNEL_CHOICES)
def simple_cell(
    like: Tensor,
    *,
    kernel: Tensor,
    recurrent_kernel: Tensor,
    bias: Tensor | None = None,
    units: int,
    activation: Activation,
    dropout: float = 0,
    recurrent_dropout: float = 0,
) -> Cell:
    def step(x: Tensor, h: Tensor) -> list[Tensor]:
        return [activation(biased(x @ kernel, bias) + h @ recurrent_kernel)]

    zero = _zero_state(like, kernel, recurrent_kernel, units, gates=1)
    return Cell(step, [zero], 0, dropout, recurrent_dropout)


@rule("LSTMCell", ignores=_KERNEL_CHOICES)
def lstm_cell(
    like: Tensor,
    *,
    kernel: Tensor,
    recurrent_kernel: Tensor,
    bias: Tensor | None = None,
    units: int,
    activation: Activation,
    recurrent_activation: Activation,
    dropout: float = 0,
    recurrent_dropout: float = 0,
) -> Cell:
    def step(x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        sums = biased(x @ kernel + h @ recurrent_kernel, bias)
        new = lstm_step(split_gates(sums, "ifco"), c, gate=recurrent_activation, squash=activation)
        return [new.h, new.c]

    zero = _zero_state(like, kernel, recurrent_kernel, units, gates=4)
    return Cell(step, [zero, zero], 0, dropout, recurrent_dropout)


@rule("GRUCell", ignores=_KERNEL_CHOICES)
def gru_cell(
    like: Tensor,
    *,
    kernel: Tensor,
    recurrent_kernel: Tensor,
    bias: Tensor | None = None,
    units: int,
    activation: Activation,
    recurrent_activation: Activation,
    reset_after: bool = False,  # as in the versions that lack the option
    dropout: float = 0,
    recurrent_dropout: float = 0,
) -> Cell:
    input_bias, recurrent_bias = bias, None
    if bias is not None:
        require_shape("the bias", bias, (2, 3 * units) if reset_after else (3 * units,))
        if reset_after:
            input_bias, recurrent_bias = bias[0], bias[1]
    for_gates = recurrent_kernel[:, : 2 * units]
    for_candidate = recurrent_kernel[:, 2 * units :]

    def step(x: Tensor, h: Tensor) -> list[Tensor]:
        given = split_gates(biased(x @ kernel, input_bias), "zrh")
        if reset_after:
            recalled = split_gates(biased(h @ recurrent_kernel, recurrent_bias), "zrh")
        else:
            recalled = split_gates(h @ for_gates, "zr")
        update = recurrent_activation(given["z"] + recalled["z"])
        reset = recurrent_activation(given["r"] + recalled["r"])
        memory = reset * recalled["h"] if reset_after else (reset * h) @ for_candidate
        return [update * h + (1 - update) * activation(given["h"] + memory)]

    zero = _zero_state(like, kernel, recurrent_kernel, units, gates=3)
    return Cell(step, [zero], 0, dropout, recurrent_dropout)


@rule("CuDNNLSTMCell", "CuDNNGRUCell", ignores=_KERNEL_CHOICES)
def cudnn_cell(like: Tensor, *, kernel: Tensor, recurrent_kernel: Tensor, bias: Tensor, units: int, kind: str) -> Cell:
    """cuDNN reads each gate's kernel transposed, and has one bias for the input and one for the state."""
    gates = 4 if kind == "CuDNNLSTMCell" else 3

    def as_keras(weights: Tensor) -> Tensor:
        rows = weights.dim(0)
        by_gate = weights.reshape(rows, gates, units).swapaxes(0, 1).reshape(gates, units, rows)
        return by_gate.transpose(2, 0, 1).reshape(rows, gates * units)

    biases = bias.reshape(2, gates * units)
    shared: dict[str, Any] = {
        "kernel": as_keras(kernel),
        "recurrent_kernel": as_keras(recurrent_kernel),
        "units": units,
        "activation": op.Tanh,
        "recurrent_activation": op.Sigmoid,
    }
    if gates == 4:
        return lstm_cell(like, bias=biases.sum(0), **shared)
    return gru_cell(like, bias=biases, reset_after=True, **shared)


@rule("ConvLSTMCell", ignores=[*_KERNEL_CHOICES, "kernel_size", "rank"])
def conv_lstm_cell(
    like: Tensor,
    *,
    kernel: Tensor,
    recurrent_kernel: Tensor,
    bias: Tensor | None = None,
    filters: int,
    strides: PerAxis,
    padding: str,
    data_format: str | None = None,
    dilation_rate: PerAxis = 1,
    activation: Activation,
    recurrent_activation: Activation,
    dropout: float = 0,
    recurrent_dropout: float = 0,
    backend: str | None,
) -> Cell:
    refuse_theano(backend)
    layout = layout_of(data_format)
    input_filters = filters_first(kernel)
    state_filters = filters_first(recurrent_kernel)
    sliding = sliding_of(like, strides, padding, dilation_rate)

    def step(x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        given = conv(layout.enter(x), input_filters, sliding, bias)
        recalled = conv(layout.enter(h), state_filters, sliding_of(h, 1, "same"))
        sums = {letter: layout.leave(each) for letter, each in split_gates(given + recalled, "ifco").items()}
        new = lstm_step(sums, c, gate=recurrent_activation, squash=activation)
        return [new.h, new.c]

    spatial = sizes(layout.enter(like), 2)
    extent = sizes(input_filters, 2)
    state_sizes = sliding.window(spatial, extent).output_sizes(spatial, extent)
    zero = layout.leave(zeros([like.dim(0), filters, state_sizes], kernel.dtype))
    return Cell(step, [zero, zero], 0, dropout, recurrent_dropout)


@rule("StackedRNNCells")
def stacked_cells(like: Tensor, *, cells: Sequence[Callable[[Tensor], Cell]]) -> Cell:
    stack: list[Cell] = []
    for make in cells:
        stack.append(make(like))
        like = stack[-1].zeros[stack[-1].output]

    def step(x: Tensor, *states: Tensor) -> list[Tensor]:
        following: list[Tensor] = []
        for cell in stack:
            own = cell.step(x, *states[len(following) :][: len(cell.zeros)])
            following += own
            x = own[cell.output]
        return following

    starts = [zero for cell in stack for zero in cell.zeros]
    output = len(starts) - len(stack[-1].zeros) + stack[-1].output
    inner_rates = [cell.dropout or 0 for cell in stack[1:]] + [cell.recurrent_dropout or 0 for cell in stack]
    return Cell(step, starts, output, stack[0].dropout, max(inner_rates))


# Layers


@rule(
    "RNN",
    "SimpleRNN",
    "GRU",
    "LSTM",
    "CuDNNGRU",
    "CuDNNLSTM",
    "ConvLSTM1D",
    "ConvLSTM2D",
    "ConvLSTM3D",
    ignores=["unroll"],
)
def rnn(
    inputs: Tensor | list[Tensor],
    initial_state: Nest = None,
    mask: Nest = None,
    *,
    cell: Callable[[Tensor], Cell],
    return_sequences: bool = False,
    return_state: bool = False,
    go_backwards: bool = False,
    stateful: bool = False,
    time_major: bool = False,
    zero_output_for_mask: bool = False,
    state: State,
    training: bool | None,
) -> list[Tensor]:
    x, *given = _tensors(inputs)  # Keras 2 lists the initial states after the sequence
    x = x if time_major else x.swapaxes(0, 1)
    made = cell(zeros(x.dims(1), x.dtype))
    if training and made.recurrent_dropout:
        raise Unsupported("it is called with training=True, and graphport does not implement recurrent dropout")
    x = drop(x.astype(made.zeros[0].dtype), made.dropout or 0, [0], training)

    starts = given or _tensors(initial_state)
    names = ["h", "c"] if len(made.zeros) <= 2 else [f"state{index}" for index in range(len(made.zeros))]
    if stateful and not starts:
        starts = [state.read(name, zero) for name, zero in zip(names, made.zeros)]
    if starts and len(starts) != len(made.zeros):
        raise InvalidModel(f"it is given {len(starts)} initial states, but has {len(made.zeros)}")

    live = next(iter(_tensors(mask)), None)
    if live is not None:
        live = live.astype(bool) if time_major else live.astype(bool).swapaxes(0, 1)
    if go_backwards:
        x = x[::-1]
        live = None if live is None else live[::-1]
    outputs, last, states = _run(made, x, starts or made.zeros, live, zero_output_for_mask)
    if stateful:
        for name, value in zip(names, states):
            state.write(name, value)

    if return_sequences:
        last = outputs if time_major else outputs.swapaxes(0, 1)
    return [last, *states] if return_state else [last]


def _run(
    cell: Cell, x: Tensor, starts: Sequence[Tensor], live: Tensor | None, zeroes_masked: bool
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """All outputs, the last one and the last states. A masked step keeps the states and repeats the output."""
    starts = [op.Identity(start).assume(zero.shape) for start, zero in zip(starts, cell.zeros)]
    blank = cell.zeros[cell.output]
    if live is None:

        def step(t: Tensor, *states: Tensor) -> tuple[None, list[Tensor], list[Tensor]]:
            following = cell.step(x[t], *states)
            return None, following, [following[cell.output]]

        *states, outputs = loop(step, starts, trips=x.dim(0))
        return outputs, states[cell.output], states

    flags = live.unsqueeze(range(live.rank, blank.rank + 1))

    def masked_step(t: Tensor, previous: Tensor, *states: Tensor) -> tuple[None, list[Tensor], list[Tensor]]:
        flag = flags[t]
        following = cell.step(x[t], *states)
        output = where(flag, following[cell.output], blank if zeroes_masked else previous)
        kept = [where(flag, new, old) for new, old in zip(following, states)]
        return None, [output, *kept], [output]

    last, *states, outputs = loop(masked_step, [blank, *starts], trips=x.dim(0))
    return outputs, last, states


@rule("Bidirectional")
def bidirectional(
    inputs: Tensor | list[Tensor],
    initial_state: Nest = None,
    mask: Nest = None,
    *,
    forward_layer: Callable[..., list[Tensor]],
    backward_layer: Callable[..., list[Tensor]],
    merge_mode: str | None = "concat",
    return_sequences: bool = False,
    time_major: bool = False,
) -> list[Tensor]:
    x, *given = _tensors(inputs)
    starts = given or _tensors(initial_state)
    half = len(starts) // 2
    forward, *forward_states = forward_layer(x, starts[:half], mask)
    backward, *backward_states = backward_layer(x, starts[half:], mask)
    if return_sequences:
        backward = backward[::-1] if time_major else backward[:, ::-1]
    return [*_MERGES[merge_mode](forward, backward), *forward_states, *backward_states]


_MERGES: dict[str | None, Callable[[Tensor, Tensor], list[Tensor]]] = {
    "concat": lambda forward, backward: [concat([forward, backward], -1)],
    "sum": lambda forward, backward: [forward + backward],
    "ave": lambda forward, backward: [(forward + backward) / 2],
    "mul": lambda forward, backward: [forward * backward],
    None: lambda forward, backward: [forward, backward],
}


def _tensors(nest: Nest) -> list[Tensor]:
    given = [each for each in flatten(nest) if each is not None]
    return [each if isinstance(each, Tensor) else constant(np.asarray(each)) for each in given]
