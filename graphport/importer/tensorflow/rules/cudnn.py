"""cuDNN's stacks of recurrent layers, which keep all of their parameters in one vector.

That holds the matrices of each layer and direction in turn: the input's for each gate, the state's for each gate, and
any projection. Then come the biases in the same order, two for each gate.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.tensorflow.registry import Static, tf_rule
from graphport.ir import Tensor, concat, constant, op
from graphport.maths import cells
from graphport.maths.axes import ranked
from graphport.maths.cells import LayerWeights
from graphport.maths.checks import checked

_SEEDS = ("seed", "seed2")  # of cuDNN's own generator, which no other can follow
_LAYOUT_ONLY = ("dropout", *_SEEDS)


@dataclass(frozen=True)
class _Mode:
    op_type: str
    gates: str  # in cuDNN's order
    activations: Sequence[str] = ()


_MODES = {
    "lstm": _Mode("LSTM", "ifco"),
    "gru": _Mode("GRU", "rzh"),
    "rnn_tanh": _Mode("RNN", "h", ["Tanh"]),
    "rnn_relu": _Mode("RNN", "h", ["Relu"]),
}


@dataclass(frozen=True)
class _Stack:
    """The sizes that lay out the parameters."""

    gates: str
    layers: int
    directions: int
    features: int
    units: int
    projected: int  # the size of an LSTM's projection, or 0

    @classmethod
    def of(
        cls, layers: int, units: int, features: int, mode: str, inputs: str, direction: str, projected: int
    ) -> "_Stack":
        if inputs == "skip_input" or (inputs == "auto_select" and features == units):
            raise Unsupported(f"its input_mode is {inputs!r}, so its first layer has no matrix for the input")
        return cls(_MODES[mode].gates, layers, _direction_count(direction), features, units, projected)

    def matrix_shapes(self) -> list[list[tuple[int, int]]]:
        """For each layer and direction: those of the input's gates together, the state's, and any projection."""
        outputs = self.projected or self.units
        stacked = len(self.gates) * self.units
        shapes = []
        for layer in range(self.layers):
            features = self.directions * outputs if layer else self.features
            own = [(stacked, features), (stacked, outputs)]
            if self.projected:
                own.append((self.projected, self.units))
            shapes += [own] * self.directions
        return shapes

    def part_sizes(self) -> list[int]:
        matrices = [math.prod(shape) for shapes in self.matrix_shapes() for shape in shapes]
        return matrices + [len(self.gates) * self.units] * (2 * self.layers * self.directions)

    def unpack(self, parameters: Tensor) -> list[LayerWeights]:
        """For each layer and direction."""
        count = parameters.size().const
        if count is not None and (self.layers > count or count != sum(self.part_sizes())):
            raise InvalidModel(f"its {count} parameters do not make {self.layers} layers of {self.units} units")
        sizes = self.part_sizes()
        parts = iter(op.Split(parameters.reshape(sum(sizes)), sizes, outputs=len(sizes)))
        matrices = []  # those of all layers come before any bias
        for shapes in self.matrix_shapes():
            matrices.append([next(parts).reshape(shape) for shape in shapes])
        return [
            LayerWeights(self.gates, kernel, recurrent, next(parts), next(parts), next(iter(projection), None))
            for kernel, recurrent, *projection in matrices
        ]


@tf_rule("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3", ignores=_SEEDS)
def rnn(
    x: Tensor,
    h: Tensor,
    c: Tensor,
    parameters: Tensor,
    lengths: Tensor | None = None,
    *,
    rnn_mode: str,
    input_mode: str,
    direction: str,
    dropout: float,
    is_training: bool,
    num_proj: int = 0,
    time_major: bool = True,
) -> list[Tensor]:
    mode = _MODES[rnn_mode]
    states = [ranked(state, 3) for state in ((h, c) if mode.op_type == "LSTM" else (h,))]
    x = ranked(x, 3)
    if not time_major:
        x = x.swapaxes(0, 1)
        states = [state.swapaxes(0, 1) for state in states]
    if lengths is not None:
        lengths = checked(lengths, (lengths >= 0) & (lengths <= x.dim(0).astype(np.int32)), "lengths must be in range")
    rows, _, units = states[-1].shape
    features = x.shape[2]
    if not (isinstance(rows, int) and isinstance(units, int) and isinstance(features, int)):
        raise Unsupported("its numbers of layers, units and features must be known; --shape gives the inputs' shapes")
    count = _direction_count(direction)
    weights = _Stack.of(rows // count, units, features, rnn_mode, input_mode, direction, num_proj).unpack(parameters)

    last_states = []
    for first in range(0, rows, count):
        if first and is_training and dropout:
            x = op.Dropout(x, constant(dropout), constant(True))
        own = slice(first, first + count) if rows > count else slice(None)
        y, *last = _layer(mode, x, weights[own], [state[own] for state in states], lengths)
        if count == 1:
            x = y.squeeze(1)
        else:  # the two directions' features lie side by side
            x = y.swapaxes(1, 2).reshape(x.dims(0, 2), 2 * (num_proj or units))
        last_states.append(last)
    results = [x, *map(concat, zip(*last_states))]
    if not time_major:
        results = [result.swapaxes(0, 1) for result in results]
    return results if len(states) == 2 else [*results, constant(0, x.dtype)]


def _layer(
    mode: _Mode, x: Tensor, directions: Sequence[LayerWeights], states: Sequence[Tensor], lengths: Tensor | None
) -> Sequence[Tensor]:
    if directions[0].projection is not None:
        h, c = states
        return cells.projected_lstm(x, directions, h, c, lengths)
    activations = list(mode.activations) * len(directions) or None
    resets_late = 1 if mode.op_type == "GRU" else None
    return cells.recurrent_layer(
        mode.op_type, x, directions, states, lengths, activations=activations, linear_before_reset=resets_late
    )


@tf_rule("CudnnRNNParamsSize", ignores=("T", *_LAYOUT_ONLY))
def parameter_count(
    layers: Static[int],
    units: Static[int],
    features: Static[int],
    *,
    S: np.dtype,
    rnn_mode: str,
    input_mode: str,
    direction: str,
    num_proj: int,
) -> Tensor:
    stack = _Stack.of(layers, units, features, rnn_mode, input_mode, direction, num_proj)
    return constant([sum(stack.part_sizes())], S)


@tf_rule("CudnnRNNParamsToCanonical", "CudnnRNNParamsToCanonicalV2", ignores=_LAYOUT_ONLY)
def to_canonical(
    layers: Static[int],
    units: Static[int],
    features: Static[int],
    parameters: Tensor,
    *,
    rnn_mode: str,
    input_mode: str,
    direction: str,
    num_proj: int = 0,
) -> list[Tensor]:
    """Each gate's matrices, and then each gate's biases, in the order in which they are stored."""
    stack = _Stack.of(layers, units, features, rnn_mode, input_mode, direction, num_proj)

    def by_gate(*parts: Tensor | None) -> Iterator[Tensor]:
        for part in parts:
            assert part is not None
            yield from cells.split_gates(part, stack.gates, axis=0).values()

    matrices: list[Tensor] = []
    biases: list[Tensor] = []
    for weights in stack.unpack(parameters):
        matrices += by_gate(weights.kernel, weights.recurrent)
        if weights.projection is not None:
            matrices.append(weights.projection)
        biases += by_gate(weights.bias, weights.recurrent_bias)
    return matrices + biases


@tf_rule(
    "CudnnRNNCanonicalToParams",
    "CudnnRNNCanonicalToParamsV2",
    ignores=("direction", "input_mode", "num_proj", "rnn_mode", *_LAYOUT_ONLY),
)
def from_canonical(
    layers: Tensor, units: Tensor, features: Tensor, matrices: Sequence[Tensor], biases: Sequence[Tensor]
) -> Tensor:
    return concat([part.reshape(-1) for part in itertools.chain(matrices, biases)])


def _direction_count(direction: str) -> int:
    return 2 if direction == "bidirectional" else 1
