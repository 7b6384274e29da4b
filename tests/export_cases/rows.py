"""The cases on which the rules are checked: mostly what ONNX's own node tests leave out."""

import itertools

import numpy as np

from tests.export_cases.one_op import floats, ints, row

END = np.iinfo(np.int64).max
_rng = np.random.default_rng(1)


def whole(dtype, *shape, low=0, high=100):
    return _rng.integers(low, high, shape).astype(dtype)


def texts(*words):
    return np.array(words, object)


LAYERS = [
    row("Conv", (2, 3, 9), (4, 3, 3), (4,), strides=[2], pads=[2, 1]),
    row("Conv", (2, 4, 9), (8, 1, 3), (8,), strides=[2], group=4, auto_pad="SAME_UPPER"),
    row("Conv", (2, 3, 8, 9), (4, 3, 3, 2), (4,), auto_pad="SAME_LOWER", strides=[2, 1]),
    row("Conv", (2, 3, 8, 9), (4, 3, 3, 3), pads=[1, 1, 1, 1]),
    row("Conv", (2, 3, 9, 11), (4, 3, 3, 2), (4,), dilations=[2, 3], strides=[2, 1], pads=[1, 0, 2, 1]),
    row("Conv", (2, 4, 8, 9), (6, 2, 3, 3), (6,), group=2),
    row("Conv", (2, 3, 8, 9), (6, 1, 3, 3), (6,), group=3, strides=[2, 3], auto_pad="SAME_UPPER"),
    row("Conv", (2, 3, 8, 9), (3, 1, 3, 3), group=3, dilations=[2, 2], pads=[2, 2, 2, 2]),
    row("Conv", (1, 130, 3, 3), (65, 2, 2, 2), group=65),
    row("Conv", (1, 2, 5, 6, 7), (4, 1, 2, 3, 2), (4,), group=2, dilations=[2, 1, 2], strides=[1, 2, 1]),
    row("Conv", (1, 2, 3, 3, 3, 3), (2, 2, 2, 2, 2, 2), pads=[1, 0, 0, 0, 0, 0, 0, 1]),
    row("ConvTranspose", (2, 3, 5), (3, 2, 3), (2,), strides=[3], pads=[1, 2], output_padding=[2]),
    row("ConvTranspose", (2, 3, 4, 5), (3, 2, 3, 3), (2,), strides=[2, 2], auto_pad="SAME_UPPER"),
    row("ConvTranspose", (2, 3, 4, 5), (3, 2, 1, 2), strides=[3, 3]),
    row("ConvTranspose", (2, 4, 4, 5), (4, 3, 3, 2), (6,), strides=[2, 1], dilations=[1, 2], group=2),
    row("ConvTranspose", (1, 2, 3, 3, 3), (2, 2, 2, 3, 2), strides=[2, 1, 2], pads=[0, 1, 0, 1, 0, 0]),
    *(
        row(op_type, shape, **attributes, **more)
        for op_type, more in [
            ("MaxPool", {}),
            ("AveragePool", {}),
            ("AveragePool", {"count_include_pad": 1}),
            ("LpPool", {"p": 3}),
        ]
        for shape, attributes in [
            ((2, 3, 10), {"kernel_shape": [3], "strides": [2], "pads": [1, 1], "ceil_mode": 1}),
            ((2, 3, 7, 8), {"kernel_shape": [3, 2], "strides": [2, 2], "auto_pad": "SAME_UPPER"}),
            ((2, 3, 7, 8), {"kernel_shape": [2, 3], "dilations": [2, 2], "pads": [1, 0, 0, 2]}),
            ((1, 2, 5, 4, 6), {"kernel_shape": [2, 2, 3], "strides": [2, 1, 2], "auto_pad": "SAME_LOWER"}),
        ]
    ),
    row("MaxPool", (2, 3, 7, 8), kernel_shape=[3, 2], strides=[2, 2], pads=[1, 1, 1, 0], outputs=2),
    row("MaxPool", (2, 2, 4, 5, 3), kernel_shape=[2, 2, 2], storage_order=1, outputs=2),
    row("GlobalLpPool", (2, 3, 4, 5), p=3, opset=21),
    row("BatchNormalization", (2, 3, 4, 5), (3,), (3,), (3,), floats(1, 1e-3, 3), epsilon=1e-8),
    row("BatchNormalization", (2, 3, 4), (3,), (3,), (3,), floats(1, 2, 3)),
    row("BatchNormalization", (4, 3), (3,), (3,), (3,), floats(1, 2, 3), training_mode=1, outputs=3),
    row("InstanceNormalization", (2, 3, 4, 5), (3,), (3,)),
    row("GroupNormalization", (2, 6, 4, 5), (6,), (6,), num_groups=3),
    row("LayerNormalization", (2, 3, 4), (3, 4), (4,), axis=1, outputs=3),
    row("LayerNormalization", (2, 3, 8), (8,), (8,), epsilon=0.5),
    row("LRN", (2, 7, 3, 3), size=5, alpha=0.5),
    row("LRN", (2, 7, 3, 3), size=3, alpha=0.5, beta=0.4, bias=2.0),
    row("Gemm", (4, 3), (5, 4), (5,), transA=1, transB=1, alpha=2.0, beta=0.5),
    row("MatMul", (2, 1, 3, 4), (5, 4, 2)),
    row("MatMul", (4,), (5, 4, 2)),
    row("PRelu", (2, 3, 4, 4), (3, 1, 1)),
    row("Einsum", (2, 3), (3, 4), (4, 5), equation="ij,jk,kl"),
    row("Einsum", (2, 5, 3), (1, 3), equation="...ij, ij -> ...j"),
    row("Gather", (5, 3), ints(0, -1, 2, 2)),
    row(
        "LSTM",
        (5, 2, 3),
        (2, 16, 3),
        (2, 16, 4),
        (2, 32),
        np.int32([5, 3]),
        hidden_size=4,
        direction="bidirectional",
        outputs=3,
    ),
    row("GRU", (5, 2, 3), (1, 12, 3), (1, 12, 4), (1, 24), hidden_size=4, linear_before_reset=1, outputs=2),
    row("RNN", (5, 2, 3), (1, 4, 3), (1, 4, 4), hidden_size=4, direction="reverse", outputs=2),
    row("GridSample", (2, 3, 4, 5), (2, 3, 3, 2), mode="cubic", padding_mode="reflection"),
    row("DepthToSpace", (1, 8, 2, 3), blocksize=2, mode="CRD"),
    row("Resize", (1, 2, 4, 5), None, floats(1, 1, 2, 2), mode="linear"),
    row(
        "Resize",
        (1, 2, 4, 5),
        None,
        floats(1, 1, 2, 4),
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    ),
    row("Pad", (3, 4), ints(1, 2, 2, 0), mode="reflect"),
]

