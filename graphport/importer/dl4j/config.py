"""configuration.json, brought into one form whichever version of Deeplearning4j wrote it."""

from __future__ import annotations

import contextlib
import json
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from graphport.errors import InvalidModel, Unsupported
from graphport.ir.rules import op_set
from graphport.maths.windows import Layout

Settings: TypeAlias = Mapping[str, Any]  # a JSON object

ENTRY = "configuration.json"

# A class elsewhere is the user's own, whatever it is called.
_PACKAGES = {
    "org.nd4j.linalg.activations.impl",
    *(
        f"org.deeplearning4j.nn.conf.{package}"
        for package in op_set(
            "dropout graph graph.rnn layers layers.convolutional layers.misc layers.objdetect layers.recurrent "
            "layers.util layers.variational ocnn preprocessor"
        )
    ),
}

# Up to 1.0.0-alpha a key around each object told its class. Those that are not here are the class's name.
_CLASSES_BY_KEY = {
    "activation": "ActivationLayer",
    "autoEncoder": "AutoEncoder",
    "batchNormalization": "BatchNormalization",
    "cnnToFeedForward": "CnnToFeedForwardPreProcessor",
    "cnnToRnn": "CnnToRnnPreProcessor",
    "composableInput": "ComposableInputPreProcessor",
    "convolution": "ConvolutionLayer",
    "convolution1d": "Convolution1DLayer",
    "dense": "DenseLayer",
    "dropout": "DropoutLayer",
    "ElementWiseMult": "ElementWiseMultiplicationLayer",
    "embedding": "EmbeddingLayer",
    "feedForwardToCnn": "FeedForwardToCnnPreProcessor",
    "feedForwardToRnn": "FeedForwardToRnnPreProcessor",
    "GlobalPooling": "GlobalPoolingLayer",
    "gravesBidirectionalLSTM": "GravesBidirectionalLSTM",
    "gravesLSTM": "GravesLSTM",
    "localResponseNormalization": "LocalResponseNormalization",
    "loss": "LossLayer",
    "output": "OutputLayer",
    "rnnoutput": "RnnOutputLayer",
    "rnnToCnn": "RnnToCnnPreProcessor",
    "rnnToFeedForward": "RnnToFeedForwardPreProcessor",
    "subsampling": "SubsamplingLayer",
    "subsampling1d": "Subsampling1DLayer",
    "zeroPadding": "ZeroPaddingLayer",
    "zeroPadding1d": "ZeroPadding1DLayer",
}
_CUSTOM = "custom "  # before the name of a user's class that has no package to tell it by
_ALIASES = {
    "Convolution1D": "Convolution1DLayer",
    "Convolution2D": "ConvolutionLayer",
    "Pooling1D": "Subsampling1DLayer",
    "Pooling2D": "SubsamplingLayer",
}

# Where a class has several, the first counts: the others are inherited from its 2-D base class.
_LAYOUT_KEYS = (
    "rnnDataFormat", "rnndataFormat", "outputFormat", "dataFormat", "format", "cnn2dDataFormat", "cnn2DFormat",
)  # fmt: skip
_LAYOUTS = {
    **dict.fromkeys(["NCW", "NCHW", "NCDHW"], Layout.CHANNELS_FIRST),
    **dict.fromkeys(["NWC", "NHWC", "NDHWC"], Layout.CHANNELS_LAST),
}

# Of the network, and of what holds each layer. Most only steer training.
_OUTER_KEYS = op_set(
    "@class backprop backpropType cacheMode confs dampingFactor dataType defaultConfiguration epochCount "
    "inferenceWorkspaceMode inputPreProcessors iterationCount l1ByParam l2ByParam layer layerConf leakyreluAlpha "
    "learningRateByParam learningRatePolicy legacyBatchScaledL2 lrPolicyDecayRate lrPolicyPower lrPolicySteps "
    "maxNumLineSearchIterations miniBatch minimize networkInputs networkOutputs numIterations optimizationAlgo "
    "outputVertex preProcessor pretrain redistributeParams seed stepFunction tbpttBackLength tbpttFwdLength "
    "timeSeriesLength topologicalOrder topologicalOrderStr trainingWorkspaceMode useDropConnect useRegularization "
    "useSchedules validateOutputLayerConfig variables vertexInputs vertices"
)


@dataclass(frozen=True)
class Component:
    """A layer, vertex, preprocessor or activation. A built-in one's `kind` is its class without the package."""

    kind: str
    settings: Settings

    @classmethod
    def of(cls, described: Settings) -> Component:
        if "@class" in described:
            settings = dict(described)
            kind = settings.pop("@class")
            package, _, name = kind.rpartition(".")
            if package in _PACKAGES:
                return cls(_ALIASES.get(name, name), settings)
            return cls(kind if package else _CUSTOM + kind, settings)
        [(key, settings)] = described.items()
        if key in _CLASSES_BY_KEY.values():  # the built-in class of this name has another key
            key = _CUSTOM + key
        return cls(_CLASSES_BY_KEY.get(key, key), dict(settings))

    @property
    def layout(self) -> Layout:
        for key in _LAYOUT_KEYS:
            if self.settings.get(key) is not None:
                return _LAYOUTS[self.settings[key]]
        return Layout.CHANNELS_FIRST

    def without(self, *keys: str) -> dict[str, Any]:
        """The other settings, less those that `layout` stands for."""
        return {key: value for key, value in self.settings.items() if key not in (*keys, *_LAYOUT_KEYS)}


