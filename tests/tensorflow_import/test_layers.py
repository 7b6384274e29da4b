"""Convolutions, pools, normalizations, activations, recurrent cells and quantization, against TensorFlow."""

import numpy as np
import pytest

import graphport as gp
from tests.tensorflow_import.oracle import assert_close, check, load, load_graph_def, run, tf
from tests.tensorflow_import.sweep import Dice, sweep, with_gradients

raw = tf.raw_ops
SPECIAL = [-np.inf, -1e4, -20, -1, -1e-3, 0, 1e-3, 1, 6, 20, 1e4, np.inf, np.nan]


class Layout:
    def __init__(self, dice, rank):
        self.is_last = dice.pick(True, True, False)
        self.name = f"N{'DHW'[-rank:]}C" if self.is_last else f"NC{'DHW'[-rank:]}"

    def of(self, spatial, batch=1, channels=1):
        return [batch, *spatial, channels] if self.is_last else [batch, channels, *spatial]


def convolution(dice, rank, paddings=("SAME", "VALID", "EXPLICIT")):
    layout, steps = Layout(dice, rank), dice.ints(1, 3, rank)
    strides, dilations = dice.pick((steps, [1] * rank), (steps, [1] * rank), ([1] * rank, steps))
    given = {"strides": layout.of(strides), "dilations": layout.of(dilations), "padding": dice.pick(*paddings)}
    if given["padding"] == "EXPLICIT":
        pads = layout.of([dice.ints(0, 3, 2) for _ in range(rank)], [0, 0], [0, 0])
        given["explicit_paddings"] = np.ravel(pads).tolist()
    return layout, {**given, "data_format": layout.name}


@sweep(4)
def test_conv(dice):
    rank, dtype = dice.pick(2, 2, 3), dice.pick("float32", "float32", "float64")
    layout, given = convolution(dice, rank)
    x = dice.normal(*layout.of(dice.ints(7, 9, rank), dice.size(2), 3), dtype=dtype)
    # TensorFlow's 3-D kernels disagree with each other where a stride exceeds the kernel by 2.
    w = dice.normal(*dice.ints(rank - 1, 3, rank), 3, dice.int(1, 3), dtype=dtype)
    return with_gradients(lambda x, w: getattr(raw, f"Conv{rank}D")(input=x, filter=w, **given)), x, w


@sweep(2, shapes=("static", [[None] * 4, [None, None, 2, 6]]))
def test_grouped_conv(dice):
    layout, given = convolution(dice, 2)
    dtype, channels = dice.pick("float32", "float64"), dice.pick(4, 6)
    x = dice.normal(*layout.of(dice.ints(7, 9, 2), 2, channels), dtype=dtype)
    shape = layout.of([None, None], None, channels)
    w = dice.normal(*dice.ints(1, 3, 2), 2, 6, dtype=dtype)
    return lambda x, w: raw.Conv2D(input=tf.ensure_shape(x, shape), filter=w, **given), x, w


@sweep(2, shapes=("static", [[None] * 4, [None, None, 3, None]]))
def test_depthwise_conv(dice):
    (layout, given), dtype = convolution(dice, 2), dice.pick("float32", "float64")
    x = dice.normal(*layout.of(dice.ints(7, 9, 2), dice.int(1, 2), 3), dtype=dtype)
    w = dice.normal(*dice.ints(1, 3, 2), 3, dice.int(1, 2), dtype=dtype)
    given["dilations"] = [1] * 4  # without oneDNN, TensorFlow's CPU ignores them
    return with_gradients(lambda x, w: raw.DepthwiseConv2dNative(input=x, filter=w, **given)), x, w


CHANNELS_FIRST = {
    "conv": (lambda x, w, name: tf.nn.conv2d(x, w, (2, 1), "SAME", name), 2),
    "conv3d": (lambda x, w, name: tf.nn.convolution(x, w, 2, "SAME", name), 3),
    "depthwise": (lambda x, w, name: tf.nn.depthwise_conv2d(x, w, [1] * 4, "SAME", name), 2),
    "max": (lambda x, w, name: tf.nn.max_pool(x, (3, 2), (2, 1), "SAME", name), 2),
    "average": (lambda x, w, name: tf.nn.avg_pool(x, (3, 2, 2), 2, "SAME", name), 3),
}


