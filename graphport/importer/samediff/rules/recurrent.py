"""The LSTM."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from graphport.errors import Unsupported
from graphport.importer.samediff.driver import RULES, Bools, Floats, Ints
from graphport.ir import Tensor, concat
from graphport.maths import recurrent
from graphport.maths.cells import LayerWeights, Peepholes, layer_operands, recurrent_layer, split_gates

# By ND4J's number: the IR's name, and how many of alpha and beta follow among the floats.
_LSTM_ACTIVATIONS = [
    ("Tanh", 0), ("Relu", 0), ("Sigmoid", 0), ("Affine", 2), ("LeakyRelu", 1), ("ThresholdedRelu", 1),
    ("ScaledTanh", 2), ("HardSigmoid", 0), ("Elu", 1), ("Softsign", 0), ("Softplus", 0),
]  # fmt: skip
_STEPS_FIRST = [(0, 1, 2), (1, 0, 2), (2, 0, 1), (0, 1, 2)]  # by the number of an LSTM's layout


@RULES.on("lstmLayer")
def lstm(x: Tensor, w: Tensor, r: Tensor, *more: Tensor, ints: Ints, floats: Floats, bools: Bools) -> list[Tensor]:
    """The directions are forward, backward, and both: added, concatenated or on an axis of their own."""
    layout, direction, *activations = ints
    clip, *parameters = floats
    given = iter(more)
    b, lengths, h, c, p = [next(given, None) if is_given else None for is_given in bools[:5]]
    if lengths is not None and direction != 0:
        raise Unsupported("graphport does not implement its lengths when it runs backward")
    if direction < 2:
        w = w[None]
        r = r[None]
        b, h, c, p = [None if tensor is None else tensor[None] for tensor in (b, h, c, p)]

    directions = [_lstm_weights(index, w, r, b, p) for index in range(1 if direction < 2 else 2)]
    attributes = _lstm_activations(activations, iter(parameters), len(directions))
    if direction > 0:
        attributes["direction"] = "reverse" if direction == 1 else "bidirectional"
    steps = x.transpose(_STEPS_FIRST[layout])
    if clip:  # of the cell state, whereas the IR's op clips the gates' sums
        operands = layer_operands("LSTM", steps, directions, [h, c], lengths)
        y, last_h, last_c = recurrent.lstm(*operands, cell_clip=clip, **attributes)
    else:
        y, last_h, last_c = recurrent_layer("LSTM", steps, directions, [h, c], lengths, **attributes)
    if direction < 4:
        joined = concat([y[:, 0], y[:, 1]], 2) if direction == 3 else y.sum(1)
        y = joined.transpose([_STEPS_FIRST[layout].index(axis) for axis in range(3)])
    results = [y, last_h[0], last_c[0]] if direction < 2 else [y, last_h, last_c]
    return [result for result, is_wanted in zip(results, bools[5:], strict=True) if is_wanted]


def _lstm_weights(index: int, w: Tensor, r: Tensor, b: Tensor | None, p: Tensor | None) -> LayerWeights:
    peepholes = None if p is None else Peepholes(*split_gates(p[index], "ifo", axis=0).values())
    bias = None if b is None else b[index]
    return LayerWeights("ifco", w[index].transpose(), r[index].transpose(), bias, peepholes=peepholes)


def _lstm_activations(numbers: Ints, parameters: Iterator[float], directions: int) -> dict[str, Any]:
    """The IR's attributes for the activations of the gates, the candidate and the output."""
    names = []
    alphas = []
    betas = []
    for number in numbers:
        name, count = _LSTM_ACTIVATIONS[number]
        given = [0.2, 0.5] if name == "HardSigmoid" else [next(parameters, 0.0) for _ in range(count)]
        names.append(name)
        alphas += given[:1]
        betas += given[1:]
    if names == ["Sigmoid", "Tanh", "Tanh"]:
        return {}
    lists: dict[str, list[Any]] = {"activations": names, "activation_alpha": alphas, "activation_beta": betas}
    return {key: each * directions for key, each in lists.items() if each}
