"""Recurrent layers and their wrappers. A series is [batch, features, steps], unless its channels come last."""

from __future__ import annotations

from collections.abc import Callable

from graphport.importer.dl4j.activations import SIGMOID, TANH, Activation
from graphport.importer.dl4j.driver import RULES, Weights
from graphport.importer.dl4j.rules.core import require_rank
from graphport.ir import Tensor, any_of, arange, concat, loop, op, where, zeros
from graphport.maths.cells import LayerWeights, Peepholes, lstm_step, recurrent_layer, split_gates
from graphport.maths.nd4j import standardize
from graphport.maths.windows import Layout

_GATES = "cfoi"  # though Deeplearning4j's own comments call them IFOG
_RNN_ACTIVATIONS = {"relu": "Relu", "sigmoid": "Sigmoid", "tanh": "Tanh"}


def time_axis(layout: Layout) -> int:
    return 2 if layout is Layout.CHANNELS_FIRST else 1


def steps_first(x: Tensor, layout: Layout) -> Tensor:
    """A series as [steps, batch, features]."""
    require_rank(x, 3)
    return x.moveaxis(time_axis(layout), 0)


def as_series(steps: Tensor, layout: Layout) -> Tensor:
    """Undoes `steps_first`."""
    return steps.moveaxis(0, time_axis(layout))


@RULES.on("LSTM", "GravesLSTM")
def lstm(
    x: Tensor,
    *,
    weights: Weights,
    layout: Layout,
    activationFn: Activation,
    gateActivationFn: Activation = SIGMOID,
    mask: Tensor | None = None,
) -> Tensor:
    return as_series(_lstm(steps_first(x, layout), weights, activationFn, gateActivationFn, mask), layout)


@RULES.on("GravesBidirectionalLSTM")
def graves_bidirectional_lstm(
    x: Tensor, *, weights: Weights, layout: Layout, activationFn: Activation, gateActivationFn: Activation = SIGMOID
) -> Tensor:
    def run(steps: Tensor, direction: str) -> Tensor:
        own = {key: weights[key + direction] for key in ("W", "RW", "b")}
        return _lstm(steps, own, activationFn, gateActivationFn, None)

    steps = steps_first(x, layout)
    return as_series(run(steps, "F") + run(steps[::-1], "B")[::-1], layout)


