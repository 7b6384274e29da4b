"""Imports point one way, as docs/architecture.md says."""

import ast
import graphlib
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "graphport"

# A module may import from its own package and from earlier layers, but not from a neighbor in its layer.
LAYERS = [
    {"errors", "progress", "startup"},
    {"sources", "cores", "interrupts"},
    {"ir", "formats", "atomic"},
    {"maths"},
    {"schemas", "backend", "arrays", "destinations"},
    {"passes"},
    {"autodiff", "importer"},
    {"exporter", "runtime"},
    {"training", "diagnostics", "ops"},
    {"cli"},
    {"__main__"},
]
RANKS = {name: rank for rank, layer in enumerate(LAYERS) for name in layer}


def modules():
    paths = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    return {name.removesuffix(".__init__"): path for name, path in paths.items() if name != "__init__"}


def imported_by(path, known):
    """Those inside functions too, but not those for annotations alone."""
    statements = [s for s in ast.parse(path.read_text("utf-8")).body if not isinstance(s, ast.If)]
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("graphport"):
            for alias in node.names:
                member = f"{node.module}.{alias.name}".removeprefix("graphport.")
                yield member if member in known else member.rpartition(".")[0]


MODULES = modules()
IMPORTS = {name: set(filter(None, imported_by(path, MODULES))) for name, path in MODULES.items()}
EDGES = [(name.split("."), target.split(".")) for name, targets in IMPORTS.items() for target in targets]


def test_imports_point_to_earlier_layers():
    assert [(a, b) for a, b in EDGES if a[0] != b[0] and RANKS[b[0]] >= RANKS[a[0]]] == []


def test_formats_never_import_each_other():
    assert [(a, b) for a, b in EDGES if {*a[1:2], *b[1:2]} == {"onnx", "tensorflow"}] == []


def test_no_modules_import_each_other():
    order = list(graphlib.TopologicalSorter(IMPORTS).static_order())
    assert order.index("ir.tensor") < order.index("cli")


def test_no_file_outgrows_one_job():
    assert [name for name, path in MODULES.items() if len(path.read_text("utf-8").splitlines()) > 500] == []
