"""The options that say how tables, images and text become a model's inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import click

from graphport.cli.options import PATH, names_option


def prepares_data(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets these options as `preparing`, the keywords of `Preparation.of`."""

    @click.option("--normalize", metavar="imagenet|unit|MEAN,STD", help="For images.  [default: 0 to 255]")
    @click.option(
        "--image-size", type=click.IntRange(1, 16383), help="For images, if the model fixes none.  [default: 224]"
    )
    @click.option("--tokenizer", type=PATH, metavar="FILE.json", help="For text: a tokenizer.json of Hugging Face's.")
    @names_option("--columns", help="The columns of a table that feed the model.  [default: all that fit]")
    @functools.wraps(command)
    def with_preparing(**options: Any) -> None:
        preparing = {key: options.pop(key) for key in ("normalize", "image_size", "tokenizer", "columns")}
        command(preparing=preparing, **options)

    return with_preparing
