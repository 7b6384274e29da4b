"""The IR's RNN, GRU and LSTM as loops of plain ops, or fused for training.

Each function has its op's signature and results.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypedDict, Unpack

from graphport.errors import InvalidModel
from graphport.ir import Iteration, Tensor, full, loop, op, stack, where
from graphport.maths.axes import within_lengths
from graphport.maths.cells import Activation, split_gates
from graphport.maths.fused_cells import gru_cells, lstm_cells, rnn_cells


class Options(TypedDict, total=False):
    """The ops' attributes. The last two are only the GRU's and only the LSTM's."""

    activations: Sequence[str]
    activation_alpha: Sequence[float]
    activation_beta: Sequence[float]
    clip: float
    direction: str
    hidden_size: int
    layout: int
    linear_before_reset: int
    input_forget: int


@dataclass(frozen=True)
class _Cell:
    """One direction of a layer."""

    bias: Tensor | None  # to add to what the input gives the gates
    step: Callable[..., list[Tensor]] | None = None  # from those sums and the state, to the new state
    fused: Callable[..., Sequence[Tensor]] | None = None  # in place of `step`: all of them at once, as `lstm_cells`


_CellMaker = Callable[[int, Sequence[Activation]], _Cell]  # takes the direction's number and its activations

_GRU_ACTIVATIONS = ["Sigmoid", "Tanh"]
_LSTM_ACTIVATIONS = ["Sigmoid", "Tanh", "Tanh"]

# Each activation, with the defaults of the parameters that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "elu": (lambda x, alpha: op.Elu(x, alpha=alpha), (1.0,)),
    "hardsigmoid": (lambda x, alpha, beta: op.HardSigmoid(x, alpha=alpha, beta=beta), (0.2, 0.5)),
    "leakyrelu": (lambda x, alpha: op.LeakyRelu(x, alpha=alpha), (0.01,)),
    "relu": (op.Relu, ()),
    "scaledtanh": (lambda x, alpha, beta: op.Tanh(x * beta) * alpha, (1.0, 1.0)),
    "sigmoid": (op.Sigmoid, ()),
    "softplus": (op.Softplus, ()),
    "softsign": (op.Softsign, ()),
    "tanh": (op.Tanh, ()),
    "thresholdedrelu": (lambda x, alpha: op.ThresholdedRelu(x, alpha=alpha), (1.0,)),
}


def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    **options: Unpack[Options],
) -> list[Tensor]:
    def make_cell(direction: int, activations: Sequence[Activation]) -> _Cell:
        [activation] = activations
        recurrent = r[direction].transpose()

        def step(from_input: Tensor, h: Tensor) -> list[Tensor]:
            return [activation(_clipped(from_input + h @ recurrent, options))]

        return _Cell(_summed_biases(b, direction), step)

    return _layer(make_cell, x, w, r, lengths, [h], ["Tanh"], options)


def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    **options: Unpack[Options],
) -> list[Tensor]:
    resets_late = options.get("linear_before_reset")
    units = r.dim(2)

    def make_cell(direction: int, activations: Sequence[Activation]) -> _Cell:
        gate, squash = activations
        for_gates = r[direction][: 2 * units].transpose()
        for_candidate = r[direction][2 * units :].transpose()
        bias: Tensor | None
        candidate_bias = None
        if b is not None and resets_late:  # then the reset gate scales the candidate's recurrent bias too
            bias, candidate_bias = _gru_biases(b[direction], units)
        else:
            bias = _summed_biases(b, direction)

        def step(from_input: Tensor, h: Tensor) -> list[Tensor]:
            gates, candidate = op.Split(from_input, stack([2 * units, units]), axis=-1, outputs=2)
            update, reset = _halves(gate(_clipped(gates + h @ for_gates, options)))
            if resets_late:
                candidate += reset * _biased(h @ for_candidate, candidate_bias)
            else:
                candidate += (reset * h) @ for_candidate
            candidate = squash(_clipped(candidate, options))
            return [candidate + update * (h - candidate)]

        return _Cell(bias, step)

    return _layer(make_cell, x, w, r, lengths, [h], _GRU_ACTIVATIONS, options)


