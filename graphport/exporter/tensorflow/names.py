"""What inputs, outputs and nodes are called in TensorFlow. A name changes only where TensorFlow cannot take it."""

from __future__ import annotations

import keyword
import logging
import re
from collections.abc import Callable, Iterable, Sequence

Slot = tuple[str, int]  # a node, and one of its outputs

_SLOT = re.compile(r"(?P<node>[A-Za-z0-9.][A-Za-z0-9_./>-]*)(:(?P<index>0|[1-9][0-9]{0,3}))?")
_LONGEST = 200


class Names:
    """Names that differ in more than case, as those in TensorFlow's own graphs do."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {name.lower() for name in taken}
        self._repeats: dict[str, int] = {}

    def new(self, wish: str | None) -> str:
        stem = re.sub(r"[^A-Za-z0-9_./-]", "_", wish or "").lstrip("_./-")[-_LONGEST:].strip("_/-") or "node"
        name = stem
        while name.lower() in self._taken:
            self._repeats[stem] = count = self._repeats.get(stem, 0) + 1
            name = f"{stem}_{count}"
        self._taken.add(name.lower())
        return name


def slots(inputs: Sequence[str], outputs: Sequence[str]) -> dict[str, Slot]:
    """Where each input is fed and each output fetched in a GraphDef: `n` and `n:0` at node n, `n:k` at its output k."""
    found: dict[str, Slot] = {}
    roles: dict[str, bool] = {}
    taken: set[Slot] = set()
    fed = set(inputs)
    everything = list(dict.fromkeys([*inputs, *outputs]))
    for name in everything:
        if match := _SLOT.fullmatch(name):
            slot = match["node"], int(match["index"] or 0)
            # One node cannot be both fed and computed from what is fed.
            if slot not in taken and roles.setdefault(slot[0], name in fed) == (name in fed):
                found[name] = slot
                taken.add(slot)
    names = Names(roles)
    return {name: found.get(name) or (names.new(name), 0) for name in everything}


def input_keys(names: Sequence[str]) -> dict[str, str]:
    """A loaded signature turns its inputs' keys into Python parameters, which must be legal and stay distinct."""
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


def report(names: Iterable[str], renamed: Callable[[str], str]) -> None:
    for name in names:
        if renamed(name) not in (name, f"{name}:0"):
            logging.getLogger("graphport").info("TensorFlow cannot take the name %r; it is now %r", name, renamed(name))


def _parameter(key: str) -> str:
    cleaned = "".join(char if char.isalnum() else "_" for char in key)
    return cleaned if cleaned[:1].isalpha() else f"arg_{cleaned}"
