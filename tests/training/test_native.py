"""What runs a large backward pass gives the results of the lowered graph on onnxruntime."""

import numpy as np
import pytest

import graphport as gp
from graphport.ir import GraphBuilder, concat, op, where
from graphport.ir.rewrite import as_list
from graphport.maths import fused_cells
from graphport.runtime import fusion, replay
from graphport.runtime.kernels import forking, threads
from graphport.schemas import layers, nd4j
from tests.kernels.helper import assert_close


@pytest.fixture(params=[1, 3])
def thread_count(request, monkeypatch, native):
    monkeypatch.setattr(forking, "SHARE", 1e-6)
    monkeypatch.setattr(threads, "SHARE", 1e-6)
    return request.param


@pytest.fixture(autouse=True)
def no_recording_is_rejected(caplog):
    """One would be if a kernel's Python code wrote to an array behind the recorder's back."""
    caplog.set_level("DEBUG", "graphport")
    yield
    assert not [record for record in caplog.get_records("call") if "recorded run" in record.message]


def check(function, arrays, thread_count, steps=None):
    """`function` builds on inputs whose batch size is free. `steps` must be among the ops that ran natively."""
    with GraphBuilder() as builder:
        shapes = [["n", *x.shape[1:]] if x.shape[:1] == arrays[0].shape[:1] != (1,) else x.shape for x in arrays]
        results = as_list(
            function(*(builder.input(f"x{i}", x.dtype, s) for i, (x, s) in enumerate(zip(arrays, shapes))))
        )
        graph = builder.build({f"y{i}": y for i, y in enumerate([*results, nd4j.gradientbackwards()])})
    feeds, seconds = {f"x{i}": x for i, x in enumerate(arrays)}, {}
    session = gp.Session(graph, thread_count)
    actual = session.run(feeds, seconds=seconds)
    ran = {name for label in seconds for name in label.split()[0].split("+")}
    assert "onnxruntime" not in ran and ran >= set(steps or ())
    for name, expected in gp.Session(gp.lower(graph)).run(feeds).items():
        assert actual[name].flags.c_contiguous and actual[name].flags.writeable
        assert not any(
            np.shares_memory(actual[name], x) for x in [*arrays, *(y for k, y in actual.items() if k != name)]
        )
        if expected.dtype.kind == "f":
            assert_close(actual[name], expected, expected.dtype)
        else:
            np.testing.assert_array_equal(actual[name], expected, strict=True)
    check_replay(session, feeds, thread_count)


def check_replay(session, feeds, thread_count):
    """A run that is recorded on some data gives the usual bits on other data."""
    rng = np.random.default_rng(0)
    for _ in range(replay.REHEARSALS + 3):
        feeds = {name: rng.permutation(x.ravel()).reshape(x.shape) for name, x in feeds.items()}
        with threads.limit(thread_count):
            streamed = dict(session.stream(feeds))
        for name, expected in session.run(feeds).items():
            np.testing.assert_array_equal(streamed[name], expected, strict=True)


def normal(rng, *shapes, dtype="float32"):
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def every_formula(x, y):
    above, size = x > y, abs(x) + 0.1
    return [
        *(getattr(op, name)(x) for name in ("Erf", "Exp", "Gelu", "HardSwish", "Neg", "Relu", "Sigmoid", "Tanh")),
        *(op.Elu(x, alpha=0.5), op.Elu(x * 1e-3), op.Selu(x), op.Softplus(x), op.Softplus(x - 20), op.Mish(x)),
        *(
            op.Log(size),
            op.Sqrt(size),
            op.Reciprocal(size),
            size**y,
            x**3,
            y / size,
            op.Tanh(x * 1e-6),
            op.Erf(x * 1e-6),
        ),
        *(op.Gelu(x, approximate="tanh"), op.HardSigmoid(x, alpha=0.3), op.LeakyRelu(x, alpha=0.2), op.PRelu(x, y)),
        *(op.Clip(x, -0.5, 1.0), op.Clip(x, None, 1.0), op.Max(x, y, 0.5), op.Min(x, y), op.Sum(x, y, x), x - y),
        *(where(above, x, 2), above.astype("float32"), above & (x < 1), ~above | (x >= 1), x <= y, x.eq(op.Relu(x))),
        *(op.IsNaN(op.Log(x)), op.Relu(x).astype(bool), (x * y).sum(0), x.mean()),
    ]


def test_every_fused_formula(rng, thread_count):
    check(every_formula, [3 * x for x in normal(rng, (70, 37), (37,))], thread_count, {*fusion._FORMULAS, "ReduceSum"})


