"""The two ways to write native code here.

`@compiled` is Numba with this package's settings. `@primitive` is for code that must be unrolled or use vector
instructions: its body runs in Python at compile time, on `Value`s whose operators emit LLVM instructions. So a Python
loop in a primitive unrolls, a list of values is a set of registers, and Numba has no types to infer, which is what
makes compiling slow. Compiled functions and other primitives call a primitive like any function.
"""

import hashlib
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.codegen import get_host_cpu_features
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

_features = (get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES).split(",")
VECTOR_BYTES = 64 if "+avx512f" in _features else 32 if "+avx" in _features else 16
VECTOR_REGISTERS = 32 if {"+avx512f", "+neon"} & set(_features) else 16

# Numba notices a change to a function's own file, but not to these, whose code it builds into other files' functions.
_SHARED_SOURCES = ("compiler.py", "vector.py", "forking.py", "functions.py", "rows.py", "matmul.py")


def compiled(function: Callable[..., Any]) -> Any:
    """Compile on first use, to code that releases the GIL and is cached on disk. It cannot allocate arrays."""
    dispatcher = numba.njit(function, nogil=True, error_model="numpy", no_cfunc_wrapper=True, _nrt=False)
    with suppress(RuntimeError):  # neither the package's folder nor the user's cache is writable
        dispatcher._cache = _Cache(function)
    # Numba would compile a callee anew for each constant that it is passed.
    resolve = dispatcher.get_call_template
    dispatcher.get_call_template = lambda arguments, keywords: resolve(tuple(map(types.unliteral, arguments)), keywords)
    return dispatcher


class _Cache(FunctionCache):
    def _index_key(self, signature: Any, codegen: Any) -> tuple[Any, ...]:
        return *super()._index_key(signature, codegen), _shared_digest(), bool(numba.config.BOUNDSCHECK)


@cache
def _shared_digest() -> str:
    return hashlib.sha256(b"".join(Path(__file__).with_name(name).read_bytes() for name in _SHARED_SOURCES)).hexdigest()


