"""Data sets: arrays whose first axis counts the samples, in memory or mapped from disk."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from graphport import arrays
from graphport.errors import InvalidInput
from graphport.ir import Array, Port
from graphport.ir.names import resolve

_SAMPLED_ROWS = 64


@dataclass(frozen=True)
class Samples:
    """Some `rows` of the arrays. An input with no axes goes with every batch."""

    inputs: dict[str, Array]
    target: Array | None
    rows: range

    @staticmethod
    def of(data: Mapping[str, Any], ports: Sequence[Port], target: str | None, needs_target: bool) -> Samples:
        """Pick the model's inputs and the target out of `data`, which may hold more."""
        if not isinstance(data, Mapping):
            raise InvalidInput(f"Data is given as a dict from names to arrays, not as {type(data).__name__}")
        found = ", ".join(map(repr, data)) or "nothing"
        if target not in data and (needs_target or target is not None):
            named = "Say which array is the target (--target)" if target is None else f"There is no target {target!r}"
            raise InvalidInput(f"{named}; the data holds {found}")
        keys = {port.name: port.name if port.name in data else port.name.removesuffix(":0") for port in ports}
        others = [key for key in data if key != target]
        if len(ports) == len(others) == 1 and keys[ports[0].name] not in data:  # there is only one way to pair them
            keys = {ports[0].name: others[0]}
        missing = [name for name, key in keys.items() if key not in data]
        if len(missing) == 1 and not needs_target and target is not None and target not in keys.values():
            keys[missing.pop()] = target  # the model computes its own loss, from that input
        if missing:
            raise InvalidInput(f"The data has nothing for the input {', '.join(map(repr, missing))}; it holds {found}")
        used = {key: _array(data[key]) for key in [*keys.values(), *([str(target)] if needs_target else [])]}
        lengths = {key: len(array) for key, array in used.items() if array.ndim}
        if len(set(lengths.values())) != 1 or 0 in lengths.values():
            counts = ", ".join(f"{key!r} has {length}" for key, length in lengths.items()) or "none has an axis"
            raise InvalidInput(f"Each array must have the same number of samples, at least one, but {counts}")
        inputs = {name: used[key] for name, key in keys.items()}
        return Samples(inputs, used[str(target)] if needs_target else None, range(max(lengths.values())))

    def split(self, fraction: float) -> tuple[Samples, Samples]:
        """The last `fraction` of the samples is set apart."""
        cut = len(self.rows) - round(fraction * len(self.rows))
        if not 0 < cut < len(self.rows):
            raise InvalidInput(
                f"A validation split of {fraction} leaves none of the {len(self.rows)} samples on one side"
            )
        return Samples(self.inputs, self.target, self.rows[:cut]), Samples(self.inputs, self.target, self.rows[cut:])

    def batches(self, size: int, whole: bool, seed: Sequence[int] | None = None) -> list[Array]:
        """The rows of each batch, shuffled if there is a seed. With `whole`, a last short batch is left out."""
        if whole and len(self.rows) < size:
            raise InvalidInput(f"The model takes batches of {size}, and there are only {len(self.rows)} samples")
        order = np.arange(self.rows.start, self.rows.stop)
        if seed is not None:
            np.random.RandomState(seed).shuffle(order)  # unlike Generator's, its stream is the same in every NumPy
        return [order[start : start + size] for start in range(0, len(order) - (size - 1) * whole, size)]

    def take(self, rows: Array) -> tuple[dict[str, Array], Array | None]:
        inputs = {name: _rows(array, rows) for name, array in self.inputs.items()}
        return inputs, None if self.target is None else _rows(self.target, rows)

    def fingerprint(self) -> str:
        """The number of samples and a checksum of a few: enough to notice other data, without reading it all."""
        inputs, target = self.take(np.array(self.rows[:: -(-len(self.rows) // _SAMPLED_ROWS)]))
        checksum = 0
        for array in (array for array in (*inputs.values(), target) if array is not None):
            checksum = zlib.crc32(repr(array.tolist()).encode() if array.dtype == object else array.tobytes(), checksum)
        return f"{len(self.rows)} samples with the checksum {checksum:08x}"


def read(specs: Sequence[str]) -> dict[str, arrays.Stored]:
    """What `--data` options say: `FILE.npz`, `NAME=FILE.npy`, or `NAME.npy`."""
    found: dict[str, arrays.Stored] = {}
    for spec in specs:
        name, _, file = ("", "", spec) if "=" not in spec or Path(spec).exists() else spec.partition("=")
        path = Path(file).expanduser()
        if path.suffix.lower() == ".npy":
            found[name or path.stem] = arrays.Stored(path)
        elif name:
            members = arrays.in_file(path)
            found[name] = members[next(iter(members)) if len(members) == 1 else resolve(name, members, "array")]
        else:
            found |= arrays.in_file(path)
    return found


def _array(source: Any) -> Array:
    return source.load() if isinstance(source, arrays.Stored) else np.asarray(source)


def _rows(array: Array, rows: Array) -> Array:
    return array[rows] if array.ndim else array
