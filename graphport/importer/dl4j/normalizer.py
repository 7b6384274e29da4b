"""The normalizer that a zip may hold. Deeplearning4j's users apply it by hand; here it becomes part of the graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphport.errors import GraphportError, InvalidModel, Unsupported
from graphport.importer.archive import Archive
from graphport.importer.dl4j.streams import JavaStream
from graphport.ir import Array

_ENTRY = "normalizer.bin"
_JAVA_ENTRY = "preprocessor.bin"
_JAVA_MAGIC = b"\xac\xed"
_LEAST_SPREAD = 1e-5
_STANDARDIZE = 1  # in a MULTI_HYBRID, where 0 is no strategy
_MIN_MAX = 2


@dataclass(frozen=True)
class Target:
    """The range that a normalizer maps its statistics to."""

    low: float = 0
    high: float = 1


@dataclass(frozen=True)
class Scaling:
    """Maps `origin` to the target's low end, and `origin + spread` to its high end. Each has an entry per channel."""

    origin: Array
    spread: Array
    target: Target


@dataclass(frozen=True)
class Scalings:
    """One for each of the network's inputs and outputs. An error stands for one that cannot be read."""

    inputs: Sequence[Scaling | GraphportError | None]
    outputs: Sequence[Scaling | None]


def read(archive: Archive, inputs: int, outputs: int) -> Scalings:
    try:
        found = _stored(archive)
    except Unsupported as error:
        return Scalings([error] * inputs, [None] * outputs)
    if any(index not in range(inputs) for index in found.features) or any(
        index not in range(outputs) for index in found.labels
    ):
        raise InvalidModel(f"{_ENTRY} is for a network with other inputs or outputs")
    return Scalings([found.features.get(i) for i in range(inputs)], [found.labels.get(i) for i in range(outputs)])


@dataclass(frozen=True)
class _Normalizer:
    features: dict[int, Scaling]
    labels: dict[int, Scaling]


def _stored(archive: Archive) -> _Normalizer:
    if _ENTRY not in archive:
        if _JAVA_ENTRY in archive:
            raise _serialized(_JAVA_ENTRY)
        return _Normalizer({}, {})
    with archive.open(_ENTRY) as file:
        if file.read(2) == _JAVA_MAGIC:
            raise _serialized(_ENTRY)
    with archive.open(_ENTRY) as file:
        stream = JavaStream(_ENTRY, file, archive.sizes[_ENTRY])
        if stream.text() != "NORMALIZER" or stream.number("i") != 1:
            raise InvalidModel(f"{_ENTRY} is damaged, or in a later version than 1")
        found = _of_kind(stream, stream.text())
        stream.finish()
    return found


def _serialized(entry: str) -> Unsupported:
    return Unsupported(
        f"{entry} is a serialized Java object, which is never read. Delete it, and scale the inputs yourself"
    )


def _of_kind(stream: JavaStream, kind: str) -> _Normalizer:
    if kind == "IMAGE_MIN_MAX":
        target = _target(stream)
        brightest = np.array([stream.number("d")])
        return _Normalizer({0: Scaling(np.zeros(1), brightest, target)}, {})
    if kind == "MULTI_HYBRID":
        return _hybrid(stream)
    if kind not in ("STANDARDIZE", "MIN_MAX", "MULTI_STANDARDIZE", "MULTI_MIN_MAX"):
        raise Unsupported(f"{_ENTRY} holds a normalizer of the kind {kind!r:.40}, which is defined by Java code")

    has_labels = stream.number("?")
    inputs = outputs = 1
    if kind.startswith("MULTI"):
        inputs = stream.number("i")
        outputs = stream.number("i")
    is_min_max = kind.endswith("MIN_MAX")
    target = _target(stream) if is_min_max else Target()

    def scalings(count: int) -> dict[int, Scaling]:
        return {index: Scaling(*_statistics(stream, is_min_max), target) for index in range(count)}

    return _Normalizer(scalings(inputs), scalings(outputs if has_labels else 0))


def _hybrid(stream: JavaStream) -> _Normalizer:
    """All statistics come first, then the strategies for all inputs and all outputs, then those for single ones."""

    def statistics() -> dict[int, tuple[Array, Array]]:
        count = stream.number("i")
        return {stream.number("i"): _statistics(stream, stream.number("i") == _MIN_MAX) for _ in range(count)}

    def strategy() -> Target | None:
        number = stream.number("i")
        if number == _MIN_MAX:
            return _target(stream)
        return Target() if number == _STANDARDIZE else None

    def scalings(found: dict[int, tuple[Array, Array]], common: Target | None) -> dict[int, Scaling]:
        own = {stream.number("i"): strategy() for _ in range(stream.number("i"))}
        targets = {index: own.get(index, common) for index in found}
        return {index: Scaling(*found[index], target) for index, target in targets.items() if target}

    features = statistics()
    labels = statistics()
    for_features = strategy()
    for_labels = strategy()
    return _Normalizer(scalings(features, for_features), scalings(labels, for_labels))


def _target(stream: JavaStream) -> Target:
    return Target(stream.number("d"), stream.number("d"))


def _statistics(stream: JavaStream, is_min_max: bool) -> tuple[Array, Array]:
    """An origin and a spread, from a mean and a deviation or from a minimum and a maximum."""
    origin = stream.array().ravel()
    second = stream.array().ravel()
    if origin.shape != second.shape:
        raise InvalidModel(f"{_ENTRY} is damaged: its statistics differ in size")
    spread = second - origin if is_min_max else second
    return origin, np.maximum(spread, _LEAST_SPREAD)
