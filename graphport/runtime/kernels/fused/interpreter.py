"""The compiled part: runs a list of instructions on one block of elements after another."""

import inspect
from collections.abc import Callable
from typing import NamedTuple

from graphport.runtime.kernels import functions
from graphport.runtime.kernels.compiler import (
    Floats,
    Memory,
    Offsets,
    Register,
    Scalar,
    compiled,
    like_first,
    loop,
    primitive,
    when,
)
from graphport.runtime.kernels.forking import Mailbox, offer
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
_BLOCK_BYTES = 4 * BLOCK


def _number(truth: Register, like: Register) -> Register:
    return where(truth, like.convert(1, like.type), 0)


# A truth is the number 0 or 1.
OPERATIONS: dict[str, Callable[..., Register]] = {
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
    "normal_cdf": functions.normal_cdf,
}
OPCODES = {name: opcode for opcode, name in enumerate(OPERATIONS)}

# Two more opcodes move data between a block and an array that does not lie as the loop does. Their operands are the
# source's slot, where the array's rows are listed in `row_offsets`, and its step along a row.
GATHER = -1
SUM = -2
SAME_ROWS = -1  # in place of a list of rows, where all start at zero

FIELDS = 6  # of an instruction: its opcode, the slot that it writes, three operands, and a slot to fetch ahead in


class Code(NamedTuple):
    """A program for one layout of its arrays. A slot is an input, a result or a block of scratch space."""

    instructions: Offsets
    sizes: Offsets  # of each slot
    advances: Offsets  # 1 for each slot that lies as the loop does, and 0 for one that stays in place
    masks: Offsets  # for the indices into each slot: 0 if it holds one number in every lane, and otherwise -1
    row_offsets: Offsets
    rows: int
    width: int


@compiled
def interpret(
    mailbox: Mailbox,
    code: Code,
    addresses: Offsets,
    scratch: int,
    first: int,
    last: int,
    floats: Floats,
    doubles: Floats,
) -> None:
    """Run some blocks, each of whole rows or of part of one. The last two arrays only lend their types.

    The slots from number `scratch` on lie end to end, so only the first of them has an address.
    """
    offer(mailbox)
    instructions, sizes, advances, masks, row_offsets, rows, width = code
    for block in range(first, last):
        blocks_in_row = -(-width // BLOCK)
        rows_in_block = maximum(BLOCK // width, 1)
        top = block // blocks_in_row * rows_in_block
        left = block % blocks_in_row * BLOCK
        height = minimum(rows_in_block, rows - top)
        columns = minimum(BLOCK, width - left)
        start = top * width + left
        for at in range(0, len(instructions), FIELDS):
            opcode = instructions[at]
            target = instructions[at + 1]
            a = instructions[at + 2]
            b = instructions[at + 3]
            c = instructions[at + 4]
            source = part(_slot(floats, addresses, scratch, sizes, a), start * advances[a])
            if opcode >= 0:
                ahead = instructions[at + 5]
                count = height * columns
                _operate(
                    opcode, count,
                    _slot(floats, addresses, scratch, sizes, ahead), (start + count) * advances[ahead],
                    part(_slot(floats, addresses, scratch, sizes, target), start * advances[target]),
                    source, masks[a],
                    part(_slot(floats, addresses, scratch, sizes, b), start * advances[b]), masks[b],
                    part(_slot(floats, addresses, scratch, sizes, c), start * advances[c]), masks[c],
                )  # fmt: skip
                continue
            starts = part(row_offsets, 0, 0) if b == SAME_ROWS else part(row_offsets, b + top, height)
            step = c
            if opcode == SUM:
                sums = part(_slot(doubles, addresses, scratch, sizes, target), left * step)
                _sum(source, masks[a], sums, starts, step, height, columns)
                continue
            is_one_number = masks[target] == 0
            is_there_already = block > first and len(starts) == 0 and (blocks_in_row == 1 or is_one_number)
            if is_there_already:
                continue
            into = _slot(floats, addresses, scratch, sizes, target)
            if is_one_number:
                _gather(source, starts, 0, into, 1, WIDE * lanes(floats))
            else:
                _gather(part(source, left * step), starts, step, into, height, columns)


@primitive(like_first)
def _slot(like: Memory, addresses: Memory, scratch: Scalar, sizes: Memory, slot: Scalar) -> Memory:
    address = addresses[minimum(slot, scratch)] + maximum(slot - scratch, 0) * _BLOCK_BYTES
    pointer = like.builder.inttoptr(address.code, like.pointer(0, 0).type)
    return like.at(pointer, sizes[slot])


@primitive()
def _operate(opcode: Scalar, count: Scalar, ahead: Memory, start: Scalar, target: Memory, *operands: Memory) -> None:
    """Each operand is followed by its mask."""
    size = WIDE * lanes(target)
    masked = list(zip(operands[::2], operands[1::2]))
    for name, operation in OPERATIONS.items():
        arity = len(inspect.signature(operation).parameters)
        with when(opcode == OPCODES[name]), loop(count, size) as i:
            for offset in range(0, size, CACHE_LINE):
                prefetch(ahead, start + i + offset)
            vectors = [load_wide(array, i & mask, count - i) for array, mask in masked[:arity]]
            store(target, i, operation(*vectors), count - i)


@compiled
def _gather(source: Floats, starts: Offsets, step: int, target: Floats, height: int, columns: int) -> None:
    for row in range(height):
        start = starts[row] if len(starts) else 0
        for j in range(0, columns, lanes(source)):
            vector = load(source, start + j, columns - j) if step else splat(source, source[start])
            store(target, row * columns + j, vector, columns - j)


@compiled
def _sum(source: Floats, mask: int, sums: Floats, starts: Offsets, step: int, height: int, columns: int) -> None:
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
