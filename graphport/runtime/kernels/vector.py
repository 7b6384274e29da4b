"""Vector registers for compiled functions and primitives, as wide as the CPU's.

Vectors have `+ - * /`, comparisons, and `& |` on what those give; numbers mix with them and take their dtype.
Arrays are 1-D and contiguous. A whole loop, its ragged end included, reads:

    for i in range(0, n, lanes(x)):
        store(y, i, 2 * load(x, i, n - i), n - i)
"""

import math
import operator
from collections.abc import Callable, Sequence

import llvmlite.binding
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from graphport.maths.polynomials import polynomial
from graphport.runtime.kernels.compiler import (
    HAS_X86_FMA,
    VECTOR_BYTES,
    VECTOR_REGISTERS,
    Memory,
    Operand,
    Register,
    Scalar,
    Value,
    Variable,
    Vector,
    either,
    like_first,
    loop,
    primitive,
    when,
)

WIDE = VECTOR_REGISTERS // 8

_LN2_HIGH = 0.693359375  # so few bits that its product with an exponent is exact
_LN2_LOW = -2.1219444005469058277e-4


def vector_of(array: types.Array, *_: types.Type) -> Vector:
    return Vector(array.dtype)


def wide_vector_of(array: types.Array, *_: types.Type) -> Vector:
    return Vector(array.dtype, WIDE * Vector(array.dtype).lanes)


def _widest(*operands: types.Type) -> types.Type:
    return next((type for type in operands if isinstance(type, Vector)), operands[0])


# Memory


@primitive(lambda array: types.intp)
def lanes(array: Memory | np.ndarray | np.dtype) -> int:
    """How many of this array's elements a vector holds. Plain Python may ask too."""
    if isinstance(array, Value):
        return vector_of(array.type).lanes
    return VECTOR_BYTES // array.itemsize


@primitive(like_first)
def part(array: Memory, start: Operand, count: Operand | None = None) -> Memory:
    """`array[start : start + count]`, or to its end, without the clamping that makes a slice slow to compile."""
    if count is None:
        count = array.size - start
    return array.at(array.pointer(start, count), count)


@primitive(vector_of)
def splat(array: Memory, number: Operand) -> Register:
    """A vector of the array's dtype with the number in every lane."""
    return array.convert(number, vector_of(array.type))


@primitive(vector_of)
def load(array: Memory, index: Operand, count: Scalar | None = None) -> Register:
    """The vector at `array[index:]`. Lanes from `count` on are zero, and their memory is not touched."""
    return _load(vector_of(array.type), array, index, count)


@primitive(wide_vector_of)
def load_wide(array: Memory, index: Operand, count: Scalar | None = None) -> Register:
    """Like `load`, for `WIDE` registers that act as one vector. They keep the CPU busy during a long chain of steps."""
    return _load(wide_vector_of(array.type), array, index, count)


@primitive()
def store(array: Memory, index: Operand, value: Operand, count: Scalar | None = None) -> None:
    """Write a vector, or its first `count` lanes, to `array[index:]`. A number fills a vector."""
    is_vector = isinstance(value, Value) and isinstance(value.type, Vector)
    vector = value if is_vector else splat(array, value)
    assert isinstance(vector, Value)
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
            alignment = cgutils.int32_t(1)
            mask = _first_lanes(vector, count).code
            _intrinsic("masked.store", vector, ir.VoidType(), [vector.code, address, alignment, mask])


@primitive()
def stream(array: Memory, index: Operand, vector: Register, count: Scalar, bypass: Scalar) -> None:
    """`store`, past the caches if `bypass`, which spares reading what will be overwritten. `fence` afterwards."""
    address = array.new(types.intp, array.builder.ptrtoint(array.pointer(index, 0), cgutils.intp_t))
    is_aligned = (address & (VECTOR_BYTES - 1)) == 0
    with either(bypass & is_aligned & (count >= lanes(array))) as (directly, through_cache):
        with directly:
            write = array.builder.store(vector.code, _address(array, index, lanes(array), vector), align=VECTOR_BYTES)
            write.set_metadata("nontemporal", array.builder.module.add_metadata([cgutils.int32_t(1)]))
        with through_cache:
            store(array, index, vector, count)


