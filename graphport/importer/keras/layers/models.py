"""The nodes that nested models and wrappers unfold into."""

from __future__ import annotations

from collections.abc import Sequence

from graphport.importer.keras.policies import Policy
from graphport.importer.keras.registry import Part, rule
from graphport.importer.keras.values import Nest
from graphport.ir import Tensor


@rule("InputLayer", ignores=["sparse", "ragged", "optional", "batch_size"])
def enter_model(
    x: Tensor,
    *,
    policy: Policy,
    batch_shape: Sequence[int | None] | None = None,
    batch_input_shape: Sequence[int | None] | None = None,
    implied: bool = False,
) -> Tensor:
    """A nested model gives its argument the type of its input, and adds or removes a last axis of 1."""
    if implied:
        return x
    shape = batch_shape or batch_input_shape
    if shape and x.rank == len(shape) + 1 and x.shape[-1] == 1:
        x = x.squeeze(-1)
    elif shape and x.rank == len(shape) - 1 and shape[-1] == 1:
        x = x.unsqueeze(-1)
    return x.astype(policy.dtype or x.dtype)


@rule("Functional", "Model", "Sequential", "Pipeline")
def leave_model(*outputs: Tensor) -> list[Tensor]:
    return list(outputs)


@rule("steps.Merge")
def merge_steps(x: Tensor) -> Tensor:
    return x.reshape(x.dim(0) * x.dim(1), x.dims(2))


@rule("TimeDistributed", "steps.Split")
def split_steps(sequence: Tensor, *results: Tensor) -> list[Tensor]:
    return [result.reshape(sequence.dims(0, 2), result.dims(1)) for result in results]


@rule("Identity", "ActivityRegularization", ignores=["l1", "l2"])
def identity(x: Nest) -> Nest:
    return x


@rule("SpectralNormalization", ignores=["power_iterations"])
def spectral_normalization(x: Tensor, *, layer: Part) -> Tensor:
    """Training normalizes the inner layer's kernel in place."""
    return layer(x)
