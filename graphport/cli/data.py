"""The options that give data, and say how tables, images and text become a model's inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

import click

import graphport as gp
from graphport.cli.numbers import Bounded
from graphport.cli.options import PATH, names_option

if TYPE_CHECKING:
    from graphport.arrays import Source

_IMAGE_SIDE = Bounded(click.IntRange(1, 16383))


class Preparing(TypedDict):
    """The keywords of `Preparation.of`."""

    normalize: str | None
    image_size: int | None
    tokenizer: Path | None
    columns: list[str] | None


data_option = click.option(
    "-i",
    "--input",
    "data",
    metavar="DATA",
    multiple=True,
    help="FILE.npz, FILE.csv, images, NAME=FILE.npy, NAME=[[1,2],[3,4]] or, for a tokenizer, text=WORDS.",
)


def prepares_data(run: Callable[..., None]) -> Callable[..., None]:
    """Add the options that prepare data. The command gets them as `preparing`."""

    @click.option(
        "--normalize",
        metavar="imagenet|unit|MEAN,STD",
        help="Scale images as the model expects. Without it, pixels go from 0 to 255.",
    )
    @click.option("--image-size", type=_IMAGE_SIDE, help="The side of images, if the model fixes none.  [default: 224]")
    @click.option("--tokenizer", type=PATH, metavar="FILE.json", help="For text: a tokenizer.json of Hugging Face's.")
    @names_option("--columns", help="The columns of a table that feed the model.  [default: all that fit]")
    @functools.wraps(run)
    def with_preparing(**options: Any) -> None:
        preparing = {key: options.pop(key) for key in Preparing.__annotations__}
        run(preparing=preparing, **options)

    return with_preparing


def gather(specs: Iterable[str], graph: gp.Graph, preparing: Preparing) -> dict[str, Source]:
    from graphport.datasets import inputs
    from graphport.datasets.reader import Preparation

    return inputs.gather(specs, graph, Preparation.of(graph, **preparing))
