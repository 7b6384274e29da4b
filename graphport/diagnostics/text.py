"""Results as text for people, and as JSON for programs."""

from __future__ import annotations

import dataclasses
import json
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from graphport.ir import Port, values

if TYPE_CHECKING:
    from graphport.diagnostics.bench import Measurement
    from graphport.diagnostics.compare import Comparison
    from graphport.diagnostics.profile import Timing
    from graphport.diagnostics.validate import Report
    from graphport.importer.summary import Summary

OP_LISTS = {
    "tensorflow_import": "TensorFlow ops that are imported",
    "keras_import": "Keras layers, ops and functions that are imported",
    "tflite_import": "TFLite operators that are imported",
    "dl4j_import": "Deeplearning4j layers, vertices and preprocessors that are imported",
    "samediff_import": "SameDiff ops that are imported",
    "tensorflow_export": "ONNX ops that are exported to TensorFlow",
    "tflite_export": "ONNX ops that are exported to TFLite",
    "differentiable": "ONNX ops that gradients pass through",
}

_SLOWEST = 10
_UNITS = ("B", "kB", "MB", "GB", "TB")


def as_json(result: object, **more: object) -> str:
    """A dataclass's fields, with `ok` if it has that."""

    def plain(item: Any) -> Any:
        if isinstance(item, np.dtype):
            return values.dtype_name(item)
        fields = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
        return {"ok": item.ok, **fields} if hasattr(item, "ok") else fields

    fields = result if isinstance(result, dict) else plain(result)
    return json.dumps(fields | more, default=plain, indent=2)


def summary_json(model: Summary) -> str:
    signatures = {key: {"inputs": inputs, "outputs": outputs} for key, (inputs, outputs) in model.signatures.items()}
    return as_json(model, signatures=signatures, nodes=model.ops.total(), ops=dict(model.ops.most_common()))


def summary(model: Summary) -> str:
    facts = {
        "format": f"{model.format}, {size(model.file_bytes)}",
        "producer": model.producer,
        "opsets": ", ".join(f"{domain} {version}" for domain, version in model.opsets.items()),
        "tags": ", ".join(model.tags),
        "parameters": f"{model.parameters:,} ({size(model.parameter_bytes)})",
        **{key: textwrap.shorten(value, 80) for key, value in model.metadata.items()},
    }
    sections = [table((f"{key}:", value) for key, value in facts.items() if value)]
    sections += [_section("Inputs", map(str, model.inputs)), _section("Outputs", map(str, model.outputs))]
    for key, (inputs, outputs) in model.signatures.items():
        ports = [f"in   {port}" for port in inputs] + [f"out  {port}" for port in outputs]
        sections.append(_section(f"Signature {key}", ports))
    counts = table((op, f"{count:,}") for op, count in model.ops.most_common())
    return "\n\n".join([*sections, _section(f"Ops ({model.ops.total():,} nodes)", counts.splitlines())])


def report(found: Report, subject: str) -> str:
    """Problems that differ only in their node are told once."""
    if found.ok:
        return f"{subject}: OK"
    nodes: dict[tuple[str, str, str | None], list[str]] = {}
    for problem in found.problems:
        names = nodes.setdefault((problem.code, problem.message, problem.op), [])
        if problem.node is not None:
            names.append(repr(problem.node))
    noun = "problems" if len(found.problems) > 1 else "problem"
    lines = [f"{subject}: {len(found.problems)} {noun}"]
    for (code, message, op), names in nodes.items():
        lines.append(f"{code}: {message}")
        if names:
            noun = "nodes" if len(names) > 1 else "node"
            lines.append(f"  at {op} {noun} {', '.join(names)}")
    return "\n".join(lines)


def comparison(found: Comparison) -> str:
    lines = [table(("ok" if output.ok else "DIFFERS", output.name, str(output)) for output in found.outputs)]
    for output in found.outputs:
        if output.differing and output.closeness():
            lines.append(f"{output.name}: {output.closeness()}")
    if found.layers:
        rows = [(f"{layer.before:.3g} → {layer.after:.3g}", layer.op, layer.node) for layer in found.layers]
        lines.append("\n" + _section("Layers that add the most RMS error", table(rows).splitlines()))
    first = found.first_divergence
    if first and first.difference is not None and first.difference.ok:
        lines.append("\nNo node stands out: the errors are as small as rounding leaves. A larger --atol accepts them.")
    elif first:
        lines.append(
            f"\nFirst divergence: node {first.node!r} ({first.op}) of the second model, output {first.tensor!r}"
        )
        if first.difference is not None:
            lines.append(f"  against {first.counterpart!r} of the first: {first.difference}")
        lines += [f"  its weight {name!r} differs too" for name in first.weights]
    return "\n".join(lines)


def outputs(results: Mapping[str, object]) -> str:
    blocks = []
    for name, result in results.items():
        if isinstance(result, np.ndarray):
            blocks.append(f"{Port(name, result.dtype, result.shape)}\n{np.array2string(result, 120, threshold=200)}")
        else:
            blocks.append(f"{name}\n{textwrap.shorten(repr(result), 2000)}")
    return "\n\n".join(blocks)


def timings(found: Sequence[Timing]) -> str:
    total = sum(timing.seconds for timing in found) or 1
    by_op = defaultdict[str, float](float)
    for timing in found:
        by_op[timing.op] += timing.seconds
    counts = Counter(timing.op for timing in found)

    def cost(seconds: float) -> tuple[str, str]:
        return f"{seconds * 1e3:9.3f} ms", f"{seconds / total:6.1%}"

    slowest_ops = sorted(by_op, key=by_op.__getitem__, reverse=True)
    ops = table((*cost(by_op[op]), op, f"× {counts[op]}") for op in slowest_ops)
    nodes = table((*cost(timing.seconds), timing.op, timing.node) for timing in found[:_SLOWEST])
    return f"Time by op\n{ops}\n\nSlowest nodes\n{nodes}"


def measurements(found: Sequence[Measurement]) -> str:
    rows: list[Sequence[str]] = [("model", "load", "first run", "p50", "p90", "p99", "peak memory", "inputs")]
    for each in found:
        times = map(duration, (each.load, each.first_run, each.p50, each.p90, each.p99))
        rows.append((each.model, *times, size(each.peak_bytes), textwrap.shorten(", ".join(each.inputs), 60)))
    return table(rows)


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.3g} ms"


def catalog(found: Mapping[str, Any]) -> str:
    rows = [("op", "ONNX name", "TensorFlow name", "on export")]
    rows += [(op["name"], op["onnx"] or "-", op["tensorflow"] or "-", on_export(op)) for op in found["own"]]
    sections = [_section("graphport's own ops", table(rows).splitlines())]
    for key, heading in OP_LISTS.items():
        sections.append(_section(f"{heading} ({len(found[key])})", textwrap.wrap(" ".join(found[key]), 116)))
    return "\n\n".join(sections)


def on_export(op: Mapping[str, Any]) -> str:
    if op["backprop"]:
        return "NoOpNameFound, or --lower"
    return "lowered" if op["lowers"] else "no ONNX form of its own"


def table(rows: Iterable[Sequence[str]]) -> str:
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def size(count: float) -> str:
    digits = len(f"{count:.0f}")
    power = min((digits - 1) // 3, len(_UNITS) - 1)
    decimals = 1 if power else 0
    return f"{count / 1000**power:.{decimals}f} {_UNITS[power]}"


def _section(heading: str, lines: Iterable[str]) -> str:
    return "\n  ".join([heading, *lines])