def test_fused_loops_keep_nan_and_infinity(thread_count):
    x = np.array([np.nan, np.inf, -np.inf, 0, 100, -100, 1], "f")

    def formulas(x, y):
        return op.Max(x, y), op.Min(x, y), op.Tanh(x), op.Sigmoid(x), op.Exp(x), op.Log(x), where(x > 0, x, y)

    check(formulas, [x, x[::-1].copy()], thread_count)


@pytest.mark.parametrize("seed", range(16))
def test_fused_loops_take_any_layout_broadcast_and_sum(thread_count, seed):
    rng = np.random.default_rng(seed)
    shape = rng.permutation([rng.choice([1, 7, 64, 300, 1500]), *rng.choice([1, 2, 3, 5], rng.integers(4))]).tolist()
    rank, order, axes = (
        len(shape),
        rng.permutation(len(shape)),
        np.flatnonzero(rng.random(len(shape)) < 0.5).tolist() or [-1],
    )
    narrow = [size if rng.random() < 0.5 else 1 for size in shape][rng.integers(rank + 1) :]

    def function(x, turned, small, wide):
        y = turned.transpose(np.argsort(order)) * small + x * wide[..., ::-2]
        return (
            y,
            y.sum(axes),
            (y * x).mean(axes, keepdims=True),
            op.Relu(small.expand(x.dims())).sum(axes),
            y - y.mean(-1, True),
        )

    check(function, normal(rng, shape, np.take(shape, order), narrow, [*shape[:-1], 2 * shape[-1]]), thread_count)


def attention(q, k, v):
    q, k, v = (x.reshape(x.dims(0, 2), 3, 5).transpose(0, 2, 1, 3) for x in (q, k, v))
    weights = op.Softmax(q @ k.swapaxes(2, 3))
    return (weights @ v).transpose(0, 2, 1, 3).reshape(-1, 15), q.swapaxes(2, 3) @ weights


def slices(x, y):
    padded = op.Pad(x, [0, 0, 0, 7]) + op.Pad(y, [0, 4, 0, 3])
    return (
        padded,
        op.Pad(x, [1, -1, -2, 3], 2.5),
        op.Pad(x, [0, 5, 0, 2]) + op.Pad(y, [0, 0, 0, 7]),
        op.Pad(x, [0, 8, 0, 0]) + op.Pad(y, [0, 0, 0, 8]) + op.Pad(x * y, [0, 4, 0, 4]),
        concat([x.transpose(), y.transpose()], 1),
        x[1],
        x[[2, 0, -1]],
    )


def resampled(x, weights):
    results = []
    for axis in range(1, 4):
        y = layers.resample_axis(x, [[0, 1], [3, 3], [1, 0]], weights, axis=axis)
        results += [y, layers.resample_axis_bp(x, [[0, 1], [3, 3], [1, 0]], weights, y, axis=axis)]
    return results


