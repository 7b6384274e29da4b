"""The cases on which each rule is checked."""

import numpy as np

from graphport.ir import op
from graphport.maths import special
from graphport.maths.recurrent import fused_gru, fused_lstm, fused_rnn
from graphport.schemas import layers, nd4j
from graphport.schemas.layers import resample_axis
from tests.autodiff.helper import Fed, between, exactly, program, row

SINGLE = np.float32  # for the ops that onnxruntime computes in no more, whatever their type
END = np.iinfo(np.int64).max
MASK = np.array([True, False, True])


def each(op_types, *inputs, **attributes):
    return [row(op_type, *inputs, **attributes) for op_type in op_types.split()]


ELEMENTWISE = [
    *each("Abs Asinh Atan Cos Cosh Erf Exp Identity Neg Relu Sigmoid Sin Sinh Softplus Softsign Tanh", (2, 3)),
    *each("Acos Asin Atanh Tan", between(-0.9, 0.9, 5)),
    *each("Acosh Log Reciprocal Sqrt", between(1.1, 3, 5)),
    *each("Add Sub Mul Div", (2, 1, 3), (4, 1)),
    *each("Sum Mean Max Min", (2, 3), (3,), ()),
    *each("Elu Selu LeakyRelu ThresholdedRelu HardSigmoid", between(-4, 4, 20), alpha=0.25),
    *each("Selu HardSwish Gelu Mish", between(-4, 4, 20)),
    row("Gelu", (9,), approximate="tanh"),
    row("Shrink", (9,), bias=0.25, dtype=SINGLE),
    row("Celu", (9,), alpha=2.0, dtype=SINGLE),
    row("Max", (9,), 0.0),
    row("Mod", between(-5, 5, 9), between(1, 2, 1), fmod=1),
    row("Pow", between(0.5, 2, 2, 3), (3,)),
    row("Pow", exactly([0, 1.5, -2]), np.array([2, 0, 3])),
    *(row("Pow", (4,), np.float64(power)) for power in (2, 3)),
    row("PRelu", (2, 3, 4), (3, 1)),
    row("Clip", (20,), exactly(-0.5), exactly(0.7)),
    row("Clip", (20,), exactly(0.5), exactly(-0.7)),
    row("Clip", (20,), None, exactly(0.7)),
    row("Clip", between(-2, 8, 20), 0.0, 6.0),
    row("Where", Fed(MASK), (2, 1), (3,)),
    row("Cast", (3,), to=np.float64, dtype=SINGLE),
    row("CastLike", (3,), Fed(np.float64(1)), dtype=SINGLE),
    row("Dropout", (5,), np.float64(0.5)),
    row("Dropout", (5,), np.float64(0.5), Fed(False)),
    program("Mul", lambda x: x * x, (3,)),
    program("erfc", special.erfc, exactly([0, 1, -2])),
    program("atan2", special.atan2, exactly([[1], [-2]]), exactly([0, 1, -3])),
    program("cube", nd4j.cube, (2, 3)),
    program("squaredsubtract", nd4j.squaredsubtract, (2, 1, 3), (4, 1)),
]

LINEAR = [
    *(row("MatMul", a, b) for a in [(3,), (2, 3), (4, 1, 2, 3)] for b in [(3,), (3, 5), (2, 3, 5)]),
    row("Gemm", (2, 3), (3, 4)),
    row("Gemm", (3, 2), (3, 4), (4,), transA=1, alpha=0.5),
    row("Gemm", (2, 3), (4, 3), (2, 1), transB=1, beta=2.0),
    row("Gemm", (3, 2), (4, 3), (), transA=1, transB=1),
    row("Einsum", (2, 3, 4), (2, 4, 5), equation="bij, bjk -> bik"),
    row("Einsum", (2, 3), (3, 4), (4, 2), equation="ij,jk,kl"),
    row("Einsum", (2, 3, 3), equation="...ii->...i"),
    row("Einsum", (3, 3), equation="ii"),
    row("Einsum", (2, 3), (4,), equation="ij,k->i"),
    row("Einsum", (3,), (3,), equation="i,i"),
    row("Einsum", (2, 1, 3, 4), (1, 5, 4, 2), equation="...ij,...jk"),
    row("Det", (2, 3, 3), dtype=SINGLE),
    row("Det", exactly([[1, 2], [2, 4]]), dtype=SINGLE),
]


