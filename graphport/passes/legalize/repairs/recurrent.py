"""onnxruntime's recurrent ops abort the whole process on an empty batch, and LSTM and GRU clip NaN to a number."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphport.ir import Tensor, concat, constant, op, vector, where
from graphport.ir.rewrite import inputs_of, repeat
from graphport.maths.arithmetic import only_nans
from graphport.maths.axes import within_lengths
from graphport.passes.legalize.repairs.registry import Repair, add_repair

_PROBES = 16


@dataclass
class _Operands:
    x: Tensor  # [steps, batch, features]
    w: Tensor
    r: Tensor
    bias: Tensor | None
    lengths: Tensor | None
    starts: list[Tensor | None]  # the first hidden state and memory: [directions, batch, units]
    peepholes: Tensor | None

    @classmethod
    def of(cls, node: ir.Node) -> _Operands:
        x, w, r, *optional = inputs_of(node)
        bias, lengths, hidden, memory, peepholes = optional + [None] * (5 - len(optional))
        return cls(x, w, r, bias, lengths, [hidden, memory], peepholes)

    @property
    def may_be_empty(self) -> bool:
        shape = self.x.known_shape
        return shape is None or not all(isinstance(size, int) and size > 0 for size in shape[:2])


def _is_exposed(node: ir.Node) -> bool:
    if node.attributes.get_int("layout") or node.outputs[0].dtype is None:
        return False
    return node.op_type != "RNN" or _Operands.of(node).may_be_empty


def _guarded(node: ir.Node) -> list[Tensor]:
    operands = _Operands.of(node)
    results = _never_empty(node, operands) if operands.may_be_empty else repeat(node, inputs_of(node))
    if node.op_type == "RNN":
        return results
    direction = node.attributes.get_string("direction", "forward")
    by_step, at_end = _nans(operands, direction)
    sequence, *states = results
    return [sequence - by_step, *(state - at_end for state in states)]


def _never_empty(node: ir.Node, operands: _Operands) -> list[Tensor]:
    """An input that has no steps or no samples gets a spare one."""
    sizes = operands.x.dims(0, 2)
    spare = sizes.eq(0).astype(np.int64)
    spare_samples = spare[1:]
    x = op.Pad(operands.x, vector(0, 0, 0, spare, 0))
    lengths = _padded(operands.lengths, vector(0, spare_samples), 1)
    starts = [_padded(start, vector(0, 0, 0, 0, spare_samples, 0), 0) for start in operands.starts]
    sequence, *states = repeat(node, [x, operands.w, operands.r, operands.bias, lengths, *starts, operands.peepholes])

    ran = sizes[:1] > 0
    samples = sizes[1:]
    results = [op.Slice(sequence, [0, 0], sizes, [0, 2])]
    for state, start in zip(states, operands.starts):
        results.append(where(ran, state[:, :samples], 0 if start is None else start))
    return results


def _padded(x: Tensor | None, pads: Tensor, value: int) -> Tensor | None:
    return None if x is None else op.Pad(x, pads, value)


def _nans(operands: _Operands, direction: str) -> tuple[Tensor, Tensor]:
    """Zeros, but NaN where the op should give it: at each step, and at the end.

    Every unit reads every feature and every other unit, so one NaN spoils its sample from that step on.
    """
    x = operands.x
    entering = _entering(x, operands.w)
    for parameter in (operands.w, operands.r, operands.bias, operands.peepholes):
        if parameter is not None and (parameter.known is None or np.isnan(parameter.known).any()):
            entering = entering + only_nans(parameter.sum())
    live = None
    if operands.lengths is not None:
        live = within_lengths(x.dim(0), operands.lengths)
        entering = where(live, entering, 0)

    reverses = {"forward": [0], "reverse": [1], "bidirectional": [0, 1]}[direction]
    by_direction = entering.unsqueeze(1)
    by_step = concat([op.CumSum(by_direction, 0, reverse=reverse) for reverse in reverses], 1)
    at_end = entering.sum(0, keepdims=True)
    for start in operands.starts:
        if start is not None and (start.known is None or np.isnan(start.known).any()):
            at_first = only_nans(start.sum(2, keepdims=True))
            by_step = by_step + at_first
            at_end = at_end + at_first
    if live is not None:
        by_step = where(live[:, None], by_step, 0)
    return by_step, at_end


def _entering(x: Tensor, w: Tensor) -> Tensor:
    """[steps, batch, 1], with NaN where the input gives it to a gate: by a NaN, or by infinities that cancel.

    A few of the gates stand for all. Where any gives NaN, about half of them do.
    """
    if w.known is None:
        probes = w[0][:_PROBES].transpose()
    else:
        probes = constant(w.known[0, :_PROBES].T.copy())
    magnitudes = op.ReduceL1(x @ probes, [2])
    return op.Min(magnitudes, 0)


add_repair(Repair("recurrent", _is_exposed, _guarded), "LSTM", "GRU", "RNN")
