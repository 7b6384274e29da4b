"""ONNX's RNN, GRU and LSTM as loops of plain ops. Each function has its op's signature and results."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from graphport.errors import InvalidModel
from graphport.ir import Tensor, arange, full, loop, op, stack, where
from graphport.maths.lstm import lstm_cells

Activation = Callable[[Tensor], Tensor]
Cell = Callable[..., list[Tensor]]  # (the input's share of the gates, *state) -> state
# (direction, activations) -> the bias to add to the input's share, and the cell or the weights for `lstm_cells`
CellMaker = Callable[[int, list[Activation]], tuple[Tensor | None, Cell | Tensor]]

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
    *,
    clip: float | None = None,
    **attributes: Any,
) -> list[Tensor]:
    def make(d: int, activations: list[Activation]) -> tuple[Tensor | None, Cell]:
        recurrent = r[d].transpose()
        return _both_biases(b, d), lambda given, h: [activations[0](_clipped(given + h @ recurrent, clip))]

    return _unroll(make, x, w, r, lengths, [h], ["Tanh"], **attributes)


def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    *,
    clip: float | None = None,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    def make(d: int, activations: list[Activation]) -> tuple[Tensor | None, Cell]:
        gate, squash = activations
        size = r.dim(2)
        for_gates = r[d][: 2 * size].transpose()
        for_candidate = r[d][2 * size :].transpose()
        bias, inner_bias = (None, None) if b is None else _split(b[d], 2)

        def cell(given: Tensor, h: Tensor) -> list[Tensor]:
            gates, candidate = op.Split(given, stack([2 * size, size]), axis=-1, outputs=2)
            update, reset = _split(gate(_clipped(gates + h @ for_gates, clip)), 2)
            if linear_before_reset:
                candidate += reset * (h @ for_candidate if b is None else h @ for_candidate + candidate_bias)
            else:
                candidate += (reset * h) @ for_candidate
            candidate = squash(_clipped(candidate, clip))
            return [candidate + update * (h - candidate)]

        if bias is None or inner_bias is None or not linear_before_reset:
            return _both_biases(b, d), cell
        candidate_bias = inner_bias[2 * size :]  # the reset gate scales it too
        return bias + op.Pad(inner_bias[: 2 * size], stack([0 * size, size])), cell

    return _unroll(make, x, w, r, lengths, [h], ["Sigmoid", "Tanh"], **attributes)


def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    clip: float | None = None,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    def make(d: int, activations: list[Activation]) -> tuple[Tensor | None, Cell]:
        open_, squash_input, squash_state = activations
        recurrent = r[d].transpose()
        peep_in, peep_out, peep_forget = [None] * 3 if peepholes is None else _split(peepholes[d], 3)

        def gate(total: Tensor, peephole: Tensor | None, c: Tensor) -> Tensor:
            return open_(_clipped(total if peephole is None else total + peephole * c, clip))

        def cell(given: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
            entering, leaving, forgetting, candidate = _split(given + h @ recurrent, 4)
            entering = gate(entering, peep_in, c)
            kept = 1 - entering if input_forget else gate(forgetting, peep_forget, c)
            c = kept * c + entering * squash_input(_clipped(candidate, clip))
            return [gate(leaving, peep_out, c) * squash_state(c), c]

        return _both_biases(b, d), cell

    return _unroll(make, x, w, r, lengths, [h, c], ["Sigmoid", "Tanh", "Tanh"], **attributes)


def fused_lstm(*inputs: Any, **attributes: Any) -> list[Tensor]:
    """`lstm`, with `lstm_cells` in place of the loop if the cell is the usual one."""
    x, w, r = inputs[:3]
    b, lengths, h, c, peepholes = [*inputs[3:], *[None] * 5][:5]
    usual = ["Sigmoid", "Tanh", "Tanh"]
    is_usual = list(attributes.get("activations", usual)) in (usual, usual * 2)
    if not is_usual or peepholes is not None or "clip" in attributes or attributes.get("input_forget"):
        return lstm(*inputs, **attributes)
    return _unroll(lambda d, _: (_both_biases(b, d), r[d]), x, w, r, lengths, [h, c], usual, **attributes)


def _unroll(
    make: CellMaker,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    usual: list[str],
    *,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    **_: object,
) -> list[Tensor]:
    if layout:
        x = x.swapaxes(0, 1)
        initial = [None if state is None else state.swapaxes(0, 1) for state in initial]
    parameters = iter(activation_alpha), iter(activation_beta)
    functions = [_activation(name, parameters) for name in activations or usual * 2]
    shape = (x.shape[1], r.shape[2])
    runs = []
    for d, backwards in enumerate([False, True] if direction == "bidirectional" else [direction == "reverse"]):
        bias, cell = make(d, functions[d * len(usual) :][: len(usual)])
        given = x @ w[d].transpose()  # for all steps in one product
        state = [full([x.dim(1), r.dim(2)], 0, x.dtype) if s is None else s[d] for s in initial]
        state = [op.Reshape(s, stack([x.dim(1), r.dim(2)]), allowzero=1) if s.shape != shape else s for s in state]
        runs.append(_one_way(cell, given if bias is None else given + bias, state, lengths, backwards))
    y, *last = (stack(parts, axis=int(index == 0)) for index, parts in enumerate(zip(*runs)))
    return [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in last)] if layout else [y, *last]


def _one_way(
    cell: Cell | Tensor, given: Tensor, state: list[Tensor], lengths: Tensor | None, backwards: bool
) -> list[Tensor]:
    """All outputs, then the last state. Past a sequence's length, its state stands still and its outputs are zero."""
    steps = given.dim(0)
    valid = None if lengths is None else (arange(steps)[:, None] < lengths.astype("int64")).unsqueeze(2)

    def step(i: Tensor, *old: Tensor) -> tuple[None, list[Tensor], list[Tensor]]:
        t = steps - 1 - i if backwards else i
        new = cell(given[t], *old)  # type: ignore[operator]
        new = new if valid is None else [where(valid[t].assume([old[0].shape[0], 1]), a, b) for a, b in zip(new, old)]
        return None, new, new[:1]

    if isinstance(cell, Tensor):
        series = [each[::-1] if backwards else each for each in (given, valid) if each is not None]
        y, *last = lstm_cells(series[0], cell, *state, *series[1:])[:3]
    else:
        *last, y = loop(step, state, trips=steps)
    y = y[::-1] if backwards else y
    if valid is None:
        return [y, *last]
    return [where(valid, y, 0), *(where(valid[0], each, 0) for each in last)]


def _activation(name: str, parameters: Sequence[Iterator[float]]) -> Activation:
    """Only the activations that take an alpha, or a beta, use up the next one."""
    if name.lower() not in _ACTIVATIONS:
        raise InvalidModel(f"{name!r} is not one of ONNX's recurrent activations")
    function, defaults = _ACTIVATIONS[name.lower()]
    arguments = [next(given, default) for given, default in zip(parameters, defaults)]
    return lambda x: function(x, *arguments)


def _both_biases(b: Tensor | None, d: int) -> Tensor | None:
    return None if b is None else op.Add(*_split(b[d], 2))


def _clipped(x: Tensor, clip: float | None) -> Tensor:
    return x if clip is None else op.Clip(x, -clip, clip)


def _split(x: Tensor, count: int) -> Any:
    return op.Split(x, axis=-1, num_outputs=count, outputs=count)