def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    p: Tensor | None = None,
    *,
    cell_clip: float = 0,
    **options: Unpack[Options],
) -> list[Tensor]:
    """A positive `cell_clip` limits each new cell state. The IR's op has no such attribute."""

    def make_cell(direction: int, activations: Sequence[Activation]) -> _Cell:
        activate_gate, squash_candidate, squash_state = activations
        recurrent = r[direction].transpose()
        peepholes = {} if p is None else split_gates(p[direction], "iof", axis=-1)

        def step(from_input: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
            sums = split_gates(from_input + h @ recurrent, "iofc", axis=-1)

            def gate(letter: str, c: Tensor) -> Tensor:
                total = sums[letter] + peepholes[letter] * c if peepholes else sums[letter]
                return activate_gate(_clipped(total, options))

            input_gate = gate("i", c)
            forget_gate = 1 - input_gate if options.get("input_forget") else gate("f", c)
            c = forget_gate * c + input_gate * squash_candidate(_clipped(sums["c"], options))
            if cell_clip > 0:
                c = op.Clip(c, -cell_clip, cell_clip)
            return [gate("o", c) * squash_state(c), c]

        return _Cell(_summed_biases(b, direction), step)

    return _layer(make_cell, x, w, r, lengths, [h, c], _LSTM_ACTIVATIONS, options)


def fused_rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    **options: Unpack[Options],
) -> list[Tensor] | None:
    """`rnn` by `rnn_cells`, or None if the cell is not a usual one."""
    relu = not _is_plain(options, ["Tanh"])
    if relu and not _is_plain(options, ["Relu"]):
        return None

    def make_cell(direction: int, _: Sequence[Activation]) -> _Cell:
        def all_steps(given: Tensor, *rest: Tensor) -> Sequence[Tensor]:
            return rnn_cells(given, r[direction], *rest, relu=relu)

        return _Cell(_summed_biases(b, direction), fused=all_steps)

    return _layer(make_cell, x, w, r, lengths, [h], ["Tanh"], options)


def fused_gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    **options: Unpack[Options],
) -> list[Tensor] | None:
    """`gru` by `gru_cells`, or None if the cell is not the usual one."""
    if not _is_plain(options, _GRU_ACTIVATIONS):
        return None
    resets_late = bool(options.get("linear_before_reset"))
    units = r.dim(2)

    def make_cell(direction: int, _: Sequence[Activation]) -> _Cell:
        if b is None:
            bias = None
            candidate_bias = full([units], 0, x.dtype)
        else:
            bias, candidate_bias = _gru_biases(b[direction], units)

        def all_steps(given: Tensor, *rest: Tensor) -> Sequence[Tensor]:
            return gru_cells(given, r[direction], candidate_bias, *rest, resets_late=resets_late)

        return _Cell(bias, fused=all_steps)

    return _layer(make_cell, x, w, r, lengths, [h], _GRU_ACTIVATIONS, options)


def fused_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    p: Tensor | None = None,
    **options: Unpack[Options],
) -> list[Tensor]:
    """`lstm`, with `lstm_cells` in place of the loop if the cell is the usual one."""
    if not _is_plain(options, _LSTM_ACTIVATIONS) or p is not None or options.get("input_forget"):
        return lstm(x, w, r, b, lengths, h, c, p, **options)

    def make_cell(direction: int, _: Sequence[Activation]) -> _Cell:
        def all_steps(given: Tensor, *rest: Tensor) -> Sequence[Tensor]:
            return lstm_cells(given, r[direction], *rest)

        return _Cell(_summed_biases(b, direction), fused=all_steps)

    return _layer(make_cell, x, w, r, lengths, [h, c], _LSTM_ACTIVATIONS, options)


def _is_plain(options: Options, activations: list[str]) -> bool:
    """Whether each direction has these activations, as it has if none are named, and nothing is clipped."""
    named = list(options.get("activations", activations))
    return named in (activations, activations * 2) and "clip" not in options


