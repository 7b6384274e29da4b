"""String hashes, bit for bit in uint64 arithmetic. Each takes a vector of strings.

The short names are those of the algorithms' own descriptions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from graphport.ir import Iteration, Tensor, constant, full, loop, op, vector, where
from graphport.maths.axes import Size
from graphport.maths.text.spelling import Bytes

_K0 = 0xC3A5C85C97CB3127
_K1 = 0xB492B66FBE98F273
_K2 = 0x9AE16A3B2F90404F
_MURMUR = 0xC6A4A7935BD1E995
_SIP = 0x736F6D6570736575, 0x646F72616E646F6D, 0x6C7967656E657261, 0x7465646279746573
_ALL = 2**64 - 1


class Words:
    """Reads each of a vector of strings as little-endian 64-bit words, with zeros outside it."""

    def __init__(self, strings: Tensor | Bytes) -> None:
        text = strings if isinstance(strings, Bytes) else Bytes.of(strings)
        self.lengths = text.rows.lengths
        self.size = _unsigned(text.rows.lengths)
        self._starts = text.rows.starts
        self._end = text.codes.dim(0)
        ahead = op.Range(0, self._end + 1, 1)[:, None] + np.arange(8)
        left = vector(self.lengths[text.rows.ids] - text.rows.columns, 0)
        is_inside = constant(np.arange(8)) < left[:, None]
        codes = _unsigned(where(is_inside, vector(text.codes, [0] * 8)[ahead], 0))
        self._words = codes[:, 0]
        for k in range(1, 8):
            self._words |= _left(codes[:, k], 8 * k)

    def at(self, offset: Size) -> Tensor:
        cells = self._starts + offset
        return self._words[where((cells >= self._starts) & (self.lengths > offset), cells, self._end)]

    def from_end(self, offset: int) -> Tensor:
        return self.at(self.lengths - offset)

    def fill(self, number: int) -> Tensor:
        return full(self.lengths.dims(), np.uint64(number & _ALL), np.uint64)

    def fold(self, step: Callable[..., Sequence[Tensor]], state: Sequence[Tensor], rounds: Tensor) -> list[Tensor]:
        """Apply `step(i, *state)` to each string for its own number of rounds."""

        def body(i: Tensor, *before: Tensor) -> Iteration:
            after = step(i, *before)
            held = [where(i < rounds, new, old).assume(old.shape) for new, old in zip(after, before)]
            return None, held, []

        return loop(body, state, trips=vector(0, rounds).max())


def fingerprint(strings: Tensor | Bytes) -> Tensor:
    """FarmHash's Fingerprint64, which has a formula for each range of lengths."""
    s = Words(strings)
    factor = s.size * 2 + _K2
    first = s.at(0)
    last = s.from_end(8)
    low = (first & 0xFF) + _left(s.at(s.lengths / 2) & 0xFF, 8)
    to_3 = _shift_mix(low * _K2 ^ (s.size + _left(s.from_end(1), 2)) * _K0) * _K2
    to_7 = _mix(s.size + _left(first & 0xFFFFFFFF, 3), s.from_end(4), factor)
    to_16 = _mix(_rotate(last, 37) * factor + first + _K2, (_rotate(first + _K2, 25) + last) * factor, factor)

    def mix_four(a: Tensor, b: Tensor, c: Tensor, d: Tensor, salt: Tensor | int) -> tuple[Tensor, Tensor]:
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

    def absorb(offset: Tensor, state: Sequence[Tensor], factor: Tensor | int, boost: int) -> list[Tensor]:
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


def siphash(strings: Tensor, key: Sequence[int]) -> Tensor:
    """SipHash-2-4, with a key of two 64-bit words."""
    s = Words(strings)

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

    start = [s.fill(seed ^ key[k % 2]) for k, seed in enumerate(_SIP)]
    a, b, c, d = s.fold(absorb, start, s.lengths / 8 + 1)
    a, b, c, d = stir(4, a, b, c ^ 0xFF, d)
    return a ^ b ^ c ^ d


def murmur(strings: Tensor) -> Tensor:
    """MurmurHash64A."""
    s = Words(strings)

    def absorb(i: Tensor, state: Tensor) -> list[Tensor]:
        word = s.at(i * 8)
        return [(state ^ where(i < s.lengths / 8, _shift_mix(word * _MURMUR) * _MURMUR, word)) * _MURMUR]

    (state,) = s.fold(absorb, [s.size * _MURMUR ^ 0xDECAFCAFFE], (s.lengths + 7) / 8)
    return _shift_mix(_shift_mix(state) * _MURMUR)


def concatenate_fingerprints(first: Tensor, second: Tensor) -> Tensor:
    """One fingerprint of two, which depends on their order."""
    state = (first ^ _MURMUR ^ _shift_mix(second * _MURMUR) * _MURMUR) * _MURMUR
    return _shift_mix(_shift_mix(state) * _MURMUR)


def hash_buckets(x: Tensor, count: int, hash: Callable[[Tensor], Tensor] = fingerprint) -> Tensor:
    """An int64 below `count` for each string of any tensor."""
    return (hash(x.reshape(-1)) % count).astype(np.int64).reshape(x.dims())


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
