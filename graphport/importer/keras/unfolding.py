"""Unfolds a model, and the models inside it, into one flat `Program`."""

from __future__ import annotations

import graphlib
import heapq
from collections import Counter
from collections.abc import Iterator

import numpy as np

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.keras.config import Layer
from graphport.importer.keras.custom import CustomLayers
from graphport.importer.keras.masks import Masks
from graphport.importer.keras.nodes import LayerNode, Use
from graphport.importer.keras.policies import Policy
from graphport.importer.keras.values import Nest, Reference, Version, flat_references, flatten, leaves, map_leaves
from graphport.importer.keras.wiring import Call, Wiring
from graphport.importer.program import Program
from graphport.ir import Port

MOST_CALLS = 200_000  # models that call one another twice grow exponentially
MOST_OUTPUTS = 10_000  # of one call


def unfold(model: Layer, version: Version, custom: CustomLayers) -> Program:
    assert model.wiring is not None
    if _call_count(model) > MOST_CALLS:
        raise Unsupported(f"The model makes more than {MOST_CALLS:,} calls of layers")
    layers = {layer.name: layer for layer in model.parts.values()}
    ports = [_port(layers[reference.layer]) for reference in leaves(Reference, model.wiring.inputs)]
    unfolder = _Unfolder(version, custom)
    fed = [Use(reference.layer) for reference in flat_references(model.wiring.inputs)]
    results = unfolder.inline(model, "", fed, training=None)
    by_reference = dict(zip(flat_references(model.wiring.outputs), results))
    outputs = {name: by_reference[reference].name for name, reference in _output_names(model.wiring.outputs).items()}
    weights = {stored.name: stored for layer in model.walk() for stored in layer.weights.values()}
    inputs = {port.name: port.name for port in ports}
    return Program(inputs, outputs, unfolder.nodes, weights, {port.name: port for port in ports})


def _call_count(layer: Layer) -> int:
    """How many calls one call of this layer unfolds into."""
    count = 1
    for part in layer.parts.values():
        times = 1 if layer.wiring is None else max(len(layer.wiring.calls[part.name]), 1)
        count += times * _call_count(part)
    return count


def _port(layer: Layer) -> Port:
    config = layer.config
    if layer.kind != "InputLayer":
        raise InvalidModel(f"The model's input {layer.name!r} is a {layer.kind}, not an InputLayer")
    if config.get("ragged") or config.get("type_spec"):
        raise Unsupported(f"The input {layer.name!r} is ragged or composite; graphport takes dense tensors")
    shape = config.get("batch_shape") or config.get("batch_input_shape")
    dtype = Policy.of(layer).dtype or np.dtype(np.float32)
    if shape is None:
        return Port(layer.name, dtype, None)
    if not isinstance(shape, list) or not all(size is None or _is_size(size) for size in shape):
        raise InvalidModel(f"The input {layer.name!r} cannot have the shape {shape!r:.60}")
    return Port(layer.name, dtype, tuple(shape))


def _is_size(size: object) -> bool:
    return type(size) is int and 0 <= size < 1 << 31


def _output_names(outputs: Nest) -> dict[str, Reference]:
    """A dict's keys, or else the layers' names. As in Keras 2, a name that repeats is numbered."""

    def proposals(nest: Nest, key: str | None) -> Iterator[tuple[str, Reference]]:
        if isinstance(nest, Reference):
            yield key or nest.layer, nest
        elif isinstance(nest, dict):
            for inner_key, item in nest.items():
                yield from proposals(item, f"{key}_{inner_key}" if key else inner_key)
        elif isinstance(nest, list):
            for item in nest:
                yield from proposals(item, key)

    proposed = list(proposals(outputs, None))
    reserved = {name for name, _ in proposed}
    repeats: Counter[str] = Counter()
    named: dict[str, Reference] = {}
    for stem, reference in proposed:
        name = stem
        while name in named or (name != stem and name in reserved):
            repeats[stem] += 1
            name = f"{stem}_{repeats[stem]}"
        named[name] = reference
    return named