_TRANSFORMATIONS = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")

RESIZING = [
    *(
        row("Resize", (1, 2, 6, 7), None, None, ints(1, 2, 9, 3), mode=mode, coordinate_transformation_mode=how)
        for mode, how in itertools.product(("nearest", "linear", "cubic"), _TRANSFORMATIONS)
    ),
    row("Resize", (1, 2, 6, 7), None, floats(1, 1, 1.7, 0.6), mode="linear"),
    row("Resize", (1, 2, 6, 7), floats(), floats(1, 1, 1.7, 0.6), None, mode="linear"),
    row("Resize", (1, 1, 10, 20), None, floats(1, 1, 0.7, 0.35)),
    row("Resize", (1, 6, 7, 2), None, None, ints(1, 4, 11, 2), mode="linear"),
    row(
        "Resize",
        (1, 1, 3, 2),
        None,
        floats(1, 1, 41, 3),
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    ),
    row("Resize", (1, 2, 9, 8), None, None, ints(4, 3), axes=[2, 3], mode="cubic", antialias=1, reference=True),
    row("Resize", (2, 3, 4), None, floats(1, 1, 2.5), mode="linear", reference=True),
    row(
        "RoiAlign",
        (2, 3, 8, 8),
        floats([0, 1, 6, 7], [2, 2, 3, 9]),
        ints(1, 0),
        output_height=2,
        output_width=3,
        opset=21,
    ),
    row("MaxRoiPool", (2, 3, 8, 8), floats([0, 0, 1, 6, 7], [1, 2, 2, 3, 5]), pooled_shape=[2, 3], opset=21),
    row("Col2Im", (2, 8, 12), ints(4, 5), ints(2, 2), pads=[1, 0, 1, 0], strides=[2, 1]),
    row("AffineGrid", (2, 2, 3), ints(2, 1, 3, 4)),
]

