"""Each case is built as an importer would, and must compute the same after the passes, with just the ops listed."""

import math

import numpy as np
import pytest

import graphport as gp
from graphport.ir import arange, channels_first, channels_last, concat, cond, full, loop, op, vector, weight, where
from graphport.maths.blocks import batch_to_space, space_to_batch
from graphport.passes.pipelines import optimize, optimize_for_inference
from graphport.schemas import nd4j
from tests.passes.helper import build, check, ops, random, w

IMAGES, TOKENS = ("n", 4, "h", "w"), ("n", "t", 4)


def conv(x, bias=False, **given):
    kernel = w(*[3] * (x.rank - 2), x.shape[1], 4).transpose(-1, -2, *range(x.rank - 2))
    return op.Conv(x, kernel, w(4) if bias else None, **given)


def keras_batch_norm(x):
    factor = op.Reciprocal(op.Sqrt(abs(w(4)) + 1e-3)) * w(4)
    return channels_first(channels_last(x) * factor + (w(4) - w(4) * factor))


def batch_norm(x):
    return op.BatchNormalization(x, w(x.shape[1]), w(x.shape[1]), w(x.shape[1]), abs(w(x.shape[1])))


def moments(x):
    mean = x.mean(-1, keepdims=True)
    return mean, nd4j.squaredsubtract(x, nd4j.stop_gradient(mean)).mean(-1, keepdims=True)


def keras_2_layer_norm(x):
    mean, variance = moments(x)
    factor = op.Reciprocal(op.Sqrt(variance + 1e-3)) * w(4)
    return x * factor + (w(1, 1, 4) - mean * factor)


def keras_3_layer_norm(x):
    centered = x - x.mean(-1, keepdims=True)
    drift = centered.mean(-1, keepdims=True)
    variance = op.Max((centered * centered).mean(-1, keepdims=True) - drift * drift, 0.0)
    return centered * (op.Reciprocal(op.Sqrt(variance + 1e-3)) * w(4)) + w(4)


def plain_norm(x, axes=-1):
    centered = x - x.mean(axes, keepdims=True)
    return centered / op.Sqrt((centered**2).mean(axes, keepdims=True) + 1e-5)


def dilated(x, blocks, **given):
    """With a convolution of one more axis than there are blocks, as TensorFlow's conv1d has."""
    x = space_to_batch(channels_last(x), blocks=blocks)
    x = channels_last(conv(channels_first(x), **given)) if len(blocks) > 1 else conv1d(x)
    return channels_first(batch_to_space(x, blocks=blocks))


def conv1d(x):
    return channels_last(op.Conv(channels_first(x.unsqueeze(1)), w(4, 4, 1, 2))).squeeze(1)


def dense(x):
    sizes = x.dims().astype(np.int32)
    return (x.reshape(-1, 4) @ w(4, 3)).reshape(concat([sizes[:2], vector(3).astype(np.int32)]))


def relu6(x):
    return op.Clip(x, 0.0, 6.0)