def _layer(
    make_cell: _CellMaker,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    usual_activations: list[str],
    options: Options,
) -> list[Tensor]:
    is_batch_first = options.get("layout")
    if is_batch_first:
        x = x.swapaxes(0, 1)
        initial = [None if state is None else state.swapaxes(0, 1) for state in initial]
    activations = _activations(options.get("activations") or usual_activations * 2, options)
    count = len(usual_activations)
    named = options.get("direction", "forward")
    runs_backward = [False, True] if named == "bidirectional" else [named == "reverse"]

    runs = []
    for direction, is_backward in enumerate(runs_backward):
        cell = make_cell(direction, activations[direction * count :][:count])
        from_inputs = x @ w[direction].transpose()  # for all steps in one product
        state = [_first_state(each, direction, x, r) for each in initial]
        runs.append(_one_way(cell, _biased(from_inputs, cell.bias), state, lengths, is_backward))
    outputs, *last_states = zip(*runs)
    y = stack(outputs, 1)
    last = [stack(by_direction) for by_direction in last_states]
    if is_batch_first:
        return [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in last)]
    return [y, *last]


def _first_state(given: Tensor | None, direction: int, x: Tensor, r: Tensor) -> Tensor:
    """With the batch of x, by name too."""
    state = full([x.dim(1), r.dim(2)], 0, x.dtype) if given is None else given[direction]
    if state.shape == (x.shape[1], r.shape[2]):
        return state
    return op.Reshape(state, stack([x.dim(1), r.dim(2)]), allowzero=1)


def _one_way(
    cell: _Cell, from_inputs: Tensor, state: list[Tensor], lengths: Tensor | None, is_backward: bool
) -> list[Tensor]:
    """All outputs, then the last state. Past a sequence's length, its state stands still and its outputs are zero."""
    steps = from_inputs.dim(0)
    is_live = None if lengths is None else within_lengths(steps, lengths)

    def in_running_order(series: Tensor) -> Tensor:
        return series[::-1] if is_backward else series

    def body(i: Tensor, *old: Tensor) -> Iteration:
        assert cell.step is not None
        t = steps - 1 - i if is_backward else i
        new = cell.step(from_inputs[t], *old)
        if is_live is not None:
            moves = is_live[t].assume([old[0].shape[0], 1])
            new = [where(moves, after, before) for after, before in zip(new, old)]
        return None, new, new[:1]

    if cell.fused is None:
        *last, y = loop(body, state, trips=steps)
    else:
        masks = [] if is_live is None else [in_running_order(is_live)]
        y, *last = cell.fused(in_running_order(from_inputs), *state, *masks)[: 1 + len(state)]
    y = in_running_order(y)
    if is_live is None:
        return [y, *last]
    return [where(is_live, y, 0), *(where(is_live[0], each, 0) for each in last)]


def _activations(names: Sequence[str], options: Options) -> list[Activation]:
    """Only those that take an alpha, or a beta, use up the next one."""
    alphas = iter(options.get("activation_alpha", ()))
    betas = iter(options.get("activation_beta", ()))

    def activation(name: str) -> Activation:
        if name.lower() not in _ACTIVATIONS:
            raise InvalidModel(f"{name!r} is not one of ONNX's recurrent activations")
        function, defaults = _ACTIVATIONS[name.lower()]
        parameters = [next(given, default) for given, default in zip((alphas, betas), defaults)]
        return lambda x: function(x, *parameters)

    return list(map(activation, names))


def _summed_biases(b: Tensor | None, direction: int) -> Tensor | None:
    if b is None:
        return None
    input_bias, recurrent_bias = _halves(b[direction])
    return input_bias + recurrent_bias


def _gru_biases(b: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
    """What is added to the input's part of the gates, and what to the candidate's recurrent product."""
    input_bias, recurrent_bias = _halves(b)
    for_gates = op.Pad(recurrent_bias[: 2 * units], stack([0 * units, units]))
    return input_bias + for_gates, recurrent_bias[2 * units :]


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


def _clipped(x: Tensor, options: Options) -> Tensor:
    limit = options.get("clip")
    return x if limit is None else op.Clip(x, -limit, limit)


def _halves(x: Tensor) -> tuple[Tensor, ...]:
    return op.Split(x, axis=-1, num_outputs=2, outputs=2)
