"""`graphport grad`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

import graphport as gp
from graphport.cli.options import (
    PATH,
    Part,
    command,
    destinations,
    lower_option,
    names_option,
    opset_option,
    reads_model,
    to_option,
)
from graphport.cli.printing import announce


@command
@click.argument("src", type=PATH)
@click.argument("dst", type=PATH)
@reads_model
@click.option("--of", metavar="OUTPUT", help="Differentiate the sum of this tensor.  [default: the only float output]")
@names_option("--wrt", help="Inputs, weights or inner tensors; each adds the output NAME_grad.  [default: the weights]")
@click.option("--seed", is_flag=True, help="Take the incoming gradient as the further input <OUTPUT>_grad.")
@to_option
@lower_option
@opset_option
def grad(src: Path, dst: Path, part: Part, to: str | None, lower: bool, opset: int | None, **options: Any) -> None:
    """Write a model that also computes gradients."""
    from graphport.exporter import export

    to = destinations(src).model(dst, to)
    with gp.errors.naming_file(src):
        graph = gp.grad(gp.load(src, **part), **options)
    announce(export(graph, dst, to, lower, opset))
