"""The Philox 4x32-10 generator, in standard ops. Each 32-bit word is held in a uint64."""

from __future__ import annotations

import numpy as np

from graphport.ir import Iteration, Tensor, arange, constant, loop, op, stack

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def words(key: Tensor, counter: Tensor, count: Tensor) -> Tensor:
    """`count` words of the stream that has this key (a uint64), from this counter (two uint64s, the lower first)."""
    low, high = advanced(counter, arange((count + 3) / 4))
    state = [*_halves(low), *_halves(high), *_halves(key)]

    def one_round(_: Tensor, *state: Tensor) -> Iteration:
        a, b, c, d, *keys = state
        low_a, high_a = _halves(a * _MULTIPLIERS[0])
        low_c, high_c = _halves(c * _MULTIPLIERS[1])
        following = [_halves(key + step)[0] for key, step in zip(keys, _KEY_STEPS)]
        return None, [high_c ^ b ^ keys[0], low_c, high_a ^ d ^ keys[1], low_a, *following], []

    return stack(loop(one_round, state, trips=10)[:4], 1).reshape(-1)[:count].assume(count[None].items)


def advanced(counter: Tensor, by: Tensor) -> tuple[Tensor, Tensor]:
    """The lower and the upper half of the counter, this many blocks of four words on."""
    low = counter[0] + by.astype(np.uint64)
    return low, counter[1] + (low < counter[0]).astype(np.uint64)


def joined(low: Tensor, high: Tensor) -> Tensor:
    return low + high * 2**32


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    return x & 0xFFFFFFFF, op.BitShift(x, constant(32, np.uint64), direction="RIGHT")
