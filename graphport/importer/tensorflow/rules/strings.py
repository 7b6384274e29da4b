"""Splitting, joining and cutting strings."""

from collections.abc import Sequence

import numpy as np

from graphport.importer.tensorflow.registry import Static, tf_rule
from graphport.importer.tensorflow.rules.text import (
    Bytes,
    characters,
    join_columns,
    join_rows,
    joined,
    literal,
    split,
)
from graphport.ir import Tensor, arange, concat, constant, full, op, vector, where
from graphport.maths.axes import from_front, index, ranked
from graphport.maths.rows import Rows, positions, stable_order

_WHITESPACE = b" \t\n\v\f\r"


@tf_rule("StringJoin")
def string_join(inputs: Sequence[Tensor], *, separator: str) -> Tensor:
    return joined(*[piece for x in inputs for piece in (separator, x)][1:])


@tf_rule("ReduceJoin")
def reduce_join(x: Tensor, axes: Static[list[int]], *, keep_dims: bool, separator: str) -> Tensor:
    """The first of `axes` is joined first."""
    reduced = [from_front(axis, x) for axis in reversed(axes)]
    kept = [axis for axis in range(x.rank) if axis not in reduced]
    outer, inner = (vector([x.dim(axis) for axis in group]) for group in (kept, reduced))
    y = join_columns(x.transpose(kept + reduced).reshape(outer.prod(), inner.prod()), separator).reshape(outer)
    return y.unsqueeze(reduced) if keep_dims else y


@tf_rule("UnsortedSegmentJoin")
def segment_join(x: Tensor, ids: Tensor, count: Tensor, *, separator: str) -> Tensor:
    inner = x.dims(ids.rank)
    cells = (index(ids).reshape(-1, 1) * inner.prod() + arange(inner.prod())).reshape(-1)
    rows = Rows.from_ids(cells, index(count) * inner.prod())
    parts = x.reshape(-1)[stable_order(cells)]
    has_begun = rows.running(~parts.eq(literal(""))) > 0  # no separator follows the empty strings that lead
    return join_rows(parts[positions(has_begun)], Rows(rows.sums(has_begun)), separator).reshape(count, inner)


@tf_rule("StringSplitV2")
def split_at_separator(x: Tensor, separator: Static[bytes], *, maxsplit: int) -> tuple[Tensor, Tensor, Tensor]:
    x = ranked(x, 1)
    if maxsplit == 0:
        return _sparse(x, Rows(full(x.dims(), 1, np.int64)))
    if separator:
        return _sparse(*split(x, [separator], keep_empty=True, most=maxsplit if maxsplit > 0 else None))
    return _sparse(*(_first_words(x, maxsplit) if maxsplit > 0 else split(x, _each(_WHITESPACE), keep_empty=False)))


def _first_words(x: Tensor, count: int) -> tuple[Tensor, Rows]:
    """Up to `count` words, and after that many all the rest, though it be empty."""
    text = Bytes.of(x)
    rows = text.rows
    is_space = text.among(_WHITESPACE)
    begins = ~is_space & (rows.columns.eq(0) | is_space[arange(is_space.dim(0)) - 1])
    words = rows.sums(begins)
    numbers = rows.running(begins) - 1
    pieces = Rows(where(words < count, words, count + 1))
    kept = positions(~is_space | (numbers >= count))
    owners = (pieces.starts[rows.ids] + op.Min(numbers, count))[kept]
    return Bytes(text.codes[kept], Rows.from_ids(owners, pieces.splits[-1])).strings(), pieces


@tf_rule("StringSplit")
def split_at_any(x: Tensor, delimiters: Static[bytes], *, skip_empty: bool) -> tuple[Tensor, Tensor, Tensor]:
    x = ranked(x, 1)
    if not delimiters:
        text = Bytes.of(x)
        return _sparse(text.singles(), text.rows)
    pieces, rows = split(x, _each(delimiters), keep_empty=not skip_empty)
    is_empty = x.eq(literal(""))  # such a string has no pieces, even so
    return _sparse(pieces[positions(~is_empty[rows.ids])], Rows(where(is_empty, 0, rows.lengths)))


