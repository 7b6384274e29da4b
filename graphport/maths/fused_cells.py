"""The recurrent half of a plain LSTM, GRU or RNN as one op, and its gradient.

What the input adds to the gates is `given`, by a MatMul. Gates are in ONNX's order: an LSTM's input, output, forget and
candidate, and a GRU's update, reset and candidate. Where `valid` is false, a sample's state stands still.
"""

from __future__ import annotations

from graphport.ir import Iteration, Tensor, concat, loop, op, own_op, where
from graphport.maths.cells import LSTMStep, lstm_step, lstm_step_gradients, split_gates
from graphport.maths.operands import require_floats, require_shape

_ORDER = "iofc"


@own_op()
def lstm_cells(given: Tensor, r: Tensor, h: Tensor, c: Tensor, valid: Tensor | None = None) -> tuple[Tensor, ...]:
    """The outputs of all steps, the last h and c, and for the gradient each step's gates and c."""
    _require_layer(4, given, r, h, valid)
    _require_states(h, c=c)
    steps = given.dim(0)

    def body(t: Tensor, h: Tensor, c: Tensor) -> Iteration:
        step = lstm_step(split_gates(given[t] + h @ r.transpose(), _ORDER), c)
        gates = concat([step.input, step.output, step.forget, step.candidate], 1)
        h = _held(valid, t, step.h, h)
        c = _held(valid, t, step.c, c)
        return None, [h, c], [h, gates, c]

    last_h, last_c, y, gates, cells = loop(body, [h, c], trips=steps)
    # With no steps, what a loop stacks has no shape.
    return y.reshape(steps, h.dims()), last_h, last_c, gates.reshape(given.dims()), cells.reshape(steps, h.dims())


