"""How a functional model connects its layers. Each generation of Keras writes calls its own way."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass

from graphport.errors import InvalidModel
from graphport.importer.keras.values import Nest, Reference, expect, is_reference

_CONSTANT = "_CONSTANT_VALUE"


@dataclass
class Call:
    """One use of a layer. The arguments are nests of constants and `Reference`s."""

    layer: str
    args: list[Nest]
    kwargs: dict[str, Nest]


@dataclass
class Wiring:
    calls: dict[str, list[Call]]  # by layer
    inputs: Nest  # nests of references
    outputs: Nest


def read_call(layer: str, node: object, layers: Container[str], *, is_function: bool) -> Call:
    """An entry of `inbound_nodes`. `is_function` marks the layers that stand for a function of TensorFlow's."""
    if isinstance(node, dict) and node.keys() == {"args", "kwargs"}:
        args = expect(node["args"], list, f"The arguments of {layer!r}")
        kwargs = expect(node["kwargs"], dict, f"The keywords of {layer!r}")
        return Call(layer, args, kwargs)
    return _read_keras2_call(layer, node, layers, is_function)


def _read_keras2_call(layer: str, node: object, layers: Container[str], is_function: bool) -> Call:
    """The first argument is a nest of `[layer, call, output, keywords]`, each of which repeats all the keywords."""
    keywords: dict[str, Nest] = {}

    def first_argument(entry: object) -> Nest:
        if isinstance(entry, dict):
            return {key: first_argument(item) for key, item in entry.items()}
        entry = expect(entry, list, f"An input of {layer!r}")
        if not entry or not isinstance(entry[0], str):
            return [first_argument(item) for item in entry]
        if len(entry) == 4:
            keywords.update(expect(entry[3] or {}, dict, f"The keywords of {layer!r}"))
        if entry[0] == _CONSTANT and len(entry) > 2:
            return entry[2]
        if not is_reference(entry[:3]):
            raise InvalidModel(f"An input of {layer!r} is malformed: {entry!r:.60}")
        return Reference(*entry[:3])

    first = first_argument(node)
    if isinstance(first, list) and len(first) == 1 and not is_function:
        first = first[0]
    return Call(layer, [first], {key: find_references(item, layers) for key, item in keywords.items()})


def find_references(value: object, layers: Container[str]) -> Nest:
    """Turn each `[layer, call, output]` in a nest into a `Reference`."""
    if is_reference(value) and value[0] in layers:
        return Reference(*value)
    if isinstance(value, list):
        return [find_references(item, layers) for item in value]
    if isinstance(value, dict):
        return {key: find_references(item, layers) for key, item in value.items()}
    return value
