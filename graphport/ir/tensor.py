"""`Tensor` and `op`: what rules are written in.

`op.Conv(x, w, strides=(2, 2))` adds an ONNX node, infers its result and folds it if it can. Inputs are positional and
attributes are keywords. A Python number or list takes the dtype that the schema asks for; a NumPy value keeps its own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import EllipsisType
from typing import Any, Protocol, TypeAlias, overload

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

from graphport.errors import InvalidInput, Unsupported
from graphport.ir import attributes, dims, emitter, values
from graphport.ir.dims import Dim, Shape
from graphport.ir.emitter import Emitter
from graphport.ir.infer import infer
from graphport.ir.signatures import OPSET, Signature, first_opset, signature
from graphport.ir.values import Array

Operand: TypeAlias = "Tensor | ArrayLike"  # what is no tensor becomes a constant
Sizes: TypeAlias = "Tensor | int | np.integer | Array | Sequence[Sizes]"  # the pieces of one int64 vector
Index: TypeAlias = "Sizes | slice | EllipsisType | None"

_END = np.iinfo(np.int64).max


class Tensor:
    """A value in a graph under construction, with NumPy's manners. `==` is identity; `eq` compares elements."""

    __slots__ = ("builder", "value")
    __array_ufunc__ = None  # so that `array * tensor` comes here

    def __init__(self, value: ir.Value, builder: Emitter | None = None) -> None:
        self.value = value
        self.builder = builder

    def __repr__(self) -> str:
        return f"Tensor({self.value.name!r}, {values.describe(self.value)})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tensor) and other.value is self.value

    def __hash__(self) -> int:
        return hash(self.value)

    def __bool__(self) -> bool:
        raise TypeError("a Tensor has no truth value until the graph runs; use `cond` or `where`")

    __iter__ = None  # indexing would otherwise make it an endless iterable

    # What is known while building

    @property
    def name(self) -> str | None:
        return self.value.name

    @property
    def dtype(self) -> np.dtype:
        if self.value.dtype is None:
            raise Unsupported(f"the type of {self.name!r} cannot be inferred")
        return self.value.dtype.numpy()

    @property
    def known_shape(self) -> Shape | None:
        return values.shape_of(self.value)

    @property
    def shape(self) -> Shape:
        """Ints and names. A tensor of unknown rank is refused; ask `known_shape` where that can be avoided."""
        shape = self.known_shape
        if shape is None:
            raise Unsupported(f"the rank of {self.name!r} is unknown; --shape gives the inputs' shapes")
        return shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def const(self) -> Array | None:
        """The contents of a constant. None for a weight, which must stay in the graph to be trained."""
        return values.const(self.value)

    @property
    def known(self) -> Array | None:
        """The contents of a constant or a weight."""
        return values.known(self.value)

    @property
    def items(self) -> Array | None:
        """The elements of a short integer vector or scalar, each an int, a dimension's name or None."""
        return values.items(self.value)

    def assume(self, shape: Iterable[Dim | None] | None) -> Tensor:
        """Record what the caller knows of the shape, beyond what was inferred."""
        if shape is not None and self.value.const_value is None:
            ours = self.known_shape
            theirs = tuple(shape)
            if ours is not None and len(ours) == len(theirs):
                theirs = tuple(map(_preferred, ours, theirs))
            values.set_shape(self.value, dims.both(dims.named(theirs), ours))
        return self

    # Sizes at run time: int64 tensors, which are constants wherever the shape is static

    def dims(self, start: int = 0, end: int | None = None) -> Tensor:
        return op.Shape(self, start=start or None, end=end)

    def dim(self, axis: int) -> Tensor:
        return self.dims()[axis]

    def size(self) -> Tensor:
        return op.Size(self)

    # Shapes and types

    def astype(self, dtype: DTypeLike) -> Tensor:
        target = values.data_type(dtype)
        return self if target == self.value.dtype else op.Cast(self, to=target)

    def reshape(self, *sizes: Sizes) -> Tensor:
        """Sizes are ints, scalars and vectors, in any mix; one may be -1, and 0 means 0."""
        target = vector(*sizes)
        wanted = target.items
        shape = self.known_shape
        if wanted is not None and shape is not None and tuple(wanted) == shape:
            return self
        has_no_zero = target.const is not None and target.const.all()
        return op.Reshape(self, target, allowzero=None if has_no_zero else 1)

    def transpose(self, *perm: int | Sequence[int] | Array) -> Tensor:
        unchanged = list(range(self.rank))
        order = unchanged[::-1]
        if perm:
            order = [int(axis) % self.rank for axis in np.asarray(perm).flat]
        return self if order == unchanged else op.Transpose(self, perm=order)

    def moveaxis(self, source: int, destination: int) -> Tensor:
        order = list(range(self.rank))
        order.insert(destination % self.rank, order.pop(source))
        return self.transpose(order)

    def swapaxes(self, a: int, b: int) -> Tensor:
        order = list(range(self.rank))
        order[a], order[b] = order[b], order[a]
        return self.transpose(order)

    def squeeze(self, *axes: Sizes) -> Tensor:
        return op.Squeeze(self, vector(*axes)) if _has_items(axes) else self

    def unsqueeze(self, *axes: Sizes) -> Tensor:
        return op.Unsqueeze(self, vector(*axes)) if _has_items(axes) else self

    def expand(self, *sizes: Sizes) -> Tensor:
        """Broadcast against a shape, given as for `reshape`."""
        target = vector(*sizes)
        wanted = target.items
        shape = self.known_shape
        if wanted is not None and shape is not None and dims.broadcast(shape, dims.named(wanted)) == shape:
            return self
        return op.Expand(self, target)

    def __getitem__(self, index: Index | tuple[Index, ...]) -> Tensor:
        """Ints, scalar tensors, slices of either, None and one Ellipsis; or one index array, as in `take`."""
        entries = self._without_ellipsis(list(index) if isinstance(index, tuple) else [index])
        by_axis = list(enumerate(entry for entry in entries if entry is not None))
        picks = {axis: _as_index(entry) for axis, entry in by_axis if not isinstance(entry, slice)}
        if sum(bool(pick.known_shape) for pick in picks.values()) > 1:
            raise InvalidInput("a Tensor takes only one index array at a time; op.GatherND pairs several")
        result = sliced(self, {axis: entry for axis, entry in by_axis if isinstance(entry, slice)})
        for axis in reversed(picks):
            result = op.Gather(result, picks[axis], axis=axis)
        return result.unsqueeze(_new_axes(entries))

    def _without_ellipsis(self, entries: list[Index]) -> list[Index]:
        for position, entry in enumerate(entries):
            if entry is ...:
                indexed_axes = sum(other is not None for other in entries) - 1
                whole_axes = [slice(None)] * (self.rank - indexed_axes)
                return [*entries[:position], *whole_axes, *entries[position + 1 :]]
        return entries

    # Reductions: `axes` is None for all, or an int, a sequence or a tensor; an empty one reduces nothing

    def reduce(self, op_type: str, axes: Sizes | None = None, keepdims: bool = False) -> Tensor:
        if axes is None:
            return emit(op_type, self, keepdims=keepdims)
        chosen = vector(axes)
        if chosen.const is not None and chosen.const.size > 0:
            return emit(op_type, self, chosen, keepdims=keepdims)
        if chosen.const is not None and op_type in _IDENTITY_ON_ONE:
            return self
        return emit(op_type, self, chosen, keepdims=keepdims, noop_with_empty_axes=1)

    sum = functools.partialmethod(reduce, "ReduceSum")
    mean = functools.partialmethod(reduce, "ReduceMean")
    max = functools.partialmethod(reduce, "ReduceMax")
    min = functools.partialmethod(reduce, "ReduceMin")
    prod = functools.partialmethod(reduce, "ReduceProd")

    def sum_like(self, other: Tensor) -> Tensor:
        """Undo broadcasting: sum this tensor down to the shape of `other`."""
        result = self.sum(range(self.rank - other.rank))
        differing = {axis: b for axis, (a, b) in enumerate(zip(result.shape, other.shape)) if a != b}
        result = result.sum([axis for axis, dim in differing.items() if dim == 1], keepdims=True)
        undecided = [axis for axis, dim in differing.items() if isinstance(dim, str)]
        if undecided:
            axes = op.Compress(constant(undecided, np.int64), other.dims()[undecided].eq(1), axis=0)
            result = result.sum(axes, keepdims=True)
        # Where `result` keeps a name that `other` knows as a size, they are equal, but only for this use of it.
        return result if result.shape == other.shape else op.Reshape(result, other.dims(), allowzero=1)

    # Arithmetic. As in ONNX, `/` on integers truncates and `%` takes the divisor's sign.

    def eq(self, other: Operand) -> Tensor:
        return op.Equal(self, other)

    def __neg__(self) -> Tensor:
        return op.Neg(self)

    def __abs__(self) -> Tensor:
        return op.Abs(self)

    def __invert__(self) -> Tensor:
        return op.Not(self) if self.dtype == np.bool_ else op.BitwiseNot(self)

    def __pow__(self, other: Operand) -> Tensor:
        return op.Pow(self, other if isinstance(other, Tensor) else constant(other, self.dtype))

    def __rpow__(self, other: Operand) -> Tensor:
        return op.Pow(constant(other, self.dtype), self)

    @staticmethod
    def _binary(op_type: str, reflected: bool = False) -> Callable[[Tensor, Operand], Tensor]:
        def method(self: Tensor, other: Operand) -> Tensor:
            bitwise = op_type in ("And", "Or", "Xor") and self.dtype != np.bool_
            other = other if isinstance(other, Tensor) else constant(other, self.dtype)
            operands = (other, self) if reflected else (self, other)
            return emit(f"Bitwise{op_type}" if bitwise else op_type, *operands)

        return method

    __add__ = _binary("Add")
    __radd__ = _binary("Add", reflected=True)
    __sub__ = _binary("Sub")
    __rsub__ = _binary("Sub", reflected=True)
    __mul__ = _binary("Mul")
    __rmul__ = _binary("Mul", reflected=True)
    __truediv__ = _binary("Div")
    __rtruediv__ = _binary("Div", reflected=True)
    __mod__ = _binary("Mod")
    __rmod__ = _binary("Mod", reflected=True)
    __matmul__ = _binary("MatMul")
    __rmatmul__ = _binary("MatMul", reflected=True)
    __and__ = _binary("And")
    __rand__ = _binary("And", reflected=True)
    __or__ = _binary("Or")
    __ror__ = _binary("Or", reflected=True)
    __xor__ = _binary("Xor")
    __rxor__ = _binary("Xor", reflected=True)
    __lt__ = _binary("Less")
    __le__ = _binary("LessOrEqual")
    __gt__ = _binary("Greater")
    __ge__ = _binary("GreaterOrEqual")


