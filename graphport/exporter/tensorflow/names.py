"""What inputs, outputs and nodes are called in TensorFlow. A name changes only where TensorFlow cannot take it."""

from __future__ import annotations

import keyword
import logging
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

_SLOT = re.compile(r"(?P<node>[A-Za-z0-9.][A-Za-z0-9_./>-]*)(:(?P<index>0|[1-9][0-9]{0,3}))?")
_LONGEST = 200


class Slot(NamedTuple):
    """Where a tensor of a GraphDef is."""

    node: str
    output: int = 0


class Names:
    """Names that differ in more than case, as those in TensorFlow's own graphs do."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {name.lower() for name in taken}
        self._repeats = Counter[str]()

    def new(self, wish: str | None) -> str:
        legal = re.sub(r"[^A-Za-z0-9_./-]", "_", wish or "").lstrip("_./-")
        stem = legal[-_LONGEST:].strip("_/-") or "node"
        name = stem
        while name.lower() in self._taken:
            self._repeats[stem] += 1
            name = f"{stem}_{self._repeats[stem]}"
        self._taken.add(name.lower())
        return name


def slots(inputs: Sequence[str], outputs: Sequence[str]) -> dict[str, Slot]:
    """Where each input is fed and each output fetched in a GraphDef: `n` and `n:0` at node n, `n:k` at its output k."""
    found: dict[str, Slot] = {}
    is_fed: dict[str, bool] = {}  # by node: one cannot be both fed and computed from what is fed
    taken: set[Slot] = set()
    fed = set(inputs)
    ports = list(dict.fromkeys([*inputs, *outputs]))
    for name in ports:
        match = _SLOT.fullmatch(name)
        if match is None:
            continue
        slot = Slot(match["node"], int(match["index"] or 0))
        is_input = name in fed
        if slot not in taken and is_fed.setdefault(slot.node, is_input) == is_input:
            found[name] = slot
            taken.add(slot)
    names = Names(is_fed)
    return {name: found.get(name) or Slot(names.new(name)) for name in ports}


def input_keys(names: Sequence[str]) -> dict[str, str]:
    """`tf.saved_model.load` makes Python parameters of a signature's keys, so they must be legal and differ."""
    keys: dict[str, str] = {}
    taken = {"self", *keyword.kwlist}
    for name in sorted(names, key=lambda name: _parameter(name) != name):
        if _parameter(name) not in taken and _parameter(name).isidentifier():
            keys[name] = name
            taken.add(_parameter(name))
    for name in names:
        if name not in keys:
            key = _parameter(name.encode("ascii", "replace").decode())
            while key in taken:
                key += "_"
            keys[name] = key
            taken.add(key)
    return keys


def changed(names: Mapping[str, str]) -> dict[str, str]:
    """The entries whose name in TensorFlow is really another: `n:0` is how a GraphDef spells `n`."""
    return {old: new for old, new in names.items() if new not in (old, f"{old}:0")}


def report(changes: Mapping[str, str]) -> None:
    for old, new in changes.items():
        logging.getLogger("graphport").info("TensorFlow cannot take the name %r; it is now %r", old, new)


def _parameter(key: str) -> str:
    cleaned = "".join(char if char.isalnum() else "_" for char in key)
    return cleaned if cleaned[:1].isalpha() else f"arg_{cleaned}"
