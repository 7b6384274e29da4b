"""Runs a session over more rows than fit in memory, a batch at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from graphport import progress
from graphport.arrays import Stored, loaded
from graphport.errors import InvalidInput
from graphport.ir import Array
from graphport.runtime.session import Session


def run_in_batches(session: Session, sources: Mapping[str, Stored | Array], size: int) -> Iterator[dict[str, Any]]:
    """Arrays from files are split along their first axis. Literals, scalars and fixed-size inputs go to every batch."""
    fixed = {port.name: port.shape[0] for port in session.graph.inputs if port.shape and isinstance(port.shape[0], int)}
    stored = {name: source for name, source in sources.items() if isinstance(source, Stored) and source.shape}
    split = {
        name: source
        for name, source in stored.items()
        if fixed.get(name, size) == size and source.shape[0] != fixed.get(name)
    }
    split = split or {name: source for name, source in stored.items() if fixed.get(name, size) == size}
    counts = {name: source.shape[0] for name, source in split.items()}
    if not split:
        raise InvalidInput(
            f"No input can be split into batches of {size}: the model takes {'; '.join(map(str, session.graph.inputs))}"
        )
    if len(set(counts.values())) > 1 or not (rows := max(counts.values())):
        raise InvalidInput(f"The inputs must have the same number of rows, and at least one, but they have {counts}")
    shared = loaded({name: source for name, source in sources.items() if name not in split})
    streams = zip(*(source.batches(size) for source in split.values()))
    for start, parts in zip(progress.track(range(0, rows, size), "Running"), streams):
        count = min(size, rows - start)
        # A model with a fixed batch size gets its last batch filled up with repeats, which are dropped again.
        fed = size if split.keys() & fixed.keys() else count
        batch = {name: part if fed == count else part[np.arange(fed) % count] for name, part in zip(split, parts)}
        results = session.run(shared | batch)
        for name, result in results.items():
            if np.shape(result)[:1] != (fed,):
                raise InvalidInput(
                    f"The output {name!r} has no row for each input row: {fed} gave {list(np.shape(result))}"
                )
        yield {name: result[:count] for name, result in results.items()}
