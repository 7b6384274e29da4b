"""The types of numeric options."""

from __future__ import annotations

from typing import Any

import click


class Bounded(click.ParamType):
    """Checks a number against a range, but keeps the bounds out of `--help`, which they would only clutter."""

    def __init__(self, bounds: click.IntRange | click.FloatRange) -> None:
        self.name = "N" if isinstance(bounds, click.IntRange) else "X"
        self._bounds = bounds

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        return self._bounds.convert(value, param, ctx)


COUNT = Bounded(click.IntRange(min=0))
POSITIVE_COUNT = Bounded(click.IntRange(min=1))
NON_NEGATIVE = Bounded(click.FloatRange(min=0))
POSITIVE = Bounded(click.FloatRange(min=0, min_open=True))