_INDEX_TYPES = {ir.DataType.INT32, ir.DataType.INT64}
_IDENTITY_ON_ONE = ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd")


def constant(value: object, dtype: DTypeLike | None = None) -> Tensor:
    """A constant. Without a dtype, Python floats are float32 and Python ints int64."""
    array = np.asarray(value)
    if dtype is None and array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic):
        dtype = np.float32
    if dtype is not None and np.dtype(dtype).kind not in "OSU":
        if array.dtype.kind == "f" and np.dtype(dtype).kind in "iu" and (array != np.trunc(array)).any():
            raise InvalidInput(f"{value} is not a whole number, as {np.dtype(dtype)} needs")
        with np.errstate(over="ignore"):
            array = array.astype(dtype, copy=False)
    elif dtype is not None or array.dtype.kind in "SU":
        array = np.array(value, object)
    return Tensor(values.holding(values.stored(array)))


def as_dtype(x: object, dtype: DTypeLike) -> Tensor:
    """A tensor cast to `dtype`, or anything else as a constant of it."""
    return x.astype(dtype) if isinstance(x, Tensor) else constant(x, dtype)


def vector(*parts: Sizes) -> Tensor:
    """One int64 vector from ints, scalars, vectors and sequences of them."""
    pieces: list[Tensor | Array] = []
    for part in _flattened(parts):
        if isinstance(part, Tensor) and part.const is None:
            part = part.astype(np.int64)
            pieces.append(part if part.known_shape is not None and part.rank == 1 else op.Reshape(part, [-1]))
            continue
        numbers = np.asarray(part.const if isinstance(part, Tensor) else part).ravel().astype(np.int64)
        if pieces and isinstance(pieces[-1], np.ndarray):
            pieces[-1] = np.concatenate([pieces[-1], numbers])
        elif numbers.size:
            pieces.append(numbers)
    if len(pieces) > 1:
        return op.Concat(*pieces, axis=0)
    return as_dtype(pieces[0] if pieces else [], np.int64)


