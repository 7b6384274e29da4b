"""TensorFlow's string hashes, bit for bit in uint64 arithmetic, and the feature crosses that are built on them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphport.errors import InvalidModel
from graphport.importer.tensorflow.registry import Static, tf_rule
from graphport.importer.tensorflow.rules.text import Bytes, joined
from graphport.ir import Tensor, constant, full, loop, op, vector, where
from graphport.maths.axes import ranked
from graphport.maths.rows import Rows

_K0 = 0xC3A5C85C97CB3127
_K1 = 0xB492B66FBE98F273
_K2 = 0x9AE16A3B2F90404F
_MURMUR = 0xC6A4A7935BD1E995
_SIP = 0x736F6D6570736575, 0x646F72616E646F6D, 0x6C7967656E657261, 0x7465646279746573
_ALL = 2**64 - 1

Feature = tuple[Tensor, Rows]  # the values, and how they fall into examples


class Words:
    """Reads each of a vector of strings as little-endian 64-bit words, with zeros outside it."""

    def __init__(self, strings: Tensor) -> None:
        text = Bytes.of(strings)
        self.lengths, self.size = text.rows.lengths, _unsigned(text.rows.lengths)
        self._starts = text.rows.starts
        self._end = text.codes.dim(0)
        ahead = op.Range(0, self._end + 1, 1)[:, None] + np.arange(8)
        left = vector(self.lengths[text.rows.ids] - text.rows.columns, 0)
        codes = _unsigned(where(constant(np.arange(8)) < left[:, None], vector(text.codes, [0] * 8)[ahead], 0))
        self._words = codes[:, 0]
        for k in range(1, 8):
            self._words |= _left(codes[:, k], 8 * k)

    def at(self, offset: Any) -> Tensor:
        cells = self._starts + offset
        return self._words[where((cells >= self._starts) & (self.lengths > offset), cells, self._end)]

    def from_end(self, offset: int) -> Tensor:
        return self.at(self.lengths - offset)

    def fill(self, number: int) -> Tensor:
        return full(self.lengths.dims(), np.uint64(number & _ALL), np.uint64)

    def fold(self, step: Callable[..., Sequence[Tensor]], state: Sequence[Tensor], rounds: Tensor) -> list[Tensor]:
        """Apply `step(i, *state)` to each string for its own number of rounds."""

        def body(i: Tensor, *before: Tensor) -> Any:
            return (
                None,
                [where(i < rounds, new, old).assume(old.shape) for new, old in zip(step(i, *before), before)],
                [],
            )

        return loop(body, state, trips=vector(0, rounds).max())


@tf_rule("StringToHashBucketFast", "StringToHashBucketStrong", "StringToHashBucket")
def hash_bucket(x: Tensor, *, num_buckets: int, key: Sequence[int] = (), op_name: str) -> Tensor:
    if num_buckets < 1:
        raise InvalidModel(f"its num_buckets must be positive, not {num_buckets}")
    words = Words(x.reshape(-1))
    hashes = _sip(words, key) if op_name.endswith("Strong") else _farm(words) if "Fast" in op_name else _murmur(words)
    return (hashes % num_buckets).astype(np.int64).reshape(x.dims())


def _farm(s: Words) -> Tensor:
    """FarmHash's Fingerprint64, which has a formula for each range of lengths."""
    factor = s.size * 2 + _K2
    first = s.at(0)
    last = s.from_end(8)
    low = (first & 0xFF) + _left(s.at(s.lengths / 2) & 0xFF, 8)
    to_3 = _shift_mix(low * _K2 ^ (s.size + _left(s.from_end(1), 2)) * _K0) * _K2
    to_7 = _mix(s.size + _left(first & 0xFFFFFFFF, 3), s.from_end(4), factor)
    to_16 = _mix(_rotate(last, 37) * factor + first + _K2, (_rotate(first + _K2, 25) + last) * factor, factor)

    def mix_four(a: Tensor, b: Tensor, c: Tensor, d: Tensor, salt: Any) -> tuple[Tensor, Tensor]:
        y = _rotate(a + b, 43) + _rotate(c, 30) + d
        return y, _mix(y, a + _rotate(b + salt, 18) + c, factor)

    a = first * where(s.lengths <= 32, constant(_K1, np.uint64), constant(_K2, np.uint64))
    y, to_32 = mix_four(a, s.at(8), last * factor, s.from_end(16) * _K2, _K2)
    _, to_64 = mix_four(
        s.at(16) * factor, s.at(24), (y + s.from_end(32)) * factor, (to_32 + s.from_end(24)) * factor, a
    )
    result = _farm_long(s)
    for limit, hashes in ((64, to_64), (32, to_32), (16, to_16), (7, to_7), (3, to_3), (0, s.fill(_K2))):
        result = where(s.lengths <= limit, hashes, result)
    return result


