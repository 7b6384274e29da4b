"""Recurrent layers. Each gives its outputs, and then the new values of its state.

They become loops, since ONNX's LSTM cannot clip the cell state and the converter always asks for that.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from graphport.errors import InvalidModel
from graphport.importer.tflite.driver import RULES, MaybeQuantized, Operation, Slot
from graphport.importer.tflite.rules.layers import weights_for
from graphport.ir import Tensor, concat, loop, op
from graphport.maths import activations, cells, elementary, normalization
from graphport.maths.axes import ranked
from graphport.maths.integers import real

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "NONE": lambda x: x,
    "RELU": op.Relu,
    "RELU_N1_TO_1": lambda x: op.Clip(x, -1, 1),
    "RELU6": activations.relu6,
    "TANH": op.Tanh,
    "SIGN_BIT": lambda x: elementary.has_sign_bit(x).astype(x.dtype),
}
_LAYER_NORM_EPSILON = 1e-8


class _Cell(Protocol):
    def project(self, x: Tensor, auxiliary: Tensor | None) -> Tensor:
        """What the inputs add to the gates, for all steps at once."""

    def step(self, given: Tensor, *state: Tensor) -> list[Tensor]:
        """The new state, whose first part is the output."""


@dataclass
class _SimpleCell:
    kernel: Tensor
    recurrent: Tensor
    bias: Tensor
    activation: str
    auxiliary_kernel: Tensor | None = None

    def project(self, x: Tensor, auxiliary: Tensor | None) -> Tensor:
        given = x @ self.kernel.transpose() + self.bias
        return _plus_product(given, auxiliary, self.auxiliary_kernel)

    def step(self, given: Tensor, *state: Tensor) -> list[Tensor]:
        return [_ACTIVATIONS[self.activation](given + state[0] @ self.recurrent.transpose())]


class _LSTMCell:
    """`weights` are the operator's inputs 1 to 17. Without an input gate, that is 1 less the forget gate."""

    def __init__(
        self,
        weights: Sequence[Tensor | None],
        activation: str,
        cell_clip: float,
        proj_clip: float,
        norms: Sequence[Tensor | None] = (),
        auxiliary_kernels: Sequence[Tensor | None] = (),
    ) -> None:
        self.gates = "fco" if weights[0] is None else "ifco"
        self.kernel = self._joined(weights[0:4])
        self.recurrent = self._joined(weights[4:8])
        self.peepholes = None if weights[9] is None else cells.Peepholes(*weights[8:11])  # type: ignore[arg-type]
        self.biases = self._by_gate(weights[11:15])
        self.projection = weights[15]
        self.projection_bias = weights[16]
        self.norms = self._by_gate(norms) if _any(norms) else None
        self.auxiliary_kernel = self._joined(auxiliary_kernels) if _any(auxiliary_kernels) else None
        self.squash = _ACTIVATIONS[activation]
        self.cell_clip = cell_clip
        self.proj_clip = proj_clip

    def project(self, x: Tensor, auxiliary: Tensor | None) -> Tensor:
        given = _plus_product(x @ self.kernel.transpose(), auxiliary, self.auxiliary_kernel)
        return given if self.norms else given + concat(list(self.biases.values()))

    def step(self, given: Tensor, *state: Tensor) -> list[Tensor]:
        h, c = state
        if self.recurrent.rank == 1:  # diagonal matrices
            given += concat([h] * len(self.gates), 1) * self.recurrent
        else:
            given += h @ self.recurrent.transpose()
        sums = cells.split_gates(given, self.gates)
        new = cells.lstm_step(sums, c, self.peepholes, clip=self.cell_clip, squash=self.squash, norm=self._normalized)
        return [self._projected(new.h), new.c]

    def _normalized(self, gate: str, total: Tensor) -> Tensor:
        if not self.norms:
            return total
        normal, _ = normalization.standardized(total, [1], _LAYER_NORM_EPSILON)
        return normal * self.norms[gate] + self.biases[gate]

    def _projected(self, h: Tensor) -> Tensor:
        if self.projection is None:
            return h
        h = h @ self.projection.transpose()
        if self.projection_bias is not None:
            h += self.projection_bias
        return op.Clip(h, -self.proj_clip, self.proj_clip) if self.proj_clip > 0 else h

    def _by_gate(self, parts: Sequence[Tensor | None]) -> dict[str, Tensor]:
        found = {gate: part for gate, part in zip("ifco", parts) if part is not None and gate in self.gates}
        if len(found) != len(self.gates):
            raise InvalidModel("it lacks some of the weights of a gate")
        return found

    def _joined(self, parts: Sequence[Tensor | None]) -> Tensor:
        return concat(list(self._by_gate(parts).values()))


