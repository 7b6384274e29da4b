"""Imports point one way, as docs/architecture.md says."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

from graphport.formats import FORMATS

PACKAGE = Path(__file__).parents[1] / "graphport"

# A module may import from its own package and from earlier layers, but not from a neighbor in its layer.
LAYERS = [
    {"errors", "progress", "startup"},
    {"sources", "cores", "interrupts"},
    {"ir", "formats", "atomic", "headroom"},
    {"maths", "measures"},
    {"schemas", "backend", "arrays"},
    {"passes", "datasets", "destinations"},
    {"autodiff", "importer"},
    {"exporter", "runtime"},
    {"training", "diagnostics", "ops"},
    {"compression"},
    {""},  # the package itself, which gathers the public names
    {"cli"},
    {"__main__"},
]
RANKS = {name: rank for rank, layer in enumerate(LAYERS) for name in layer}


def module_name(path):
    parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in PACKAGE.rglob("*.py")}


def mentioned(source, package):
    """Every dotted name that a module imports: inside functions, for annotations alone, or through importlib."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(
            ("import_module", "__import__", "load_rules")
        ):
            yield from (argument.value for argument in node.args[:1] if isinstance(argument, ast.Constant))


def imported_by(source, package):
    names = {name if name in MODULES else name.rpartition(".")[0] for name in mentioned(source, package)}
    return names & MODULES.keys()


def imports_of(name):
    path = MODULES[name]
    return imported_by(path.read_text("utf-8"), module_name(path.parent / "__init__.py")) - {name}


IMPORTS = {name: imports_of(name) for name in MODULES}
EDGES = [(name, target) for name, targets in IMPORTS.items() for target in targets]


def top_level(name):
    return [*name.split("."), ""][1]


def points_up(source, target):
    return top_level(source) != top_level(target) and RANKS[top_level(target)] >= RANKS[top_level(source)]


def formats_of(name):
    """The formats whose reader or writer a module is part of."""
    homes = {row.name: [f"graphport.{home}." for home in (row.reader, row.writer) if home] for row in FORMATS.values()}
    return {format for format, prefixes in homes.items() if f"{name}.".startswith(tuple(prefixes))}


def crosses_formats(source, target):
    ours = formats_of(source)
    theirs = formats_of(target)
    allowed = ours.union(*(FORMATS[format].wraps for format in ours))
    return bool(ours and theirs) and theirs.isdisjoint(allowed)


def test_imports_point_to_earlier_layers():
    assert [edge for edge in EDGES if points_up(*edge)] == []


def test_formats_never_import_each_other():
    assert [edge for edge in EDGES if crosses_formats(*edge)] == []


def test_no_modules_import_each_other():
    order = list(graphlib.TopologicalSorter(IMPORTS).static_order())
    assert order.index("graphport.ir.tensor") < order.index("graphport.cli")


def test_no_file_outgrows_one_job():
    assert [name for name, path in MODULES.items() if len(path.read_text("utf-8").splitlines()) > 500] == []


@pytest.mark.parametrize(
    "statement",
    [
        "import graphport.runtime.session",
        "from graphport.runtime import session",
        "from ..runtime.session import Session",
        "if TYPE_CHECKING:\n    from graphport.runtime.session import Session",
        "def late():\n    importlib.import_module('graphport.runtime.session')",
    ],
)
def test_every_form_of_import_is_seen(statement):
    (target,) = imported_by(statement, "graphport.passes")
    assert points_up("graphport.passes.lower", target)


def test_a_crossing_between_formats_is_seen():
    assert crosses_formats("graphport.importer.tensorflow.reader", "graphport.importer.onnx.files")
    assert crosses_formats("graphport.exporter.onnx", "graphport.exporter.tensorflow")
    assert not crosses_formats("graphport.importer.tensorflow.reader", "graphport.importer.driver")
