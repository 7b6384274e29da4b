"""Runs any chain of float32 elementwise operations and sums in one pass over memory.

It is an interpreter, so it is compiled once for all models. Each instruction works on a block of elements that stays
in the level-1 cache. An operand that lies in memory as the loop does is read in place, and any other is gathered into
a block. The loop follows the order of its first full-sized input, and the results lie in that order too.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from graphport.runtime.fusion import Program
from graphport.runtime.kernels import functions, memory
from graphport.runtime.kernels.compiler import compiled, loop, primitive, when
from graphport.runtime.kernels.forking import fork, offer
from graphport.runtime.kernels.layout import BYTES_PER_NANOSECOND
from graphport.runtime.kernels.matmul import offsets
from graphport.runtime.kernels.strided import contiguous, inverse, memory_order
from graphport.runtime.kernels.vector import (
    WIDE,
    absolute,
    add_widened,
    exp,
    lanes,
    load,
    load_wide,
    log,
    maximum,
    minimum,
    part,
    power,
    prefetch,
    splat,
    sqrt,
    store,
    total,
    where,
)

BLOCK = 1024  # elements
CACHE_LINE = 16  # elements
_KEPT_LAYOUTS = 8


def _number(truth: Any, like: Any) -> Any:
    return where(truth, like.convert(1, like.type), 0)


# A truth is the number 0 or 1.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: a + b,
    "multiply": lambda a, b: a * b,
    "multiply_add": lambda a, b, c: a * b + c,
    "subtract": lambda a, b: a - b,
    "divide": lambda a, b: a / b,
    "select": lambda a, b, c: where(a != 0, b, c),
    "less": lambda a, b: _number(a < b, a),
    "less_equal": lambda a, b: _number(a <= b, a),
    "equal": lambda a, b: _number(a == b, a),
    "maximum": lambda a, b: where(b != b, b, maximum(a, b)),
    "minimum": lambda a, b: where(b != b, b, minimum(a, b)),
    "absolute": absolute,
    "sqrt": sqrt,
    "exp": exp,
    "log": log,
    "power": power,
    "sigmoid": functions.sigmoid,
    "tanh": functions.tanh,
    "erf": functions.erf,
}
_CODES = {name: code for code, name in enumerate(_OPERATIONS)}
_GATHER = -1
_SUM = -2
_SAME_ROWS = -1  # in place of a table of row offsets, where all are zero
_FIELDS = 6  # of an instruction: its code, the slot that it writes, three operands, and a slot to fetch ahead in
_FLOATS = np.empty(0, np.float32)
_DOUBLES = np.empty(0, np.float64)


class Loop:
    """A program, ready to run on arrays of any shapes and strides."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._constants = [np.array(number, np.float32) for number in program.constants]
        self._layouts: dict[Any, _Layout] = {}

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        arrays = [array if array.dtype == np.float32 else array.astype(np.float32) for array in arrays]
        key = tuple((array.shape, array.strides) for array in arrays)
        arrays += self._constants
        if (layout := self._layouts.get(key)) is None:
            if len(self._layouts) >= _KEPT_LAYOUTS:
                self._layouts = {}
            layout = self._layouts[key] = _Layout(self._program, arrays)
        return layout.run(arrays)


