"""Taking vectors of strings apart and putting them together, with no more than ONNX's own few string ops."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphport.ir import Tensor, arange, concat, constant, full, loop, op, stack, where
from graphport.maths.rows import Rows, distinct, positions
from graphport.schemas.tensorflow.attributes import string_bytes


def literal(text: str | bytes) -> Tensor:
    return constant(string_bytes(text), object)


def joined(*parts: Tensor | str | bytes) -> Tensor:
    """Concatenate element by element, with broadcasting."""
    first, *rest = (x if isinstance(x, Tensor) else literal(x) for x in parts if isinstance(x, Tensor) or x)
    for part in rest:
        first = op.StringConcat(first, part)
    return first


def join_columns(matrix: Tensor, separator: str | bytes = "") -> Tensor:
    """One string for each row."""
    if separator:
        matrix = joined(where(arange(matrix.dim(1)) > 0, literal(separator), literal("")), matrix)
    blank = full([matrix.dim(0), 1], b"", object)

    def halve(_: Tensor, parts: Tensor) -> Any:
        parts = concat([parts, blank], 1)
        pairs = joined(parts[:, :-1:2], parts[:, 1::2]).assume([matrix.shape[0], None])
        return pairs.dim(1) > 1, [pairs], []

    return loop(halve, [concat([matrix, blank], 1)])[0][:, 0]


def join_rows(parts: Tensor, rows: Rows, separator: str | bytes = "") -> Tensor:
    if separator:
        parts = joined(where(rows.columns > 0, literal(separator), literal("")), parts)
    return join_columns(rows.padded(parts, literal(""), rows.widest))


def split(x: Tensor, delimiters: Iterable[bytes], keep_empty: bool, most: int | None = None) -> tuple[Tensor, Rows]:
    """The pieces of each string, between any of the delimiters. `most` limits the cuts at each of those."""
    count = x.dim(0)
    ids = arange(x.dim(0))
    for delimiter in delimiters:
        is_stray = len(delimiter) == 1 and not delimiter.isascii()
        pieces, counts = op.StringSplit(x, delimiter=delimiter if is_stray else delimiter.decode(), maxsplit=most)
        if keep_empty:  # onnxruntime gives an empty string no piece at all
            pieces = concat([pieces, full([x.dim(0), 1], b"", object)], 1)
            kept = arange(pieces.dim(1)) < op.Max(counts, 1)[:, None]
        else:
            kept = ~pieces.eq(literal(""))
        cells = op.NonZero(kept)
        x = op.GatherND(pieces, cells.transpose())
        ids = ids[cells[0]]
    return x, Rows.from_ids(ids, count)


@dataclass(frozen=True)
class Bytes:
    """Strings as numbers from 0 to 255, end to end."""

    codes: Tensor
    rows: Rows

    @staticmethod
    def of(x: Tensor) -> "Bytes":
        # Spelling takes a step for each byte of the longest string, so it is done to words, and once to each.
        words, sentences = split(x, [b" "], keep_empty=True)
        spaced = joined(where(sentences.columns > 0, literal(" "), literal("")), words)
        vocabulary, numbers = distinct(concat([spaced, literal("-")[None]]))  # so that it is never empty
        letters = _spell(vocabulary)
        numbers = numbers[:-1]
        spelt = Rows((letters >= 0).astype(np.int64).sum(0)[numbers])
        codes = op.GatherND(letters, stack([spelt.columns, numbers[spelt.ids]], 1)).astype(np.int64)
        return Bytes(codes, Rows(sentences.sums(spelt.lengths).assume(x.shape)))

    def singles(self) -> Tensor:
        """Each byte as a string."""
        return _alphabet()[self.codes]

    def strings(self) -> Tensor:
        return join_rows(self.singles(), self.rows)

    def characters(self) -> tuple["Bytes", Rows]:
        """The UTF-8 sequences, and how they fall into the strings. A stray byte counts as one."""
        is_lead = (self.codes < 0x80) | (self.codes >= 0xC0) | self.rows.columns.eq(0)
        runs = self._cut_before(is_lead)
        is_first = is_lead | (runs.columns >= sequence_length(self.codes[runs.starts])[runs.ids])
        return Bytes(self.codes, self._cut_before(is_first)), Rows(self.rows.sums(is_first))

    def among(self, choices: bytes) -> Tensor:
        """Whether each byte is one of these."""
        return constant(np.isin(np.arange(256), list(choices)))[self.codes]

    def _cut_before(self, mask: Tensor) -> Rows:
        return Rows.from_splits(concat([positions(mask), self.codes.dims()]))


def characters(x: Tensor) -> tuple[Tensor, Rows]:
    """Each character as a string."""
    sequences, rows = Bytes.of(x).characters()
    return sequences.strings(), rows


def sequence_length(lead: Tensor) -> Tensor:
    """The number of bytes in the UTF-8 sequence that each byte begins."""
    return (lead[:, None] >= constant([0, 0xC0, 0xE0, 0xF0])).astype(np.int64).sum(1)


def _spell(words: Tensor) -> Tensor:
    """The bytes as [place, word], and -1 past a word's end.

    No op reads a byte, but Unique sorts. So each byte is found by search, half at a time: it is the greatest that can
    follow the bytes before it without passing the word in order.
    """
    alphabet = _alphabet()
    nothing = full(words.dims(), -1, np.int32)

    def read(_: Tensor, active: Tensor, prefixes: Tensor) -> Any:
        targets = words[active]
        codes = full(active.dims(), 0, np.int64)
        for step in (16, 1):
            guesses = joined(prefixes[:, None], alphabet[codes[:, None] + np.arange(1, 16) * step])
            ranks = distinct(concat([targets[:, None], guesses], 1).reshape(-1))[1].reshape(-1, 16)
            codes += (ranks[:, 1:] <= ranks[:, :1]).astype(np.int64).sum(1) * step
        prefixes = joined(prefixes, alphabet[codes])
        unfinished = positions(~prefixes.eq(targets))
        letters = op.ScatterElements(nothing, active, codes.astype(np.int32))
        return unfinished.dim(0) > 0, [active[unfinished], prefixes[unfinished]], [letters]

    active = positions(~words.eq(literal("")))
    return loop(read, [active, full(active.dims(), b"", object)])[2]


def _alphabet() -> Tensor:
    return constant([bytes([code]) for code in range(256)], object)
