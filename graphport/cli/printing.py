"""How commands print."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from typing import TYPE_CHECKING

import click

import graphport as gp

if TYPE_CHECKING:
    from graphport.exporter import Written

_LISTED_PORTS = 20
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def say(text: str, *, err: bool = False) -> None:
    """Print text that may quote a model, whose names must not steer the terminal."""
    plain = _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)
    if err:
        with contextlib.suppress(OSError):  # a note that cannot be shown is no reason to give up the work
            click.echo(plain, err=True)
        return
    try:
        click.echo(plain)
    except BrokenPipeError:  # as from `| head`, on which click ends quietly
        raise
    except OSError as error:
        raise gp.WriteFailed(f"Cannot write to the standard output: {error.strerror}") from None


def announce(model: Written) -> None:
    lines = [f"in   {port}" for port in model.inputs]
    lines += [f"out  {port}" for port in model.outputs]
    if len(lines) > _LISTED_PORTS:
        lines[_LISTED_PORTS:] = [f"and {len(lines) - _LISTED_PORTS} more"]
    say("\n  ".join([f"Wrote {model.path}", *lines]))


def drop_unwritten() -> None:
    """Python would try again on its way out to write what a full disk has refused, and complain."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