def wide(**attributes):
    """With this many channels and a known kernel, the weights' gradient is a matrix product."""

    def convolve(x, w):
        known = {3: (2, 16, 3), 4: (2, 16, 2, 3), 5: (2, 16, 2, 2, 2)}[x.rank]
        return op.Conv(x.assume([None, 16, *[None] * (x.rank - 2)]), w.assume(known), **attributes)

    return convolve


CONVOLUTION = [
    row("Conv", (2, 2, 7), (3, 2, 3), (3,), pads=[2, 0], dilations=[2]),
    row("Conv", (2, 4, 7, 6), (6, 2, 3, 2), strides=[2, 3], pads=[1, 0, 2, 1], group=2),
    row("Conv", (1, 3, 6, 5), (3, 1, 3, 3), auto_pad="SAME_LOWER", strides=[2, 1], group=3),
    program("Conv", wide(strides=[2], dilations=[2], auto_pad="SAME_LOWER"), (2, 16, 9), (2, 16, 3)),
    program("Conv", wide(strides=[2, 1], dilations=[2, 1], pads=[1, 0, 0, 2]), (2, 16, 7, 4), (2, 16, 2, 3)),
    program("Conv", wide(strides=[1, 3, 2], dilations=[1, 1, 2]), (1, 16, 3, 6, 5), (2, 16, 2, 2, 2)),
    row("Conv", (1, 2, 8), (2, 2, 1), auto_pad="SAME_UPPER", strides=[3]),
    row("Conv", (2, 2, 4, 5, 4), (3, 2, 2, 3, 2), (3,), strides=[1, 2, 1], pads=[0, 1, 1, 1, 0, 1]),
    row("Conv", (1, 2, 3, 4, 3), (2, 1, 2, 2, 2), group=2),
    program(
        "Conv", lambda x, w: nd4j.conv3dnew(x, w, strides=(2, 1, 2), padding="SAME"), (1, 4, 3, 5, 2), (2, 2, 3, 2, 3)
    ),
    row("ConvTranspose", (2, 4, 3, 4), (4, 3, 3, 2), (6,), strides=[2, 1], pads=[1, 0, 0, 1], group=2),
    row("ConvTranspose", (1, 2, 4), (2, 3, 3), strides=[3], output_padding=[2], dilations=[2]),
    row("ConvTranspose", (1, 2, 3, 3), (2, 1, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER"),
    row("ConvTranspose", (1, 1, 3, 3), (1, 2, 3, 3), strides=[3, 2], output_shape=[10, 6]),
    row("ConvTranspose", (1, 2, 2, 3, 2), (2, 2, 2, 2, 2), strides=[1, 2, 2]),
    row("Col2Im", (2, 8, 12), [5, 4], [2, 2], strides=[2, 1], pads=[1, 1, 0, 0], dtype=SINGLE),
]

POOLING = [
    *each("MaxPool AveragePool LpPool", (2, 2, 7), kernel_shape=[3], strides=[2], pads=[1, 2]),
    *each("MaxPool AveragePool LpPool", (1, 2, 6, 5), kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1),
    *each("MaxPool AveragePool", (1, 2, 6, 5), kernel_shape=[2, 3], strides=[2, 2], auto_pad="SAME_LOWER"),
    *each("MaxPool AveragePool", (1, 1, 5, 4, 4), kernel_shape=[2, 2, 2], dilations=[2, 1, 2]),
    row("MaxPool", (2, 2, 4, 6), kernel_shape=[2, 2], strides=[2, 2], storage_order=1, outputs=2),
    row("AveragePool", (2, 2, 4, 6), kernel_shape=[2, 2], strides=[2, 2]),
    row("AveragePool", (1, 2, 5), kernel_shape=[3], pads=[1, 1], count_include_pad=1),
    row("AveragePool", (1, 2, 6), kernel_shape=[3], strides=[2], pads=[1, 1], count_include_pad=1, ceil_mode=1),
    row("LpPool", (1, 2, 5), kernel_shape=[2], p=3),
    *each("GlobalAveragePool GlobalMaxPool", (2, 3, 4, 2)),
    row("GlobalLpPool", (2, 3, 4), p=3, dtype=SINGLE),
    row("MaxUnpool", (1, 1, 2, 2), np.array([[[[5, 7], [13, 10]]]]), kernel_shape=[2, 2], strides=[2, 2], dtype=SINGLE),
]

_STATISTICS = ((3,), (3,), (3,), between(0.5, 2, 3))

NORMALIZATION = [
    row("BatchNormalization", (2, 3, 4, 2), *_STATISTICS, epsilon=0.125),
    row("BatchNormalization", (4, 3), *_STATISTICS),
    row("BatchNormalization", (2, 3, 4), *_STATISTICS, training_mode=1, outputs=3),
    program(
        "BatchNormalization",
        lambda *xs: op.BatchNormalization(*xs, training_mode=1, outputs=3)[0],
        (4, 3),
        *_STATISTICS,
    ),
    row("LayerNormalization", (2, 3, 4), (4,), (4,)),
    row("LayerNormalization", (2, 3, 4), (3, 4), axis=1, dtype=SINGLE),
    row("LayerNormalization", (2, 4), (4,), (4,), outputs=3, dtype=SINGLE),
    row("RMSNormalization", (2, 3, 4), (3, 4), axis=-2, dtype=SINGLE),
    row("InstanceNormalization", (2, 3, 4, 2), (3,), (3,)),
    row("GroupNormalization", (2, 4, 3, 2), (4,), (4,), num_groups=2, dtype=SINGLE),
    row("MeanVarianceNormalization", (2, 2, 3, 2), dtype=SINGLE),
    *(row("LpNormalization", (2, 3, 4), axis=1, p=p) for p in (1, 2)),
    *(row("LRN", (2, 6, 2, 3), size=size, alpha=0.5, beta=0.75, bias=2.0) for size in (3, 4)),
    program("LRN", lambda x: nd4j.lrn(x, depth=1), (2, 2, 3, 5), dtype=SINGLE),
]

_REDUCTIONS = "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceSumSquare ReduceL1 ReduceL2 ReduceLogSumExp"

REDUCTIONS = [
    *each(_REDUCTIONS, (2, 3, 4), [0, -1], keepdims=0),
    *each("ReduceMean ReduceMax", (2, 3), keepdims=0),
    *each("ReduceMean ReduceL2", (2, 3, 4), Fed([-2])),
    *each("ReduceMean ReduceSumSquare", (2, 3), Fed(np.zeros(0, np.int64)), noop_with_empty_axes=1),
    row("ReduceLogSum", between(1, 2, 2, 3), [1]),
    row("ReduceProd", exactly([[0, 2, 3], [0, 0, 2], [1, 2, 3]]), [1]),
    *(row("CumSum", (3, 4), 1, exclusive=e, reverse=r) for e, r in [(0, 0), (1, 1)]),
    *(
        row("CumProd", exactly([[2, 0, 3, 0, 2], [1, 2, 3, 4, 5]]), 1, exclusive=e, reverse=r)
        for e, r in [(0, 1), (1, 0)]
    ),
    *each("Softmax LogSoftmax", (2, 3, 4), axis=1),
    row("SoftmaxCrossEntropyLoss", (3, 4), Fed([0, 3, 1]), between(1, 2, 4), ignore_index=1),
    row("NegativeLogLikelihoodLoss", (2, 4, 2), Fed([[0, 3], [1, 1]]), reduction="none"),
]

MOVEMENT = [
    row("Reshape", (2, 3, 4), [0, -1]),
    row("Flatten", (2, 3, 4), axis=2),
    row("Squeeze", (2, 1, 3), [1]),
    row("Unsqueeze", (2, 3), [0, -1]),
    row("Transpose", (2, 3, 4), perm=[1, 2, 0]),
    row("Transpose", (2, 3, 4)),
    row("Expand", (3, 1), [2, 1, 4]),
    row("Tile", (2, 3), [1, 3]),
    row("Tile", (2, 3), Fed([2, 2])),
    row("Concat", (2, 1), (2, 3), (2, 0), axis=-1),
    program("Split", lambda x: op.Split(x, axis=1, num_outputs=3, outputs=3)[::2], (2, 8)),
    row("Slice", (5, 6), [1, -4], [3, END]),
    row("Slice", (5, 6), [-1, 9], [-END, 0], [0, -1], [-1, -2]),
    row("Slice", (5, 6), [-9, 4], [9, 2], [0, 1], [3, 1]),
    row("Slice", (5, 6), Fed([-4]), Fed([4]), [1]),
    row("Slice", (5, 6), Fed([4]), Fed([0]), Fed([1]), Fed([-3])),
    row("Pad", (3, 4), [1, -1, 2, 1], ()),
    row("Pad", (3, 4), Fed([2, 1]), None, [-1]),
    *(row("Pad", (3, 4), [2, 0, 1, 3], mode=mode) for mode in ("reflect", "edge", "wrap")),
    row("Pad", (3, 4), Fed([2, 1]), None, Fed([1]), mode="reflect"),
    row("CenterCropPad", (3, 6), [6, 3]),
    row("Trilu", (2, 3, 4), Fed(1), upper=0),
    row("ReverseSequence", (3, 4, 2), Fed([4, 1, 2]), batch_axis=0, time_axis=1),
    *(row("DepthToSpace", (1, 8, 2, 3), blocksize=2, mode=mode) for mode in ("DCR", "CRD")),
    row("SpaceToDepth", (1, 2, 4, 6), blocksize=2),
    row("Range", exactly(0.5), np.float64(4), exactly(0.8)),
    row("OneHot", np.array([0, 2, -1]), np.int64(3), (2,), axis=0, dtype=SINGLE),
]

_REPEATED = np.array([[1, 0, 1], [1, -1, 2]])

INDEXING = [
    *(row("Gather", (3, 4, 3), Fed(_REPEATED), axis=axis) for axis in (0, 1, -1)),
    *(row("Gather", (3, 4), index, axis=1) for index in (1, -1, Fed(np.int32(2)))),
    row("GatherElements", (3, 4), _REPEATED, axis=1),
    row("GatherND", (3, 4, 2), np.array([[0, 1], [2, -1], [0, 1]])),
    row("GatherND", (2, 3, 2), _REPEATED[..., None], batch_dims=1),
    *(row("ScatterElements", (3, 4), _REPEATED, (2, 3), axis=1, reduction=r) for r in ("none", "add", "mul", "max")),
    *(row("ScatterND", (3, 2), _REPEATED[..., None], (2, 3, 2), reduction=r) for r in ("none", "add", "mul", "min")),
    row("ScatterND", exactly([0, 1, 2]), np.array([[0], [1], [1]]), exactly([2, 0, 3]), reduction="mul"),
    row("TensorScatter", (2, 2, 4, 3), (2, 2, 2, 3), Fed([3, 1]), mode="circular"),
    row("TopK", (3, 5), [2], axis=0, largest=0),
    row("Compress", (2, 4), Fed(MASK), axis=1),
    row("Compress", (2, 4), Fed(MASK)),
    row("Unique", (2, 3), dtype=SINGLE),
    row("Unique", (4, 2), axis=0, sorted=0, dtype=SINGLE),
]

_IMAGE = (1, 2, 4, 5)
_COORDINATES = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")


def resize(shape, scales=None, sizes=None, roi=None, **attributes):
    roi, scales = (None if given is None else np.float32(given) for given in (roi, scales))
    return row("Resize", shape, roi, scales, sizes, dtype=SINGLE, **attributes)


RESIZE = [
    *(resize(_IMAGE, [1, 1, 1.6, 0.7], mode="linear", coordinate_transformation_mode=mode) for mode in _COORDINATES),
    *(resize(_IMAGE, sizes=[1, 2, 7, 3], nearest_mode=mode) for mode in ("floor", "ceil", "round_prefer_ceil")),
    resize(_IMAGE, sizes=[9, 3], axes=[3, 2], mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5),
    resize((1, 1, 9, 8), [0.4, 0.6], axes=[2, 3], mode="cubic", antialias=1),
    resize(_IMAGE, sizes=[7, 7], axes=[2, 3], mode="linear", keep_aspect_ratio_policy="not_larger"),
    resize(_IMAGE, sizes=[3, 3], axes=[2, 3], mode="cubic", keep_aspect_ratio_policy="not_smaller"),
    resize(
        _IMAGE,
        sizes=[1, 2, 3, 7],
        roi=[0, 0, 0.2, -0.1, 1, 1, 0.9, 1.3],
        mode="linear",
        coordinate_transformation_mode="tf_crop_and_resize",
        extrapolation_value=3.0,
    ),
    resize((1, 2, 2, 3, 2), [1, 1, 2, 2, 1.5], mode="linear"),
    *(resize((1, 2, 20), [1, 1, 2.5], mode=mode) for mode in ("nearest", "linear")),
    resize((2, 40), [1, 0.3], mode="linear", antialias=1),
]

_ROIS = np.float32([[0.31, 0.23, 4.17, 3.43], [-1.63, 1.13, 2.27, 6.41], [1.21, 1.33, 1.67, 1.91]])

SAMPLING = [
    *(
        row("GridSample", (2, 2, 3, 4), between(-1.9, 1.9, 2, 2, 3, 2), mode=m, padding_mode=p, align_corners=a)
        for m, a in [("linear", 0), ("cubic", 1), ("nearest", 0)]
        for p in ("zeros", "border", "reflection")
    ),
    row("GridSample", (1, 2, 3, 2, 4), between(-1.5, 1.5, 1, 2, 2, 2, 3), padding_mode="reflection", align_corners=1),
    row("AffineGrid", (2, 2, 3), [2, 1, 3, 4], dtype=SINGLE),
    row("DeformConv", (2, 2, 4, 4), (3, 2, 2, 2), (2, 8, 3, 3)),
    row(
        "DeformConv",
        *[(1, 4, 4, 5), (4, 2, 2, 2), (1, 16, 3, 4), (4,), (1, 8, 3, 4)],
        group=2,
        offset_group=2,
        strides=[2, 1],
        pads=[1, 0, 1, 1],
        dilations=[1, 2],
    ),
    row("RoiAlign", (2, 2, 5, 6), exactly(_ROIS), [1, 0, 1], output_height=2, output_width=3),
    row("RoiAlign", (2, 2, 5, 6), exactly(_ROIS), [1, 0, 1], mode="max", output_height=2, spatial_scale=0.75),
    row(
        "RoiAlign",
        (2, 2, 5, 6),
        exactly(_ROIS),
        [1, 0, 1],
        sampling_ratio=2,
        coordinate_transformation_mode="output_half_pixel",
    ),
    row("MaxRoiPool", (2, 2, 5, 6), np.float32(np.c_[[1, 0, 1], _ROIS]), pooled_shape=[2, 3], dtype=SINGLE),
]

SIGNAL = [
    row("DFT", (2, 8, 2)),
    row("DFT", (2, 8, 3, 1), 4, Fed(1), onesided=1),
    row("DFT", (2, 3, 2), 8, inverse=1),
    row("DFT", (2, 5, 2), 8, inverse=1, onesided=1),
    row("DFT", (2, 3, 2), 5, inverse=1, onesided=1, dtype=SINGLE),
    row("STFT", (2, 19, 1), 3, (8,)),
    row("STFT", (1, 11, 2), 3, None, 4, onesided=0),
]


def recurrent(op_type, gates, directions=1, bias=True, lengths=None, states=0, more=(), **attributes):
    weights = [between(-0.6, 0.6, directions, 3 * gates, width) for width in (2, 3)]
    inputs = [(4, 3, 2), *weights, (directions, 6 * gates) if bias else None, lengths, *[(directions, 3, 3)] * states]
    direction = {"direction": "bidirectional"} if directions == 2 else {}
    outputs = 3 if op_type == "LSTM" else 2
    return row(op_type, *inputs, *more, hidden_size=3, outputs=outputs, dtype=SINGLE, **direction, **attributes)


_LENGTHS = Fed(np.int32([4, 1, 3]))

RECURRENT = [
    recurrent("RNN", 1, bias=False),
    recurrent("RNN", 1, 2, lengths=_LENGTHS, states=1, activations=["Softsign", "Tanh"]),
    recurrent("GRU", 3, direction="reverse", states=1),
    recurrent("GRU", 3, 2, lengths=_LENGTHS, linear_before_reset=1),
    recurrent("GRU", 3, bias=False, linear_before_reset=1, clip=0.5),
    recurrent("LSTM", 4, bias=False),
    recurrent("LSTM", 4, 2, lengths=_LENGTHS, states=2),
    program("lstm_cells", fused_lstm, (4, 3, 2), (1, 12, 2), (1, 12, 3), (1, 24), _LENGTHS, (1, 3, 3), (1, 3, 3)),
    program("resample_axis", lambda x, w: resample_axis(x, [[0, 2], [1, 1]], w, axis=1), (2, 3, 4), (2, 2)),
    program("gru_cells", fused_gru, (4, 3, 2), (1, 9, 2), (1, 9, 3), (1, 18), _LENGTHS, (1, 3, 3)),
    program("rnn_cells", fused_rnn, (4, 3, 2), (1, 3, 2), (1, 3, 3), (1, 6), _LENGTHS, (1, 3, 3)),
    recurrent("LSTM", 4, 2, lengths=_LENGTHS, states=2, more=[(2, 9)]),
    recurrent("LSTM", 4, input_forget=1, clip=1.5),
    recurrent(
        "LSTM",
        4,
        activations=["HardSigmoid", "Elu", "ScaledTanh"],
        activation_alpha=[0.1, 0.5, 2],
        activation_beta=[0.4, 0.7],
    ),
]


def attend(*inputs):
    return layers.dot_product_attention(*inputs, scale=0.5)


ATTENTION = [
    *(
        program("dot_product_attention", attend, (2, 2, 3, 4), (2, 2, 5, 4), (2, 2, 5, 3), bias)
        for bias in [(2, 1, 3, 5), Fed(np.linspace(-2, 1, 10).reshape(2, 1, 1, 5))]
    ),
    row("Attention", (2, 4, 3, 2), (2, 2, 5, 2), (2, 2, 5, 3), (3, 5), softcap=2.0, dtype=SINGLE),
    program(
        "Attention",
        lambda x: op.Attention(*[x.assume([None, None, 4])] * 3, q_num_heads=2, kv_num_heads=2, is_causal=1),
        (1, 3, 4),
        dtype=SINGLE,
    ),
    row("RotaryEmbedding", (1, 2, 3, 4), (5, 2), (5, 2), Fed([[0, 4, 4]]), interleaved=1, dtype=SINGLE),
]

ROWS = [
    *ELEMENTWISE,
    *LINEAR,
    *CONVOLUTION,
    *POOLING,
    *NORMALIZATION,
    *REDUCTIONS,
    *MOVEMENT,
    *INDEXING,
    *RESIZE,
    *SAMPLING,
    *SIGNAL,
    *RECURRENT,
    *ATTENTION,
]
