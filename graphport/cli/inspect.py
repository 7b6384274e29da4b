"""`graphport inspect`."""

from __future__ import annotations

from pathlib import Path

import click

import graphport as gp
from graphport.cli.options import PATH, Part, command, destinations, json_option, reads_model
from graphport.cli.printing import say


@command
@click.argument("model", type=PATH)
@reads_model
@click.option("--weights", is_flag=True, help="List the weights instead, and which of them are trained.")
@click.option("--tensors", is_flag=True, help="List the inner tensors instead, with their types.")
@json_option
@click.option(
    "--html", type=PATH, metavar="PAGE.html", help="Write an offline page with a searchable picture of the graph."
)
def inspect(model: Path, part: Part, weights: bool, tensors: bool, as_json: bool, html: Path | None) -> None:
    """Show a model's inputs, outputs, ops and size."""
    from graphport import atomic
    from graphport.diagnostics import listing, page, text

    if html is not None and html.suffix.lower() not in (".html", ".htm"):  # such as a model given after --html
        raise click.BadParameter("the page's name must end in .html", param_hint="'--html'")
    if weights or tensors:
        if html is not None:
            raise click.UsageError("--html does not go with --weights or --tensors.")
        sections = listing.listing(gp.load(model, **part), weights, tensors)
        say(text.as_json(sections) if as_json else listing.as_text(sections))
        return
    destinations(model).file(html)
    summary = gp.inspect(model, **part)
    if html is not None:
        with atomic.new_file(html) as file:
            file.write(page.page(model.absolute().name, summary).encode())
        say(f"Wrote {html}", err=True)
    say(text.summary_json(summary) if as_json else text.summary(summary))