ARITHMETIC = [
    row("Add", (2, 1, 2, 1, 2, 1, 2), (1, 3, 1, 3, 1, 3, 1)),
    row("Where", whole(bool, 2, 1, 2, 1, 2, 1, high=2), (1, 3, 1, 3, 1, 3), ()),
    row("Div", ints(-7, 7, -7, 7), ints(2, -2, -2, 2)),
    row("Mod", ints(-7, 7, -END - 1), ints(2, -2, -1), reference=True),
    row("Pow", ints(2, -1, 1, 3, -2), ints(-1, -3, -2, 2, 3)),
    row("Pow", (3, 4), np.float32(2)),
    row("Clip", floats(-1, 3, 7), np.float32(0), np.float32(6)),
    row("Clip", (9,), np.float32(0.5), np.float32(-0.5)),
    row("Max", floats(np.nan, 1, 2), floats(0, np.nan, 1), floats(0)),
    row("LeakyRelu", (9,), alpha=-1.5),
    row("Celu", floats(-3, 0, 200), alpha=2.0),
    row("HardSwish", floats(-4, -1, 0, 2, 5)),
    row("Softmax", (2, 3, 4), axis=0),
    row("ReduceLogSumExp", floats([1000, 1000], [-np.inf, -np.inf]), ints(1), keepdims=0, reference=True),
    row("ReduceMean", whole(np.int32, 3, 5, low=-50), ints(-1)),
    row("ReduceSum", (2, 3), ints(), noop_with_empty_axes=1),
    row("ReduceSum", (2, 3), ints()),
    row("ReduceL2", (2, 0, 3), ints(1)),
    row("ArgMax", whole(np.int32, 4, 6, high=2), axis=-1, select_last_index=1),
    row("Range", np.int64(5), np.int64(1), np.int64(2)),
    row("Range", np.float32(1), np.float32(0), np.float32(-0.3)),
    row("Cast", ints(-5, 0, END), to=8),
    row("Cast", floats(0.1, 1e10, np.inf), to=8),
    row("Cast", texts("1.5", "-2e3", "INF"), to=1),
    row("DFT", (2, 6, 1), np.int64(8), np.int64(1), onesided=1),
    row("DFT", (2, 5, 3, 2), None, np.int64(1), inverse=1),
    row("DFT", (2, 5, 2), None, np.int64(1), inverse=1, onesided=1, reference=True),
    row("STFT", (2, 20, 1), np.int64(3), (8,)),
]

MOVEMENT = [
    row("Reshape", (2, 3, 4), ints(0, -1, 2)),
    row("Reshape", (0, 3), ints(3, 0), allowzero=1),
    row("Flatten", (0, 3, 2), axis=1),
    row("Squeeze", (1, 3, 1), ints(-1, 0)),
    row("Unsqueeze", (2, 3), ints(-1, 0, 2)),
    row("Expand", (2, 1, 2, 1, 2, 1), ints(2, 1, 3, 1, 3, 1, 3)),
    row("Split", (7, 2), num_outputs=3, outputs=3),
    row("Slice", (4, 5, 6), ints(-100, 1), ints(-END, END), ints(-1, 0), ints(-1, 2)),
    row("Slice", (4, 5), ints(3), ints(1), ints(1)),
    row("Slice", ints(1, 2, 3, 4), ints(-1), ints(-END), ints(0), ints(-2)),
    row("Pad", (3, 4), ints(1, -1, -2, 2), np.float32(7)),
    row("Pad", (1, 2, 1, 2, 1, 2, 1), ints(*[1] * 7, *[0] * 7)),
    *(row("Pad", (2, 3), ints(5, 4), None, ints(-1), mode=mode, reference=True) for mode in ("edge", "wrap")),
    row("GatherElements", (3, 4, 5), whole(np.int64, 2, 6, 4, low=-4, high=4), axis=1),
    row("GatherND", (2, 3, 4, 2), whole(np.int64, 2, 5, 2, low=-3, high=3), batch_dims=1),
    *(
        row("ScatterElements", (3, 4), whole(np.int64, 2, 6, low=-4, high=4), (2, 6), axis=1, reduction=reduction)
        for reduction in ("add", "mul", "max", "min")
    ),
    row("ScatterND", (4, 3, 2), ints([0, -1], [2, 1]), (2, 2)),
    row("ScatterND", (4, 0), ints([1], [2]), (2, 0), reference=True),
    row("ScatterND", (4, 3), ints([1], [1]), (2, 3), reduction="mean", opset=29, reference=True),
    row("TopK", whole(np.int64, 5, 3, high=3), ints(4), axis=0, largest=0, outputs=2),
    row("Unique", whole(np.float32, 3, 8, high=2), axis=1, outputs=4),
    row("Unique", texts("b", "a", "b"), sorted=0, outputs=4),
    row("Unique", texts("b", "ab", "", "é", "a", "b"), outputs=4),
    row("NonZero", whole(np.float32, 2, 3, 2, high=2)),
    row("Compress", (3, 4), np.array([True, False, True]), axis=-1),
    row("OneHot", ints([0, -1], [5, 2]), np.int64(3), floats(-1, 1), axis=-3),
    row("Trilu", (2, 3, 4), np.int64(-1), upper=0),
    row("ReverseSequence", (4, 2, 1, 2, 1, 2), ints(3, 1)),
    row("NonMaxSuppression", (2, 9, 4), (2, 3, 9), ints(END), floats(0.2), floats(-0.5)),
]

