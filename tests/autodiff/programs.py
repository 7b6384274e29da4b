"""Cases with control flow and sequences."""

import numpy as np
import onnx_ir as ir

from graphport.ir import cond, constant, full, loop, op
from graphport.ir.control import subgraph
from tests.autodiff.helper import Fed, program


def branches(flag, x, y, z):
    return cond(flag, lambda: [op.Sin(x) * y, x], lambda: [op.Concat(x, x * z, axis=0), constant([1.0], x.dtype)])


def recurrence(trips, xs, h, w, b):
    def step(i, h, total):
        h = op.Tanh(xs[i] + h @ w + b)
        return None, [h, total + h.sum()], [h * h]

    return loop(step, [h, constant(0, h.dtype)], trips=trips)


def until_small(x, rate):
    def step(i, x):
        x = x * op.Sigmoid(rate) + op.Sin(i.astype(x.dtype)) / 100
        return (x * x).sum() > 0.05, [x], []

    return loop(step, [x], condition=(x * x).sum() > 0.05)


def growing(x, w):
    return loop(
        lambda i, x: (None, [op.Concat(x, op.Tanh(x.sum(0, keepdims=True) * w), axis=0)], [x.sum()]), [x], trips=3
    )


def relay(a, b, c, w):
    """A gradient reaches `a` only after two iterations, and `w` is handed on as a state."""
    return loop(lambda i, a, b, c, w: (None, [op.Cos(a), a * w, b * c, w], []), [a, b, c, w], trips=4)[2]


def written_list(xs, w):
    def step(i, items):
        return None, [op.ScatterND(items, i.reshape(1, 1), (op.Sin(items[i - 1] + xs[i]) * w)[None])], []

    return loop(step, [full(xs.dims(), 0, xs.dtype)], trips=xs.dim(0))


def nested(x, w):
    def outer(i, x):
        (longer,) = loop(lambda j, y: (None, [op.Concat(y, op.Sin(y) * w, axis=0)], []), [x], trips=i + 1)
        y = x * longer.mean()
        return None, cond((i % 2).eq(0), lambda: [op.Tanh(y) * w], lambda: [y + x]), []

    return loop(outer, [x], trips=3)


def loop_in_branch(flag, x):
    return cond(flag, lambda: loop(lambda i, y: (None, [op.Sin(y) * x], []), [x], trips=3), lambda: [x * 2])


def scan(state, xs, ys, w):
    builder = state.builder
    formal = [ir.Value(name=builder.new_name("item"), type=w.value.type, shape=ir.Shape([2])) for _ in range(3)]
    body = subgraph(builder, "body", formal, lambda s, x, y: [op.Tanh(s * x + y * w), s * y])
    layout = {"scan_input_axes": [0, -1], "scan_input_directions": [0, 1], "scan_output_directions": [1]}
    return op.Scan(state, xs, ys, body=body, num_scan_inputs=2, scan_output_axes=[1], outputs=2, **layout)


def edited_sequence(a, b, c):
    items = op.SequenceInsert(op.SequenceInsert(op.SequenceConstruct(a, b, a), c, -1), b * b)
    items = op.SequenceErase(op.SequenceErase(items, -4), 0)
    return op.ConcatFromSequence(items, axis=0), op.SequenceAt(items, -1), op.SequenceAt(op.SequenceErase(items), 0)


def split_sequence(x):
    rows, pieces = op.SplitToSequence(x, keepdims=0), op.SplitToSequence(x, [1, 3], axis=1)
    return op.SequenceAt(rows, 1), op.SequenceAt(pieces, 1), op.ConcatFromSequence(rows, axis=1, new_axis=1)


def sequences_in_loop(x, h):
    rows = op.SplitToSequence(x, keepdims=0)

    def step(i, h, collected):
        h = op.Sin(h * op.SequenceAt(rows, i))
        return None, [h, op.SequenceInsert(collected, h)], []

    _, collected = loop(step, [h, op.SequenceEmpty(dtype=x.dtype)], trips=x.dim(0))
    return op.ConcatFromSequence(collected, axis=0, new_axis=1)


def reads_its_own_sequence(x):
    def step(i, items):
        return None, [op.SequenceInsert(items, op.Sin(op.SequenceAt(items, -1)) * op.SequenceAt(items, 0))], []

    return op.ConcatFromSequence(loop(step, [op.SequenceConstruct(x)], trips=3)[0], axis=0, new_axis=1)


def optional(x):
    return op.OptionalGetElement(op.Optional(x * x))


PROGRAMS = [
    *(program("If", branches, Fed(flag), (3,), (3,), ()) for flag in (True, False)),
    program("If", loop_in_branch, Fed(True), (2,)),
    *(program("Loop", recurrence, Fed(np.int64(n)), (4, 2, 3), (2, 3), (3, 3), (3,)) for n in (0, 1, 4)),
    program("Loop", until_small, (4,), ()),
    program("Loop", growing, (1, 3), (3,)),
    program("Loop", relay, (2,), (2,), (2,), (2,)),
    program("Loop", written_list, (4, 2), (2,)),
    program("Loop", nested, (2,), ()),
    program("Scan", scan, (2,), (3, 2), (2, 3), (2,)),
    *(
        program(op_type, edited_sequence, (1, 2), (3, 2), (2, 2))
        for op_type in ("SequenceConstruct", "SequenceInsert", "SequenceErase")
    ),
    program("SplitToSequence", split_sequence, (2, 4)),
    program("ConcatFromSequence", sequences_in_loop, (3, 2), (2,)),
    program("SequenceAt", reads_its_own_sequence, (2,)),
    *(program(op_type, optional, (3,)) for op_type in ("Optional", "OptionalGetElement")),
]
