"""One self-contained HTML page about a model, with a searchable picture of its graph."""

from __future__ import annotations

import json
import statistics
from collections import defaultdict
from collections.abc import Sequence
from importlib import resources

from graphport.diagnostics import text
from graphport.importer.summary import NodeSummary, Summary
from graphport.ir import dims

_LITERALS = ("Const", "Constant")


def page(title: str, summary: Summary) -> str:
    """The model's names reach the page only as JSON, which its script puts into text nodes."""
    nodes = [node for node in summary.nodes if node.op not in _LITERALS]
    index = {node.name: position for position, node in enumerate(nodes)}
    sources = [_sources(node, position, index) for position, node in enumerate(nodes)]
    entries = []
    for node, inputs, (row, column) in zip(nodes, sources, _layout(sources)):
        shape = "" if node.shape is None else dims.show(node.shape)
        entries.append([node.name, node.op, shape, node.parent, inputs, row, column])
    data = {"title": title, "summary": text.summary(summary), "nodes": entries}
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    return template.replace('"MODEL"', json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"))


def _sources(node: NodeSummary, position: int, index: dict[str, int]) -> list[int]:
    return [index[name] for name in dict.fromkeys(node.inputs) if index.get(name, position) < position]


def _layout(sources: Sequence[Sequence[int]]) -> list[tuple[int, int]]:
    """A row and a column for each node: below all that it reads, and as nearly under them as there is room for."""
    rows: list[int] = []
    readers = defaultdict(list)
    for node, inputs in enumerate(sources):
        rows.append(max((rows[source] + 1 for source in inputs), default=0))
        for source in inputs:
            readers[source].append(node)
    for node in reversed(range(len(rows))):  # weights and their preparation sink to where they are used
        rows[node] = min((rows[reader] - 1 for reader in readers[node]), default=rows[node])

    by_row = defaultdict(list)
    columns = [0] * len(rows)
    for node, row in enumerate(rows):
        by_row[row].append(node)
    for row in sorted(by_row):
        wishes = {}  # the column that each node would take if it were free
        for node in by_row[row]:
            if sources[node]:
                wishes[node] = statistics.median_low(columns[source] for source in sources[node])
        free = 0
        for node in sorted(by_row[row], key=lambda node: wishes.get(node, len(rows))):
            columns[node] = max(free, min(wishes.get(node, 0), len(by_row[row]) - 1))
            free = columns[node] + 1
    return list(zip(rows, columns))
