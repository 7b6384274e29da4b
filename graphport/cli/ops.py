"""`graphport ops`."""

from __future__ import annotations

from graphport.cli.options import command, json_option
from graphport.cli.printing import say


@command
@json_option
def ops(as_json: bool) -> None:
    """List the ops that graphport knows."""
    from graphport.diagnostics import text
    from graphport.diagnostics.catalog import catalog

    say(text.as_json(catalog()) if as_json else text.catalog(catalog()))