@pytest.mark.parametrize(("layer", "rank"), CHANNELS_FIRST.values(), ids=CHANNELS_FIRST)
def test_channels_first(layer, rank):
    """Without oneDNN, TensorFlow's CPU has only channels last, so the expected values are computed in that."""
    dice, axes = Dice(0), "DHW"[-rank:]
    x, w = dice.normal(2, 3, *(5, 6, 4)[:rank]), dice.normal(*[2] * rank, 3, 2)
    first = with_gradients(lambda x, w: layer(x, w, f"NC{axes}"))
    inward, outward = [0, *range(2, rank + 2), 1], [0, rank + 1, *range(1, rank + 1)]
    last = with_gradients(lambda x, w: tf.transpose(layer(tf.transpose(x, inward), w, f"N{axes}C"), outward))
    got = run(load(first, x, w), {"x0:0": x, "x1:0": w})[-1]
    assert_close(got, [y.numpy() for y in last(tf.constant(x), tf.constant(w))])


@sweep()
def test_conv_with_any_batch(dice):
    rank, batch = dice.int(2, 3), dice.ints(1, 2, dice.int(1, 2))
    x, w = dice.normal(*batch, *dice.ints(4, 6, rank), 2), dice.normal(*dice.ints(1, 3, rank), 2, 3)
    given = {"strides": [1, *dice.ints(1, 2, rank), 1], "padding": dice.pick("SAME", "VALID"), "batch_dims": len(batch)}
    return lambda x, w: raw.Conv(input=x, filter=w, **given), x, w


def test_conv_gradients_from_whole_tensors():
    dice = Dice(0)
    x, w = dice.normal(2, *dice.ints(4, 6, 2), 2), dice.normal(*dice.ints(1, 3, 2), 2, 3)
    given = {"strides": [1, *dice.ints(1, 3, 2), 1], "padding": dice.pick("SAME", "VALID")}
    g = dice.normal(*raw.Conv2D(input=x, filter=w, **given).shape)
    ops = raw.Conv2DBackpropInputV2, raw.Conv2DBackpropFilterV2  # TensorFlow has no CPU kernel for these
    graph = load(lambda x, w, g: [gradient(input=x, filter=w, out_backprop=g, **given) for gradient in ops], x, w, g)
    want = [
        raw.Conv2DBackpropInput(input_sizes=x.shape, filter=w, out_backprop=g, **given).numpy(),
        raw.Conv2DBackpropFilter(input=x, filter_sizes=w.shape, out_backprop=g, **given).numpy(),
    ]
    assert_close(run(graph, {"x0:0": x, "x1:0": w, "x2:0": g})[-1], want)


@pytest.mark.parametrize(("dtype", "tol"), [("float16", 3e-2), ("int32", None)])
def test_conv_dtypes(dtype, tol):
    rng = np.random.default_rng(0)
    x, w = (rng.uniform(-3, 3, shape).astype(dtype) for shape in ((1, 5, 4, 2), (2, 3, 2, 3)))
    check(lambda x, w: tf.nn.conv2d(x, w, 2, "SAME"), x, w, tol=tol)


def test_fused_padding():
    dice, given = Dice(0), {"paddings": [[0, 0], [1, 2], [2, 0], [0, 0]], "strides": [1, 2, 1, 1], "padding": "SAME"}
    check(
        lambda x, w: [
            raw.FusedPadConv2D(input=x, filter=w, mode="REFLECT", **given),
            raw.FusedResizeAndPadConv2D(input=x, size=[7, 6], filter=w, mode="SYMMETRIC", **given),
        ],
        dice.normal(1, 4, 5, 2),
        dice.normal(3, 3, 2, 2),
        shapes=["static"],
    )


