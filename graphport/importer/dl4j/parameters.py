"""What each kind of layer takes from the network's one vector of coefficients, in order and by name."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from graphport.errors import InvalidModel
from graphport.importer.dl4j.config import Component, Settings


@dataclass(frozen=True)
class Parameter:
    key: str
    shape: Sequence[int]
    order: str = "C"
    is_statistic: bool = False  # which no gradient updates
    is_log_deviation: bool = False  # a variance that is stored as log₁₀ of its root

    def __post_init__(self) -> None:
        if not all(type(size) is int and size > 0 for size in self.shape):
            raise InvalidModel(f"its parameter {self.key} would have the shape {list(self.shape)!s:.80}")

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def parameters_of(kind: str, settings: Settings) -> list[Parameter]:
    return list(_LAYERS[kind](settings)) if kind in _LAYERS else []


def _matrix(key: str, rows: int, columns: int) -> Parameter:
    return Parameter(key, [rows, columns], "F")


def _bias(layer: Settings) -> Iterator[Parameter]:
    if layer.get("hasBias", True):
        yield Parameter("b", [layer["nout"]])


def _dense(layer: Settings) -> Iterator[Parameter]:
    yield _matrix("W", layer["nin"], layer["nout"])
    yield from _bias(layer)
    if layer.get("hasLayerNorm"):
        yield Parameter("g", [layer["nout"]])


def _auto_encoder(layer: Settings) -> list[Parameter]:
    return [*_dense(layer), Parameter("vb", [layer["nin"]])]


def _center_loss(layer: Settings) -> list[Parameter]:
    return [*_dense(layer), Parameter("cL", [layer["nout"], layer["nin"]])]


def _elementwise(layer: Settings) -> list[Parameter]:
    return [Parameter("W", [layer["nin"]]), Parameter("b", [layer["nout"]])]


def _one_class(layer: Settings) -> list[Parameter]:
    hidden = layer["hiddenSize"]
    return [Parameter("w", [hidden]), _matrix("v", layer["nin"], hidden), Parameter("r", [1])]


def _prelu(layer: Settings) -> list[Parameter]:
    shared = layer.get("sharedAxes") or ()
    shape = [1 if axis in shared else size for axis, size in enumerate(layer["inputShape"], 1)]
    return [Parameter("W", shape, "F")]


def _batch_norm(layer: Settings) -> Iterator[Parameter]:
    shape = [layer["nout"]]
    if not layer.get("lockGammaBeta"):
        yield Parameter("gamma", shape)
        yield Parameter("beta", shape)
    yield Parameter("mean", shape, is_statistic=True)
    yield Parameter("var", shape, is_statistic=True, is_log_deviation=bool(layer.get("useLogStd")))


def _convolution(layer: Settings) -> list[Parameter]:
    return [*_bias(layer), Parameter("W", [layer["nout"], layer["nin"], *layer["kernelSize"]])]


def _convolution_1d(layer: Settings) -> list[Parameter]:
    return _convolution({**layer, "kernelSize": layer["kernelSize"][:1]})


def _deconvolution_2d(layer: Settings) -> list[Parameter]:
    return [*_bias(layer), Parameter("W", [layer["nin"], layer["nout"], *layer["kernelSize"]])]


def _deconvolution_3d(layer: Settings) -> list[Parameter]:
    return [*_bias(layer), Parameter("W", [*layer["kernelSize"], layer["nout"], layer["nin"]])]


def _depthwise(layer: Settings) -> list[Parameter]:
    if layer["is_before_beta3"]:
        shape = [layer["depthMultiplier"], layer["nin"], *layer["kernelSize"]]
    else:
        shape = [*layer["kernelSize"], layer["nin"], layer["depthMultiplier"]]
    return [*_bias(layer), Parameter("W", shape)]


def _separable(layer: Settings) -> Iterator[Parameter]:
    depthwise = Parameter("W", [layer["depthMultiplier"], layer["nin"], *layer["kernelSize"]])
    yield from _bias(layer)
    yield depthwise
    yield Parameter("pW", [layer["nout"], math.prod(depthwise.shape[:2]), 1, 1])


def _simple_rnn(layer: Settings) -> Iterator[Parameter]:
    units = layer["nout"]
    yield _matrix("W", layer["nin"], units)
    yield _matrix("RW", units, units)
    if layer.get("useBias", True):
        yield Parameter("b", [units])
    if layer.get("hasLayerNorm"):
        yield Parameter("g", [2 * units])


def _lstm(layer: Settings, peepholes: int = 0) -> list[Parameter]:
    units = layer["nout"]
    gates = 4 * int(units)
    return [_matrix("W", layer["nin"], gates), _matrix("RW", units, gates + peepholes), Parameter("b", [gates])]


def _graves_lstm(layer: Settings) -> list[Parameter]:
    return _lstm(layer, peepholes=3)


def _graves_bidirectional_lstm(layer: Settings) -> Iterator[Parameter]:
    for direction in "FB":
        for parameter in _graves_lstm(layer):
            yield replace(parameter, key=parameter.key + direction)


def _variational_autoencoder(layer: Settings) -> Iterator[Parameter]:
    def dense(name: str, inputs: int, outputs: int) -> list[Parameter]:
        return [_matrix(f"{name}W", inputs, outputs), Parameter(f"{name}b", [outputs])]

    encoder = [layer["nin"], *layer["encoderLayerSizes"]]
    decoder = [layer["nout"], *layer["decoderLayerSizes"]]
    for index in range(len(encoder) - 1):
        yield from dense(f"e{index}", encoder[index], encoder[index + 1])
    yield from dense("pZXMean", encoder[-1], layer["nout"])
    yield from dense("pZXLogStd2", encoder[-1], layer["nout"])
    for index in range(len(decoder) - 1):
        yield from dense(f"d{index}", decoder[index], decoder[index + 1])
    yield from dense("pXZ", decoder[-1], _distribution_size(layer["outputDistribution"], layer["nin"]))


def _distribution_size(described: Settings, features: int) -> int:
    """How many numbers describe the reconstruction of so many features."""
    distribution = Component.of(described)
    if distribution.kind.startswith("Composite"):
        parts = zip(distribution.settings["reconstructionDistributions"], distribution.settings["distributionSizes"])
        return sum(_distribution_size(part, size) for part, size in parts)
    return 2 * features if distribution.kind.startswith("Gaussian") else features


_LAYERS: dict[str, Callable[[Settings], Iterator[Parameter] | list[Parameter]]] = {
    "AutoEncoder": _auto_encoder,
    "BatchNormalization": _batch_norm,
    "CenterLossOutputLayer": _center_loss,
    "Convolution1DLayer": _convolution_1d,
    "Convolution3D": _convolution,
    "ConvolutionLayer": _convolution,
    "Deconvolution2D": _deconvolution_2d,
    "Deconvolution3D": _deconvolution_3d,
    "DenseLayer": _dense,
    "DepthwiseConvolution2D": _depthwise,
    "ElementWiseMultiplicationLayer": _elementwise,
    "EmbeddingLayer": _dense,
    "EmbeddingSequenceLayer": _dense,
    "GravesBidirectionalLSTM": _graves_bidirectional_lstm,
    "GravesLSTM": _graves_lstm,
    "LSTM": _lstm,
    "OCNNOutputLayer": _one_class,
    "OutputLayer": _dense,
    "PReLULayer": _prelu,
    "RnnOutputLayer": _dense,
    "SeparableConvolution2D": _separable,
    "SimpleRnn": _simple_rnn,
    "VariationalAutoencoder": _variational_autoencoder,
}
