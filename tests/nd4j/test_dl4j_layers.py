"""The layers that no recording covers, against PyTorch."""

import numpy as np
import pytest

import graphport as gp
from tests.nd4j import zips
from tests.nd4j.zips import activation, dense, layer, preprocessor, sequence

torch = pytest.importorskip("torch")
F = torch.nn.functional

LAST = {"cnn2dDataFormat": "NHWC"}


def window(kernel, stride=None, padding=None, **settings):
    rank = len(kernel)
    return {"kernelSize": kernel, "stride": stride or [1] * rank, "padding": padding or [0] * rank, **settings}


def rational_tanh(x):
    y = 2 * x / 3
    return 1.7159 * y.sign() * (1 - 1 / (1 + y.abs() + y**2 + 1.41645 * y**4))


ACTIVATIONS = [
    (activation("Cube"), lambda x: x**3),
    (activation("ELU", alpha=0.5), lambda x: F.elu(x, 0.5)),
    (activation("GELU", precise=False), lambda x: x * torch.sigmoid(1.702 * x)),
    (activation("GELU", precise=True), lambda x: x / 2 * (1 + torch.tanh(0.7978846 * (x + (0.044715 * x) ** 3)))),
    (activation("HardSigmoid"), lambda x: (0.2 * x + 0.5).clamp(0, 1)),
    (activation("HardTanH"), F.hardtanh),
    (activation("LReLU", alpha=0.3), lambda x: F.leaky_relu(x, 0.3)),
    (activation("Mish"), F.mish),
    (activation("RationalTanh"), rational_tanh),
    (activation("RectifiedTanh"), lambda x: x.tanh().relu()),
    (activation("ReLU", max=2.0, threshold=None, negativeSlope=0.1), lambda x: F.leaky_relu(x, 0.1).clamp(max=2)),
    (activation("ReLU", threshold=1.0, negativeSlope=0.5), lambda x: torch.where(x >= 1, x, (x - 1) / 2)),
    (activation("RReLU", l=0.2, u=0.4), lambda x: x.clamp(min=0.3)),
    (activation("SELU"), F.selu),
    (activation("SoftPlus"), F.softplus),
    (activation("SoftSign"), F.softsign),
    (activation("Swish"), F.silu),
    (activation("ThresholdedReLU", theta=0.7), lambda x: F.threshold(x, 0.7, 0)),
    ({"SWISH": {}}, F.silu),
]


@pytest.mark.parametrize(("described", "function"), ACTIVATIONS)
def test_activation(check, described, function):
    x = 3 * torch.randn(5, 8)
    check(dense(8, 8, described, hasBias=False), [torch.eye(8)], x, function(x))


def test_the_oldest_files_name_layers_by_key_and_activations_by_string(check):
    x, w, b = torch.randn(2, 3), torch.randn(4, 3), torch.randn(4)
    old = {"dense": {"activationFunction": "leakyrelu", "nin": 3, "nout": 4, "dropOut": 0.5, "rmsDecay": "NaN"}}
    check(
        {"confs": [{"layer": old, "useDropConnect": False}], "backprop": True},
        [w, b],
        x,
        F.leaky_relu(F.linear(x, w, b)),
    )


def test_layer_norm_comes_before_the_bias(check):
    x, w, b, gain = torch.randn(2, 3), torch.randn(4, 3), torch.randn(4), torch.randn(4)
    check(dense(3, 4, hasLayerNorm=True), [w, b, gain], x, F.layer_norm(F.linear(x, w), [4], gain, b, eps=0))


def test_layers_with_parameters_that_only_training_reads(check):
    x, w1, b1, w2, b2 = torch.randn(2, 3), torch.randn(4, 3), torch.randn(4), torch.randn(2, 4), torch.randn(2)
    network = sequence(
        layer("AutoEncoder", "Sigmoid", nin=3, nout=4, corruptionLevel=0.3),
        layer("CenterLossOutputLayer", "Softmax", nin=4, nout=2, alpha=0.1, **{"lambda": 0.1}),
    )
    expected = F.linear(F.linear(x, w1, b1).sigmoid(), w2, b2).softmax(1)
    check(network, [w1, b1, torch.randn(3), w2, b2, torch.randn(8)], x, expected)


