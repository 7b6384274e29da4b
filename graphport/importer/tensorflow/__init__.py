"""Reads GraphDefs, SavedModels and checkpoints, without TensorFlow.

`files` and `source` open a model. `library`, `frames` and `inlining` turn its graph into the plain functions of
`program`. `reader` picks the part to import, and `driver` runs it through `rules/`, `branches` and `loops`.
"""

from pathlib import Path

from graphport.importer.selection import Selection
from graphport.importer.summary import Summary
from graphport.importer.tensorflow import branches, custom_gradient, loops  # noqa: F401  (they enter their rules)
from graphport.importer.tensorflow.files import open_source
from graphport.importer.tensorflow.frames import FRAME_OPS
from graphport.importer.tensorflow.program import CALLS, CASES, CHECKS, IDENTITIES, IFS, WHILES
from graphport.importer.tensorflow.reader import Reader
from graphport.importer.tensorflow.registry import rule_names
from graphport.importer.tensorflow.rules import checks  # noqa: F401  (it enters the rule for Assert)
from graphport.importer.tensorflow.summary import summarize_source
from graphport.ir import Graph

__all__ = ["read", "summarize", "supported_ops"]


def read(path: Path, format: str, selection: Selection) -> Graph:
    """`format` is "graphdef", "savedmodel" or "checkpoint"."""
    return Reader(open_source(path, format, selection.tag), selection).read()


def summarize(path: Path, format: str, selection: Selection | None = None) -> Summary:
    selection = selection or Selection()
    return summarize_source(open_source(path, format, selection.tag), selection)


def supported_ops() -> list[str]:
    """The TensorFlow ops that can be imported, sorted."""
    return sorted(rule_names() | FRAME_OPS | CALLS | IFS | CASES | CHECKS | WHILES | IDENTITIES)
