"""Connectionist temporal classification."""

import numpy as np

from graphport.errors import InvalidModel
from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor, any_of, arange, full, op, stack, vector, where
from graphport.maths import ctc
from graphport.maths.axes import index, ranked
from graphport.maths.checks import checked, in_range, non_negative


@tf_rule("CTCLoss", "CTCLossV2")
def loss(
    logits: Tensor,
    places: Tensor,
    labels: Tensor,
    lengths: Tensor,
    *,
    preprocess_collapse_repeated: bool,
    ctc_merge_repeated: bool,
    ignore_longer_outputs_than_inputs: bool,
    op_name: str,
    wanted: frozenset[int],
) -> list[Tensor | None]:
    """The blank is the last class, or in V2 the first. A sample without steps, or one that is ignored, gives zeros."""
    logits = ranked(logits, 3)
    batch = logits.dim(1)
    lengths = non_negative(ctc.checked_lengths(lengths, logits), "lengths")
    samples = in_range(ranked(places, 2)[:, 0], batch, "the labels' samples")
    rows, counts = _as_rows(non_negative(index(ranked(labels, 1)), "labels"), samples, batch)
    is_too_long = counts > lengths
    if not ignore_longer_outputs_than_inputs:
        lengths = checked(lengths, ~is_too_long, "a sample must have at least as many steps as labels")

    blank = 0 if op_name == "CTCLossV2" else logits.dim(2) - 1
    is_real = arange(rows.dim(1)) < counts[:, None]
    if op_name == "CTCLoss":  # there, labels from the blank on are padding
        is_padding = is_real & (rows >= blank)
        is_real &= ~is_padding
        follows_padding = op.CumSum(is_padding.astype(np.int64), 1) > 0
        rows = checked(rows, ~any_of(is_real & follows_padding), "no label may follow a blank")
    if preprocess_collapse_repeated:
        is_real &= ~ctc.repeats(rows)
    real = ctc.compacted(rows, is_real)
    rows, counts = _as_rows(real.labels, real.indices[:, 0], batch)

    lengths = where(is_too_long, 0, lengths)
    lattice = ctc.Lattice.of(logits, lengths, rows, counts, blank, ctc_merge_repeated)
    losses = where(lengths > 0, lattice.loss(), 0)
    return [losses, lattice.gradient() if 1 in wanted else None]


def _as_rows(labels: Tensor, samples: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:
    """Labels that come sample by sample, as a padded matrix; and how many each sample has."""
    samples = checked(samples, samples[:-1] <= samples[1:], "the labels must be in the order of their samples")
    counts = op.ScatterElements(full(batch, 0, np.int64), samples, full(samples.dims(), 1, np.int64), reduction="add")
    columns = arange(samples.dim(0)) - op.CumSum(counts, 0, exclusive=1)[samples]
    blank_rows = full([batch, vector(counts, 1).max()], 0, np.int64)
    return op.ScatterND(blank_rows, stack([samples, columns], 1), labels), counts


@tf_rule("CTCGreedyDecoder")
def greedy_decoder(logits: Tensor, lengths: Tensor, *, merge_repeated: bool, blank_index: int) -> list[Tensor]:
    logits = ranked(logits, 3)
    blank = logits.dim(2) + blank_index if blank_index < 0 else blank_index
    decoded, scores = ctc.greedy_decode(logits, lengths, blank, merge_repeated)
    return [*decoded, -scores]


@tf_rule("CTCBeamSearchDecoder")
def beam_search_decoder(
    logits: Tensor, lengths: Tensor, *, beam_width: int, top_paths: int, merge_repeated: bool
) -> list[Tensor]:
    if not 0 < top_paths <= beam_width:
        raise InvalidModel(f"its top_paths must be from 1 to its beam_width, {beam_width}, not {top_paths}")
    paths, scores = ctc.beam_search(ranked(logits, 3), lengths, beam_width, top_paths, merge_repeated)
    indices, labels, shapes = zip(*paths)
    return [*indices, *labels, *shapes, scores]
