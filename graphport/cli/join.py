"""`graphport join`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import click

import graphport as gp
from graphport.cli.options import PATH, command, destinations, lower_option, opset_option, to_option
from graphport.cli.printing import announce


def _connections(ctx: click.Context, parameter: click.Parameter, given: Sequence[str]) -> dict[str, str]:
    pairs = [text.partition("=") for text in given]
    if not all(output and target for output, _, target in pairs):
        raise click.BadParameter("write it as OUTPUT=INPUT")
    connections = {output.strip(): target.strip() for output, _, target in pairs}
    if len(connections) < len(pairs):
        raise click.BadParameter("each output may be named once")
    return connections


@command
@click.argument("first", type=PATH)
@click.argument("second", type=PATH)
@click.argument("dst", type=PATH)
@click.option(
    "--connect",
    metavar="OUTPUT=INPUT",
    multiple=True,
    callback=_connections,
    help="Feed this output to that input.  [default: by name, or else in order]",
)
@to_option
@lower_option
@opset_option
def join(
    first: Path, second: Path, dst: Path, connect: dict[str, str], to: str | None, lower: bool, opset: int | None
) -> None:
    """Feed one model's outputs to another, and write the two as one."""
    from graphport.exporter import export

    to = destinations(first, second).model(dst, to)
    graph = gp.join(gp.load(first), gp.load(second), connect)
    announce(export(graph, dst, to, lower, opset))
