"""SameDiff's ops against PyTorch and NumPy, and its control flow, refusals and damage."""

import random

import numpy as np
import pytest

import graphport as gp
from graphport.schemas.flatbuffer import Record, encode
from graphport.schemas.samediff import FlatProperty
from tests.nd4j.graphs import SameDiff

torch = pytest.importorskip("torch")
F = torch.nn.functional

torch.manual_seed(0)
A, B = torch.randn(2, 3, 4)
P = torch.rand(3, 4) * 0.8 + 0.1
IMAGES = torch.randn(2, 4, 5, 6)
VOLUMES = torch.randn(1, 2, 3, 4, 5)
FILTERS = torch.randn(3, 4, 2, 3)
BIAS = torch.randn(4)
IDS = torch.tensor([2, 0, 2])
ONE = np.float32(1)


@pytest.fixture
def sd():
    return SameDiff()


@pytest.fixture
def results(tmp_path):
    def run(sd, outputs=None, **feeds):
        session = gp.Session(gp.load(sd.write(tmp_path / "graph.fb"), outputs=outputs))
        return list(session.run({**sd.feeds, **feeds}).values())

    return run


def last(x):
    return x.movedim(1, -1)


def kernel_first(w):
    return w.permute(*range(2, w.ndim), 1, 0)


def row(op, inputs, expected, **arguments):
    """Inputs that are PyTorch's tensors are fed, and the others are constants."""
    return pytest.param(op, inputs, expected, arguments, id=op)


def depthwise(x, w):
    return F.conv2d(x, w.permute(2, 3, 0, 1).reshape(-1, 1, *w.shape[:2]), groups=x.shape[1])


def flags(**fields):
    return [FlatProperty(name, (value,)) for name, value in fields.items()]


def resized(x, size, mode, **options):
    return last(F.interpolate(x, size, mode=mode, **options))