def test_variational_autoencoder_gives_the_mean(check):
    x, encoder, mean = torch.randn(2, 5), torch.nn.Linear(5, 4), torch.nn.Linear(4, 2)
    unread = [torch.nn.Linear(*sizes) for sizes in ((4, 2), (2, 3), (3, 2 * 2 + 3))]
    kinds = [
        {"@class": f"{zips.CONF}.layers.variational.{kind}ReconstructionDistribution"}
        for kind in ("Gaussian", "Bernoulli")
    ]
    described = layer(
        "variational.VariationalAutoencoder",
        "TanH",
        nin=5,
        nout=2,
        encoderLayerSizes=[4],
        decoderLayerSizes=[3],
        pzxActivationFn=activation("Sigmoid"),
        outputDistribution={"Composite": {"distributionSizes": [2, 3], "reconstructionDistributions": kinds}},
    )
    coefficients = [each.data for part in (encoder, mean, *unread) for each in part.parameters()]
    check(described, coefficients, x, mean(encoder(x).tanh()).sigmoid())


def test_one_class_output_and_elementwise_product(check):
    x, scale, shift, w, v = torch.randn(2, 3), torch.randn(3), torch.randn(3), torch.randn(4), torch.randn(4, 3)
    one_class = {**layer("", "Sigmoid", nin=3, nout=1, hiddenSize=4), "@class": f"{zips.CONF}.ocnn.OCNNOutputLayer"}
    network = sequence(layer("misc.ElementWiseMultiplicationLayer", "TanH", nin=3, nout=3), one_class)
    check(network, [scale, shift, w, v, [0.1]], x, F.linear((x * scale + shift).tanh(), v).sigmoid() @ w)


def test_prelu_with_a_shared_axis(check):
    x, slopes = torch.randn(2, 3, 4, 5), torch.randn(3, 1, 5)
    described = layer("PReLULayer", inputShape=[3, 4, 5], sharedAxes=[2])
    check(described, [slopes.permute(2, 1, 0)], x, torch.where(x < 0, x * slopes, x))


def test_embeddings(check):
    table, b, ids = torch.randn(7, 3), torch.randn(3), torch.randint(7, (2, 4))
    described = layer("EmbeddingLayer", "TanH", nin=7, nout=3, hasBias=True)
    check(described, [table.T, b], ids[:, :1].float(), (table[ids[:, 0]] + b).tanh())
    described = layer("EmbeddingSequenceLayer", "Identity", nin=7, nout=3, hasBias=False, inputLength=1)
    check(described, [table.T], ids.float(), table[ids].transpose(1, 2))
    check(
        {**described, "outputFormat": "NWC"}, [table.T], ids[:, None].float(), table[ids], shapes={"input": [2, 1, 4]}
    )


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize("use_log", [False, True])
def test_batch_norm(check, is_last, use_log):
    x, gamma, beta, mean, var = torch.randn(2, 3, 4, 5), *torch.randn(3, 3), torch.rand(3) + 0.1
    expected = F.batch_norm(x, mean, var, gamma, beta, eps=1e-3)
    described = layer("BatchNormalization", "ReLU", nin=3, nout=3, eps=1e-3, useLogStd=use_log, minibatch=True)
    if is_last:
        described["cnn2DFormat"] = "NHWC"
        x, expected = x.movedim(1, -1), expected.movedim(1, -1)
    stored = var.sqrt().log10() if use_log else var
    check(described, [gamma, beta, mean, stored], x, expected, shapes={"input": x.shape})