def _each(delimiters: bytes) -> list[bytes]:
    return [bytes([code]) for code in dict.fromkeys(delimiters)]


def _sparse(values: Tensor, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
    indices, shape = rows.sparse()
    return indices, values, shape


@tf_rule("StringNGrams")
def ngrams(
    tokens: Tensor,
    splits: Tensor,
    *,
    separator: str,
    ngram_widths: Sequence[int],
    left_pad: str,
    right_pad: str,
    pad_width: int,
    preserve_short_sequences: bool,
) -> tuple[Tensor, Tensor]:
    sentences = Rows.from_splits(splits)
    lengths = sentences.lengths[:, None]
    widths = constant(ngram_widths, np.int64)
    pads = widths - 1 if pad_width < 0 else op.Min(widths - 1, pad_width)
    # Each sentence has a run of n-grams for each width, and one more for its whole self if it is too short for all.
    counts = where(tokens.size() > 0, op.Max(lengths + 2 * pads - widths + 1, 0), 0)
    is_short = counts.sum(1, keepdims=True).eq(0) & (lengths > 0) & preserve_short_sequences
    counts = concat([counts, is_short.astype(np.int64)], 1)
    pads = vector(pads, max(pad_width, 0))
    widths = concat([widths.expand(sentences.count, 1), lengths + 2 * pads[-1]], 1)
    runs = Rows(counts.reshape(-1))
    grams = Rows(widths.reshape(-1)[runs.ids])
    kinds = len(ngram_widths) + 1
    places = grams.counting_from(runs.columns - pads[runs.ids % kinds])
    owners = (runs.ids / kinds)[grams.ids]
    cells = where(places < 0, -2, where(places < sentences.lengths[owners], sentences.starts[owners] + places, -1))
    parts = concat([ranked(tokens, 1), literal(left_pad)[None], literal(right_pad)[None]])[cells]
    return join_rows(parts, grams, separator), Rows(counts.sum(1)).splits.astype(splits.dtype)


@tf_rule("StringLength")
def string_length(x: Tensor, *, unit: str) -> Tensor:
    text = Bytes.of(x.reshape(-1))
    lengths = text.rows.lengths if unit == "BYTE" else text.rows.sums((text.codes < 0x80) | (text.codes >= 0xC0))
    return lengths.astype(np.int32).reshape(x.dims())


@tf_rule("Substr")
def substring(x: Tensor, start: Tensor, size: Tensor, *, unit: str) -> Tensor:
    x = x.expand(start.dims())
    start, size = (index(bound).expand(x.dims()).reshape(-1) for bound in (start, size))
    if unit == "BYTE":
        text = Bytes.of(x.reshape(-1))
        units = text.singles()
        rows = text.rows
    else:
        # Only bytes run on to the end
        units, rows = characters(x.reshape(-1))
        size = op.Max(size, 0)
    start = op.Min(op.Max(where(start < 0, start + rows.lengths, start), 0), rows.lengths)
    cut = Rows(where(size < 0, rows.lengths - start, op.Min(size, rows.lengths - start)))
    return join_rows(units[cut.counting_from(rows.starts + start)], cut).reshape(x.dims())


@tf_rule("StringStrip")
def strip(x: Tensor) -> Tensor:
    text = Bytes.of(x.reshape(-1))
    rows = text.rows
    is_solid = ~text.among(_WHITESPACE)
    seen = rows.running(is_solid)
    is_kept = is_solid | ((seen > 0) & (seen < rows.sums(is_solid)[rows.ids]))
    return Bytes(text.codes[positions(is_kept)], Rows(rows.sums(is_kept))).strings().reshape(x.dims())
