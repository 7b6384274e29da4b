"""Elementwise programs and copies, on arrays that lie in memory in any way."""

from collections.abc import Sequence

import numpy as np

from graphport.runtime.fusion import Instruction, Program, Result
from graphport.runtime.kernels import memory
from graphport.runtime.kernels.compiler import Memory, Native, Scalar, loop
from graphport.runtime.kernels.forward.routines import (
    LANES,
    Rows,
    alarm_if_nan,
    for_vectors,
    routine,
    steps_of,
    whole_vectors,
)
from graphport.runtime.kernels.forward.tape import Tape
from graphport.runtime.kernels.fused.interpreter import OPERATIONS
from graphport.runtime.kernels.matmul import Sizes, offsets, transpose_block
from graphport.runtime.kernels.strided import merged_axes
from graphport.runtime.kernels.vector import WIDE, interleaved, load, load_wide, part, store, where, within

_FEW_CHANNELS = 4
_IDENTITY = Program(constants=[], code={}, results=[Result(0)])


def apply(tape: Tape, program: Program, operands: Sequence[np.ndarray], out: np.ndarray) -> None:
    """Record a program with one result. Along a row, each operand's elements are adjacent or all the same one."""
    arrays = [out, *operands]
    shape, steps = merged_axes(out.shape, [steps_of(array) for array in arrays])
    if steps[0][-1] != 1 or any(own[-1] > 1 for own in steps):  # merging has dropped rows of one element
        shape += (1,)
        steps = [(*own, 1) for own in steps]
    target, *sources = [Rows(memory.span(array), offsets(shape[:-1], own[:-1])) for array, own in zip(arrays, steps)]
    advances = tuple(own[-1] == 1 for own in steps[1:])
    kernel = _apply(tuple(program.code.items()), len(program.constants), program.results[0].register, advances)
    tape.call(kernel, (tuple(sources), np.array(program.constants, np.float32), target, shape[-1], tape.alarm))


def fill(tape: Tape, number: float, out: np.ndarray) -> None:
    if out.size:
        tape.call(_fill(), (Rows.of(out), out.shape[-1], float(number)))


def copy(tape: Tape, source: np.ndarray, out: np.ndarray) -> None:
    shape, (source_steps, out_steps) = merged_axes(out.shape, [steps_of(source), steps_of(out)])
    if source_steps[-1] <= 1 or 1 not in source_steps or out_steps[-1] != 1:
        apply(tape, _IDENTITY, [source], out)
        return
    turned = source_steps.index(1)

    def others(sizes: Sizes) -> Sizes:
        return sizes[:turned] + sizes[turned + 1 : -1]

    sources = Rows(memory.span(source), offsets(others(shape), others(source_steps)))
    targets = Rows(memory.span(out), offsets(others(shape), others(out_steps)))
    rows, columns = shape[-1], shape[turned]
    if rows == out_steps[turned] <= _FEW_CHANNELS and columns >= LANES:
        tape.call(_interleave(rows), (sources, source_steps[-1], columns, targets))
    else:
        tape.call(_transpose(), (sources, source_steps[-1], rows, columns, targets, out_steps[turned]))


@routine
def _apply(
    code: tuple[tuple[int, Instruction], ...], constant_count: int, result: int, advances: tuple[bool, ...],
    operands: Sequence[Rows], constants: Memory, out: Rows, width: Scalar, alarm: Memory,
) -> None:  # fmt: skip
    """Infinity is exact here, and masks are made of it. A NaN raises the alarm, since runtimes differ on its way on."""
    numbers = [constants[index] for index in range(constant_count)]
    wide_part = width & -(WIDE * LANES)
    with loop(out.starts.size) as row:
        sources = [part(operand.data, operand.starts[row]) for operand in operands]
        target = part(out.data, out.starts[row])

        def step(fetch: Native, left: Scalar, count: Scalar | None = None) -> None:
            vector_type = fetch(target, left, count).type
            inputs = [fetch(x, left, count) if moves else x[0] for x, moves in zip(sources, advances)]
            registers = {index: alarm.convert(value, vector_type) for index, value in enumerate(inputs + numbers)}
            for register, (operation, arguments) in code:
                registers[register] = OPERATIONS[operation](*[registers[argument] for argument in arguments])
            vector = registers[result]
            store(target, left, vector, count)
            if count is not None:
                vector = where(within(vector, count), vector, 0)
            alarm_if_nan(alarm, vector)

        with loop(wide_part, WIDE * LANES) as left:
            step(load_wide, left)
        for_vectors(width - wide_part, lambda left, count: step(load, wide_part + left, count))


@routine
def _fill(out: Rows, width: Scalar, number: Scalar) -> None:
    with loop(out.starts.size) as row:
        start = out.starts[row]
        for_vectors(width, lambda left, count: store(out.data, start + left, number, count))


@routine
def _transpose(source: Rows, step: Scalar, rows: Scalar, columns: Scalar, out: Rows, pitch: Scalar) -> None:
    """Here each start is that of a matrix."""
    with loop(out.starts.size) as matrix, loop(columns, LANES) as j, loop(rows, LANES) as i:
        block = part(source.data, source.starts[matrix] + i * step + j)
        target = part(out.data, out.starts[matrix] + j * pitch + i)
        transpose_block(block, step, rows - i, columns - j, target, pitch, rows - i)


@routine
def _interleave(rows: int, source: Rows, step: Scalar, columns: Scalar, out: Rows) -> None:
    """`_transpose` for the few planes of a picture."""
    with loop(out.starts.size) as matrix, whole_vectors(columns) as left:
        planes = [load(source.data, source.starts[matrix] + row * step + left) for row in range(rows)]
        for index, vector in enumerate(interleaved(planes)):
            store(out.data, out.starts[matrix] + left * rows + index * LANES, vector)
