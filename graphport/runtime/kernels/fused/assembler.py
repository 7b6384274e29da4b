"""Turns a program's registers into slots of memory, and adds the instructions that gather inputs and sum results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphport.runtime.fusion import Program
from graphport.runtime.kernels.fused.interpreter import BLOCK, GATHER, OPCODES, SAME_ROWS, SUM, Code
from graphport.runtime.kernels.matmul import Sizes, offsets
from graphport.runtime.kernels.strided import dense_steps


@dataclass
class _Slot:
    size: int
    advances: bool = False
    is_one_number: bool = False


class _Instruction(NamedTuple):
    opcode: int
    target: int
    operands: Sequence[int]  # always three


class Assembler:
    """For a loop over `shape`, given the steps of the inputs and then of the results. Those are the first slots."""

    def __init__(self, program: Program, shape: Sizes, steps: Sequence[Sizes]) -> None:
        self._program = program
        self._shape = shape
        self._steps = steps
        self._inputs = len(steps) - len(program.results)
        self._slots = [_Slot(_reach(shape, own), advances=own == dense_steps(shape)) for own in steps]
        self._homes: dict[int, int] = {}  # each register's slot
        self._instructions: list[_Instruction] = []
        self._row_offsets = np.zeros(0, np.intp)

    def assemble(self) -> Code:
        for register in range(self._inputs):
            self._bring_in(register)
        for register in range(self._inputs):
            self._sum_if_wanted(register)
        self._compute()
        return Code(
            instructions=np.array(self._with_prefetches(), np.intp).ravel(),
            sizes=np.array([slot.size for slot in self._slots], np.intp),
            advances=np.array([slot.advances for slot in self._slots], np.intp),
            masks=np.array([0 if slot.is_one_number else -1 for slot in self._slots], np.intp),
            row_offsets=self._row_offsets,
            rows=math.prod(self._shape[:-1]),
            width=self._shape[-1],
        )

    def _bring_in(self, input: int) -> None:
        """An input that lies as the loop does is read in place."""
        if self._slots[input].advances:
            self._homes[input] = input
            return
        block = self._new_block(is_one_number=not any(self._steps[input]))
        self._instructions.append(_Instruction(GATHER, block, (input, *self._walk(input))))
        self._homes[input] = block

    def _compute(self) -> None:
        code = self._program.code
        results = enumerate(self._program.results, self._inputs)
        written = {result.register: slot for slot, result in results if result.axes is None}
        last_use = {operand: register for register, step in code.items() for operand in step.operands}
        first_temporary = len(self._slots)
        free: list[int] = []
        for register, step in code.items():
            for operand in set(step.operands):
                if last_use[operand] == register and self._homes[operand] >= first_temporary:
                    free.append(self._homes[operand])
            if register in written:
                target = written[register]
            elif free:
                target = free.pop()
            else:
                target = self._new_block()
            self._homes[register] = target
            sources = [self._homes[operand] for operand in step.operands]
            self._instructions.append(_Instruction(OPCODES[step.operation], target, (sources * 3)[:3]))
            self._sum_if_wanted(register)

    def _sum_if_wanted(self, register: int) -> None:
        for slot, result in enumerate(self._program.results, self._inputs):
            if result.axes is not None and result.register == register:
                self._instructions.append(_Instruction(SUM, slot, (self._homes[register], *self._walk(slot))))

    def _with_prefetches(self) -> list[tuple[int, ...]]:
        """Each operation fetches the next block of one array, or the arrays would be waited for one after another."""
        streams = [number for number, slot in enumerate(self._slots) if slot.advances]
        fields = []
        for opcode, target, operands in self._instructions:
            ahead = target
            if streams and opcode not in (GATHER, SUM):
                ahead = streams.pop(0)
            fields.append((opcode, target, *operands, ahead))
        return fields

    def _new_block(self, is_one_number: bool = False) -> int:
        self._slots.append(_Slot(BLOCK, is_one_number=is_one_number))
        return len(self._slots) - 1

    def _walk(self, slot: int) -> tuple[int, int]:
        """Go through an array row by row. Returns where its rows are listed, and its step along one."""
        self._slots[slot].advances = False
        *row_steps, step = self._steps[slot]
        if not any(row_steps):
            return SAME_ROWS, step
        listed_at = len(self._row_offsets)
        self._row_offsets = np.concatenate([self._row_offsets, offsets(self._shape[:-1], tuple(row_steps))])
        return listed_at, step


def _reach(shape: Sizes, steps: Sizes) -> int:
    """The elements from an array's first to its last."""
    return 1 + sum((size - 1) * step for size, step in zip(shape, steps))
