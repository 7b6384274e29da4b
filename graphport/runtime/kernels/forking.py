"""Runs one compiled function on several threads without any of them touching the GIL.

Handing a Python task to a thread costs about 50 µs, which is as long as many of a training step's kernels. Here the
caller leaves the native call in a mailbox, and a worker that is waiting in native code makes it within a microsecond.
Workers wait by yielding their core, and go back to sleep after a millisecond without work.

    @compiled
    def _double(mailbox, x):
        offer(mailbox)
        ...

    fork(_double, lambda start, stop: (x[start:stop],), len(x), nanoseconds)
"""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from graphport.runtime.kernels import threads
from graphport.runtime.kernels.compiler import compiled, primitive, when
from graphport.runtime.kernels.threads import DISMISSED, MAILBOX_WORDS

SHARE = 12_000  # nanoseconds of work that pay for preparing and posting another call
PATIENCE = 1_000_000  # nanoseconds that a worker waits before it sleeps

# Words of a mailbox
_STATE = DISMISSED + 1
_ENTRY = DISMISSED + 2
_RESULT = DISMISSED + 3
_CALL = 8
_IDLE, _OPEN, _POSTED, _RUNNING, _FAILED = range(5)
_NOBODY = np.zeros(MAILBOX_WORDS, np.intp)  # never open, so a call that is given it runs at once


def fork(
    kernel: Any, arguments: Callable[[int, int], tuple[Any, ...]], size: int, nanoseconds: float, *, multiple: int = 1
) -> list[Any]:
    """Call `kernel(mailbox, *arguments(start, stop))` on parts of `range(size)` in parallel, as `threads.split` does.

    `arguments` runs on this thread, in order. If the kernel returns a float, the results are returned in order.
    """
    # The calls are posted one after another, so their number grows only with the root of the work.
    first, *others = threads.divide(size, int(min(nanoseconds / SHARE, (2 * nanoseconds / SHARE) ** 0.5)), multiple)
    if not others:
        return [kernel(_NOBODY, *arguments(*first))]
    calls = [arguments(*bounds) for bounds in (first, *others)]  # held here until every worker is done with them
    helpers = threads.borrow(len(others))
    try:
        for helper, call in zip(helpers, calls[1:]):
            helper.mailbox[_STATE] = _OPEN
            kernel(helper.mailbox, *call)
            helper.summon(_serve)
        own = [kernel(_NOBODY, *call) for call in (calls[0], *calls[1 + len(helpers) :])]
    finally:
        failures = [_finish(helper.mailbox) for helper in helpers]
        results = [helper.mailbox.view(np.float64).item(_RESULT) for helper in helpers]
        threads.give_back(helpers)
    if any(failures):
        raise IndexError("index is out of bounds")  # which is all that a kernel can raise
    return [own[0], *results, *own[1:]]


@primitive()
def offer(mailbox: Any) -> None:
    """The first statement of a kernel for `fork`. If the mailbox is open, leave this very call in it, and return."""
    builder = mailbox.builder
    call_convention = mailbox.context.call_conv
    function = builder.function
    result, exception, *arguments = function.args
    record = ir.LiteralStructType([argument.type for argument in arguments])
    if len(arguments) > MAILBOX_WORDS - _CALL:
        raise TypeError(f"the arguments of {function.name} do not fit in a mailbox")

    entry = ir.Function(builder.module, _ENTRY_TYPE, builder.module.get_unique_name("entry"))
    entry.linkage = "internal"
    inside = ir.IRBuilder(entry.append_basic_block())
    posted = inside.load(inside.bitcast(entry.args[0], record.as_pointer()))
    returned = inside.alloca(result.type.pointee)
    fields = (inside.extract_value(posted, i) for i in range(len(arguments)))
    status = inside.call(function, [returned, inside.alloca(exception.type.pointee), *fields])
    if isinstance(result.type.pointee, ir.FloatType | ir.DoubleType):
        inside.store(inside.fpext(inside.load(returned), ir.DoubleType()), entry.args[1])
    inside.ret(status)

    with when(mailbox[_STATE] == _OPEN):
        call = builder.bitcast(mailbox.pointer(_CALL), record.as_pointer())
        builder.store(cgutils.make_anonymous_struct(builder, arguments), call)
        builder.store(builder.ptrtoint(entry, cgutils.intp_t), mailbox.pointer(_ENTRY))
        _write(mailbox, _STATE, _POSTED)
        call_convention.return_value(builder, ir.Constant(result.type.pointee, None))


@compiled
def _serve(mailbox: Any) -> None:
    since = _now(mailbox)
    while abs(_now(mailbox) - since) < PATIENCE and not _read(mailbox, DISMISSED):
        if _read(mailbox, _STATE) == _POSTED and _make_call(mailbox):
            since = _now(mailbox)
        _yield(mailbox)


@compiled
def _finish(mailbox: Any) -> bool:
    """Make the call if no worker has begun it, or else wait for it. Returns whether it failed."""
    _make_call(mailbox)
    while _read(mailbox, _STATE) == _RUNNING:
        _yield(mailbox)
    return _read(mailbox, _STATE) == _FAILED


_ENTRY_TYPE = ir.FunctionType(cgutils.int32_t, [cgutils.intp_t.as_pointer(), ir.DoubleType().as_pointer()])


@primitive(lambda mailbox: types.boolean)
def _make_call(mailbox: Any) -> Any:
    """Claim the posted call and make it, unless there is none or another thread was first."""
    builder = mailbox.builder
    word = cgutils.intp_t
    exchange = builder.cmpxchg(mailbox.pointer(_STATE), word(_POSTED), word(_RUNNING), "acq_rel", "acquire")
    claimed = mailbox.new(types.boolean, builder.extract_value(exchange, 1))
    with when(claimed):
        entry = builder.inttoptr(mailbox[_ENTRY].code, _ENTRY_TYPE.as_pointer())
        status = builder.call(
            entry, [mailbox.pointer(_CALL), builder.bitcast(mailbox.pointer(_RESULT), _ENTRY_TYPE.args[1])]
        )
        failed = builder.icmp_signed(">", status, status.type(0))
        builder.fence("seq_cst")
        _write(mailbox, _STATE, mailbox.new(types.intp, builder.select(failed, word(_FAILED), word(_IDLE))))
    return claimed


@primitive(lambda mailbox, index: types.intp)
def _read(mailbox: Any, index: Any) -> Any:
    return mailbox.new(types.intp, mailbox.builder.load_atomic(mailbox.pointer(index), "acquire", 8))


def _write(mailbox: Any, index: int, value: Any) -> None:
    mailbox.builder.store_atomic(mailbox.convert(value, types.intp).code, mailbox.pointer(index), "release", 8)


@primitive()
def _yield(mailbox: Any) -> None:
    _call_c(mailbox.builder, "SwitchToThread" if os.name == "nt" else "sched_yield")


@primitive(lambda mailbox: types.int64)
def _now(mailbox: Any) -> Any:
    """The time of day in nanoseconds."""
    builder = mailbox.builder
    utc = cgutils.int32_t(1)
    time = cgutils.alloca_once_value(builder, ir.Constant(ir.ArrayType(ir.IntType(64), 2), None))
    _call_c(builder, "_timespec64_get" if os.name == "nt" else "timespec_get", time, utc)
    fields = mailbox.new(types.UniTuple(types.int64, 2), builder.load(time))
    return fields[0] * 1_000_000_000 + fields[1]


def _call_c(builder: ir.IRBuilder, name: str, *arguments: ir.Value) -> None:
    signature = ir.FunctionType(cgutils.int32_t, [argument.type for argument in arguments])
    builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)
