"""`graphport compare`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import graphport as gp
from graphport.cli.data import prepares_data
from graphport.cli.options import (
    PATH,
    Part,
    data_option,
    json_option,
    reads_model,
    seed_option,
)
from graphport.cli.printing import say


@click.command()
@click.argument("model", type=PATH)
@click.argument("other", type=PATH, required=False)
@reads_model
@data_option
@prepares_data
@seed_option
@click.option("--rtol", type=click.FloatRange(min=0), default=1e-3, show_default=True, help="Relative tolerance.")
@click.option("--atol", type=click.FloatRange(min=0), default=1e-4, show_default=True, help="Absolute tolerance.")
@click.option(
    "--max-error", type=click.FloatRange(min=0), metavar="E", help="Judge a lossy model by its relative RMS error."
)
@click.option("--reference", type=click.Choice(["tensorflow"]), help="Run the TensorFlow model in TensorFlow.")
@json_option
def compare(
    model: Path,
    other: Path | None,
    part: Part,
    data: Sequence[str],
    preparing: dict[str, Any],
    reference: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Compare two models, and name the first node that diverges.

    OTHER is a model of any format, or a .npz file of expected outputs. Inputs that are not given are random.
    """
    from graphport import arrays
    from graphport.datasets import inputs
    from graphport.datasets.reader import Preparation
    from graphport.diagnostics import text
    from graphport.diagnostics.compare import counterpart, is_data
    from graphport.diagnostics.reference import TensorFlow
    from graphport.importer import identify

    if other is None and reference is None:
        raise click.UsageError("Give a second model, a .npz file of expected outputs, or --reference tensorflow.")
    if reference and other and identify(model, part["format"]) not in TensorFlow.FORMATS and not is_data(other):
        model, other = other, model
        part["format"] = None
        say(f"{model} runs in TensorFlow, and so counts as the first model", err=True)
    graph = gp.load(model, **part)
    runner = TensorFlow(model, part["format"], part["signature"], part["tag"]) if reference else None
    second = graph if other is None else counterpart(other, part)
    feeds = arrays.loaded(inputs.gather(data, graph, Preparation.of(graph, **preparing)))
    comparison = gp.compare(graph, second, feeds, reference=runner, **options)
    say(text.as_json(comparison) if as_json else text.comparison(comparison))
    sys.exit(0 if comparison.ok else 1)
