"""`graphport bench`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import click

from graphport.cli.data import Preparing, data_option, prepares_data
from graphport.cli.options import PATH, Part, command, json_option, reads_model, seed_option, threads_option
from graphport.cli.printing import say


@command
@click.argument("models", type=PATH, nargs=-1, required=True)
@reads_model
@data_option
@prepares_data
@seed_option
@threads_option
@click.option(
    "--engine",
    type=click.Choice(["onnxruntime", "kernels"]),
    default="onnxruntime",
    show_default=True,
    help="What to time the models on.",
)
@json_option
def bench(
    models: Sequence[Path],
    part: Part,
    data: Sequence[str],
    preparing: Preparing,
    seed: int,
    threads: int | None,
    engine: str,
    as_json: bool,
) -> None:
    """Show models' load time, latency and peak memory, side by side.

    Inputs that are not given are random.
    """
    from graphport.diagnostics import text
    from graphport.diagnostics.bench import Job, bench

    measurements = [bench(Job(model, part, data, preparing, threads, engine, seed)) for model in models]
    say(text.as_json({"models": measurements}) if as_json else text.measurements(measurements))
