"""Makes a `Program` of a network. A layer that wraps another, or has a preprocessor, becomes several nodes."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphport.errors import GraphportError, InvalidModel, Unsupported
from graphport.importer.archive import Archive
from graphport.importer.dl4j import inputs, normalizer
from graphport.importer.dl4j.activations import Activation
from graphport.importer.dl4j.config import Component, Configuration, Settings, Vertex
from graphport.importer.dl4j.driver import RULES, Layer
from graphport.importer.dl4j.parameters import Parameter, parameters_of
from graphport.importer.dl4j.streams import DTYPES, JavaStream
from graphport.importer.program import Input, Node, Program, Stored
from graphport.ir.rules import op_set
from graphport.maths.windows import Layout

COEFFICIENTS = "coefficients.bin"

_ACTIVATION_KEYS = ("activationFn", "gateActivationFn", "pzxActivationFn")
_RENAMED = {"activationFunction": "activationFn", "from": "first", "to": "last", "isNCDHW": "ncdhw"}
_FROZEN = op_set("FrozenLayer FrozenLayerWithBackprop FrozenVertex")
_MASKABLE = op_set("GravesLSTM LSTM")
_WITHOUT_DROPOUT = op_set("BatchNormalization EmbeddingLayer EmbeddingSequenceLayer")


@dataclass(frozen=True)
class _Place:
    """Where in the network a layer stands."""

    name: str
    prefix: str  # of its weights' names
    is_frozen: bool = False

    def within(self, part: str) -> _Place:
        return replace(self, name=f"{self.name}/{part}")


@dataclass(frozen=True)
class _Slot:
    """A weight whose values are yet to be read."""

    name: str
    parameter: Parameter
    is_trainable: bool


def program(network: Configuration, archive: Archive, reshaped: Collection[str]) -> Program:
    builder = _Builder(network)
    scalings = normalizer.read(archive, len(network.inputs), len(network.outputs))
    for name, scaling in zip(network.inputs, scalings.inputs):
        builder.tensors[name] = builder.scaled(name, name, "Normalize", scaling)
    for vertex in network.vertices:
        builder.add_vertex(vertex)
    outputs = {}
    for (name, key), scaling in zip(network.outputs.items(), scalings.outputs):
        outputs[name] = builder.scaled(name, builder.tensors[key], "Revert", scaling)

    stored, dtype = _read_weights(archive, builder.slots, network.data_type, builder.is_complete)
    return Program(
        inputs={name: name for name in network.inputs},
        outputs=outputs,
        nodes=builder.nodes,
        stored=stored,
        declared=inputs.ports(network.inputs, builder.nodes, dtype, reshaped),
        effects=builder.refusals,
    )


def _read_weights(
    archive: Archive, slots: Sequence[_Slot], data_type: str | None, is_complete: bool
) -> tuple[dict[str, Stored], np.dtype]:
    """The weights, and the type that the network computes in."""
    if data_type not in (None, "HALF", "FLOAT", "DOUBLE"):
        raise Unsupported(f"The network's dataType is {data_type!r:.40}, not HALF, FLOAT or DOUBLE")
    if not slots:
        return {}, DTYPES[data_type or "FLOAT"]
    with archive.open(COEFFICIENTS) as file:
        stream = JavaStream(COEFFICIENTS, file, archive.sizes[COEFFICIENTS])
        layout, buffer = stream.array_header()
        if buffer.dtype.kind != "f" or layout.size != buffer.length or layout.size != max(layout.shape, default=1):
            raise InvalidModel(f"{COEFFICIENTS} holds no vector of floats")
        needed = sum(slot.parameter.size for slot in slots)
        if needed > buffer.length or (is_complete and needed != buffer.length):
            raise InvalidModel(f"{COEFFICIENTS} holds {buffer.length:,} coefficients, but the layers need {needed:,}")

        dtype = DTYPES[data_type] if data_type else buffer.dtype
        stored = {}
        for slot in slots:
            array = np.empty(slot.parameter.shape, dtype)
            stream.fill(array.T if slot.parameter.order == "F" else array, buffer.dtype)
            if slot.parameter.is_log_deviation:  # so that training can update it as any running variance
                with np.errstate(over="ignore"):
                    np.power(100, array, out=array)
            stored[slot.name] = Stored(slot.name, array, trainable=slot.is_trainable)
        stream.finish()
    return stored, dtype


class _Builder:
    def __init__(self, network: Configuration) -> None:
        self.nodes: list[Node] = []
        self.slots: list[_Slot] = []  # in the order of the coefficients
        self.tensors: dict[str, str] = {}  # what each vertex and input gives, by its key
        self.refusals: list[str] = []  # tensors that fail whichever part of the network is asked for
        self._network = network
        self._names = dict.fromkeys(network.inputs, 0)
        self._lost: str | None = None  # stands for all weights after a layer whose own cannot be counted
        if network.unknown:
            self.refusals.append(self._refusal("network", "Network", [], network.unknown))

    @property
    def is_complete(self) -> bool:
        return self._lost is None

    def add_vertex(self, vertex: Vertex) -> None:
        place = _Place(vertex.name, f"{vertex.key}_")
        sources = [self.tensors[key] for key in vertex.inputs]
        if vertex.preprocessor:
            sources = [self._add(vertex.preprocessor, sources, place.within("preprocessor"))]
        self.tensors[vertex.key] = self._add(vertex.component, sources, place)

    def scaled(self, name: str, tensor: str, op: str, scaling: normalizer.Scaling | GraphportError | None) -> str:
        if scaling is None:
            return tensor
        if isinstance(scaling, GraphportError):
            return self._refusal(f"{name}/normalizer", op, [tensor], scaling)
        return self._append(Node(self._new_name(f"{name}/normalizer"), op, [tensor], [], {"scaling": scaling}))

    def _add(self, component: Component, sources: Sequence[str], place: _Place) -> str:
        """Returns the component's result."""
        settings = component.settings
        match component.kind:
            case kind if kind in _FROZEN:
                inner = Component.of(settings.get("layer") or settings["underlying"])
                result = self._add(inner, sources, replace(place.within("frozen"), is_frozen=True))
                return self._node(Component(kind, component.without("layer", "underlying")), [result], place)
            case "PreprocessorVertex":
                return self._chain(component, "preProcessor", [settings["preProcessor"]], sources, place)
            case "ComposableInputPreProcessor":
                return self._chain(component, "inputPreProcessors", settings["inputPreProcessors"], sources, place)
            case "Bidirectional":
                return self._bidirectional(component, sources, place)
            case "LastTimeStep":
                return self._last_step(component, sources, place)
            case "MaskZeroLayer":
                return self._masked(component, sources, place)
            case "TimeDistributed":
                return self._time_distributed(component, sources, place)
        return self._layer(component, sources, place)

    def _chain(
        self, wrapper: Component, key: str, parts: Sequence[Settings], sources: Sequence[str], place: _Place
    ) -> str:
        for part in parts:
            sources = [self._add(Component.of(part), sources, place.within("preprocessor"))]
        return self._node(Component(wrapper.kind, wrapper.without(key)), sources, place)

    def _bidirectional(self, wrapper: Component, sources: Sequence[str], place: _Place) -> str:
        layout = _nested(wrapper)[-1].layout
        backward = self._node(Component("ReverseTimeSeriesVertex", {}), sources, place.within("reversed"), layout)
        results = []
        for key, series in (("fwd", sources), ("bwd", [backward])):
            inside = replace(place.within(key), prefix=place.prefix + key[0])
            results.append(self._add(Component.of(wrapper.settings[key]), series, inside))
        return self._node(Component(wrapper.kind, wrapper.without("fwd", "bwd")), results, place, layout)

    def _last_step(self, wrapper: Component, sources: Sequence[str], place: _Place) -> str:
        operands = [self._add(Component.of(wrapper.settings["underlying"]), sources, place.within("series"))]
        settings = wrapper.without("underlying")
        for inner in _nested(wrapper):
            if inner.kind == "MaskZeroLayer":
                operands += sources
                settings["maskingValue"] = inner.settings.get("maskingValue", 0)
        return self._node(Component(wrapper.kind, settings), operands, place, _nested(wrapper)[-1].layout)

    def _masked(self, wrapper: Component, sources: Sequence[str], place: _Place) -> str:
        inner = Component.of(wrapper.settings["underlying"])
        if inner.kind in _MASKABLE:
            masking = Component(wrapper.kind, wrapper.without("underlying"))
            mask = self._node(masking, sources, place.within("mask"), inner.layout)
            return self._layer(inner, sources, place, mask)
        result = self._add(inner, sources, place.within("masked"))
        error = Unsupported(f"graphport masks only an LSTM or a GravesLSTM, not a {inner.kind}")
        return self._refusal(place.name, wrapper.kind, [result], error)

    def _time_distributed(self, wrapper: Component, sources: Sequence[str], place: _Place) -> str:
        flatten = Component("RnnToFeedForwardPreProcessor", {})
        rows = self._node(flatten, sources, place.within("rows"), wrapper.layout)
        result = self._add(Component.of(wrapper.settings["underlying"]), [rows], place.within("step"))
        return self._node(
            Component(wrapper.kind, wrapper.without("underlying")), [result, *sources], place, wrapper.layout
        )

    def _layer(self, component: Component, sources: Sequence[str], place: _Place, mask: str | None = None) -> str:
        if component.kind not in RULES:
            self._lose_count(component, place)
            return self._node(component, sources, place)
        try:
            settings = {**component.settings, "is_before_beta3": self._network.is_before_beta3}
            parameters = parameters_of(component.kind, settings)
        except GraphportError as error:
            raise error.at(component.kind, place.name) from None

        drops = component.kind == "DropoutLayer" or (parameters and component.kind not in _WITHOUT_DROPOUT)
        dropout = component.settings.get("idropout") or component.settings.get("dropOut")
        if drops and dropout and not place.is_frozen:
            sources = [self._node(Component("Dropout", {"described": dropout}), sources, place.within("dropout"))]

        keywords: dict[str, Input] = {"mask": mask} if mask else {}
        if parameters:
            keywords["weights"] = [self._weight(parameter, place) for parameter in parameters]
        return self._node(component, sources, place, component.layout, keywords, parameters)

    def _weight(self, parameter: Parameter, place: _Place) -> str:
        if self._lost:
            return self._lost
        name = self._new_name(place.prefix + parameter.key)
        self.slots.append(_Slot(name, parameter, is_trainable=not (place.is_frozen or parameter.is_statistic)))
        return name

    def _lose_count(self, unknown: Component, place: _Place) -> None:
        if self._lost is None and not unknown.kind.lower().endswith("processor"):
            error = Unsupported("the weights of later layers cannot be found, since its own cannot be counted")
            self._lost = self._refusal(f"{place.name}/weights", unknown.kind, [], error)

    def _node(
        self,
        component: Component,
        sources: Sequence[str],
        place: _Place,
        layout: Layout = Layout.CHANNELS_FIRST,
        keywords: Mapping[str, Input] | None = None,
        parameters: Sequence[Parameter] = (),
    ) -> str:
        attributes = {_RENAMED.get(key, key): value for key, value in component.without().items()}
        attributes["layout"] = layout
        offered = {"layout": Layout.CHANNELS_FIRST, "is_before_beta3": self._network.is_before_beta3}
        node = Layer(self._new_name(place.name), component.kind, sources, [], attributes, offered)
        node.parameters = parameters
        node.keyword_inputs = {**(keywords or {}), **self._reads_network_input(component)}
        if component.kind in RULES:
            try:
                _require_settled(component)
                attributes |= {key: Activation.of(attributes[key]) for key in _ACTIVATION_KEYS if attributes.get(key)}
            except GraphportError as error:
                node.error = error
        return self._append(node)

    def _reads_network_input(self, component: Component) -> dict[str, Input]:
        """Some need the batch's size, or a series' length, which Deeplearning4j takes from an input."""
        if component.kind in RULES and "network_input" in RULES[component.kind].keywords:
            return {"network_input": component.settings.get("inputName") or self._network.inputs[0]}
        return {}

    def _refusal(self, name: str, op: str, sources: Sequence[str], error: GraphportError) -> str:
        return self._append(Node(self._new_name(name), op, sources, [], error=error))

    def _append(self, node: Node) -> str:
        node.outputs = [node.name]
        self.nodes.append(node)
        return node.name

    def _new_name(self, wish: str) -> str:
        name = wish
        while name in self._names:
            self._names[wish] += 1
            name = f"{wish}_{self._names[wish]}"
        self._names[name] = 0
        return name


def _require_settled(layer: Component) -> None:
    if layer.kind == "Convolution1DLayer" and "rnnDataFormat" in layer.settings:
        raise Unsupported(
            "the file does not settle the order of its weights: Deeplearning4j 1.0.0-beta7 reads them as "
            "[out, in, kernel] and later versions as [kernel, in, out], from the same configuration"
        )


def _nested(layer: Component) -> list[Component]:
    """A layer and those that it wraps, from the outside in."""
    inner = layer.settings.get("underlying") or layer.settings.get("fwd") or layer.settings.get("layer")
    return [layer] if inner is None else [layer, *_nested(Component.of(inner))]