class _Layout:
    """The loop as rows of equal width, and the program's instructions on slots of memory.

    The slots are the inputs, then the results, then blocks of scratch space.
    """

    def __init__(self, program: Program, arrays: Sequence[np.ndarray]) -> None:
        self._results = program.results
        self._shape = shape = np.broadcast_shapes(*(array.shape for array in arrays))
        self._size = math.prod(shape)
        whole = (a for a in arrays if a.shape == shape and all(s or n == 1 for s, n in zip(a.strides, shape)))
        self._order = order = next(map(memory_order, whole), list(range(len(shape))))
        self._back = inverse(order)
        self._result_shapes = [
            tuple(1 if axis in (r.axes or ()) else shape[axis] for axis in order) for r in self._results
        ]
        inner = max((i for i, axis in enumerate(order) if shape[axis] > 1), default=None)
        views = [self._in_order(array) for array in arrays]
        self._copied = [index for index, view in enumerate(views) if not _is_walkable(view, inner)]
        steps = [_dense(v.shape) if i in self._copied else _steps(v) for i, v in enumerate(views)]
        sizes, self._steps = _merged([shape[axis] for axis in order], steps + list(map(_dense, self._result_shapes)))
        self._sizes = sizes
        self._rows = math.prod(sizes[:-1])
        self._width = sizes[-1]
        self._blocks = self._size and -(-self._rows // max(BLOCK // self._width, 1)) * -(-self._width // BLOCK)
        self._assemble(program, len(arrays))
        self._nanoseconds = self._size * (4 / BYTES_PER_NANOSECOND + len(self._code) / _FIELDS / 40)

    def run(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        for index in self._copied:
            arrays[index] = contiguous(self._in_order(arrays[index]))
        shapes = list(zip(self._result_shapes, self._results))
        written = [memory.empty(shape, np.float32) if result.axes is None else None for shape, result in shapes]

        parts = []  # each thread's results, and its scratch space

        def some_blocks(start: int, stop: int) -> tuple[Any, ...]:
            own = [memory.zeros(shape, np.float64) if out is None else out for (shape, _), out in zip(shapes, written)]
            parts.append([*own, memory.workspace(self._scratch * BLOCK, np.float32)])
            *addresses, base = (array.ctypes.data for array in (*arrays, *parts[-1]))
            slots = np.array([*addresses, *range(base, base + 4 * BLOCK * self._scratch, 4 * BLOCK)], np.intp)
            tables = self._code, slots, self._spans, self._moves, self._masks, self._table
            return *tables, self._rows, self._width, start, stop, _FLOATS, _DOUBLES

        fork(_interpret, some_blocks, self._blocks, self._nanoseconds)
        outputs = []
        for result, (out, *others) in zip(self._results, zip(*parts)):
            if result.axes is not None:
                count = math.prod(self._shape[axis] for axis in result.axes) if result.mean else 1
                out = np.asarray(sum(others, out) / count, np.float32)
            out = out.transpose(self._back)
            outputs.append(
                np.asarray(out != 0) if result.truth else out if result.keepdims else out.squeeze(result.axes)
            )
        return outputs

    def _in_order(self, array: np.ndarray) -> np.ndarray:
        return array[(None,) * (len(self._shape) - array.ndim) + (...,)].transpose(self._order)

    def _assemble(self, program: Program, inputs: int) -> None:
        """Give each register a slot, and add the instructions that gather inputs and sum results."""
        dense = _dense(self._sizes)
        spans = [1 + sum((n - 1) * step for n, step in zip(self._sizes, steps)) for steps in self._steps]
        moves = [steps == dense for steps in self._steps]
        masks = [-1] * len(self._steps)
        code = list[tuple[int, ...]]()
        tables = [np.zeros(0, np.intp)]
        slots = dict[int, int]()
        free = list[int]()

        def block(mask: int = -1) -> int:
            spans.append(BLOCK)
            moves.append(False)
            masks.append(mask)
            return len(spans) - 1

        def walk(slot: int) -> tuple[int, int]:
            moves[slot] = False
            *outer, step = self._steps[slot]
            if not any(outer):
                return _SAME_ROWS, step
            tables.append(offsets(self._sizes[:-1], tuple(outer)))
            return sum(map(len, tables[:-1])), step

        for slot in range(inputs):
            slots[slot] = slot if moves[slot] else block(-any(self._steps[slot]))
            if slots[slot] != slot:
                code.append((_GATHER, slots[slot], slot, *walk(slot)))
        temporary = len(spans)
        results = list(enumerate(self._results, inputs))
        written = {result.register: slot for slot, result in results if result.axes is None}
        last_use = {operand: register for register, (_, *operands) in program.code.items() for operand in operands}
        for register in [*range(inputs), *program.code]:
            name, *operands = program.code.get(register, (None,))
            if name is not None:
                free += [slots[r] for r in set(operands) if last_use[r] == register and slots[r] >= temporary]
                slots[register] = written[register] if register in written else free.pop() if free else block()
                code.append((_CODES[name], slots[register], *[slots[r] for r in operands * 3][:3]))
            summed = [slot for slot, result in results if result.axes is not None and result.register == register]
            code += [(_SUM, slot, slots[register], *walk(slot)) for slot in summed]
        # Each operation fetches the next block of one array, or the arrays would be waited for one after another.
        streams = [slot for slot, is_moving in enumerate(moves) if is_moving]
        code = [(*fields, streams.pop(0) if streams and fields[0] >= 0 else fields[1]) for fields in code]
        self._scratch = len(spans) - len(self._steps)
        self._table = np.concatenate(tables)
        self._code, self._spans, self._moves, self._masks = (
            np.ravel(x).astype(np.intp) for x in (code, spans, moves, masks)
        )


def _is_walkable(view: np.ndarray, inner: int | None) -> bool:
    """Whether each row of the loop meets adjacent elements of the array, or a single one."""
    adjacent = inner is None or view.shape[inner] == 1 or view.strides[inner] in (0, view.itemsize)
    return adjacent and all(stride >= 0 and stride % view.itemsize == 0 for stride in view.strides)


def _steps(view: np.ndarray) -> tuple[int, ...]:
    return tuple((size > 1) * stride // view.itemsize for size, stride in zip(view.shape, view.strides))


def _dense(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple((size > 1) * math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape))


def _merged(shape: Sequence[int], steps: Sequence[Sequence[int]]) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
    """The shape with those neighbors merged that every array steps through evenly, and the steps that go with it."""
    axes: list[tuple[int, tuple[int, ...]]] = []
    for size, column in zip(shape, zip(*steps)):
        if size != 1:
            even = axes and axes[-1][1] == tuple(step * size for step in column)
            axes.append((size * axes.pop()[0] if even else size, column))
    sizes, columns = zip(*axes or [(1, (0,) * len(steps))])
    return sizes, list(zip(*columns))


@compiled
def _interpret(
    mailbox: Any, code: Any, slots: Any, spans: Any, moves: Any, masks: Any, table: Any,
    rows: int, width: int, first: int, last: int, floats: Any, doubles: Any,
) -> None:  # fmt: skip
    """Run some blocks, each of whole rows or of part of one. A slot whose mask is 0 holds one number in every lane."""
    offer(mailbox)
    for block in range(first, last):
        runs = -(-width // BLOCK)
        tallest = maximum(BLOCK // width, 1)
        top = block // runs * tallest
        left = block % runs * BLOCK
        height = minimum(tallest, rows - top)
        columns = minimum(BLOCK, width - left)
        start = top * width + left
        for at in range(0, len(code), _FIELDS):
            kind = code[at]
            target = code[at + 1]
            a = code[at + 2]
            b = code[at + 3]
            c = code[at + 4]
            source = part(_memory(floats, slots[a], spans[a]), start * moves[a])
            if kind >= 0:
                ahead = code[at + 5]
                count = height * columns
                _operate(
                    kind, count, _memory(floats, slots[ahead], spans[ahead]), (start + count) * moves[ahead],
                    part(_memory(floats, slots[target], spans[target]), start * moves[target]),
                    source, masks[a],
                    part(_memory(floats, slots[b], spans[b]), start * moves[b]), masks[b],
                    part(_memory(floats, slots[c], spans[c]), start * moves[c]), masks[c],
                )  # fmt: skip
                continue
            starts = part(table, 0, 0) if b == _SAME_ROWS else part(table, b + top, height)
            if kind == _SUM:
                sums = part(_memory(doubles, slots[target], spans[target]), left * c)
                _sum(source, masks[a], sums, starts, c, height, columns)
            elif block == first or len(starts) or (runs > 1 and masks[target]):  # else the block holds it already
                into = _memory(floats, slots[target], spans[target])
                if masks[target]:
                    _gather(part(source, left * c), starts, c, into, height, columns)
                else:
                    _gather(source, starts, 0, into, 1, WIDE * lanes(floats))


@primitive(lambda like, *_: like)
def _memory(like: Any, address: Any, count: Any) -> Any:
    """The array of `count` elements at an address."""
    view = like.context.make_array(like.type)(like.context, like.builder, like.code)
    view.data = like.builder.inttoptr(address.code, view.data.type)
    view.nitems = like.convert(count, types.intp).code
    view.shape = cgutils.pack_array(like.builder, [view.nitems])
    return like.new(like.type, view._getvalue())


@primitive()
def _operate(kind: Any, count: Any, ahead: Any, start: Any, target: Any, *operands: Any) -> None:
    size = lanes(target)
    for code, operation in enumerate(_OPERATIONS.values()):
        sources = list(zip(operands[::2], operands[1::2]))[: len(inspect.signature(operation).parameters)]
        with when(kind == code), loop(count, WIDE * size) as i:
            for offset in range(0, WIDE * size, CACHE_LINE):
                prefetch(ahead, start + i + offset)
            result = operation(*(load_wide(array, i & mask, count - i) for array, mask in sources))
            store(target, i, result, count - i)


@compiled
def _gather(source: Any, starts: Any, step: int, target: Any, height: int, columns: int) -> None:
    for row in range(height):
        start = starts[row] if len(starts) else 0
        for j in range(0, columns, lanes(source)):
            vector = load(source, start + j, columns - j) if step else splat(source, source[start])
            store(target, row * columns + j, vector, columns - j)


@compiled
def _sum(source: Any, mask: int, sums: Any, starts: Any, step: int, height: int, columns: int) -> None:
    together = 1 if len(starts) else height  # rows that go to the same place
    for top in range(0, height, together):
        start = starts[top] if len(starts) else 0
        across = splat(source, 0)
        for j in range(0, columns, lanes(source)):
            down = splat(source, 0)
            for row in range(top, top + together):
                down += load(source, (row * columns + j) & mask, columns - j)
            if step:
                add_widened(sums, start + j, down, columns - j)
            across += down
        if not step:
            sums[start] += total(across)