def builder_of(operands: Iterable[object]) -> Emitter:
    """The builder of the first operand that has one, or else the active builder."""
    for operand in operands:
        if isinstance(operand, Tensor) and operand.builder:
            return operand.builder
    active = emitter.active()
    if active is None:
        raise InvalidInput("these tensors belong to no GraphBuilder")
    return active


def emit(op_type: str, *inputs: object, outputs: int | None = None, **given: object) -> Any:
    """Add a standard op. Returns a tensor, or a tuple if it has several or `outputs` gives their number."""
    builder = builder_of(inputs)
    found = signature(op_type, builder.opset) or _newer(op_type, builder)
    while inputs and inputs[-1] is None:
        inputs = inputs[:-1]
    with builder:
        operands = [None if x is None else x.value for x in _typed(found, inputs)]
    encoded = {
        name: attributes.encode(name, value, found.attributes.get(name))
        for name, value in given.items()
        if value is not None
    }
    results = infer(op_type, operands, encoded, outputs or found.required_outputs, builder.opset)
    if any(result.const_value is None for result in results):
        builder.add("", op_type, operands, encoded, results)
    tensors = tuple(Tensor(result, builder) for result in results)
    return tensors if outputs is not None or len(tensors) > 1 else tensors[0]


class OpNamespace:
    """Makes `namespace.Name(...)` mean `add_op("Name", ...)`."""

    def __init__(self, add_op: Callable[..., Any]) -> None:
        self._add_op = add_op

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return functools.partial(self._add_op, op_type)