@primitive()
def fence(array: Memory) -> None:
    """Let other threads see what was streamed to this array."""
    array.builder.fence("seq_cst")


@primitive()
def add_widened(sums: Memory, index: Scalar, vector: Register, count: Scalar) -> None:
    """Add a vector's first `count` lanes to an array that may be float64, where long sums keep their precision."""
    size = lanes(sums)
    for first in range(0, vector.type.lanes, size):
        narrow = vector.shuffled(list(range(first, first + size))).code
        wide = vector.new(vector_of(sums.type), vector.builder.fpext(narrow, splat(sums, 0).code.type))
        store(sums, index + first, load(sums, index + first, count - first) + wide, count - first)


@primitive()
def prefetch(array: Memory, index: Operand, level: int = 1) -> None:
    """Ask for `array[index]` to be brought into this level of the cache. An index out of bounds does no harm."""
    builder = array.builder
    address = builder.bitcast(array.pointer(index, 0), cgutils.voidptr_t)
    for_reading, locality, data_cache = map(cgutils.int32_t, (0, 4 - level, 1))
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, for_reading, locality, data_cache])


def across(length: Scalar, size: int, step: Callable[[Scalar, Scalar | None], None]) -> None:
    """Emit `step(start, None)` for whole vectors, which need no masks, and `step(start, count)` for a ragged last."""
    whole = length & -size
    with loop(whole, size) as start:
        step(start, None)
    with when(whole < length):
        step(whole, length - whole)


# Lanes


@primitive(lambda condition, *choices: _widest(*choices))
def where(condition: Value, yes: Operand, no: Operand) -> Value:
    type = _widest(*(choice.type for choice in (yes, no) if isinstance(choice, Value)))
    chosen = condition.builder.select(
        condition.code, condition.convert(yes, type).code, condition.convert(no, type).code
    )
    return condition.new(type, chosen)


@primitive(_widest)
def maximum(a: Value, b: Operand) -> Value:
    """The larger in each lane; `a` where either is NaN."""
    return where(a < b, b, a)


@primitive(_widest)
def minimum(a: Value, b: Operand) -> Value:
    """The smaller in each lane; `a` where either is NaN."""
    return where(a > b, b, a)


@primitive(lambda vector: vector.dtype)
def total(vector: Register) -> Scalar:
    """The sum of the lanes."""
    return _reduce(vector, operator.add)


def totals(vectors: Sequence[Register]) -> Register:
    """The sum of each vector's lanes in a lane of its own, for use in primitives. Their count is a power of two."""
    size = vectors[0].type.lanes
    evens = list(range(0, 2 * size, 2))
    odds = list(range(1, 2 * size, 2))
    for _ in range(size.bit_length() - 1):
        pairs = zip(vectors[::2], vectors[1::2] or vectors)
        vectors = [first.shuffled(evens, second) + first.shuffled(odds, second) for first, second in pairs]
    return vectors[0]


@primitive(lambda vector: vector.dtype)
def largest(vector: Register) -> Scalar:
    return _reduce(vector, maximum)


@primitive(lambda truths: types.boolean)
def every(truths: Register) -> Scalar:
    """Whether a comparison holds in all lanes."""
    word = ir.IntType(truths.type.lanes)
    bits = truths.builder.bitcast(truths.code, word)
    return truths.new(types.boolean, truths.builder.icmp_signed("==", bits, word(-1)))


@primitive(lambda vector, count: Vector(types.boolean, vector.lanes))
def within(vector: Register, count: Scalar) -> Register:
    """True in the first `count` lanes, for a vector like this one."""
    return _first_lanes(vector, minimum(count, vector.type.lanes))


