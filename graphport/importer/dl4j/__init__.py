"""Reads the zip files that Deeplearning4j's ModelSerializer writes, without a JVM.

`config` turns the JSON of any version into one form, and `network` makes nodes of that. `parameters` lists what each
layer takes from the coefficients, which `streams` decodes. `inputs` works out what the network is fed, and `normalizer`
how that is scaled. `driver` runs the nodes through `rules/`.
"""

from pathlib import Path

from graphport.importer.archive import Archive
from graphport.importer.dl4j import config, network
from graphport.importer.dl4j.driver import RULES, DL4JDriver
from graphport.importer.program import Program
from graphport.importer.selection import Selection
from graphport.importer.summary import Summary, summarize_program, with_imported_ports
from graphport.ir import Graph
from graphport.ir.rules import load_rules

__all__ = ["read", "summarize", "supported_ops"]

_STEPS = {"Dropout", "Normalize", "Revert"}  # nodes of our own making, which are not layers


def read(path: Path, format: str, selection: Selection) -> Graph:
    return DL4JDriver().read(_program(path, selection), selection)


def summarize(path: Path, format: str, selection: Selection) -> Summary:
    program = _program(path, selection)
    return with_imported_ports(summarize_program(program), lambda: DL4JDriver().read(program, selection))


def supported_ops() -> list[str]:
    """The layers, vertices and preprocessors that can be imported, sorted."""
    load_rules(f"{__name__}.rules")
    return sorted(set(RULES) - _STEPS)


def _program(path: Path, selection: Selection) -> Program:
    load_rules(f"{__name__}.rules")
    with Archive(path) as archive, config.naming_malformed():
        return network.program(config.parse(archive.read(config.ENTRY)), archive, selection.shapes)
