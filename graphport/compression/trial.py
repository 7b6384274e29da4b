"""Measures how far a changed model's outputs are from the original's."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from graphport.compression.examples import Batch
from graphport.errors import Unsupported
from graphport.ir import Array, Graph, values
from graphport.measures import relative_error
from graphport.runtime.session import Session


class Trial:
    """The original's outputs on some batches. Where it has float outputs, labels and indices are not judged."""

    def __init__(self, graph: Graph, batches: Sequence[Batch]) -> None:
        self._batches = batches
        self._names = _judged(graph)
        self._expected = self._run(Session(graph, engine="onnxruntime"), {})

    def errors(self, session: Session, extra: Batch | None = None) -> dict[str, float]:
        """By output. It is infinite where the shapes differ, as they may after a threshold."""
        actual = self._run(session, extra or {})
        errors = {}
        for name, expected in self._expected.items():
            is_comparable = actual[name].shape == expected.shape
            errors[name] = relative_error(expected, actual[name]) if is_comparable else math.inf
        return errors

    def _run(self, session: Session, extra: Batch) -> dict[str, Array]:
        results = [session.run(batch | extra) for batch in self._batches]
        return {name: np.concatenate([np.ravel(result[name]) for result in results]) for name in self._names}


def _judged(graph: Graph) -> list[str]:
    dtypes = {port.name: port.dtype for port in graph.outputs if port.dtype is not None and port.dtype != values.STRING}
    if not dtypes:
        raise Unsupported("The model has no numeric output on which to measure the error; --outputs can name one")
    return [name for name, dtype in dtypes.items() if values.is_float(dtype)] or list(dtypes)
