"""Layers whose formulas have the signatures of ONNX's ops, and Dropout."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphport.ir import Tensor, constant, full, op, values, where
from graphport.maths import recurrent, sampling
from graphport.passes.decompose.registry import DECOMPOSITIONS, decomposition, fixed

DECOMPOSITIONS.add(
    {
        "AffineGrid": sampling.affine_grid,
        "DeformConv": sampling.deform_conv,
        "GridSample": sampling.grid_sample,
        "GRU": recurrent.gru,
        "LSTM": recurrent.lstm,
        "MaxRoiPool": sampling.max_roi_pool,
        "RNN": recurrent.rnn,
        "RoiAlign": sampling.roi_align,
    }
)


@decomposition("Dropout")
def dropout(
    outputs: Sequence[Tensor],
    x: Tensor,
    ratio: Tensor | None = None,
    training: Tensor | None = None,
    *,
    seed: int | None = None,
) -> list[Tensor]:
    if training is None or (training.known is not None and not training.known.any()):
        is_mask_used = any(values.is_used(output.value) for output in outputs[1:])
        return [x, full(x.dims(), True, bool)] if is_mask_used else [x]
    ratio = constant(0.5) if ratio is None else fixed(ratio).astype(np.float32)
    ratio = where(training, ratio, 0)
    is_kept = op.RandomUniformLike(x, dtype=np.float32, seed=seed) >= ratio
    return [where(is_kept, x / (1 - ratio).astype(x.dtype), 0), is_kept]