@dataclass(frozen=True)
class Vertex:
    """A vertex of a ComputationGraph, or a layer of a MultiLayerNetwork."""

    key: str  # its name in a graph, or its number; the names of its weights begin with this
    name: str
    component: Component
    inputs: Sequence[str]  # the keys of vertices, and the network's inputs
    preprocessor: Component | None = None


@dataclass(frozen=True)
class Configuration:
    inputs: Sequence[str]
    outputs: Mapping[str, str]  # the keys of vertices, by the names that users know them by
    vertices: Sequence[Vertex]  # in the order of their coefficients
    data_type: str | None
    is_before_beta3: bool
    unknown: Unsupported | None  # names the keys, outside any layer, whose meaning is not known


@contextlib.contextmanager
def naming_malformed() -> Iterator[None]:
    """The JSON is used as Deeplearning4j writes it. This reports whatever another form makes Python raise."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise InvalidModel(f"{ENTRY} does not describe a Deeplearning4j network ({error!r:.200})") from error


def parse(text: bytes) -> Configuration:
    network = json.loads(text)
    holders = [network]
    if "vertices" in network:
        inputs = network["networkInputs"]
        outputs = {name: name for name in network["networkOutputs"]}
        vertices = [_graph_vertex(network, name, holders) for name in _topological_order(network)]
    else:
        inputs = ["input"]
        vertices = list(_layers(network))
        outputs = {"output": vertices[-1].key}
        holders += network["confs"]
    if not all(isinstance(name, str) and name for name in (*inputs, *outputs, *(each.name for each in vertices))):
        raise TypeError("a name is not a string")
    is_before_beta3 = not any("dataType" in each or "legacyBatchScaledL2" in each for each in holders)
    return Configuration(inputs, outputs, vertices, network.get("dataType"), is_before_beta3, _unknown(holders))


def _unknown(holders: Sequence[Settings]) -> Unsupported | None:
    keys = set[str]()
    for holder in holders:
        keys.update(key for key, value in holder.items() if key not in _OUTER_KEYS and value is not None)
    return Unsupported(f"graphport does not know the network's settings {', '.join(sorted(keys))}") if keys else None


def _layers(network: Settings) -> Iterator[Vertex]:
    preprocessors = network.get("inputPreProcessors") or {}
    previous = "input"
    for index, holder in enumerate(network["confs"]):
        key = str(index)
        layer = Component.of(holder["layer"])
        name = layer.settings.get("layerName") or f"layer{index}"
        yield Vertex(key, name, layer, [previous], _optional(preprocessors.get(key)))
        previous = key


def _graph_vertex(network: Settings, name: str, holders: list[Settings]) -> Vertex:
    vertex = Component.of(network["vertices"][name])
    inputs = network["vertexInputs"][name]
    if vertex.kind != "LayerVertex":
        return Vertex(name, name, vertex, inputs)
    holder = vertex.settings["layerConf"]
    holders += [vertex.settings, holder]
    return Vertex(name, name, Component.of(holder["layer"]), inputs, _optional(vertex.settings.get("preProcessor")))


def _optional(described: Settings | None) -> Component | None:
    return None if described is None else Component.of(described)


def _topological_order(network: Settings) -> list[str]:
    order = network.get("topologicalOrderStr") or _sorted_as_java_did(network)
    vertices = [name for name in order if name not in network["networkInputs"]]
    if sorted(vertices) != sorted(network["vertices"]):
        raise InvalidModel(f"The vertices in {ENTRY} form a cycle, or are not those that its order lists")
    return vertices


def _sorted_as_java_did(network: Settings) -> list[str]:
    """Older files leave the order out, though the coefficients follow it. It is Kahn's, over Java's hash sets."""
    names = [*network["networkInputs"], *network["vertices"]]
    waiting = [set(network["vertexInputs"].get(name) or ()) for name in names]
    readers: dict[str, list[int]] = defaultdict(list)
    for index, sources in enumerate(waiting):
        for source in sources:
            readers[source].append(index)

    ready = deque(name for name, sources in zip(names, waiting) if not sources)
    order = []
    while ready:
        name = ready.popleft()
        order.append(name)
        for index in _in_hash_order(readers[name]):
            waiting[index].discard(name)
            if not waiting[index]:
                ready.append(names[index])
    return order


def _in_hash_order(numbers: Sequence[int]) -> list[int]:
    """The order in which a HashSet gives back small integers that were added in this one."""
    buckets = 16
    while len(numbers) > 0.75 * buckets:
        buckets *= 2
    return sorted(numbers, key=lambda number: number % buckets)
