"""`graphport execute`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

import graphport as gp
from graphport.cli.data import Preparing, data_option, gather, prepares_data
from graphport.cli.numbers import POSITIVE_COUNT
from graphport.cli.options import PATH, Part, command, destinations, reads_model, seed_option, threads_option
from graphport.cli.printing import say

if TYPE_CHECKING:
    from graphport.arrays import Source
    from graphport.ir import Array


@command
@click.argument("model", type=PATH)
@reads_model
@data_option
@prepares_data
@click.option("--random", is_flag=True, help="Make up the inputs that are not given.")
@seed_option
@click.option("-o", "--output", type=PATH, metavar="FILE", help="Save the outputs as .npz, .npy or .csv.")
@click.option("--batch-size", type=POSITIVE_COUNT, help="Stream the input files, this many rows at a time. Needs -o.")
@threads_option
@click.option(
    "--engine",
    type=click.Choice(["auto", "onnxruntime", "kernels"]),
    default="auto",
    show_default=True,
    help="auto moves a long job from onnxruntime to graphport's kernels, if they are faster.",
)
@click.option("--provider", metavar="NAME", help="An onnxruntime execution provider, such as CUDA.  [default: CPU]")
@click.option("--profile", is_flag=True, help="Show where the time goes.")
def execute(
    model: Path,
    part: Part,
    preparing: Preparing,
    data: Sequence[str],
    random: bool,
    seed: int,
    output: Path | None,
    batch_size: int | None,
    threads: int | None,
    engine: str,
    provider: str | None,
    profile: bool,
) -> None:
    """Run a model."""
    from graphport import arrays, sources
    from graphport.datasets.inputs import usual_batch_size
    from graphport.diagnostics import profile as profiler
    from graphport.diagnostics import samples, text
    from graphport.runtime.batches import run_in_batches

    if batch_size and (output is None or random or profile):
        raise click.UsageError("--batch-size needs -o, and does not go with --random or --profile.")
    destinations(model, preparing["tokenizer"], *data).file(output)
    graph = gp.load(model, **part)
    session = gp.Session(graph, threads, provider, engine=engine)
    if graph.inputs and not (data or random):
        ports = "; ".join(map(str, graph.inputs))
        raise gp.InvalidInput(f"No data was given for {ports}. Give it with -i, or make it up with --random")
    given = gather(data, graph, preparing)
    if not (batch_size or random or profile):
        batch_size = usual_batch_size(given, graph)
    if batch_size:
        _deliver(run_in_batches(session, given, batch_size), output, graph, given)
        return

    with gp.errors.naming_file(model):
        loaded = arrays.loaded(given)
        feeds = samples.fill_in(graph, loaded, seed) if random else loaded
        with samples.owning_up(given, feeds):
            results = session.run(feeds)
    sources.require_unchanged(loaded.values())
    _deliver([results], output, graph, given)
    if profile:
        say("\n" + text.timings(profiler.profile(graph, feeds, threads, provider)))


def _deliver(
    batches: Iterable[Mapping[str, Array]], output: Path | None, graph: gp.Graph, given: Mapping[str, Source]
) -> None:
    """Print the results, or write them to `output`."""
    from graphport import arrays
    from graphport.datasets import results
    from graphport.datasets.inputs import image_files
    from graphport.datasets.labels import labels_of
    from graphport.diagnostics import text

    labels = labels_of(graph)
    if output is None:
        say(text.outputs(results.with_labels(results.joined(batches), labels)))
        return
    if output.suffix.lower() == ".csv":
        ports = results.write_csv(output, batches, labels, image_files(given))
    else:
        ports = arrays.save(output, batches)
    say("\n  ".join([f"Wrote {output}", *map(str, ports)]))