@own_op(backprop=True)
def lstm_cells_bp(
    gates: Tensor,
    r: Tensor,
    h: Tensor,
    c: Tensor,
    y: Tensor,
    cells: Tensor,
    dy: Tensor,
    dh: Tensor,
    dc: Tensor,
    valid: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """The gradients for the first four inputs of `lstm_cells`, from those of its first three outputs."""
    _require_layer(4, gates, r, h, valid)
    _require_states(h, c=c, dh=dh, dc=dc)
    _require_series(gates, h, y=y, cells=cells, dy=dy)
    steps = gates.dim(0)
    old_c = concat([c[None], cells])

    def body(done: Tensor, dh: Tensor, dc: Tensor) -> Iteration:
        t = steps - 1 - done
        gate = split_gates(gates[t], _ORDER)
        step = LSTMStep(gate["i"], cells[t], gate["f"], gate["o"], gate["c"], op.Tanh(cells[t]), y[t])
        dh = dh + dy[t]
        dold_c, by_gate, _ = lstm_step_gradients(step, old_c[t], None, dc, dh)
        dsums = _if_valid(valid, t, concat([by_gate[letter] for letter in _ORDER], 1))
        return None, [_held(valid, t, dsums @ r, dh), _held(valid, t, dold_c, dc)], [dsums]

    dh, dc, reversed_dgiven = loop(body, [dh, dc], trips=steps)
    dgiven = reversed_dgiven[::-1].reshape(gates.dims())
    dr = _summed_products(dgiven, _earlier(h, y))
    return dgiven, dr.assume(r.shape), dh.assume(h.shape), dc.assume(c.shape)


@own_op()
def gru_cells(
    given: Tensor, r: Tensor, bias: Tensor, h: Tensor, valid: Tensor | None = None, *, resets_late: bool = False
) -> tuple[Tensor, ...]:
    """The outputs of all steps, the last h, and for the gradient each step's gates and what the reset gate met.

    `bias` is added to the candidate's recurrent product. The reset gate scales that sum if `resets_late`, or else h.
    """
    _require_layer(3, given, r, h, valid)
    require_floats(h=h, bias=bias)
    require_shape("bias", bias, h.shape[1:])
    steps = given.dim(0)
    weights = split_gates(r, "zrh", axis=0)

    def body(t: Tensor, h: Tensor) -> Iteration:
        sums = split_gates(given[t], "zrh")
        update = op.Sigmoid(sums["z"] + h @ weights["z"].transpose())
        reset = op.Sigmoid(sums["r"] + h @ weights["r"].transpose())
        if resets_late:
            kept = h @ weights["h"].transpose() + bias
            candidate = op.Tanh(sums["h"] + reset * kept)
        else:
            kept = reset * h
            candidate = op.Tanh(sums["h"] + kept @ weights["h"].transpose() + bias)
        h = _held(valid, t, candidate + update * (h - candidate), h)
        return None, [h], [h, concat([update, reset, candidate, kept], 1)]

    last_h, y, gates = loop(body, [h], trips=steps)
    return y.reshape(steps, h.dims()), last_h, gates.reshape(steps, h.dim(0), 4 * h.dim(1))


@own_op(backprop=True)
def gru_cells_bp(
    gates: Tensor,
    r: Tensor,
    h: Tensor,
    y: Tensor,
    dy: Tensor,
    dh: Tensor,
    valid: Tensor | None = None,
    *,
    resets_late: bool = False,
) -> tuple[Tensor, ...]:
    """The gradients for the first four inputs of `gru_cells`, from those of its first two outputs."""
    _require_layer(3, gates, r, h, valid, per_step=4)
    _require_states(h, dh=dh)
    _require_series(gates, h, y=y, dy=dy)
    steps = gates.dim(0)
    old_h = _earlier(h, y)
    weights = split_gates(r, "zrh", axis=0)

    def body(done: Tensor, dh: Tensor) -> Iteration:
        t = steps - 1 - done
        update, reset, candidate, kept = split_gates(gates[t], "zrhk").values()
        dh = dh + dy[t]
        dupdate = dh * (old_h[t] - candidate) * update * (1 - update)
        dcandidate = dh * (1 - update) * (1 - candidate * candidate)
        if resets_late:
            dproduct = dcandidate * reset
            dreset = dproduct * kept * (1 - reset)
            via_candidate = dproduct @ weights["h"]
        else:
            dproduct = dcandidate
            via_candidate = (dproduct @ weights["h"]) * reset
            dreset = via_candidate * old_h[t] * (1 - reset)
        dold_h = dh * update + dupdate @ weights["z"] + dreset @ weights["r"] + via_candidate
        dsums = _if_valid(valid, t, concat([dupdate, dreset, dcandidate, dproduct], 1))
        return None, [_held(valid, t, dold_h, dh)], [dsums]

    dh, reversed_dsums = loop(body, [dh], trips=steps)
    dupdate, dreset, dcandidate, dproduct = split_gates(reversed_dsums[::-1].reshape(gates.dims()), "zrhk", 2).values()
    multiplied = old_h if resets_late else split_gates(gates, "zrhk", 2)["k"]
    dr = concat([_summed_products(concat([dupdate, dreset], 2), old_h), _summed_products(dproduct, multiplied)])
    dgiven = concat([dupdate, dreset, dcandidate], 2).assume((*gates.shape[:2], r.shape[0]))
    return dgiven, dr.assume(r.shape), dproduct.sum([0, 1]).assume(h.shape[1:]), dh.assume(h.shape)


@own_op()
def rnn_cells(
    given: Tensor, r: Tensor, h: Tensor, valid: Tensor | None = None, *, relu: bool = False
) -> tuple[Tensor, ...]:
    """The outputs of all steps, and the last h. The activation is Tanh, unless it is Relu."""
    _require_layer(1, given, r, h, valid)
    steps = given.dim(0)
    activation = op.Relu if relu else op.Tanh

    def body(t: Tensor, h: Tensor) -> Iteration:
        h = _held(valid, t, activation(given[t] + h @ r.transpose()), h)
        return None, [h], [h]

    last_h, y = loop(body, [h], trips=steps)
    return y.reshape(steps, h.dims()), last_h


@own_op(backprop=True)
def rnn_cells_bp(
    y: Tensor, r: Tensor, h: Tensor, dy: Tensor, dh: Tensor, valid: Tensor | None = None, *, relu: bool = False
) -> tuple[Tensor, ...]:
    """The gradients for the first three inputs of `rnn_cells`, from those of its outputs."""
    _require_layer(1, y, r, h, valid)
    _require_states(h, dh=dh)
    _require_series(y, h, dy=dy)
    steps = y.dim(0)

    def body(done: Tensor, dh: Tensor) -> Iteration:
        t = steps - 1 - done
        dh = dh + dy[t]
        dsums = where(y[t] > 0, dh, 0) if relu else dh * (1 - y[t] * y[t])
        dsums = _if_valid(valid, t, dsums)
        return None, [_held(valid, t, dsums @ r, dh)], [dsums]

    dh, reversed_dgiven = loop(body, [dh], trips=steps)
    dgiven = reversed_dgiven[::-1].reshape(y.dims())
    return dgiven, _summed_products(dgiven, _earlier(h, y)).assume(r.shape), dh.assume(h.shape)


def _held(valid: Tensor | None, t: Tensor, new: Tensor, old: Tensor) -> Tensor:
    if valid is not None:
        new = where(valid[t], new, old)
    return new.assume(old.shape)


def _if_valid(valid: Tensor | None, t: Tensor, gradient: Tensor) -> Tensor:
    return gradient if valid is None else where(valid[t], gradient, 0)


def _earlier(h: Tensor, y: Tensor) -> Tensor:
    """The state from before each step."""
    return concat([h[None], y])[:-1]


def _summed_products(dsums: Tensor, states: Tensor) -> Tensor:
    """The gradient of the weights that took these states to these sums, over all steps and samples."""
    return op.Gemm(op.Flatten(dsums, axis=2), op.Flatten(states, axis=2), transA=1)


def _require_layer(gates: int, series: Tensor, r: Tensor, h: Tensor, valid: Tensor | None, per_step: int = 0) -> None:
    """The series holds a vector like h for each gate, or else `per_step` of them."""
    require_floats(gates=series, r=r, h=h)
    require_shape("h", h, ("batch", "size"))
    batch, size = h.shape

    def width(count: int) -> int | str:
        return count * size if isinstance(size, int) else f"{count}·size"

    require_shape("the gates", series, ("steps", batch, width(per_step or gates)))
    require_shape("r", r, (width(gates), size))
    if valid is not None:
        require_shape("valid", valid, (series.shape[0], batch, 1))


def _require_states(h: Tensor, **states: Tensor) -> None:
    require_floats(h=h, **states)
    for name, state in states.items():
        require_shape(name, state, h.shape)


def _require_series(gates: Tensor, h: Tensor, **series: Tensor) -> None:
    require_floats(h=h, **series)
    for name, states in series.items():
        require_shape(name, states, (gates.shape[0], *h.shape))
