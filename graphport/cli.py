"""The command line: parses, calls the library and prints. Commands import what they need, so `--help` is instant."""

from __future__ import annotations

import functools
import gc
import logging
import re
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

import graphport as gp
from graphport import formats, startup

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

PATH = click.Path(path_type=Path, readable=False)  # a missing file is the library's to report, with exit status 1
POSITIVE = click.IntRange(min=1)


def say(text: str, *, err: bool = False) -> None:
    """Print text that may quote a model, whose names must not steer the terminal."""
    plain = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: repr(match[0])[1:-1], text)
    click.echo(plain, err=err)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), err=True)


class _Program(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except gp.GraphportError as error:
            say(f"{type(error).__name__}: {error}", err=True)
        except MemoryError as error:
            say(f"MemoryError: The job needs more memory than there is. {error}", err=True)
        raise SystemExit(1)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    "graphport", cls=_Program, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(gp.__version__)
def cli() -> None:
    """Convert, run, differentiate and fine-tune ONNX and TensorFlow models, with no framework installed.

    A model is a .onnx, .onnxtxt, .pb, .pbtxt, .meta or .gport file, or a SavedModel folder.
    """
    log = logging.getLogger("graphport")
    log.handlers = [_Notes()]
    log.propagate = False
    log.setLevel(logging.INFO)


def main() -> None:
    """The entry point. What is set here belongs to the process, so the library leaves it alone."""
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # it warns of faults that we then report properly
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that half-written drafts are removed
    gc.set_threshold(200_000, 20, 100)  # a graph is millions of live objects, which every collection would walk
    try:
        cli()
    finally:
        gc.freeze()  # or the interpreter would take them all apart on its way out


def names_option(*declarations: str, help: str) -> Decorator:
    """An option that takes names, separated by commas or by repeating it. Commas inside brackets stay."""

    def split(ctx: click.Context, parameter: click.Parameter, given: Sequence[str]) -> list[str] | None:
        return [
            name.strip() for text in given for name in re.findall(r"(?:\[[^\]]*\]|[^,])+", text) if name.strip()
        ] or None

    return click.option(*declarations, metavar="A,B", multiple=True, callback=split, help=help)


def _shapes(ctx: click.Context, parameter: click.Parameter, given: Sequence[str]) -> dict[str, Any]:
    startup.import_onnx_ir()  # every command that reads a model comes here first, and `--help` does not
    from graphport.importer.selection import parse_sizes

    if not all("=" in text for text in given):
        raise click.BadParameter("write it as NAME=1,?,224")
    try:
        return {name.strip(): parse_sizes(sizes) for name, _, sizes in (text.rpartition("=") for text in given)}
    except gp.InvalidInput as error:
        raise click.BadParameter(str(error)) from None


def reads_model(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that pick a part of a model. The command gets them as `part`, the keywords of `load`."""

    @names_option("--inputs", help="Start at these tensors. NAME:0[1,224,224,3] gives a shape too.")
    @names_option("--outputs", help="End at these tensors, which may be inner ones.")
    @click.option(
        "--shape", "shapes", metavar="NAME=1,?,224", multiple=True, callback=_shapes, help="Fix an input's shape."
    )
    @click.option("--signature", metavar="KEY", help="A SavedModel's signature.  [default: serving_default]")
    @click.option("--tag", metavar="TAG", help="A SavedModel's tags.  [default: serve]")
    @click.option(
        "--from", "format", type=click.Choice(formats.READABLE), help="The format, if the name does not tell it."
    )
    @functools.wraps(command)
    def with_part(**options: Any) -> None:
        part = {key: options.pop(key) for key in ("inputs", "outputs", "shapes", "signature", "tag", "format")}
        command(part=part, **options)

    return with_part


to_option = click.option(
    "--to", type=click.Choice(formats.WRITABLE), help="The format to write, if the name does not tell it."
)
lower_option = click.option("--lower", is_flag=True, help="Rewrite backprop ops into standard ops.")
opset_option = click.option("--opset", type=int, help="The ONNX opset to write, from 13 up.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
threads_option = click.option("--threads", type=POSITIVE, help="How many threads to use.  [default: all cores]")
seed_option = click.option(
    "--seed", type=click.IntRange(min=0), default=0, show_default=True, help="Seeds what is random."
)
data_option = click.option(
    "-i", "--input", "data", metavar="DATA", multiple=True, help="FILE.npz, NAME=FILE.npy or NAME=[[1,2],[3,4]]."
)


@cli.command()
@click.argument("src", type=PATH)
@click.argument("dst", type=PATH)
@reads_model
@to_option
@lower_option
@opset_option
@names_option("--inputs-as-nchw", help="Take these channels-last inputs channels first.")
@names_option("--outputs-as-nchw", help="Give these channels-last outputs channels first.")
@names_option("--rename-inputs", help="New names, in order or as OLD=NEW.")
@names_option("--rename-outputs", help="New names, in order or as OLD=NEW.")
@click.option("--float32", is_flag=True, help="Narrow float64 to float32.")
def convert(
    src: Path, dst: Path, part: dict[str, Any], to: str | None, lower: bool, opset: int | None, **changes: Any
) -> None:
    """Convert a model to another format."""
    to = formats.to_write(dst, to)
    graph = gp.load(src, **part)
    if changes := {key: value for key, value in changes.items() if value}:
        graph = gp.adapt(graph, **changes)
    gp.save(graph, dst, to, lower, opset)
    _announce(dst, graph)


@cli.command()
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


@cli.command()
@click.argument("model", type=PATH)
@reads_model
@click.option("--to", type=click.Choice(formats.WRITABLE), help="Check that it would convert to this format.")
@lower_option
@opset_option
@json_option
def validate(model: Path, part: dict[str, Any], to: str | None, lower: bool, opset: int | None, as_json: bool) -> None:
    """List everything in the way of running or converting a model."""
    from graphport.diagnostics import text

    report = gp.validate(model, to, lower=lower, opset=opset, **part)
    say(text.as_json(report) if as_json else text.report(report, f"{model} to {to}" if to else str(model)))
    sys.exit(0 if report.ok else 1)


@cli.command()
@click.argument("model", type=PATH)
@reads_model
@json_option
@click.option(
    "--html", type=PATH, metavar="PAGE.html", help="Write an offline page with a searchable picture of the graph."
)
def inspect(model: Path, part: dict[str, Any], as_json: bool, html: Path | None) -> None:
    """Show a model's inputs, outputs, ops and size."""
    from graphport import atomic
    from graphport.diagnostics import page, text

    if html is not None and html.suffix.lower() not in (".html", ".htm"):  # such as a model given after --html
        raise click.BadParameter("the page's name must end in .html", param_hint="--html")
    summary = gp.inspect(model, **part)
    if html is not None:
        with atomic.new_file(html) as file:
            file.write(page.page(model.absolute().name, summary).encode())
        say(f"Wrote {html}", err=True)
    say(text.summary_json(summary) if as_json else text.summary(summary))


@cli.command()
@click.argument("model", type=PATH)
@click.argument("other", type=PATH, required=False)
@reads_model
@data_option
@seed_option
@click.option("--rtol", type=click.FloatRange(min=0), default=1e-3, show_default=True, help="Relative tolerance.")
@click.option("--atol", type=click.FloatRange(min=0), default=1e-4, show_default=True, help="Absolute tolerance.")
@click.option("--reference", type=click.Choice(["tensorflow"]), help="Run the TensorFlow model in TensorFlow.")
@json_option
def compare(
    model: Path,
    other: Path | None,
    part: dict[str, Any],
    data: Sequence[str],
    reference: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Compare two models, and name the first node that diverges.

    OTHER is a model of any format, or a .npz file of expected outputs. Inputs that are not given are random.
    """
    from graphport import arrays
    from graphport.diagnostics import text
    from graphport.diagnostics.compare import counterpart, is_data
    from graphport.diagnostics.reference import TensorFlow
    from graphport.importer import identify

    if other is None and reference is None:
        raise click.UsageError("Give a second model, a .npz file of expected outputs, or --reference tensorflow.")
    if reference and other and identify(model, part["format"]) not in formats.TENSORFLOW and not is_data(other):
        model, other, part["format"] = other, model, None
        say(f"{model} runs in TensorFlow, and so counts as the first model", err=True)
    graph = gp.load(model, **part)
    runner = reference and TensorFlow(model, part["format"], part["signature"], part["tag"])
    second = graph if other is None else counterpart(other, part)
    comparison = gp.compare(graph, second, arrays.loaded(arrays.gather(data, graph)), reference=runner, **options)
    say(text.as_json(comparison) if as_json else text.comparison(comparison))
    sys.exit(0 if comparison.ok else 1)


@cli.command()
@click.argument("src", type=PATH)
@click.argument("dst", type=PATH)
@reads_model
@click.option("--of", metavar="OUTPUT", help="Differentiate the sum of this tensor.  [default: the only float output]")
@names_option("--wrt", help="Inputs, weights or inner tensors; each adds the output NAME_grad.  [default: the weights]")
@click.option("--seed", is_flag=True, help="Take the incoming gradient as the further input <OUTPUT>_grad.")
@to_option
@lower_option
@opset_option
def grad(
    src: Path, dst: Path, part: dict[str, Any], to: str | None, lower: bool, opset: int | None, **options: Any
) -> None:
    """Write a model that also computes gradients."""
    to = formats.to_write(dst, to)
    with gp.errors.naming_file(src):
        graph = gp.grad(gp.load(src, **part), **options)
    gp.save(graph, dst, to, lower, opset)
    _announce(dst, graph)


@cli.command()
@click.argument("src", type=PATH)
@click.argument("dst", type=PATH)
@reads_model
@click.option("--data", metavar="FILE.npz", multiple=True, required=True, help="Or NAME=FILE.npy, which is mapped.")
@click.option("--target", metavar="KEY", help="The array that holds the targets.")
@click.option("--loss", metavar="NAME", required=True, help="mse, cross_entropy, binary_cross_entropy or an output.")
@click.option(
    "--of", "output", metavar="OUTPUT", help="The output that the loss is for.  [default: the only float one]"
)
@click.option("--class-axis", type=int, help="The axis of the classes.  [default: that of the last layer's features]")
@click.option("--optimizer", type=click.Choice(["sgd", "adam", "adamw"]), default="adamw", show_default=True)
@click.option("--lr", type=click.FloatRange(min=0), default=1e-3, show_default=True, help="The learning rate.")
@click.option("--momentum", type=click.FloatRange(min=0), help="For sgd.  [default: 0]")
@click.option("--weight-decay", type=click.FloatRange(min=0), help="[default: 0.01 for adamw, otherwise 0]")
@click.option("--epochs", type=POSITIVE, default=1, show_default=True)
@click.option("--batch-size", type=POSITIVE, help="[default: 32, or the size that the model fixes]")
@click.option("--trainable", metavar="GLOB", multiple=True, help="Train only these weights.  [default: the parameters]")
@click.option("--validation", metavar="FILE.npz", multiple=True, help="Data to report the loss on after each epoch.")
@click.option("--validation-split", type=float, metavar="FRACTION", help="Hold out the end of the data for that.")
@click.option("--checkpoint", type=PATH, metavar="FILE", help="Save the run here as it goes, and go on from it.")
@click.option("--export-step", type=PATH, metavar="STEP.onnx", help="Also write the whole step as a standard model.")
@seed_option
@threads_option
@to_option
def train(
    src: Path,
    dst: Path,
    part: dict[str, Any],
    data: Sequence[str],
    validation: Sequence[str],
    validation_split: float | None,
    trainable: Sequence[str],
    export_step: Path | None,
    to: str | None,
    **options: Any,
) -> None:
    """Fine-tune a model."""
    from graphport.training.data import read
    from graphport.training.fit import fit_and_save

    if validation and validation_split is not None:
        raise click.UsageError("Give --validation or --validation-split, not both.")
    run = {key: options.pop(key) for key in ("target", "epochs", "batch_size", "seed", "checkpoint")}
    to = formats.to_write(dst, to)
    trainer = gp.Trainer(gp.load(src, **part), trainable=trainable or None, **options)
    held_out = read(validation) if validation else validation_split
    fit_and_save(trainer, read(data), dst, to, validation=held_out, report=lambda epoch: say(str(epoch)), **run)
    _announce(dst, trainer.graph)
    if export_step is not None:
        gp.save(trainer.step_graph(), export_step)
        say(f"Wrote {export_step}")


@cli.command()
@json_option
def ops(as_json: bool) -> None:
    """List the ops that graphport knows."""
    from graphport.diagnostics import text
    from graphport.diagnostics.catalog import catalog

    say(text.as_json(catalog()) if as_json else text.catalog(catalog()))


def _announce(path: Path, graph: gp.Graph) -> None:
    ports = [*(f"in   {port}" for port in graph.inputs), *(f"out  {port}" for port in graph.outputs)]
    if len(ports) > 20:
        ports[20:] = [f"and {len(ports) - 20} more"]
    say("\n  ".join([f"Wrote {path}", *ports]))
