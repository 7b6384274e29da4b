"""Splitting a vector of strings into tokens, which come with the rows that they fall into; and n-grams of tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphport.ir import Tensor, arange, concat, constant, full, op, vector, where
from graphport.maths.rows import Rows, positions
from graphport.maths.text.editing import WHITESPACE
from graphport.maths.text.spelling import Bytes
from graphport.maths.text.strings import Text, is_empty, join_rows, literal, split

Tokens = tuple[Tensor, Rows]


def split_as_python(x: Tensor, separator: bytes = b"", most: int | None = None) -> Tokens:
    """As `bytes.split`: with no separator, at runs of whitespace. `most` limits the cuts."""
    if most == 0:
        return x, Rows(full(x.dims(), 1, np.int64))
    if separator:
        return split(x, [separator], keep_empty=True, most=most)
    if most is None:
        return split(x, _each(WHITESPACE), keep_empty=False)
    return _first_words(x, most)


def split_at_any(x: Tensor, delimiters: bytes, keep_empty: bool) -> Tokens:
    """At each of these bytes or, with none, after every byte. An empty string never has a token."""
    if not delimiters:
        text = Bytes.of(x)
        return text.singles(), text.rows
    pieces, rows = split(x, _each(delimiters), keep_empty)
    is_blank = is_empty(x)
    return pieces[positions(~is_blank[rows.ids])], Rows(where(is_blank, 0, rows.lengths))


def _each(delimiters: bytes) -> list[bytes]:
    return [bytes([code]) for code in dict.fromkeys(delimiters)]


def _first_words(x: Tensor, count: int) -> Tokens:
    """Up to `count` words, and after that many all the rest, even if that is empty."""
    text = Bytes.of(x)
    rows = text.rows
    is_space = text.among(WHITESPACE)
    follows_space = is_space[arange(is_space.dim(0)) - 1]
    begins = ~is_space & (rows.columns.eq(0) | follows_space)
    words = rows.sums(begins)
    numbers = rows.running(begins) - 1
    pieces = Rows(where(words < count, words, count + 1))
    kept = positions(~is_space | (numbers >= count))
    owners = (pieces.starts[rows.ids] + op.Min(numbers, count))[kept]
    return Bytes(text.codes[kept], Rows.from_ids(owners, pieces.splits[-1])).strings(), pieces


@dataclass(frozen=True)
class Padding:
    """Tokens that stand before and after each sentence: one fewer than an n-gram's width, but at most `most`."""

    left: Text = ""
    right: Text = ""
    most: int | None = 0


def ngrams(
    tokens: Tensor,
    sentences: Rows,
    widths: Sequence[int],
    separator: Text = " ",
    padding: Padding = Padding(),
    keep_short: bool = False,
) -> Tokens:
    """Each sentence's n-grams, width by width. With `keep_short`, one that is too short for all is its own n-gram."""
    lengths = sentences.lengths[:, None]
    sizes = constant(widths, np.int64)
    pads = sizes - 1 if padding.most is None else op.Min(sizes - 1, padding.most)
    # Each sentence has a run of n-grams for each width, and one more run for its whole self.
    counts = where(tokens.size() > 0, op.Max(lengths + 2 * pads - sizes + 1, 0), 0)
    is_short = counts.sum(1, keepdims=True).eq(0) & (lengths > 0) & keep_short
    counts = concat([counts, is_short.astype(np.int64)], 1)
    pads = vector(pads, padding.most or 0)
    sizes = concat([sizes.expand(sentences.count, 1), lengths + 2 * pads[-1]], 1)
    runs = Rows(counts.reshape(-1))
    grams = Rows(sizes.reshape(-1)[runs.ids])
    runs_each = len(widths) + 1
    places = grams.counting_from(runs.columns - pads[runs.ids % runs_each])
    owners = (runs.ids / runs_each)[grams.ids]
    # The two pads follow the tokens, so their cells are -2 and -1.
    is_before = places < 0
    cells = where(places < sentences.lengths[owners], sentences.starts[owners] + places, -1)
    cells = where(is_before, -2, cells)
    parts = concat([tokens, literal(padding.left)[None], literal(padding.right)[None]])[cells]
    return join_rows(parts, grams, separator), Rows(counts.sum(1))
