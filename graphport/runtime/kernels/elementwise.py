"""The gradients of cubes, in one pass over memory."""

import numpy as np
from numba import types
from numba.core import cgutils

from graphport.runtime.kernels import memory
from graphport.runtime.kernels.compiler import (
    VECTOR_BYTES,
    Floats,
    Memory,
    Scalar,
    Variable,
    compiled,
    primitive,
    when,
)
from graphport.runtime.kernels.forking import Call, Mailbox, fork, offer
from graphport.runtime.kernels.layout import BYTES_PER_NANOSECOND
from graphport.runtime.kernels.vector import (
    fence,
    lanes,
    load,
    minimum,
    stream,
)

RUN = 4096  # long rows are cut into runs of this many elements: units for threads, and sums short enough for float32
UNCACHED = 6 << 20  # bytes; a result this large would only push its inputs out of the cache


def cubederivative(x: np.ndarray, *, out: np.ndarray | None = None) -> np.ndarray:
    """3x². `out` may be x itself."""
    return _thrice_square(x, None, out)


def cube_bp(x: np.ndarray, g: np.ndarray) -> np.ndarray:
    return _thrice_square(x, g, None)


def _thrice_square(x: np.ndarray, factor: np.ndarray | None, out: np.ndarray | None) -> np.ndarray:
    for other in factor, out:
        if other is not None and (other.shape != x.shape or other.dtype != x.dtype):
            raise ValueError(f"expected {x.dtype} of shape {x.shape}, but got {other.dtype} of shape {other.shape}")
    if out is None:
        out = memory.empty(x.shape, x.dtype)
    elif not out.flags.carray or (out is not x and np.may_share_memory(out, x)):
        np.copyto(out, _thrice_square(x, factor, None))
        return out
    source = memory.flat(x)
    target = memory.flat(out)
    bypass = x.nbytes >= UNCACHED and out is not x
    factors = source[:0] if factor is None else memory.flat(factor)

    def some_elements(start: int, stop: int) -> Call:
        return source[start:stop], factors[start:stop], target[start:stop], bypass

    fork(_multiply_square, some_elements, x.size, x.nbytes / BYTES_PER_NANOSECOND / 2, multiple=RUN)
    return out


@compiled
def _multiply_square(mailbox: Mailbox, x: Floats, factor: Floats, out: Floats, bypass: bool) -> None:
    offer(mailbox)
    # A caller's array may start anywhere. After a short first vector, no store straddles two cache lines.
    head = minimum(to_aligned(out), len(x))
    tail = head + ((len(x) - head) & -lanes(x))
    _multiply_vector(x, factor, out, 0, head, bypass)
    for i in range(head, tail, lanes(x)):
        _multiply_vector(x, factor, out, i, lanes(x), bypass)
    _multiply_vector(x, factor, out, tail, len(x) - tail, bypass)
    fence(out)


@primitive(lambda array: types.intp)
def to_aligned(array: Memory) -> Scalar:
    """How many elements come before the first whole vector."""
    address = array.new(types.intp, array.builder.ptrtoint(array.pointer(0, 0), cgutils.intp_t))
    return (-address & (VECTOR_BYTES - 1)) // (VECTOR_BYTES // lanes(array))


@primitive()
def _multiply_vector(x: Memory, factor: Memory, out: Memory, i: Scalar, count: Scalar, bypass: Scalar) -> None:
    value = Variable(load(x, i, count))
    value.value *= 3 * value.value
    with when(factor.size > 0):
        value.value *= load(factor, i, count)
    stream(out, i, value.value, count, bypass)
