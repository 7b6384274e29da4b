"""Reads the configuration of any Keras from 2.0 on into one tree of layers."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeVar

from graphport.errors import GraphportError, InvalidModel, Unsupported
from graphport.importer.keras.registry import RULES
from graphport.importer.keras.values import (
    Config,
    Nest,
    Reference,
    Version,
    decode,
    expect,
    flatten,
    leaves,
    map_leaves,
)
from graphport.importer.keras.wiring import Call, Wiring, find_references, read_call
from graphport.importer.program import Stored

T = TypeVar("T")

MODELS = ("Functional", "Model", "Sequential", "Pipeline")
FUNCTION_LAYERS = ("TFOpLambda", "SlicingOpLambda", "InstanceProperty", "InstanceMethod", "ClassMethod")

# The layers that are an `RNN` around a cell of their own, and the options that belong to the `RNN`.
_CELLS = {
    "SimpleRNN": "SimpleRNNCell",
    "GRU": "GRUCell",
    "LSTM": "LSTMCell",
    "CuDNNGRU": "CuDNNGRUCell",
    "CuDNNLSTM": "CuDNNLSTMCell",
    "ConvLSTM1D": "ConvLSTMCell",
    "ConvLSTM2D": "ConvLSTMCell",
    "ConvLSTM3D": "ConvLSTMCell",
}
_RNN_OPTIONS = ("return_sequences", "return_state", "go_backwards", "stateful", "time_major", "zero_output_for_mask")

_KERAS_MODULE = re.compile(r"(keras|tf_keras|tensorflow)(\.|$)")
_OPS_MODULE = re.compile(r"keras(\.src)?\.(ops|activations)")
# Keras 2 knows many functions by their names in `compat.v1`. These compute something else there.
_CHANGED_IN_V2 = ("compat.v1.where", "compat.v1.image.resize")


@dataclass(eq=False)
class Layer:
    """A layer, a model or an op. One that is shared is one object."""

    kind: str  # the class; `ops.Add` for an op; with its module, where that shows the class to be the user's own
    name: str
    config: Config
    trainable: bool = True
    parts: dict[str, Layer] = field(default_factory=dict)  # the layers inside, by their paths in a .keras file
    wiring: Wiring | None = None  # of a model
    weights: dict[str, Stored] = field(default_factory=dict)  # its own, by role, once they are loaded
    error: GraphportError | None = None  # what is wrong with its weights, to be reported if it is needed

    @property
    def class_name(self) -> str:
        """Without the module, or the package under which it was registered."""
        return re.split(r"[.>]", self.kind)[-1]

    @property
    def rule_name(self) -> str:
        """Its key in the table of rules."""
        if self.kind not in ("TFOpLambda", "SlicingOpLambda"):
            return self.kind
        function = str(self.config.get("function"))
        return "tf." + (function if function in _CHANGED_IN_V2 else function.removeprefix("compat.v1."))

    @property
    def is_function(self) -> bool:
        """Whether it only stands for a function of `keras.ops` or TensorFlow, and so has no dtype policy."""
        return self.kind.startswith("ops.") or self.kind in (*FUNCTION_LAYERS, "TensorFlowOpLayer")

    def walk(self) -> Iterator[Layer]:
        """This layer and all inside it, each once."""
        seen = set()
        pending = [self]
        while pending:
            layer = pending.pop()
            if layer not in seen:
                seen.add(layer)
                yield layer
                pending.extend(reversed(layer.parts.values()))


def read_model(config: object, version: Version, *, shares_by_name: bool = False) -> Layer:
    """With `shares_by_name`, layers with equal names and options are one layer, though the file does not say so."""
    model = _Reader(version, shares_by_name).layer(decode(config))
    if model.wiring is None:
        raise Unsupported(
            f"The model is of the class {model.class_name}, whose `call` is Python code that the file does not hold. "
            "Export a SavedModel from the program that defines it: model.export('exported')"
        )
    return model


def skips_repeats(version: Version) -> bool:
    """Whether a .keras file leaves out of its numbering a layer that it has saved with an earlier model."""
    return (2, 14) <= version < (3, 0)


class _Reader:
    def __init__(self, version: Version, shares_by_name: bool) -> None:
        self.version = version
        self.shares_by_name = shares_by_name
        self.shared: dict[int | str, tuple[object, Layer]] = {}
        self.placed: set[Layer] = set()  # those that some model already holds

    def layer(self, entry: object) -> Layer:
        entry = expect(entry, dict, "A layer")
        class_name = expect(entry.get("class_name"), str, "A layer's class_name")
        config = entry.get("config")
        if isinstance(config, list):  # a Sequential, up to Keras 2.2.2
            config = {"layers": config}
        config = dict(expect(config, dict, f"The config of a {class_name}"))
        identity = config.get("name") if self.shares_by_name else entry.get("shared_object_id")
        if isinstance(identity, int | str) and identity in self.shared:
            first_config, first = self.shared[identity]
            if _spelled(first_config) == _spelled(entry["config"]):  # so a small file cannot describe a huge tree
                return first

        name = expect(entry.get("name") or config.get("name") or snake_case(class_name), str, "A layer's name")
        layer = Layer(self._kind(entry, config), name, config, trainable=config.get("trainable") is not False)
        if layer.kind in MODELS:
            self._read_model(layer, entry)
        else:
            layer.parts = self._take_parts(layer)
        if isinstance(identity, int | str):
            self.shared[identity] = entry["config"], layer
        return layer

    def _kind(self, entry: Config, config: Config) -> str:
        class_name: str = entry["class_name"]
        if "module" not in entry:
            # In an .h5 file, the op Add differs from the layer Add only by lacking `trainable`.
            is_op = self.version >= (3, 0) and "trainable" not in config and f"ops.{class_name}" in RULES
            return f"ops.{class_name}" if is_op else class_name
        module = str(entry["module"] or "__main__")
        if not _KERAS_MODULE.match(module):
            return f"{module}.{class_name}"
        return f"ops.{class_name}" if _OPS_MODULE.match(module) else class_name

    # Layers within layers

    def _take_parts(self, layer: Layer) -> dict[str, Layer]:
        """Move the layers that this one holds out of its configuration, and add those that it makes itself."""
        config = layer.config
        if layer.kind in _CELLS:
            return {"cell": self._split_off_cell(layer)}
        match layer.kind:
            case "RNN":
                return {"cell": self._take_cell(layer)}
            case "StackedRNNCells":
                cells = expect(config.pop("cells", None), list, f"The cells of {layer.name!r}")
                return _by_class("cells", [self.layer(cell) for cell in cells])
            case "Bidirectional":
                return self._directions(layer)
            case "TimeDistributed" | "SpectralNormalization":
                return {"layer": self.layer(config.pop("layer", None))}
            case "MultiHeadAttention" | "GroupedQueryAttention":
                return _projections(layer)
        return self._take_activations(config)

    def _take_activations(self, config: Config) -> dict[str, Layer]:
        """A layer may serve as an activation, as in `Dense(8, activation=LeakyReLU())`."""
        parts = {}
        for key in ("activation", "recurrent_activation"):
            given = config.get(key)
            if isinstance(given, dict) and isinstance(given.get("config"), dict):
                parts[key] = self.layer(config.pop(key))
        return parts

    def _take_cell(self, layer: Layer) -> Layer:
        entry = layer.config.pop("cell", None)
        cell = self.layer(entry)
        for key in set(entry["config"]) - {"dtype", "batch_input_shape"}:  # TensorFlow.js repeats the cell's options
            layer.config.pop(key, None)
        return cell

    def _split_off_cell(self, layer: Layer) -> Layer:
        kind = _CELLS[layer.kind]
        options = {key: value for key, value in layer.config.items() if key not in _RNN_OPTIONS}
        kept = (*_RNN_OPTIONS, "dtype", "batch_input_shape")
        layer.config = {key: value for key, value in layer.config.items() if key in kept}
        return Layer(kind, snake_case(kind), options, layer.trainable, self._take_activations(options))

    def _directions(self, layer: Layer) -> dict[str, Layer]:
        given = expect(layer.config.pop("layer", None), dict, f"The layer in {layer.name!r}")
        other = layer.config.pop("backward_layer", None)
        if other is None and given.get("class_name") == "Bidirectional":  # each level would double the tree
            raise InvalidModel(f"{layer.name!r} holds another Bidirectional")
        # With readers of their own, the directions share no weights, whatever their entries say.
        forward = _Reader(self.version, shares_by_name=False).layer(given)
        backward = _Reader(self.version, shares_by_name=False).layer(other or given)
        if other is None:
            backward.config["go_backwards"] = not forward.config.get("go_backwards")
        for prefix, direction in (("forward_", forward), ("backward_", backward)):
            direction.name = prefix + direction.name.removeprefix(prefix)
            direction.config["zero_output_for_mask"] = self._zeroes_masked_steps(direction)
        layer.config |= {key: forward.config.get(key) for key in ("return_sequences", "time_major")}
        return {"forward_layer": forward, "backward_layer": backward}

    def _zeroes_masked_steps(self, direction: Layer) -> bool:
        """Inside `Bidirectional`, in the versions that have this option at all."""
        has_option = self.version >= (2, 4) or "zero_output_for_mask" in direction.config
        return has_option and bool(direction.config.get("return_sequences"))

    # Models

    def _read_model(self, model: Layer, entry: Config) -> None:
        entries = expect(model.config.pop("layers", None), list, f"The layers of {model.name!r}")
        layers = []
        repeats = set()
        for layer in map(self.layer, entries):
            layers.append(layer)
            if layer in self.placed:
                repeats.add(layer)
            self.placed.add(layer)
        if "input_layers" in model.config:
            model.wiring = self._functional_wiring(model, layers, entries)
        else:
            layers = _with_input_layer(layers, model, entry)
            model.wiring = _sequential_wiring(layers)
        if len({layer.name for layer in layers}) < len(layers):
            raise InvalidModel(f"Two layers of {model.name!r} have the same name")
        model.parts = _by_class("layers", layers, uncounted=repeats if skips_repeats(self.version) else set())

    def _functional_wiring(self, model: Layer, layers: list[Layer], entries: list[Config]) -> Wiring:
        names = {layer.name for layer in layers}
        calls = {}
        for layer, entry in zip(layers, entries):
            nodes = expect(entry.get("inbound_nodes"), list, f"The inbound_nodes of {layer.name!r}")
            is_function = layer.kind in FUNCTION_LAYERS
            calls[layer.name] = [read_call(layer.name, node, names, is_function=is_function) for node in nodes]
        inputs = find_references(model.config.pop("input_layers"), names)
        outputs = find_references(model.config.pop("output_layers", None), names)
        ends = flatten([inputs, outputs])
        if not flatten(outputs) or not all(isinstance(end, Reference) for end in ends):
            raise InvalidModel(f"The inputs and outputs of {model.name!r} are not all tensors of its layers")
        wiring = Wiring(calls, inputs, outputs)
        self._count_calls_from_zero(wiring, layers)
        return wiring

    def _count_calls_from_zero(self, wiring: Wiring, layers: list[Layer]) -> None:
        """A nested model's calls often count from 1, the model's own construction being call 0."""
        if self.version >= (3, 0):  # only among the outputs, and only for a Functional
            nested = {layer.name for layer in layers if layer.kind == "Functional"}
            wiring.outputs = _renumbered(wiring.outputs, nested)
            return
        # A Sequential that was built late counts from 0. The file does not say so, but every call has a use.
        calls = [call for each in wiring.calls.values() for call in each]
        uses = leaves(Reference, [wiring.outputs, [[call.args, call.kwargs] for call in calls]])
        nested = {layer.name for layer in layers if layer.wiring} - {use.layer for use in uses if use.call == 0}
        wiring.outputs = _renumbered(wiring.outputs, nested)
        for call in calls:
            call.args = _renumbered(call.args, nested)
            call.kwargs = _renumbered(call.kwargs, nested)


def _spelled(config: object) -> str:
    """Without the marks of sharing, which Keras may set on one occurrence of an object and not on another."""
    return re.sub(r", 'shared_object_id': \d+", "", repr(config))


def _renumbered(nest: T, layers: set[str]) -> T:
    def renumber(reference: Reference) -> Reference:
        return reference._replace(call=reference.call - 1) if reference.layer in layers else reference

    return map_leaves(renumber, Reference, nest)


def _with_input_layer(layers: list[Layer], model: Layer, entry: Config) -> list[Layer]:
    """A Sequential may leave its input to its first layer, or to the first batch that it saw."""
    if not layers:
        raise InvalidModel(f"The model {model.name!r} has no layers")
    first = layers[0]
    if first.kind == "InputLayer":
        return layers
    if first.wiring is not None:
        inner = next(iter(first.parts.values()))
        return [replace(inner, name=f"{first.name}_input"), *layers]
    built = expect(entry.get("build_config") or {}, dict, f"The build_config of {model.name!r}")
    shape = first.config.get("batch_input_shape") or model.config.get("build_input_shape") or built.get("input_shape")
    config = {"batch_shape": shape, "dtype": first.config.get("dtype"), "implied": True}
    return [Layer("InputLayer", f"{first.name}_input", config), *layers]


def _sequential_wiring(layers: list[Layer]) -> Wiring:
    first = Reference(layers[0].name, 0, 0)
    calls: dict[str, list[Call]] = {first.layer: []}
    last: Nest = first
    for layer in layers[1:]:
        calls[layer.name] = [Call(layer.name, [last], {})]
        last = Reference(layer.name, 0, 0)
        if any(each.config.get("return_state") for each in layer.walk()) and layer.wiring is None:
            raise Unsupported(f"{layer.name!r} returns its state, for which a Sequential has no place")
        if layer.wiring is not None:
            last = _as_outputs_of(layer.name, layer.wiring.outputs)
    return Wiring(calls, first, last)


def _as_outputs_of(name: str, outputs: Nest) -> Nest:
    """A nested model's outputs as the model around it sees them, in the same nest."""
    inner = flatten(outputs)
    if len(inner) == 1 and not isinstance(outputs, dict):
        return Reference(name, 0, 0)
    return map_leaves(lambda output: Reference(name, 0, inner.index(output)), Reference, outputs)