class _Unfolder:
    def __init__(self, version: Version, custom: CustomLayers) -> None:
        self.nodes: list[LayerNode] = []
        self._version = version
        self._custom = custom
        self._masks = Masks(version, self._add)

    def inline(self, model: Layer, prefix: str, inputs: list[Use], training: bool | None) -> list[Use]:
        """Add a model's calls. Inputs and outputs are flat, in Keras's order."""
        wiring = model.wiring
        assert wiring is not None
        layers = {layer.name: layer for layer in model.parts.values()}
        tensors: dict[Reference, Use] = dict(zip(flat_references(wiring.inputs), inputs))

        def resolve(reference: Reference) -> Use:
            if reference not in tensors:
                raise InvalidModel(f"{model.name!r} uses the tensor {list(reference)}, which none of its layers gives")
            return tensors[reference]

        output_counts = _output_counts(wiring)
        for index, call in _in_order(wiring):
            name = prefix + call.layer + (f"#{index}" if index else "")
            args = map_leaves(resolve, Reference, call.args)
            kwargs = map_leaves(resolve, Reference, call.kwargs)
            count = output_counts[call.layer, index]
            results = self._call(layers[call.layer], name, args, kwargs, count, training)
            tensors |= {Reference(call.layer, index, output): result for output, result in enumerate(results)}
        return [resolve(reference) for reference in flat_references(wiring.outputs)]

    def _add(self, node: LayerNode) -> LayerNode:
        self.nodes.append(node)
        return node

    def _call(
        self, layer: Layer, name: str, args: list[Nest], kwargs: dict[str, Nest], outputs: int, training: bool | None
    ) -> list[Use]:
        fixed = kwargs.pop("training", None)
        if isinstance(fixed, bool) and not (3, 0) <= self._version < (3, 16):  # those overrule it in `fit`, `predict`
            training = fixed
        if self._custom.claims(layer):
            return self._call_custom(layer, name, args, kwargs, outputs)
        if not args and kwargs:
            args = [kwargs.pop(_first_parameter(kwargs))]
        if layer.wiring is not None:
            return self._call_model(layer, name, args, kwargs, training)
        if layer.kind == "TimeDistributed":
            return self._call_on_each_step(layer, name, args, kwargs, outputs, training)
        kwargs = self._masks.arguments(layer, args, kwargs)
        node = self._add(LayerNode(name, layer, args, kwargs, outputs=outputs, training=training))
        self._masks.follow(node)
        return node.results

    def _call_custom(
        self, layer: Layer, name: str, args: list[Nest], kwargs: dict[str, Nest], outputs: int
    ) -> list[Use]:
        function = self._custom.find(layer)
        mask = kwargs.pop("mask", None) or map_leaves(self._masks.of, Use, args[0] if args else None)
        if function is not None and function.takes("mask"):
            kwargs["mask"] = mask
        node = self._add(LayerNode(name, layer, args, kwargs, outputs=outputs))
        self._masks.follow_custom(node, function.passes_masks(layer) if function else False)
        return node.results

    def _call_model(
        self, model: Layer, name: str, args: list[Nest], kwargs: dict[str, Nest], training: bool | None
    ) -> list[Use]:
        assert model.wiring is not None
        layers = {layer.name: layer for layer in model.parts.values()}
        ports = [layers[reference.layer] for reference in flat_references(model.wiring.inputs)]
        given = args[0] if args else []
        if isinstance(given, dict) and not isinstance(model.wiring.inputs, dict):
            given = [given.get(port.name) for port in ports]
        arguments = leaves(Use, flatten(given))
        if not len(flatten(given)) == len(arguments) == len(ports):
            raise InvalidModel(f"The model {name!r} takes {len(ports)} tensors, which is not what it is given")

        masks = flatten(kwargs.get("mask")) + [None] * len(ports)
        inputs = []
        for port, argument, mask in zip(ports, arguments, masks):
            (entered,) = self._add(LayerNode(f"{name}/{port.name}", port, [argument])).results
            self._masks.attach(entered, mask if isinstance(mask, Use) else self._masks.of(argument))
            inputs.append(entered)
        inner = self.inline(model, f"{name}/", inputs, training)
        node = self._add(LayerNode(name, Layer(model.kind, model.name, {}), inner, outputs=len(inner)))
        for result, source in zip(node.results, inner):
            self._masks.attach(result, self._masks.of(source))
        return node.results

    def _call_on_each_step(
        self, layer: Layer, name: str, args: list[Nest], kwargs: dict[str, Nest], outputs: int, training: bool | None
    ) -> list[Use]:
        """TimeDistributed: the steps join the batch for the inner layer's call."""
        sequences = leaves(Use, args[:1])
        if not sequences:
            raise InvalidModel("it is given no tensor", op=layer.kind, node=name)
        first = sequences[0]
        mask = self._masks.of(first) or next(iter(leaves(Use, kwargs.get("mask"))), None)

        def helper(kind: str, role: str, *operands: Nest) -> Use:
            return self._add(LayerNode(f"{name}/{role}", Layer(kind, "", {}), operands)).results[0]

        steps = {each: helper("steps.Merge", f"steps{index}", each) for index, each in enumerate(sequences)}
        if mask is not None:
            self._masks.attach(steps[first], helper("steps.Merge", "steps_mask", mask))
        inner = layer.parts["layer"]
        inner_args = map_leaves(steps.get, Use, args[:1])
        results = self._call(inner, f"{name}/{inner.name}", inner_args, {}, outputs, training)

        node = self._add(LayerNode(name, Layer(layer.kind, layer.name, {}), [first, *results], outputs=len(results)))
        inner_mask = self._masks.of(results[0])
        if self._version < (3, 0) and inner_mask is not None:
            mask = helper("steps.Split", "mask", first, inner_mask)
        elif self._version < (3, 0) and mask is not None:
            mask = helper("mask.Steps", "mask", mask)
        if self._masks.crosses_time_steps:
            self._masks.attach(node.results[0], mask)
        return node.results