class Vector(types.Type):
    """The Numba type of a vector register full of floats, or of the booleans that come from comparing two."""

    def __init__(self, dtype: types.Type, lanes: int | None = None) -> None:
        self.dtype = dtype
        self.lanes = lanes or VECTOR_BYTES * 8 // dtype.bitwidth
        super().__init__(f"Vector({dtype}, {self.lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.lanes))


_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div"}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_LOGIC = {"and": "and_", "or": "or_"}


class Value:
    """A number, vector, array or tuple in the code being emitted. Python numbers mix with it as constants."""

    def __init__(self, context: Any, builder: ir.IRBuilder, type: types.Type, code: ir.Value) -> None:
        self.context = context
        self.builder = builder
        self.type = type
        self.code = code

    def new(self, type: types.Type, code: ir.Value) -> Any:
        return Value(self.context, self.builder, type, code)

    def convert(self, value: Any, type: types.Type) -> Any:
        """A value or Python number as the given type. A number fills every lane of a vector."""
        llvm_type = self.context.get_value_type(type)
        if not isinstance(value, Value):
            return self.new(type, ir.Constant(llvm_type, [value] * type.lanes if isinstance(type, Vector) else value))
        if isinstance(type, Vector) and not isinstance(value.type, Vector):
            scalar = self.convert(value, type.dtype).code
            first = self.builder.insert_element(ir.Constant(llvm_type, None), scalar, cgutils.int32_t(0))
            return self.new(type, first).shuffled([0] * type.lanes)
        return self.new(type, self.context.cast(self.builder, value.code, value.type, type))

    def shuffled(self, lanes: list[int], other: Any = None) -> Any:
        """These lanes of this vector and the other, laid end to end."""
        order = ir.Constant(ir.VectorType(cgutils.int32_t, len(lanes)), lanes)
        return self.new(self.type, self.builder.shuffle_vector(self.code, (other or self).code, order))

    def pointer(self, index: Any, count: Any = 1) -> ir.Value:
        """The address of `count` elements of a 1-D array, which are checked when NUMBA_BOUNDSCHECK is set."""
        array = self.context.make_array(self.type)(self.context, self.builder, self.code)
        index = self.convert(index, types.intp)
        if self.context.enable_boundscheck:
            with when((self.convert(count, types.intp) > 0) & ((index < 0) | (index + count > self.size))):
                self.context.call_conv.return_user_exc(self.builder, IndexError, ("index is out of bounds",))
        return self.builder.gep(array.data, [index.code])

    @property
    def size(self) -> Any:
        return self.new(types.intp, self.context.make_array(self.type)(self.context, self.builder, self.code).nitems)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.builder.store(self.convert(value, self.type.dtype).code, self.pointer(index))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(self.type, types.BaseTuple):
            return self.new(self.type[index], self.builder.extract_value(self.code, index))
        return self.new(self.type.dtype, self.builder.load(self.pointer(index)))

    def __neg__(self) -> Any:
        return self.operate("mul", self, -1)

    def __floordiv__(self, other: Any) -> Any:
        """Of integers that are not negative."""
        return self.operate("udiv", self, other)

    def operate(self, name: str, left: Any, right: Any) -> Any:
        type = right.type if isinstance(getattr(right, "type", None), Vector) else self.type
        a = self.convert(left, type).code
        b = self.convert(right, type).code
        real = isinstance(getattr(type, "dtype", type), types.Float)
        if name in _COMPARISONS:
            compare_reals = self.builder.fcmp_unordered if name == "ne" else self.builder.fcmp_ordered
            compare = compare_reals if real else self.builder.icmp_signed
            return self.new(_truth(type), compare(_COMPARISONS[name], a, b))
        if real:  # a product and a sum may fuse, but nothing is reordered, and NaN and infinity are respected
            return self.new(type, getattr(self.builder, "f" + _ARITHMETIC[name])(a, b, flags=["contract"]))
        return self.new(type, getattr(self.builder, _LOGIC.get(name, name))(a, b))


class Variable:
    """A value that changes in emitted loops and branches."""

    def __init__(self, initial: Any) -> None:
        self._initial = initial
        self._slot = cgutils.alloca_once_value(initial.builder, initial.code)

    @property
    def value(self) -> Any:
        return self._initial.new(self._initial.type, self._initial.builder.load(self._slot))

    @value.setter
    def value(self, value: Any) -> None:
        self._initial.builder.store(self._initial.convert(value, self._initial.type).code, self._slot)


def when(condition: Any) -> AbstractContextManager[Any]:
    """An emitted `if`."""
    return condition.builder.if_then(condition.code)


def either(condition: Any) -> AbstractContextManager[Any]:
    """An emitted `if` and `else`, as a pair of context managers. The first is taken to be the usual one."""
    return condition.builder.if_else(condition.code, likely=True)


@contextmanager
def loop(stop: Any, step: int = 1) -> Iterator[Any]:
    """An emitted loop over `range(0, stop, step)`. LLVM may not unroll it, which would spill a tile's registers."""
    builder = stop.builder
    with cgutils.for_range_slice(builder, cgutils.intp_t(0), stop.code, cgutils.intp_t(step)) as (index, _):
        yield stop.new(types.intp, index)
        latch = builder.block
    hints = ir.MDValue(builder.module, [], name=str(len(builder.module.metadata)))
    hints.operands = (hints, builder.module.add_metadata(["llvm.loop.unroll.disable"]))
    latch.terminator.metadata["llvm.loop"] = hints


def primitive(returns: Callable[..., types.Type | None] = lambda *_: types.none) -> Callable[..., Any]:
    """Declare a primitive, with a function from its arguments' types to its result's. Arguments go by position."""

    def declare(body: Callable[..., Any]) -> Any:
        _register(body, body, returns, types.VarArg(types.Any))
        return body

    return declare


def _register(name: Any, body: Callable[..., Any], returns: Callable[..., Any], *pattern: Any) -> None:
    class Typing(AbstractTemplate):
        key = name

        def generic(self, arguments: tuple[types.Type, ...], keywords: dict[str, types.Type]) -> Any:
            arguments = tuple(map(types.unliteral, arguments))
            result = None if keywords else returns(*arguments)
            return None if result is None else result(*arguments)

    infer_global(name, types.Function(Typing))

    @lower_builtin(name, *pattern)
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> ir.Value:
        values = [Value(context, builder, *pair) for pair in zip(signature.args, arguments)]
        result = body(*values)
        return context.get_dummy_value() if result is None else values[0].convert(result, signature.return_type).code


def _truth(type: types.Type) -> types.Type:
    return Vector(types.boolean, type.lanes) if isinstance(type, Vector) else types.boolean


def _define_operator(name: str) -> None:
    """Give an operator to `Value`, and to vectors in compiled functions."""
    setattr(Value, f"__{name}__", lambda self, other: self.operate(name, self, other))
    setattr(Value, f"__r{name}__", lambda self, other: self.operate(name, other, self))

    def returns(*operands: types.Type) -> types.Type | None:
        vector = next((type for type in operands if isinstance(type, Vector)), None)
        return _truth(vector) if vector is not None and name in _COMPARISONS else vector

    for spelling in [name] if name in _COMPARISONS else [name, f"i{name}"]:
        for pattern in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
            _register(getattr(operator, f"__{spelling}__"), getattr(operator, f"__{name}__"), returns, *pattern)


for _name in *_ARITHMETIC, *_COMPARISONS, *_LOGIC:
    _define_operator(_name)
_register(operator.neg, operator.neg, lambda type: type if isinstance(type, Vector) else None, Vector)
