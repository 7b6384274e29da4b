"""How native threads tell each other of work, and wait for it. `words` is an array of integers that they share."""

import os

from llvmlite import ir
from numba import types
from numba.core import cgutils

from graphport.runtime.kernels.compiler import Memory, Operand, Scalar, primitive, when

SPIN = 500_000  # nanoseconds that a thread waits before it yields its core


@primitive(lambda words, index: types.intp)
def read(words: Memory, index: Operand) -> Scalar:
    return words.new(types.intp, words.builder.load_atomic(words.pointer(index), "acquire", 8))


def write(words: Memory, index: int, value: Operand) -> None:
    words.builder.store_atomic(words.convert(value, types.intp).code, words.pointer(index), "release", 8)


@primitive(lambda *_: types.boolean)
def exchange(words: Memory, index: Operand, old: Operand, new: Operand) -> Scalar:
    """Replace the old value, unless another thread was first. Returns whether this one was."""
    codes = [words.convert(value, types.intp).code for value in (old, new)]
    outcome = words.builder.cmpxchg(words.pointer(index), *codes, "acq_rel", "acquire")
    return words.new(types.boolean, words.builder.extract_value(outcome, 1))


@primitive()
def increment(words: Memory, index: Operand) -> None:
    words.builder.atomic_rmw("add", words.pointer(index), cgutils.intp_t(1), "acq_rel")


@primitive(lambda words: types.int64)
def now(words: Memory) -> Scalar:
    """The time of day in nanoseconds."""
    builder = words.builder
    utc = cgutils.int32_t(1)
    time = cgutils.alloca_once_value(builder, ir.Constant(ir.ArrayType(ir.IntType(64), 2), None))
    _call_c(builder, "_timespec64_get" if os.name == "nt" else "timespec_get", time, utc)
    seconds, nanoseconds = words.new(types.UniTuple(types.int64, 2), builder.load(time)).members()
    return seconds * 1_000_000_000 + nanoseconds


@primitive()
def wait(words: Memory, since: Scalar) -> None:
    """A core that is given up to another process may be gone for milliseconds, so a short wait keeps it."""
    waited = now(words) - since
    with when((waited > SPIN) | (waited < 0)):
        _call_c(words.builder, "SwitchToThread" if os.name == "nt" else "sched_yield")


def _call_c(builder: ir.IRBuilder, name: str, *arguments: ir.Value) -> None:
    signature = ir.FunctionType(cgutils.int32_t, [argument.type for argument in arguments])
    builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)
