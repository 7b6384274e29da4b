"""`graphport execute`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import graphport as gp
from graphport.cli.options import (
    PATH,
    POSITIVE,
    data_option,
    destinations,
    reads_model,
    seed_option,
    threads_option,
)
from graphport.cli.printing import say


@click.command()
@click.argument("model", type=PATH)
@reads_model
@data_option
@click.option("--random", is_flag=True, help="Make up the inputs that are not given.")
@seed_option
@click.option("-o", "--output", type=PATH, metavar="OUT.npz", help="Save the outputs rather than print them.")
@click.option("--batch-size", type=POSITIVE, help="Stream the rows of the input files, this many at a time. Needs -o.")
@threads_option
@click.option("--provider", metavar="NAME", help="An onnxruntime execution provider, such as CUDA.  [default: CPU]")
@click.option("--profile", is_flag=True, help="Show where the time goes.")
def execute(
    model: Path,
    part: dict[str, Any],
    data: Sequence[str],
    random: bool,
    seed: int,
    output: Path | None,
    batch_size: int | None,
    threads: int | None,
    provider: str | None,
    profile: bool,
) -> None:
    """Run a model."""
    from graphport import arrays
    from graphport.diagnostics import profile as profiler
    from graphport.diagnostics import samples, text
    from graphport.runtime.batches import run_in_batches

    if batch_size and (output is None or random or profile):
        raise click.UsageError("--batch-size needs -o, and does not go with --random or --profile.")
    destinations(model, *data).file(output)
    graph = gp.load(model, **part)
    session = gp.Session(graph, threads, provider)
    sources = arrays.gather(data, graph)
    with gp.errors.naming_file(model):
        if batch_size:
            batches: Any = run_in_batches(session, sources, batch_size)
        else:
            feeds = samples.fill_in(graph, arrays.loaded(sources), seed) if random else arrays.loaded(sources)
            with samples.owning_up(sources, feeds):
                batches = [session.run(feeds)]
    if output is None:
        say(text.outputs(batches[0]))
    else:
        ports = arrays.save(output, batches)
        say("\n  ".join([f"Wrote {output}", *map(str, ports)]))
    if profile:
        say("\n" + text.timings(profiler.profile(graph, feeds, threads, provider)))
