"""Fused attention. Each function has its op's signature, and gives None for a variant that it does not cover.

Between the projections, tensors are laid out as [batch, head, position, feature].
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from graphport.ir import Tensor, arange, concat, constant, op, stack, vector, where
from graphport.ir.rules import RuleFunction
from graphport.passes.contrib.layers import plus


def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *shared_buffer: Tensor | None,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    **attributes: Any,
) -> list[Tensor | None] | None:
    if do_rotary or past_present_share_buffer or (mask is not None and mask.rank == 4):
        return None
    widths = vector(qkv_hidden_sizes) if qkv_hidden_sizes else vector([weights.dim(1) / 3] * 3)
    q, k, v = op.Split(plus(x @ weights, bias), widths, axis=2, outputs=3)
    pasts = (None, None) if past is None else (past[0], past[1])
    results = multi_head_attention(q, k, v, None, mask, attention_bias, *pasts, num_heads=num_heads, **attributes)
    assert results is not None
    y, k, v = results
    have_one_width = len(set(qkv_hidden_sizes)) < 2
    return [y, stack([k, v]) if have_one_width else None]


def multi_head_attention(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_k: Tensor | None = None,
    past_v: Tensor | None = None,
    *shared_buffer: Tensor | None,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
    **_: object,
) -> list[Tensor] | None:
    if k is None or v is None or any(x is not None for x in shared_buffer):
        return None
    if bias is not None:  # keys and values that come split into heads have had theirs
        width = q.dim(2)
        q = q + bias[:width]
        if k.rank == 3:
            k = k + bias[width : 2 * width]
            v = v + bias[2 * width :]
    q = _heads(q, num_heads)
    k = _heads(k, num_heads)
    v = _heads(v, num_heads)
    if past_k is not None and past_v is not None:
        k = concat([past_k, k], 2)
        v = concat([past_v, v], 2)
    scores = plus(_scores(q, k, scale), attention_bias)
    if mask is not None:
        scores += (~_visible(mask, q.dim(0), k.dim(2))).astype(q.dtype) * mask_filter_value
    if unidirectional:
        key_positions = arange(k.dim(2))
        query_positions = arange(k.dim(2) - q.dim(2), k.dim(2))
        scores = _hidden_unless(key_positions <= query_positions[:, None], scores)
    return [_joined(op.Softmax(scores) @ v), k, v]


def group_query_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_k: Tensor | None,
    past_v: Tensor | None,
    last_positions: Tensor,
    total: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *others: Tensor | None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    smooth_softmax: int = 0,
    sliding_window_cache: int = 0,
    causal: int = 1,
) -> list[Tensor] | None:
    is_unusual = smooth_softmax > 0 or sliding_window_cache > 0 or not causal
    if is_unusual or any(x is not None for x in (position_ids, *others)):
        return None
    if k is None or v is None:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        q, k, v = op.Split(_heads(q, sum(counts)), counts, axis=1, outputs=3)
    q = _heads(q, num_heads)
    k = _heads(k, kv_num_heads)
    v = _heads(v, kv_num_heads)
    count = q.dim(2)
    total = vector(total)[0]
    lengths = vector(last_positions.reshape(-1))[:, None] + 1
    # A prompt starts at 0 and is padded at its end; later tokens follow each sequence's own past.
    start = (lengths - count) * (count < total).astype(np.int64)
    positions = start + arange(count)
    if do_rotary and cos is not None and sin is not None:
        q = _rotated(q, cos[positions], sin[positions], rotary_interleaved)
        k = _rotated(k, cos[positions], sin[positions], rotary_interleaved)
    room = total if past_k is None else op.Max(total, past_k.dim(2))
    k = _cached(past_k, k, start, room)
    v = _cached(past_v, v, start, room)
    shared_heads = np.arange(num_heads) // (num_heads // kv_num_heads)  # each group of query heads has one
    keys = k[:, shared_heads]
    values = v[:, shared_heads]
    scores = _scores(q, keys, scale)
    if softcap:
        scores = op.Tanh(scores / softcap) * softcap
    if attention_bias is not None:
        scores += op.Pad(attention_bias, vector(0, room - attention_bias.dim(3)), None, [3])
    distance = positions.unsqueeze(1, 3) - arange(room)
    visible = (distance >= 0) & (arange(room) < lengths.unsqueeze(1, 2))
    if local_window_size > 0:
        visible = visible & (distance < local_window_size)
    return [_joined(op.Softmax(_hidden_unless(visible, scores)) @ values), k, v]


def rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    is_packed_batching: int = 0,
) -> Tensor | None:
    if is_packed_batching:
        return None
    heads = _heads(x, num_heads or x.dim(2) / (2 * cos.dim(1)))
    if positions.rank != 2:  # only the first is given
        positions = positions.reshape(1, 1) + arange(heads.dim(2))
    y = _rotated(heads, cos[positions], sin[positions], interleaved)
    return y if x.rank == 4 else _joined(y)


def _heads(x: Tensor, count: int | Tensor) -> Tensor:
    if x.rank == 4:
        return x
    return x.reshape(x.dims(0, 2), count, x.dim(2) / count).swapaxes(1, 2)


def _joined(x: Tensor) -> Tensor:
    return x.swapaxes(1, 2).reshape(x.dim(0), x.dim(2), x.dim(1) * x.dim(3))


def _scores(q: Tensor, k: Tensor, scale: float) -> Tensor:
    return q @ k.swapaxes(2, 3) * (scale or 1 / op.Sqrt(q.dim(3).astype(q.dtype)))


def _hidden_unless(visible: Tensor, scores: Tensor) -> Tensor:
    return where(visible, scores, constant(ml_dtypes.finfo(scores.dtype).min, scores.dtype))


def _visible(mask: Tensor, batch: Tensor, length: Tensor) -> Tensor:
    """A mask holds flags by key, or by query and key; or where each sequence ends, and perhaps where it starts."""
    if mask.rank > 1:
        return (mask > 0).unsqueeze(range(1, 5 - mask.rank))
    bounds = mask.astype(np.int64)
    has_starts = mask.dim(0).eq(2 * batch).astype(np.int64)
    starts = op.Pad(bounds, vector(0, batch))[batch : 2 * batch] * has_starts
    ends = bounds[:batch]
    keys = arange(length)
    return ((keys >= starts[:, None]) & (keys < ends[:, None])).unsqueeze(1, 2)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """Turn as many pairs of features as there are angles, which are [batch, position, pair]."""
    half = cos.dim(2)
    cos = cos.unsqueeze(1)
    sin = sin.unsqueeze(1)
    if interleaved:
        a = x[..., : 2 * half : 2]
        b = x[..., 1 : 2 * half : 2]
    else:
        a = x[..., :half]
        b = x[..., half : 2 * half]
    pair = [a * cos - b * sin, a * sin + b * cos]
    turned = stack(pair, -1).reshape(x.dims(0, 3), 2 * half) if interleaved else concat(pair, -1)
    if turned.shape[3] != x.shape[3]:
        turned = concat([turned, x[..., 2 * half :]], -1)
    return turned.assume(x.shape)


def _cached(past: Tensor | None, new: Tensor, start: Tensor, room: Tensor) -> Tensor:
    """`room` positions: each sequence's past up to its `start`, then the new ones, then zeros."""
    rows = op.Pad(new if past is None else concat([past, new], 2), [0, 1], None, [2])
    place = arange(room)
    zeros = rows.dim(2) - 1
    source = where(place < start, place, op.Min(place - start + zeros - new.dim(2), zeros))
    return op.GatherND(rows.swapaxes(1, 2), source.unsqueeze(2), batch_dims=1).swapaxes(1, 2)


EXPANSIONS: dict[str, RuleFunction] = {
    "Attention": attention,
    "GroupQueryAttention": group_query_attention,
    "MultiHeadAttention": multi_head_attention,
    "RotaryEmbedding": rotary_embedding,
}
