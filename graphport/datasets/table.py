"""CSV files, as programs write them and as spreadsheets save them."""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from graphport import sources
from graphport.datasets import numerals
from graphport.errors import InvalidInput, abridged, reading
from graphport.ir import Array

_DELIMITERS = "\t;|,"  # the comma is last, since it may also be the decimal mark
_SAMPLED_ROWS = 200
_SAMPLED_CHARACTERS = 1 << 22
_SHOWN = 12
_WITHOUT_DIGITS = str.maketrans("", "", "0123456789+-eE")


class _Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    """Columns of text. Those of a file with no header are called 1, 2 and so on."""

    names: list[str]
    columns: list[Sequence[str]]
    lines: list[int]  # where in the file each row starts
    delimiter: str

    def find(self, name: str) -> str | None:
        """The column of this name, in whatever case."""
        if name in self.names:
            return name
        return next((own for own in self.names if own.casefold() == name.casefold()), None)

    def require(self, name: str) -> str:
        found = self.find(name)
        if found is None:
            raise InvalidInput(f"There is no column {name!r}; the table has {listed(self.names)}")
        return found

    def texts(self, name: str) -> Sequence[str]:
        if self.names.count(name) > 1:
            raise InvalidInput(f"Several columns are called {name!r}")
        return self.columns[self.names.index(name)]

    def is_numeric(self, name: str) -> bool:
        return all(numerals.is_number(cell) for cell in self.texts(name) if cell)

    def numbers(self, name: str) -> Array:
        """As int64 if all are written as whole numbers, and otherwise as float64."""
        cells = self.texts(name)
        marks = set("".join(cells).translate(_WITHOUT_DIGITS))
        with contextlib.suppress(ValueError):  # the slower way below names the cell
            if not marks or (marks == {"."} and self._notation is numerals.POINT):
                return _parsed(cells)
            if marks == {","} and self._notation is numerals.COMMA:
                return _parsed([cell.replace(",", ".") for cell in cells])
        return _parsed([self._plain(cell, name, line) for cell, line in zip(cells, self.lines)])

    def _plain(self, cell: str, name: str, line: int) -> str:
        where = f"Line {line}, column {name!r}"
        if not cell:
            raise InvalidInput(f"{where} is empty. Fill it in, or remove the row")
        notations = [self._notation] if self._notation else [numerals.POINT, numerals.COMMA]
        readings = {notation.plain(cell) for notation in notations} - {None}
        if len(readings) > 1:
            raise InvalidInput(f"{where}: {cell!r} may have decimals or thousands. Save the numbers ungrouped")
        if not readings and numerals.is_number(cell):
            raise InvalidInput(f"{where}: {cell!r} has another decimal mark than the rest of the file")
        if not readings:
            raise InvalidInput(f"{where}: {cell[:60]!r} is not a plain number. --columns chooses the columns to use")
        return str(readings.pop())

    @cached_property
    def _notation(self) -> numerals.Notation | None:
        """A file has one. Where no number tells which, a point is decimal unless the delimiter hints at the comma."""
        numeric = [column for column in self.columns if numerals.is_number(column[0])]
        shown = numerals.notation_of(itertools.chain(*numeric))
        if shown is None and self.delimiter != ";" and not any("," in cell for cell in itertools.chain(*numeric)):
            return numerals.POINT
        return shown


def read_table(path: Path, expected: Collection[str] = ()) -> Table:
    """`expected` holds names that the header may have, which tell it from a title above it."""
    try:
        with reading(path):
            text = str(sources.read(path), "utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidInput('The table is not in UTF-8. In a spreadsheet, save it as "CSV UTF-8"') from None
    delimiter = _delimiter(text[:_SAMPLED_CHARACTERS])
    rows = [row for row in _rows(text, delimiter, strict=True) if not row.cells[0].startswith("sep=")]
    if not rows:
        raise InvalidInput("The table is empty")
    header, *body = rows[_header_position(rows, expected) :]
    if all(numerals.is_number(cell) for cell in header.cells if cell) and not _counts_columns(header):
        body.insert(0, header)
        header = _Row(0, [str(number + 1) for number in range(_width(header))])
    body = [row for row in body if row.cells != header.cells or not header.line]  # as where files were joined
    if not body:
        raise InvalidInput("The table has no rows below its header")
    width = _width(header)
    cells = list(itertools.chain.from_iterable(_of_width(row, width, delimiter) for row in body))
    names = []
    columns: list[Sequence[str]] = []
    for position, name in enumerate(header.cells[:width]):
        if name and not name.startswith("Unnamed: "):  # or it is a margin, or the row numbers of pandas or R
            names.append(name)
            columns.append(cells[position::width])
    return Table(names, columns, [row.line for row in body], delimiter)


def _of_width(row: _Row, width: int, delimiter: str) -> list[str]:
    """The row's cells, with empty ones added or dropped at its end."""
    if len(row.cells) <= width:
        return row.cells + [""] * (width - len(row.cells))
    if _width(row) > width:
        raise InvalidInput(
            f"Line {row.line} has {_width(row)} cells, and the header {width}. "
            f"A cell that holds {delimiter!r} must be in double quotes"
        )
    return row.cells[:width]


def listed(names: Sequence[str]) -> str:
    return abridged([repr(name) for name in names], _SHOWN)


def _rows(text: str, delimiter: str, strict: bool) -> Iterator[_Row]:
    """Those that are not blank, with their cells stripped."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            stripped = list(map(str.strip, cells))
            if any(stripped):
                yield _Row(line, stripped)
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise InvalidInput(f"Line {line} is not valid CSV ({error}); a quote may be missing or stray") from None


def _delimiter(text: str) -> str:
    """The one that gives most rows the same number of cells, if that is more than one."""

    def agreement(delimiter: str) -> float:
        widths = Counter(len(row.cells) for row in itertools.islice(_rows(text, delimiter, False), _SAMPLED_ROWS))
        return max((count for width, count in widths.items() if width > 1), default=0) / max(widths.total(), 1)

    best = max(_DELIMITERS, key=agreement)
    return best if agreement(best) > 0.25 else ","


def _header_position(rows: list[_Row], expected: Collection[str]) -> int:
    """Titles and notes above a table fill fewer cells than its rows do."""
    top = rows[:_SAMPLED_ROWS]
    filled = [sum(map(bool, row.cells)) for row in top]
    wanted = {name.casefold() for name in expected}
    usual = Counter(reversed(filled)).most_common(1)[0][0]
    full = [position for position, count in enumerate(filled) if count >= max(usual - 1, min(usual, 2))]
    named = (position for position in full[:10] if wanted.intersection(map(str.casefold, top[position].cells)))
    return next(named, full[0])


def _counts_columns(header: _Row) -> bool:
    """Whether these are the names that pandas gives to columns that have none."""
    names = [cell for cell in header.cells if cell]
    return len(names) > 2 and names == [str(number) for number in range(len(names))]


def _width(row: _Row) -> int:
    return max(position for position, cell in enumerate(row.cells, 1) if cell)


def _parsed(numerals: Sequence[str]) -> Array:
    try:
        return np.fromiter(map(int, numerals), np.int64)
    except (ValueError, OverflowError):
        return np.fromiter(map(float, numerals), np.float64)
