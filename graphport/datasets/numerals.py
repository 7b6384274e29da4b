"""Numbers as spreadsheets write them: with a decimal point or comma, and perhaps with their thousands grouped."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

_PLAIN = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.ASCII)
_WORDS = {"true": "1", "false": "0"}
_TIDY = str.maketrans({"\N{MINUS SIGN}": "-", "\N{NO-BREAK SPACE}": " ", "\N{NARROW NO-BREAK SPACE}": " ", "’": "'"})


@dataclass(frozen=True)
class Notation:
    decimal: str
    grouped: re.Pattern[str]

    def plain(self, cell: str) -> str | None:
        """The number as Python spells it, or None if the cell is no number in this notation."""
        text = cell.translate(_TIDY).lower()
        text = _WORDS.get(text, text)
        if self.grouped.fullmatch(text):
            whole, mark, fraction = text.partition(self.decimal)
            text = re.sub(r"[., ']", "", whole) + mark + fraction
        if self.decimal == ",":
            text = text.translate({ord(","): ".", ord("."): ","})
        return text if _PLAIN.fullmatch(text) else None


POINT = Notation(".", re.compile(r"[+-]?[1-9]\d{0,2}([, ']\d{3})+(\.\d*)?"))
COMMA = Notation(",", re.compile(r"[+-]?[1-9]\d{0,2}([. ']\d{3})+(,\d*)?"))


def is_number(cell: str) -> bool:
    return POINT.plain(cell) is not None or COMMA.plain(cell) is not None


def notation_of(cells: Iterable[str]) -> Notation | None:
    """The one shown by the first cell that can be read in only one way."""
    for cell in cells:
        if "." in cell or "," in cell:
            fitting = [notation for notation in (POINT, COMMA) if notation.plain(cell) is not None]
            if len(fitting) == 1:
                return fitting[0]
    return None