def test_layout_names():
    given = {"src_format": "NHWC", "dst_format": "WCNH"}
    arrays = np.int32([[-4, 1], [2, -1]]), np.int32([5, 6, 7, 8]), np.int64([[1, 2], [3, 4]])
    check(
        lambda axes, *sizes: [
            raw.DataFormatDimMap(x=axes, **given),
            *(raw.DataFormatVecPermute(x=x, **given) for x in sizes),
        ],
        *arrays,
        shapes=["static"],
    )


def test_images_with_no_rows():
    x, w = np.ones((1, 0, 5, 1), np.float32), np.ones((3, 3, 1, 2), np.float32)
    check(lambda x: [tf.nn.conv2d(x, w, 1, "SAME"), tf.nn.max_pool2d(x, 3, 1, "SAME")], x, shapes=["static"])


def test_depthwise_conv_needs_its_channels():
    x = np.ones((1, 3, 3, 1), np.float32)
    with pytest.raises(gp.GraphportError, match="number of channels must be known"):
        load(
            lambda x, w: raw.DepthwiseConv2dNative(input=x, filter=w, strides=[1] * 4, padding="SAME"),
            x,
            x,
            shapes="dynamic",
        )


@sweep(5)
def test_pool(dice):
    rank = dice.pick(2, 2, 3)
    layout, name = Layout(dice, rank), dice.pick("Max", "Avg") + ("Pool" if rank == 2 else "Pool3D")
    given = {key: layout.of(dice.ints(1, 4, rank)) for key in ("ksize", "strides")}
    given |= {"padding": dice.pick("SAME", "VALID"), "data_format": layout.name}
    x = dice.normal(*layout.of(dice.ints(4, 7, rank), dice.size(2), 2), dtype=dice.pick("float32", "float64"))
    return with_gradients(lambda x: getattr(raw, name)(**{"value" if name == "AvgPool" else "input": x}, **given)), x


@sweep(2)
def test_max_pool_variants(dice):
    x = dice.normal(2, 5, 6, 4, dtype=dice.pick("float32", "float16", "int32", "int64", "int8"))
    ksize, pads = [1, 3, 3, 1], [0, 0, *dice.ints(0, 2, 4), 0, 0]
    return lambda x: [
        raw.MaxPool(input=x, ksize=ksize, strides=[1, 2, 1, 1], padding="EXPLICIT", explicit_paddings=pads),
        raw.MaxPoolV2(input=x, ksize=ksize, strides=[1, 2, 2, 1], padding="SAME"),
    ], x


def test_max_pool_across_channels():
    x = np.random.default_rng(0).standard_normal((2, 3, 2, 6))
    check(lambda x: raw.MaxPool(input=x, ksize=[1, 1, 1, 3], strides=[1, 1, 1, 3], padding="VALID"), x)


@sweep(2)
def test_max_pool_with_argmax(dice):
    given = {key: [1, *dice.ints(1, 3, 2), 1] for key in ("ksize", "strides")}
    given |= {"padding": dice.pick("SAME", "VALID"), "include_batch_in_index": dice.flag()}
    dtype = dice.pick("float32", "float32", "float64", "float16", "int32", "int64", "uint8")
    x = dice.uniform(0, 4, 2, *dice.ints(3, 6, 2), 2, dtype="int8").astype(dtype)  # with many ties
    if "float" in dtype:
        x[x < 3] = dice.pick(-np.inf, 1)

    def pool(x):
        return raw.MaxPoolWithArgmax(input=x, **given)

    return with_gradients(pool) if "float" in dtype else pool, x


@sweep()
def test_max_pool_second_gradient(dice):
    given = {"ksize": [1, 2, 3, 1], "strides": [1, *dice.ints(1, 2, 2), 1], "padding": dice.pick("SAME", "VALID")}
    x, g = dice.normal(2, 2, 5, 4, 3)
    return (
        lambda x, g: raw.MaxPoolGradGrad(orig_input=x, orig_output=raw.MaxPool(input=x, **given), grad=g, **given),
        x,
        g,
    )