@pytest.mark.parametrize(("gamma", "beta", "scale", "shift"), [(2.0, 3.0, 2, 3), (2.0, 0.0, 1, 0)])
def test_locked_batch_norm(check, gamma, beta, scale, shift):
    x, mean, var = torch.randn(2, 3), torch.randn(3), torch.rand(3) + 0.1
    locked = layer("BatchNormalization", nin=3, nout=3, lockGammaBeta=True, gamma=gamma, beta=beta)
    network = sequence(locked, dense(3, 3, hasBias=False))
    check(network, [mean, var, torch.eye(3)], x, F.batch_norm(x, mean, var) * scale + shift)


def test_local_response_norm(check):
    x = torch.randn(2, 7, 3, 3)
    described = layer("LocalResponseNormalization", k=2.0, n=5.0, alpha=0.1, beta=0.75)
    check(described, [], x, F.local_response_norm(x, 5, 0.1 * 5, 0.75, 2), shapes={"input": x.shape})


def test_dilated_convolution_with_its_channels_last(check):
    x, w, b = torch.randn(2, 3, 9, 8), torch.randn(4, 3, 3, 2), torch.randn(4)
    geometry = window([3, 2], [2, 1], [1, 2], dilation=[1, 2], convolutionDim=2, **LAST)
    expected = F.conv2d(x, w, b, (2, 1), (1, 2), (1, 2)).relu()
    check(
        layer("ConvolutionLayer", "ReLU", nin=3, nout=4, **geometry), [b, w], x.movedim(1, -1), expected.movedim(1, -1)
    )


def test_causal_convolution(check):
    x, w = torch.randn(2, 3, 9), torch.randn(4, 3, 3)
    geometry = window([3, 1], [2, 1], dilation=[2, 1], convolutionMode="Causal", hasBias=False)
    check(
        layer("Convolution1DLayer", "Identity", nin=3, nout=4, **geometry),
        [w],
        x,
        F.conv1d(F.pad(x, (4, 0)), w, None, 2, 0, 2),
    )


def test_same_padding_that_would_be_negative_is_refused(check):
    x, w, b = torch.randn(1, 1, 6, 6), torch.randn(1, 1, 1, 1), torch.randn(1)
    described = layer("ConvolutionLayer", "Identity", nin=1, nout=1, **window([1, 1], [3, 3], convolutionMode="Same"))
    with pytest.raises(gp.GraphportError, match="can be negative"):
        check(described, [b, w], x, None)


def test_a_strict_convolution_rejects_what_does_not_fit(check):
    x, w, b = torch.randn(1, 1, 6, 6), torch.randn(1, 1, 2, 2), torch.randn(1)
    described = layer("ConvolutionLayer", "Identity", nin=1, nout=1, **window([2, 2], [2, 2], convolutionMode="Strict"))
    model = check(described, [b, w], x, F.conv2d(x, w, b, 2))
    with pytest.raises(gp.InvalidInput, match="Strict"):
        gp.Session(model).run({"input": np.zeros((1, 1, 6, 7), np.float32)})


def test_depthwise_and_separable_with_a_multiplier(check):
    x, w, b, pointwise = torch.randn(2, 3, 5, 6), torch.randn(2, 3, 2, 3), torch.randn(6), torch.randn(6, 6, 1, 1)
    spread = F.conv2d(x, w.transpose(0, 1).reshape(6, 1, 2, 3), groups=3)
    settings = {"nin": 3, "nout": 6, "depthMultiplier": 2, **window([2, 3])}
    check(layer("SeparableConvolution2D", "Identity", **settings), [b, w, pointwise], x, F.conv2d(spread, pointwise, b))
    depthwise = layer("DepthwiseConvolution2D", "Identity", **settings)
    check(depthwise, [b, w.permute(2, 3, 1, 0)], x, spread + b[:, None, None])
    check({"confs": [{"layer": depthwise}]}, [b, w], x, spread + b[:, None, None])  # from before 1.0.0-beta3


