"""Reads TFLite files, without TensorFlow or LiteRT.

`file` opens a model and decodes its tensors. `programs` turns its subgraphs into nodes, whose `attributes` come from
their options, and `entry` picks the one to import. `driver` runs them through `rules/`.
"""

import dataclasses
from collections import Counter
from pathlib import Path

from graphport.importer.selection import Selection
from graphport.importer.summary import Summary, summarize_program
from graphport.importer.tflite import entry
from graphport.importer.tflite.driver import RULES, TFLiteDriver
from graphport.importer.tflite.file import File
from graphport.importer.tflite.programs import NODELESS_OPS
from graphport.ir import Graph
from graphport.ir.rules import load_rules

__all__ = ["read", "summarize", "supported_ops"]


def read(path: Path, format: str, selection: Selection) -> Graph:
    load_rules(f"{__name__}.rules")
    program = entry.main_program(File(path), selection.signature)
    graph = TFLiteDriver().read(program, selection)
    entry.announce_state(program, graph)
    return graph


def summarize(path: Path, format: str, selection: Selection) -> Summary:
    load_rules(f"{__name__}.rules")
    file = File(path)
    model = file.model
    key = selection.signature
    if key is None and not entry.has_default(file):
        key = model.signature_defs[0].signature_key
    operators = [operator for subgraph in model.subgraphs for operator in subgraph.operators]
    return dataclasses.replace(
        summarize_program(entry.main_program(file, key)),
        ops=Counter(file.code(operator).name for operator in operators),
        signatures={signature.signature_key: entry.ports(file, signature) for signature in model.signature_defs},
        producer=model.description,
    )


def supported_ops() -> list[str]:
    """The builtin and custom operators that can be imported, sorted. Flex operators are TensorFlow's."""
    load_rules(f"{__name__}.rules")
    return sorted({op for op in RULES if not op.startswith("_")} | NODELESS_OPS)
