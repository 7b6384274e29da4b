"""Attention layers."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.keras.layers.core import biased
from graphport.importer.keras.layers.masking import masked_softmax
from graphport.importer.keras.layers.noise import drop
from graphport.importer.keras.registry import Part, rule
from graphport.importer.keras.values import Version
from graphport.ir import Tensor, arange, op, where
from graphport.maths.axes import from_front
from graphport.maths.reshaping import repeat


@rule("Projection")
def projection(
    x: Tensor, summed: int = 1, *, kernel: Tensor, bias: Tensor | None = None, kernel_scale: Tensor | None = None
) -> Tensor:
    """The product over the last `summed` axes of x and the first of the kernel."""
    if kernel_scale is not None:
        raise Unsupported("graphport reads Keras's int8 weights only in Dense and Embedding")
    depth = kernel.dims(0, summed).prod()
    rows = x.astype(kernel.dtype).reshape(x.dims(0, -summed), depth)
    y = biased(rows @ kernel.reshape(depth, -1), None if bias is None else bias.reshape(-1))
    return y.reshape(x.dims(0, -summed), kernel.dims(summed))


@rule(
    "MultiHeadAttention",
    "GroupedQueryAttention",
    # The weights' shapes tell the sizes.
    ignores=["*_heads", "*_dim", "*_shape", "use_gate", "flash_attention", "softmax_robust_masking"],
)
def multi_head_attention(
    query: Tensor,
    value: Tensor,
    key: Tensor | None = None,
    *,
    query_mask: Tensor | None = None,
    value_mask: Tensor | None = None,
    key_mask: Tensor | None = None,
    attention_mask: Tensor | None = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
    query_dense: Part,
    key_dense: Part,
    value_dense: Part,
    output_dense: Part,
    gate_dense: Part | None = None,
    dropout: float,
    attention_axes: int | Sequence[int] | None = None,
    sliding_window: int | None = None,
    version: Version,
    training: bool | None,
) -> list[Tensor]:
    masks = [
        None if query_mask is None else query_mask.unsqueeze(-1),
        None if value_mask is None else value_mask.unsqueeze(-2),
        None if key_mask is None else key_mask.unsqueeze(-2),
        _lag(query, value, axis=1) >= 0 if use_causal_mask else None,
        None if sliding_window is None else abs(_lag(query, value, axis=1)) < sliding_window,
        attention_mask,
    ]
    queries = query_dense(query)
    keys = key_dense(value if key is None else key)
    values = value_dense(value)
    sharing = int(queries.shape[-2]) // int(keys.shape[-2])  # query heads for each key head
    keys = repeat(keys, sharing, keys.rank - 2)
    values = repeat(values, sharing, values.rank - 2)

    heads = _Heads.of(query, attention_axes)
    scaled = heads.gather(queries) * (1 / math.sqrt(int(queries.shape[-1])))
    scores = heads.unflatten(scaled @ heads.gather(keys).swapaxes(-1, -2), queries, keys)
    # Keras's shortcut for the plain case does not pass through its Softmax layer, which would zero what is masked.
    is_plain = not dropout and not return_attention_scores and query.rank == 3
    mask = heads.align(_all_of(masks), scores)
    weights = masked_softmax(scores, mask, heads.key_axes, zeroes_masked=version >= (3, 10) and not is_plain)
    dropped = heads.flatten(drop(weights, dropout, (), training))
    attended = heads.scatter(dropped @ heads.gather(values), queries)
    if gate_dense is not None:
        attended = attended * op.Sigmoid(gate_dense(query))
    return [output_dense(attended, summed=2), weights]


@dataclass(frozen=True)
class _Heads:
    """Arranges [batch, ..., heads, depth] as [*other axes, heads, positions, depth], for attention over any axes."""

    attended: list[int]
    others: list[int]  # ending with that of the heads

    @classmethod
    def of(cls, query: Tensor, axes: int | Sequence[int] | None) -> _Heads:
        if axes is None:
            axes = range(1, query.rank - 1)
        attended = [from_front(axis, query) for axis in ([axes] if isinstance(axes, int) else axes)]
        return cls(attended, [axis for axis in range(query.rank) if axis not in attended])

    @property
    def order(self) -> list[int]:
        return [*self.others, *self.attended, len(self.others) + len(self.attended)]

    @property
    def key_axes(self) -> list[int]:
        return list(range(-len(self.attended), 0))

    def gather(self, x: Tensor) -> Tensor:
        x = x.transpose(self.order)
        if len(self.attended) == 1:
            return x
        return x.reshape(x.dims(0, len(self.others)), x.dims(len(self.others), -1).prod(), x.dim(-1))

    def scatter(self, x: Tensor, like: Tensor) -> Tensor:
        """Undoes `gather`."""
        if len(self.attended) > 1:
            x = x.reshape(x.dims(0, -2), like.dims()[self.attended], x.dim(-1))
        return x.transpose([self.order.index(axis) for axis in range(x.rank)])

    def unflatten(self, scores: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        """Scores with every attended axis of the queries and of the keys, which is how masks and users see them."""
        if len(self.attended) == 1:
            return scores
        return scores.reshape(scores.dims(0, -2), queries.dims()[self.attended], keys.dims()[self.attended])

    def flatten(self, scores: Tensor) -> Tensor:
        count = len(self.attended)
        if count == 1:
            return scores
        return scores.reshape(scores.dims(0, -2 * count), -1, scores.dims(-count).prod())

    def align(self, mask: Tensor | None, scores: Tensor) -> Tensor | None:
        """What axes a mask lacks go just before those of the positions."""
        while mask is not None and mask.rank < scores.rank:
            mask = mask.unsqueeze(-2 * len(self.attended) - 1)
        return mask


@rule("Attention", "AdditiveAttention")
def attention(
    inputs: Sequence[Tensor],
    mask: Sequence[Tensor | None] | None = None,
    *,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
    use_scale: bool,
    scale: Tensor | None = None,
    concat_score_weight: Tensor | None = None,
    score_mode: str = "dot",
    causal: bool = False,
    dropout: float = 0,
    kind: str,
    version: Version,
    training: bool | None,
) -> list[Tensor]:
    query, value, *rest = inputs
    key = rest[0] if rest else value
    query_mask, value_mask, *_ = mask or [None, None]
    factor = 1 if scale is None else scale
    if kind == "AdditiveAttention":
        scores = (op.Tanh(_pairwise_sums(query, key)) * factor).sum(-1)
    elif score_mode == "concat":
        if concat_score_weight is None:
            raise InvalidModel("it has no weight for its concatenated scores")
        scores = op.Tanh(_pairwise_sums(query, key) * factor).sum(-1) * concat_score_weight
    else:
        scores = query @ key.swapaxes(-1, -2) * factor

    masks = [
        None if value_mask is None else value_mask.unsqueeze(-2),
        _lag(query, key, axis=-2) >= 0 if causal or use_causal_mask else None,
    ]
    weights = masked_softmax(scores, _all_of(masks), -1, zeroes_masked=version >= (3, 16))
    weights = drop(weights, dropout, (), training)
    result = weights @ value
    if query_mask is not None:
        result = where(query_mask.astype(bool).unsqueeze(-1), result, 0)
    return [result, weights]


def _pairwise_sums(query: Tensor, key: Tensor) -> Tensor:
    return query.unsqueeze(-2) + key.unsqueeze(-3)


def _lag(query: Tensor, key: Tensor, axis: int) -> Tensor:
    """How far each key lies before each query, as [1, queries, keys]."""
    return (arange(query.dim(axis))[:, None] - arange(key.dim(axis)))[None]


def _all_of(masks: Sequence[Tensor | None]) -> Tensor | None:
    present = [mask.astype(bool) for mask in masks if mask is not None]
    return functools.reduce(operator.and_, present) if present else None


@rule("ops.DotProductAttention", ignores=["flash_attention"])
def dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    scale: float | None = None,
    *,
    is_causal: bool = False,
) -> Tensor:
    """On [batch, positions, heads, depth]."""
    scores = query.swapaxes(1, 2) @ key.transpose(0, 2, 3, 1)
    scores = biased(scores * (scale or 1 / math.sqrt(int(query.shape[-1]))), bias)
    allowed = _all_of([mask, _lag(query, key, axis=1) >= 0 if is_causal else None])
    return (masked_softmax(scores, allowed, -1, zeroes_masked=False) @ value.swapaxes(1, 2)).swapaxes(1, 2)
