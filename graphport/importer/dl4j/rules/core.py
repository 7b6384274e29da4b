"""Dense and output layers, embeddings, dropout and normalization."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.dl4j.activations import Activation
from graphport.importer.dl4j.config import Component, Settings
from graphport.importer.dl4j.driver import RULES, Weights
from graphport.importer.dl4j.normalizer import Scaling
from graphport.ir import Array, Tensor, along_channels, concat, constant, full, op
from graphport.maths import modes
from graphport.maths.checks import non_negative
from graphport.maths.nd4j import standardize
from graphport.maths.windows import Layout
from graphport.schemas import nd4j
from graphport.schemas.nd4j_arrays import ArrayLayout

_PRETRAINING = ["corruptionLevel", "sparsity"]
_CENTER_LOSS = ["alpha", "gradientCheck", "lambda"]


def require_rank(x: Tensor, *ranks: int) -> None:
    if x.rank not in ranks:
        raise InvalidModel(f"its input has {x.rank} axes, not {' or '.join(map(str, ranks))}")


def whole_numbers(given: Sequence[int], count: int, least: int) -> list[int]:
    """The first `count` of a setting's numbers."""
    numbers = list(given[:count])
    if len(numbers) < count or not all(type(number) is int and least <= number < 1 << 31 for number in numbers):
        raise InvalidModel(f"{given!s:.80} should be {count} whole numbers of at least {least}")
    return numbers


def affine(x: Tensor, weights: Weights) -> Tensor:
    y = x @ weights["W"]
    if "g" in weights:
        y = standardize(y, [y.rank - 1]) * weights["g"]
    return y + weights["b"] if "b" in weights else y


@RULES.on("DenseLayer", "OutputLayer", ignores=["hasLayerNorm"])
@RULES.on("AutoEncoder", ignores=_PRETRAINING)
@RULES.on("CenterLossOutputLayer", ignores=_CENTER_LOSS)
def dense(x: Tensor, *, weights: Weights, activationFn: Activation) -> Tensor:
    require_rank(x, 2)
    return activationFn(affine(x, weights))


@RULES.on("RnnOutputLayer")
def rnn_output(x: Tensor, *, weights: Weights, activationFn: Activation, layout: Layout) -> Tensor:
    require_rank(x, 3)
    if layout is Layout.CHANNELS_LAST:
        return activationFn.over(affine(x, weights), -1)
    return activationFn.over(affine(x.swapaxes(1, 2), weights), -1).swapaxes(1, 2)


@RULES.on("ActivationLayer", "LossLayer")
def activation(x: Tensor, *, activationFn: Activation) -> Tensor:
    return activationFn(x)


@RULES.on("RnnLossLayer", "CnnLossLayer", "Cnn3DLossLayer")
def loss_by_position(x: Tensor, *, activationFn: Activation, layout: Layout) -> Tensor:
    return activationFn.over(x, 1 if layout is Layout.CHANNELS_FIRST else -1)


@RULES.on("ElementWiseMultiplicationLayer")
def elementwise_product(x: Tensor, *, weights: Weights, activationFn: Activation) -> Tensor:
    require_rank(x, 2)
    return activationFn(x * weights["W"] + weights["b"])


@RULES.on("PReLULayer", ignores=["inputShape", "sharedAxes"])
def prelu(x: Tensor, *, weights: Weights) -> Tensor:
    require_rank(x, weights["W"].rank + 1)
    return op.PRelu(x, weights["W"])


@RULES.on("OCNNOutputLayer", ignores=["configureR", "hiddenSize", "initialRValue", "lastEpoch*", "nu", "windowSize"])
def one_class_output(x: Tensor, *, weights: Weights, activationFn: Activation) -> Tensor:
    return activationFn(x @ weights["v"]) @ weights["w"]


@RULES.on("VariationalAutoencoder", ignores=["decoderLayerSizes", "numSamples", "outputDistribution"])
def variational_autoencoder(
    x: Tensor,
    *,
    weights: Weights,
    encoderLayerSizes: Sequence[int],
    activationFn: Activation,
    pzxActivationFn: Activation,
) -> Tensor:
    """The mean of the code."""
    for index in range(len(encoderLayerSizes)):
        x = activationFn(x @ weights[f"e{index}W"] + weights[f"e{index}b"])
    return pzxActivationFn(x @ weights["pZXMeanW"] + weights["pZXMeanb"])


@RULES.on("EmbeddingLayer")
def embedding(x: Tensor, *, weights: Weights, activationFn: Activation) -> Tensor:
    require_rank(x, 1, 2)
    return activationFn(_look_up(x.squeeze(1) if x.rank == 2 else x, weights))


@RULES.on("EmbeddingSequenceLayer", ignores=["inferInputLength", "inputLength"])
def embedding_sequence(x: Tensor, *, weights: Weights, activationFn: Activation, layout: Layout) -> Tensor:
    require_rank(x, 2, 3)
    vectors = activationFn(_look_up(x.squeeze(1) if x.rank == 3 else x, weights))
    return vectors if layout is Layout.CHANNELS_LAST else vectors.swapaxes(1, 2)


