"""`graphport train`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import graphport as gp
from graphport.cli.options import (
    PATH,
    POSITIVE,
    destinations,
    reads_model,
    seed_option,
    threads_option,
    to_option,
)
from graphport.cli.printing import announce, say


@click.command()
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
    outputs = destinations(src, *data, *validation)
    to = outputs.model(dst, to)
    outputs.file(run["checkpoint"])
    if export_step is not None:
        outputs.model(export_step)
    trainer = gp.Trainer(gp.load(src, **part), trainable=trainable or None, **options)
    held_out = read(validation) if validation else validation_split
    fit_and_save(trainer, read(data), dst, to, validation=held_out, report=lambda epoch: say(str(epoch)), **run)
    announce(dst, trainer.graph)
    if export_step is not None:
        gp.save(trainer.step_graph(), export_step)
        say(f"Wrote {export_step}")
