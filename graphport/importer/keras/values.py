"""The values in a Keras configuration: plain JSON, plus what each generation wraps in objects of its own."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeGuard, TypeVar, cast

import ml_dtypes
import numpy as np

from graphport.errors import InvalidModel, Unsupported

Config: TypeAlias = dict[str, Any]  # a JSON object
Nest: TypeAlias = object  # a call's arguments or results: lists, dicts and slices around tensors and constants
_Kind = TypeVar("_Kind")
_Nest = TypeVar("_Nest")

MOST_NESTING = 100

_DTYPES: dict[str, type] = {
    "bfloat16": ml_dtypes.bfloat16,
    "string": object,
    "float": np.float32,
    "int": np.int64,
}
_UNREAD = ("initializer", "compile_config")  # an initializer may spell out a whole embedding matrix
_NUMPY_DTYPES = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)")


class Version(NamedTuple):
    """Of the Keras that wrote a file. It compares with plain tuples."""

    major: int
    minor: int

    @classmethod
    def parse(cls, text: object) -> Version:
        """From a text such as "2.2.4-tf"."""
        match = re.match(r"(\d{1,3})\.(\d{1,3})", text) if isinstance(text, str) else None
        if match is None:
            raise InvalidModel(f"The file does not say which Keras wrote it (its keras_version is {text!r})")
        version = cls(int(match[1]), int(match[2]))
        if version.major not in (2, 3):
            raise Unsupported(f"Keras {text} wrote this file; graphport reads those of Keras 2.0 to 3")
        return version


class Reference(NamedTuple):
    """A tensor of a functional model: one output of one call of a layer."""

    layer: str
    call: int
    output: int


def parse_json(text: str | bytes, what: str) -> object:
    try:
        return json.loads(text)
    except RecursionError:
        raise InvalidModel(f"{what} is nested too deeply") from None
    except ValueError as error:
        raise InvalidModel(f"{what} is not valid JSON: {error}") from None


def expect(value: object, kind: type[_Kind], what: str) -> _Kind:
    if not isinstance(value, kind):
        raise InvalidModel(f"{what} must be of type {kind.__name__}, not {value!r:.60}")
    return value


def dtype_named(name: object) -> np.dtype:
    if isinstance(name, str) and name in _DTYPES:
        return np.dtype(_DTYPES[name])
    if isinstance(name, str) and _NUMPY_DTYPES.fullmatch(name):
        return np.dtype(name)
    raise Unsupported(f"the dtype {name!r:.60} is unknown")


def decode(value: object, depth: int = 0) -> object:
    """Unwrap tuples (to lists), arrays, slices and tensors. Layers and other objects stay dicts."""
    if depth > MOST_NESTING:
        raise InvalidModel(f"The configuration is nested more than {MOST_NESTING} deep")
    if isinstance(value, list):
        return [decode(item, depth + 1) for item in value]
    if isinstance(value, int) and abs(value) >= 1 << 63:
        raise InvalidModel(f"The configuration holds a number that 64 bits cannot: {value!r:.60}")
    if not isinstance(value, dict):
        return value
    fields = {key: item if key.endswith(_UNREAD) else decode(item, depth + 1) for key, item in value.items()}
    if fields.keys() == {"type", "value"} and fields["type"] == "ndarray":  # up to Keras 2.2
        return fields["value"]
    try:
        return _unwrap(fields)
    except (KeyError, TypeError, ValueError, OverflowError):
        raise InvalidModel(f"The configuration holds a malformed {fields['class_name']}") from None


def _unwrap(fields: Config) -> object:
    config = fields.get("config")
    match fields.get("class_name"):
        case "__tuple__" | "TensorShape" if "items" in fields:
            return fields["items"]
        case "__tuple__" | "__bytes__":
            return fields["config"]["value"]
        case "__numpy__" | "__tensor__":
            return np.array(fields["config"]["value"], dtype_named(fields["config"]["dtype"]))
        case "__slice__":
            return slice(*(fields["config"][bound] for bound in ("start", "stop", "step")))
        case "__ellipsis__":
            return ...
        case "__keras_tensor__" if isinstance(config, dict) and "keras_history" in config:
            if not is_reference(config["keras_history"]):
                raise ValueError
            return Reference(*config["keras_history"])
    return fields


def is_reference(value: object) -> TypeGuard[list[Any]]:
    """Whether this is `[layer, call, output]`."""
    return isinstance(value, list) and [type(item) for item in value] == [str, int, int]


def map_leaves(function: Callable[[_Kind], object], kind: type[_Kind], value: _Nest) -> _Nest:
    """The same nest of lists, dicts and slices, with `function` applied to whatever is of the type `kind`."""

    def mapped(nest: Nest) -> Nest:
        if isinstance(nest, kind):
            return function(nest)
        if isinstance(nest, list):
            return [mapped(item) for item in nest]
        if isinstance(nest, dict):
            return {key: mapped(item) for key, item in nest.items()}
        if isinstance(nest, slice):
            return slice(mapped(nest.start), mapped(nest.stop), mapped(nest.step))
        return nest

    return cast(_Nest, mapped(value))


def leaves(kind: type[_Kind], value: Nest) -> list[_Kind]:
    """Whatever a nest holds of the type `kind`, in the nest's own order."""
    found: list[_Kind] = []
    map_leaves(found.append, kind, value)
    return found


def flatten(value: Nest) -> list[Nest]:
    """The leaves of a nest in the order that Keras counts them, which sorts dicts by key."""
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if not isinstance(value, list):
        return [value]
    return [leaf for item in value for leaf in flatten(item)]


def flat_references(value: Nest) -> list[Reference]:
    return leaves(Reference, flatten(value))