WINDOW = {"strides": (2, 1), "padding": (1, 0, 2, 1), "dilations": (1, 2)}
STANDARD = {
    "attention": (attention, [(2, 9, 15)] * 3),
    "dense": (lambda x, w, b: op.Relu(x @ w + b), [(3, 5, 70), (70, 19), (19,)]),
    "broadcast product": (lambda a, b: [a @ b, b.swapaxes(1, 2) @ a[0, 0].transpose()], [(2, 1, 5, 7), (3, 7, 4)]),
    "gemm": (lambda a, b, c: op.Gemm(a, b, c, transA=1, transB=1, alpha=0.5, beta=2.0), [(6, 5), (7, 6), (5, 1)]),
    "softmax": (lambda x: [op.Softmax(x * 30, axis=1), op.LogSoftmax(x * 30), op.Softmax(x, axis=0)], [(3, 37, 5)]),
    "layer norm": (
        lambda x, w, b: op.LayerNormalization(x + 10, w, b, axis=1, epsilon=0.1),
        [(70, 3, 7), (3, 7), (3, 7)],
    ),
    "batch norm": (
        lambda x, a, b: op.GlobalAveragePool(op.BatchNormalization(x, a, b, a, abs(b))),
        [(2, 5, 4, 3), (5,), (5,)],
    ),
    "batch statistics": (
        lambda x, a: op.BatchNormalization(x, a, a, a * 2, abs(a), training_mode=1, outputs=3)[0],
        [(4, 5, 3), (5,)],
    ),
    "conv": (
        lambda x, w, b: op.Relu(op.Conv(x, w, b, group=2, strides=(2, 2), auto_pad="SAME_LOWER")),
        [(2, 6, 8, 7), (4, 3, 3, 2), (4,)],
    ),
    "relu6": (
        lambda x, w, b: [
            op.Clip(op.Conv(x, w, b, pads=(1, 1, 1, 1)), 0.0, 6.0),
            op.Clip(op.Conv(x, w, b, strides=(2, 2)), 0.0, 2.5),
            op.Clip(op.Conv(x, w[:, :1], b, group=32), 0.0, 1.0),
            op.Clip(op.Conv(x, w[:, :1], group=32), -1.0, 1.0),
        ],
        [(3, 32, 16, 16), (32, 32, 3, 3), (32,)],
    ),
    "transposed conv": (
        lambda x, w, b: op.ConvTranspose(x, w, b, group=2, strides=(3, 2), pads=(1, 0, 0, 1), output_padding=(2, 1)),
        [(2, 6, 4, 5), (6, 2, 3, 2), (4,)],
    ),
    "instance norm": (lambda x, a, b: op.InstanceNormalization(x, a, b, epsilon=0.1), [(2, 5, 4, 3), (5,), (5,)]),
    "max pool": (
        lambda x: op.MaxPool(x, kernel_shape=(3, 2), strides=(2, 2), pads=(1, 0, 1, 1), ceil_mode=1),
        [(2, 5, 8, 6)],
    ),
    "average pool": (
        lambda x: op.AveragePool(x, kernel_shape=(3,), strides=(2,), pads=(1, 1), ceil_mode=1),
        [(2, 5, 8)],
    ),
    "slices": (slices, [(3, 4), (3, 4)]),
    "transposes": (lambda x: [x.transpose(0, 2, 3, 1), x.transpose(1, 0, 2, 3), x.transpose(), x], [(5, 17, 14, 15)]),
    "nothing": (lambda x, w: [op.Softmax(op.Relu(x @ w) + 1), (x * x).sum(0)], [(0, 4), (4, 3)]),
}
OWN = {
    "conv1d_bp": (
        lambda *a: layers.CONVOLUTION_BP[1](*a, padding="SAME", strides=(2,)),
        [(2, 9, 3), (4, 3, 5), (2, 5, 5)],
    ),
    "conv2d_bp": (
        lambda *a: layers.CONVOLUTION_BP[2](*a, data_format="NCHW", groups=2, **WINDOW),
        [(2, 6, 7, 8), (3, 2, 3, 4), (4,), (2, 4, 4, 7)],
    ),
    "maxpool2d_bp": (lambda *a: layers.MAX_POOL_BP[2](*a, kernel=(3, 2), **WINDOW), [(2, 7, 8, 19), (2, 4, 7, 19)]),
    "maxpool3dnew_bp": (
        lambda *a: layers.MAX_POOL_BP[3](*a, kernel=(2, 2, 2), data_format="NCDHW"),
        [(2, 3, 3, 4, 5), (2, 3, 2, 3, 4)],
    ),
    "avgpool2d_bp": (
        lambda *a: layers.AVERAGE_POOL_BP[2](*a, kernel=(3, 2), data_format="NCHW", **WINDOW),
        [(2, 5, 7, 8), (2, 5, 4, 7)],
    ),
    "avgpool3dnew_bp": (
        lambda *a: layers.AVERAGE_POOL_BP[3](*a, kernel=(2, 3, 2), padding="SAME", count_pads=True),
        [(2, 3, 4, 5, 3)] * 2,
    ),
    "resample_axis_bp": (resampled, [(2, 4, 5, 600), (3, 2)]),
    "layer_norm_bp": (
        lambda x, w, g: [*layers.layer_norm_bp(x, w, w, g, epsilon=0.1), *layers.layer_norm_bp(x, w[0], g)],
        [(70, 3, 7), (3, 7), (70, 3, 7)],
    ),
}


@pytest.mark.parametrize("name", STANDARD)
def test_standard_ops(rng, thread_count, name):
    function, shapes = STANDARD[name]
    check(function, normal(rng, *shapes), thread_count)


@pytest.mark.parametrize("name", OWN)
def test_kernels_against_their_lowerings(rng, thread_count, name):
    function, shapes = OWN[name]
    check(function, normal(rng, *shapes), thread_count, [name])


@pytest.mark.parametrize(("steps", "size", "masked"), [(5, 19, False), (4, 70, True), (0, 3, False)])
def test_lstm_kernels_against_their_lowerings(rng, thread_count, steps, size, masked):
    def function(given, r, h, c, dy, *valid):
        y, last_h, last_c, gates, cells = fused_cells.lstm_cells(given, r * 0.3, h, c, *valid)
        return y, last_h, last_c, *fused_cells.lstm_cells_bp(gates, r * 0.3, h, c, y, cells, dy, c, h, *valid)

    arrays = normal(rng, (steps, 7, 4 * size), (4 * size, size), (7, size), (7, size), (steps, 7, size))
    check(function, arrays + [rng.random((steps, 7, 1)) < 0.6] * masked, thread_count, ["lstm_cells", "lstm_cells_bp"])


