"""Runs any chain of float32 elementwise operations and sums in one pass over memory.

It is an interpreter, so it is compiled once for all models. Each instruction works on a block of elements that stays
in the level-1 cache. An operand that lies in memory as the loop does is read in place, and any other is gathered into
a block. The loop follows the order of its first full-sized input, and the results lie in that order too.
"""

import math
from collections.abc import Sequence

import numpy as np

from graphport.runtime.fusion import Program, Result
from graphport.runtime.kernels import memory, moves, recorder
from graphport.runtime.kernels.forking import Call, fork
from graphport.runtime.kernels.fused.assembler import Assembler
from graphport.runtime.kernels.fused.interpreter import BLOCK, FIELDS, interpret
from graphport.runtime.kernels.layout import BYTES_PER_NANOSECOND
from graphport.runtime.kernels.matmul import Sizes
from graphport.runtime.kernels.native_moves import addresses_of
from graphport.runtime.kernels.strided import contiguous, dense_steps, empty_like, inverse, memory_order, merged_axes

_KEPT_LAYOUTS = 8
_OPERATIONS_PER_NANOSECOND = 40
_FLOATS = np.empty(0, np.float32)
_DOUBLES = np.empty(0, np.float64)


class Loop:
    """A program, ready to run on arrays of any shapes and strides."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._constants = [np.array(number, np.float32) for number in program.constants]
        self._layouts: dict[tuple[tuple[Sizes, Sizes], ...], _Layout] = {}  # by the arrays' shapes and strides

    def __call__(self, given: Sequence[np.ndarray]) -> list[np.ndarray]:
        arrays = [_as_floats(array) for array in given]
        key = tuple((array.shape, array.strides) for array in arrays)
        arrays += map(recorder.constant, self._constants)
        layout = self._layouts.get(key)
        if layout is None:
            if len(self._layouts) >= _KEPT_LAYOUTS:
                self._layouts = {}
            layout = _Layout(self._program, arrays)
            self._layouts[key] = layout
        return layout.run(arrays)


class _Layout:
    """The loop as rows of equal width, and the program's code for it."""

    def __init__(self, program: Program, arrays: Sequence[np.ndarray]) -> None:
        self._results = program.results
        self._shape = np.broadcast_shapes(*(array.shape for array in arrays))
        self._order = _loop_order(arrays, self._shape)
        self._original_order = inverse(self._order)
        self._result_shapes = [self._shape_of(result) for result in self._results]

        shape = [self._shape[axis] for axis in self._order]
        self._copied = []  # the inputs that no gather could walk through
        steps = []
        for index, array in enumerate(arrays):
            view = self._in_order(array)
            if _is_walkable(view, shape):
                steps.append(_steps(view))
            else:
                self._copied.append(index)
                steps.append(dense_steps(view.shape))
        steps += map(dense_steps, self._result_shapes)

        self._code = Assembler(program, *merged_axes(shape, steps)).assemble()
        self._scratch_blocks = len(self._code.sizes) - len(steps)
        self._blocks = _count_blocks(self._code.rows, self._code.width)
        operations = len(self._code.instructions) / FIELDS
        per_element = _FLOATS.itemsize / BYTES_PER_NANOSECOND + operations / _OPERATIONS_PER_NANOSECOND
        self._nanoseconds = math.prod(shape) * per_element

    def run(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        for index in self._copied:
            arrays[index] = contiguous(self._in_order(arrays[index]))
        # All calls write to one array for an elementwise result. For a sum, each call adds to an array of its own.
        parts: list[list[np.ndarray]] = [[] for _ in self._results]
        scratches = []

        def some_blocks(start: int, stop: int) -> Call:
            for result, shape, own in zip(self._results, self._result_shapes, parts):
                if result.axes is not None:
                    own.append(moves.zeros(shape, np.float64))
                elif not own:
                    own.append(memory.empty(shape, np.float32))
            scratch = memory.workspace(self._scratch_blocks * BLOCK, np.float32)
            scratches.append(scratch)  # the call holds only its address
            slots = [*arrays, *(own[-1] for own in parts), scratch]
            return self._code, addresses_of(slots), len(slots) - 1, start, stop, _FLOATS, _DOUBLES

        fork(interpret, some_blocks, self._blocks, self._nanoseconds)
        return [self._finished(result, own) for result, own in zip(self._results, parts)]

    def _finished(self, result: Result, parts: list[np.ndarray]) -> np.ndarray:
        if result.axes is None:
            out = moves.copied(parts[0], bool) if result.truth else parts[0]
            return out.transpose(self._original_order)
        total = moves.added_up(parts)
        if result.mean:
            count = math.prod(self._shape[axis] for axis in result.axes)
            moves.combine(np.divide, total, moves.number(count, np.float64))
        out = moves.copied(total, np.float32).transpose(self._original_order)
        return out if result.keepdims else out.squeeze(result.axes)

    def _shape_of(self, result: Result) -> Sizes:
        summed = result.axes or ()
        return tuple(1 if axis in summed else self._shape[axis] for axis in self._order)

    def _in_order(self, array: np.ndarray) -> np.ndarray:
        missing_axes = (None,) * (len(self._shape) - array.ndim)
        return array[*missing_axes, ...].transpose(self._order)


def _as_floats(array: np.ndarray) -> np.ndarray:
    return array if array.dtype == np.float32 else moves.assign(empty_like(array, array.shape, np.float32), array)


def _loop_order(arrays: Sequence[np.ndarray], shape: Sizes) -> list[int]:
    """That of the first array that is not broadcast."""
    for array in arrays:
        if array.shape == shape and all(stride or size == 1 for stride, size in zip(array.strides, shape)):
            return memory_order(array)
    return list(range(len(shape)))


def _is_walkable(view: np.ndarray, shape: Sequence[int]) -> bool:
    """Whether each row of the loop meets adjacent elements of the array, or a single one."""
    if any(stride < 0 or stride % view.itemsize for stride in view.strides):
        return False
    along_rows = [step for step, size in zip(_steps(view), shape) if size > 1]
    return not along_rows or along_rows[-1] <= 1


def _steps(view: np.ndarray) -> Sizes:
    return tuple(stride // view.itemsize if size > 1 else 0 for size, stride in zip(view.shape, view.strides))


def _count_blocks(rows: int, width: int) -> int:
    if not width:
        return 0
    rows_in_block = max(BLOCK // width, 1)
    return math.ceil(rows / rows_in_block) * math.ceil(width / BLOCK)
