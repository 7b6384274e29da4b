"""Gives each layer its weights. Each kind of file has its own way to say whose they are."""

from __future__ import annotations

import contextlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphport.errors import GraphportError, InvalidModel, Unsupported
from graphport.importer.keras.config import Layer
from graphport.importer.keras.policies import Policy
from graphport.importer.keras.roles import ALL_ROLES, is_learned, roles_of
from graphport.importer.keras.values import Version
from graphport.importer.program import Stored
from graphport.ir import Array

IsCustom = Callable[[Layer], bool]


class Saved(NamedTuple):
    """A weight, under the name that the file has for it."""

    path: str
    array: Array

    @property
    def role(self) -> str:
        return self.path.rpartition("/")[2].partition(":")[0]

    @property
    def owners(self) -> list[str]:
        return self.path.split("/")[:-1]


@dataclass(frozen=True)
class Place:
    """Where a layer is in its model."""

    layer: Layer
    name: str  # with those of the layers around it
    path: str  # in a .keras file
    trainable: bool  # like all the layers around it

    def parts(self) -> Iterator[Place]:
        for key, part in self.layer.parts.items():
            name = f"{self.name}/{part.name}".lstrip("/")
            yield Place(part, name, f"{self.path}/{key}".lstrip("/"), self.trainable and part.trainable)

    def walk(self, is_custom: IsCustom) -> Iterator[Place]:
        """This place and those within it. The inside of a custom layer is its own affair."""
        yield self
        if not is_custom(self.layer):
            for part in self.parts():
                yield from part.walk(is_custom)

    def give(self, role: str, array: Array) -> None:
        trainable = self.trainable and is_learned(self.layer, role)
        self.layer.weights.setdefault(role, Stored(f"{self.name}/{role}", array, trainable=trainable))

    @contextlib.contextmanager
    def keeping_errors(self) -> Iterator[None]:
        """Leave a refusal with the layers that it spoils, so that one report can name everything."""
        try:
            yield
        except GraphportError as error:
            for layer in self.layer.walk():
                layer.error = error


class Slot(NamedTuple):
    place: Place
    role: str


def root(model: Layer) -> Place:
    return Place(model, "", "", model.trainable)


# .keras: by each layer's place


def assign_by_place(model: Layer, variables: Mapping[str, Mapping[str, Array]], is_custom: IsCustom) -> None:
    """`variables` has the arrays in each group `PATH/vars`, which are called 0, 1..."""
    first: dict[tuple[str, str], Layer] = {}
    for place in root(model).walk(is_custom):
        layer = place.layer
        if layer.weights:
            continue
        with place.keeping_errors():
            if is_custom(layer):
                _give_all_within(place, variables)
            else:
                _give_own(place, variables.get(place.path, {}), first.get((layer.kind, layer.name)))
        if layer.weights:
            first[layer.kind, layer.name] = layer


def _give_own(place: Place, found: Mapping[str, Array], namesake: Layer | None) -> None:
    roles = roles_of(place.layer)
    if "idf_weights" in found:
        place.give("idf_weights", found["idf_weights"])
    if not roles or place.layer.kind == "SpectralNormalization":  # whose own weights only serve training
        return
    _refuse_quantization(place.layer)
    if not found and namesake is not None:  # a layer that two models share is saved once
        place.layer.weights = namesake.weights
        return
    if found.keys() != {str(index) for index in range(len(roles))}:
        raise _miscount(place, len(found), roles)
    for index, role in enumerate(roles):
        place.give(role, found[str(index)])


def _give_all_within(place: Place, variables: Mapping[str, Mapping[str, Array]]) -> None:
    """A custom layer's own weights, then those of its sublayers in the order of their attributes' names."""
    for path in sorted(variables):
        inside = path == place.path or path.startswith(f"{place.path}/")
        if inside and not path.endswith("seed_generator"):
            for key in sorted(variables[path], key=lambda key: (len(key), key)):
                role = f"{path}/{key}".removeprefix(f"{place.path}/")
                place.give(role, variables[path][key])


# .h5 and TensorFlow.js: a list for each layer of the outermost model


def assign_in_order(place: Place, saved: Sequence[Saved], version: Version, is_custom: IsCustom) -> None:
    with place.keeping_errors():
        custom = [each for each in place.walk(is_custom) if is_custom(each.layer)]
        remaining = list(saved)
        for each in custom:
            remaining = _give_custom(each, remaining, alone=each is place)
        slots = _slots_in_order(place, version, is_custom)
        if len(slots) != len(remaining):
            slots = _without_repeats(slots)
        if len(slots) != len(remaining):
            raise _miscount(place, len(remaining), [slot.role for slot in slots])
        for slot, weight in zip(slots, _by_name(slots, remaining) or _by_position(slots, remaining)):
            slot.place.give(slot.role, weight.array)