class _Op(Protocol):
    @overload
    def __call__(self, *inputs: object, outputs: int, **attributes: object) -> tuple[Tensor, ...]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, *inputs: object, **attributes: object) -> Tensor: ...


class _StandardOps(Protocol):
    # These always have several results.
    DynamicQuantizeLinear: Callable[..., tuple[Tensor, Tensor, Tensor]]
    StringSplit: Callable[..., tuple[Tensor, Tensor]]
    TopK: Callable[..., tuple[Tensor, Tensor]]

    def __getattr__(self, op_type: str) -> _Op: ...


op: _StandardOps = OpNamespace(emit)


def _newer(op_type: str, builder: Emitter) -> Signature:
    """Move the model up to the opset that introduces an op."""
    opset = first_opset(op_type)
    if opset is None or builder.opset < OPSET:
        raise AttributeError(f"ONNX has no op {op_type} at opset {builder.opset}")
    builder.model.opset_imports[""] = opset
    return signature(op_type, opset)  # type: ignore[return-value]


def _typed(found: Signature, inputs: Sequence[object]) -> list[Tensor | None]:
    """Turn every input into a tensor of a type that the schema admits."""
    variables = [found.input_variable(index) for index in range(len(inputs))]
    given = [constant(x) if isinstance(x, np.ndarray | np.generic) else x for x in inputs]
    bound = {}
    for variable, x in zip(variables, given):
        if isinstance(x, Tensor) and x.value.dtype is not None:
            bound[variable] = x.dtype

    def typed(x: object, variable: str) -> Tensor:
        allowed = found.allowed[variable]
        is_index = ir.DataType.INT64 in allowed and allowed <= _INDEX_TYPES and variable not in found.outputs
        if is_index:
            is_shared = variables.count(variable) > 1  # indices of one variable must agree, so all become int64
            if isinstance(x, Tensor) and x.value.dtype in allowed and not is_shared:
                return x
            return as_dtype(x, np.int64)
        if isinstance(x, Tensor):
            return x
        if found.schema.name == "Loop":  # whose states share a variable, but not a type
            return constant(x)
        only = next(iter(allowed)).numpy() if len(allowed) == 1 else None
        return constant(x, bound.get(variable, only))

    return [None if x is None else typed(x, variable) for x, variable in zip(given, variables)]