def _farm_long(s: Words) -> Tensor:
    def weak(block: Sequence[Tensor], a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        a += block[0]
        total = a + block[1] + block[2]
        return total + block[3], _rotate(b + a + block[3], 21) + _rotate(total, 44) + a

    def absorb(offset: Tensor, state: Sequence[Tensor], factor: Any, boost: int) -> list[Tensor]:
        x, y, z, v0, v1, w0, w1 = state
        block = [s.at(offset + 8 * k) for k in range(8)]
        x = _rotate(x + y + v0 + block[1], 37) * factor ^ w1 * boost
        y = _rotate(y + v1 + block[6], 42) * factor + v0 * boost + block[5]
        z = _rotate(z + w0, 33) * factor
        return [z, y, x, *weak(block[:4], v1 * factor, x + w0), *weak(block[4:], z + w1, y + block[2])]

    y = s.fill(81 * _K1 + 113)
    state = [s.fill(81 * _K2) + s.at(0), y, _shift_mix(y * _K2 + 113) * _K2, *[s.fill(0)] * 4]
    x, y, z, v0, v1, w0, w1 = s.fold(lambda i, *now: absorb(i * 64, now, _K1, 1), state, (s.lengths - 1) / 64)
    factor = _left(z & 0xFF, 1) + _K1
    w0 = w0 + _unsigned((s.lengths - 1) % 64)
    x, y, z, v0, v1, w0, w1 = absorb(s.lengths - 64, [x, y, z, v0 + w0, v1, v0 + w0 + w0, w1], factor, 9)
    return _mix(_mix(v0, w0, factor) + _shift_mix(y) * _K0 + z, _mix(v1, w1, factor) + x, factor)


def _sip(s: Words, key: Sequence[int]) -> Tensor:
    """SipHash-2-4."""

    def stir(rounds: int, a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> list[Tensor]:
        for _ in range(rounds):
            for turn_b, turn_d in ((13, 16), (17, 21)):
                a = a + b
                c = c + d
                b = _rotate(b, 64 - turn_b) ^ a
                d = _rotate(d, 64 - turn_d) ^ c
                a, c = c, _rotate(a, 32)
        return [a, b, c, d]

    def absorb(i: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> list[Tensor]:
        word = s.at(i * 8) | where(i.eq(s.lengths / 8), _left(s.size, 56), 0)
        a, b, c, d = stir(2, a, b, c, d ^ word)
        return [a ^ word, b, c, d]

    a, b, c, d = s.fold(absorb, [s.fill(seed ^ key[k % 2]) for k, seed in enumerate(_SIP)], s.lengths / 8 + 1)
    a, b, c, d = stir(4, a, b, c ^ 0xFF, d)
    return a ^ b ^ c ^ d


def _murmur(s: Words) -> Tensor:
    """MurmurHash64A."""

    def absorb(i: Tensor, state: Tensor) -> list[Tensor]:
        word = s.at(i * 8)
        return [(state ^ where(i < s.lengths / 8, _shift_mix(word * _MURMUR) * _MURMUR, word)) * _MURMUR]

    (state,) = s.fold(absorb, [s.size * _MURMUR ^ 0xDECAFCAFFE], (s.lengths + 7) / 8)
    return _shift_mix(_shift_mix(state) * _MURMUR)


def _mix(u: Tensor, v: Tensor, factor: Tensor) -> Tensor:
    return _shift_mix((v ^ _shift_mix((u ^ v) * factor)) * factor) * factor


def _shift_mix(x: Tensor) -> Tensor:
    return x ^ op.BitShift(x, 47, direction="RIGHT")


def _rotate(x: Tensor, bits: int) -> Tensor:
    """To the right."""
    return op.BitShift(x, bits, direction="RIGHT") | _left(x, 64 - bits)


def _left(x: Tensor, bits: int) -> Tensor:
    return op.BitShift(x, bits, direction="LEFT")


def _unsigned(x: Tensor) -> Tensor:
    return x.astype(np.uint64)


@tf_rule("SparseCross", "SparseCrossV2")
def sparse_cross(
    indices: Sequence[Tensor],
    values: Sequence[Tensor],
    shapes: Sequence[Tensor],
    dense: Sequence[Tensor],
    separator: Static[bytes] = b"_X_",
    *,
    hashed_output: bool = False,
    num_buckets: int = 0,
    hash_key: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    parts, rows = _combinations([*map(_sparse_feature, indices, values, shapes), *map(_dense_feature, dense)])
    crossed_indices, shape = rows.sparse()
    return crossed_indices, _hashed(parts, hash_key, num_buckets) if hashed_output else _spelt(parts, separator), shape


@tf_rule("RaggedCross")
def ragged_cross(
    ragged_values: Sequence[Tensor],
    splits: Sequence[Tensor],
    indices: Sequence[Tensor],
    values: Sequence[Tensor],
    shapes: Sequence[Tensor],
    dense: Sequence[Tensor],
    *,
    input_order: str,
    hashed_output: bool,
    num_buckets: int,
    hash_key: int,
    out_row_splits_type: np.dtype[Any],
) -> tuple[Tensor, Tensor]:
    waiting = {
        "R": list(zip(ragged_values, map(Rows.from_splits, splits))),
        "S": list(map(_sparse_feature, indices, values, shapes)),
        "D": list(map(_dense_feature, dense)),
    }
    parts, rows = _combinations([waiting[kind].pop(0) for kind in input_order])
    crossed = _hashed(parts, hash_key, num_buckets) if hashed_output else _spelt(parts, b"_X_")
    return crossed, rows.splits.astype(out_row_splits_type)


def _sparse_feature(indices: Tensor, values: Tensor, shape: Tensor) -> Feature:
    return values, Rows.from_ids(ranked(indices, 2)[:, 0], shape[0])


def _dense_feature(x: Tensor) -> Feature:
    return x.reshape(-1), Rows(full(x.dim(0), x.dim(1), np.int64))


def _combinations(features: Sequence[Feature]) -> tuple[list[Tensor], Rows]:
    """Every way to take one value of each feature in an example. The last feature changes fastest."""
    counts = features[0][1].lengths
    for _, own in features[1:]:
        counts *= own.lengths
    rows = Rows(counts)
    parts = []
    number = rows.columns
    for values, own in reversed(features):
        choices = own.lengths[rows.ids]
        parts.append(values[own.starts[rows.ids] + number % choices])
        number /= choices
    return parts[::-1], rows


def _hashed(parts: Sequence[Tensor], key: int, buckets: int) -> Tensor:
    state = constant(key & _ALL, np.uint64)
    for part in parts:
        fingerprint = _farm(Words(part)) if part.dtype == object else _unsigned(part)
        state = (state ^ _MURMUR ^ _shift_mix(fingerprint * _MURMUR) * _MURMUR) * _MURMUR
        state = _shift_mix(_shift_mix(state) * _MURMUR)
    return (state % (buckets if buckets > 0 else 2**63 - 1)).astype(np.int64)


def _spelt(parts: Sequence[Tensor], separator: bytes) -> Tensor:
    return joined(*[piece for part in parts for piece in (separator, part.astype(object))][1:])
