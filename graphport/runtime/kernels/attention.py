"""Scaled dot-product attention and its gradient, a block of one head's queries at a time.

The scores never leave the cache and are never kept, so memory grows with a sequence's length and not with its square.
"""

import math
from typing import NamedTuple

import numpy as np

from graphport.runtime.kernels import memory, moves
from graphport.runtime.kernels.compiler import Floats, Native, Offsets, compiled
from graphport.runtime.kernels.forking import Call, Mailbox, fork, offer
from graphport.runtime.kernels.matmul import (
    FLOPS_PER_NANOSECOND,
    PANEL_VECTORS,
    Matrices,
    multiply,
    offsets,
    pack,
    panel_pitch,
    stacked,
)
from graphport.runtime.kernels.rows import softmax_row
from graphport.runtime.kernels.strided import contiguous, empty_like
from graphport.runtime.kernels.vector import lanes, load, minimum, part, splat, store, total

QUERIES = 144  # in a block


class _Matrix(NamedTuple):
    """Its element (i, k) is `data[rows[i] + columns[k]]`."""

    data: Floats
    rows: Offsets
    columns: Offsets


def dot_product_attention(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, bias: np.ndarray | None = None, *, scale: float
) -> np.ndarray:
    q, k, v = map(_with_whole_rows, (q, k, v))
    y = _result(q, (*q.shape[:-1], v.shape[-1]), is_zero=not v.size)
    _over_heads(_forward, [q, k, v, y], bias, scale, products=2)
    return y


def dot_product_attention_bp(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, g: np.ndarray, bias: np.ndarray | None = None, *, scale: float
) -> list[np.ndarray]:
    q, k, v, g = map(_with_whole_rows, (q, k, v, g))
    gradients = [_result(x, x.shape, is_zero=not (v.size and g.size)) for x in (q, k, v)]
    _over_heads(_backward, [q, k, v, g, *gradients], bias, scale, products=5)
    return gradients


def _with_whole_rows(x: np.ndarray) -> np.ndarray:
    return x if x.strides[-1] == x.itemsize and min(x.strides) > 0 else contiguous(x)


def _result(like: np.ndarray, shape: tuple[int, ...], is_zero: bool) -> np.ndarray:
    """Its heads lie as those of `like` do, so that joining them takes no copy."""
    if is_zero:
        return np.zeros(shape, like.dtype)
    out = empty_like(like, shape)
    return out if out.strides[-1] == out.itemsize else memory.empty(shape, like.dtype)


def _over_heads(
    kernel: Native, tensors: list[np.ndarray], bias: np.ndarray | None, scale: float, products: int
) -> None:
    """`tensors` start with q, k and v. The kernel does this many matrix products for each block."""
    q, _, v = tensors[:3]
    stack = q.shape[:-2]
    queries, depth = q.shape[-2:]
    keys, width = v.shape[-2:]
    if not (v.size and queries):
        return
    if bias is None:
        bias = moves.zeros(keys, q.dtype)
    bias = contiguous(np.broadcast_to(bias, (*bias.shape[:-1], keys)))
    bias = np.broadcast_to(bias, (*stack, queries, keys))
    operands = tuple(stacked(tensor, stack) for tensor in (*tensors, bias))

    pitch = (math.ceil(keys / lanes(q)) | 1) * lanes(q)  # an odd number of vectors keeps rows off the same cache sets
    score_rows = offsets((QUERIES,), (pitch,))
    score_columns = offsets((keys,), (1,))
    panel = PANEL_VECTORS * lanes(q)
    room_to_pack = (max(keys, QUERIES) + panel) * (max(depth, width) + panel)

    def some_heads(start: int, stop: int) -> Call:
        scores = tuple(_Matrix(memory.workspace(QUERIES * pitch, q.dtype), score_rows, score_columns) for _ in range(2))
        panels = tuple(memory.workspace(room_to_pack, q.dtype) for _ in range(4))
        return operands, scores, panels, float(scale), start, stop

    heads = math.prod(stack)
    fork(kernel, some_heads, heads, products * heads * queries * keys * (depth + width) / FLOPS_PER_NANOSECOND)


@compiled
def _forward(
    mailbox: Mailbox, operands: tuple[Matrices, ...], scores: tuple[_Matrix, ...], panels: tuple[Floats, ...],
    scale: float, start: int, stop: int,
) -> None:  # fmt: skip
    offer(mailbox)
    q, k, v, y, bias = operands
    k_transposed, v_packed, _, _ = panels
    queries = len(q.rows)
    keys = len(k.rows)
    for head in range(start, stop):
        _pack(_head(k, head, 0, keys), True, k_transposed)
        _pack(_head(v, head, 0, keys), False, v_packed)
        for top in range(0, queries, QUERIES):
            count = minimum(QUERIES, queries - top)
            weights = _first_rows(scores[0], count)
            _weigh(_head(q, head, top, count), k_transposed, _head(bias, head, top, count), scale, weights)
            _product(weights, v_packed, _head(y, head, top, count), False)


