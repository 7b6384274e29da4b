"""`compare`: whether two models give the same outputs and, if not, where they first differ."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from graphport import arrays
from graphport.diagnostics.difference import Difference, difference
from graphport.diagnostics.divergence import Divergence, first_divergence, traced
from graphport.diagnostics.samples import fill_in, owning_up
from graphport.errors import InvalidInput, Unsupported, naming_file
from graphport.importer import Source, identify, load
from graphport.ir import Array, Graph, values
from graphport.runtime.feeds import Feeds
from graphport.runtime.session import Session

RTOL = 1e-3
ATOL = 1e-4


@dataclass(frozen=True)
class Comparison:
    outputs: list[Difference]
    first_divergence: Divergence | None = None

    @property
    def ok(self) -> bool:
        return all(output.ok for output in self.outputs)

    def __bool__(self) -> bool:
        return self.ok


def compare(
    model: Source | Graph,
    other: Source | Graph | Mapping[str, Array],
    feeds: Mapping[str, Array] | None = None,
    *,
    rtol: float = RTOL,
    atol: float = ATOL,
    seed: int = 0,
    reference: Any = None,
) -> Comparison:
    """Compare a model with another, of any format, or with saved outputs. Inputs not in `feeds` are random.

    Inputs and outputs are paired by name, and those that remain by position. `reference` runs in place of `model`.
    """
    first = _seeded(model, seed)
    feeds = feeds or {}
    if isinstance(other, Mapping):
        return _against_saved(first, other, feeds, reference, rtol, atol)

    second = _seeded(other, seed)
    fed = [str(v.name) for v in first.model.graph.inputs if not v.is_initializer() or v.name in feeds]
    inputs = _pair([port.name for port in second.inputs], fed, "inputs", partly=True)
    with naming_file(first.source):
        filled = fill_in(first, feeds, seed, {inputs[port.name]: port for port in second.inputs})
    with owning_up(feeds, filled):
        given, results = _run(first, filled, reference)
    names = list(results)
    extra = {port.name for port in first.outputs} - set(names)
    outputs = _pair(names, [port.name for port in second.outputs if port.name not in extra], "outputs", partly=False)
    with owning_up(feeds, filled):
        passed, answers = _run(second, {theirs: given[ours] for theirs, ours in inputs.items()}, None)
    differences = [difference(ours, results[ours], answers[theirs], rtol, atol) for ours, theirs in outputs.items()]
    failed = [found for found in differences if not found.ok]
    if not failed:
        return Comparison(differences)

    _note_noise(second)
    expected = dict(results)
    with contextlib.suppress(Unsupported):  # TensorFlow cannot lay open every model, such as one with tables
        expected |= traced(first, given, None)[1] if reference is None else reference.trace(given, names)
    expected |= {
        outputs[found.name]: results[found.name] for found in failed if isinstance(results[found.name], np.ndarray)
    }
    # A fault may be fainter where it arises than at the outputs, but rounding must not count as one.
    tolerance = float(np.clip(max(found.max_rel or 1 for found in failed) / 30, 3e-5, 1e-3))
    graph, actual = traced(second, passed, None)
    expected = {name: array for name, array in expected.items() if isinstance(array, np.ndarray)}
    return Comparison(
        differences, first_divergence(expected, graph, actual, [outputs[d.name] for d in failed], tolerance)
    )


def _run(graph: Graph, feeds: Mapping[str, Array], reference: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The feeds as the model takes them, and its results."""
    with naming_file(graph.source):
        given = Feeds(graph).conform(feeds)
        names = [port.name for port in graph.outputs]
        return given, Session(graph).run(given) if reference is None else reference.run(given, names)


def _against_saved(
    graph: Graph, saved: Mapping[str, Array], feeds: Mapping[str, Array], reference: Any, rtol: float, atol: float
) -> Comparison:
    if len(feeds) < len(graph.inputs):
        raise InvalidInput("Saved outputs need the inputs that they came from; give them all with -i")
    results = _run(graph, feeds, reference)[1]
    pairs = _pair(list(saved), list(results), "outputs", partly=True)
    comparison = Comparison([difference(ours, saved[key], results[ours], rtol, atol) for key, ours in pairs.items()])
    if not comparison.ok:
        _note_noise(graph)
    return comparison


def is_data(path: Path) -> bool:
    return path.suffix.lower() in (".npz", ".npy")


def counterpart(path: Path, part: Mapping[str, Any]) -> Graph | dict[str, Array]:
    """What to compare against: saved outputs, or a model, cut like the first as far as it has the same names."""
    if is_data(path):
        return arrays.loaded(
            arrays.in_file(path) if path.suffix.lower() == ".npz" else {path.stem: arrays.Stored(path)}
        )
    keys = ["inputs", "outputs", "shapes", *(["signature", "tag"] if identify(path) == "savedmodel" else [])]
    with contextlib.suppress(InvalidInput):  # it may have been converted from that very part, under other names
        return load(path, **{key: part[key] for key in keys})
    return load(path)


def _seeded(model: Source | Graph, seed: int) -> Graph:
    """The model with a seed on each random node that lacks one, by its place, so that two models draw alike."""
    graph = model if isinstance(model, Graph) else load(model)
    graph = graph.copy() if _drawing(graph) else graph
    for place, node in enumerate(_drawing(graph)):
        number = (seed * 1000 + place) % 2**24  # which a float32 holds
        attribute = ir.AttrInt64("seed", number) if node.op_type == "Dropout" else ir.AttrFloat32("seed", float(number))
        node.attributes.setdefault("seed", attribute)
    return graph


def _drawing(graph: Graph) -> list[ir.Node]:
    return [node for node in graph.nodes() if node.op_type in (*values.RANDOM, "Dropout") and values.is_random(node)]


def _note_noise(graph: Graph) -> None:
    if nodes := _drawing(graph):
        logging.getLogger("graphport").info(
            "The model draws random numbers, first at %s node %r, which alone may explain the difference",
            nodes[0].op_type,
            nodes[0].name or nodes[0].outputs[0].name,
        )


def _pair(wanted: Sequence[str], offered: Sequence[str], kind: str, *, partly: bool) -> dict[str, str]:
    """Map each wanted name to an offered one. With `partly`, offered names may be left over."""
    plain = {name.removesuffix(":0"): name for name in offered} | {name: name for name in offered}
    pairs = {name: found for name in wanted if (found := plain.get(name) or plain.get(name.removesuffix(":0")))}
    unpaired = [name for name in wanted if name not in pairs]
    spare = [name for name in offered if name not in pairs.values()]
    if (len(unpaired) != len(spare) and (unpaired or not partly)) or (kind == "outputs" and not wanted):
        raise InvalidInput(f"The {kind} do not pair up: {list(wanted)} and {list(offered)}; --{kind} picks among them")
    pairs |= zip(unpaired, spare)
    return {name: pairs[name] for name in wanted}
