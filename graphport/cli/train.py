"""`graphport train`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import graphport as gp
from graphport import startup
from graphport.cli.data import Preparing, prepares_data
from graphport.cli.numbers import COUNT, NON_NEGATIVE, POSITIVE, POSITIVE_COUNT
from graphport.cli.options import PATH, Part, command, destinations, reads_model, seed_option, threads_option, to_option
from graphport.cli.printing import announce, say

_FOR_FIT = ("epochs", "batch_size", "schedule", "warmup", "patience", "history", "checkpoint")


def _optimizer(ctx: click.Context, parameter: click.Parameter, given: str) -> str:
    startup.import_onnx_ir()
    from graphport.training.optimizers import OPTIMIZERS

    return click.Choice(OPTIMIZERS).convert(given, parameter, ctx)


def _class_weight(ctx: click.Context, parameter: click.Parameter, given: str | None) -> list[float] | str | None:
    if given is None or given == "balanced":
        return given
    try:
        return [float(number) for number in given.split(",")]
    except ValueError:
        raise click.BadParameter("write balanced, or a number for each class, such as 1,2.5,1") from None


@command
@click.argument("src", type=PATH)
@click.argument("dst", type=PATH)
@reads_model
@click.option(
    "--data",
    metavar="DATA",
    multiple=True,
    required=True,
    help="FILE.csv, a folder of images for each class, FILE.npz or NAME=FILE.npy.",
)
@click.option("--target", metavar="KEY", help="The array or column that holds the targets.  [default: label]")
@prepares_data
@click.option("--validation", metavar="DATA", multiple=True, help="Data to report on after each epoch.")
@click.option("--validation-split", type=float, metavar="FRACTION", help="Hold out this share of the data for that.")
@click.option("--dequantize", is_flag=True, help="Make a quantized model float first.")
@click.option("--new-head", type=POSITIVE_COUNT, help="Put on a fresh classifier of N classes.")
@click.option("--trainable", metavar="GLOB", multiple=True, help="Train only these weights or nodes.  [default: all]")
@click.option("--lora", type=POSITIVE_COUNT, metavar="RANK", help="Train adapters on the products, and merge them in.")
@click.option("--lora-alpha", type=POSITIVE, help="Scale the adapters by this over the rank.  [default: the rank]")
@click.option("--train-mode/--no-train-mode", default=None, help="Dropout and batch statistics.  [default: on]")
@click.option(
    "--loss",
    metavar="NAME",
    default="cross_entropy",
    show_default=True,
    help="cross_entropy, binary_cross_entropy, mse, or the output that is the loss.",
)
@click.option(
    "--of", "output", metavar="OUTPUT", help="The output that the loss is for.  [default: the only float output]"
)
@click.option(
    "--class-axis", type=int, metavar="N", help="The axis of the classes.  [default: that of the last layer's features]"
)
@click.option("--class-weight", metavar="balanced|W,W,...", callback=_class_weight, help="How much each class counts.")
@click.option("--label-smoothing", type=NON_NEGATIVE, default=0.0, help="Spread this share of a label over all.")
@click.option(
    "--ignore-label", type=int, metavar="N", default=-100, show_default=True, help="The label that counts for nothing."
)
@click.option(
    "--optimizer", metavar="NAME", default="adamw", show_default=True, callback=_optimizer, help="adamw, adam or sgd."
)
@click.option("--lr", type=NON_NEGATIVE, help="The learning rate.  [default: one that suits what is trained]")
@click.option("--momentum", type=NON_NEGATIVE, help="For sgd.  [default: 0]")
@click.option(
    "--weight-decay",
    type=NON_NEGATIVE,
    help="Shrink the weights by this share of the rate.  [default: 0.01 for adamw, otherwise 0]",
)
@click.option(
    "--schedule",
    type=click.Choice(["constant", "linear", "cosine"]),
    default="constant",
    show_default=True,
    help="How the rate falls.",
)
@click.option("--warmup", type=COUNT, default=0, metavar="STEPS", help="Raise the rate from 0 first.")
@click.option("--clip-norm", type=POSITIVE, help="Scale the gradients down to this norm.")
@click.option("--accumulate", type=POSITIVE_COUNT, default=1, help="Update once in N batches.")
@click.option("--epochs", type=POSITIVE_COUNT, default=1, show_default=True, help="Passes over the data.")
@click.option(
    "--patience", type=POSITIVE_COUNT, metavar="EPOCHS", help="Stop when validation stalls, and keep the best."
)
@click.option(
    "--batch-size", type=POSITIVE_COUNT, help="Samples in a batch.  [default: 32, or the size that the model fixes]"
)
@click.option("--history", type=PATH, metavar="FILE", help="Write each epoch's figures as a line of JSON.")
@click.option("--checkpoint", type=PATH, metavar="FILE", help="Save the run here as it goes, and go on from it.")
@click.option("--export-step", type=PATH, metavar="STEP.onnx", help="Also write the whole step as a standard model.")
@seed_option
@threads_option
@to_option
def train(
    src: Path,
    dst: Path,
    part: Part,
    preparing: Preparing,
    data: Sequence[str],
    target: str | None,
    validation: Sequence[str],
    validation_split: float | None,
    dequantize: bool,
    export_step: Path | None,
    to: str | None,
    **options: Any,
) -> None:
    """Fine-tune a model."""
    from graphport.datasets.reader import Preparation
    from graphport.training.job import Job

    if validation and validation_split is not None:
        raise click.UsageError("Give --validation or --validation-split, not both.")
    if export_step is not None and options["accumulate"] > 1:
        raise click.UsageError("An exported step updates on every batch, so it does not go with --accumulate.")
    run = {key: options.pop(key) for key in _FOR_FIT}
    outputs = destinations(src, preparing["tokenizer"], *data, *validation)
    to = outputs.model(dst, to)
    outputs.file(run["checkpoint"])
    outputs.file(run["history"])
    if export_step is not None:
        outputs.model(export_step)

    graph = gp.load(src, **part)
    if dequantize:
        graph = gp.dequantize(graph)
    preparation = Preparation.of(graph, **preparing)
    trainer = _trainer(graph, run["checkpoint"], **options)
    del graph  # the trainer has what it needs of it
    job = Job(trainer, preparation, target)
    samples = job.read(data)
    held_out = job.read(validation) if validation else validation_split
    written = job.fit_and_save(samples, dst, to, validation=held_out, seed=options["seed"], report=_report, **run)
    announce(written)
    if export_step is not None:
        gp.save(trainer.step_graph(), export_step)
        say(f"Wrote {export_step}")


def _trainer(
    graph: gp.Graph,
    checkpoint: Path | None,
    *,
    new_head: int | None,
    trainable: Sequence[str],
    train_mode: bool | None,
    output: str | None,
    **options: Any,
) -> gp.Trainer:
    from graphport.training.job import default_train_mode

    if new_head is not None:
        graph = gp.new_head(graph, new_head, output=output, seed=options["seed"])
        output = None
    if train_mode is None:
        train_mode = default_train_mode(checkpoint)
    return gp.Trainer(graph, trainable=trainable or None, train_mode=train_mode, output=output, **options)


def _report(epoch: object) -> None:
    say(str(epoch))