def interleaved(vectors: Sequence[Register]) -> list[Register]:
    """The first lane of each vector, then the second of each, and so on, for use in primitives."""
    size = vectors[0].type.lanes
    results = []
    for start in range(0, len(vectors) * size, size):
        places = [divmod(start + lane, len(vectors)) for lane in range(size)]
        result = vectors[0]
        for index, vector in enumerate(vectors):
            picks = [size + at if owner == index else lane for lane, (at, owner) in enumerate(places)]
            result = result.shuffled(picks, vector)
        results.append(result)
    return results


def transposed(rows: Sequence[Register]) -> Sequence[Register]:
    """The columns of a square block of vectors, for use in primitives."""
    size = len(rows)
    interleaved = [lane // 2 + lane % 2 * size for lane in range(2 * size)]
    halves = interleaved[:size], interleaved[size:]
    for _ in range(size.bit_length() - 1):
        pairs = zip(rows[: size // 2], rows[size // 2 :])
        rows = [upper.shuffled(half, lower) for upper, lower in pairs for half in halves]
    return rows


# Functions


def add_product(sums: Variable, a: Register, b: Register) -> None:
    """`sums += a * b` in the register that holds them, for a tile that leaves none spare.

    If `a` or `b` is used for the last time, LLVM would rather overwrite that, and then has to move the sums back.
    """
    old = sums.value
    if not HAS_X86_FMA or old.type.dtype != types.float32:
        sums.value = old + a * b
        return
    llvmlite.binding.initialize_native_asmparser()
    signature = ir.FunctionType(old.code.type, [old.code.type] * 3)
    new = old.builder.asm(signature, "vfmadd231ps $2, $1, $0", "=v,v,v,0", [a.code, b.code, old.code], True)
    sums.value = old.new(old.type, new)


@primitive(_widest)
def absolute(x: Register) -> Register:
    return _elementwise("fabs", x)


@primitive(_widest)
def sqrt(x: Register) -> Register:
    return _elementwise("sqrt", x)


def near_root(x: Register) -> tuple[Register, Register]:
    """A power of two that is about the square root, and its reciprocal. For zero, the first is zero."""
    limits = _limits(x)
    one = (limits.maxexp - 1) << limits.nmant
    exponent = (bits_of(x) // 2 + one // 2 + (1 << limits.nmant - 1)) & -(1 << limits.nmant)
    return where(x == 0, x, from_bits(exponent, x)), from_bits(2 * one - exponent, x)


@primitive(_widest)
def exp(x: Register) -> Register:
    """e to the x, within a few units in the last place. Results near the smallest normal number become zero."""
    limits = _limits(x)
    lowest = (limits.minexp - 1) * math.log(2)
    highest = (limits.maxexp + 0.25) * math.log(2)
    x = minimum(maximum(x, lowest), highest)
    # x = n·log 2 + rest. Adding `rounder` to x / log 2 leaves the exponent field of 2ⁿ⁻¹ in the low bits.
    rounder = 1.5 * 2.0**limits.nmant + limits.maxexp - 2
    shifted = maximum(x * (1 / math.log(2)) + rounder, rounder + limits.minexp)
    n = shifted - rounder
    rest = x - n * _LN2_HIGH - n * _LN2_LOW
    terms = 8 if limits.bits == 32 else 14
    twice_exp_rest = polynomial(rest, [2 / math.factorial(k) for k in range(terms)])
    half_power_of_two = from_bits(bits_of(shifted) * (1 << limits.nmant), x)
    return twice_exp_rest * half_power_of_two


@primitive(_widest)
def log(x: Register) -> Register:
    return _unless_abnormal(x, _log_of_normal(x), "log")


@primitive(_widest)
def power(x: Register, exponent: Operand) -> Register:
    return _unless_abnormal(x, exp(_log_of_normal(x) * exponent), "pow", exponent)


def mantissa_and_exponent(x: Register) -> tuple[Register, Register]:
    """For x = m·2ⁿ with m between √½ and √2: m, and n times the weight of the exponent field's lowest bit."""
    root_half = x.convert(math.sqrt(0.5), x.type)
    exponent_bits = (bits_of(x) - bits_of(root_half)) & -(1 << _limits(x).nmant)
    m = from_bits(bits_of(x) - exponent_bits, x)
    return m, x.new(x.type, x.builder.sitofp(exponent_bits.code, x.code.type))


def _log_of_normal(x: Register) -> Register:
    """By log m = 2·atanh((m - 1) / (m + 1))."""
    limits = _limits(x)
    m, scaled_n = mantissa_and_exponent(x)
    ratio = (m - 1) / (m + 1)
    terms = 5 if limits.bits == 32 else 11
    log_m = ratio * polynomial(ratio * ratio, [2 / (2 * k + 1) for k in range(terms)])
    return log_m + scaled_n * (math.log(2) / 2**limits.nmant)


def _unless_abnormal(x: Register, quick: Register, function: str, *arguments: Operand) -> Register:
    """The quick result if every lane is a positive normal number, and otherwise the C library's."""
    result = Variable(quick)
    is_normal = (x >= float(_limits(x).tiny)) & (x < math.inf)
    with either(every(is_normal)) as (normal, abnormal):
        with normal:
            pass
        with abnormal:
            result.value = _elementwise(function, x, *arguments)
    return result.value


def _load(type: Vector, array: Memory, index: Operand, count: Scalar | None) -> Register:
    zero = array.convert(0, type)
    if count is None:
        return zero.new(type, array.builder.load(_address(array, index, type.lanes, zero), align=1))
    result = Variable(zero)
    with either(count >= type.lanes) as (whole, ragged):
        with whole:
            result.value = _load(type, array, index, None)
        with ragged:
            address = _address(array, index, count, zero)
            alignment = cgutils.int32_t(1)
            mask = _first_lanes(zero, count).code
            loaded = _intrinsic("masked.load", zero, zero.code.type, [address, alignment, mask, zero.code])
            result.value = zero.new(type, loaded)
    return result.value


def _reduce(vector: Register, combine: Callable[[Register, Register], Register]) -> Scalar:
    size = vector.type.lanes
    for level in range(1, size.bit_length()):
        partners = [lane ^ (size >> level) for lane in range(size)]
        vector = combine(vector, vector.shuffled(partners))
    return vector.new(vector.type.dtype, vector.builder.extract_element(vector.code, cgutils.int32_t(0)))


def _limits(vector: Register) -> np.finfo:
    return np.finfo(vector.type.dtype.name)


def _integers_like(vector: Register) -> Vector:
    return Vector(types.Integer.from_bitwidth(vector.type.dtype.bitwidth), vector.type.lanes)


def bits_of(vector: Register) -> Register:
    type = _integers_like(vector)
    return vector.new(type, vector.builder.bitcast(vector.code, vector.context.get_value_type(type)))


def from_bits(bits: Register, like: Register) -> Register:
    return like.new(like.type, like.builder.bitcast(bits.code, like.code.type))


def _first_lanes(vector: Register, count: Scalar) -> Register:
    type = _integers_like(vector)
    numbers = ir.Constant(vector.context.get_value_type(type), list(range(type.lanes)))
    return vector.new(type, numbers) < count


def _address(array: Memory, index: Operand, count: Operand, vector: Register) -> ir.Value:
    return array.builder.bitcast(array.pointer(index, count), vector.code.type.as_pointer())


def _elementwise(function: str, x: Register, *others: Operand) -> Register:
    operands = [x.convert(value, x.type).code for value in (x, *others)]
    return x.new(x.type, _intrinsic(function, x, x.code.type, operands))


def _intrinsic(function: str, vector: Register, returns: ir.Type, operands: Sequence[ir.Value]) -> ir.Value:
    """Call the LLVM intrinsic of this name for this vector's type."""
    name = f"llvm.{function}.v{vector.type.lanes}f{vector.type.dtype.bitwidth}"
    if function.startswith("masked"):
        name += ".p0"
    return _call(vector.builder, name, returns, operands)


def _call(builder: ir.IRBuilder, name: str, returns: ir.Type, operands: Sequence[ir.Value]) -> ir.Value:
    signature = ir.FunctionType(returns, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)
