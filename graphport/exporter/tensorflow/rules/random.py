"""Random ops. A seed makes a run repeatable, but the numbers are TensorFlow's own."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from graphport.exporter.tensorflow.ops import emit, tf
from graphport.exporter.tensorflow.registry import EARLY_RULES, early_rule
from graphport.ir import Tensor
from graphport.passes.decompose.random import seed_pair


def _draw(op_type: str, outputs: Sequence[Tensor], like: Tensor, *, seed: float | None = None) -> Tensor:
    return emit(op_type, like.dims(), dtype=outputs[0].dtype, **seed_pair(seed))


EARLY_RULES.add(
    {
        "RandomNormalLike": functools.partial(_draw, "RandomStandardNormal"),
        "RandomUniformLike": functools.partial(_draw, "RandomUniform"),
    },
    ignores=["dtype"],
)


@early_rule("Multinomial", ignores=["dtype"])
def multinomial(
    outputs: Sequence[Tensor], logits: Tensor, *, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    return tf.Multinomial(logits, sample_size, output_dtype=outputs[0].dtype, **seed_pair(seed))