# name: (model, its input's shape, the ops left)
KEEPING_WEIGHTS = {
    "repeats": (lambda x: op.Tanh(x * 2) + op.Tanh(x * 2), TOKENS, "Mul Tanh Add"),
    "attributes differ": (lambda x: op.Elu(x, alpha=1.0) + op.Elu(x, alpha=2.0), TOKENS, "Elu Elu Add"),
    "neutral": (lambda x: op.Tanh(op.Identity(-(-(x * 1) / 1)) - 0), TOKENS, "Tanh"),
    "adding zero clears a sign": (lambda x: x + 0, TOKENS, "Add"),
    "ones that broadcast": (lambda x: x * np.ones((2, 1, 1, 1), "float32"), TOKENS, "Mul"),
    "lossless casts": (lambda x: op.Tanh(x.astype("float64").astype("float32")), TOKENS, "Tanh"),
    "lossy casts": (lambda x: x.astype("int32").astype("float32"), TOKENS, "Cast Cast"),
    "only a shape is wanted": (lambda x: full(op.Tanh(x).dims(), 1, x.dtype), TOKENS, "Shape ConstantOfShape"),
    "reshapes": (lambda x: op.Tanh(x.unsqueeze(0).reshape(-1, 4).reshape(x.dims())), TOKENS, "Tanh"),
    "only row": (lambda x: op.Tanh(x[None][-1]), TOKENS, "Tanh"),
    "a part of a state of zeros": (
        lambda x: op.RNN(x, w(1, 3, 4), w(1, 3, 3), None, None, full([2, x.dim(1), 3], 0, x.dtype)[1:], hidden_size=3),
        TOKENS,
        "RNN",
    ),
    "dense": (dense, TOKENS, "MatMul"),
    "mask": (lambda x: where(full(x.dims(), 1, bool) & (x[:, :, :1] > 0), x, 0), TOKENS, "Slice Greater Where"),
    "gelu": (lambda x: 0.5 * x * (1 + op.Erf(x / math.sqrt(2))), TOKENS, "Gelu"),
    "gelu of a sum": (lambda x: (y := x + w(4)) * (op.Erf(y * 0.70710678) * 0.5 + 0.5), TOKENS, "Add Gelu"),
    "tanh gelu": (lambda x: x * (0.5 * (1 + op.Tanh(0.7978845608 * (x + 0.044715 * x**3)))), TOKENS, "Gelu"),
    "not quite gelu": (lambda x: 0.5 * x * (1 + op.Erf(x / 1.414)), TOKENS, "Mul Div Erf Add Mul"),
    "hard sigmoid": (lambda x: relu6(x + 3) / 6, TOKENS, "HardSigmoid"),
    "hard swish": (lambda x: x * (relu6(x + 3) * (1 / 6)), TOKENS, "HardSwish"),
    "hard swish, divided last": (lambda x: x * relu6(op.Relu(x + 3)) / 6, TOKENS, "HardSwish"),
    "keras 2 layer norm": (keras_2_layer_norm, TOKENS, "Reshape LayerNormalization"),
    "keras 3 layer norm": (keras_3_layer_norm, TOKENS, "LayerNormalization"),
    "plain layer norm": (lambda x: plain_norm(x) * w(4) + w(4), TOKENS, "LayerNormalization"),
    "two-axis norm": (lambda x: plain_norm(x, [1, 2]) * w(4), ("n", 3, 4), "LayerNormalization Mul"),
    "inner-axis norm": (lambda x: plain_norm(x, 1), ("n", 3, 4), "ReduceMean Sub Pow ReduceMean Add Sqrt Div"),
}