def _look_up(indices: Tensor, weights: Weights) -> Tensor:
    rows = op.Gather(weights["W"], non_negative(indices.astype(np.int64), "an embedding's indices"))
    return rows + weights["b"] if "b" in weights else rows


@RULES.on("Dropout")
def dropout(x: Tensor, *, described: Settings) -> Tensor:
    """Deeplearning4j gives the share that is kept. Its other kinds of noise do nothing here, even in training."""
    if isinstance(described, float | int):
        return modes.dropout(x, 1 - described)
    noise = Component.of(described)
    kept = noise.settings.get("p")
    if noise.kind not in ("Dropout", "SpatialDropout") or not isinstance(kept, float):
        return x
    return modes.dropout(x, 1 - kept, range(2, x.rank) if noise.kind == "SpatialDropout" else ())


@RULES.on("DropoutLayer", "MaskLayer")
@RULES.on("FrozenLayer", "FrozenLayerWithBackprop", "FrozenVertex", "PreprocessorVertex", "ComposableInputPreProcessor")
def unchanged(x: Tensor) -> Tensor:
    """Nodes before these have done their work."""
    return x


@RULES.on("BatchNormalization", ignores=["lockGammaBeta", "minibatch", "n", "useBatchMean", "useLogStd"])
def batch_norm(
    x: Tensor,
    *,
    weights: Weights,
    layout: Layout,
    eps: float = 1e-5,
    decay: float = 0.9,
    gamma: float = 1,
    beta: float = 0,
) -> Tensor:
    if x.rank == 3 and layout is Layout.CHANNELS_FIRST:
        raise Unsupported("what it does to a series with its channels first depends on Deeplearning4j's version")
    mean = weights["mean"]
    variance = weights["var"]
    if "gamma" in weights:
        scale = weights["gamma"]
        offset = weights["beta"]
    else:
        applies = gamma != 1 and beta != 0  # Deeplearning4j skips both if either is at its default
        scale = full(mean.dims(), gamma if applies else 1, mean.dtype)
        offset = full(mean.dims(), beta if applies else 0, mean.dtype)
    x = layout.enter(x)
    y = modes.batch_norm(x, scale, offset, mean, variance, epsilon=eps, momentum=decay, biased_variance=True)
    return layout.leave(y)


@RULES.on("LocalResponseNormalization")
def local_response_norm(x: Tensor, *, layout: Layout, k: float, n: float, alpha: float, beta: float) -> Tensor:
    y = nd4j.lrn(layout.enter(x), depth=int(n) // 2, bias=k, alpha=alpha, beta=beta, data_format="NCHW")
    return layout.leave(y)


@RULES.on("Yolo2OutputLayer", ignores=["lambdaCoord", "lambdaNoObj", "lossClassPredictions", "lossPositionScale"])
def yolo(x: Tensor, *, boundingBoxes: Settings, layout: Layout) -> Tensor:
    """Each box's channels are its center, its size, its confidence and its classes."""
    priors = _json_array(boundingBoxes)
    x = layout.enter(x)
    boxes = x.reshape(x.dim(0), len(priors), x.dim(1) / len(priors), x.dims(2))
    parts = [
        op.Sigmoid(boxes[:, :, :2]),
        op.Exp(boxes[:, :, 2:4]) * priors[:, :, None, None],
        op.Sigmoid(boxes[:, :, 4:5]),
        op.Softmax(boxes[:, :, 5:], axis=2),
    ]
    return layout.leave(concat(parts, 2).reshape(x.dims()))


def _json_array(described: Settings) -> Array:
    if "dataBuffer" not in described:
        return np.reshape(described["data"], described["shape"])
    layout = ArrayLayout.parse([len(described["shapeField"]), *described["shapeField"], *described["strideField"], 0])
    return layout.arrange(np.array(described["dataBuffer"], float))


@RULES.on("Normalize")
def normalize(x: Tensor, *, scaling: Scaling) -> Tensor:
    target = scaling.target
    y = (x - _by_channel(scaling.origin, x)) * _by_channel((target.high - target.low) / scaling.spread, x)
    return y + target.low if target.low else y


@RULES.on("Revert")
def revert(y: Tensor, *, scaling: Scaling) -> Tensor:
    """Brings an output back to the scale that the labels had."""
    target = scaling.target
    if target.low:
        y = y - target.low
    return y * _by_channel(scaling.spread / (target.high - target.low), y) + _by_channel(scaling.origin, y)


def _by_channel(statistic: Array, x: Tensor) -> Tensor:
    channels = x.shape[1]
    if isinstance(channels, int) and statistic.size not in (1, channels):
        raise InvalidModel(f"it has statistics for {statistic.size} features, but axis 1 has {channels}")
    return along_channels(constant(statistic, x.dtype), x)
