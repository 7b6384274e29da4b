"""The two ways to write native code here.

`@compiled` is Numba with this package's settings. `@primitive` is for code that must be unrolled or use vector
instructions: its body runs in Python at compile time, on `Value`s whose operators emit LLVM instructions. So a Python
loop in a primitive unrolls, a list of values is a set of registers, and Numba has no types to infer, which is what
makes compiling slow. Compiled functions and other primitives call a primitive like any function.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.codegen import get_host_cpu_features
from numba.core.datamodel import DataModelManager
from numba.core.typing.templates import AbstractTemplate, Signature, infer_global
from numba.extending import lower_builtin, models, register_model
from numpy.typing import NDArray

from graphport import interrupts
from graphport.runtime.kernels.cache import KernelCache

# What Numba calls has no one signature: a primitive gets arrays and numbers from it, and `Value`s from its own kind.
Native = Callable[..., Any]

# The arrays of a compiled function, which are 1-D and contiguous.
Floats = NDArray[np.floating]
Offsets = NDArray[np.intp]

TypeRule = Callable[..., types.Type | None]  # from the types of a primitive's arguments to that of its result


def _cpu_features() -> set[str]:
    features = numba.config.CPU_FEATURES
    if features is None:
        features = get_host_cpu_features()
    return set(features.split(","))


def _vector_bytes(features: set[str]) -> int:
    if "+avx512f" in features:
        return 64
    return 32 if "+avx" in features else 16


_features = _cpu_features()
VECTOR_BYTES = _vector_bytes(_features)
HAS_X86_FMA = "+fma" in _features
VECTOR_REGISTERS = 32 if _features & {"+avx512f", "+neon"} else 16


def compiled(function: Native, written_in: Native | None = None) -> Native:
    """Compile on first use, to code that releases the GIL and is cached on disk. It cannot allocate arrays.

    A closure is known by its `__qualname__` alone, and is outdated by a change to the file that it is `written_in`.
    """
    dispatcher = numba.njit(function, nogil=True, error_model="numpy", no_cfunc_wrapper=True, _nrt=False)
    with suppress(RuntimeError, OSError):  # neither the package's folder nor the user's cache is writable
        dispatcher._cache = KernelCache(function, Path((written_in or function).__code__.co_filename))

    # Numba would compile a callee anew for each constant that it is passed.
    resolve = dispatcher.get_call_template
    dispatcher.get_call_template = lambda arguments, keywords: resolve(_unliteral(arguments), keywords)

    # LLVM calls back into Python, where the exception of a signal would be lost.
    compile = dispatcher.compile
    dispatcher.compile = lambda signature: interrupts.in_background(lambda: compile(signature))
    return dispatcher


def _unliteral(arguments: Sequence[types.Type]) -> tuple[types.Type, ...]:
    return tuple(map(types.unliteral, arguments))


class Vector(types.Type):
    """The Numba type of a vector register full of floats, or of the booleans that come from comparing two."""

    def __init__(self, dtype: types.Type, lanes: int | None = None) -> None:
        self.dtype = dtype
        self.lanes = lanes or VECTOR_BYTES * 8 // dtype.bitwidth
        super().__init__(f"Vector({dtype}, {self.lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


# Python's operators, and what LLVM's builder calls them.
_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div"}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_LOGIC = {"and": "and_", "or": "or_"}


def _operator(name: str) -> Callable[[Value, Operand], Value]:
    return lambda self, other: self.operate(name, self, other)


def _reflected(name: str) -> Callable[[Value, Operand], Value]:
    return lambda self, other: self.operate(name, other, self)


class Value:
    """A number, vector, array or tuple in the code being emitted. Python numbers mix with it as constants."""

    def __init__(self, context: BaseContext, builder: ir.IRBuilder, type: types.Type, code: ir.Value) -> None:
        self.context = context
        self.builder = builder
        self.type = type
        self.code = code

    def new(self, type: types.Type, code: ir.Value) -> Value:
        return Value(self.context, self.builder, type, code)

    def convert(self, value: Operand, type: types.Type) -> Value:
        """A value or Python number as the given type. A number fills every lane of a vector."""
        llvm_type = self.context.get_value_type(type)
        if not isinstance(value, Value):
            constant = [value] * type.lanes if isinstance(type, Vector) else value
            return self.new(type, ir.Constant(llvm_type, constant))
        if isinstance(type, Vector) and not isinstance(value.type, Vector):
            scalar = self.convert(value, type.dtype).code
            in_first_lane = self.builder.insert_element(ir.Constant(llvm_type, None), scalar, cgutils.int32_t(0))
            return self.new(type, in_first_lane).shuffled([0] * type.lanes)
        return self.new(type, self.context.cast(self.builder, value.code, value.type, type))

    def shuffled(self, lanes: list[int], other: Register | None = None) -> Register:
        """These lanes of this vector and the other, laid end to end."""
        second = self if other is None else other
        order = ir.Constant(ir.VectorType(cgutils.int32_t, len(lanes)), lanes)
        return self.new(self.type, self.builder.shuffle_vector(self.code, second.code, order))

    def pointer(self, index: Operand, count: Operand = 1) -> ir.Value:
        """The address of `count` elements of a 1-D array, which are checked when NUMBA_BOUNDSCHECK is set."""
        start = self.convert(index, types.intp)
        if self.context.enable_boundscheck:
            length = self.convert(count, types.intp)
            with when((length > 0) & ((start < 0) | (start + length > self.size))):
                self.context.call_conv.return_user_exc(self.builder, IndexError, ("index is out of bounds",))
        return self.builder.gep(self._fields().data, [start.code])

    def at(self, pointer: ir.Value, count: Operand) -> Memory:
        """An array of this one's type, with `count` elements from an address on."""
        length = self.convert(count, types.intp).code
        fields = self._fields()
        fields.data = pointer
        fields.nitems = length
        fields.shape = cgutils.pack_array(self.builder, [length])
        return self.new(self.type, fields._getvalue())

    @property
    def size(self) -> Scalar:
        return self.new(types.intp, self._fields().nitems)

    def _fields(self) -> cgutils.Structure:
        return self.context.make_array(self.type)(self.context, self.builder, self.code)

    def members(self) -> list[Value]:
        """Those of a tuple."""
        return [self.new(type, self.builder.extract_value(self.code, i)) for i, type in enumerate(self.type)]

    def __getitem__(self, index: Operand) -> Scalar:
        return self.new(self.type.dtype, self.builder.load(self.pointer(index)))

    def __setitem__(self, index: Operand, value: Operand) -> None:
        self.builder.store(self.convert(value, self.type.dtype).code, self.pointer(index))

    def operate(self, name: str, left: Operand, right: Operand) -> Value:
        """The result has this value's type, unless only the other operand is a vector."""
        type = self.type
        if isinstance(right, Value) and isinstance(right.type, Vector):
            type = right.type
        a = self.convert(left, type).code
        b = self.convert(right, type).code
        element = type.dtype if isinstance(type, Vector) else type
        is_real = isinstance(element, types.Float)
        if name in _COMPARISONS:
            return self.new(_truth(type), self._comparison(name, is_real)(_COMPARISONS[name], a, b))
        if is_real:  # a product and a sum may fuse, but nothing is reordered, and NaN and infinity are respected
            instruction = getattr(self.builder, "f" + _ARITHMETIC[name])
            return self.new(type, instruction(a, b, flags=["contract"]))
        instruction = getattr(self.builder, _LOGIC.get(name, name))
        return self.new(type, instruction(a, b))

    def _comparison(self, name: str, is_real: bool) -> Callable[[str, ir.Value, ir.Value], ir.Value]:
        if not is_real:
            return self.builder.icmp_signed
        return self.builder.fcmp_unordered if name == "ne" else self.builder.fcmp_ordered  # NaN differs from all

    def __neg__(self) -> Value:
        return self * -1

    __add__ = _operator("add")
    __sub__ = _operator("sub")
    __mul__ = _operator("mul")
    __truediv__ = _operator("truediv")
    __floordiv__ = _operator("udiv")  # of integers that are not negative
    __and__ = _operator("and")
    __or__ = _operator("or")
    __radd__ = _reflected("add")
    __rsub__ = _reflected("sub")
    __rmul__ = _reflected("mul")
    __rtruediv__ = _reflected("truediv")
    __rfloordiv__ = _reflected("udiv")
    __rand__ = _reflected("and")
    __ror__ = _reflected("or")
    __lt__ = _operator("lt")
    __le__ = _operator("le")
    __gt__ = _operator("gt")
    __ge__ = _operator("ge")
    __eq__ = _operator("eq")  # type: ignore[assignment]
    __ne__ = _operator("ne")  # type: ignore[assignment]


