"""The file does not say what a network is fed, so that is worked out from the first layers that each input meets."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from graphport.importer.dl4j.config import Settings
from graphport.importer.program import Node
from graphport.ir import Port
from graphport.ir.rules import op_set
from graphport.maths.windows import Layout

_Size: TypeAlias = int | None

_EMBEDDINGS = op_set("EmbeddingLayer EmbeddingSequenceLayer")
_SAME_SHAPE = op_set(
    "ActivationLayer BatchNormalization Dropout DropoutLayer ElementWiseVertex FrozenLayer FrozenLayerWithBackprop "
    "FrozenVertex L2NormalizeVertex LocalResponseNormalization MaskLayer Normalize ReverseTimeSeriesVertex ScaleVertex "
    "ShiftVertex StackVertex UnstackVertex"
)
# By the number of axes after the batch and the channels.
_READING_NIN = {
    0: op_set(
        "AutoEncoder CenterLossOutputLayer DenseLayer ElementWiseMultiplicationLayer OCNNOutputLayer OutputLayer "
        "VariationalAutoencoder"
    ),
    1: op_set("Convolution1DLayer GravesBidirectionalLSTM GravesLSTM LSTM RnnOutputLayer SimpleRnn"),
    2: op_set("ConvolutionLayer Deconvolution2D DepthwiseConvolution2D SeparableConvolution2D"),
    3: op_set("Convolution3D Deconvolution3D"),
}
_KEEPING_CHANNELS = {
    1: op_set(
        "Cropping1D LastTimeStepVertex RnnLossLayer RnnToFeedForwardPreProcessor Subsampling1DLayer Upsampling1D "
        "ZeroPadding1DLayer"
    ),
    2: op_set(
        "CnnLossLayer Cropping2D PoolHelperVertex SpaceToBatchLayer SubsamplingLayer Upsampling2D ZeroPaddingLayer"
    ),
    3: op_set("Cnn3DLossLayer Cropping3D Subsampling3DLayer Upsampling3D ZeroPadding3DLayer"),
}
_MOST_STEPS = 64  # through layers that say nothing of their input


def ports(names: Sequence[str], nodes: Sequence[Node], dtype: np.dtype, reshaped: Collection[str]) -> dict[str, Port]:
    """`reshaped` names the inputs whose shapes the user gives. Theirs count, since some layers take two ranks."""
    readers: dict[str, list[Node]] = defaultdict(list)
    for node in nodes:
        for source in node.inputs:
            readers[str(source)].append(node)

    found = {}
    for name in names:
        sample = _Search(readers).sample(name)
        shape = None if sample is None or name in reshaped else ("batch", *sample)
        holds_indices = any(node.op in _EMBEDDINGS for node in readers[name])
        found[name] = Port(name, np.promote_types(dtype, np.float32) if holds_indices else dtype, shape)
    return found


class _Search:
    def __init__(self, readers: Mapping[str, Sequence[Node]]) -> None:
        self._readers = readers
        self._steps = 0

    def sample(self, tensor: str) -> list[_Size] | None:
        """The sizes after the batch, by the reader that tells most of them. None if not even their number is known."""
        told = [self._wanted_by(node) for node in self._readers.get(tensor, ())]
        known = [sizes for sizes in told if sizes is not None]
        return min(known, key=lambda sizes: sizes.count(None), default=None)

    def _wanted_by(self, node: Node) -> list[_Size] | None:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            return None
        if node.op in _SAME_SHAPE:
            return self.sample(node.name)
        if node.op in ("MergeVertex", "SubsetVertex"):
            after = self.sample(node.name)
            return None if after is None else [None] * len(after)
        for rank, kinds in _KEEPING_CHANNELS.items():
            if node.op in kinds:
                after = self.sample(node.name) or [None]
                is_last = node.attributes["layout"] is Layout.CHANNELS_LAST
                return _laid_out(after[-1 if is_last else 0], [None] * rank, node.attributes)
        sizes = _stated(node.op, node.attributes)
        return None if sizes is None else [size if type(size) is int and 0 < size < 1 << 31 else None for size in sizes]


def _stated(kind: str, settings: Settings) -> list[_Size] | None:
    for rank, kinds in _READING_NIN.items():
        if kind in kinds:
            return _laid_out(settings["nin"], [None] * rank, settings)
    image = [settings[key] for key in ("inputDepth", "inputHeight", "inputWidth") if key in settings]
    match kind:
        case "EmbeddingLayer":
            return [1]
        case "EmbeddingSequenceLayer" | "RepeatVector" | "LossLayer":
            return [None]
        case "PReLULayer":
            return list(settings["inputShape"])
        case "SpaceToDepthLayer" | "Yolo2OutputLayer":
            return [None] * 3
        case "CnnToFeedForwardPreProcessor" | "Cnn3DToFeedForwardPreProcessor":
            return _laid_out(settings["numChannels"], image, settings)
        case "FeedForwardToCnnPreProcessor" | "FeedForwardToCnn3DPreProcessor":
            return [_product(settings["numChannels"], *image)]
        case "RnnToCnnPreProcessor":
            return _laid_out(_product(settings["numChannels"], *image), [None], settings)
    return None


def _product(*sizes: float) -> int:
    return math.prod(map(int, sizes))


def _laid_out(channels: _Size, spatial: Sequence[_Size], settings: Settings) -> list[_Size]:
    is_last = settings["layout"] is Layout.CHANNELS_LAST or settings.get("ncdhw") is False
    return [*spatial, channels] if is_last else [channels, *spatial]
