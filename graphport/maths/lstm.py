"""The recurrent half of a plain LSTM as one op, and its gradient. What an input adds to the gates is a MatMul's job.

Gates are in ONNX's order: input, output, forget, candidate. Where `valid` is false, a sample's state stands still.
"""

from __future__ import annotations

from graphport.ir import Tensor, concat, loop, op, own_op, where
from graphport.maths.operands import require_floats, require_shape


@own_op()
def lstm_cells(given: Tensor, r: Tensor, h: Tensor, c: Tensor, valid: Tensor | None = None) -> tuple[Tensor, ...]:
    """The outputs of all steps, the last h and c, and for the gradient each step's gates and c."""
    _require_shapes(given, r, h, c, valid)

    def step(t: Tensor, h: Tensor, c: Tensor) -> tuple[None, list[Tensor], list[Tensor]]:
        *sums, candidate = op.Split(given[t] + h @ r.transpose(), axis=1, num_outputs=4, outputs=4)
        entering, leaving, kept, candidate = gates = [*map(op.Sigmoid, sums), op.Tanh(candidate)]
        new = kept * c + entering * candidate
        h = _held(valid, t, leaving * op.Tanh(new), h)
        c = _held(valid, t, new, c)
        return None, [h, c], [h, concat(gates, 1), c]

    last_h, last_c, y, gates, cells = loop(step, [h, c], trips=given.dim(0))
    y, cells = (each.reshape(given.dim(0), h.dims()) for each in (y, cells))  # with no steps, they have no shape
    return y, last_h, last_c, gates.reshape(given.dims()), cells


@own_op(backprop=True)
def lstm_cells_bp(
    gates: Tensor, r: Tensor, h: Tensor, c: Tensor, y: Tensor, cells: Tensor,
    dy: Tensor, dh: Tensor, dc: Tensor, valid: Tensor | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The gradients for the first four inputs of `lstm_cells`, from those of its first three outputs."""
    _require_shapes(gates, r, h, c, valid)
    require_floats(h=h, y=y, cells=cells, dy=dy, dh=dh, dc=dc)
    for name, tensor in {"y": y, "cells": cells, "dy": dy, "dh": dh, "dc": dc}.items():
        require_shape(name, tensor, h.shape if name in ("dh", "dc") else (gates.shape[0], *h.shape))
    steps = gates.dim(0)
    earlier = concat([c[None], cells])

    def step(i: Tensor, dh: Tensor, dc: Tensor) -> tuple[None, list[Tensor], list[Tensor]]:
        t = steps - 1 - i
        entering, leaving, kept, candidate = op.Split(gates[t], axis=1, num_outputs=4, outputs=4)
        squashed = op.Tanh(cells[t])
        dh = dh + dy[t]
        total = dc + dh * leaving * (1 - squashed * squashed)
        pulls = zip((total * candidate, dh * squashed, total * earlier[t]), (entering, leaving, kept))
        parts = [*(pull * gate * (1 - gate) for pull, gate in pulls), total * entering * (1 - candidate * candidate)]
        dsums = _held(valid, t, concat(parts, 1), 0)
        return None, [_held(valid, t, dsums @ r, dh), _held(valid, t, total * kept, dc)], [dsums]

    dh, dc, dgiven = loop(step, [dh, dc], trips=steps)
    dgiven = dgiven[::-1].reshape(gates.dims())
    dr = op.Gemm(op.Flatten(dgiven, axis=2), op.Flatten(concat([h[None], y])[:-1], axis=2), transA=1)
    return dgiven, dr.assume(r.shape), dh.assume(h.shape), dc.assume(c.shape)


def _held(valid: Tensor | None, t: Tensor, new: Tensor, old: Tensor | int) -> Tensor:
    shape = old.shape if isinstance(old, Tensor) else None
    return (new if valid is None else where(valid[t], new, old)).assume(shape)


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
