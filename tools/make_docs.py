"""Writes the pages of the manual that come from the code: docs/commands.md and docs/ops.md."""

import inspect
import textwrap
from pathlib import Path

import click

from graphport.cli import cli
from graphport.diagnostics import text
from graphport.diagnostics.catalog import catalog
from graphport.formats import FORMATS, Format

NOTICE = "<!-- Written by tools/make_docs.py. -->"

COMMANDS = """\
# Commands

Results go to stdout; errors, notes and progress go to stderr. The exit status is 0 when the job is done, 1 when the
model or data is at fault or `validate` or `compare` found something, and 2 for wrong usage.

{formats}

For shell completion, add this to `~/.bashrc`, or the same with `zsh_source` to `~/.zshrc`:

```text
eval "$(_GRAPHPORT_COMPLETE=bash_source graphport)"
```

## Choosing part of a model

Every command that reads a model takes these. For a TensorFlow tensor, `node` means `node:0`.
"""

OPS = """\
# Ops

`graphport ops` prints these lists. Every op that the installed onnxruntime runs can be imported from ONNX, run and
written back, its `com.microsoft` ops too. A TensorFlow.js model has TensorFlow's ops or Keras's layers, and TFLite's
Flex operators are TensorFlow's. An op that is listed may still be refused for a type or an attribute that the
target cannot compute exactly; the error then says which.

## graphport's own ops

None has an ONNX name. [Backprop ops](backprop-ops.md) have no TensorFlow name either.

| Op | Computes | TensorFlow name | On export |
|---|---|---|---|"""

ABOUT_FORMATS = {
    "onnx": "[ONNX](converting.md), with external data too",
    "graphdef": "a frozen [TensorFlow](tensorflow.md) graph",
    "savedmodel": "a [TensorFlow](tensorflow.md) SavedModel, or a folder of numbered versions",
    "checkpoint": "a [TensorFlow](tensorflow.md) 1 graph beside its `.index` and `.data-*`",
    "tflite": "a [TFLite or LiteRT](tflite.md) model",
    "gport": "[graphport's own file](gport.md)",
    "tfjs": "a [TensorFlow.js](keras.md) layers or graph model",
    "keras": "a whole [Keras](keras.md) model",
    "dl4j": "a [Deeplearning4j](nd4j.md) network",
    "samediff": "a [SameDiff](nd4j.md) graph",
}

SHARED = ("inputs", "outputs", "shapes", "signature", "tag", "format")


def options(command: click.Command, shared: bool) -> str:
    context = click.Context(command)
    records = [p.get_help_record(context) for p in command.params if (p.name in SHARED) == shared]
    rows = [f"| `{usage}` | {' '.join(about.split())} |" for usage, about in map(escaped, filter(None, records))]
    return "\n".join(["| Option | |", "|---|---|", *rows])


def escaped(cells: tuple[str, ...]) -> list[str]:
    return [cell.replace("|", "\\|").replace("<", "&lt;") for cell in cells]


def formats_table() -> str:
    rows = ["| Format | Is | Told by | Written |", "|---|---|---|---|"]
    for row in FORMATS.values():
        rows.append(f"| `{row.name}` | {ABOUT_FORMATS[row.name]} | {told_by(row)} | {'yes' if row.writer else 'no'} |")
    return "\n".join(rows)


def told_by(row: Format) -> str:
    signs = [f"`{suffix}`" for suffix in row.suffixes]
    if row.files:
        signs.append(f"a folder with `{row.files[0]}`")
    if row.entry:
        signs.append(f"a zip with `{row.entry}`")
    return ", ".join(signs)


def commands_page() -> str:
    parts = [COMMANDS.format(formats=formats_table()), options(cli.commands["convert"], shared=True)]
    for name, command in cli.commands.items():
        arguments = [p.make_metavar(click.Context(command)) for p in command.params if isinstance(p, click.Argument)]
        parts += [f"\n## {' '.join(['graphport', name, *arguments])}\n", inspect.cleandoc(command.help or "") + "\n"]
        parts.append(options(command, shared=False))
    return "\n".join([NOTICE, *parts, ""])


def ops_page() -> str:
    found = catalog()
    parts = [OPS]
    for op in found["own"]:
        cells = escaped((f"`{op['name']}`", op["summary"], op["tensorflow"] or "", text.on_export(op)))
        parts.append(f"| {' | '.join(cells)} |")
    for key, heading in text.OP_LISTS.items():
        parts += [f"\n## {heading} ({len(found[key])})\n", textwrap.fill(", ".join(found[key]), 120)]
    return "\n".join([NOTICE, *parts, ""])


PAGES = {"commands.md": commands_page, "ops.md": ops_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (Path(__file__).parents[1] / "docs" / name).write_text(page(), "utf-8")
