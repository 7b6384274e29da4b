"""`compare`: whether two models give the same outputs and, if not, where they first differ."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from graphport.diagnostics.difference import Difference, Tolerance, difference
from graphport.diagnostics.divergence import Divergence, altered_once_folded, first_divergence, traced
from graphport.diagnostics.layers import LayerError, is_lossy, worst_layers
from graphport.diagnostics.matching import in_layouts_of, pair, random_nodes, seeded
from graphport.diagnostics.reference import TensorFlow
from graphport.diagnostics.samples import fill_in, owning_up
from graphport.errors import InvalidInput, Unsupported, naming_file
from graphport.importer import Source, load
from graphport.ir import Array, Graph
from graphport.runtime.feeds import Feeds
from graphport.runtime.session import Session

RTOL = 1e-3
ATOL = 1e-4

_log = logging.getLogger("graphport")

Results = dict[str, Array]


@dataclass(frozen=True)
class Comparison:
    outputs: list[Difference]
    first_divergence: Divergence | None = None
    layers: list[LayerError] = field(default_factory=list)  # for a lossy model, those that add the most error

    @property
    def ok(self) -> bool:
        return all(output.ok for output in self.outputs)

    def __bool__(self) -> bool:
        return self.ok


@dataclass(frozen=True)
class _Run:
    graph: Graph
    feeds: Mapping[str, Array]  # as the model takes them
    results: Results


def compare(
    model: Source | Graph,
    other: Source | Graph | Mapping[str, Array],
    feeds: Mapping[str, Array] | None = None,
    *,
    rtol: float = RTOL,
    atol: float = ATOL,
    max_error: float | None = None,
    seed: int = 0,
    reference: TensorFlow | None = None,
) -> Comparison:
    """Compare a model with another, of any format, or with saved outputs. Inputs not in `feeds` are random.

    Inputs and outputs are paired by name, and those that remain by position. `max_error` judges each output by its
    relative RMS error, as suits a lossy model, rather than value by value. `reference` runs in place of `model`.
    """
    first = seeded(_as_graph(model), seed)
    feeds = feeds or {}
    tolerance = Tolerance(rtol, atol, max_error)
    if isinstance(other, Mapping):
        return _against_saved(first, other, feeds, reference, tolerance)

    second = in_layouts_of(first, seeded(_as_graph(other), seed))
    expected, actual = _run_both(first, second, feeds, seed, reference)
    unseen = {port.name for port in first.outputs} - set(expected.results)  # such as state, which TensorFlow keeps
    offered = [port.name for port in second.outputs if port.name not in unseen]
    outputs = pair(list(expected.results), offered, "outputs", partly=False)
    differences = [
        difference(ours, expected.results[ours], actual.results[theirs], tolerance) for ours, theirs in outputs.items()
    ]
    if all(found.ok and not found.size for found in differences):
        raise InvalidInput("Every output of both models is empty, which shows nothing; give other inputs")
    failed = {outputs[found.name]: found for found in differences if not found.ok}
    if failed:
        _note_noise(second)
    if max_error is not None:
        return Comparison(differences, layers=_layers(expected, actual))
    if not failed:
        return Comparison(differences)
    layers = []
    if is_lossy(second):
        _log.info("The second model is lossy, so it cannot agree value by value; --max-error E judges its RMS error")
        layers = _layers(expected, actual)
    return Comparison(differences, _divergence(expected, actual, failed, reference), layers)


def _as_graph(model: Source | Graph) -> Graph:
    return model if isinstance(model, Graph) else load(model)


def _run_both(
    first: Graph, second: Graph, feeds: Mapping[str, Array], seed: int, reference: TensorFlow | None
) -> tuple[_Run, _Run]:
    fed = [str(value.name) for value in first.model.graph.inputs if not value.is_initializer() or value.name in feeds]
    inputs = pair([port.name for port in second.inputs], fed, "inputs", partly=True)
    with naming_file(first.source):
        filled = fill_in(first, feeds, seed, {inputs[port.name]: port for port in second.inputs})
    with owning_up(feeds, filled):
        expected = _run(first, filled, reference)
        actual = _run(second, {theirs: expected.feeds[ours] for theirs, ours in inputs.items()}, None)
    return expected, actual


def _run(graph: Graph, feeds: Mapping[str, Array], reference: TensorFlow | None) -> _Run:
    with naming_file(graph.source):
        given = Feeds(graph).conform(feeds)
        if reference is None:
            return _Run(graph, given, Session(graph).run(given))
        return _Run(graph, given, reference.run(given, [port.name for port in graph.outputs]))


def _divergence(
    expected: _Run, actual: _Run, failed: Mapping[str, Difference], reference: TensorFlow | None
) -> Divergence | None:
    """`failed` has the second model's names."""
    wanted = dict(expected.results)
    with contextlib.suppress(Unsupported):  # TensorFlow cannot lay open every model, such as one with tables
        if reference is None:
            wanted |= traced(expected.graph, expected.feeds)[1]
        else:
            wanted |= reference.trace(expected.feeds, list(expected.results))
    wanted |= {name: expected.results[found.name] for name, found in failed.items()}
    tensors = {name: array for name, array in wanted.items() if isinstance(array, np.ndarray)}
    # A fault may be fainter where it arises than at the outputs, but rounding must not count as one.
    largest = max(found.max_rel or 1 for found in failed.values())
    tolerance = float(np.clip(largest / 30, 3e-5, 1e-3))
    graph, trace = traced(actual.graph, actual.feeds)
    found = first_divergence(tensors, graph, trace, list(failed), tolerance)
    if found is None or not found.weights:
        return found
    return replace(found, weights=altered_once_folded(found.weights, expected.graph, actual.graph, tolerance))


def _layers(expected: _Run, actual: _Run) -> list[LayerError]:
    namesakes = _tensor_names(expected.graph) & _tensor_names(actual.graph)
    graph, wanted = traced(expected.graph, expected.feeds, only=namesakes)
    _, found = traced(actual.graph, actual.feeds, only=namesakes)
    return worst_layers(graph, wanted, found)


def _tensor_names(graph: Graph) -> set[str | None]:
    return {value.name for node in graph.nodes() for value in node.outputs}


def _against_saved(
    graph: Graph,
    saved: Mapping[str, Array],
    feeds: Mapping[str, Array],
    reference: TensorFlow | None,
    tolerance: Tolerance,
) -> Comparison:
    if len(feeds) < len(graph.inputs):
        raise InvalidInput("Saved outputs need the inputs that they came from; give them all with -i")
    results = _run(graph, feeds, reference).results
    pairs = pair(list(saved), list(results), "outputs", partly=True)
    comparison = Comparison([difference(ours, saved[key], results[ours], tolerance) for key, ours in pairs.items()])
    if not comparison.ok:
        _note_noise(graph)
    return comparison


def _note_noise(graph: Graph) -> None:
    if nodes := random_nodes(graph):
        _log.info(
            "The model draws random numbers, first at %s node %r, which alone may explain the difference",
            nodes[0].op_type,
            nodes[0].name or nodes[0].outputs[0].name,
        )
