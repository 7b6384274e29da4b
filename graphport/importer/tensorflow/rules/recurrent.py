"""The fused recurrent cells of `tf.contrib.rnn`, with their gradients."""

from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor, concat, full, loop, zeros_like
from graphport.maths import cells
from graphport.maths.axes import ranked
from graphport.maths.cells import LSTMStep, Peepholes, split_gates

_OLD_ORDER = "icfo"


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
    sums = split_gates(concat([x, h], 1) @ w + b, _OLD_ORDER)
    peepholes = Peepholes(wci, wcf, wco) if use_peephole else None
    return list(cells.lstm_step(sums, c, peepholes, forget_bias=forget_bias, clip=cell_clip))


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
    """Each field of `LSTMStep` at every step; zeros from `length` on."""
    x = ranked(x, 3)
    c = ranked(c, 2)
    h = ranked(h, 2)
    peepholes = Peepholes(wci, wcf, wco) if use_peephole else None
    fields = sorted(wanted)
    from_inputs = x @ w[: x.dim(2)] + b
    recurrent = w[x.dim(2) :]

    def body(t: Tensor, c: Tensor, h: Tensor) -> tuple[None, list[Tensor], list[Tensor]]:
        sums = split_gates(from_inputs[t] + h @ recurrent, _gate_order(op_name))
        step = cells.lstm_step(sums, c, peepholes, forget_bias=forget_bias, clip=cell_clip)
        return None, [step.c.assume(c.shape), step.h.assume(h.shape)], [step[field] for field in fields]

    unused_steps = full([x.dim(0) - length, c.dims()], 0, x.dtype)
    _, _, *stacked = loop(body, [c, h], trips=length)
    results: list[Tensor | None] = [None] * len(LSTMStep._fields)
    for field, steps in zip(fields, stacked):
        results[field] = concat([steps.reshape(length, c.dims()), unused_steps]).assume([x.shape[0], *c.shape])
    return results


@tf_rule("LSTMBlockCellGrad")
def lstm_cell_grad(x: Tensor, c: Tensor, h: Tensor, w: Tensor, *rest: Tensor, use_peephole: bool) -> list[Tensor]:
    """For the old cell state, the gates before their activations, and the three peepholes."""
    wci, wcf, wco, _, *forward, dc, dh = rest
    step = LSTMStep._make([*forward, h])
    dc, dsums, dpeepholes = _step_gradients(step, c, Peepholes(wci, wcf, wco), use_peephole, dc, dh, _OLD_ORDER)
    return [dc, dsums, *dpeepholes]


@tf_rule("BlockLSTMGrad", "BlockLSTMGradV2")
def lstm_grad(
    length: Tensor, x: Tensor, c: Tensor, h: Tensor, w: Tensor, *rest: Tensor, use_peephole: bool, op_name: str
) -> list[Tensor]:
    """For x, the first c and h, the weights, the three peepholes and the bias."""
    x = ranked(x, 3)
    c = ranked(c, 2)
    h = ranked(h, 2)
    w = ranked(w, 2)
    wci, wcf, wco, b, *forward, c_gradients, h_gradients = rest
    peepholes = Peepholes(wci, wcf, wco)
    steps = LSTMStep._make(forward)
    old_c = concat([c[None], steps.c])
    old_h = concat([h[None], steps.h])
    features = x.dim(2)

    def body(done: Tensor, dc: Tensor, dh: Tensor, *totals: Tensor) -> tuple[None, list[Tensor], list[Tensor]]:
        t = length - 1 - done
        step = LSTMStep._make(field[t] for field in steps)
        dc = c_gradients[t] + dc
        dh = h_gradients[t] + dh
        dc, dsums, dpeepholes = _step_gradients(step, old_c[t], peepholes, use_peephole, dc, dh, _gate_order(op_name))
        dx_and_dh = dsums @ w.transpose()
        dw = concat([x[t], old_h[t]], 1).transpose() @ dsums
        new_totals = [total + share for total, share in zip(totals, [dw, *dpeepholes, dsums.sum(0)])]
        return None, [dc, dx_and_dh[:, features:], *new_totals], [dx_and_dh[:, :features]]

    *gradients, reversed_dx = loop(body, [zeros_like(each) for each in (c, h, w, *peepholes, b)], trips=length)
    dx = reversed_dx.reshape(length, x.dims(1))[::-1]
    return [concat([dx, zeros_like(x[length:])]), *gradients]


def _step_gradients(
    step: LSTMStep, old_c: Tensor, peepholes: Peepholes, use_peephole: bool, dc: Tensor, dh: Tensor, order: str
) -> tuple[Tensor, Tensor, Peepholes]:
    dc, dsums, dpeepholes = cells.lstm_step_gradients(step, old_c, peepholes if use_peephole else None, dc, dh)
    stacked = concat([dsums[gate] for gate in order], 1)
    return dc, stacked, dpeepholes or Peepholes._make(map(zeros_like, peepholes))


def _gate_order(op_name: str) -> str:
    return "ifco" if op_name.endswith("V2") else _OLD_ORDER


@tf_rule("GRUBlockCell")
def gru_cell(x: Tensor, h: Tensor, w_gates: Tensor, w: Tensor, b_gates: Tensor, b: Tensor) -> list[Tensor]:
    return list(cells.gru_step(x, h, w_gates, w, b_gates, b))


@tf_rule("GRUBlockCellGrad")
def gru_cell_grad(x: Tensor, h: Tensor, w_gates: Tensor, w: Tensor, *rest: Tensor) -> list[Tensor]:
    _, _, reset, update, candidate, g = rest
    return cells.gru_step_gradients(x, h, w_gates, w, reset, update, candidate, g)
