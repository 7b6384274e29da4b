"""The two operators with which projection models, such as Smart Reply, turn text into features."""

from collections.abc import Iterator

import numpy as np

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.tflite.driver import RULES
from graphport.ir import Tensor, arange, concat, constant, full, op, stack
from graphport.maths import bits
from graphport.maths.checks import checked
from graphport.maths.rows import Rows
from graphport.maths.text import hashing, regex, strings, tokens
from graphport.maths.text.spelling import Bytes

_MOST_GRAMS = 1024  # that begin at one word
_LONGEST_GRAM = 16


@RULES.on("SKIP_GRAM")
def skip_gram(x: Tensor, *, ngram_size: int, max_skip_size: int, include_all_ngrams: bool) -> Tensor:
    """The runs of words in one sentence, with up to `max_skip_size` left out between neighbors."""
    if not 0 < ngram_size <= _LONGEST_GRAM or not 0 <= max_skip_size < _MOST_GRAMS ** (1 / max(ngram_size - 1, 1)):
        raise Unsupported(f"its grams are longer than {_LONGEST_GRAM}, or more than {_MOST_GRAMS} to a word")
    sentence = x.reshape(-1)[:1]
    is_indented = regex.full_match(sentence, r"(?s)[ \t-\r].*")
    sentence = checked(sentence, ~is_indented, "the sentence must not begin with a space: LiteRT would lose a word")
    words, _ = tokens.split_as_python(sentence)
    count = words.dim(0)
    grams = [gram for gram in _grams([0], ngram_size, max_skip_size) if include_all_ngrams or len(gram) == ngram_size]

    firsts = arange(count)
    spelled = []
    for gram in grams:
        parts = [words[op.Min(firsts + offset, count - 1)] for offset in gram]
        spelled.append(strings.joined(*parts, separator=" "))
    fits = (firsts[:, None] + [gram[-1] for gram in grams] < count) & (count >= ngram_size)
    return op.Compress(stack(spelled, 1), fits.reshape(-1))


def _grams(offsets: list[int], size: int, max_skip: int) -> Iterator[list[int]]:
    """The offsets of the words in each gram that begins with these, in LiteRT's order."""
    if len(offsets) < size:
        for step in range(1, max_skip + 2):
            yield from _grams([*offsets, offsets[-1] + step], size, max_skip)
    yield offsets


@RULES.on("LSH_PROJECTION")
def lsh_projection(seeds: Tensor, x: Tensor, weights: Tensor | None = None, *, type: str) -> Tensor:
    """For each seed one bit: the sign of the weighted sum of the hashes of that seed with each row of x."""
    if type == "UNKNOWN" or x.dtype == object:
        raise InvalidModel("it must be sparse or dense, and hash numbers")
    salts = _octets(seeds.reshape(-1, 1))[:, None].expand(1, x.dim(0), 1)
    rows = _octets(x.reshape(x.dim(0), -1))[None].expand(seeds.size(), 1, 1)
    keys = concat([salts, rows], 2)
    lengths = full(seeds.size() * x.dim(0), keys.dim(2), np.int64)
    hashes = hashing.fingerprint(Bytes(keys.reshape(-1), Rows(lengths))).astype(np.int64)
    terms = hashes.reshape(seeds.size(), x.dim(0)).astype(np.float64)
    if weights is not None:
        terms *= weights.astype(np.float64)
    signs = (terms.sum(1) > 0).astype(np.int64)
    if type == "DENSE":
        return signs

    # Each row of seeds gives one number, in a range of its own.
    width = int(seeds.shape[1])
    numbers = (signs.reshape(seeds.dims()) * constant(1 << np.arange(width)[::-1])).sum(1)
    return numbers + arange(seeds.dim(0)) * (1 << width)


def _octets(matrix: Tensor) -> Tensor:
    """The bytes of each row."""
    return bits.bitcast(matrix, np.dtype(np.uint8)).reshape(matrix.dim(0), -1).astype(np.int64)