SAME_NAME = (
    "abs acos asin asinh atan atanh ceil cos cosh digamma erf erfc exp expm1 floor lgamma log log1p neg reciprocal"
)
SAME_NAME += " round rsqrt selu sigmoid sign sin sinh sqrt square tan tanh isnan isinf isfinite"
SPREAD = torch.randn(2, 3, 4, 2)
POINTWISE = torch.randn(4, 8, 1, 1)
SQUARES = torch.randn(2, 3, 3) + 3 * torch.eye(3)
SIDES = torch.stack([A, B])
UNSORTED = A.topk(3).indices.sort().values
ROWS = [
    *(row(name, [P], getattr(torch, name)(P)) for name in SAME_NAME.split()),
    *(
        row(name, [A], getattr(F, name)(A))
        for name in ("logsigmoid", "mish", "softplus", "softsign", "hardtanh", "elu")
    ),
    row("sqrt", [IDS], IDS.double().sqrt(), dtype="float64"),
    row("floormod", [A, B], A % B),
    row("floordiv", [A, B], A // B),
    row("truncatediv", [torch.tensor([7.9, -5.5, 3.0]), np.float32([2.9, 1.5, -1.9])], torch.tensor([3.0, -5, -3])),
    row("Reciprocal", [torch.tensor([1, -1, 2])], torch.tensor([1, -1, 0])),
    row("boolean_xor", [A > 0, B > 0], (A > 0) ^ (B > 0)),
    row("reversedivide", [A, B], B / A),
    row("Pow", [P, B], P**B),
    row("tf_atan2", [A, B], A.atan2(B)),
    row("squaredsubtract", [A, BIAS], (A - BIAS) ** 2),
    row("greater", [IDS, np.float32(1.5)], IDS > 1.5),
    row("rsub_scalar", [A], 2 - A, scalar=2),
    row("leakyrelu", [A], F.leaky_relu(A, 0.3), scalar=0.3, floats=[0.3]),
    row("relu", [A], A.clamp(min=0.5), scalar=0.5),
    row("relu6", [A * 9], F.relu6(A * 9), scalar=0),
    row("prelu", [IMAGES, BIAS], F.prelu(IMAGES, BIAS), ints=[2, 3]),
    row("log_softmax", [A], A.log_softmax(0), ints=[0]),
    row("clipbyvalue", [A], A.clamp(-0.5, 1), floats=[-0.5, 1]),
    row("mergeavg", [A, B, P], (A + B + P) / 3),
    row("select", [IDS > 0, A, B], torch.where(IDS[:, None] > 0, A, B)),
    *(row(name, [IDS[None] > 0, *SQUARES], torch.where(IDS[:, None] > 0, *SQUARES)) for name in ("select", "Where")),
    row("Where", [A > 0], (A > 0).nonzero()),
    row("reduce_norm2", [A], A.norm(dim=1, keepdim=True), dimensions=[1], bools=[True, True]),
    row("reduce_max", [A, np.int32([0])], A.amax(0), dimensions=[2**31 - 1]),
    row("reduce_prod", [A], A.prod()),
    row("reduce_logsumexp", [A], A.logsumexp(1), ints=[1]),
    row("moments", [A], [A.mean(0), A.var(0, correction=0)], ints=[0]),
    row("argmax", [A, np.int32(-1)], A.argmax(1).int(), dtype="int32"),
    row("imin", [IMAGES], IMAGES.flatten(2).argmin(2), dimensions=[2, 3]),
    row("cumsum", [A], A.flip(1).cumsum(1).flip(1) - A, ints=[1, 1, 1]),
    row("top_k", [A], [A.topk(2).values, A.topk(2).indices.int()], ints=[2], bools=[True]),
    row("unsorted_segment_sum", [A, IDS], torch.zeros(4, 4).index_add(0, IDS, A), ints=[4]),
    row("segment_max", [A, np.int32([0, 0, 1])], torch.stack([A[:2].amax(0), A[2]])),
    row("mean_sqerr_loss", [A, ONE, B], F.mse_loss(A, B), ints=[3]),
    row("absolute_difference_loss", [A, P, B], ((A - B).abs() * P).sum() / P.sum(), ints=[2]),
    row("huber_loss", [A, ONE, B], F.huber_loss(A, B, "sum", 0.5), ints=[1], floats=[0.5]),
    row("hinge_loss", [A, ONE, B > 0], (1 - B.sign() * A).relu(), ints=[0]),
    row("sigm_cross_entropy_loss", [A, ONE, P], F.binary_cross_entropy_with_logits(A, P), ints=[3], floats=[0]),
    row(
        "softmax_cross_entropy_loss",
        [A, ONE, F.one_hot(IDS, 4)],
        F.cross_entropy(A, IDS, label_smoothing=0.1),
        ints=[3],
        floats=[0.1],
    ),
    row("sparse_softmax_cross_entropy_loss_with_logits", [IDS, A], F.cross_entropy(A, IDS, reduction="none")),
    row("range", [], torch.arange(2, 9, 3), ints=[2, 9, 3], dtype="int64"),
    row("range", [np.int32(4)], torch.arange(4).int()),
    row("onehot", [IDS], F.one_hot(IDS, 4).T * 3.0 - 1, ints=[0, 4], floats=[2, -1]),
    row("reshape", [A], A.reshape(2, 6), ints=[-99, 2, -1]),
    row("permute", [IMAGES], last(IMAGES), ints=[0, 2, 3, 1]),
    row("squeeze", [A[None, :, None]], A[None], ints=[2]),
    row("split_v", [A, np.int32([1, 3]), np.int32(1)], A.split([1, 3], 1)),
    row("split", [A], A.chunk(2, 1), ints=[2, 1]),
    row("reverse", [A], A.flip(1), ints=[1]),
    row("pad", [A[None], np.int32([[0, 0], [0, 0], [1, 2]])], F.pad(A[None], (1, 2), "reflect"), ints=[1]),
    row("pad", [A, np.int32([[1, 0], [0, 2]])], F.pad(A, (0, 2, 1, 0), value=7), ints=[0], floats=[7]),
    row("slice", [A], A[1:, 2:3], ints=[1, 2, -1, 1]),
    row("stridedslice", [A], A[1, 1::2], ints=[0, 0, 2, 0, 1, 1, 1, 2, 0, 1, 2]),
    row("gather", [A, IDS], A[:, IDS], ints=[-1]),
    row("gather", [A], A[[2, 0]], ints=[0, 2, 0]),
    row("gather_nd", [A, np.int32([[2, 1]])], A[[2], [1]]),
    row("scatter_add", [A, IDS, B], A.index_add(0, IDS, B), bools=[False]),
    row("scatter_sub", [A, IDS[:, None], B], A.index_add(0, IDS, -B)),
    row("scatter_mul", [A, IDS[None], B], A.scatter_reduce(0, IDS[:, None].expand(3, 4), B, "prod")),
    row("scatter_max", [A, IDS, B], A.scatter_reduce(0, IDS[:, None].expand(3, 4), B, "amax")),
    row("scatter_upd", [A, np.int32(1), BIAS], torch.stack([A[0], BIAS, A[2]])),
    row("scatter_nd_sub", [A, IDS[:, None], B], A.index_add(0, IDS, -B)),
    row("dynamic_partition", [A, np.int32([1, 0, 1])], [A[[1]], A[[0, 2]]], ints=[2]),
    row("dynamic_stitch", [np.int32([1]), np.int32([2, 0]), A[:1], A[1:]], A[[2, 0, 1]], ints=[2]),
    row("matmul", [A, B], 2 * (A.T @ B).T, ints=[1, 0, 1], floats=[2, 0]),
    row("tensordot", [IMAGES, FILTERS], torch.tensordot(IMAGES, FILTERS, ([1, 0], [1, 2])), ints=[2, 1, 0, 2, 1, 2]),
    row("xw_plus_b", [A.T, B, BIAS], A.T @ B + BIAS),
    row("biasadd", [IMAGES, BIAS], IMAGES + BIAS[:, None, None], bools=[True]),
    row(
        "conv1d",
        [A.T[None], FILTERS[..., 0]],
        F.conv1d(F.pad(A.T[None], (2, 0)), FILTERS[..., 0], dilation=2),
        ints=[2, 1, 0, 2, 2, 0, 1],
    ),
    row(
        "conv2d",
        [last(IMAGES), last(FILTERS)],
        last(F.conv2d(IMAGES, FILTERS, None, (2, 1), (0, 1))),
        ints=[2, 3, 2, 1, 0, 1, 1, 1, 0, 1, 2],
    ),
    row("depthwise_conv2d", [IMAGES, SPREAD], depthwise(IMAGES, SPREAD), ints=[2, 3, 1, 1, 0, 0, 1, 1, 0, 0]),
    row(
        "sconv2d",
        [IMAGES, SPREAD, kernel_first(POINTWISE), BIAS],
        F.conv2d(depthwise(IMAGES, SPREAD), POINTWISE, BIAS),
        ints=[2, 3, 1, 1, 0, 0, 1, 1, 0, 0],
    ),
    row(
        "deconv2d",
        [IMAGES[:, :3], kernel_first(FILTERS)],
        F.conv_transpose2d(IMAGES[:, :3], FILTERS, None, 2, (0, 1)),
        ints=[2, 3, 2, 2, 0, 1, 1, 1, 0, 0],
    ),
    row("avgpool2d", [IMAGES], F.avg_pool2d(IMAGES, 3, 2, 1), ints=[3, 3, 2, 2, 1, 1, 1, 1, 0, 1, 0]),
    row("upsampling2d", [IMAGES], F.interpolate(IMAGES, scale_factor=(2, 3)), ints=[2, 3, 1]),
    row("lrn", [last(IMAGES)], last(F.local_response_norm(IMAGES, 3, 0.3, 0.5, 2)), ints=[1], floats=[2, 0.1, 0.5]),
    row(
        "batchnorm",
        [IMAGES, BIAS, P[0], A[0]],
        F.batch_norm(IMAGES, BIAS, P[0], torch.ones(4), A[0], eps=0.01),
        ints=[0, 1, 1],
        floats=[0.01],
    ),
    row(
        "fused_batch_norm",
        [last(IMAGES), B[0], A[0], BIAS, P[0]],
        last(F.batch_norm(IMAGES, BIAS, P[0], B[0], A[0], eps=0.01)),
        ints=[0, 0],
        floats=[0.01],
    ),
    row("reduce_sum", [A, np.int32([])], A),
    row("reduce_logsumexp", [A, np.int32([])], A.logsumexp((0, 1))),
    row("moments", [A, np.int32([1])], [A.mean(1, True), A.var(1, correction=0, keepdim=True)], bools=[True]),
    row("var", [A], A.var(1), dimensions=[-1], properties=flags(biasCorrected=True, keepDims=False)),
    row(
        "std",
        [A],
        A.std((0, 1), correction=0, keepdim=True),
        dimensions=[2**31 - 1],
        properties=flags(biasCorrected=False, keepDims=True),
    ),
    row("reduce_variance", [IMAGES], IMAGES.var((0, 2), keepdim=True), ints=[0, 2], bools=[True, True]),
    row("std", [A], A.std(), properties=flags(biasCorrected=True, keepDims=False)),
    row("reduce_variance", [A], A.var(correction=0)),
    row("cumsum", [A], A.flatten().cumsum(0).reshape(3, 4), ints=[0, 0]),
    row("top_k", [A], [A.gather(1, UNSORTED), UNSORTED.int()], ints=[3], bools=[False]),
    row("prelu", [IMAGES, BIAS], F.prelu(IMAGES, BIAS), ints=[-1, 0]),
    row(
        "softmax_cross_entropy_loss",
        [A, P[:, :1], F.one_hot(IDS, 4)],
        F.cross_entropy(A, IDS, reduction="none") @ P[:, 0],
        ints=[1],
        floats=[0],
    ),
    row("resize_bilinear", [last(IMAGES)], resized(IMAGES, (7, 4), "bilinear"), ints=[7, 4], bools=[False, True]),
    row(
        "resize_bilinear",
        [last(IMAGES)[0], np.int32([3, 9])],
        resized(IMAGES, (3, 9), "bilinear", align_corners=True)[0],
        bools=[True],
    ),
    row("resize_nearest_neighbor", [last(IMAGES), np.int32([7, 4])], resized(IMAGES, (7, 4), "nearest")),
    row(
        "resize_nearest_neighbor",
        [last(IMAGES)],
        resized(IMAGES, (8, 8), "nearest-exact"),
        ints=[8, 8],
        bools=[False, True],
    ),
    row("matrix_inverse", [SQUARES], SQUARES.inverse()),
    row("matrix_determinant", [SQUARES], SQUARES.det()),
    row("log_matrix_determinant", [-SQUARES], SQUARES.slogdet().logabsdet),
    row("cholesky", [SQUARES @ SQUARES.mT], torch.linalg.cholesky(SQUARES @ SQUARES.mT)),
    row("solve", [SQUARES, SIDES], SQUARES.mT.inverse() @ SIDES, bools=[True]),
    row("triangular_solve", [SQUARES, SIDES], SQUARES.tril().inverse() @ SIDES),
    row("triangular_solve", [SQUARES, SIDES], SQUARES.triu().mT.inverse() @ SIDES, bools=[False, True]),
    row("listdiff", [torch.tensor([5, 2, 7]), IDS], [torch.tensor([5, 7]), torch.tensor([0, 2])]),
    row("layer_norm", [A, BIAS, B[0]], F.layer_norm(A, [4], BIAS, B[0], eps=0), ints=[1], bools=[False]),
]


@pytest.mark.parametrize(("op", "inputs", "expected", "arguments"), ROWS)
def test_op(sd, results, op, inputs, expected, arguments):
    expected = [expected] if torch.is_tensor(expected) else expected
    sources = [sd.placeholder(f"x{i}", x.numpy()) if torch.is_tensor(x) else x for i, x in enumerate(inputs)]
    outputs = sd.op(op, *sources, count=len(expected), **arguments)
    for found, wanted in zip(results(sd, outputs), expected, strict=True):
        np.testing.assert_allclose(found, wanted.numpy(), rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("direction", [0, 1, 2, 3])
def test_lstm(sd, results, direction):
    module = torch.nn.LSTM(4, 2, batch_first=True, bidirectional=True).requires_grad_(False)
    x, (h, c) = torch.randn(3, 5, 4), torch.randn(2, 2, 3, 2)
    y, (last_h, _) = module(x, (h, c))
    w, r, b, rb = (torch.stack(pair) for pair in zip(*module.all_weights))
    tensors = [w.mT, r.mT, b + rb, h, c]
    if direction < 2:
        tensors = [each[direction] for each in tensors]
        last_h = last_h[direction]
    expected = [*y.chunk(2, 2), sum(y.chunk(2, 2)), y][direction]
    given = [True, False, True, True, False, True, True, False]
    fed = sd.placeholder("x", x.mT.numpy())
    sd.op(
        "lstmLayer",
        fed,
        *(each.numpy() for each in tensors),
        count=2,
        ints=[2, direction, 2, 0, 0],
        floats=[0],
        bools=given,
    )
    for found, wanted in zip(results(sd), [expected.mT, last_h], strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5, strict=True)


@pytest.mark.parametrize("direction", [0, 1, 3])
def test_an_lstm_clips_its_cell_state_before_the_output_gate_sees_it(sd, results, direction):
    x, w, r, p = torch.randn(5, 3, 4), torch.randn(2, 4, 8), torch.randn(2, 2, 8), torch.randn(2, 3, 2)
    expected = torch.empty(2, 5, 3, 2)
    for side, steps in enumerate([range(5), reversed(range(5))]):
        h = c = torch.zeros(3, 2)
        for t in steps:
            i, f, candidate, o = (x[t] @ w[side] + h @ r[side]).chunk(4, 1)
            c = (f + p[side, 1] * c).sigmoid() * c + (i + p[side, 0] * c).sigmoid() * candidate.tanh()
            c = c.clamp(-0.3, 0.3)
            h = expected[side, t] = (o + p[side, 2] * c).sigmoid() * F.softsign(c)
    weights = [each.numpy() if direction == 3 else each[direction].numpy() for each in (w, r, p.flatten(1))]
    given = [False, False, False, False, True, True, False, False]
    sd.op(
        "lstmLayer", sd.placeholder("x", x.numpy()), *weights, ints=[0, direction, 2, 0, 9], floats=[0.3], bools=given
    )
    wanted = torch.cat([*expected], 2) if direction == 3 else expected[direction]
    np.testing.assert_allclose(results(sd)[0], wanted, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("op", "function", "ints"),
    [
        ("maxpool2d_bp", lambda x: F.max_pool2d(x, 3, 2, (1, 0)), [3, 3, 2, 2, 1, 0, 1, 1, 0, 0, 1]),
        ("avgpool2d_bp", lambda x: F.avg_pool2d(x, 3, 2, 1), [3, 3, 2, 2, 1, 1, 1, 1, 0, 1, 1]),
        ("conv2d_bp", lambda x: F.conv2d(x, FILTERS, None, 1, "same"), [2, 3, 1, 1, 0, 0, 1, 1, 1, 1]),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding")
def test_gradient_of_a_layer(sd, results, op, function, ints):
    y, backward = torch.func.vjp(function, IMAGES)
    filters = [kernel_first(FILTERS).numpy()] if op == "conv2d_bp" else []
    sd.op(op, sd.placeholder("x", last(IMAGES).numpy()), *filters, last(y).numpy(), ints=ints)
    np.testing.assert_allclose(results(sd)[0], last(*backward(y)), rtol=1e-4, atol=1e-4)


def test_backprop_ops_import_but_are_written_only_when_lowered(sd, results, tmp_path):
    x = VOLUMES.clone().requires_grad_()
    w = torch.randn(3, 2, 2, 2, 2, requires_grad=True)
    y = F.conv3d(x, w, None, 1, (1, 0, 0)) ** 3
    y.sum().backward()
    fed = sd.placeholder("x", VOLUMES.numpy())
    filters = sd.constant(kernel_first(w).detach().numpy(), kind="variable")
    geometry = [2, 2, 2, 1, 1, 1, 1, 0, 0, 1, 1, 1, 0, 0]
    slopes = sd.op("cubederivative", sd.op("conv3dnew", fed, filters, ints=geometry))
    sd.op("conv3dnew_bp", fed, filters, slopes, count=2, ints=geometry)
    for found, wanted in zip(results(sd), [x.grad, kernel_first(w.grad)], strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-3)

    model = gp.load(tmp_path / "graph.fb")
    with pytest.raises(gp.NoOpNameFound, match=r"conv3dnew_bp.*cubederivative"):
        gp.save(model, tmp_path / "model.onnx")
    gp.save(model, tmp_path / "model.onnx", lower=True)


def test_a_training_graph_gives_its_predictions_and_trains_only_variables(sd, tmp_path):
    scaled = sd.op("multiply", sd.placeholder("x", A.numpy()), sd.constant(np.float32(2), "scale"))
    y = sd.op("mmul", scaled, sd.constant(B.T.numpy(), "w", kind="variable"), name="y")
    sd.op("mean_sqerr_loss", y, ONE, sd.placeholder("labels", np.zeros((3, 3), np.float32)), ints=[3], name="loss")
    model = gp.load(sd.write(tmp_path / "graph.fb"))
    assert [port.name for port in (*model.inputs, *model.outputs)] == ["x", "y"]
    backward = gp.grad(gp.load(tmp_path / "graph.fb", outputs=["loss"]))
    assert [port.name for port in backward.outputs] == ["loss", "w_grad"]


# Control flow


def collatz(sd):
    """Counts the steps down to 1, with a branch inside a loop."""

    def step(n, count):
        is_odd = sd.op("equals", sd.op("floormod", n, 2), 1)
        even, odd = sd.op("switch", n, is_odd, count=2)
        tripled = sd.op("add", sd.op("multiply", odd, 3), 1)
        return sd.op("merge", tripled, sd.op("floordiv", even, 2)), sd.op("add", count, 1)

    return sd.loop("collatz", [sd.placeholder("n", 6), 0], lambda n, count: sd.op("greater", n, 1), step)[1]


@pytest.mark.parametrize(("n", "steps"), [(1, 0), (6, 8), (27, 111)])
def test_a_branch_inside_a_loop(sd, results, n, steps):
    assert results(sd, [collatz(sd)], n=n) == [steps]


def test_a_loop_inside_a_branch_and_a_constant_in_the_other(sd, results):
    n = sd.placeholder("n", 5)
    false, true = sd.op("switch", n, sd.op("greater", n, 0), count=2)
    [power] = sd.loop("double", [true], lambda x: sd.op("less", x, 100), lambda x: [sd.op("add", x, x)])
    sd.op("merge", sd.constant(-1, after=[sd.op("identity", false)]), power)
    assert (results(sd), results(sd, n=0)) == ([160], [-1])


def test_tensor_arrays_in_a_loop(sd, results):
    x = sd.placeholder("x", A.numpy())
    steps = sd.op("size_at", x, ints=[0])
    positions = sd.op("range", steps)
    source, flow = sd.op("tensorarrayv3", steps, count=2)
    filled = sd.op("tensorarrayscatterv3", source, positions, x, flow)
    target, blank = sd.op("tensorarrayv3", steps, count=2)

    def step(i, total, written):
        total = sd.op("add", total, sd.op("tensorarrayreadv3", sd.op("enter", source), i, sd.op("enter", filled)))
        return sd.op("add", i, 1), total, sd.op("tensorarraywritev3", sd.op("enter", target), i, total, written)

    first = [0, np.zeros(4, np.float32), blank]
    *_, written = sd.loop("sums", first, lambda i, *_: sd.op("less", i, sd.op("enter", steps)), step)
    sd.op("tensorarraygatherv3", target, positions, written)
    np.testing.assert_allclose(results(sd)[0], A.cumsum(0), atol=1e-6)


def test_an_assertion_fails_what_waits_for_it(sd, results):
    x = sd.placeholder("x", ONE)
    passed = sd.op("noop", control_deps=[sd.op("Assert", sd.op("greater_equal", x, np.float32(0)), x)])
    sd.op("sqrt", x, control_deps=[passed])
    assert results(sd, x=np.float32(4)) == [2]
    with pytest.raises(gp.InvalidInput, match="assertion"):
        results(sd, x=np.float32(-4))


# Refusals


def test_a_quotient_of_integers_that_nd4j_may_round_either_way_fails_the_run(sd, results):
    sd.op("floordiv", sd.placeholder("x", [7, -6]), 2)
    assert results(sd)[0].tolist() == [3, -3]
    with pytest.raises(gp.InvalidInput, match="floordiv"):
        results(sd, x=np.array([7, -7]))


def test_everything_in_the_way_is_named_at_once(sd, results):
    x = sd.placeholder("x", A.numpy())
    sd.op("sru", sd.op("tanh", sd.op("knn_mindistance", x), ints=[7]))
    sd.op("softmax", x, ints=[1, 2])
    sd.op("merge", ONE, ONE)
    with pytest.raises(gp.NoOpNameFound) as caught:
        results(sd)
    for cause in ("sru", "knn_mindistance", "ints=(7,)", "reads 1 of its arguments", "which side"):
        assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("op", "more", "arguments", "cause"),
    [
        ("maxpool2d", [], {"ints": [2, 2, 4, 4, 0, 0, 1, 1, 1, 0, 0]}, "can be negative"),
        ("conv2d", [np.ones((1, 1, 4, 1), np.float32)], {"ints": [-1, -1, 3, 3, 0, 0, 1, 1, 1, 0]}, "can be negative"),
        ("avgpool2d", [], {"ints": [2, 2, 1, 1, 0, 0, 1, 1, 2, 0, 0]}, "no causal padding"),
        ("matmul", [IMAGES.numpy()], {"bools": [True, False]}, "only as bools"),
        ("boolean_and", [IMAGES.numpy()], {}, "bit by bit"),
        ("top_k", [], {"ints": [1, 2]}, "whether to sort"),
        ("var", [], {"dimensions": [1]}, "corrects the bias"),
        ("std", [np.int32([])], {"properties": flags(biasCorrected=True, keepDims=False)}, "empty tensor of axes"),
        ("resize_nearest_neighbor", [], {"ints": [2, 3]}, "both orders"),
    ],
)
def test_arguments_that_could_give_another_result_in_nd4j(sd, results, op, more, arguments, cause):
    sd.op(op, sd.placeholder("x", IMAGES.numpy()), *more, **arguments)
    with pytest.raises(gp.GraphportError, match=cause):
        results(sd)


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("early.fb", bytes(encode(Record(), {})), "ops have no names"),
        ("graph.sdz", b"PK\3\4", "SameDiff's newer containers"),
        ("graph.sdnb", b"SDNB", "SameDiff's newer containers"),
        ("graph.fb", b"SDNB\0\0\0\1", "sdnb"),
    ],
)
def test_other_layouts(tmp_path, name, contents, cause):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(gp.GraphportError, match=cause):
        gp.load(tmp_path / name)


@pytest.mark.parametrize("rounds", [150, pytest.param(2000, marks=pytest.mark.slow)])
def test_random_damage_gives_a_refusal_or_a_model(sd, tmp_path, rounds):
    collatz(sd)
    sd.op("conv2d", sd.placeholder("x", IMAGES.numpy()), np.ones((1, 1, 4, 1), np.float32), ints=[1] * 8 + [0, 0])
    path = sd.write(tmp_path / "graph.fb")
    sound = path.read_bytes()
    chance = random.Random(0)
    refused = 0
    for _ in range(rounds):
        data = bytearray(sound)
        for _ in range(3):
            data[chance.randrange(len(data))] = chance.choice([0, 1, 2, 5, 127, 255])
        path.write_bytes(data)
        try:
            gp.inspect(path)
            gp.load(path)
        except gp.GraphportError:
            refused += 1
    assert rounds / 4 < refused < rounds
