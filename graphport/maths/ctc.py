"""Connectionist temporal classification. Logits are [steps, batch, classes]; `lengths` counts each sample's steps."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from graphport.ir import Tensor, arange, op, stack, vector, where
from graphport.maths.axes import Size
from graphport.maths.checks import checked


class Decoded(NamedTuple):
    """A sequence of labels for each sample, as a sparse [batch, longest] matrix."""

    indices: Tensor
    labels: Tensor
    shape: Tensor


def greedy_decode(logits: Tensor, lengths: Tensor, blank: Size, merge_repeated: bool) -> tuple[Decoded, Tensor]:
    """The best class at each step, without the blanks; and the sum of those classes' logits, as [batch, 1]."""
    lengths = _checked_lengths(lengths, logits)
    logits = logits.swapaxes(0, 1)
    labels = op.ArgMax(logits, axis=2, keepdims=0)
    is_live = arange(logits.dim(1)) < lengths[:, None]
    is_kept = is_live & ~labels.eq(blank)
    if merge_repeated:
        is_kept &= ~_repeats(labels)
    return _compacted(labels, is_kept), where(is_live, logits.max(2), 0).sum(1, keepdims=True)


def _checked_lengths(lengths: Tensor, logits: Tensor) -> Tensor:
    lengths = vector(lengths)
    lengths = checked(lengths, lengths.size().eq(logits.dim(1)), "there must be a length for each sample")
    return checked(lengths, lengths <= logits.dim(0), "a length must not exceed the number of steps")


def _repeats(labels: Tensor) -> Tensor:
    """Which labels of each row equal the one before."""
    return labels.eq(op.Pad(labels, [0, 1, 0, 0], -1)[:, :-1])


def _compacted(labels: Tensor, is_kept: Tensor) -> Decoded:
    kept = op.NonZero(is_kept).transpose()
    counts = op.CumSum(is_kept.astype(np.int64), 1)
    indices = stack([kept[:, 0], op.GatherND(counts, kept) - 1], 1)
    shape = vector(labels.dim(0), op.Max(counts.max(), 0))
    return Decoded(indices, op.GatherND(labels, kept), shape)