def _preferred(inferred: Dim, assumed: Dim | None) -> Dim:
    """A name that users know is not given up for another name."""
    if assumed is None or (isinstance(assumed, str) and not dims.is_generated(inferred)):
        return inferred
    return assumed


def _flattened(parts: Iterable[Sizes]) -> Iterable[Sizes]:
    for part in parts:
        if isinstance(part, list | tuple | range):
            yield from _flattened(part)
        else:
            yield part


def _has_items(parts: Iterable[Sizes]) -> bool:
    return any(True for _ in _flattened(parts))


def _as_index(entry: Index) -> Tensor:
    index = entry if isinstance(entry, Tensor) else constant(entry)
    if index.value.dtype == ir.DataType.BOOL:
        raise InvalidInput("a Tensor takes no mask as an index; op.Compress does")
    return index if isinstance(entry, Tensor | np.ndarray) else constant(entry, np.int64)


def _new_axes(entries: Sequence[Index]) -> list[int]:
    """Where in the result each None stands."""
    if not any(entry is None for entry in entries):
        return []
    is_new: list[bool] = []
    for entry in entries:
        if entry is None or isinstance(entry, slice):
            is_new.append(entry is None)
        else:
            is_new += [False for _ in _as_index(entry).known_shape or ()]
    return np.flatnonzero(is_new).tolist()


def sliced(x: Tensor, slices: Mapping[int, slice]) -> Tensor:
    """Slice each of these axes exactly as Python would. Bounds and steps are ints, scalar tensors or None."""
    with builder_of([x]):
        cuts = [(axis, *_bounds(x, axis, part)) for axis, part in slices.items() if part != slice(None)]
    if not cuts:
        return x
    axes, starts, ends, steps = zip(*cuts)
    is_contiguous = set(steps) == {1}
    return op.Slice(x, vector(starts), vector(ends), axes, None if is_contiguous else vector(steps))


def _bounds(x: Tensor, axis: int, part: slice) -> tuple[Sizes, Sizes, Sizes]:
    """ONNX's start, end and step for Python's."""
    start = part.start
    step = 1 if part.step is None else part.step
    if not isinstance(step, Tensor) and step > 0:
        end = _END if part.stop is None else part.stop
        return 0 if start is None else start, end, step
    is_forward = as_dtype(step, np.int64) > 0
    if part.stop is None:
        end = op.Where(is_forward, _END, -_END)
    else:  # going backward, onnxruntime takes the largest ints to mean "to the front"
        end = op.Min(as_dtype(part.stop, np.int64), 2**31 - 2)
    if start is None:
        return op.Where(is_forward, 0, -1), end, step
    if isinstance(start, int) and start >= 0:
        return start, end, step
    # Going backward from before the first element gives nothing; ONNX would give that element.
    starts_before = as_dtype(start, np.int64) < -x.dim(axis)
    return start, op.Where(~is_forward & starts_before, 0, end), step