@compiled
def _backward(
    mailbox: Mailbox, operands: tuple[Matrices, ...], scores: tuple[_Matrix, ...], panels: tuple[Floats, ...],
    scale: float, start: int, stop: int,
) -> None:  # fmt: skip
    offer(mailbox)
    q, k, v, g, dq, dk, dv, bias = operands
    k_transposed, v_transposed, k_packed, block_packed = panels
    queries = len(q.rows)
    keys = len(k.rows)
    for head in range(start, stop):
        _pack(_head(k, head, 0, keys), True, k_transposed)
        _pack(_head(k, head, 0, keys), False, k_packed)
        _pack(_head(v, head, 0, keys), True, v_transposed)
        for top in range(0, queries, QUERIES):
            count = minimum(QUERIES, queries - top)
            q_block = _head(q, head, top, count)
            g_block = _head(g, head, top, count)
            weights = _first_rows(scores[0], count)
            dscores = _first_rows(scores[1], count)
            _weigh(q_block, k_transposed, _head(bias, head, top, count), scale, weights)
            # dv += weightsᵀ·g
            _pack(g_block, False, block_packed)
            _product(_transposed(weights), block_packed, _head(dv, head, 0, keys), top > 0)
            # dscores = g·vᵀ, taken back through the softmax
            _product(g_block, v_transposed, dscores, False)
            for row in weights.rows:
                _through_softmax(part(weights.data, row, keys), part(dscores.data, row, keys), scale)
            # dq = dscores·k, and dk += dscoresᵀ·q
            _product(dscores, k_packed, _head(dq, head, top, count), False)
            _pack(q_block, False, block_packed)
            _product(_transposed(dscores), block_packed, _head(dk, head, 0, keys), top > 0)


@compiled
def _head(heads: Matrices, head: int, top: int, count: int) -> _Matrix:
    """Some rows of one head's matrix."""
    return _Matrix(part(heads.data, heads.starts[head]), part(heads.rows, top, count), heads.columns)


@compiled
def _first_rows(matrix: _Matrix, count: int) -> _Matrix:
    return _Matrix(matrix.data, part(matrix.rows, 0, count), matrix.columns)


@compiled
def _transposed(matrix: _Matrix) -> _Matrix:
    return _Matrix(matrix.data, matrix.columns, matrix.rows)


@compiled
def _pack(matrix: _Matrix, transpose: bool, panels: Floats) -> None:
    data, rows, columns = matrix
    step = rows[1] - rows[0] if len(rows) > 1 else len(columns)
    if transpose:
        pack(part(data, rows[0]), 1, step, len(columns), len(rows), panels)
    else:
        pack(part(data, rows[0]), step, 1, len(rows), len(columns), panels)


@compiled
def _product(a: _Matrix, b_packed: Floats, c: _Matrix, accumulate: bool) -> None:
    width = len(c.columns)
    pitch = panel_pitch(b_packed, width)
    no_bias = part(b_packed, 0, 0)
    multiply(
        a.data, a.rows, a.columns, b_packed, pitch, len(a.columns), c.data, c.rows, width, no_bias, accumulate, False
    )


@compiled
def _weigh(q: _Matrix, k_transposed: Floats, bias: _Matrix, scale: float, weights: _Matrix) -> None:
    """weights = softmax(scale·q·kᵀ + bias)"""
    keys = len(weights.columns)
    _product(q, k_transposed, weights, False)
    for i in range(len(weights.rows)):
        row = part(weights.data, weights.rows[i], keys)
        bias_row = part(bias.data, bias.rows[i], keys)
        for j in range(0, keys, lanes(row)):
            store(row, j, load(row, j, keys - j) * scale + load(bias_row, j, keys - j), keys - j)
        softmax_row(row, row, False)


@compiled
def _through_softmax(weights: Floats, gradient: Floats, scale: float) -> None:
    """Turn the gradient of one row of weights into that of its scores."""
    keys = len(weights)
    sums = splat(weights, 0)
    for j in range(0, keys, lanes(gradient)):
        sums += load(weights, j, keys - j) * load(gradient, j, keys - j)
    mean = splat(gradient, total(sums))
    for j in range(0, keys, lanes(gradient)):
        store(gradient, j, (load(gradient, j, keys - j) - mean) * load(weights, j, keys - j) * scale, keys - j)
