import numpy as np
import pytest

from graphport.ir import channels_first, channels_last, concat, cond, full, loop, op, vector, where
from graphport.passes.layout import cancel_transposes
from tests.passes.helper import build, check, ops, w


def conv(x):
    """As the TensorFlow importer writes it."""
    return channels_last(op.Conv(channels_first(x), w(4, x.shape[-1], *[1] * (x.rank - 2))))


def upsample(x):
    return op.Tile(x.unsqueeze(2), [1, 1, 2, 1, 1]).reshape(x.dim(0), x.dim(1) * 2, x.dims(2))


BETWEEN = {
    "activation": lambda x: op.Clip(op.Relu(x + w(4)), 0.0, 6.0) * 2,
    "residual": lambda x: x + conv(op.Tanh(x)),
    "where": lambda x: where(x > 0, x, x * w(1, 1, 4)),
    "prelu": lambda x: op.PRelu(x, w(4)),
    "concat": lambda x: concat([x, conv(x), -x], -1),
    "split": lambda x: op.Mul(*op.Split(x, axis=3, num_outputs=2, outputs=2)),
    "slice": lambda x: x[:, 1:, ::-2, :3],
    "slice without axes": lambda x: op.Slice(x, [0, 1], [1, 4]),
    "pad": lambda x: op.Pad(x, [0, 1, 2, 0, 0, 3, 0, 1], mode="reflect"),
    "pad with axes": lambda x: op.Pad(x, [1, 2], 3.0, [-2]),
    "excite": lambda x: x * op.Sigmoid(conv(x.mean([1, 2], keepdims=True))),
    "argmax": lambda x: op.ArgMax(x, axis=-1).astype("float32") + x,
    "nearest": lambda x: op.Resize(x, None, [1.0, 2.0, 3.0, 1.0]),
    "linear": lambda x: op.Resize(x, None, None, vector(x.dim(0), 9, 8, 4), mode="linear"),
    "resize with axes": lambda x: op.Resize(x, None, None, [9, 8], mode="linear", axes=[1, 2]),
    "softmax": lambda x: op.Softmax(x),
    "gather": lambda x: x[:, :, :, [3, 0, 0]],
    "cumsum": lambda x: op.CumSum(x, 1),
    "upsample": upsample,
    "group norm": lambda x: ((g := x.reshape(x.dims(0, 3), 2, 2)) - g.mean([1, 2, 4], True)).reshape(x.dims()),
    "squeezed": lambda x: op.Relu(x[:, :1].squeeze(1) + w(4)).unsqueeze(1),
    "shape": lambda x: x + full(x.dims(), 2, x.dtype) + x.dims(1, 2).astype("float32"),
    "expand": lambda x: x.sum([1, 2], keepdims=True).expand(x.dims()) * x,
    "quantized": lambda x: op.DequantizeLinear(op.QuantizeLinear(x, np.float32(0.1)), np.float32(0.1)),
}


@pytest.mark.parametrize("shape", [(2, 3, 6, 7), ("n", 3, "h", "w")], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", BETWEEN)
def test_nothing_is_transposed_between_convolutions(name, shape):
    graph = build(lambda x: channels_first(conv(BETWEEN[name](conv(channels_last(x))))), shape)
    assert ops(check(cancel_transposes, graph))["Transpose"] == 0


def test_channels_last_wins_as_readily():
    def dense(x):
        return channels_first(channels_last(x) @ w(4, 4))

    graph = build(lambda x: channels_last(dense(op.Relu(dense(channels_first(x)) + w(4, 1, 1)))), ("n", 5, 6, 4))
    assert ops(check(cancel_transposes, graph))["Transpose"] == 0


def test_an_activation_stays_with_its_convolution_and_softmax_on_the_last_axis():
    graph = check(cancel_transposes, build(lambda x: op.Softmax(op.Relu(conv(x))), ("n", 5, 6, 3)))
    assert list(ops(graph).items()) == [("Transpose", 2), ("Conv", 1), ("Relu", 1), ("Softmax", 1)]
    assert [node.op_type for node in graph.nodes()][-3:] == ["Relu", "Transpose", "Softmax"]


def test_a_transposed_tensor_gives_up_its_name():
    graph = build(lambda x: [y := op.Relu(conv(x)), conv(-y)], (1, 5, 5, 4))
    names = {value.name: value.shape for node in check(cancel_transposes, graph).nodes() for value in node.outputs}
    assert names["y0"] == (1, 5, 5, 4) and names["y0@0,3,1,2"] == (1, 4, 5, 5) and "Neg" not in names


def test_subgraphs():
    def model(x):
        y = conv(x)
        (z,) = loop(lambda i, s: (None, [conv(op.Relu(conv(s))) + y], []), [y], trips=3)
        return cond(z.sum() > 0, lambda: [conv(-conv(z))], lambda: [y])

    assert ops(check(cancel_transposes, build(model, ("n", 5, 6, 4))))["Transpose"] == 6


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs(seed):
    """Every axis has the same size, so only the values can tell a wrong permutation."""
    rng = np.random.default_rng(seed)

    def axis():
        return int(rng.integers(-4, 4))

    steps = [
        *[lambda a, b: a.transpose(rng.permutation(4))] * 4,
        lambda a, b: a + b,
        lambda a, b: a * w(*[3, 3, 3][: rng.integers(4)]),
        lambda a, b: a - b.max(axis()),
        lambda a, b: a + b[:, :, 1].unsqueeze(axis()),
        lambda a, b: op.Softmax(a, axis=axis()),
        lambda a, b: op.Gather(concat([a, b], i := axis()), [5, 0, 2], axis=i),
        lambda a, b: op.Tanh(a.reshape(3, 9, 3)).reshape(3, 3, 3, 3),
        lambda a, b: op.Tanh(a @ b),
    ]

    def model(*pool):
        pool = list(pool)
        for step in rng.choice(steps, 25):
            pool.append(step(pool[-1], pool[-int(rng.integers(1, min(len(pool), 5) + 1))]))
        return [pool[-1], pool[-4]]

    check(cancel_transposes, build(model, (3, 3, 3, 3), (3, 3, 3, 3)), tolerance=1e-4)
