"""The names of a classifier's classes, which it carries in its metadata as a JSON list."""

from __future__ import annotations

import json

from graphport.ir import Graph
from graphport.ir.metadata import LABELS


def labels_of(graph: Graph) -> list[str] | None:
    try:
        labels = json.loads(graph.model.metadata_props.get(LABELS, "null"))
    except (ValueError, RecursionError):  # another tool's use of the key
        return None
    return labels if isinstance(labels, list) and all(isinstance(label, str) for label in labels) else None


def set_labels(graph: Graph, labels: list[str] | None) -> None:
    if labels is not None:
        graph.model.metadata_props[LABELS] = json.dumps(labels, ensure_ascii=False)
    elif labels_of(graph) is not None:
        del graph.model.metadata_props[LABELS]