FOR_INFERENCE = {
    "keras batch norm": (lambda x: keras_batch_norm(conv(x)), IMAGES, "Conv"),
    "fused batch norm": (lambda x: batch_norm(conv(x, bias=True)), IMAGES, "Conv"),
    "arithmetic": (lambda x: w(4, 1, 1) - (conv(x) - w(1, 4, 1, 1)) / w(4, 1, 1) * 3, IMAGES, "Conv"),
    "grouped transposed": (lambda x: batch_norm(op.ConvTranspose(x, w(4, 3, 2, 2), group=2)), IMAGES, "ConvTranspose"),
    "gemm": (lambda x: batch_norm(x @ w(4, 3) + w(3)), ("n", 4), "Gemm"),
    "transposed gemm": (lambda x: op.Gemm(x, w(4, 4), transB=1, alpha=2.0) * w(4), ("n", 4), "Gemm"),
    "layer scale": (lambda x: (x @ w(4, 4) + w(4)) * w(4), TOKENS, "MatMul Add"),
    "a second reader": (lambda x: (y := conv(x)) * w(4, 1, 1) * y, IMAGES, "Conv Mul Mul"),
    "not by channel": (lambda x: conv(x) * w(4), (1, 4, 6, 6), "Conv Mul"),
    "infinite scale": (lambda x: conv(x) / np.zeros((4, 1, 1), "float32"), IMAGES, "Conv Div"),
    "lone batch norm": (lambda x: keras_batch_norm(x), IMAGES, "BatchNormalization"),
    "pad": (lambda x: conv(op.Pad(x, [0, 0, 1, 0, 0, 0, 2, 3]), pads=[1, 0, 0, 1]), IMAGES, "Conv"),
    "pad with ones": (lambda x: conv(op.Pad(x, [0, 0, 1, 1] * 2, 1.0)), IMAGES, "Pad Conv"),
    "pool": (lambda x: op.MaxPool(op.Pad(op.Relu(x), [0, 0, 1, 1] * 2), kernel_shape=[2, 2]), IMAGES, "Relu MaxPool"),
    "pool of negatives": (
        lambda x: op.MaxPool(op.Pad(x, [0, 0, 1, 1] * 2), kernel_shape=[2, 2]),
        IMAGES,
        "Pad MaxPool",
    ),
    "crop": (lambda x: conv(x, pads=[2, 2, 2, 3], strides=[1, 2])[:, :, 1:, :-1], (1, 4, 6, 6), "Conv"),
    "deep crop": (lambda x: conv(x, pads=[1] * 4)[:, :, 2:], (1, 4, 6, 6), "Conv Slice"),
    "dilated": (lambda x: dilated(x, (2, 1)), IMAGES, "Conv"),
    "dilated 1-D": (lambda x: dilated(x, (3,)), ("n", 4, "h"), "Unsqueeze Conv Squeeze"),
    "1-D": (
        lambda x: channels_first(conv1d(op.Relu(conv1d(channels_last(x)) + w(4)))),
        ("n", 4, "h"),
        "Unsqueeze Conv Relu Conv Squeeze",
    ),
    "global pool": (lambda x: op.Relu(conv(x)).mean([2, 3], keepdims=True), IMAGES, "Conv Relu GlobalAveragePool"),
    "weights": (lambda x: x + op.Exp(concat([w(1), w(3)])[::-1]), TOKENS, "Add"),
    "no blow-up": (lambda x: x + (w(300, 1) * w(300)).sum(), TOKENS, "Mul ReduceSum Add"),
    "tied weights": (lambda x: (t := w(5000, 4))[x.dims()] @ t.transpose(), TOKENS, None),
    "in a branch": (
        lambda x: cond(x.sum() > 0, lambda: [batch_norm(conv(x))], lambda: [conv(x) * 2]),
        IMAGES,
        "ReduceSum Greater If Conv Conv",
    ),
}


@pytest.mark.parametrize("name", KEEPING_WEIGHTS)
def test_optimize(name):
    model, shape, left = KEEPING_WEIGHTS[name]
    graph = build(model, shape)
    result = check(optimize, graph)
    assert sorted(ops(result).elements()) == sorted(left.split())
    assert all(array is graph.weights[name] for name, array in result.weights.items())


@pytest.mark.parametrize("name", KEEPING_WEIGHTS | FOR_INFERENCE)
def test_optimize_for_inference(name):
    model, shape, left = (KEEPING_WEIGHTS | FOR_INFERENCE)[name]
    graph = build(model, shape)
    result = check(optimize_for_inference, graph)
    assert sum(x.nbytes for x in result.weights.values()) <= sum(x.nbytes for x in graph.weights.values()) + 200
    if name in FOR_INFERENCE and left:
        assert sorted(ops(result).elements()) == sorted(left.split())


def test_a_padded_convolution_between_blocks_is_no_dilation():
    graph = check(optimize_for_inference, build(lambda x: dilated(x, (2, 1), pads=[1] * 4), IMAGES))
    assert "Reshape" in ops(graph)


@pytest.mark.parametrize("shape", [(1, 4, 7, 6), IMAGES])
def test_strides_move_up_a_residual_block(shape):
    def model(x):
        inner = op.Conv(op.Relu(conv(x, pads=[1] * 4)), w(4, 4, 1, 1)).assume(x.shape)
        y = op.Relu(x + inner * w(4, 1, 1))
        return [op.Conv(y, w(size, 4, 1, 1), strides=[2, 3]) for size in (2, 3)]

    graph = check(optimize_for_inference, build(model, shape))
    strides = [
        (node.op_type, node.attributes.get_ints("strides")) for node in graph.nodes() if "strides" in node.attributes
    ]
    assert [(kind, list(each)) for kind, each in strides] == [("Conv", [2, 3]), ("AveragePool", [2, 3])]