@sweep(2)
def test_patches(dice):
    rank = dice.pick(2, 2, 3)
    given = {key: [1, *dice.ints(1, 3, rank), 1] for key in ("ksizes", "strides")}
    given["padding"] = dice.pick("SAME", "VALID")
    x = dice.normal(dice.size(2), *dice.ints(5, 7, rank), 2, dtype=dice.pick("float32", "float64", "int32", "uint8"))
    if rank == 3:
        return lambda x: raw.ExtractVolumePatches(input=x, **given), x
    given["rates"] = [1, *dice.ints(1, 2, 2), 1]
    return lambda x: raw.ExtractImagePatches(images=x, **given), x


@sweep()
def test_dilation(dice):
    given = {key: [1, *dice.ints(1, 2, 2), 1] for key in ("rates", "strides")}
    given["padding"], dtype = dice.pick("SAME", "VALID"), dice.pick("float32", "float64")
    x, w = dice.normal(2, *dice.ints(5, 7, 2), 2, dtype=dtype), dice.normal(*dice.ints(1, 3, 2), 2, dtype=dtype)
    return with_gradients(lambda x, w: raw.Dilation2D(input=x, filter=w, **given)), x, w


@sweep(2)
def test_bias(dice):
    layout, dtype = dice.pick("NHWC", "NCHW"), dice.pick("float32", "float64")
    x = dice.normal(dice.size(2), *dice.ints(1, 3, dice.int(1, 4)), dtype=dtype)
    bias = dice.normal(x.shape[-1 if layout == "NHWC" else 1], dtype=dtype)
    return with_gradients(lambda x, bias: raw.BiasAdd(value=x, bias=bias, data_format=layout)), x, bias


@sweep(3)
def test_batch_norm(dice):
    rank, version = dice.pick(2, 2, 3), dice.pick("", "V2", "V3", "V3")
    layout = Layout(dice, rank)
    given = {"is_training": dice.flag(), "exponential_avg_factor": dice.pick(1.0, 0.3), "epsilon": dice.pick(1e-3, 0.1)}
    x = dice.normal(*layout.of(dice.ints(1, 3, rank), 2, 3), dtype=dice.pick("float32", "float32", "float16"))

    def normalize(x, scale, offset, mean, variance):
        statistics = {"mean": mean, "variance": variance, "data_format": layout.name}
        return getattr(raw, f"FusedBatchNorm{version}")(x=x, scale=scale, offset=offset, **statistics, **given)[:3]

    return with_gradients(normalize), x, *dice.normal(3, 3), dice.uniform(0.5, 2, 3)


def test_batch_norm_of_early_graphs():
    """TensorFlow no longer runs this op, so its node is made by hand."""
    arrays = [Dice(0).normal(2, 3, 3, 4), *Dice(1).uniform(0.5, 2, 4, 4)]
    with tf.Graph().as_default() as graph:
        names = [tf.compat.v1.placeholder(tf.float32, x.shape, f"x{k}").op.name for k, x in enumerate(arrays)]
    graph_def = graph.as_graph_def()
    node = graph_def.node.add(name="y", op="BatchNormWithGlobalNormalization", input=names)
    node.attr["T"].type, node.attr["variance_epsilon"].f = tf.float32.as_datatype_enum, 0.5
    node.attr["scale_after_normalization"].b = True
    got = run(load_graph_def(graph_def), dict(zip(names, arrays)), export=False)[0]
    assert_close(got, [tf.nn.batch_normalization(*map(tf.constant, arrays), 0.5).numpy()])


