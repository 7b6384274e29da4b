"""All the passes together, on graphs that nobody designed, with sizes known and unknown."""

import numpy as np
import pytest

from graphport.ir import channels_first, channels_last, concat, cond, full, loop, op, where
from graphport.passes.opset import set_opset
from graphport.passes.pipelines import optimize, optimize_for_inference
from tests.passes.helper import SIZES, build, check, feeds_for, w


def conv(x, size=1, **given):
    kernel = w(size, size, 4, 4).transpose(3, 2, 0, 1) * 0.3
    return channels_last(op.Conv(channels_first(x), kernel, **given))


def padded(x):
    return conv(op.Pad(x, [0, 2, 1, 0, 0, 0, 1, 0]), 3)


def normalized(x):
    centered = x - x.mean(-1, keepdims=True)
    return centered / op.Sqrt((centered * centered).mean(-1, keepdims=True) + 0.1)


def sizes(x):
    return x.dims().astype("int32").astype("int64")


# Each keeps the shape [n, h, w, 4].
STEPS = [
    *[lambda a, b: conv(a)] * 3,
    lambda a, b: conv(a, 3, pads=[1] * 4),
    lambda a, b: padded(a),
    lambda a, b: a * w(4),
    lambda a, b: w(1, 1, 4) - a,
    lambda a, b: a + w(4),
    lambda a, b: a / 2,
    lambda a, b: a + b,
    lambda a, b: op.Tanh(a) * op.Tanh(b),
    lambda a, b: op.Relu(a),
    lambda a, b: op.Identity(a * 1),
    lambda a, b: a * op.Clip(a + 3, 0.0, 6.0) / 6,
    lambda a, b: 0.5 * a * (1 + op.Erf(a * 0.70710678)),
    lambda a, b: normalized(a),
    lambda a, b: a * op.Sigmoid(conv(b.mean([1, 2], keepdims=True))),
    lambda a, b: (a.reshape(-1, 4) @ w(4, 4)).reshape(sizes(b)),
    lambda a, b: op.Einsum(a, w(4, 2, 2), equation="nhwc,cde->nhwde").reshape(sizes(a)),
    lambda a, b: concat([a, b], -1)[..., 2:6],
    lambda a, b: a[:, ::-1],
    lambda a, b: op.Softmax(a.swapaxes(1, 2), axis=2).swapaxes(1, 2),
    lambda a, b: op.Tanh(a.unsqueeze(2)).squeeze(2),
    lambda a, b: a + full(sizes(b), 1, "float32"),
    lambda a, b: a + b.max(2, keepdims=True).expand(sizes(a)),
    lambda a, b: where(full(sizes(a), 1, bool) & (w(4) > 0), a, b),
    lambda a, b: cond(w(1).sum() + a.size().astype("float32") > 0, lambda: [conv(a) * w(4)], lambda: [b])[0],
    lambda a, b: loop(lambda i, s: (None, [op.Tanh(conv(s) + w(4)) + b], []), [a], trips=2)[0],
]


@pytest.mark.parametrize("seed", range(30))
def test_results_do_not_change(seed):
    rng = np.random.default_rng(seed)

    def model(*inputs):
        pool = list(inputs)
        for step in rng.choice(STEPS, 16):
            pool.append(step(pool[-1], pool[-int(rng.integers(1, min(len(pool), 5) + 1))]))
        return [conv(pool[-1], strides=[2, 2]), pool[-int(rng.integers(2, 9))]]

    shape = [(2, 6, 7, 4), ("n", 6, 7, 4), ("n", "h", "w", 4)][seed % 3]
    graph = build(model, shape, shape)
    feeds = [feeds_for(graph), feeds_for(graph, SIZES | {"n": 1, "h": 1, "w": 3})]
    for transform in optimize, lambda graph: (optimize_for_inference(graph), set_opset(graph, [13, 21][seed % 2])):
        check(transform, graph, feeds, tolerance=5e-4)