@dataclass
class _Direction:
    cell: _Cell
    state: Sequence[Tensor]
    slots: Sequence[Slot]  # of the state, which may be quantized
    is_backward: bool = False

    def run(self, x: Tensor, auxiliary: Tensor | None = None) -> list[Tensor]:
        """Over [steps, batch, features]. Gives all outputs, and then the last state."""
        given = self.cell.project(x, auxiliary)
        first = [part.reshape(x.dim(1), -1) for part in self.state]
        if x.shape[0] == 1:
            last = self._step(given[0], first)
            return [last[0][None], *last]
        if self.is_backward:
            given = given[::-1]

        def body(t: Tensor, *state: Tensor) -> tuple[None, list[Tensor], list[Tensor]]:
            following = self._step(given[t], state)
            return None, following, following[:1]

        *last, y = loop(body, first, trips=x.dim(0))
        y = y.assume([x.shape[0], *first[0].shape])
        return [y[::-1] if self.is_backward else y, *last]

    def _step(self, given: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        following = self.cell.step(given, *state)
        return [_rounded(new, slot).assume(old.shape) for new, old, slot in zip(following, state, self.slots)]


@RULES.on("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def rnn(
    *inputs: MaybeQuantized, fused_activation_function: str, time_major: bool = True, node: Operation
) -> list[Tensor]:
    x, kernel, recurrent, bias, h = _real(inputs)
    cell = _SimpleCell(kernel, recurrent, bias, fused_activation_function)
    return _one_way(_Direction(cell, [h], node.results[1:]), x, time_major)


@RULES.on("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", ignores=["diagonal_recurrent_tensors"])
def lstm(
    *inputs: MaybeQuantized | None,
    fused_activation_function: str,
    cell_clip: float,
    proj_clip: float,
    time_major: bool = True,
    node: Operation,
) -> list[Tensor]:
    tensors = _real(inputs)
    cell = _LSTMCell(tensors[1:18], fused_activation_function, cell_clip, proj_clip, norms=tensors[20:24])
    return _one_way(_Direction(cell, tensors[18:20], node.results[1:]), tensors[0], time_major)


@RULES.on("BIDIRECTIONAL_SEQUENCE_RNN")
def bidirectional_rnn(
    *inputs: MaybeQuantized | None,
    fused_activation_function: str,
    time_major: bool,
    merge_outputs: bool,
    node: Operation,
) -> list[Tensor]:
    tensors = _real(inputs)
    forward_cell = _SimpleCell(tensors[1], tensors[2], tensors[3], fused_activation_function, tensors[10])
    backward_cell = _SimpleCell(tensors[5], tensors[6], tensors[7], fused_activation_function, tensors[11])
    forward = _Direction(forward_cell, [tensors[4]], node.results[-2:-1])
    backward = _Direction(backward_cell, [tensors[8]], node.results[-1:], is_backward=True)
    has_auxiliary_weights = _any(tensors[10:12])
    auxiliary = tensors[9] if has_auxiliary_weights or time_major else None  # otherwise LiteRT leaves it unread
    return _both_ways(forward, backward, tensors[0], auxiliary, has_auxiliary_weights, time_major, merge_outputs)


@RULES.on("BIDIRECTIONAL_SEQUENCE_LSTM")
def bidirectional_lstm(
    *inputs: MaybeQuantized | None,
    fused_activation_function: str,
    cell_clip: float,
    proj_clip: float,
    time_major: bool,
    merge_outputs: bool,
    node: Operation,
) -> list[Tensor]:
    tensors = _real(inputs)
    settings = (fused_activation_function, cell_clip, proj_clip)
    forward_cell = _LSTMCell(tensors[1:18], *settings, auxiliary_kernels=tensors[40:44])
    backward_cell = _LSTMCell(tensors[18:35], *settings, auxiliary_kernels=tensors[44:48])
    forward = _Direction(forward_cell, tensors[35:37], node.results[-4:-2])
    backward = _Direction(backward_cell, tensors[37:39], node.results[-2:], is_backward=True)
    return _both_ways(forward, backward, tensors[0], tensors[39], _any(tensors[40:48]), time_major, merge_outputs)


@RULES.on("_BASIC_LSTM")
def basic_lstm(
    x: Tensor, h: Tensor, w: Tensor, bias: MaybeQuantized, c: Tensor, *, fused_activation_function: str
) -> list[Tensor]:
    """One step, with one matrix for all gates. The third and fourth outputs are its scratch space."""
    if fused_activation_function != "TANH":
        raise InvalidModel(f"this kernel has no activation but TANH, and it asks for {fused_activation_function}")
    joined = concat([x, h], -1)
    sums = joined @ w.transpose() + real(bias)
    new = cells.lstm_step(cells.split_gates(sums, "icfo", axis=-1), c)
    return [new.h, new.c, joined, sums, new.h, new.c]


@RULES.on("SVDF")
def svdf(*inputs: MaybeQuantized | None, rank: int, fused_activation_function: str, node: Operation) -> list[Tensor]:
    """Each filter weighs its last responses to the features over time. A unit sums `rank` filters."""
    x, features, times, bias, state = _real(inputs)
    responses = _rounded(ranked(x, 2) @ features.transpose(), node.results[1])
    memory = concat([state.reshape(x.dim(0), times.dims())[:, :, 1:], responses[:, :, None]], 2)
    y = (memory * times).reshape(x.dim(0), times.dim(0) / rank, -1).sum(2)
    if bias is not None:
        y += bias
    if node.results[0].quantization is None:  # the integer kernel leaves it to the output's range
        y = _ACTIVATIONS[fused_activation_function](y)
    return [y, memory.reshape(state.dims())]


def _one_way(direction: _Direction, x: Tensor, time_major: bool) -> list[Tensor]:
    if x.rank == 2:
        y, *last = direction.run(x[None])
        return [y[0], *last]
    y, *last = direction.run(_swapped(x, time_major))
    return [_swapped(y, time_major), *last]


def _both_ways(
    forward: _Direction,
    backward: _Direction,
    x: Tensor,
    auxiliary: Tensor | None,
    has_auxiliary_weights: bool,
    time_major: bool,
    merge_outputs: bool,
) -> list[Tensor]:
    """An auxiliary input that has no weights is what the backward direction reads."""
    x = _swapped(x, time_major)
    if auxiliary is not None:
        auxiliary = _swapped(auxiliary, time_major)
    ahead, *ahead_state = forward.run(x, auxiliary)
    back, *back_state = backward.run(x if auxiliary is None or has_auxiliary_weights else auxiliary, auxiliary)
    outputs = [concat([ahead, back], 2)] if merge_outputs else [ahead, back]
    return [*(_swapped(y, time_major) for y in outputs), *ahead_state, *back_state]


def _real(inputs: Sequence[Any]) -> list[Any]:
    """The operator's inputs as real numbers. Those that are left out stay None."""
    return [None if given is None else real(weights_for(inputs[0], given)) for given in inputs]


def _rounded(x: Tensor, slot: Slot) -> Tensor:
    """What is left of a state once it has been stored."""
    quantization = slot.quantization
    return x if quantization is None else quantization.dequantize(quantization.quantize(x))


def _swapped(x: Tensor, time_major: bool) -> Tensor:
    return ranked(x, 3) if time_major else ranked(x, 3).swapaxes(0, 1)


def _plus_product(total: Tensor, x: Tensor | None, w: Tensor | None) -> Tensor:
    return total if x is None or w is None else total + x @ w.transpose()


def _any(tensors: Sequence[Tensor | None]) -> bool:
    return any(tensor is not None for tensor in tensors)