_SCALE = np.float32(0.3)

QUANTIZED = [
    row("QuantizeLinear", (np.arange(-40, 40) + 0.5).astype(np.float32) * _SCALE, _SCALE, np.int8(3)),
    row("QuantizeLinear", (3, 5), floats(0.1, 0.2, 0.01), np.uint8([0, 9, 200]), axis=0),
    row("QuantizeLinear", (2, 5), floats([0.1, 0.2], [0.3, 0.01]), np.int16([[0, 1], [2, 3]]), block_size=3),
    row("DequantizeLinear", whole(np.int8, 2, 5), (2, 2), whole(np.int8, 2, 2), block_size=3),
    row("DynamicQuantizeLinear", np.zeros(4, np.float32), outputs=3),
    row("MatMulInteger", whole(np.uint8, 2, 3, 4), whole(np.int8, 4, 5), np.uint8(7), whole(np.int8, 5)),
    row(
        "ConvInteger",
        whole(np.uint8, 1, 40, 4, 4, high=256),
        whole(np.uint8, 2, 40, 3, 3, high=256),
        np.uint8(3),
        pads=[1] * 4,
    ),
    row(
        "QLinearConv",
        *(whole(np.uint8, 1, 2, 4, 4), _SCALE, np.uint8(50)),
        *(whole(np.uint8, 3, 2, 2, 2), floats(0.01, 0.02, 0.03), np.uint8([40] * 3)),
        *(_SCALE, np.uint8(128), whole(np.int32, 3)),
    ),
]

TEXT = [
    row("StringConcat", texts(["a"], ["é"]), texts("x", "")),
    row("RegexFullMatch", texts("ab", "abc"), pattern="a."),
    row("StringSplit", texts("a,b,,c", "", "d"), delimiter=",", maxsplit=2, outputs=2),
    row("StringSplit", texts([" a  b ", "c"]), outputs=2),
    row("StringNormalizer", texts("The", "Cat"), stopwords=["the"], case_change_action="UPPER", locale="C"),
    row("StringNormalizer", texts("a", "a"), stopwords=["a"], is_case_sensitive=1, locale="C"),
    row("ai.onnx.ml.LabelEncoder", texts(["b", "z"], ["a", "b"]), keys_strings=["a", "b"], values_int64s=[5, 7]),
    row("ai.onnx.ml.LabelEncoder", floats(1, np.nan, 3), keys_floats=[np.nan, 1.0], values_strings=["x", "y"]),
    row("ai.onnx.ml.CategoryMapper", ints(2, 9), cats_int64s=[1, 2], cats_strings=["a", "b"]),
    row("ai.onnx.ml.Scaler", (2, 2), offset=[1.0, 2.0], scale=[0.5, 3.0]),
    *(
        row(
            "TfIdfVectorizer",
            texts(["a", "b", "a", "c", "b"], ["c", "z", "a", "a", "b"]),
            min_gram_length=1,
            max_gram_length=2,
            max_skip_count=1,
            ngram_counts=[0, 2],
            mode=mode,
            pool_strings=["a", "b", "a", "b", "c", "a"],
            ngram_indexes=[3, 1, 0, 2],
            weights=[0.5, 2.0, 3.0, 4.0],
        )
        for mode in ("IDF", "TFIDF")
    ),
]

ROWS = [*LAYERS, *RESIZING, *ARITHMETIC, *MOVEMENT, *QUANTIZED, *TEXT]
