"""Vector registers for compiled functions and primitives, as wide as the CPU's.

Vectors have `+ - * /`, comparisons, and `& |` on what those give; numbers mix with them and take their dtype.
Arrays are 1-D and contiguous. A whole loop, its ragged end included, reads:

    for i in range(0, n, lanes(x)):
        store(y, i, 2 * load(x, i, n - i), n - i)
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from graphport.runtime.kernels.compiler import (
    VECTOR_BYTES,
    VECTOR_REGISTERS,
    Value,
    Variable,
    Vector,
    either,
    primitive,
)

WIDE = VECTOR_REGISTERS // 8


def wide_vector_of(array: types.Array, *_: types.Type) -> Vector:
    return Vector(array.dtype, WIDE * Vector(array.dtype).lanes)


def vector_of(array: types.Array, *_: types.Type) -> Vector:
    return Vector(array.dtype)


def _widest(*operands: types.Type) -> types.Type:
    return next((type for type in operands if isinstance(type, Vector)), operands[0])


@primitive(lambda array: types.intp)
def lanes(array: Any) -> int:
    """How many of this array's elements a vector holds. Plain Python may ask too."""
    return Vector(array.type.dtype).lanes if isinstance(array, Value) else VECTOR_BYTES // array.itemsize


@primitive(lambda array, *_: array)
def part(array: Any, start: Any, count: Any = None) -> Any:
    """`array[start : start + count]`, or to its end, without the clamping that makes a slice slow to compile."""
    count = array.size - start if count is None else array.convert(count, types.intp)
    view = array.context.make_array(array.type)(array.context, array.builder, array.code)
    view.data = array.pointer(start, count)
    view.nitems = count.code
    view.shape = cgutils.pack_array(array.builder, [count.code])
    return array.new(array.type, view._getvalue())


@primitive(vector_of)
def splat(array: Any, number: Any) -> Any:
    """A vector of the array's dtype with the number in every lane."""
    return array.convert(number, Vector(array.type.dtype))


@primitive(vector_of)
def load(array: Any, index: Any, count: Any = None) -> Any:
    """The vector at `array[index:]`. Lanes from `count` on are zero, and their memory is not touched."""
    return _load(Vector(array.type.dtype), array, index, count)


@primitive(wide_vector_of)
def load_wide(array: Any, index: Any, count: Any = None) -> Any:
    """Like `load`, for `WIDE` registers that act as one vector. They keep the CPU busy during a long chain of steps."""
    return _load(wide_vector_of(array.type), array, index, count)


@primitive()
def store(array: Any, index: Any, vector: Any, count: Any = None) -> None:
    """Write a vector, or its first `count` lanes, to `array[index:]`."""
    if not (isinstance(vector, Value) and isinstance(vector.type, Vector)):
        vector = splat(array, vector)
    if vector.type.dtype != array.type.dtype:
        raise TypeError(f"cannot store a {vector.type} in an {array.type}")
    if count is None:
        array.builder.store(vector.code, _address(array, index, vector.type.lanes, vector), align=1)
        return
    with either(count >= vector.type.lanes) as (whole, ragged):
        with whole:
            store(array, index, vector)
        with ragged:
            address = _address(array, index, count, vector)
            operands = vector.code, address, cgutils.int32_t(1), _first(vector, count).code
            _call("masked.store", vector, ir.VoidType(), operands)


@primitive()
def stream(array: Any, index: Any, vector: Any, count: Any, bypass: Any) -> None:
    """`store`, past the caches if `bypass`, which spares reading what will be overwritten. `fence` afterwards."""
    address = _address(array, index, 0, vector)
    aligned = (array.new(types.intp, array.builder.ptrtoint(address, cgutils.intp_t)) & (VECTOR_BYTES - 1)) == 0
    with either(bypass & aligned & (count >= lanes(array))) as (directly, through_cache):
        with directly:
            write = array.builder.store(vector.code, _address(array, index, lanes(array), vector), align=VECTOR_BYTES)
            write.set_metadata("nontemporal", array.builder.module.add_metadata([cgutils.int32_t(1)]))
        with through_cache:
            store(array, index, vector, count)


@primitive()
def fence(array: Any) -> None:
    """Let other threads see what was streamed to this array."""
    array.builder.fence("seq_cst")