@sweep()
def test_lrn(dice):
    given = {
        "depth_radius": dice.int(0, 4),
        "bias": dice.pick(1, 2.5),
        "alpha": dice.pick(1e-3, 1),
        "beta": dice.pick(0.5, 0.75, 1),
    }
    return with_gradients(lambda x: raw.LRN(input=x, **given)), dice.normal(2, 2, 3, dice.int(1, 7))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_activations(dtype):
    names = ["relu", "relu6", "elu", "selu", "softplus", "softsign", "leaky_relu"]
    x = np.array(SPECIAL, dtype)
    check(lambda x: [getattr(tf.nn, name)(x) for name in names] + [tf.nn.leaky_relu(x, -1.5)], x, shapes=["dynamic"])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "int64"])
def test_integer_activations(dtype):
    check(lambda x: [tf.nn.relu(x), tf.nn.relu6(x)], np.arange(-3, 9).astype(dtype), shapes=["dynamic"])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_elementwise_gradients(dtype):
    def gradients(x, g):
        of_inputs = ["Relu", "Relu6", "LeakyRelu", "Softplus", "Softsign"]
        return [
            *(getattr(raw, f"{name}Grad")(gradients=g, features=x) for name in of_inputs),
            *(getattr(raw, f"{name}Grad")(gradients=g, outputs=x) for name in ("Elu", "Selu")),
            *(getattr(raw, f"{name}Grad")(y=x, dy=g) for name in ("Tanh", "Sigmoid", "Sqrt", "Rsqrt", "Reciprocal")),
        ]

    x = np.array(SPECIAL[1:-2], dtype)
    check(gradients, x, np.linspace(-2, 3, x.size, dtype=dtype), shapes=["dynamic"])


@sweep(2)
def test_softmax_and_losses(dice):
    logits, labels = dice.normal(2, dice.size(3), 4, dtype=dice.pick("float16", "float32", "float64"))
    classes = dice.uniform(0, 4, len(logits), dtype=dice.pick("int32", "int64"))
    return (
        lambda x, labels, classes: [
            tf.nn.softmax(x),
            tf.nn.log_softmax(x),
            tf.nn.l2_loss(x),
            raw.SoftmaxCrossEntropyWithLogits(features=x, labels=labels),
            raw.SparseSoftmaxCrossEntropyWithLogits(features=x, labels=classes),
        ],
        logits,
        labels,
        classes,
    )


def test_softmax_of_masked_rows():
    x = np.array([[0, -np.inf, 1], [-np.inf] * 3, [1e30, 0, 0], [np.nan, 0, 0], [np.inf, 0, 0]], np.float32)
    check(lambda x: [tf.nn.softmax(x), tf.nn.log_softmax(x)], x, shapes=["dynamic"])


@sweep(2)
def test_lstm(dice):
    names, version = ("x", "cs_prev", "h_prev", "w", "wci", "wcf", "wco", "b"), dice.pick("Cell", "", "V2")
    given = {"use_peephole": dice.flag(), "cell_clip": dice.pick(-1, 0.5)}
    given |= {} if version == "V2" else {"forget_bias": dice.pick(0, 1)}
    weights = [*dice.normal(2, 2, 3), dice.normal(7, 12), *dice.normal(3, 3), dice.normal(12)]

    def cell(g, *xs):
        inputs = dict(zip(names, xs))
        results = raw.LSTMBlockCell(**inputs, **given)
        kept = dict(zip(results._fields[:-1], results))
        return results, raw.LSTMBlockCellGrad(
            **inputs, **kept, cs_grad=g[0], h_grad=g[1], use_peephole=given["use_peephole"]
        )

    def unrolled(length, *xs):
        results = getattr(raw, f"BlockLSTM{version}")(seq_len_max=length, **dict(zip(names, xs)), **given)
        kept = {**dict(zip(names, xs)), **results._asdict(), "cs_grad": results.cs * 2, "h_grad": results.h - 1}
        dx, *gradients = getattr(raw, f"BlockLSTMGrad{version}")(
            seq_len_max=length, **kept, use_peephole=given["use_peephole"]
        )
        return results.h, results.cs, dx, gradients, [gate[:length] for gate in results]  # the rest is never written

    if version == "Cell":
        return cell, dice.normal(2, 2, 3), dice.normal(2, 4), *weights
    return unrolled, np.int64(dice.int(1, 4)), dice.normal(4, 2, 4), *weights


