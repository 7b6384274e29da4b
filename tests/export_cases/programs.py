"""Models with If, Loop, Scan, sequences and optionals."""

import numpy as np

from tests.models import model

NESTED = """g (float[n, 3] x, int64 trips) => (float[n, 3] y, float[t, n, 3] all) {
    y, all = Loop(trips, , x) <body = b (int64 i, bool going, float[n, 3] h)
        => (bool more, float[n, 3] next, float[n, 3] seen) <int64 two = {2}, int64 zero = {0}> {
        rest = Mod(i, two)  even = Equal(rest, zero)  more = Identity(going)  seen = Identity(h)
        next = If(even) <then_branch = t () => (float[n, 3] a) { m = MatMul(h, w)  a = Tanh(m) },
                         else_branch = e () => (float[n, 3] c) <float[3] inner = {0.5, 1.5, 2.5}> { c = Mul(h, inner) }>
    }>
}"""

GROWING = """g (float[n] x, bool[1] start) => (float[m] y) {
    y = Loop(, start, x) <body = b (int64 i, bool[1] going, float[k] h) => (bool[1] more, float[j] next)
        <int64[1] most = {9}> {
        next = Concat<axis=0>(h, x)  size = Shape(next)  small = Less(size, most)  more = And(small, going)
    }>
}"""

SCAN = """g (float[2] s, float[2, t] x) => (float[2] last, float[2, t] y) {
    last, y = Scan(s, x) <num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1], scan_output_axes=[-1],
        scan_output_directions=[1], body = b (float[2] h, float[2] e) => (float[2] next, float[2] out) {
            next = Add(h, e)  out = Neg(next) }>
}"""

SEQUENCES = """g (float[a, b] x, int64 at) => (float[a, c] joined, float[a, 1, d] stacked, int64 count, float[a, e] one)
    <int64 two = {2}> {
    pairs = SplitToSequence<axis=1>(x, two)  more = SequenceInsert(pairs, x, at)  fewer = SequenceErase(more, two)
    joined = ConcatFromSequence<axis=-1>(fewer)  count = SequenceLength(fewer)  one = SequenceAt(more, at)
    columns = SplitToSequence<axis=1>(x)  front = SequenceErase(columns)
    negated = SequenceMap(front) <body = b (float[a, 1] column) => (float[a, 1] minus) { minus = Neg(column) }>
    stacked = ConcatFromSequence<axis=2, new_axis=1>(negated)
}"""

OPTIONALS = """g (float[2] x) => (bool some, bool none, float[4] y) {
    pair = SequenceConstruct(x, x)  held = Optional(pair)  some = OptionalHasElement(held)  none = OptionalHasElement()
    back = OptionalGetElement(held)  y = ConcatFromSequence<axis=0>(back)
}"""


def random(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("f")


def nested():
    return model(NESTED, w=random(3, 3))


PROGRAMS = {
    "nested": (nested(), {"x": random(2, 3), "trips": np.array(3)}),
    "growing": (model(GROWING), {"x": random(2), "start": np.array([True])}),
    "never": (model(GROWING), {"x": random(2), "start": np.array([False])}),
    "scan": (model(SCAN), {"s": random(2), "x": random(2, 4)}),
    "sequences": (model(SEQUENCES), {"x": random(2, 5), "at": np.array(-2)}),
    "optionals": (model(OPTIONALS), {"x": random(2)}),
}
