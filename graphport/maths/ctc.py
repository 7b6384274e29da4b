"""Connectionist temporal classification. Logits are [steps, batch, classes]; `lengths` counts each sample's steps."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphport.ir import Iteration, Tensor, any_of, arange, concat, constant, full, loop, op, stack, vector, where
from graphport.maths.arithmetic import log_add_exp
from graphport.maths.axes import Size, index, within_lengths
from graphport.maths.checks import checked

_IMPOSSIBLE = -1e30  # as a log probability; unlike -inf, it has gradients
_PRIME = 2**31 - 1
_MULTIPLIERS = (1_583_458_089, 784_588_716)  # of the two halves of a prefix's fingerprint


class Decoded(NamedTuple):
    """A sequence of labels for each sample, as a sparse [batch, longest] matrix."""

    indices: Tensor
    labels: Tensor
    shape: Tensor


def checked_lengths(lengths: Tensor, logits: Tensor) -> Tensor:
    lengths = vector(lengths)
    lengths = checked(lengths, lengths.size().eq(logits.dim(1)), "there must be a length for each sample")
    return checked(lengths, lengths <= logits.dim(0), "a length must not exceed the number of steps")


def repeats(labels: Tensor) -> Tensor:
    """Which labels of each row equal the one before."""
    return labels.eq(_shifted(labels, 1, -1))


def compacted(labels: Tensor, is_kept: Tensor) -> Decoded:
    kept = op.NonZero(is_kept).transpose()
    counts = op.CumSum(is_kept.astype(np.int64), 1)
    indices = stack([kept[:, 0], op.GatherND(counts, kept) - 1], 1)
    shape = vector(labels.dim(0), op.Max(counts.max(), 0))
    return Decoded(indices, op.GatherND(labels, kept), shape)


# The loss


@dataclass(frozen=True)
class Lattice:
    """All alignments of each sample's labels with its steps. The states are the labels, with blanks around each."""

    log_probabilities: Tensor  # [steps, batch, classes]
    classes: Tensor  # of the states, [batch, states]
    last_state: Tensor  # [batch, 1]
    may_stay: Tensor  # [batch, states]
    may_skip_to: Tensor  # from the label before, over the blank between them
    is_live: Tensor  # [steps, batch, 1]

    @classmethod
    def of(cls, logits: Tensor, lengths: Tensor, labels: Tensor, counts: Tensor, blank: Size, merge: bool) -> Lattice:
        """A row of `labels` begins with `counts` real ones. With `merge`, a label may last for several steps."""
        blank = index(blank)
        labels = where(arange(labels.dim(1)) < counts[:, None], labels, blank)
        states = arange(2 * labels.dim(1) + 1)
        is_label = (states % 2).eq(1)
        classes = where(is_label, op.Pad(labels, [0, 0, 0, 1])[:, states / 2], blank)
        differs = ~classes.eq(_shifted(classes, 2, -1))
        return cls(
            log_probabilities=op.Max(op.LogSoftmax(logits, axis=2), _IMPOSSIBLE),
            classes=classes,
            last_state=2 * counts[:, None],
            may_stay=~is_label | merge,
            may_skip_to=is_label & (differs | (not merge)),
            is_live=within_lengths(logits.dim(0), lengths),
        )

    def loss(self) -> Tensor:
        """Infinite where no alignment exists."""
        likelihood = self._log_likelihood(self._forward()[0])[:, 0]
        return where(likelihood < _IMPOSSIBLE / 2, np.inf, -likelihood)

    def gradient(self) -> Tensor:
        """Of the loss for the logits: each class's probability, less its share of the alignments."""
        final, forward = self._forward()
        likelihood = self._log_likelihood(final)
        shares = where(likelihood < _IMPOSSIBLE / 2, 0, op.Exp(forward + self._backward() - likelihood))
        blank_sheet = full(self.log_probabilities.dims(), 0, shares.dtype)
        by_class = op.ScatterElements(blank_sheet, self.classes.expand(shares.dims()), shares, axis=2, reduction="add")
        return where(self.is_live, op.Exp(self.log_probabilities) - by_class, 0)

    def _forward(self) -> tuple[Tensor, Tensor]:
        """The log probability of being in each state: after the last step, and after every step."""
        emitted = self._emitted()

        def step(t: Tensor, old: Tensor) -> Iteration:
            skipping = _only(self.may_skip_to, _shifted(old, 2, _IMPOSSIBLE))
            arrived = _log_sum(_only(self.may_stay, old), _shifted(old, 1, _IMPOSSIBLE), skipping)
            new = where(self.is_live[t], arrived + emitted[t], old).assume(old.shape)
            return None, [new], [new]

        final, all_steps = loop(step, [self._certainly_in(constant(0))], trips=emitted.dim(0))
        return final, all_steps.reshape(emitted.dims())

    def _backward(self) -> Tensor:
        """The log probability of the steps that follow each step and state."""
        emitted = self._emitted()

        def step(done: Tensor, later: Tensor) -> Iteration:
            t = emitted.dim(0) - 1 - done
            skipping = _shifted(_only(self.may_skip_to, later), -2, _IMPOSSIBLE)
            rest = _log_sum(_only(self.may_stay, later), _shifted(later, -1, _IMPOSSIBLE), skipping)
            return None, [where(self.is_live[t], rest + emitted[t], later).assume(later.shape)], [rest]

        _, all_steps = loop(step, [self._certainly_in(self.last_state)], trips=emitted.dim(0))
        return all_steps.reshape(emitted.dims())[::-1]

    def _emitted(self) -> Tensor:
        return op.GatherElements(self.log_probabilities, self.classes.expand(self.is_live.dim(0), 1, 1), axis=2)

    def _certainly_in(self, state: Tensor) -> Tensor:
        certain = full(self.classes.dims(), 0, self.log_probabilities.dtype)
        return _only(arange(self.classes.dim(1)).eq(state), certain)

    def _log_likelihood(self, final: Tensor) -> Tensor:
        """An alignment ends in the last label, or in the blank after it."""
        either = _log_sum(final, _shifted(final, 1, _IMPOSSIBLE))
        return op.GatherElements(either, self.last_state, axis=1)


