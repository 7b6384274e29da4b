"""The options that several commands share."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypedDict

import click

import graphport as gp
from graphport import atomic, formats, sources, startup
from graphport.cli.numbers import COUNT, POSITIVE_COUNT
from graphport.destinations import Destinations

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

# A comma ends a name, unless it is in a shape (`x[1,224]`) or in the order of a transposed tensor's axes (`x@0,2,1`).
_NAME = re.compile(r"(?:\[[^\]]*\]|@\d(?:,\d\b)+|[^,])+")


class Part(TypedDict):
    """The keywords of `load` that choose a part of a model."""

    inputs: list[str] | None
    outputs: list[str] | None
    shapes: dict[str, Sequence[int | str | None]]
    signature: str | None
    tag: str | None
    format: str | None


class _Command(click.Command):
    def invoke(self, ctx: click.Context) -> object:
        startup.import_onnx_ir()  # only now, since `--help` has no use for it
        return super().invoke(ctx)


def command(run: Callable[..., None]) -> click.Command:
    return click.command(cls=_Command)(run)


class _Path(click.ParamType):
    """Any path: a missing file is the library's to report, with exit status 1."""

    name = "path"

    def convert(self, value: str | Path, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        return atomic.as_path(value)

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list:
        return click.Path().shell_complete(ctx, param, incomplete)


PATH = _Path()


def destinations(*inputs: Path | str | None) -> Destinations:
    """Where a command claims its outputs. Besides `inputs`, they must spare every file that it goes on to read."""
    claimed = Destinations(inputs)
    click.get_current_context().with_resource(sources.before_each_read(claimed.protect))
    return claimed


def names_option(*declarations: str, help: str) -> Decorator:
    """An option that takes names, separated by commas or by repeating it."""

    def split(ctx: click.Context, parameter: click.Parameter, given: Sequence[str]) -> list[str] | None:
        return [name.strip() for text in given for name in _NAME.findall(text) if name.strip()] or None

    return click.option(*declarations, metavar="A,B", multiple=True, callback=split, help=help)


def _shapes(given: Sequence[str]) -> dict[str, Sequence[int | str | None]]:
    from graphport.importer.selection import parse_sizes

    if not all("=" in text for text in given):
        raise click.BadParameter("write it as NAME=1,?,224", param_hint="'--shape'")
    try:
        pairs = [text.rsplit("=", 1) for text in given]
        return {name.strip(): parse_sizes(sizes) for name, sizes in pairs}
    except gp.InvalidInput as error:
        raise click.BadParameter(str(error), param_hint="'--shape'") from None


def reads_model(run: Callable[..., None]) -> Callable[..., None]:
    """Add the options that pick a part of a model. The command gets them as `part`."""

    @names_option("--inputs", help="Start at these tensors. NAME:0[1,224,224,3] gives a shape too.")
    @names_option("--outputs", help="End at these tensors, which may be inner ones.")
    @click.option(
        "--shape",
        "shapes",
        metavar="NAME=1,?,224",
        multiple=True,
        help="Fix an input's shape, or free its batch size with ?.",
    )
    @click.option(
        "--signature", metavar="KEY", help="A SavedModel's or TFLite file's signature.  [default: serving_default]"
    )
    @click.option("--tag", metavar="TAG", help="A SavedModel's tags.  [default: serve]")
    @click.option(
        "--from", "format", type=click.Choice(formats.READABLE), help="The format, if the name does not tell it."
    )
    @functools.wraps(run)
    def with_part(**options: Any) -> None:
        part = {key: options.pop(key) for key in Part.__annotations__}
        part["shapes"] = _shapes(part["shapes"])
        run(part=part, **options)

    return with_part


to_option = click.option(
    "--to",
    type=click.Choice(formats.WRITABLE),
    help="The format to write, if the name does not tell it. A SavedModel needs this.",
)
lower_option = click.option("--lower", is_flag=True, help="Rewrite backprop ops into standard ops.")
opset_option = click.option("--opset", type=int, metavar="N", help="The ONNX opset to write, from 13 up.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
threads_option = click.option(
    "--threads", type=POSITIVE_COUNT, help="How many threads to use.  [default: the usable cores]"
)
seed_option = click.option("--seed", type=COUNT, default=0, show_default=True, help="Seeds what is random.")
