"""`graphport bench`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from graphport.cli.data import prepares_data
from graphport.cli.options import PATH, Part, data_option, json_option, reads_model, seed_option, threads_option
from graphport.cli.printing import say


@click.command()
@click.argument("models", type=PATH, nargs=-1, required=True)
@reads_model
@data_option
@prepares_data
@seed_option
@threads_option
@json_option
def bench(
    models: Sequence[Path],
    part: Part,
    data: Sequence[str],
    preparing: dict[str, Any],
    seed: int,
    threads: int | None,
    as_json: bool,
) -> None:
    """Show the load time, latency and peak memory of models, side by side.

    Inputs that are not given are random.
    """
    from graphport.diagnostics import text
    from graphport.diagnostics.bench import Job, bench

    measurements = [bench(Job(model, part, data, preparing, threads, seed)) for model in models]
    say(text.as_json({"models": measurements}) if as_json else text.measurements(measurements))
