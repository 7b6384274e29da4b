"""Scaled dot-product attention and its gradient, a block of one head's queries at a time.

The scores never leave the cache and are never kept, so memory grows with a sequence's length and not with its square.
"""

import math
from typing import Any

import numpy as np

from graphport.runtime.kernels import memory
from graphport.runtime.kernels.compiler import compiled
from graphport.runtime.kernels.forking import fork, offer
from graphport.runtime.kernels.matmul import (
    FLOPS_PER_NANOSECOND,
    PANEL_VECTORS,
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


def dot_product_attention(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, bias: np.ndarray | None = None, *, scale: float
) -> np.ndarray:
    q, k, v = map(_with_whole_rows, (q, k, v))
    y = _result(q, (*q.shape[:-1], v.shape[-1]), v.size)
    _over_heads(_forward, [q, k, v, y], bias, scale, products=2)
    return y


def dot_product_attention_bp(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, g: np.ndarray, bias: np.ndarray | None = None, *, scale: float
) -> tuple[np.ndarray, ...]:
    q, k, v, g = map(_with_whole_rows, (q, k, v, g))
    gradients = [_result(x, x.shape, v.size * g.size) for x in (q, k, v)]
    _over_heads(_backward, [q, k, v, g, *gradients], bias, scale, products=5)
    return tuple(gradients)


def _with_whole_rows(x: np.ndarray) -> np.ndarray:
    return x if x.strides[-1] == x.itemsize and min(x.strides) > 0 else contiguous(x)


def _result(like: np.ndarray, shape: tuple[int, ...], work: int) -> np.ndarray:
    """Its heads lie as those of `like` do, so that joining them takes no copy."""
    if not work:
        return np.zeros(shape, like.dtype)
    out = empty_like(like, shape)
    return out if out.strides[-1] == out.itemsize else memory.empty(shape, like.dtype)


def _over_heads(kernel: Any, tensors: list[np.ndarray], bias: np.ndarray | None, scale: float, products: int) -> None:
    q, _, v = tensors[:3]
    *stack, queries, depth = q.shape
    keys, width = v.shape[-2:]
    if not (v.size and queries):
        return
    row = np.zeros(keys, q.dtype) if bias is None else contiguous(np.broadcast_to(bias, (*bias.shape[:-1], keys)))
    operands = [stacked(x, tuple(stack))[:3] for x in (*tensors, np.broadcast_to(row, (*stack, queries, keys)))]
    # Odd, against cache aliasing
    panel = PANEL_VECTORS * lanes(q)
    pitch = (-(-keys // lanes(q)) | 1) * lanes(q)
    room = (max(keys, QUERIES) + panel) * (max(depth, width) + panel)
    tables = offsets((QUERIES,), (pitch,)), offsets((max(keys, depth, width),), (1,))

    def some(start: int, stop: int) -> tuple[Any, ...]:
        spaces = [memory.workspace(size, q.dtype) for size in (*[QUERIES * pitch] * 2, *[room] * 4)]
        return tuple(operands), tuple(spaces), *tables, depth, width, float(scale), start, stop

    heads = math.prod(stack)
    fork(kernel, some, heads, products * heads * queries * keys * (depth + width) / FLOPS_PER_NANOSECOND)


@compiled
def _forward(
    mailbox: Any, operands: Any, spaces: Any, rows: Any, counting: Any,
    depth: int, width: int, scale: float, start: int, stop: int,
) -> None:  # fmt: skip
    offer(mailbox)
    q, k, v, y, bias = operands
    weights, _, k_turned, v_panels, _, _ = spaces
    queries = len(q[2])
    keys = len(k[2])
    for head in range(start, stop):
        _pack(_head(k, head, 0, keys), depth, True, k_turned)
        _pack(_head(v, head, 0, keys), width, False, v_panels)
        for top in range(0, queries, QUERIES):
            count = minimum(QUERIES, queries - top)
            block = (weights, part(rows, 0, count))
            offset = _head(bias, head, top, count)
            _weigh(_head(q, head, top, count), part(counting, 0, depth), k_turned, offset, scale, block, keys)
            _product(block, part(counting, 0, keys), v_panels, _head(y, head, top, count), width, False)


@compiled
def _backward(
    mailbox: Any, operands: Any, spaces: Any, rows: Any, counting: Any,
    depth: int, width: int, scale: float, start: int, stop: int,
) -> None:  # fmt: skip
    offer(mailbox)
    q, k, v, g, dq, dk, dv, bias = operands
    weights, pulls, k_turned, v_turned, k_panels, panels = spaces
    queries = len(q[2])
    keys = len(k[2])
    each_key = part(counting, 0, keys)
    for head in range(start, stop):
        _pack(_head(k, head, 0, keys), depth, True, k_turned)
        _pack(_head(k, head, 0, keys), depth, False, k_panels)
        _pack(_head(v, head, 0, keys), width, True, v_turned)
        for top in range(0, queries, QUERIES):
            count = minimum(QUERIES, queries - top)
            some = part(rows, 0, count)
            q_block = _head(q, head, top, count)
            g_block = _head(g, head, top, count)
            offset = _head(bias, head, top, count)
            _weigh(q_block, part(counting, 0, depth), k_turned, offset, scale, (weights, some), keys)
            _pack(g_block, width, False, panels)
            _product((weights, each_key), some, panels, _head(dv, head, 0, keys), width, top > 0)
            _product(g_block, part(counting, 0, width), v_turned, (pulls, some), keys, False)
            for i in range(count):
                _through_softmax(part(weights, some[i], keys), part(pulls, some[i], keys), scale)
            _product((pulls, some), each_key, k_panels, _head(dq, head, top, count), depth, False)
            _pack(q_block, depth, False, panels)
            _product((pulls, each_key), some, panels, _head(dk, head, 0, keys), depth, top > 0)


@compiled
def _head(operand: Any, head: int, top: int, count: int) -> Any:
    """Some rows of one head's matrix: the data, and the offset of each."""
    data, starts, rows = operand
    return part(data, starts[head]), part(rows, top, count)


@compiled
def _pack(matrix: Any, width: int, transpose: bool, panels: Any) -> None:
    data, rows = matrix
    step = rows[1] - rows[0] if len(rows) > 1 else width
    if transpose:
        pack(part(data, rows[0]), 1, step, width, len(rows), panels)
    else:
        pack(part(data, rows[0]), step, 1, len(rows), width, panels)


@compiled
def _product(a: Any, terms: Any, panels: Any, c: Any, width: int, accumulate: bool) -> None:
    pitch = panel_pitch(panels, width)
    no_bias = part(panels, 0, 0)
    multiply(a[0], a[1], terms, panels, pitch, len(terms), c[0], c[1], width, no_bias, accumulate, False)


@compiled
def _weigh(q: Any, terms: Any, k_turned: Any, bias: Any, scale: float, weights: Any, keys: int) -> None:
    _product(q, terms, k_turned, weights, keys, False)
    for i in range(len(weights[1])):
        row = part(weights[0], weights[1][i], keys)
        offset = part(bias[0], bias[1][i], keys)
        for j in range(0, keys, lanes(row)):
            store(row, j, load(row, j, keys - j) * scale + load(offset, j, keys - j), keys - j)
        softmax_row(row, row, False)


@compiled
def _through_softmax(weights: Any, pulls: Any, scale: float) -> None:
    keys = len(weights)
    sums = splat(weights, 0)
    for j in range(0, keys, lanes(pulls)):
        sums += load(weights, j, keys - j) * load(pulls, j, keys - j)
    mean = splat(pulls, total(sums))
    for j in range(0, keys, lanes(pulls)):
        store(pulls, j, (load(pulls, j, keys - j) - mean) * load(weights, j, keys - j) * scale, keys - j)