def _only(is_possible: Tensor, log_probabilities: Tensor) -> Tensor:
    return where(is_possible, log_probabilities, _IMPOSSIBLE)


def _log_sum(*terms: Tensor) -> Tensor:
    top = op.Max(*terms)
    return top + op.Log(op.Sum(*(op.Exp(term - top) for term in terms)))


def _shifted(rows: Tensor, by: int, fill: float) -> Tensor:
    """To the right, or if `by` is negative to the left."""
    if by > 0:
        return op.Pad(rows, [0, by, 0, 0], fill)[:, :-by].assume(rows.shape)
    return op.Pad(rows, [0, 0, 0, -by], fill)[:, -by:].assume(rows.shape)


# Decoding


def greedy_decode(logits: Tensor, lengths: Tensor, blank: Size, merge_repeated: bool) -> tuple[Decoded, Tensor]:
    """The best class at each step, without the blanks; and the sum of those classes' logits, as [batch, 1]."""
    is_live = arange(logits.dim(0)) < checked_lengths(lengths, logits)[:, None]
    logits = logits.swapaxes(0, 1)
    labels = op.ArgMax(logits, axis=2, keepdims=0)
    is_kept = is_live & ~labels.eq(blank)
    if merge_repeated:
        is_kept &= ~repeats(labels)
    return compacted(labels, is_kept), where(is_live, logits.max(2), 0).sum(1, keepdims=True)


class _Beam(NamedTuple):
    """The most probable prefixes, the best first, as [batch, width]. Free places have a total of -inf."""

    ending_in_blank: Tensor  # log probabilities
    ending_in_label: Tensor
    total: Tensor
    last_label: Tensor  # -1 for the empty prefix
    fingerprint: Tensor  # 62 bits that stand for the prefix
    parent_fingerprint: Tensor  # of the prefix without its last label


def beam_search(
    logits: Tensor, lengths: Tensor, width: int, paths: int, merge_repeated: bool
) -> tuple[list[Decoded], Tensor]:
    """The best label sequences, and their log probabilities as [batch, paths]. The last class is the blank."""
    steps = logits.dim(0)
    batch = logits.dim(1)
    is_live = within_lengths(steps, checked_lengths(lengths, logits))
    only_blank = where(arange(logits.dim(2)).eq(logits.dim(2) - 1), constant(0, logits.dtype), -np.inf)
    log_probabilities = where(is_live, op.LogSoftmax(logits, axis=2), only_blank)

    nothing = full([batch, width], -np.inf, logits.dtype)
    only_first = where(arange(width).eq(0), 0, nothing)
    absent = full([batch, width], -1, np.int64)
    start = _Beam(only_first, nothing, only_first, absent, absent + 1, absent)

    def step(t: Tensor, *state: Tensor) -> Iteration:
        beam, sources, added = _advance(_Beam._make(state), log_probabilities[t], width)
        return None, [new.assume(old.shape) for new, old in zip(beam, state)], [sources, added]

    *state, sources, added = loop(step, start, trips=steps)
    scores = _Beam._make(state).total[:, :paths]
    is_enough = scores > -np.inf
    cause = "the beam must hold as many paths as are asked for"
    sources = sources.reshape(steps, batch, width)
    added = added.reshape(steps, batch, width)
    labels = checked(_trace_back(sources, added, paths, merge_repeated), is_enough, cause)
    return [compacted(labels[path], labels[path] >= 0) for path in range(paths)], checked(scores, is_enough, cause)