def test_deconvolutions(check):
    x, w, b = torch.randn(2, 3, 4, 5), torch.randn(3, 2, 3, 4), torch.randn(2)
    described = layer("Deconvolution2D", "Identity", nin=3, nout=2, **window([3, 4], [2, 2], [1, 0]))
    check(described, [b, w], x, F.conv_transpose2d(x, w, b, 2, (1, 0)))
    check({**described, "convolutionMode": "Same"}, [b, w], x, F.conv_transpose2d(x, w, b, 2)[:, :, :8, 1:11])
    x, w = torch.randn(1, 3, 2, 3, 4), torch.randn(3, 2, 2, 3, 1)
    described = layer("Deconvolution3D", "Identity", nin=3, nout=2, dataFormat="NDHWC", **window([2, 3, 1], [2, 1, 1]))
    expected = F.conv_transpose3d(x, w, b, (2, 1, 1))
    check(described, [b, w.permute(2, 3, 4, 1, 0)], x.movedim(1, -1), expected.movedim(1, -1))


def pool(kind, suffix="", rank=2, **settings):
    return layer(
        f"Subsampling{suffix}Layer", poolingType=kind, **window([3] * rank, [2] * rank, [1] * rank), **settings
    )


def global_pool(kind, **settings):
    return layer("GlobalPoolingLayer", poolingType=kind, **settings)


def space_to_batch(x):
    padded = F.pad(x, (0, 0, 1, 1))
    return torch.cat([padded[:, :, i::2, j::3] for i in range(2) for j in range(3)])


SERIES, IMAGES, VOLUMES = (2, 3, 6), (2, 3, 4, 6), (2, 3, 4, 5, 6)
WITHOUT_WEIGHTS = [
    (pool("MAX", activationFn={"Sigmoid": {}}), IMAGES, lambda x: F.max_pool2d(x, 3, 2, 1)),  # as up to 0.8
    (pool("AVG"), IMAGES, lambda x: F.avg_pool2d(x, 3, 2, 1)),
    (
        pool("AVG", avgPoolIncludePadInDivisor=False),
        IMAGES,
        lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    ),
    (pool("PNORM", pnorm=3), IMAGES, lambda x: F.lp_pool2d(F.pad(x.abs(), [1] * 4), 3, 3, 2)),
    (pool("MAX", **LAST), IMAGES, lambda x: F.max_pool2d(x.movedim(-1, 1), 3, 2, 1).movedim(1, -1)),
    (pool("AVG", "1D"), SERIES, lambda x: F.avg_pool1d(x, 3, 2, 1)),
    (pool("AVG", "3D", 3), VOLUMES, lambda x: F.avg_pool3d(x, 3, 2, 1, count_include_pad=False)),
    (global_pool("PNORM", pnorm=3), IMAGES, lambda x: torch.linalg.vector_norm(x, 3, (2, 3))),
    (global_pool("SUM", collapseDimensions=False), SERIES, lambda x: x.sum(2, keepdim=True)),
    (global_pool("MAX", poolingDimensions=[1, 2]), IMAGES, lambda x: x.amax((1, 2))),
    (layer("ZeroPadding3DLayer", padding=[1, 2, 3, 4, 5, 6]), VOLUMES, lambda x: F.pad(x, (5, 6, 3, 4, 1, 2))),
    (
        layer("ZeroPaddingLayer", padding=[1, 2, 3, 4], dataFormat="NHWC"),
        IMAGES,
        lambda x: F.pad(x, (0, 0, 3, 4, 1, 2)),
    ),
    (layer("convolutional.Cropping3D", cropping=[1, 0, 0, 2, 1, 3]), VOLUMES, lambda x: x[:, :, 1:, :-2, 1:-3]),
    (layer("Upsampling1D", size=[2, 2]), SERIES, lambda x: F.interpolate(x, scale_factor=2)),
    (layer("Upsampling3D", size=[1, 2, 3]), VOLUMES, lambda x: F.interpolate(x, scale_factor=(1, 2, 3))),
    (
        layer("SpaceToDepthLayer", blockSize=2, dataFormat="NCHW"),
        IMAGES,
        lambda x: torch.cat([x[:, :, i::2, j::2] for i in range(2) for j in range(2)], 1),
    ),
    (layer("SpaceToBatchLayer", blocks=[2, 3], padding=[[1, 1], [0, 0]]), IMAGES, space_to_batch),
    (layer("misc.RepeatVector", n=4), (2, 3), lambda x: x[:, :, None].repeat(1, 1, 4)),
    (layer("misc.RepeatVector", n=4, dataFormat="NWC"), (2, 3), lambda x: x[:, None].repeat(1, 4, 1)),
    (layer("RnnLossLayer", "Softmax"), SERIES, lambda x: x.softmax(1)),
    (layer("Cnn3DLossLayer", "Softmax", dataFormat="NDHWC"), VOLUMES, lambda x: x.softmax(-1)),
    (layer("DropoutLayer", "Sigmoid", dropOut=0.5), SERIES, lambda x: x),
]


