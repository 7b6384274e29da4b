"""`graphport compare`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import graphport as gp
from graphport import formats
from graphport.cli.data import Preparing, data_option, gather, prepares_data
from graphport.cli.numbers import NON_NEGATIVE
from graphport.cli.options import PATH, Part, command, json_option, reads_model, seed_option
from graphport.cli.printing import say

if TYPE_CHECKING:
    from graphport.ir import Array


@command
@click.argument("model", type=PATH)
@click.argument("other", type=PATH, required=False)
@reads_model
@data_option
@prepares_data
@seed_option
@click.option("--rtol", type=NON_NEGATIVE, default=1e-3, show_default=True, help="Relative tolerance.")
@click.option("--atol", type=NON_NEGATIVE, default=1e-4, show_default=True, help="Absolute tolerance.")
@click.option("--max-error", type=NON_NEGATIVE, metavar="E", help="Judge a lossy model by its relative RMS error.")
@click.option("--reference", type=click.Choice(["tensorflow"]), help="Run the TensorFlow model in TensorFlow.")
@json_option
def compare(
    model: Path,
    other: Path | None,
    part: Part,
    data: Sequence[str],
    preparing: Preparing,
    reference: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Compare two models, and name the first node that diverges.

    OTHER is a model of any format, or a .npz file of expected outputs. Inputs that are not given are random.
    """
    from graphport import arrays
    from graphport.diagnostics import text
    from graphport.diagnostics.reference import TensorFlow
    from graphport.importer import identify

    if other is None and reference is None:
        raise click.UsageError("Give a second model, a .npz file of expected outputs, or --reference tensorflow.")
    if reference and other and identify(model, part["format"]) not in TensorFlow.FORMATS and not _is_data(other):
        model, other = other, model
        part["format"] = None
        say(f"{model} runs in TensorFlow, and so counts as the first model", err=True)
    graph = gp.load(model, **part)
    runner = TensorFlow(model, part["format"], part["signature"], part["tag"]) if reference else None
    second = graph if other is None else _counterpart(other, part)
    feeds = arrays.loaded(gather(data, graph, preparing))
    comparison = gp.compare(graph, second, feeds, reference=runner, **options)
    say(text.as_json(comparison) if as_json else text.comparison(comparison))
    sys.exit(0 if comparison.ok else 1)


def _is_data(path: Path) -> bool:
    return path.suffix.lower() in (".npz", ".npy")


def _counterpart(path: Path, part: Part) -> gp.Graph | dict[str, Array]:
    """What to compare against: saved outputs, or a model, cut like the first as far as it has the same names."""
    from graphport import arrays
    from graphport.importer import identify

    if path.suffix.lower() == ".npy":
        return {path.stem: arrays.Stored(path).load()}
    if _is_data(path):
        return arrays.loaded(arrays.in_file(path))
    same_part = part.copy()
    same_part["format"] = None
    if not formats.FORMATS[identify(path)].has_signatures:
        same_part["signature"] = same_part["tag"] = None
    with contextlib.suppress(gp.InvalidInput):  # it may have been converted from that very part, under other names
        return gp.load(path, **same_part)
    return gp.load(path)
