"""The layers that make masks, and the nodes that masks unfold into."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphport.importer.keras import activations
from graphport.importer.keras.registry import rule
from graphport.ir import Tensor, any_of, constant, where
from graphport.maths.reductions import all_true


@rule("mask.Embedding")
def embedding_mask(ids: Tensor) -> Tensor:
    return ~ids.eq(0)


@rule("mask.Masking")
def masking_mask(x: Tensor, mask_value: float) -> Tensor:
    return ~all_true(x.eq(constant(mask_value, x.dtype)), [-1])


@rule("Masking")
def masking(x: Tensor, *, mask_value: float) -> Tensor:
    return where(masking_mask(x, mask_value).unsqueeze(-1), x, 0)


@rule("mask.Steps")
def step_mask(mask: Tensor) -> Tensor:
    """A step counts if anything in it does."""
    return any_of(mask, range(2, mask.rank))


@rule("mask.Custom")
def unknown_mask(mask: Tensor) -> Tensor:
    return mask


def as_mask(given: Tensor) -> Tensor:
    return given if given.dtype == np.bool_ else given.astype(np.float32) > 0.5


def masked_softmax(x: Tensor, mask: Tensor | None, axes: int | Sequence[int], *, zeroes_masked: bool) -> Tensor:
    """A row that is all masked comes out even, unless `zeroes_masked`."""
    if mask is None:
        return activations.softmax(x, axes)
    mask = as_mask(mask)
    very_low = -3e4 if x.dtype == np.float16 else -1e9
    y = activations.softmax(where(mask, x, very_low), axes)
    return where(mask, y, 0) if zeroes_masked else y
