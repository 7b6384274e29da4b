"""Deeplearning4j's activation functions. Their settings are checked as a layer's are."""

from __future__ import annotations

from dataclasses import dataclass

from graphport.errors import Unsupported
from graphport.importer.dl4j.config import Component, Settings
from graphport.ir import Tensor, op, where
from graphport.ir.rules import RuleTable
from graphport.maths import activations, nd4j
from graphport.schemas.nd4j import cube

# By the class's name in lower case, without "Activation". The oldest files hold just such a name.
FUNCTIONS = RuleTable(
    cube=lambda x: cube(x),
    hardsigmoid=lambda x: activations.hard_sigmoid(x, slope=0.2),
    hardtanh=lambda x: op.Clip(x, -1, 1),
    identity=lambda x: x,
    mish=nd4j.mish,
    rationaltanh=nd4j.rational_tanh,
    rectifiedtanh=nd4j.rectified_tanh,
    selu=activations.selu,
    sigmoid=lambda x: op.Sigmoid(x),
    softplus=lambda x: op.Softplus(x),
    softsign=lambda x: op.Softsign(x),
    swish=activations.swish,
    tanh=lambda x: op.Tanh(x),
)


@dataclass(frozen=True)
class Activation:
    name: str
    settings: Settings

    @classmethod
    def of(cls, described: Settings) -> Activation:
        component = Component(described, {}) if isinstance(described, str) else Component.of(described)
        name = component.kind.removeprefix("Activation").lower()
        if name not in FUNCTIONS:
            raise Unsupported(f"its activation {component.kind} is not one of Deeplearning4j's own")
        FUNCTIONS[name].refuse_unread(component.settings, {})
        return cls(name, FUNCTIONS[name].select(component.settings))

    def __call__(self, x: Tensor) -> Tensor:
        return FUNCTIONS[self.name](x, **self.settings)

    def over(self, x: Tensor, axis: int) -> Tensor:
        """For the layers that hand it one position at a time, whose channels lie along this axis."""
        return op.Softmax(x, axis=axis) if self.name == "softmax" else self(x)


@FUNCTIONS.on("softmax")
def softmax(x: Tensor) -> Tensor:
    if x.rank != 2:
        raise Unsupported("the axis of a softmax on more than a matrix depends on Deeplearning4j's version")
    return op.Softmax(x, axis=1)


@FUNCTIONS.on("relu")
def relu(
    x: Tensor, *, max: float | None = None, threshold: float | None = None, negativeSlope: float | None = None
) -> Tensor:
    if threshold:
        y = where(x >= threshold, x, (x - threshold) * (negativeSlope or 0))
    elif negativeSlope:
        y = leaky_relu(x, alpha=negativeSlope)
    else:
        y = op.Relu(x)
    return y if max is None else op.Min(y, max)


@FUNCTIONS.on("lrelu", "leakyrelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return op.LeakyRelu(x, alpha=float(alpha))


@FUNCTIONS.on("rrelu")
def randomized_relu(x: Tensor, *, l: float = 1 / 8, u: float = 1 / 3) -> Tensor:  # noqa: E741
    """Outside training Deeplearning4j takes the mean slope for a floor, whatever its documentation says."""
    return op.Max(x, (l + u) / 2)


@FUNCTIONS.on("thresholdedrelu")
def thresholded_relu(x: Tensor, *, theta: float = 1) -> Tensor:
    return activations.thresholded(x, theta)


@FUNCTIONS.on("elu")
def elu(x: Tensor, *, alpha: float = 1) -> Tensor:
    return op.Elu(x, alpha=float(alpha))


@FUNCTIONS.on("gelu")
def gelu(x: Tensor, *, precise: bool = False) -> Tensor:
    return nd4j.precise_gelu(x) if precise else nd4j.sigmoid_gelu(x)


SIGMOID = Activation("sigmoid", {})
TANH = Activation("tanh", {})
