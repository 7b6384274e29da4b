"""Writes the pages of the manual that come from the code: docs/commands.md and docs/ops.md."""

import inspect
import textwrap
from collections.abc import Iterable
from pathlib import Path

import click

from graphport.cli import cli
from graphport.diagnostics import text
from graphport.diagnostics.catalog import catalog

NOTICE = "<!-- Written by tools/make_docs.py. -->"

COMMANDS = """\
# Commands

Results go to stdout; errors, notes and progress go to stderr. The exit status is 0 when the job is done, 1 when the
model or data is at fault or `validate` or `compare` found something, and 2 for wrong usage.

For shell completion, add this to `~/.bashrc`, or the same with `zsh_source` to `~/.zshrc`:

<!-- not run: it configures a shell -->
```sh
eval "$(_GRAPHPORT_COMPLETE=bash_source graphport)"
```"""

# Options that several commands share are listed once, under these headings.
SHARED = {
    "Reading a model": ("--inputs", "--outputs", "--shape", "--signature", "--tag", "--from"),
    "Reading data": ("--normalize", "--image-size", "--tokenizer", "--columns"),
}

OPS = """\
# Ops

`graphport ops` prints these lists. A TensorFlow.js model has TensorFlow's ops or Keras's layers, and TFLite's Flex
operators are TensorFlow's. An op that is listed may still be refused for a type or an attribute that the target cannot
compute exactly; the error then says which.

## graphport's own ops

None has an ONNX name. [Backprop ops](backprop-ops.md) have no TensorFlow name either."""


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    def line(cells: list[str]) -> str:
        escaped = [cell.replace("|", "\\|").replace("<", "&lt;") for cell in cells]
        return f"| {' | '.join(escaped)} |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])


def options_of(command: click.Command) -> dict[str, list[str]]:
    """Each option's row, by its first name."""
    rows = {}
    for parameter in command.params:
        record = parameter.get_help_record(click.Context(command))
        if isinstance(parameter, click.Option) and record is not None:
            usage, about = record
            rows[parameter.opts[0]] = [f"`{usage}`", " ".join(about.split())]
    return rows


def shared_section(heading: str, names: tuple[str, ...]) -> list[str]:
    takers = [command for command in cli.commands.values() if names[0] in options_of(command)]
    listed = ", ".join(f"`{command.name}`" for command in takers)
    rows = options_of(takers[0])
    return [f"## {heading}", f"For {listed}.", table(["Option", "Effect"], [rows[name] for name in names])]


def command_section(command: click.Command) -> list[str]:
    _, *arguments = command.collect_usage_pieces(click.Context(command))
    shared = {name for names in SHARED.values() for name in names}
    rows = [row for name, row in options_of(command).items() if name not in shared]
    heading = " ".join(["## graphport", str(command.name), *arguments])
    return [heading, inspect.cleandoc(command.help or ""), table(["Option", "Effect"], rows)]


def commands_page() -> str:
    parts = [NOTICE, COMMANDS]
    for heading, names in SHARED.items():
        parts += shared_section(heading, names)
    for command in cli.commands.values():
        parts += command_section(command)
    return "\n\n".join(parts) + "\n"


def ops_page() -> str:
    found = catalog()
    rows = [[f"`{op['name']}`", op["summary"], op["tensorflow"] or "", text.on_export(op)] for op in found["own"]]
    parts = [NOTICE, OPS, table(["Op", "Computes", "TensorFlow name", "On export"], rows)]
    for key, heading in text.OP_LISTS.items():
        parts += [f"## {heading} ({len(found[key])})", textwrap.fill(", ".join(found[key]), 120)]
    return "\n\n".join(parts) + "\n"


PAGES = {"commands.md": commands_page, "ops.md": ops_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (Path(__file__).parents[1] / "docs" / name).write_text(page(), "utf-8")
