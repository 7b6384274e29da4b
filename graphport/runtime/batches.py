"""Runs a session over more rows than fit in memory, a batch at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from graphport import progress, sources
from graphport.arrays import Source, Unread, loaded
from graphport.errors import InvalidInput
from graphport.ir import Array, Graph
from graphport.runtime.session import Session


def run_in_batches(session: Session, data: Mapping[str, Source], size: int) -> Iterator[dict[str, Array]]:
    """Arrays from files are split along their first axis. Literals, scalars and fixed-size inputs go to every batch."""
    fixed = _fixed_batch_sizes(session.graph)
    split = _to_split(data, fixed, size)
    if not split:
        ports = "; ".join(map(str, session.graph.inputs))
        raise InvalidInput(f"No input can be split into batches of {size}: the model takes {ports}")
    rows = _common_rows(split)
    whole = loaded({name: source for name, source in data.items() if name not in split})
    needs_full_batches = any(name in fixed for name in split)
    streams = zip(*(source.batches(size) for source in split.values()))
    for start, parts in zip(progress.track(range(0, rows, size), "Running"), streams):
        count = min(size, rows - start)
        fed = size if needs_full_batches else count
        batch = {name: _filled_up(part, fed) for name, part in zip(split, parts)}
        sources.require_unchanged(whole.values())
        results = session.run(whole | batch)
        _require_row_for_row(results, fed)
        yield {name: result[:count] for name, result in results.items()}


def _fixed_batch_sizes(graph: Graph) -> dict[str, int]:
    return {port.name: port.shape[0] for port in graph.inputs if port.shape and isinstance(port.shape[0], int)}


def _to_split(data: Mapping[str, Source], fixed: Mapping[str, int], size: int) -> dict[str, Unread]:
    splittable = {}
    for name, source in data.items():
        if isinstance(source, Unread) and source.shape and fixed.get(name, size) == size:
            splittable[name] = source
    # An array that fits its input as it is goes to every batch, unless there is no other.
    too_long = {name: source for name, source in splittable.items() if source.shape[0] != fixed.get(name)}
    return too_long or splittable


def _common_rows(split: Mapping[str, Unread]) -> int:
    counts = {name: source.shape[0] for name, source in split.items()}
    rows = max(counts.values())
    if rows == 0 or min(counts.values()) != rows:
        raise InvalidInput(f"The inputs must have the same number of rows, and at least one, but they have {counts}")
    return rows


def _filled_up(part: Array, rows: int) -> Array:
    """A model with a fixed batch size gets its last batch filled up with repeats, which are dropped again."""
    if len(part) == rows:
        return part
    return part[np.arange(rows) % len(part)]


def _require_row_for_row(results: Mapping[str, Array], rows: int) -> None:
    for name, result in results.items():
        shape = list(np.shape(result))
        if shape[:1] != [rows]:
            raise InvalidInput(f"The output {name!r} has no row for each input row: {rows} gave {shape}")