@primitive()
def add_widened(sums: Any, index: Any, vector: Any, count: Any) -> None:
    """Add a vector's first `count` lanes to an array that may be float64, where long sums keep their precision."""
    size = lanes(sums)
    for first in range(0, vector.type.lanes, size):
        half = vector.shuffled(list(range(first, first + size))).code
        wide = vector.new(vector_of(sums.type), vector.builder.fpext(half, splat(sums, 0).code.type))
        store(sums, index + first, load(sums, index + first, count - first) + wide, count - first)


@primitive()
def prefetch(array: Any, index: Any) -> None:
    """Ask for `array[index]` to be brought into the cache. An index out of bounds does no harm."""
    operands = [array.builder.bitcast(array.pointer(index, 0), cgutils.voidptr_t), *map(cgutils.int32_t, (0, 3, 1))]
    signature = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
    array.builder.call(cgutils.get_or_insert_function(array.builder.module, signature, "llvm.prefetch.p0"), operands)


@primitive(lambda condition, *choices: _widest(*choices))
def where(condition: Any, yes: Any, no: Any) -> Any:
    type = _widest(*(choice.type for choice in (yes, no) if isinstance(choice, Value)))
    choices = (condition.convert(choice, type).code for choice in (yes, no))
    return condition.new(type, condition.builder.select(condition.code, *choices))


@primitive(_widest)
def maximum(a: Any, b: Any) -> Any:
    """The larger in each lane; `a` where either is NaN."""
    return where(a < b, b, a)


@primitive(_widest)
def minimum(a: Any, b: Any) -> Any:
    """The smaller in each lane; `a` where either is NaN."""
    return where(a > b, b, a)


@primitive(lambda vector: vector.dtype)
def total(vector: Any) -> Any:
    """The sum of the lanes."""
    return _reduce(vector, lambda a, b: a + b)


@primitive(lambda vector: vector.dtype)
def largest(vector: Any) -> Any:
    return _reduce(vector, maximum)


@primitive(lambda truths: types.boolean)
def every(truths: Any) -> Any:
    """Whether a comparison holds in all lanes."""
    bits = ir.IntType(truths.type.lanes)
    return truths.new(
        types.boolean, truths.builder.icmp_signed("==", truths.builder.bitcast(truths.code, bits), bits(-1))
    )


@primitive(lambda vector, count: Vector(types.boolean, vector.lanes))
def within(vector: Any, count: Any) -> Any:
    """True in the first `count` lanes, for a vector like this one."""
    return _first(vector, minimum(count, vector.type.lanes))


@primitive(_widest)
def absolute(x: Any) -> Any:
    return _elementwise("fabs", x)


@primitive(_widest)
def sqrt(x: Any) -> Any:
    return _elementwise("sqrt", x)


@primitive(_widest)
def exp(x: Any) -> Any:
    """e to the x, within a few units in the last place. Results near the smallest normal number become zero."""
    limits = _limits(x)
    lowest = (limits.minexp - 1) * math.log(2)
    highest = (limits.maxexp + 0.25) * math.log(2)
    x = minimum(maximum(x, lowest), highest)
    rounder = (
        1.5 * 2.0**limits.nmant + limits.maxexp - 2
    )  # adding this leaves the exponent field of 2ⁿ⁻¹ in the low bits
    shifted = maximum(x * (1 / math.log(2)) + rounder, rounder + limits.minexp)
    n = shifted - rounder
    rest = x - n * _LN2_HIGH - n * _LN2_LOW
    terms = [2 / math.factorial(k) for k in range(8 if limits.bits == 32 else 14)]
    return polynomial(rest, terms) * _from_bits(_bits(shifted) * (1 << limits.nmant), x)


@primitive(_widest)
def log(x: Any) -> Any:
    return _unless_abnormal(x, _log_of_normal(x), "log")


@primitive(_widest)
def power(x: Any, exponent: Any) -> Any:
    return _unless_abnormal(x, exp(_log_of_normal(x) * exponent), "pow", exponent)


