"""`graphport validate`."""

from __future__ import annotations

import sys
from pathlib import Path

import click

import graphport as gp
from graphport import formats
from graphport.cli.options import PATH, Part, command, json_option, lower_option, opset_option, reads_model
from graphport.cli.printing import say


@command
@click.argument("model", type=PATH)
@reads_model
@click.option("--to", type=click.Choice(formats.WRITABLE), help="Check that it would convert to this format.")
@lower_option
@opset_option
@json_option
def validate(model: Path, part: Part, to: str | None, lower: bool, opset: int | None, as_json: bool) -> None:
    """List everything in the way of running or converting a model."""
    from graphport.diagnostics import text

    report = gp.validate(model, to, lower=lower, opset=opset, **part)
    subject = f"{model} to {to}" if to else str(model)
    say(text.as_json(report) if as_json else text.report(report, subject))
    sys.exit(0 if report.ok else 1)
