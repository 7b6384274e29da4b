"""The names of a classifier's classes, which it carries in its metadata as a JSON list."""

from __future__ import annotations

import json

from graphport.ir import Graph

_KEY = "labels"


def labels_of(graph: Graph) -> list[str] | None:
    try:
        labels = json.loads(graph.model.metadata_props.get(_KEY, "null"))
    except (ValueError, RecursionError):  # another tool's use of the key
        return None
    return labels if isinstance(labels, list) and all(isinstance(label, str) for label in labels) else None


def set_labels(graph: Graph, labels: list[str] | None) -> None:
    if labels is not None:
        graph.model.metadata_props[_KEY] = json.dumps(labels, ensure_ascii=False)
    elif labels_of(graph) is not None:
        del graph.model.metadata_props[_KEY]
