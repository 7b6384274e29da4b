"""Measuring, cutting and trimming strings."""

from __future__ import annotations

from graphport.ir import Tensor, op, where
from graphport.maths.rows import Rows, positions
from graphport.maths.text.spelling import Bytes
from graphport.maths.text.strings import join_rows

WHITESPACE = b" \t\n\v\f\r"


def byte_lengths(x: Tensor) -> Tensor:
    return Bytes.of(x.reshape(-1)).rows.lengths.reshape(x.dims())


def character_lengths(x: Tensor) -> Tensor:
    text = Bytes.of(x.reshape(-1))
    is_lead = (text.codes < 0x80) | (text.codes >= 0xC0)
    return text.rows.sums(is_lead).reshape(x.dims())


def substrings(units: Tensor, rows: Rows, start: Tensor, size: Tensor) -> Tensor:
    """Up to `size` of each string's bytes or characters, as one string.

    A negative start counts from the end, and a negative size takes all the rest.
    """
    start = where(start < 0, start + rows.lengths, start)
    start = op.Min(op.Max(start, 0), rows.lengths)
    rest = rows.lengths - start
    cut = Rows(where(size < 0, rest, op.Min(size, rest)))
    return join_rows(units[cut.counting_from(rows.starts + start)], cut)


def strip(x: Tensor) -> Tensor:
    """Without the ASCII whitespace at either end."""
    text = Bytes.of(x.reshape(-1))
    rows = text.rows
    is_solid = ~text.among(WHITESPACE)
    seen = rows.running(is_solid)
    is_inner = (seen > 0) & (seen < rows.sums(is_solid)[rows.ids])
    is_kept = is_solid | is_inner
    return Bytes(text.codes[positions(is_kept)], Rows(rows.sums(is_kept))).strings().reshape(x.dims())