@sweep()
def test_gru(dice):
    names, shapes = ("x", "h_prev", "w_ru", "w_c", "b_ru", "b_c"), ((2, 4), (2, 3), (7, 6), (7, 3), (6,), (3,))

    def cell(g, *xs):
        given = dict(zip(names, xs))
        r, u, c, h = raw.GRUBlockCell(**given)
        return r, u, c, h, raw.GRUBlockCellGrad(**given, r=r, u=u, c=c, d_h=g)

    return cell, dice.normal(2, 3), *(dice.normal(*shape) for shape in shapes)


@sweep()
def test_greedy_decoder(dice):
    given = {"merge_repeated": dice.flag(), "blank_index": dice.pick(-1, 0, -2)}
    logits, lengths = dice.normal(6, 3, 3), np.array(dice.ints(0, dice.pick(0, 6, 6, 6), 3), np.int32)
    return lambda x, n: raw.CTCGreedyDecoder(inputs=x, sequence_length=n, **given), logits, lengths


@sweep(2, tol=1e-6)
def test_fake_quantization(dice):
    given = {"num_bits": dice.pick(2, 4, 8, 16), "narrow_range": dice.flag()}
    x = np.concatenate([dice.normal(20, 3) * 3, np.arange(-30, 30, dtype=np.float32).reshape(20, 3) / 8])
    low, shape = dice.pick(-6, -1, -0.3, 0, 0.5), dice.pick((), (3,))
    least = dice.uniform(-3, 0.5, *shape) * dice.pick(0, 1, 1)
    most = np.asarray(least + dice.uniform(1, 4, *shape) * least.any(), np.float32)
    by_vars = raw.FakeQuantWithMinMaxVarsPerChannel if shape else raw.FakeQuantWithMinMaxVars

    def quantize(x, least, most):
        fixed = raw.FakeQuantWithMinMaxArgs(inputs=x, min=low, max=low + 2, **given)
        varying = by_vars(inputs=x, min=least, max=most, **given)
        return fixed + varying, fixed, varying

    return with_gradients(quantize), x, least, most


@sweep(2)
def test_quantize_and_dequantize(dice):
    axis, dtype = dice.pick(-1, 0, 1), dice.pick("float32", "float64")
    given = {"signed_input": dice.flag(), "range_given": dice.flag(), "narrow_range": dice.flag(), "axis": axis}
    given |= {"num_bits": dice.pick(3, 8), **dice.pick({}, {"round_mode": "HALF_UP"})}
    name, shape = dice.pick("V2", "V3", "V4"), () if axis < 0 else (4,)
    bounds = dice.uniform(-2, 0, *shape, dtype=dtype), dice.uniform(0, 2, *shape, dtype=dtype)

    def quantize(x, least, most):
        return getattr(raw, f"QuantizeAndDequantize{name}")(input=x, input_min=least, input_max=most, **given)

    return with_gradients(quantize) if name == "V4" else quantize, dice.normal(4, 4, 3, dtype=dtype), *bounds


@sweep(2)
def test_real_quantization(dice):
    axis, kind = dice.pick(-1, -1, 1), dice.pick(tf.qint8, tf.quint8, tf.qint16, tf.quint16)
    given = {"mode": dice.pick("MIN_COMBINED", "MIN_FIRST", "SCALED"), "narrow_range": dice.flag(), "axis": axis}
    shape, rounding = () if axis < 0 else (4,), dice.pick("HALF_AWAY_FROM_ZERO", "HALF_TO_EVEN")

    def round_trip(x, least, most):
        levels, least, most = raw.QuantizeV2(
            input=x, min_range=least, max_range=most, T=kind, round_mode=rounding, **given
        )
        return least, most, raw.Dequantize(input=levels, min_range=least, max_range=most, **given)

    return round_trip, dice.normal(3, 4, 3), dice.uniform(-2, 0.2, *shape), dice.uniform(0.3, 2, *shape)
