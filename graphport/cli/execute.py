"""`graphport execute`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

import graphport as gp
from graphport.cli.data import prepares_data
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
@prepares_data
@click.option("--random", is_flag=True, help="Make up the inputs that are not given.")
@seed_option
@click.option("-o", "--output", type=PATH, metavar="FILE", help="Save the outputs as .npz, .npy or .csv.")
@click.option("--batch-size", type=POSITIVE, help="Stream the rows of the input files, this many at a time. Needs -o.")
@threads_option
@click.option("--provider", metavar="NAME", help="An onnxruntime execution provider, such as CUDA.  [default: CPU]")
@click.option("--profile", is_flag=True, help="Show where the time goes.")
def execute(
    model: Path,
    part: dict[str, Any],
    preparing: dict[str, Any],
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
    import numpy as np

    from graphport import arrays, sources
    from graphport.datasets import inputs
    from graphport.datasets import results as tables
    from graphport.datasets.labels import labels_of
    from graphport.datasets.reader import Preparation
    from graphport.diagnostics import profile as profiler
    from graphport.diagnostics import samples, text
    from graphport.runtime.batches import run_in_batches

    if batch_size and (output is None or random or profile):
        raise click.UsageError("--batch-size needs -o, and does not go with --random or --profile.")
    destinations(model, preparing["tokenizer"], *data).file(output)
    graph = gp.load(model, **part)
    session = gp.Session(graph, threads, provider)
    given = inputs.gather(data, graph, Preparation.of(graph, **preparing))
    if not (batch_size or random or profile):
        batch_size = inputs.usual_batch_size(given, graph)
    batches: Iterable[Mapping[str, np.ndarray]]
    if batch_size:
        batches = run_in_batches(session, given, batch_size)
    else:
        with gp.errors.naming_file(model):
            feeds = arrays.loaded(given)
            if random:
                feeds = samples.fill_in(graph, feeds, seed)
            with samples.owning_up(given, feeds):
                results = session.run(feeds)
        sources.require_unchanged(array for array in feeds.values() if isinstance(array, np.ndarray))
        batches = [results]
    labels = labels_of(graph)
    if output is None:
        whole = tables.joined(batches)
        predicted = tables.predicted_labels(whole, labels)
        say(text.outputs(whole if predicted is None else {**whole, "predicted label": np.array(predicted, object)}))
    else:
        if output.suffix.lower() == ".csv":
            ports = tables.write_csv(output, batches, labels, inputs.image_files(given))
        else:
            ports = arrays.save(output, batches)
        say("\n  ".join([f"Wrote {output}", *map(str, ports)]))
    if profile:
        say("\n" + text.timings(profiler.profile(graph, feeds, threads, provider)))
