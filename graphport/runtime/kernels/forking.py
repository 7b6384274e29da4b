"""Runs one compiled function on several threads without any of them touching the GIL.

Handing a Python task to a thread costs about 50 µs, which is as long as many of a training step's kernels. Here the
caller leaves the native call in a mailbox, and a worker that is waiting in native code makes it within a microsecond.
Workers spin at first, then yield their core, and go back to sleep once their `threads.patience` runs out.

    @compiled
    def _double(mailbox, x):
        offer(mailbox)
        ...

    fork(_double, lambda start, stop: (x[start:stop],), len(x), nanoseconds)
"""

import math
from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from graphport.runtime.kernels import atomics, recorder, threads
from graphport.runtime.kernels.compiler import Memory, Native, Scalar, compiled, primitive, when
from graphport.runtime.kernels.threads import DISMISSED, MAILBOX_WORDS
from graphport.runtime.kernels.vector import part, where

Mailbox = NDArray[np.intp]
Call = tuple[object, ...]  # a kernel's arguments after the mailbox

SHARE = 12_000  # nanoseconds of work that pay for preparing and posting another call

# Words of a mailbox
_STATE = DISMISSED + 1
_ENTRY = DISMISSED + 2  # the address of a function that makes the call
RESULT = DISMISSED + 3
_LENGTH = DISMISSED + 4  # in words, to the end of the arguments
_PATIENCE = DISMISSED + 5
_CALL = 8  # where the arguments start

_IDLE, _OPEN, _POSTED, _RUNNING, _FAILED = range(5)
_NOBODY = np.zeros(MAILBOX_WORDS, np.intp)  # never open, so a call that is given it runs at once

# An entry takes the addresses of the arguments and of the result, and returns Numba's status.
_ENTRY_TYPE = ir.FunctionType(cgutils.int32_t, [cgutils.intp_t.as_pointer(), ir.DoubleType().as_pointer()])


def fork(
    kernel: Native, arguments: Callable[[int, int], Call], size: int, nanoseconds: float, *, multiple: int = 1
) -> list[float]:
    """Call `kernel(mailbox, *arguments(start, stop))` on parts of `range(size)` in parallel, as `threads.split` does.

    `arguments` runs on this thread, in order. If the kernel returns a float, the results are returned in order,
    and any but zero tells of numbers that are not finite.
    """
    if nanoseconds < 2 * SHARE or (nanoseconds <= threads.ROUND and threads.count() == 1):
        return _run(kernel, [arguments(0, size)])
    shares = nanoseconds / SHARE
    most = int(min(shares, math.sqrt(2 * shares)))  # calls are posted one after another, so many would queue up
    results = []
    for parts in threads.rounds(size, nanoseconds, most, multiple):
        results += _run(kernel, [arguments(start, stop) for start, stop in parts])
    return results


def call_alone(kernel: Native, *arguments: object) -> None:
    """For a call that is not shared out, but may have to be recorded."""
    _run(kernel, [arguments])


def _run(kernel: Native, calls: list[Call]) -> list[float]:
    results = [kernel(_NOBODY, *calls[0])] if len(calls) == 1 else _in_parallel(kernel, calls)
    if listener := recorder.current():
        listener.is_spoiled |= any(results)  # the caller will take another path than usual
        for task in listener.in_parallel(len(calls)) if len(calls) > 1 else [0]:
            listener.add_call(recorded(kernel, *calls[task]), calls[task])
    return results


def _in_parallel(kernel: Native, calls: list[Call]) -> list[float]:
    """`calls` keeps the arrays alive, so however this ends, it waits until no worker is using them."""
    pool = threads.pool()
    first, *others = calls
    try:
        helpers = pool.claim(len(others), owner=calls)
        for helper, call in zip(helpers, others):
            helper.mailbox[_STATE] = _OPEN
            helper.mailbox[_PATIENCE] = threads.patience()
            kernel(helper.mailbox, *call)
            helper.summon(_serve)
        first_result = kernel(_NOBODY, *first)
        last_results = [kernel(_NOBODY, *call) for call in others[len(helpers) :]]
        return [first_result, *[_collect(pool, helper) for helper in helpers], *last_results]
    except BaseException:
        for helper in pool.claimed_by(calls):
            _finish(helper.mailbox)
            pool.release(helper)
        raise


def _collect(pool: threads.Pool, helper: threads.Helper) -> float:
    if _finish(helper.mailbox):
        raise IndexError("index is out of bounds")  # which is all that a kernel can raise
    result = helper.mailbox.view(np.float64).item(RESULT)
    pool.release(helper)
    return result


