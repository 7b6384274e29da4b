"""Runs a model with a free batch size against the one that it was made from."""

from __future__ import annotations

import numpy as np

from graphport import backend
from graphport.errors import Unsupported
from graphport.ir import Array, Graph, Port, values
from graphport.measures import relative_error
from graphport.passes.batch.rebuild import Batch
from graphport.passes.pipelines import for_session

_BATCHES = 3  # of the fixed size, which make one of the free size
_OPEN_SIZE = 32  # for dimensions that were never fixed
_TOLERANCE = 1e-3


def require_same_results(fixed: Graph, free: Graph, batch: Batch) -> None:
    """Several batches, joined, must give their results, joined."""
    rng = np.random.default_rng(0)
    shared = {port.name: _sample(port, rng) for port in fixed.inputs}
    batches = []
    for _ in range(_BATCHES):
        batches.append(shared | {port.name: _sample(port, rng) for port in fixed.inputs if port.name in batch.axes})
    joined = {name: np.concatenate([feeds[name] for feeds in batches], axis) for name, axis in batch.axes.items()}

    before = _program(fixed)
    separately = zip(*(before.run(feeds) for feeds in batches))
    together = _program(free).run(shared | joined)
    for port, parts, whole in zip(fixed.outputs, separately, together):
        if not _is_joined(np.asarray(whole), [np.asarray(part) for part in parts]):
            raise Unsupported(f"in a larger batch, {port.name!r} does not hold what each example gives on its own")


def _program(graph: Graph) -> backend.Program:
    runnable = graph.copy()
    for_session(runnable)
    return backend.Program(runnable)


def _sample(port: Port, rng: np.random.Generator) -> Array:
    if port.dtype is None or port.shape is None or port.dtype == values.STRING:
        raise Unsupported(f"that takes a trial run, for which no data can be made up for {port}")
    shape = [dim if isinstance(dim, int) else _OPEN_SIZE for dim in port.shape]
    if values.is_float(port.dtype):
        return rng.random(shape, np.float32).astype(port.dtype)
    limit = 256 if port.dtype == np.uint8 else 2  # 0 and 1 will do as indices and as masks
    return rng.integers(limit, size=shape).astype(port.dtype)


def _is_joined(whole: Array, parts: list[Array]) -> bool:
    """Along any axis."""
    if whole.shape == parts[0].shape:  # it has nothing to do with the batch
        return all(_is_close(whole, part) for part in parts) and whole.size > 0
    parts = [np.atleast_1d(part) for part in parts]
    if len({part.shape for part in parts}) > 1:
        return False
    return any(_is_close(whole, np.concatenate(parts, axis)) for axis in range(parts[0].ndim))


def _is_close(a: Array, b: Array) -> bool:
    if a.shape != b.shape:
        return False
    return relative_error(a, b) <= _TOLERANCE if values.is_float(a.dtype) else np.array_equal(a, b)