# What a `Value` stands for, in the signatures of primitives.
Scalar = Value  # a number or a truth
Register = Value  # a vector of them
Memory = Value  # a 1-D array: a pointer and a size
Operand = Value | float


class Variable:
    """A value that changes in emitted loops and branches."""

    def __init__(self, initial: Value) -> None:
        self._initial = initial
        self._slot = cgutils.alloca_once_value(initial.builder, initial.code)

    @property
    def value(self) -> Value:
        return self._initial.new(self._initial.type, self._initial.builder.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        self._initial.builder.store(self._initial.convert(value, self._initial.type).code, self._slot)


Branch = AbstractContextManager[object]


def when(condition: Scalar) -> Branch:
    """An emitted `if`."""
    return condition.builder.if_then(condition.code)


def either(condition: Scalar) -> AbstractContextManager[tuple[Branch, Branch]]:
    """An emitted `if` and `else`. The first is taken to be the usual one."""
    return condition.builder.if_else(condition.code, likely=True)


@contextmanager
def loop(stop: Scalar, step: int = 1) -> Iterator[Scalar]:
    """An emitted loop over `range(0, stop, step)`. LLVM may not unroll it, which would spill a tile's registers."""
    builder = stop.builder
    with cgutils.for_range_slice(builder, cgutils.intp_t(0), stop.code, cgutils.intp_t(step)) as (index, _):
        yield stop.new(types.intp, index)
        latch = builder.block
    hints = ir.MDValue(builder.module, [], name=str(len(builder.module.metadata)))
    hints.operands = (hints, builder.module.add_metadata(["llvm.loop.unroll.disable"]))
    latch.terminator.metadata["llvm.loop"] = hints


def like_first(first: types.Type, *others: types.Type) -> types.Type:
    return first


def primitive(returns: TypeRule = lambda *_: types.none) -> Callable[[Native], Native]:
    """Declare a primitive, with the rule for its result's type. Arguments go by position."""

    def declare(body: Native) -> Native:
        _register(body, body, returns, types.VarArg(types.Any))
        return body

    return declare


def _register(function: Native, body: Native, returns: TypeRule, *pattern: object) -> None:
    """Teach Numba the type of a call to `function` whose arguments match the pattern, and to emit `body` for it."""

    class Typing(AbstractTemplate):
        key = function

        def generic(self, arguments: Sequence[types.Type], keywords: dict[str, types.Type]) -> Signature | None:
            if keywords:
                return None
            arguments = _unliteral(arguments)
            result = returns(*arguments)
            return None if result is None else result(*arguments)

    infer_global(function, types.Function(Typing))

    @lower_builtin(function, *pattern)
    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, codes: list[ir.Value]) -> ir.Value:
        arguments = [Value(context, builder, type, code) for type, code in zip(signature.args, codes)]
        result = body(*arguments)
        if result is None:
            return context.get_dummy_value()
        return arguments[0].convert(result, signature.return_type).code


def _truth(type: types.Type) -> types.Type:
    return Vector(types.boolean, type.lanes) if isinstance(type, Vector) else types.boolean


def _first_vector(*operands: types.Type) -> Vector | None:
    return next((type for type in operands if isinstance(type, Vector)), None)


def _vector_truth(*operands: types.Type) -> Vector | None:
    vector = _first_vector(*operands)
    return None if vector is None else _truth(vector)


def _register_vector_operators() -> None:
    """Give `Value`'s operators to vectors in compiled functions."""

    def register(spelling: str, name: str, returns: TypeRule) -> None:
        for pattern in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
            _register(getattr(operator, f"__{spelling}__"), getattr(operator, f"__{name}__"), returns, *pattern)

    for name in *_ARITHMETIC, *_LOGIC:
        register(name, name, _first_vector)
        register(f"i{name}", name, _first_vector)
    for name in _COMPARISONS:
        register(name, name, _vector_truth)
    _register(operator.neg, operator.neg, _first_vector, Vector)


_register_vector_operators()