def _projections(attention: Layer) -> dict[str, Layer]:
    """The dense layers that an attention layer makes for itself, in the order of their weights."""
    roles = ["query", "key", "value", "output"]
    if attention.config.get("use_gate"):
        roles.insert(2, "gate")
    parts = {}
    for role in roles:
        config = {"use_bias": attention.config.get("use_bias", True), "dtype": attention.config.get("dtype")}
        name = "attention_output" if role == "output" else role
        parts[f"{role}_dense"] = Layer("Projection", name, config, attention.trainable)
    return parts


def _by_class(container: str, layers: list[Layer], uncounted: Container[Layer] = ()) -> dict[str, Layer]:
    """A .keras file calls the layers in a list after their classes, whatever their names: dense, dense_1..."""
    counts: Counter[str] = Counter()
    parts = {}
    for layer in layers:
        is_saved_here = not layer.kind.startswith("ops.") and layer not in uncounted
        key = snake_case(layer.class_name) if is_saved_here else "elsewhere"
        suffix = f"_{counts[key]}" if counts[key] else ""
        counts[key] += 1
        if f"{container}/{key}{suffix}" in parts:
            raise InvalidModel(f"Two classes of layers have their weights under the one name {key}{suffix}")
        parts[f"{container}/{key}{suffix}"] = layer
    return parts


def snake_case(name: str) -> str:
    """As Keras does it: PReLU becomes p_re_lu, and Conv2DTranspose conv2d_transpose."""
    return re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", name).lower()
