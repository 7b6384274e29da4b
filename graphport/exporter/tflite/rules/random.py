"""Random ops. A seed makes a run repeatable, but the numbers are LiteRT's own."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from graphport.exporter.tflite.ops import as_int32, emit, lite
from graphport.exporter.tflite.registry import EARLY_RULES, early_rule
from graphport.ir import Tensor
from graphport.passes.decompose.random import seed_pair


def _draw(operator: str, outputs: Sequence[Tensor], like: Tensor, *, seed: float | None = None) -> Tensor | None:
    if outputs[0].dtype != np.float32:
        return None
    return emit(operator, as_int32(like.dims()), dtype=np.float32, **seed_pair(seed))


EARLY_RULES.add(
    {
        "RandomNormalLike": functools.partial(_draw, "RANDOM_STANDARD_NORMAL"),
        "RandomUniformLike": functools.partial(_draw, "RANDOM_UNIFORM"),
    },
    ignores=["dtype"],
)


@early_rule("Multinomial", ignores=["dtype"])
def multinomial(
    outputs: Sequence[Tensor], logits: Tensor, *, sample_size: int = 1, seed: float | None = None
) -> Tensor | None:
    if logits.dtype != np.float32:
        return None
    return lite.MULTINOMIAL(logits, sample_size, dtype=outputs[0].dtype, **seed_pair(seed))