@pytest.mark.parametrize("other", [lambda y: y, op.Tanh, lambda y: op.Conv(y, w(2, 4, 1, 1), strides=[3, 3])])
def test_strides_stay_where_another_reader_needs_more(other):
    graph = build(lambda x: [op.Conv(y := op.Relu(conv(x)), w(2, 4, 1, 1), strides=[2, 2]), other(y)], IMAGES)
    assert "strides" not in next(check(optimize_for_inference, graph).nodes()).attributes


@pytest.mark.parametrize(("counted", "order"), [(0, ["AveragePool", "Conv"]), (1, ["Conv", "AveragePool"])])
def test_a_pool_goes_ahead_of_a_pointwise_convolution(counted, order):
    def model(x):
        y = op.Conv(x, w(2, 4, 1, 1), w(2))
        return op.AveragePool(y, kernel_shape=[2, 2], strides=[2, 2], pads=[1] * 4, count_include_pad=counted)

    assert list(ops(check(optimize_for_inference, build(model, IMAGES)))) == order


EINSUMS = [
    "abc,cde->abde",
    "aecd,abcd->acbe",
    "acbe,aecd->abcd",
    "abcd,cde->abe",
    "ab,b->a",
    "a,a->",
    "a,ab->b",
    "abc,abc->a",
    "abcd,aedf->afbce",
    "...ab,...cb->...ca",
    "ba,cb",
]


@pytest.mark.parametrize("dynamic", ["", "ab"])
@pytest.mark.parametrize("equation", EINSUMS)
def test_einsum(equation, dynamic):
    sizes = {"a": "n", "b": "t"} if dynamic else {}
    terms = equation.replace("...", "g").split("->")[0].split(",")
    shapes = [[sizes.get(letter, 2 + "abcdefg".index(letter) % 3) for letter in term] for term in terms]
    graph = check(optimize, build(lambda a, b: op.Einsum(a, b, equation=equation), *shapes))
    assert "Einsum" not in ops(graph)


def test_random_ops_are_neither_merged_nor_folded():
    graph = build(lambda x: op.RandomNormalLike(k := w(4)) - op.RandomNormalLike(k) + x, (4,))
    optimize_for_inference(graph)
    assert ops(graph)["RandomNormalLike"] == 2


def test_quantized_weights_stay_small():
    def model(x):
        stored = weight("q", np.ones((100, 100), np.int8))
        return x @ op.DequantizeLinear(stored, np.float32(0.5)), x @ weight("c", stored.known).astype("float32")

    weights = check(optimize_for_inference, build(model, ("n", 100))).weights
    assert weights["q"].dtype == weights["c"].dtype == np.int8


def test_weights_keep_their_names_flags_and_memory():
    def model(x):
        kernel = w(3, 3, 4, 4, name="kernel")
        kernel.value.metadata_props["trainable"] = "false"
        y = op.Conv(x, kernel.transpose(3, 2, 0, 1)) + w(4, name="bias").reshape(4, 1, 1)
        return y * weight("a", np.ones(4, "float32")) * weight("b", np.ones(4, "float32"))

    graph = build(model, (1, 4, 6, 6))
    result = check(optimize_for_inference, graph)
    assert sorted(result.weights) == ["a", "b", "bias", "kernel"]
    assert result.model.graph.initializers["kernel"].metadata_props == {"trainable": "false"}
    assert np.shares_memory(result.weights["kernel"], graph.weights["kernel"])


def test_a_folded_node_gives_up_its_name():
    with gp.GraphBuilder() as builder:
        builder.name(product := conv(builder.input("x", "float32", IMAGES)), "conv:0")
        builder.name(biased := product + w(4, 1, 1), "bias:0")
        graph = builder.build({"y": op.Relu(biased)})
    assert [node.outputs[0].name for node in check(optimize_for_inference, graph).nodes()] == ["bias:0", "y"]


def test_the_same_model_gives_the_same_bytes(tmp_path):
    def model(x):
        (y,) = loop(lambda i, s: (None, [keras_3_layer_norm(s) + i.astype("float32")], []), [x], trips=2)
        return dense(y) + arange(3).astype("float32") * random(3)

    for name in "ab":
        gp.save(build(model, (None, None, 4)), tmp_path / f"{name}.onnx")
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()
