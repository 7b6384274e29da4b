"""Makes a model smaller and faster at the price of some error, which is measured.

A `Method` measures a model once, and then builds it with any of its parts left in float32. This module decides which.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from numpy.typing import ArrayLike

from graphport.compression import examples
from graphport.compression.dynamic import Dynamic
from graphport.compression.float16 import Float16
from graphport.compression.int4 import Int4
from graphport.compression.method import Method
from graphport.compression.static import Static
from graphport.compression.trial import Trial
from graphport.diagnostics.text import size
from graphport.errors import InvalidInput, Unsupported, naming_file
from graphport.ir import Graph, values
from graphport.ir.graph import require_graph
from graphport.ir.metadata import COMPRESSION
from graphport.passes.dequantize import quantized_advice
from graphport.passes.pipelines import for_compression
from graphport.runtime.session import Session

METHODS: dict[str, type[Method]] = {"dynamic": Dynamic, "static": Static, "int4": Int4, "float16": Float16}


@dataclass(frozen=True)
class Report:
    bytes_before: int  # of weights and constants
    bytes_after: int
    errors: dict[str, float]  # by output
    data: str  # on which they were measured
    parts: int
    exact_parts: int

    def __str__(self) -> str:
        kept = f", with {self.exact_parts} of {self.parts} layers left in float32" if self.exact_parts else ""
        worst = sorted(self.errors.items(), key=lambda entry: -entry[1])[:3]
        errors = ", ".join(f"{error:.2g} in {name!r}" for name, error in worst)
        return (
            f"Size of the weights: {size(self.bytes_before)} before, {size(self.bytes_after)} after{kept}\n"
            f"Error (relative RMS) on {self.data}: {errors}"
        )


def quantize(
    graph: Graph, mode: str, calibration: Mapping[str, ArrayLike] | None = None, max_error: float | None = None
) -> Graph:
    """A smaller model. `mode` is "dynamic", "static", "int4" or "float16"; the sizes and the error are logged.

    `calibration` has an array for each input, with the examples along its first axis; "static" needs it. To stay under
    `max_error`, as many layers are left in float32 as it takes.
    """
    smaller, report = compress(graph, mode, calibration, max_error)
    logging.getLogger("graphport").info("%s", report)
    return smaller


def compress(
    graph: Graph, mode: str, calibration: Mapping[str, ArrayLike] | None, max_error: float | None
) -> tuple[Graph, Report]:
    """As `quantize`, with what was measured."""
    require_graph(graph)
    if mode not in METHODS:
        raise InvalidInput(f"The mode must be one of {', '.join(map(repr, METHODS))}, not {mode!r}")
    if mode == "static" and calibration is None:
        raise InvalidInput("Static quantization takes its ranges from examples; give them with --calibration")
    if max_error is not None and not 0 < max_error < math.inf:
        raise InvalidInput(f"The largest error must be a positive number, not {max_error}")

    with naming_file(graph.source):
        original = graph.copy()
        for_compression(original)
        with _advising_real_data() if calibration is None else contextlib.nullcontext():
            data = examples.made_up(original) if calibration is None else examples.from_arrays(original, calibration)
            trial = Trial(original, data.testing)
        method = METHODS[mode](original, data)
        if not method.parts:
            advice = quantized_advice(original)
            raise Unsupported(f"The model has no float32 weights that are large enough for {mode} compression{advice}")
        exact = method.exact_by_default()
        if max_error is not None:
            exact = _enough_to_stay_under(max_error, method, exact, trial)
        smaller = method.build(exact)
        errors = trial.errors(Session(smaller, engine="onnxruntime"))
    smaller.model.graph.meta[COMPRESSION] = mode
    report = Report(_bytes(graph), _bytes(smaller), errors, data.description, len(method.parts), len(exact))
    return smaller.free_when_dropped(), report


def _enough_to_stay_under(max_error: float, method: Method, exact: list[str], held_out: Trial) -> list[str]:
    """The parts to leave in float32: `exact`, and the fewest of the most harmful others."""
    trials = [held_out, Trial(method.graph, method.examples.fitting)]

    @functools.cache
    def error_with(count: int) -> float:
        session = Session(method.build(with_more(count)), engine="onnxruntime")
        error = 0.0
        for trial in trials:
            error = max(error, *trial.errors(session).values())
            if error > max_error:
                break
        return error

    def with_more(count: int) -> list[str]:
        return exact + [name for name in method.ranked() if name not in exact][:count] if count else exact

    if error_with(0) <= max_error:
        return exact
    others = len(method.parts) - len(exact)
    count = bisect.bisect_left(range(others), True, key=lambda count: error_with(count) <= max_error)
    if count == others:
        raise Unsupported(
            f"No compression stays under an error of {max_error:g}: with only the least harmful layer compressed, "
            f"it is {error_with(others - 1):.2g} on {method.examples.description}"
        )
    return with_more(count)


@contextlib.contextmanager
def _advising_real_data() -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        cause = error.problems[0]
        message = f"Measuring the error takes data, and random inputs will not do; give --calibration. {cause.message}"
        raise InvalidInput(message, op=cause.op, node=cause.node) from None


def _bytes(graph: Graph) -> int:
    tensors = []
    for body in values.graphs_of(graph.model):
        tensors += [value.const_value for value in body.initializers.values()]
        tensors += [node.attributes.get_tensor("value") for node in body if node.op_type == "Constant"]
    return sum(tensor.nbytes for tensor in tensors if tensor is not None and not tensor.dtype.is_string())
