"""Finds the examples in Markdown, and runs them."""

import re
import shlex
import shutil
from dataclasses import dataclass

import pytest

from tests.manual import stand_ins
from tests.paths import EXAMPLES, ROOT

MANUAL = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]

_BLOCK = re.compile(r"^(?:<!-- not run: ([^\n]+) -->\n)?```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
_FRAMEWORKS = ("tensorflow", "ai_edge_litert")


@dataclass(frozen=True)
class Block:
    excuse: str  # from a line `<!-- not run: WHY -->` above the block
    language: str
    code: str

    @property
    def runs(self):
        return self.language in ("sh", "python") and not self.excuse


def blocks(markdown):
    return [Block(*found) for found in _BLOCK.findall(markdown)]


def examples(markdown):
    return [block for block in blocks(markdown) if block.runs]


def run_examples(markdown, run):
    """In order, in the current folder. Returns the names that the Python blocks defined."""
    shutil.copytree(EXAMPLES, "examples")
    names = {}
    for block in examples(markdown):
        stand_ins.provide(block.code)
        if block.language == "python":
            _run_python(block.code, names)
        else:
            _run_commands(block.code, run)
    return names


def _run_python(code, names):
    for framework in _FRAMEWORKS:
        if re.search(rf"^(import|from) {framework}\b", code, re.MULTILINE):
            pytest.importorskip(framework)
    exec(compile(code, "<example>", "exec"), names)


def _run_commands(code, run):
    """A command whose comment says "status 1" must fail."""
    for line in filter(None, code.splitlines()):
        program, *arguments = shlex.split(line, comments=True)
        assert program == "graphport", f"mark this block with <!-- not run: WHY -->: {line}"
        run(*arguments, status=int("status 1" in line))
