"""Reads SameDiff graphs from their FlatBuffers, without a JVM.

`file` makes nodes of a graph, and `frames` gathers its loops and branches. `driver` runs the nodes through `rules/`.
"""

import dataclasses
from collections import Counter
from pathlib import Path

from graphport.importer.samediff import file, frames
from graphport.importer.samediff.driver import RULES, SameDiffDriver
from graphport.importer.selection import Selection
from graphport.importer.summary import Summary, summarize_program, with_imported_ports
from graphport.ir import Graph
from graphport.ir.rules import load_rules

__all__ = ["read", "summarize", "supported_ops"]


def read(path: Path, format: str, selection: Selection) -> Graph:
    load_rules(f"{__name__}.rules")
    program = frames.structured(file.program(path, selection))
    if selection.outputs is None:  # naming them drops the labels, which only a loss reads
        selection = dataclasses.replace(selection, outputs=list(program.outputs))
    return SameDiffDriver().read(program, selection)


def summarize(path: Path, format: str, selection: Selection) -> Summary:
    flat = file.program(path, selection)
    ops = Counter(node.op for node in flat.nodes if not node.op.startswith("_"))
    summary = dataclasses.replace(summarize_program(frames.structured(flat)), ops=ops)
    return with_imported_ports(summary, lambda: read(path, format, selection))


def supported_ops() -> list[str]:
    """The ops that can be imported, sorted."""
    load_rules(f"{__name__}.rules")
    return sorted(op for op in RULES if not op.startswith("_"))