@primitive()
def offer(mailbox: Memory) -> None:
    """The first statement of a kernel for `fork`. If the mailbox is open, leave this very call in it, and return."""
    builder = mailbox.builder
    result, _, *arguments = builder.function.args
    if len(arguments) > MAILBOX_WORDS - _CALL:
        raise TypeError(f"the arguments of {builder.function.name} do not fit in a mailbox")
    record = ir.LiteralStructType([argument.type for argument in arguments])
    entry = _entry_for(builder.function, record)
    with when(mailbox[_STATE] == _OPEN):
        call = builder.bitcast(mailbox.pointer(_CALL), record.as_pointer())
        builder.store(cgutils.make_anonymous_struct(builder, arguments), call)
        builder.store(builder.ptrtoint(entry, cgutils.intp_t), mailbox.pointer(_ENTRY))
        mailbox[_LENGTH] = _CALL + math.ceil(mailbox.context.get_abi_sizeof(record) / _NOBODY.itemsize)
        atomics.write(mailbox, _STATE, _POSTED)
        mailbox.context.call_conv.return_value(builder, ir.Constant(result.type.pointee, None))


def _entry_for(kernel: ir.Function, record: ir.LiteralStructType) -> ir.Function:
    """A function that unpacks a record of arguments and calls the kernel. Numba's first two are for its outcome."""
    entry = ir.Function(kernel.module, _ENTRY_TYPE, kernel.module.get_unique_name("entry"))
    entry.linkage = "internal"
    call_address, result_address = entry.args
    builder = ir.IRBuilder(entry.append_basic_block())
    posted = builder.load(builder.bitcast(call_address, record.as_pointer()))
    arguments = [builder.extract_value(posted, i) for i in range(len(record.elements))]
    result_type = kernel.args[0].type.pointee
    result = builder.alloca(result_type)
    exception = builder.alloca(kernel.args[1].type.pointee)
    status = builder.call(kernel, [result, exception, *arguments])
    if isinstance(result_type, ir.FloatType | ir.DoubleType):
        builder.store(builder.fpext(builder.load(result), ir.DoubleType()), result_address)
    builder.ret(status)
    return entry


@compiled
def _serve(mailbox: Mailbox) -> None:
    since = atomics.now(mailbox)
    while abs(atomics.now(mailbox) - since) < atomics.read(mailbox, _PATIENCE) and not atomics.read(mailbox, DISMISSED):
        if atomics.read(mailbox, _STATE) == _POSTED and _claim_and_call(mailbox):
            since = atomics.now(mailbox)
        atomics.wait(mailbox, since)


@compiled
def _finish(mailbox: Mailbox) -> bool:
    """Make the call if no worker has begun it, or else wait for it. Returns whether it failed."""
    _claim_and_call(mailbox)
    since = atomics.now(mailbox)
    while atomics.read(mailbox, _STATE) == _RUNNING:
        atomics.wait(mailbox, since)
    return atomics.read(mailbox, _STATE) == _FAILED


@primitive(lambda mailbox: types.boolean)
def _claim_and_call(mailbox: Memory) -> Scalar:
    """Make the posted call, unless there is none or another thread was first."""
    claimed = atomics.exchange(mailbox, _STATE, _POSTED, _RUNNING)
    with when(claimed):
        failed = _call(mailbox)
        mailbox.builder.fence("seq_cst")
        atomics.write(mailbox, _STATE, where(failed, mailbox.convert(_FAILED, types.intp), _IDLE))
    return claimed


@primitive(lambda mailbox: types.boolean)
def _call(mailbox: Memory) -> Scalar:
    """Returns whether it failed."""
    builder = mailbox.builder
    entry = builder.inttoptr(mailbox[_ENTRY].code, _ENTRY_TYPE.as_pointer())
    result_address = builder.bitcast(mailbox.pointer(RESULT), _ENTRY_TYPE.args[1])
    status = builder.call(entry, [mailbox.pointer(_CALL), result_address])
    return mailbox.new(types.boolean, builder.icmp_signed(">", status, status.type(0)))


def recorded(kernel: Native, *arguments: object) -> Mailbox:
    """A call that `replay` can make any number of times. It holds only the addresses of its arrays."""
    mailbox = np.zeros(MAILBOX_WORDS, np.intp)
    mailbox[_STATE] = _OPEN
    kernel(mailbox, *arguments)
    call = mailbox[: mailbox[_LENGTH]].copy()
    call[call == mailbox.ctypes.data] = _NOBODY.ctypes.data  # its first argument is this mailbox, which will be gone
    return call


@compiled
def replay(calls: Mailbox, start: int, stop: int) -> bool:
    """Make the recorded calls that lie end to end between these words. Returns whether all went well."""
    while start < stop:
        if _call(part(calls, start)):
            return False
        start += calls[start + _LENGTH]
    return True