def assign_by_owner(place: Place, saved: Sequence[Saved], version: Version, is_custom: IsCustom) -> None:
    """For one list of all weights, whose names tell their layers."""
    by_owner: dict[str, list[int]] = defaultdict(list)
    for index, weight in enumerate(saved):
        for owner in weight.owners:
            by_owner[owner].append(index)

    def assign(place: Place) -> None:
        if place.layer.wiring is not None:
            for part in place.parts():
                assign(part)
            return
        indices = by_owner.get(place.layer.name)
        if indices is None and place.layer.kind == "TimeDistributed":
            assign(next(place.parts()))
        else:
            assign_in_order(place, [saved[index] for index in indices or ()], version, is_custom)

    assign(place)


def _give_custom(place: Place, saved: list[Saved], *, alone: bool) -> list[Saved]:
    """Returns the rest. Among other layers' weights, only the names can tell which are this one's."""
    rest = []
    roles: set[str] = set()
    for weight in saved:
        if alone or place.layer.name in weight.owners:
            role = weight.path.rpartition(f"{place.layer.name}/")[2].partition(":")[0]
            if role in roles:
                role = f"{role}_{len(roles)}"
            roles.add(role)
            place.give(role, weight.array)
        else:
            rest.append(weight)
    return rest


def _slots_in_order(place: Place, version: Version, is_custom: IsCustom) -> list[Slot]:
    """Keras lists all trainable weights, then all others."""
    slots = []
    for each in place.walk(is_custom):
        if not is_custom(each.layer):
            _refuse_quantization(each.layer)
            slots += [Slot(each, role) for role in roles_of(each.layer)]
            if version < (3, 0) and each.layer.config.get("output_mode") == "tf_idf":
                slots.append(Slot(each, "idf_weights"))
    if version >= (3, 0) and not place.layer.trainable:
        return slots
    return sorted(slots, key=lambda slot: not (slot.place.layer.trainable and is_learned(slot.place.layer, slot.role)))


def _without_repeats(slots: list[Slot]) -> list[Slot]:
    """Most versions list a layer that two nested models share only once. Not all say that it is shared."""
    first: dict[tuple[str, str], Layer] = {}
    kept: dict[tuple[int, str], Slot] = {}
    for slot in slots:
        layer = slot.place.layer
        if slot.place.path.rpartition("/")[0].endswith("layers"):
            layer.weights = first.setdefault((layer.kind, layer.name), layer).weights
        kept.setdefault((id(layer.weights), slot.role), slot)
    return list(kept.values())


def _by_name(slots: list[Slot], saved: list[Saved]) -> list[Saved] | None:
    """Names are erratic, so they count only if each is exactly `LAYER/ROLE`."""
    named = {(*weight.owners[-1:], weight.role): weight for weight in saved}
    wanted = [(slot.place.layer.name, slot.role) for slot in slots]
    if len(named) < len(saved) or named.keys() != set(wanted):
        return None
    return [named[key] for key in wanted]


def _by_position(slots: list[Slot], saved: list[Saved]) -> list[Saved]:
    """In order; within each role, if the names tell the roles, which no version's order can then confuse."""
    by_role: dict[str, deque[Saved]] = defaultdict(deque)
    for weight in saved:
        by_role[weight.role].append(weight)
    if by_role.keys() <= ALL_ROLES and sorted(slot.role for slot in slots) == sorted(each.role for each in saved):
        return [by_role[slot.role].popleft() for slot in slots]
    return saved


def _refuse_quantization(layer: Layer) -> None:
    mode = Policy.of(layer).quantization
    if mode not in (None, "int8") and roles_of(layer):
        raise Unsupported(f"its weights are quantized to {mode}; graphport reads Keras's int8 and float weights")


def _miscount(place: Place, count: int, roles: Sequence[str]) -> InvalidModel:
    listed = f" ({', '.join(roles)})" if 0 < len(roles) < 8 else ""
    return InvalidModel(
        f"the file holds {count} weights for {place.name!r}, but a {place.layer.kind} like it has {len(roles)}"
        f"{listed}. If it is or holds a class of your own, give that in custom_layers",
        op=place.layer.kind,
        node=place.name,
    )
