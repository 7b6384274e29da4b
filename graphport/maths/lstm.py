"""The recurrent half of a plain LSTM as one op, and its gradient. What an input adds to the gates is a MatMul's job.

Gates are in ONNX's order: input, output, forget, candidate. Where `valid` is false, a sample's state stands still.
"""

from __future__ import annotations

from graphport.ir import Tensor, concat, loop, op, own_op, where
from graphport.maths.cells import LSTMStep, lstm_step, lstm_step_gradients, split_gates
from graphport.maths.operands import require_floats, require_shape

_ORDER = "iofc"


@own_op()
def lstm_cells(given: Tensor, r: Tensor, h: Tensor, c: Tensor, valid: Tensor | None = None) -> tuple[Tensor, ...]:
    """The outputs of all steps, the last h and c, and for the gradient each step's gates and c."""
    _require_shapes(given, r, h, c, valid)
    steps = given.dim(0)

    def body(t: Tensor, h: Tensor, c: Tensor) -> tuple[None, list[Tensor], list[Tensor]]:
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
    _require_shapes(gates, r, h, c, valid)
    require_floats(h=h, y=y, cells=cells, dy=dy, dh=dh, dc=dc)
    for name, series in {"y": y, "cells": cells, "dy": dy}.items():
        require_shape(name, series, (gates.shape[0], *h.shape))
    require_shape("dh", dh, h.shape)
    require_shape("dc", dc, h.shape)
    steps = gates.dim(0)
    old_c = concat([c[None], cells])
    old_h = concat([h[None], y])[:-1]

    def body(done: Tensor, dh: Tensor, dc: Tensor) -> tuple[None, list[Tensor], list[Tensor]]:
        t = steps - 1 - done
        gate = split_gates(gates[t], _ORDER)
        step = LSTMStep(gate["i"], cells[t], gate["f"], gate["o"], gate["c"], op.Tanh(cells[t]), y[t])
        dh = dh + dy[t]
        dold_c, by_gate, _ = lstm_step_gradients(step, old_c[t], None, dc, dh)
        dsums = concat([by_gate[letter] for letter in _ORDER], 1)
        if valid is not None:
            dsums = where(valid[t], dsums, 0)
        return None, [_held(valid, t, dsums @ r, dh), _held(valid, t, dold_c, dc)], [dsums]

    dh, dc, reversed_dgiven = loop(body, [dh, dc], trips=steps)
    dgiven = reversed_dgiven[::-1].reshape(gates.dims())
    dr = op.Gemm(op.Flatten(dgiven, axis=2), op.Flatten(old_h, axis=2), transA=1)
    return dgiven, dr.assume(r.shape), dh.assume(h.shape), dc.assume(c.shape)


def _held(valid: Tensor | None, t: Tensor, new: Tensor, old: Tensor) -> Tensor:
    if valid is not None:
        new = where(valid[t], new, old)
    return new.assume(old.shape)


def _require_shapes(given: Tensor, r: Tensor, h: Tensor, c: Tensor, valid: Tensor | None) -> None:
    require_floats(given=given, r=r, h=h, c=c)
    require_shape("h", h, ("batch", "size"))
    batch, size = h.shape
    width = 4 * size if isinstance(size, int) else "4·size"
    require_shape("the gates", given, ("steps", batch, width))
    require_shape("r", r, (width, size))
    require_shape("c", c, h.shape)
    if valid is not None:
        require_shape("valid", valid, (given.shape[0], batch, 1))
