"""Connectionist temporal classification."""

from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor
from graphport.maths import ctc
from graphport.maths.axes import ranked


@tf_rule("CTCGreedyDecoder")
def greedy_decoder(logits: Tensor, lengths: Tensor, *, merge_repeated: bool, blank_index: int) -> list[Tensor]:
    logits = ranked(logits, 3)
    blank = logits.dim(2) + blank_index if blank_index < 0 else blank_index
    decoded, scores = ctc.greedy_decode(logits, lengths, blank, merge_repeated)
    return [*decoded, -scores]
