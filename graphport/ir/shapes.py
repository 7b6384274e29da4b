"""Shape rules for what ONNX's own inference leaves unknown: names, and shapes given by partly known vectors."""

from __future__ import annotations

import string
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphport.ir import dims, values
from graphport.ir.dims import Dim, Shape
from graphport.ir.rules import RuleTable, op_set

Guess = Sequence[Dim | None] | None
_Input = ir.Value | None

RULES = RuleTable()

_END = 2**31 - 1  # a slice's bound from here on means "to the end"

BROADCASTING = op_set(
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min "
    "Mod Mul Or Pow StringConcat Sub Sum Where Xor"
)
ELEMENTWISE = BROADCASTING | op_set(
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Clip Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid "
    "HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not PRelu Reciprocal Relu Round Selu Shrink Sigmoid Sign "
    "Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu"
)
# Each element of their results is one of their first input's.
COPYING = op_set(
    "Compress DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Reshape ReverseSequence Slice "
    "SpaceToDepth Split Squeeze Tile Transpose Unsqueeze"
)
PRODUCTS = op_set("Conv ConvTranspose Gemm MatMul")
REDUCTIONS = frozenset(
    f"Reduce{kind}" for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
)


def _items(value: _Input) -> list[Any] | None:
    found = None if value is None else values.items(value)
    return None if found is None else found.ravel().tolist()


def _ints(value: _Input) -> list[int] | None:
    found = _items(value)
    return found if dims.is_static(found) else None


def _unknown(rank: int) -> list[Dim | None]:
    return [None] * rank


def _all_shapes(inputs: Sequence[ir.Value]) -> list[Shape] | None:
    """The inputs' shapes, if every rank is known."""
    shapes = [shape for shape in map(values.shape_of, inputs) if shape is not None]
    return shapes if len(shapes) == len(inputs) else None


def _with_dim(shape: Shape, axis: int, dim: Dim | None) -> Guess:
    result: list[Dim | None] = list(shape)
    result[axis % len(shape)] = dim
    return result


@RULES.on(*BROADCASTING)
def _broadcast(*inputs: ir.Value, **_: object) -> Guess:
    shapes = _all_shapes(inputs)
    return None if shapes is None else dims.broadcast(*shapes)


@RULES.on("GroupNormalization", "MeanVarianceNormalization")
def _like_input(x: ir.Value, *_: _Input, **__: object) -> Guess:
    return values.shape_of(x)


@RULES.on("MatMul")
def _matmul(a: ir.Value, b: ir.Value) -> Guess:
    left = values.shape_of(a) or ()
    right = values.shape_of(b) or ()
    if len(left) < 2 or len(right) < 2:
        return None
    batch = dims.broadcast(left[:-2], right[:-2])
    return [*batch, left[-2], right[-1]]


@RULES.on("Reshape")
def _reshape(x: ir.Value, shape: ir.Value, allowzero: int = 0) -> Guess:
    source = values.shape_of(x)
    target = _items(shape)
    if target is None:
        return None
    if not allowzero:  # a 0 then copies the input's size
        copied = dict(enumerate(source or ()))
        target = [copied.get(axis) if dim == 0 else dim for axis, dim in enumerate(target)]
    given = [dim for dim in target if dim not in (-1, None)]
    remainder = None
    if source is not None and len(given) == len(target) - 1:
        remainder = dims.quotient(source, given)
    return [remainder if dim in (-1, None) else dim for dim in target]


@RULES.on("Flatten")
def _flatten(x: ir.Value, axis: int = 1) -> Guess:
    shape = values.shape_of(x)
    return None if shape is None else [dims.product(shape[:axis]), dims.product(shape[axis:])]


@RULES.on("ConstantOfShape")
def _constant_of_shape(shape: ir.Value, **_: object) -> Guess:
    return _items(shape)


@RULES.on("Expand")
def _expand(x: ir.Value, shape: ir.Value) -> Guess:
    source = values.shape_of(x)
    target = _items(shape)
    return None if source is None or target is None else dims.broadcast(source, dims.named(target))


@RULES.on("Tile")
def _tile(x: ir.Value, repeats: ir.Value) -> Guess:
    shape = values.shape_of(x)
    times = _items(repeats)
    if times is None:
        return None
    if shape is None:
        return _unknown(len(times))
    return [None if count is None else dims.product([dim, count]) for dim, count in zip(shape, times)]


@RULES.on("Range")
def _range(start: ir.Value, limit: ir.Value, delta: ir.Value, **_: object) -> Guess:
    counts_from_zero = _items(start) == [0] and _items(delta) == [1]
    return _items(limit) if counts_from_zero else None


@RULES.on("Slice")
def _slice(x: ir.Value, starts: ir.Value, ends: ir.Value, axes: _Input = None, steps: _Input = None) -> Guess:
    shape = values.shape_of(x)
    first = _items(starts)
    last = _items(ends)
    if shape is None:
        return None
    if first is None or last is None:
        return _unknown(len(shape))
    chosen = range(len(first)) if axes is None else _ints(axes)
    if chosen is None:
        return _unknown(len(shape))
    result: list[Dim | None] = list(shape)
    strides = [1] * len(first) if steps is None else _items(steps)
    for axis, start, end, step in zip(chosen, first, last, strides or []):
        result[axis] = _sliced(shape[axis], start, end, step)
    return result


def _sliced(dim: Dim, start: Dim | None, end: Dim | None, step: Dim | None) -> Dim | None:
    if isinstance(dim, int) and isinstance(start, int) and isinstance(end, int) and isinstance(step, int) and step:
        return len(range(dim)[max(start, -dim) : end : step])
    forwards = (start, step) == (0, 1) and (end == dim or (isinstance(end, int) and end >= _END))
    backwards = (start, step) == (-1, -1) and isinstance(end, int) and end <= -_END
    return dim if forwards or backwards else None