def _first_parameter(kwargs: dict[str, Nest]) -> str:
    """Keras 3 records a call as it was typed, perhaps with keywords alone."""
    usual = ("inputs", "sequences", "query", "x", "data")
    return next((name for name in usual if name in kwargs), next(iter(kwargs)))


def _output_counts(wiring: Wiring) -> Counter[tuple[str, int]]:
    """How many outputs of each call are in use, or lie before one that is."""
    counts: Counter[tuple[str, int]] = Counter()
    arguments = [[call.args, call.kwargs] for calls in wiring.calls.values() for call in calls]
    for reference in leaves(Reference, [wiring.outputs, arguments]):
        key = reference.layer, reference.call
        counts[key] = min(max(counts[key], reference.output + 1), MOST_OUTPUTS)
    return counts


def _in_order(wiring: Wiring) -> Iterator[tuple[int, Call]]:
    """Each call with its index, after those that it reads and otherwise in the file's order, which is Keras's."""
    calls = [(index, call) for each in wiring.calls.values() for index, call in enumerate(each)]
    positions = {(call.layer, index): position for position, (index, call) in enumerate(calls)}
    sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    for position, (_, call) in enumerate(calls):
        sources = [(source.layer, source.call) for source in leaves(Reference, [call.args, call.kwargs])]
        sorter.add(position, *(positions[source] for source in sources if source in positions))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        _, call = calls[error.args[1][0]]
        raise InvalidModel(f"The layer {call.layer!r} is part of a cycle") from None
    ready: list[int] = []
    while sorter.is_active():
        for position in sorter.get_ready():
            heapq.heappush(ready, position)
        position = heapq.heappop(ready)
        sorter.done(position)
        yield calls[position]