@pytest.mark.parametrize(("described", "shape", "function"), WITHOUT_WEIGHTS)
def test_layer_without_weights(check, described, shape, function):
    x = torch.randn(shape)
    check(described, [], x, function(x), shapes={"input": [None] * len(shape)})


@pytest.mark.parametrize(
    "priors",
    [
        {"data": [1, 2, 3, 4], "shape": [2, 2]},
        {"dataBuffer": [1, 3, 2, 4], "shapeField": [2, 2], "strideField": [1, 2]},
    ],
)
def test_yolo(check, priors):
    x = torch.randn(2, 16, 3, 3)
    center, size, confidence, classes = x.reshape(2, 2, 8, 3, 3).split([2, 2, 1, 3], 2)
    size = size.exp() * torch.tensor([[1, 2], [3, 4]])[..., None, None]
    expected = torch.cat([center.sigmoid(), size, confidence.sigmoid(), classes.softmax(2)], 2).reshape(x.shape)
    check(layer("objdetect.Yolo2OutputLayer", boundingBoxes=priors, lambdaCoord=5.0), [], x, expected)


# Series


def lstm_coefficients(module, suffix=""):
    """PyTorch's gates are input, forget, candidate and output."""
    w, r, b, rb = (getattr(module, f"{name}_l0{suffix}") for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh"))
    return [torch.cat([each.chunk(4)[gate] for gate in (2, 1, 3, 0)]) for each in (w, r, b + rb)]


def graves(x, w, r, b, squash=torch.tanh, gate=torch.sigmoid, masked=None):
    """The equations of Graves's paper. The last three rows of `r` are the peepholes."""
    h = c = torch.zeros(len(x), r.shape[1])
    outputs = []
    for step in x.unbind(2):
        candidate, forget, output, admit = (F.linear(step, w, b) + F.linear(h, r[:-3])).chunk(4, 1)
        c = gate(forget + c * r[-3]) * c + gate(admit + c * r[-1]) * squash(candidate)
        h = gate(output + c * r[-2]) * squash(c)
        if masked is not None:
            is_live = (step != masked).any(1, keepdim=True)
            h, c = h * is_live, c * is_live
        outputs.append(h)
    return torch.stack(outputs, 2)


def graves_coefficients():
    return [torch.randn(16, 3), torch.randn(19, 4), torch.randn(16)]


def test_graves_lstm(check):
    x, weights, backward = torch.randn(2, 3, 5), graves_coefficients(), graves_coefficients()
    check(layer("GravesLSTM", "TanH", nin=3, nout=4), weights, x, graves(x, *weights))
    described = layer("GravesLSTM", "SoftSign", nin=3, nout=4, gateActivationFn=activation("HardSigmoid"))
    check(described, weights, x, graves(x, *weights, F.softsign, lambda z: (0.2 * z + 0.5).clamp(0, 1)))
    expected = graves(x, *weights) + graves(x.flip(2), *backward).flip(2)
    check(layer("GravesBidirectionalLSTM", "TanH", nin=3, nout=4), weights + backward, x, expected)


def test_masked_steps_give_zeros_and_are_not_the_last(check):
    x, weights = torch.randn(2, 3, 5), graves_coefficients()
    x[0, :, 1] = x[1, :, 3:] = 7
    masked = layer("util.MaskZeroLayer", underlying=layer("GravesLSTM", "TanH", nin=3, nout=4), maskingValue=7.0)
    expected = graves(x, *weights, masked=7)
    check(masked, weights, x, expected)
    frozen = layer("misc.FrozenLayerWithBackprop", underlying=masked)
    check(layer("recurrent.LastTimeStep", underlying=frozen), weights, x, expected[[0, 1], :, [4, 2]])


@pytest.mark.parametrize(
    ("mode", "join"),
    [
        ("ADD", torch.add),
        ("MUL", torch.mul),
        ("AVERAGE", lambda a, b: (a + b) / 2),
        ("CONCAT", lambda *both: torch.cat(both, -1)),
    ],
)
def test_bidirectional_with_its_channels_last(check, mode, join):
    x, module = torch.randn(2, 5, 3), torch.nn.LSTM(3, 4, batch_first=True, bidirectional=True)
    y, (last, _) = module(x)
    weights = lstm_coefficients(module) + lstm_coefficients(module, "_reverse")
    inner = layer("LSTM", "TanH", nin=3, nout=4, rnnDataFormat="NWC")
    check(
        layer("recurrent.Bidirectional", fwd=inner, bwd=inner, mode=mode, rnndataFormat="NWC"),
        weights,
        x,
        join(*y.chunk(2, 2)),
    )
    inner = layer("recurrent.LastTimeStep", underlying=inner)
    model = check(layer("recurrent.Bidirectional", fwd=inner, bwd=inner, mode=mode), weights, x, join(*last))
    assert set(model.weights) == {"0_fW", "0_fRW", "0_fb", "0_bW", "0_bRW", "0_bb"}


def test_simple_rnn_with_layer_norm(check):
    x, w, r, b, gains = torch.randn(2, 3, 5), torch.randn(4, 3), torch.randn(4, 4), torch.randn(4), torch.randn(2, 4)
    outputs = []
    for step in x.unbind(2):
        total = F.layer_norm(F.linear(step, w), [4], gains[0], b, eps=0)
        if outputs:
            total += F.layer_norm(F.linear(outputs[-1], r), [4], gains[1], eps=0)
        outputs.append(total.tanh())
    described = layer("recurrent.SimpleRnn", "TanH", nin=3, nout=4, hasLayerNorm=True)
    check(described, [w, r, b, gains], x, torch.stack(outputs, 2))


def test_dense_layers_on_every_step(check):
    x, w, b = torch.randn(2, 3, 5), torch.randn(4, 3), torch.randn(4)
    expected = F.linear(x.transpose(1, 2), w, b).softmax(2).transpose(1, 2)
    check(
        layer("recurrent.TimeDistributed", underlying=dense(3, 4, "Softmax"), rnnDataFormat="NCW"), [w, b], x, expected
    )
    preprocessors = {"0": preprocessor("RnnToFeedForward"), "1": preprocessor("FeedForwardToRnn")}
    check(sequence(dense(3, 4), layer("RnnLossLayer", "Softmax"), preprocessors=preprocessors), [w, b], x, expected)


def test_a_convolution_on_every_frame(check):
    x, w, b = torch.randn(2, 2 * 3 * 4, 5), torch.randn(3, 2, 2, 2), torch.randn(3)
    network = sequence(
        layer("ConvolutionLayer", "ReLU", nin=2, nout=3, **window([2, 2])),
        layer("RnnLossLayer", "Identity"),
        preprocessors={
            "0": preprocessor("RnnToCnn", numChannels=2, inputHeight=3, inputWidth=4),
            "1": preprocessor("CnnToRnn", numChannels=3, inputHeight=2, inputWidth=3),
        },
    )
    frames = [F.conv2d(frame.reshape(2, 2, 3, 4), w, b).relu().flatten(1) for frame in x.unbind(2)]
    check(network, [b, w], x, torch.stack(frames, 2))