def _advance(beam: _Beam, log_probabilities: Tensor, width: int) -> tuple[_Beam, Tensor, Tensor]:
    """The beam one step on; and for each of its prefixes, the place that it comes from and the label added, or -1."""
    of_labels = log_probabilities[:, :-1]
    label_count = of_labels.dim(1)
    is_used = beam.total > -np.inf
    is_parent = beam.parent_fingerprint[:, :, None].eq(beam.fingerprint[:, None]) & is_used[:, None]
    has_parent = any_of(is_parent, 2) & is_used
    parent = op.ArgMax(is_parent.astype(np.uint8), axis=2, keepdims=0)
    last_label = op.Max(beam.last_label, 0)

    # A label that repeats a prefix's last one makes it longer only after a blank.
    is_repeat = arange(label_count).eq(beam.last_label[..., None])
    extended = where(is_repeat, beam.ending_in_blank[..., None], beam.total[..., None]) + of_labels[:, None]

    # An extension that is in the beam already adds to that prefix. The first place stands for no extension.
    flat = op.Pad(op.Flatten(extended, axis=1), [0, 1, 0, 0], -np.inf)
    as_extension = where(has_parent, 1 + parent * label_count + last_label, 0)
    in_label = log_add_exp(beam.ending_in_label + _pick(of_labels, last_label), _pick(flat, as_extension))
    in_blank = beam.total + log_probabilities[:, -1:]
    continued = log_add_exp(in_blank, in_label)
    flat = op.ScatterElements(flat, as_extension, full(as_extension.dims(), -np.inf, flat.dtype), axis=1)
    extended = flat[:, 1:].reshape(extended.dims())

    is_dropped = _dropped_early(continued, extended, parent, has_parent, last_label, width)
    candidates = concat([continued, op.Flatten(where(is_dropped[..., None], -np.inf, extended), axis=1)], 1)
    total, chosen = op.TopK(candidates, [width], axis=1)
    is_new = chosen >= width
    sources = where(is_new, (chosen - width) / label_count, chosen)
    added = where(is_new, (chosen - width) % label_count, -1)
    fingerprint = _pick(beam.fingerprint, sources)
    following = _Beam(
        ending_in_blank=where(is_new, -np.inf, _pick(in_blank, sources)),
        ending_in_label=where(is_new, total, _pick(in_label, sources)),
        total=total,
        last_label=where(is_new, added, _pick(beam.last_label, sources)),
        fingerprint=where(is_new, _fingerprint(fingerprint, added), fingerprint),
        parent_fingerprint=where(is_new, fingerprint, _pick(beam.parent_fingerprint, sources)),
    )
    return following, sources, added


def _dropped_early(
    continued: Tensor, extended: Tensor, parent: Tensor, has_parent: Tensor, last_label: Tensor, width: int
) -> Tensor:
    """The prefixes that are not extended.

    The sequential decoder extends one prefix after another, label by label, and each better extension pushes the worst
    prefix out. One that is out by the time that its parent comes to it is forgotten, and loses its own turn.
    """

    def count(is_better: Tensor) -> Tensor:
        return is_better.astype(np.float32).sum(is_better.rank - 1)

    places = arange(width)
    labels = arange(extended.dim(2))
    ours = continued[..., None]
    siblings = op.GatherND(extended, parent[..., None], batch_dims=1)
    better_anyway = count(continued[:, None] > ours) + count((siblings > ours) & (labels < last_label[..., None]))
    best, _ = op.TopK(extended, vector(op.Min(extended.dim(2), width)), axis=2, sorted=0)
    better_by_prefix = where(places < parent[..., None], count(best[:, None] > ours[..., None]), 0)
    is_at_risk = has_parent & (parent < places)

    # Each depends only on the prefixes before it, so this settles.
    def settle(_: Tensor, is_dropped: Tensor) -> Iteration:
        better = better_anyway + where(is_dropped[:, None], 0, better_by_prefix).sum(2)
        now_dropped = is_at_risk & ~_pick(is_dropped, parent) & (better >= width)
        return any_of(now_dropped ^ is_dropped), [now_dropped.assume(is_dropped.shape)], []

    return loop(settle, [full(continued.dims(), False, bool)], trips=width)[0]


def _fingerprint(prefix: Tensor, label: Tensor) -> Tensor:
    high = (prefix / _PRIME * _MULTIPLIERS[0] + label + 1) % _PRIME
    low = (prefix % _PRIME * _MULTIPLIERS[1] + label + 1) % _PRIME
    return high * _PRIME + low


def _trace_back(sources: Tensor, added: Tensor, paths: int, merge_repeated: bool) -> Tensor:
    """The label that each of the best prefixes gained at each step, or -1, as [paths, batch, steps]."""
    steps = sources.dim(0)
    shape = vector(sources.dim(1), paths)

    def step(done: Tensor, places: Tensor, next_label: Tensor) -> Iteration:
        t = steps - 1 - done
        label = _pick(added[t], places)
        kept = where(label.eq(next_label), -1, label) if merge_repeated else label
        return None, [_pick(sources[t], places), where(label < 0, next_label, label)], [kept]

    *_, labels = loop(step, [arange(paths).expand(shape), full(shape, -1, np.int64)], trips=steps)
    return labels.reshape(steps, shape)[::-1].transpose()


def _pick(rows: Tensor, places: Tensor) -> Tensor:
    return op.GatherElements(rows, places, axis=1)
