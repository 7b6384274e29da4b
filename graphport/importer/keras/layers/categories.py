"""The layers that turn words, ids and numbers into categories."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.keras.policies import Policy
from graphport.importer.keras.registry import rule
from graphport.importer.keras.values import Version
from graphport.ir import Array, Tensor, arange, constant, op, where
from graphport.maths import crosses
from graphport.maths.checks import checked, in_range
from graphport.maths.indexing import one_hot
from graphport.maths.rows import Rows
from graphport.maths.segments import bincount
from graphport.maths.sorting import bucketize
from graphport.maths.tables import Entries, lookup
from graphport.maths.text import hashing, numerals, regex, spelling, tokens, unicode
from graphport.maths.text.strings import encoded, literal

Token = str | int
Listed = Sequence[Token] | None
Salt = int | Sequence[int] | None

_OLD_MODES = {"binary": "multi_hot", "tf-idf": "tf_idf"}
_PUNCTUATION = r"""[!"#$%&()\*\+,-\./:;<=>?@\[\\\]^_`{|}~\']"""
_BOOKKEEPING = ["has_input_vocabulary", "vocabulary_dtype", "encoding", "sparse"]


# Encodings


def _encoded(indices: Tensor, mode: str, depth: int, dtype: DTypeLike, weights: Tensor | None = None) -> Tensor:
    """Indices as they are, each as a vector, or each sample's as one vector. Those from `depth` on are dropped."""
    mode = _OLD_MODES.get(mode, mode)
    if mode == "int":
        return indices.astype(dtype)
    if mode == "one_hot":
        if indices.rank > 1 and indices.shape[-1] == 1:
            indices = indices.squeeze(-1)
        return one_hot(indices, constant(depth), constant(1, dtype), constant(0, dtype))
    if indices.rank > 2:
        raise Unsupported(f"graphport implements output_mode={mode!r} for inputs of up to two axes")
    if indices.rank < 2:
        return _encoded(indices.reshape(1, -1), mode, depth, dtype, weights)[0]
    rows = arange(indices.dim(0))[:, None].expand(indices.dims())
    return _counted(indices.reshape(-1), rows.reshape(-1), indices.dim(0), mode, depth, dtype, weights)


def _counted(
    indices: Tensor,
    rows: Tensor,
    height: Tensor,
    mode: str,
    depth: int,
    dtype: DTypeLike,
    weights: Tensor | None = None,
) -> Tensor:
    if mode not in ("multi_hot", "count", "tf_idf"):
        raise Unsupported(f"graphport does not implement output_mode={mode!r}")
    each = constant([], np.float32) if weights is None else weights.reshape(-1)
    counts = bincount(indices.astype(np.int64), constant(depth), each, mode == "multi_hot", rows, height)
    return counts.astype(dtype).assume([None, depth])


@rule("CategoryEncoding", ignores=["sparse"])
def category_encoding(
    x: Tensor,
    count_weights: Tensor | None = None,
    *,
    num_tokens: int,
    output_mode: str,
    policy: Policy,
    version: Version,
) -> Tensor:
    indices = x.astype(np.int64)
    if version < (3, 0):
        indices = in_range(indices, num_tokens, "the categories")
    return _encoded(indices, output_mode, num_tokens, policy.dtype or np.float32, count_weights)


@rule("Discretization", ignores=["epsilon", "sparse"])
def discretization(
    x: Tensor,
    *,
    bin_boundaries: Sequence[float] | None,
    num_bins: int | None = None,
    summary: Tensor | None = None,
    output_mode: str = "int",
    policy: Policy,
    version: Version,
) -> Tensor:
    if bin_boundaries is None:
        if summary is None or summary.known is None or num_bins is None:
            raise InvalidModel("it has no bin boundaries; it was saved before `adapt`")
        bin_boundaries = _quantiles(summary.known, num_bins)
    indices = bucketize(x, list(bin_boundaries))
    dtype = np.int32 if version >= (3, 12) and output_mode == "int" else policy.dtype or np.int64
    return _encoded(indices, output_mode, len(bin_boundaries) + 1, dtype)


def _quantiles(summary: Array, count: int) -> list[float]:
    """The boundaries of equally full bins, from the values and the weights that Keras 2's `adapt` has kept."""
    values, weights = summary
    if values.size >= count:
        shares = 1 / count + np.arange(0, 1, 1 / count)
        values = np.interp(shares, weights.cumsum() / weights.sum(), values).astype(np.float32)
    return list(values[:-1].tolist())


# Hashes


def _hashed(x: Tensor, bins: int, salt: Salt) -> Tensor:
    """Numbers are hashed by their decimal digits."""
    text = x if x.dtype == object else numerals.to_text(x.astype(np.int64))
    if salt is None:
        return hashing.hash_buckets(text, bins)
    key = [salt, salt] if isinstance(salt, int) else salt
    return hashing.hash_buckets(text, bins, functools.partial(hashing.siphash, key=key))


@rule("Hashing", ignores=["sparse"])
def hash_into_bins(
    x: Tensor,
    *,
    num_bins: int,
    mask_value: Token | None = None,
    salt: Salt = None,
    output_mode: str = "int",
    policy: Policy,
) -> Tensor:
    if mask_value is None or num_bins == 1:
        indices = _hashed(x, num_bins, salt)
    else:
        indices = where(_equals(x, mask_value), 0, _hashed(x, num_bins - 1, salt) + 1)
    return _encoded(indices, output_mode, num_bins, policy.dtype or np.int64)


@rule("HashedCrossing", ignores=["sparse"])
def hashed_crossing(inputs: Sequence[Tensor], *, num_bins: int, output_mode: str = "int", policy: Policy) -> Tensor:
    features = [x if x.dtype == object else x.astype(np.int64) for x in inputs]
    indices = crosses.hashed([x.reshape(-1) for x in features], num_bins).reshape(inputs[0].dims())
    return _encoded(indices, output_mode, num_bins, policy.dtype or np.int64)


def _equals(x: Tensor, token: Token) -> Tensor:
    return x.eq(literal(token) if isinstance(token, str) else token)


# Vocabularies


@dataclass(frozen=True)
class _Vocabulary:
    """The indices are the mask token's, if outputs are indices; then those for unknown tokens; then the tokens'."""

    tokens: Array
    mask_token: Token | None
    first_unknown: int
    unknown_count: int

    @classmethod
    def of(
        cls,
        listed: Listed,
        size: int | None,
        *,
        is_text: bool,
        mask_token: Token | None,
        oov_token: Token | None,
        unknown_count: int,
        mode: str,
    ) -> _Vocabulary:
        if not isinstance(listed, list | np.ndarray):
            raise Unsupported(
                "its vocabulary is not in the file: an .h5 file has no place for one that was adapted, or read from "
                "another file. Save the model as .keras"
            )
        first_unknown = int(mask_token is not None and mode == "int")
        special = [mask_token] * first_unknown + [oov_token] * unknown_count
        words = [str(word) if is_text else int(word) for word in listed]
        if words[: len(special)] == special:
            words = words[len(special) :]
        if size is not None and size != len(special) + len(words):
            raise InvalidModel(f"its vocabulary has {len(special) + len(words)} tokens, but should have {size}")
        array = np.array([encoded(str(word)) for word in words], object) if is_text else np.array(words, np.int64)
        return cls(array, mask_token, first_unknown, unknown_count)

    @property
    def first_token(self) -> int:
        return self.first_unknown + self.unknown_count

    @property
    def size(self) -> int:
        return self.first_token + self.tokens.size

    def indices(self, x: Tensor, salt: Salt = None, hashes_numbers: bool = False) -> Tensor:
        known = Entries(self.tokens, np.arange(self.first_token, self.size))
        found = lookup(known, x, constant(self.first_unknown if self.unknown_count == 1 else -1))
        if self.unknown_count > 1:
            is_hashed = x.dtype == object or hashes_numbers
            bucket = _hashed(x, self.unknown_count, salt) if is_hashed else x % self.unknown_count
            found = where(found < 0, bucket + self.first_unknown, found)
        if self.mask_token is not None:  # an encoding drops an index that is too large
            masked = 0 if self.first_unknown else np.iinfo(np.int32).max
            found = where(_equals(x, self.mask_token), masked, found)
        if self.unknown_count == 0:
            found = checked(found, found >= 0, "every token must be in the vocabulary")
        return found

    def words(self, indices: Tensor, oov_token: Token) -> Tensor:
        def as_tensor(token: Token) -> Tensor:
            return literal(token) if isinstance(token, str) else constant(token)

        known = Entries(np.arange(self.first_token, self.size), self.tokens)
        found = lookup(known, indices, as_tensor(oov_token))
        return found if self.mask_token is None else where(indices.eq(0), as_tensor(self.mask_token), found)


@rule("StringLookup", "IntegerLookup", ignores=_BOOKKEEPING)
def look_up(
    x: Tensor,
    *,
    vocabulary: Listed = None,
    vocabulary_size: int | None = None,
    max_tokens: int | None = None,
    pad_to_max_tokens: bool = False,
    num_oov_indices: int,
    mask_token: Token | None = None,
    oov_token: Token,
    oov_method: str = "floormod",
    salt: Salt = None,
    idf_weights: Tensor | Sequence[float] | None = None,
    invert: bool = False,
    output_mode: str = "int",
    kind: str,
    policy: Policy,
    version: Version,
) -> Tensor:
    mode = _OLD_MODES.get(output_mode, output_mode)
    table = _Vocabulary.of(
        vocabulary,
        vocabulary_size,
        is_text=kind == "StringLookup",
        mask_token=mask_token,
        oov_token=oov_token,
        unknown_count=num_oov_indices,
        mode=mode,
    )
    if invert:
        return table.words(x.astype(np.int64), oov_token)
    keys = x if kind == "StringLookup" else x.astype(np.int64)
    indices = table.indices(keys, salt, hashes_numbers=oov_method == "farmhash")
    if mode == "int":
        return indices
    depth = max_tokens if pad_to_max_tokens and max_tokens else table.size
    vectors = _encoded(indices, mode, depth, _encoding_type(version))
    return _weighted(vectors, idf_weights, table, vocabulary) if mode == "tf_idf" else vectors


@rule("TextVectorization", ignores=_BOOKKEEPING)
def text_vectorization(
    text: Tensor,
    *,
    vocabulary: Listed = None,
    vocabulary_size: int | None = None,
    max_tokens: int | None = None,
    pad_to_max_tokens: bool = False,
    standardize: str | None,
    split: str | None,
    ngrams: int | Sequence[int] | None = None,
    output_mode: str = "int",
    output_sequence_length: int | None = None,
    idf_weights: Tensor | Sequence[float] | None = None,
    version: Version,
) -> Tensor:
    mode = _OLD_MODES.get(output_mode, output_mode)
    table = _Vocabulary.of(
        vocabulary, vocabulary_size, is_text=True, mask_token="", oov_token="[UNK]", unknown_count=1, mode=mode
    )
    words, rows = _tokens(_standardized(text, standardize), split)
    if ngrams is not None:
        widths = range(1, ngrams + 1) if isinstance(ngrams, int) else ngrams
        words, rows = tokens.ngrams(words, rows, list(widths))
    indices = table.indices(words)
    if mode == "int":
        width = rows.widest if output_sequence_length is None else constant(output_sequence_length)
        result = rows.padded(indices, constant(0), width).assume([None, output_sequence_length])
    else:
        depth = max_tokens if pad_to_max_tokens and max_tokens else table.size
        result = _counted(indices, rows.ids, rows.count, mode, depth, _encoding_type(version))
        result = _weighted(result, idf_weights, table, vocabulary) if mode == "tf_idf" else result
    is_one_sample = text.rank == (1 if split is None else 0)
    return result[0] if is_one_sample else result.assume([text.shape[0], None])


def _standardized(text: Tensor, how: str | None) -> Tensor:
    if how not in (None, "lower", "strip_punctuation", "lower_and_strip_punctuation"):
        raise Unsupported("its `standardize` is Python code; give the layer in custom_layers, or start after it")
    if how and how.startswith("lower"):
        text = unicode.change_ascii_case(text, "lower")
    if how and how.endswith("punctuation"):
        text = regex.replace(text, _PUNCTUATION, "")
    return text


def _tokens(text: Tensor, split: str | None) -> tuple[Tensor, Rows]:
    if split not in (None, "whitespace", "character"):
        raise Unsupported("its `split` is Python code; give the layer in custom_layers, or start after it")
    if text.rank > 2:
        raise Unsupported("graphport implements it for inputs of up to two axes")
    if split is None:
        matrix = op.Flatten(text, axis=text.rank - 1)
        return matrix.reshape(-1), Rows(matrix.dim(1).expand(matrix.dim(0)))
    sentences = text.squeeze(1) if text.rank == 2 else text.reshape(-1)
    return tokens.split_as_python(sentences) if split == "whitespace" else spelling.characters(sentences)


def _encoding_type(version: Version) -> type:
    return np.int64 if version >= (3, 0) else np.float32


def _weighted(
    counts: Tensor, idf_weights: Tensor | Sequence[float] | None, table: _Vocabulary, vocabulary: Listed
) -> Tensor:
    """Saved weights have one for each index. Given ones may lack those of unknown tokens, which get the mean."""
    counts = counts.astype(np.float32)
    if isinstance(idf_weights, Tensor):
        return counts * idf_weights
    weights = np.array(idf_weights, np.float32)
    front = np.full(table.size - len(vocabulary or ()), weights.mean(), np.float32)
    back = np.zeros(int(counts.shape[-1]) - table.size, np.float32)
    return counts * np.concatenate([front, weights, back])