def transposed(rows: Sequence[Any]) -> list[Any]:
    """The columns of a square block of vectors, for use in primitives."""
    size = len(rows)
    rows = list(rows)
    interleave = [lane // 2 + lane % 2 * size for lane in range(2 * size)]
    for _ in range(size.bit_length() - 1):
        pairs = zip(rows[: size // 2], rows[size // 2 :])
        rows = [a.shuffled(half, b) for a, b in pairs for half in (interleave[:size], interleave[size:])]
    return rows


_LN2_HIGH = 0.693359375  # so few bits that its product with an exponent is exact
_LN2_LOW = -2.1219444005469058277e-4


def _load(type: Vector, array: Any, index: Any, count: Any) -> Any:
    zero = array.convert(0, type)
    if count is None:
        return zero.new(type, array.builder.load(_address(array, index, type.lanes, zero), align=1))
    result = Variable(zero)
    with either(count >= type.lanes) as (whole, ragged):
        with whole:
            result.value = _load(type, array, index, None)
        with ragged:
            operands = _address(array, index, count, zero), cgutils.int32_t(1), _first(zero, count).code, zero.code
            result.value = zero.new(type, _call("masked.load", zero, zero.code.type, operands))
    return result.value


def _log_of_normal(x: Any) -> Any:
    limits = _limits(x)
    # x = m·2ⁿ with m between √½ and √2, and log m = 2·atanh((m - 1) / (m + 1)).
    shifted = (_bits(x) - _bits(x.convert(math.sqrt(0.5), x.type))) & -(1 << limits.nmant)
    m = _from_bits(_bits(x) - shifted, x)
    n = x.new(x.type, x.builder.sitofp(shifted.code, x.code.type))
    ratio = (m - 1) / (m + 1)
    terms = [2 / (2 * k + 1) for k in range(5 if limits.bits == 32 else 11)]
    return ratio * polynomial(ratio * ratio, terms) + n * (math.log(2) / 2**limits.nmant)


def _unless_abnormal(x: Any, quick: Any, function: str, *arguments: Any) -> Any:
    """The quick result if every lane is a positive normal number, and otherwise the C library's."""
    result = Variable(quick)
    with either(every((x >= float(_limits(x).tiny)) & (x < math.inf))) as (normal, abnormal):
        with normal:
            pass
        with abnormal:
            result.value = _elementwise(function, x, *arguments)
    return result.value


def polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    result: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = x * result + coefficient
    return result


def _reduce(vector: Any, combine: Any) -> Any:
    size = vector.type.lanes
    for level in range(1, size.bit_length()):
        vector = combine(vector, vector.shuffled([lane ^ (size >> level) for lane in range(size)]))
    return vector.new(vector.type.dtype, vector.builder.extract_element(vector.code, cgutils.int32_t(0)))


def _limits(vector: Any) -> np.finfo:
    return np.finfo(vector.type.dtype.name)


def _integers(vector: Any) -> Vector:
    return Vector(types.Integer.from_bitwidth(vector.type.dtype.bitwidth), vector.type.lanes)


def _bits(vector: Any) -> Any:
    type = _integers(vector)
    return vector.new(type, vector.builder.bitcast(vector.code, vector.context.get_value_type(type)))


def _from_bits(bits: Any, like: Any) -> Any:
    return like.new(like.type, like.builder.bitcast(bits.code, like.code.type))


def _first(vector: Any, count: Any) -> Any:
    type = _integers(vector)
    return vector.new(type, ir.Constant(vector.context.get_value_type(type), list(range(type.lanes)))) < count


def _address(array: Any, index: Any, count: Any, vector: Any) -> ir.Value:
    return array.builder.bitcast(array.pointer(index, count), vector.code.type.as_pointer())


def _elementwise(function: str, x: Any, *others: Any) -> Any:
    return x.new(x.type, _call(function, x, x.code.type, [x.convert(value, x.type).code for value in (x, *others)]))


def _call(function: str, vector: Any, returns: ir.Type, operands: Sequence[ir.Value]) -> ir.Value:
    """Call the LLVM intrinsic of this name for this vector's type."""
    name = f"llvm.{function}.v{vector.type.lanes}f{vector.type.dtype.bitwidth}" + ".p0" * function.startswith("masked")
    signature = ir.FunctionType(returns, [operand.type for operand in operands])
    return vector.builder.call(cgutils.get_or_insert_function(vector.builder.module, signature, name), operands)
