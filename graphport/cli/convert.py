"""`graphport convert`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

import graphport as gp
from graphport.cli.options import (
    PATH,
    destinations,
    lower_option,
    names_option,
    opset_option,
    reads_model,
    to_option,
)
from graphport.cli.printing import announce


@click.command()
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
@click.option("--strip-checks", is_flag=True, help="Leave out the checks that reject bad inputs at run time.")
def convert(
    src: Path,
    dst: Path,
    part: dict[str, Any],
    to: str | None,
    lower: bool,
    opset: int | None,
    strip_checks: bool,
    **changes: Any,
) -> None:
    """Convert a model to another format."""
    to = destinations(src).model(dst, to)
    graph = gp.load(src, **part)
    if strip_checks:
        graph = gp.strip_checks(graph)
    if changes := {key: value for key, value in changes.items() if value}:
        graph = gp.adapt(graph, **changes)
    gp.save(graph, dst, to, lower, opset)
    announce(dst, graph)
