"""The bytes and characters of strings, which no op of ONNX reads directly."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graphport.ir import Iteration, Tensor, concat, constant, full, loop, op, stack, where
from graphport.maths.rows import Rows, distinct, positions
from graphport.maths.text.strings import is_empty, join_rows, joined, literal, split


@dataclass(frozen=True)
class Bytes:
    """Strings as numbers from 0 to 255, end to end."""

    codes: Tensor
    rows: Rows

    @staticmethod
    def of(x: Tensor) -> Bytes:
        # Spelling takes a step for each byte of the longest string, so it is done to words, and once to each.
        words, sentences = split(x, [b" "], keep_empty=True)
        spaced = joined(where(sentences.columns > 0, literal(" "), literal("")), words)
        vocabulary, numbers = distinct(concat([spaced, literal("-")[None]]))  # so that it is never empty
        letters = _spell(vocabulary)
        numbers = numbers[:-1]
        spelled = Rows((letters >= 0).astype(np.int64).sum(0)[numbers])
        codes = op.GatherND(letters, stack([spelled.columns, numbers[spelled.ids]], 1)).astype(np.int64)
        return Bytes(codes, Rows(sentences.sums(spelled.lengths).assume(x.shape)))

    def singles(self) -> Tensor:
        """Each byte as a string."""
        return _alphabet()[self.codes]

    def strings(self) -> Tensor:
        return join_rows(self.singles(), self.rows)

    def characters(self) -> tuple[Bytes, Rows]:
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

    def read(_: Tensor, active: Tensor, prefixes: Tensor) -> Iteration:
        targets = words[active]
        codes = full(active.dims(), 0, np.int64)
        for step in (16, 1):
            guesses = joined(prefixes[:, None], alphabet[codes[:, None] + np.arange(1, 16) * step])
            _, ranks = distinct(concat([targets[:, None], guesses], 1).reshape(-1))
            ranks = ranks.reshape(-1, 16)
            codes += (ranks[:, 1:] <= ranks[:, :1]).astype(np.int64).sum(1) * step
        prefixes = joined(prefixes, alphabet[codes])
        unfinished = positions(~prefixes.eq(targets))
        letters = op.ScatterElements(nothing, active, codes.astype(np.int32))
        return unfinished.dim(0) > 0, [active[unfinished], prefixes[unfinished]], [letters]

    active = positions(~is_empty(words))
    return loop(read, [active, full(active.dims(), b"", object)])[2]


def _alphabet() -> Tensor:
    return constant([bytes([code]) for code in range(256)], object)