@RULES.on("Pad")
def _pad(x: ir.Value, pads: ir.Value, value: _Input = None, axes: _Input = None, **_: object) -> Guess:
    shape = values.shape_of(x)
    amounts = _items(pads)
    if shape is None:
        return None
    chosen = range(len(shape)) if axes is None else _ints(axes)
    if chosen is None or amounts is None:
        return _unknown(len(shape))
    padded = {axis % len(shape) for i, axis in enumerate(chosen) if amounts[i :: len(chosen)] != [0, 0]}
    return [None if axis in padded else dim for axis, dim in enumerate(shape)]


@RULES.on("Resize")
def _resize(
    x: ir.Value,
    roi: _Input = None,
    scales: _Input = None,
    sizes: _Input = None,
    *,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
    **_: object,
) -> Guess:
    shape = values.shape_of(x)
    wanted = _items(sizes)
    if shape is None:
        return None
    result: list[Dim | None] = list(shape)
    factors = None if scales is None else values.known(scales)
    stretched = keep_aspect_ratio_policy == "stretch"
    for i, axis in enumerate(axes or range(len(shape))):
        if wanted and stretched:
            result[axis] = wanted[i]
            continue
        size = shape[axis]
        if factors is not None and i < factors.size and isinstance(size, int):
            result[axis] = int(np.float32(size) * factors[i]) if np.isfinite(factors[i]) else None
        elif factors is None or factors.size == 0 or factors[i] != 1 or roi is not None:
            result[axis] = None
    return result


@RULES.on("Conv")
def _conv(x: ir.Value, w: ir.Value, *_: _Input, **__: object) -> Guess:
    shape = values.shape_of(x)
    kernel = values.shape_of(w)
    if not shape or not kernel:
        return None
    return [shape[0], kernel[0], *_unknown(len(shape) - 2)]


@RULES.on("ConvTranspose")
def _conv_transpose(x: ir.Value, w: ir.Value, *_: _Input, group: int = 1, **__: object) -> Guess:
    shape = values.shape_of(x)
    kernel = values.shape_of(w)
    if not shape or not kernel:
        return None
    channels = dims.product([kernel[1], group])
    return [shape[0], channels, *_unknown(len(shape) - 2)]


def subscripts_of(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The subscripts of an Einsum's operands and of its result, with letters in place of an ellipsis."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if not arrow:
        counts = Counter(filter(str.isalpha, left))
        result = "..." + "".join(sorted(letter for letter, count in counts.items() if count == 1))
    # How many axes each operand's ellipsis stands for.
    spans = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks)]
    unused = "".join(letter for letter in string.ascii_letters if letter not in equation)
    spare = unused[: max(spans)]
    terms = [term.replace("...", spare[len(spare) - span :]) for term, span in zip(terms, spans)]
    return terms, result.replace("...", spare)


@RULES.on("Einsum")
def _einsum(*inputs: ir.Value, equation: str) -> Guess:
    """ONNX names each axis after the first operand that has it, which is wrong where that one is broadcast."""
    shapes = _all_shapes(inputs)
    if shapes is None:
        return None
    terms, result = subscripts_of(equation, [len(shape) for shape in shapes])
    sizes: dict[str, list[Shape]] = defaultdict(list)  # of each letter, as shapes of one axis
    for term, shape in zip(terms, shapes):
        for letter, dim in zip(term, shape):
            sizes[letter].append((dim,))
    return [dims.broadcast((1,), *sizes[letter])[0] for letter in result]


@RULES.on("SequenceAt")
def _sequence_at(sequence: ir.Value, position: ir.Value) -> Guess:
    """A name of our own stands for a size in which the elements may differ."""
    shape = values.shape_of(sequence)
    if shape is None:
        return None
    return [dims.fresh() if dims.is_generated(dim) else dim for dim in shape]


@RULES.on("TopK")
def _top_k(x: ir.Value, k: ir.Value, axis: int = -1, **_: object) -> Guess:
    shape = values.shape_of(x)
    if not shape:
        return None
    count = _items(k)
    return _with_dim(shape, axis, count[0] if count else None)


@RULES.on("Split")
def _split(x: ir.Value, *_: _Input, axis: int = 0, **__: object) -> Guess:
    shape = values.shape_of(x)
    return _with_dim(shape, axis, None) if shape else shape


@RULES.on("Compress")
def _compress(x: ir.Value, condition: ir.Value, axis: int | None = None) -> Guess:
    return _unknown(1) if axis is None else _split(x, axis=axis)


@RULES.on("Squeeze")
def _squeeze(x: ir.Value, axes: _Input = None) -> Guess:
    return _without_axes(values.shape_of(x), axes)


@RULES.on("Unsqueeze")
def _unsqueeze(x: ir.Value, axes: ir.Value) -> Guess:
    shape = values.shape_of(x)
    added = _items(axes)
    return None if shape is None or added is None else _unknown(len(shape) + len(added))


@RULES.on(*REDUCTIONS)
def _reduce(x: ir.Value, axes: _Input = None, keepdims: int = 1, **_: object) -> Guess:
    shape = values.shape_of(x)
    if not keepdims:
        return _without_axes(shape, axes)
    return None if shape is None else _unknown(len(shape))


def _without_axes(shape: Shape | None, axes: _Input) -> Guess:
    removed = _items(axes)
    return _unknown(len(shape) - len(removed)) if shape is not None and removed else None
