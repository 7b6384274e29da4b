"""Reads GraphDefs, SavedModels and checkpoints, without TensorFlow.

`files` and `source` open a model. `library`, `frames` and `inlining` turn its graph into the plain functions of
`program`. `reader` picks the part to import, and `driver` runs it through `rules/`, `branches` and `loops`.
"""

import itertools
import re
from dataclasses import replace
from pathlib import Path

from graphport.errors import InvalidInput
from graphport.importer.selection import Selection
from graphport.importer.summary import Summary
from graphport.importer.tensorflow import branches, custom_gradient, loops  # noqa: F401  (they enter their rules)
from graphport.importer.tensorflow.files import open_source
from graphport.importer.tensorflow.frames import FRAME_OPS
from graphport.importer.tensorflow.program import CALLS, CASES, CHECKS, IDENTITIES, IFS, WHILES
from graphport.importer.tensorflow.reader import Reader
from graphport.importer.tensorflow.records import announce_features
from graphport.importer.tensorflow.registry import rule_names
from graphport.importer.tensorflow.rules import checks  # noqa: F401  (it enters the rule for Assert)
from graphport.importer.tensorflow.source import Source
from graphport.importer.tensorflow.summary import summarize_source
from graphport.ir import Graph
from graphport.passes.extract import extract

__all__ = ["read", "summarize", "supported_ops"]


def read(path: Path, format: str, selection: Selection) -> Graph:
    """`format` is "graphdef", "savedmodel" or "checkpoint"."""
    source = open_source(path, format, selection.tag)
    try:
        reader = Reader(source, selection)
    except InvalidInput:
        graph = _read_by_feature_names(source, selection)
        if graph is None:
            raise
    else:
        graph = reader.read()
    announce_features(graph)
    return graph


def _read_by_feature_names(source: Source, selection: Selection) -> Graph | None:
    """--inputs and --shape may name the features of records, which are no tensors of the file."""
    functions = [function.node_def for function in source.library.definitions.values()]
    nodes = itertools.chain(source.library.nodes.values(), *functions)
    if not any(re.fullmatch(r"Parse\w*Example(V2)?", node.op) for node in nodes):
        return None
    graph = Reader(source, replace(selection, inputs=None, shapes={})).read()
    inputs = {value.name for value in graph.model.graph.inputs}
    if not inputs.issuperset([*(selection.inputs or ()), *selection.shapes]):
        return None
    extract(graph, selection.inputs, None, selection.shapes)
    return graph


def summarize(path: Path, format: str, selection: Selection | None = None) -> Summary:
    selection = selection or Selection()
    return summarize_source(open_source(path, format, selection.tag), selection)


def supported_ops() -> list[str]:
    """The TensorFlow ops that can be imported, sorted."""
    return sorted(rule_names() | FRAME_OPS | CALLS | IFS | CASES | CHECKS | WHILES | IDENTITIES)
