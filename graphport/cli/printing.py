"""How commands print."""

from __future__ import annotations

import re
from pathlib import Path

import click

import graphport as gp


def say(text: str, *, err: bool = False) -> None:
    """Print text that may quote a model, whose names must not steer the terminal."""
    plain = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: repr(match[0])[1:-1], text)
    click.echo(plain, err=err)


def announce(path: Path, graph: gp.Graph) -> None:
    ports = [*(f"in   {port}" for port in graph.inputs), *(f"out  {port}" for port in graph.outputs)]
    if len(ports) > 20:
        ports[20:] = [f"and {len(ports) - 20} more"]
    say("\n  ".join([f"Wrote {path}", *ports]))