@pytest.mark.parametrize(("steps", "size", "masked"), [(5, 19, False), (4, 70, True), (0, 3, False)])
@pytest.mark.parametrize("variant", [False, True])
def test_gru_and_rnn_kernels_against_their_lowerings(rng, thread_count, steps, size, masked, variant):
    def function(given, r, bias, h, dy, *valid):
        r *= 0.2
        y, last_h, gates = fused_cells.gru_cells(given, r, bias, h, *valid, resets_late=variant)
        of_gru = y, last_h, *fused_cells.gru_cells_bp(gates, r, h, y, dy, h, *valid, resets_late=variant)
        y, last_h = fused_cells.rnn_cells(given[..., :size], r[:size], h, *valid, relu=variant)
        return *of_gru, y, last_h, *fused_cells.rnn_cells_bp(y, r[:size], h, dy, h, *valid, relu=variant)

    arrays = normal(rng, (steps, 7, 3 * size), (3 * size, size), (size,), (7, size), (steps, 7, size))
    arrays += [rng.random((steps, 7, 1)) < 0.6] * masked
    check(function, arrays, thread_count, ["gru_cells", "gru_cells_bp", "rnn_cells", "rnn_cells_bp"])


def test_nan_and_infinity_stay_with_their_samples(rng, thread_count):
    def function(given, r, bias, h, dy):
        y, _, gates = fused_cells.gru_cells(given, r * 0.2, bias, h, resets_late=True)
        dgiven, _, _, dh = fused_cells.gru_cells_bp(gates, r * 0.2, h, y, dy, h, resets_late=True)
        plain, _ = fused_cells.rnn_cells(given[..., :19], r[:19] * 0.2, h)
        dplain, _, _ = fused_cells.rnn_cells_bp(plain, r[:19] * 0.2, h, dy, h)
        return y, dgiven, dh, plain, dplain, *resampled(given[None], r[:3, :2])

    given, *others = normal(rng, (4, 7, 57), (57, 19), (19,), (7, 19), (4, 7, 19))
    given[1, 0, 0] = np.nan
    given[1, 3, 1] = np.inf
    check(function, [given, *others], thread_count)


@pytest.mark.parametrize(
    ("queries", "keys", "depth", "width", "bias"),
    [
        (9, 9, 5, 5, None),
        (150, 70, 67, 3, (3, 1, 1, 70)),
        (1, 1, 1, 80, (1,)),
        (4, 17, 16, 1, (2, 4, 1)),
        (0, 3, 2, 2, None),
    ],
)
def test_attention_kernels_against_their_lowerings(rng, thread_count, queries, keys, depth, width, bias):
    def function(*inputs):
        q, k, v, g = (x.swapaxes(1, 2) for x in inputs[:4])
        y = layers.dot_product_attention(q, k, v, *inputs[4:], scale=0.3)
        return y, *layers.dot_product_attention_bp(q, k, v, g, *inputs[4:], scale=0.3)

    shapes = [(3, rows, 2, size) for rows, size in [(queries, depth), (keys, depth), (keys, width), (queries, width)]]
    check(function, normal(rng, *shapes, *[bias] * bool(bias)), thread_count, ["dot_product_attention_bp"])


def test_scattered_rows_add_up_and_stay_in_bounds(rng, thread_count):
    def function(x, indices, updates):
        return op.ScatterND(x, indices, updates, reduction="add")

    x, updates = normal(rng, (4, 19), (2, 3, 19))
    check(function, [x, np.array([0, -1, 3, 3, 1, 0]).reshape(2, 3, 1), updates], thread_count, ["scatter_add"])
    check(lambda x, updates: function(x, [[1], [1], [0]], updates[0]), [x, updates], thread_count, ["scatter_add"])
    with pytest.raises(gp.InvalidInput, match="index 4 is out of range"):
        check(function, [x, np.full((2, 3, 1), 4), updates], thread_count)


@pytest.mark.parametrize(
    ("name", "shapes", "attributes", "message"),
    [
        ("conv2d_bp", [(1, 4, 4, 3), (1, 1, 3, 2), (1, 3, 4, 2)], {}, "g must have the shape"),
        ("conv2d_bp", [(1, 4, 4, 4), (1, 1, 2, 3), (1, 4, 4, 3)], {"groups": 2}, "2 groups do not divide"),
        ("maxpool2d_bp", [(1, 4, 4, 3), (1, 4, 4, 3)], {"kernel": (2, 2)}, "g must have the shape"),
        ("avgpool2d_bp", [(1, 4, 4, 3), (1, 3, 3, 3)], {"kernel": (2,)}, "kernel must be 2"),
        ("layer_norm_bp", [(2, 5), (4,), (2, 5)], {}, "gain must have the shape"),
    ],
)
def test_wrong_arguments(rng, name, shapes, attributes, message):
    with pytest.raises(gp.InvalidInput, match=message):
        getattr(gp.ops, name)(*normal(rng, *shapes), **attributes)