def _lstm(steps: Tensor, weights: Weights, squash: Activation, gate: Activation, mask: Tensor | None) -> Tensor:
    recurrent = weights["RW"]
    peepholes = None
    if recurrent.shape[1] != weights["W"].shape[1]:
        peepholes = Peepholes(forget=recurrent[:, -3], output=recurrent[:, -2], input=recurrent[:, -1])
        recurrent = recurrent[:, :-3]
    if squash == TANH and gate == SIGMOID and mask is None:
        layer = LayerWeights(_GATES, weights["W"].transpose(), recurrent.transpose(), weights["b"], peepholes=peepholes)
        return recurrent_layer("LSTM", steps, [layer], [None, None])[0].squeeze(1)

    from_inputs = steps @ weights["W"] + weights["b"]

    def advance(t: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        step = lstm_step(split_gates(from_inputs[t] + h @ recurrent, _GATES), c, peepholes, gate=gate, squash=squash)
        if mask is None:
            return [step.h, step.c]
        return [where(mask[t], step.h, 0), where(mask[t], step.c, 0)]  # a masked step forgets everything

    return _unrolled(advance, steps, recurrent.dim(0), states=2)


@RULES.on("SimpleRnn", ignores=["hasLayerNorm", "useBias"])
def simple_rnn(x: Tensor, *, weights: Weights, layout: Layout, activationFn: Activation) -> Tensor:
    steps = steps_first(x, layout)
    recurrent = weights["RW"]
    units = recurrent.dim(0)
    is_plain = activationFn.name in _RNN_ACTIVATIONS and all(value is None for value in activationFn.settings.values())
    if is_plain and "g" not in weights:
        layer = LayerWeights("h", weights["W"].transpose(), recurrent.transpose(), weights.get("b"))
        outputs, _ = recurrent_layer("RNN", steps, [layer], [None], activations=[_RNN_ACTIVATIONS[activationFn.name]])
        return as_series(outputs.squeeze(1), layout)

    def normalized(total: Tensor, gains: slice) -> Tensor:
        return standardize(total, [total.rank - 1]) * weights["g"][gains] if "g" in weights else total

    from_inputs = normalized(steps @ weights["W"], slice(units))
    if "b" in weights:
        from_inputs += weights["b"]

    def advance(t: Tensor, h: Tensor) -> list[Tensor]:
        return [activationFn(from_inputs[t] + normalized(h @ recurrent, slice(units, None)))]

    return as_series(_unrolled(advance, steps, units, states=1), layout)


def _unrolled(advance: Callable[..., list[Tensor]], steps: Tensor, units: Tensor, states: int) -> Tensor:
    """The first state after each step, from zeros on. For the cells that the IR has no op for."""

    def body(t: Tensor, *state: Tensor) -> tuple[None, list[Tensor], list[Tensor]]:
        following = advance(t, *state)
        return None, following, following[:1]

    blank = zeros([steps.dim(1), units], steps.dtype)
    outputs = loop(body, [blank] * states, trips=steps.dim(0))[-1]
    return outputs.reshape(steps.dims(0, 2), units)


@RULES.on("Bidirectional")
def bidirectional(forward: Tensor, backward: Tensor, *, mode: str, layout: Layout) -> Tensor:
    """Joins the two directions' results. They are matrices if only the last step is kept."""
    if backward.rank == 3:
        backward = reverse_series(backward, layout=layout)
    joins: dict[str, Callable[[], Tensor]] = {
        "ADD": lambda: forward + backward,
        "AVERAGE": lambda: (forward + backward) * 0.5,
        "CONCAT": lambda: concat([forward, backward], 1 if layout is Layout.CHANNELS_FIRST else -1),
        "MUL": lambda: forward * backward,
    }
    return joins[mode]()


@RULES.on("ReverseTimeSeriesVertex", ignores=["maskArrayInputName"])
def reverse_series(x: Tensor, *, layout: Layout) -> Tensor:
    require_rank(x, 3)
    return x[:, :, ::-1] if layout is Layout.CHANNELS_FIRST else x[:, ::-1]


@RULES.on("MaskZeroLayer")
def unmasked_steps(x: Tensor, *, layout: Layout, maskingValue: float = 0) -> Tensor:
    """As [steps, batch, 1]. A step is masked if all its features have the value."""
    return any_of(~steps_first(x, layout).eq(maskingValue), -1, keepdims=True)


@RULES.on("LastTimeStep", "LastTimeStepVertex", ignores=["maskArrayInputName"])
def last_step(x: Tensor, masking: Tensor | None = None, *, layout: Layout, maskingValue: float = 0) -> Tensor:
    """`masking` is the input of a MaskZeroLayer inside. Then the last step is the last that is not masked."""
    if masking is None:
        require_rank(x, 3)
        return op.Gather(x, -1, axis=time_axis(layout))
    steps = steps_first(x, layout)
    numbers = arange(steps.dim(0))[:, None, None]
    last = where(unmasked_steps(masking, layout=layout, maskingValue=maskingValue), numbers, 0).max(0)
    return where(numbers.eq(last), steps, 0).sum(0)


@RULES.on("TimeDistributed")
def time_distributed(rows: Tensor, series: Tensor, *, layout: Layout) -> Tensor:
    """Makes a series again of what the inner layer gave for every step."""
    require_rank(rows, 2)
    return as_series(rows.reshape(steps_first(series, layout).dims(0, 2), rows.dim(1)), layout)


@RULES.on("RepeatVector")
def repeat_vector(x: Tensor, *, n: int, layout: Layout) -> Tensor:
    require_rank(x, 2)
    return as_series(x.expand(n, 1, 1), layout)


@RULES.on("DuplicateToTimeSeriesVertex", ignores=["inputName"])
def duplicate_to_series(x: Tensor, *, network_input: Tensor) -> Tensor:
    require_rank(x, 2)
    return x[:, :, None].expand(1, 1, network_input.dim(2))
