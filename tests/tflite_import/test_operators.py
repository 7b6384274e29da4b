"""Each operator alone, against LiteRT. Arrays are fed, and Python's numbers and lists are constants."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import graphport as gp
from tests.tflite_import.files import check, const, fed, load, one_op, state

F, I32, I64, B = np.float32, np.int32, np.int64, np.bool_
RNG = np.random.default_rng(0)
ROWS = []


def r(*shape):
    return RNG.normal(size=shape).astype(F)


def w(*shape):
    return const(r(*shape) / 2)


def ints(low, high, *shape, dtype=I32):
    return np.asarray(RNG.integers(low, high, shape), dtype)


def row(names, inputs, outputs=(F,), **options):
    for name in names.split():
        ROWS.append(pytest.param(name, inputs, outputs, options, id=f"{name}-{len(ROWS)}"))


def strided(padding, h, w, **more):
    return {"padding": padding, "stride_h": h, "stride_w": w, **more}


# Arithmetic

row("ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOGISTIC LOG_SOFTMAX NEG RELU RELU6 RELU_0_TO_1", [4 * r(3, 5)])
row("RELU_N1_TO_1 SIGN SIN SQUARE TANH ZEROS_LIKE L2_NORMALIZATION GELU", [4 * r(3, 5)])
row("L2_NORMALIZATION", [F([[0, 0], [1e-7, 0], [3e-6, 4e-6]])])
row("LOG RSQRT SQRT", [abs(r(4))])
row("ROUND", [F([-2.5, -0.5, 0.5, 1.5, 2.4])])
row("ABS NEG SIGN", [ints(-5, 5, 6)], [I32])
row("GELU", [r(6)], approximate=True)
row("LEAKY_RELU", [r(6)], alpha=1.5)
row("SOFTMAX", [r(2, 3, 4)], beta=0.5)
row("PRELU", [r(2, 3, 4), w(1, 4)])
row("ADD SUB MUL DIV", [4 * r(2, 1, 3), r(4, 1)], fused_activation_function="RELU6")
row("ADD", [r(5), r(5)], fused_activation_function="RELU_N1_TO_1")
row("ATAN2 FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM SQUARED_DIFFERENCE", [4 * r(3, 4), r(3, 4)])
row("ADD SUB MUL DIV", [ints(-9, 9, 12), I32([-4, -3, 2, 5] * 3)], [I32], fused_activation_function="RELU")
row("DIV FLOOR_DIV FLOOR_MOD MAXIMUM BITWISE_XOR", [ints(-9, 9, 12), I32([-4, -3, 2, 5] * 3)], [I32])
row("POW", [abs(r(5)), r(5)])
row("POW", [ints(-3, 4, 5), ints(0, 5, 5)], [I32])
row("RIGHT_SHIFT", [ints(-99, 99, 6), ints(0, 5, 6)], [I32])
row("ADD_N", [r(3), r(3), r(3)])
row("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL", [ints(0, 3, 3, 4), ints(0, 3, 4)], [B])
row("EQUAL", [np.array([b"a", b"bc"], object), [b"a", b"b"]], [B])
row("LOGICAL_AND LOGICAL_OR", [r(8) > 0, r(8) > 0], [B])
row("LOGICAL_NOT", [r(8) > 0], [B])
row("SELECT", [r(3) > 0, r(3, 3), r(3, 3)])
row("SELECT_V2", [r(3) > 0, r(3, 3), r(3, 1)])
row("MEAN SUM REDUCE_PROD REDUCE_MAX REDUCE_MIN", [r(2, 3, 4), [0, -1, 0]])
row("MEAN SUM", [r(2, 3, 4), I32([1])], keep_dims=True)
row("MEAN SUM REDUCE_MAX", [ints(-9, 9, 3, 4), 1], [I32])
row("REDUCE_ANY REDUCE_ALL", [r(6, 2) > 0, [1]], [B])
row("ARG_MAX ARG_MIN", [ints(0, 3, 4, 5).astype(F), [-2]], [I64], output_type="INT64")
row("ARG_MAX", [r(4, 5) > 0, 1], [I32], output_type="INT32")
row("CUMSUM", [r(3, 4), 1], exclusive=True, reverse=True)
row("CAST", [5 * r(6)], [I32])
row("CAST", [F([0, 0.3, -2])], [B])
row("CAST", [ints(-300, 300, 6)], [np.uint8])
row("CAST", [fed(ints(-9, 9, 6, dtype=np.int8), 0.5, 3)])
row("BITCAST", [r(3)], [I32])
row("BITCAST", [ints(0, 256, 2, 4, dtype=np.uint8)], [np.uint32])
row("FAKE_QUANT", [r(20)], min=-0.9, max=1.3, num_bits=5)
row("DEQUANTIZE", [r(4).astype(np.float16)])

# Shapes

row("SHAPE", [r(2, 3)], [I64], out_type="INT64")
row("RANK", [r(2, 3)], [I32])
row("RESHAPE", [r(2, 6), I32([3, -1])])
row("RESHAPE", [r(2, 6)], new_shape=[-1, 4])
row("RESHAPE", [r(1, 1)], new_shape=[0])
row("SQUEEZE", [r(1, 3, 1)])
row("SQUEEZE", [r(1, 3, 1)], squeeze_dims=[-1])
row("EXPAND_DIMS", [r(2, 3), -1])
row("TRANSPOSE", [r(2, 3, 4), [2, -3, 1]])
row("CONCATENATION", [r(2, 3), r(2, 1)], axis=-1)
row("PACK", [r(2, 3), r(2, 3)], axis=-1, values_count=2)
row("UNPACK", [r(3, 2)], [F, F], axis=-1, num=2)
row("SPLIT", [-1, r(3, 4)], [F, F], num_splits=2)
row("SPLIT_V", [r(5, 2), [1, -1, 2], 0], [F, F, F], num_splits=3)
row("SLICE", [r(4, 5), [1, 2], [2, -1]])
row("SLICE", [r(4, 5), I32([1, 2]), I32([2, -1])])
row("STRIDED_SLICE", [r(4, 5, 3), [3, 0, 1], [0, 9, 2], [-1, 2, 1]], end_mask=1, shrink_axis_mask=4)
row("STRIDED_SLICE", [r(4, 5, 3), [0, 0, 1], [0, 0, 3], [1, 1, 1]], ellipsis_mask=1, new_axis_mask=2)
row("STRIDED_SLICE", [r(6, 5), I32([2, 1]), [3, 2], [1, 1]], offset=True)
row("REVERSE_V2", [r(3, 4), [1]])
row("REVERSE_SEQUENCE", [r(3, 4, 2), I32([4, 1, 3])], seq_dim=1, batch_dim=0)
row("TILE", [r(2, 3), [2, 3]])
row("FILL", [I32([2, 3]), 1.5])
row("RANGE", [I32(7)[...], 1, -2], [I32])
row("RANGE", [0.5, F(2)[...], 0.25])
row("BROADCAST_TO", [r(3, 1), [2, 3, 4]], version=2)
row("BROADCAST_ARGS", [I32([3, 1]), [2, 1, 4]], [I32])
row("PAD", [r(2, 3), [[1, 0], [2, 3]]])
row("PADV2", [r(2, 3), [[1, 0], [2, 3]], [7.0]])
row("MIRROR_PAD", [r(3, 4), [[1, 2], [3, 0]]], mode="REFLECT")
row("MIRROR_PAD", [r(3, 4), [[1, 3], [2, 0]]], mode="SYMMETRIC")
row("SPACE_TO_DEPTH DEPTH_TO_SPACE", [r(1, 4, 6, 8)], block_size=2)
row("SPACE_TO_BATCH_ND", [r(1, 5, 4, 2), [2, 3], [[1, 0], [0, 2]]])
row("BATCH_TO_SPACE_ND", [r(4, 3, 2), [2], [[1, 0]]])

# Indexing

row("GATHER", [r(3, 4, 2), ints(0, 4, 2, 3)], axis=-2)
row("GATHER", [r(3, 4, 5), ints(0, 5, 3, 2)], axis=2, batch_dims=1)
row("GATHER", [[b"zero", b"", b"two"], I32([2, 1, 0])], [object])
row("GATHER_ND", [r(3, 4, 2), ints(0, 3, 5, 2)])
row("SCATTER_ND", [I32([[1], [3], [1]]), r(3, 2), [4, 2]])
row("SPARSE_TO_DENSE", [I32([[0, 1], [2, 0]]), [3, 2], r(2), -1.0])
row("SPARSE_TO_DENSE", [I32([3, 1]), [5], 2.0, 0.0])
row("ONE_HOT", [I32([[0, 2, -1, 4]]), 3, 5.0, -1.0], axis=1)
row("MATRIX_DIAG", [r(2, 3)])
row("MATRIX_SET_DIAG", [r(2, 3, 4), r(2, 3)])
row("WHERE", [r(3, 4) > 0], [I64])
row("TOPK_V2", [ints(0, 4, 3, 6).astype(F), 3], [F, I32])
row("UNIQUE", [ints(0, 5, 9)], [I32, I32])
row("BUCKETIZE", [F([-2, 0, 0.5, 1, 7])], [I32], boundaries=[0, 1, 3])
row("SEGMENT_SUM", [r(5, 2), I32([0, 0, 1, 2, 2])])
row(" ".join(f"UNSORTED_SEGMENT_{how}" for how in ("SUM", "PROD", "MAX", "MIN")), [r(5, 2), I32([3, 0, -1, 3, 0]), 4])
row("EMBEDDING_LOOKUP", [I32([2, 0, 2]), w(3, 4)])
row("HASHTABLE_LOOKUP", [I32([5, 4, -1, 99]), [-1, 2, 5], w(3, 2)], [F, np.uint8])
for combiner in ("SUM", "MEAN", "SQRTN"):
    places = I32([[0, 0], [2, 0], [2, 1]])
    row("EMBEDDING_LOOKUP_SPARSE", [I32([1, 3, 0]), places, I32([3, 2]), F([1, 2, 4]), w(4, 3)], combiner=combiner)

# Layers

for padding in ("SAME", "VALID"):
    dilated = {"dilation_h_factor": 2, "fused_activation_function": "RELU"}
    row("CONV_2D", [r(2, 8, 7, 4), w(6, 2, 3, 2), w(6)], **strided(padding, 1, 2, **dilated))
    row("DEPTHWISE_CONV_2D", [r(2, 8, 7, 3), w(1, 2, 3, 6), w(6)], **strided(padding, 3, 2, **dilated))
    row("CONV_3D", [r(1, 4, 5, 6, 2), w(2, 3, 2, 2, 3), w(3)], **strided(padding, 1, 2, stride_d=2, **dilated))
    window = {"filter_height": 3, "filter_width": 2, "fused_activation_function": "RELU_N1_TO_1"}
    row("AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D", [r(2, 6, 7, 2)], **strided(padding, 2, 3, **window))
GAPS = np.where(np.eye(4, 6), np.nan, r(4, 6)).reshape(1, 4, 6, 1)
row("MAX_POOL_2D", [GAPS], **strided("VALID", 2, 2, filter_height=2, filter_width=2))
row("TRANSPOSE_CONV", [[1, 5, 8, 3], w(3, 3, 4, 2), r(1, 3, 4, 2), w(3)], **strided("SAME", 2, 2))
row("TRANSPOSE_CONV", [[1, 8, 6, 3], w(3, 3, 3, 2), r(1, 3, 4, 2)], **strided("VALID", 2, 1))
row("CONV_3D_TRANSPOSE", [[1, 4, 3, 6, 3], w(2, 2, 3, 3, 2), r(1, 2, 3, 3, 2)], **strided("SAME", 1, 2, stride_d=2))
row("FULLY_CONNECTED", [r(2, 3, 4), w(5, 6), w(5)], fused_activation_function="RELU")
row("FULLY_CONNECTED", [r(2, 3, 4), r(5, 4), None], keep_num_dims=True)
row("BATCH_MATMUL", [r(2, 1, 4, 3), r(3, 5, 4)], adj_x=True, adj_y=True)
row("LOCAL_RESPONSE_NORMALIZATION", [r(1, 2, 2, 7)], radius=2, bias=1.5, alpha=0.3, beta=0.6)
for alignment in ({}, {"align_corners": True}, {"half_pixel_centers": True}):
    row("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", [r(1, 4, 7, 2), [9, 3]], **alignment)

# Recurrent layers, which are run three times


def lstm_weights(coupled=False, peepholes=False, projected=False):
    size = 2 if projected else 4

    def gates(*shape, count=4):
        return [None if coupled else w(*shape), *(w(*shape) for _ in range(count - 1))]

    seeing = gates(4, count=3) if peepholes else [None] * 3
    return [*gates(4, 3), *gates(4, size), *seeing, *gates(4), *([w(2, 4), w(2)] if projected else [None, None])]


TANH = {"fused_activation_function": "TANH"}
RNN = [w(4, 3), w(4, 4), w(4), state((2, 4))]
STATES = [state((2, 4)), state((2, 4))]
BOTH_LSTMS = [*lstm_weights(), *lstm_weights(peepholes=True), *STATES, *STATES]

row("RNN", [r(2, 3), *RNN], fused_activation_function="RELU")
row("UNIDIRECTIONAL_SEQUENCE_RNN", [r(2, 5, 3), *RNN], **TANH)
row("BIDIRECTIONAL_SEQUENCE_RNN", [r(5, 2, 3), *RNN, *RNN, None, None, None], [F, F], time_major=True, **TANH)
row("BIDIRECTIONAL_SEQUENCE_RNN", [r(2, 5, 3), *RNN, *RNN, r(2, 5, 3), None, None], merge_outputs=True, **TANH)
row("BIDIRECTIONAL_SEQUENCE_RNN", [r(5, 2, 3), *RNN, *RNN, r(5, 2, 3), None, None], [F, F], time_major=True, **TANH)
row("BIDIRECTIONAL_SEQUENCE_RNN", [r(2, 5, 3), *RNN, *RNN, r(2, 5, 2), w(4, 2), w(4, 2)], [F, F], **TANH)
row("LSTM", [r(2, 3), *lstm_weights(), *STATES], **TANH)
row("LSTM", [r(2, 3), *lstm_weights(peepholes=True), *STATES, w(4), w(4), w(4), w(4)], **TANH)
row("UNIDIRECTIONAL_SEQUENCE_LSTM", [r(5, 2, 3), *lstm_weights(), *STATES], time_major=True, **TANH)
row("UNIDIRECTIONAL_SEQUENCE_LSTM", [r(2, 5, 3), *lstm_weights(), *STATES], cell_clip=0.2, **TANH)
row("UNIDIRECTIONAL_SEQUENCE_LSTM", [r(2, 5, 3), *lstm_weights(), *STATES], fused_activation_function="RELU6")
PROJECTED = [r(2, 5, 3), *lstm_weights(True, True, True), state((2, 2)), state((2, 4))]
row("UNIDIRECTIONAL_SEQUENCE_LSTM", [*PROJECTED, None, w(4), w(4), w(4)], proj_clip=0.3, **TANH)
DIAGONAL = [r(2, 5, 3), *lstm_weights()[:4], w(4), w(4), w(4), w(4), *lstm_weights()[8:], *STATES]
row("UNIDIRECTIONAL_SEQUENCE_LSTM", DIAGONAL, diagonal_recurrent_tensors=True, **TANH)
row("BIDIRECTIONAL_SEQUENCE_LSTM", [r(5, 2, 3), *BOTH_LSTMS, *[None] * 9], [F, F], **TANH)
row("BIDIRECTIONAL_SEQUENCE_LSTM", [r(2, 5, 3), *BOTH_LSTMS, r(2, 5, 3), *[None] * 8], [F, F], time_major=False, **TANH)
AUXILIARY = [r(5, 2, 3), *BOTH_LSTMS, r(5, 2, 3), *(w(4, 3) for _ in range(8))]
row("BIDIRECTIONAL_SEQUENCE_LSTM", AUXILIARY, merge_outputs=True, **TANH)
row("LSTM", [r(2, 3), STATES[0], w(16, 7), w(16), STATES[1]], [F] * 4, kernel_type="BASIC", **TANH)
row("SVDF", [r(2, 3), w(6, 3), w(6, 4), w(3), state((2, 24))], rank=2, fused_activation_function="RELU")

# Text

SENTENCE = np.array([b"the quick  brown\tfox jumps "], object)
row("SKIP_GRAM", [SENTENCE], [object], ngram_size=2)
row("SKIP_GRAM", [SENTENCE], [object], ngram_size=3, max_skip_size=2, include_all_ngrams=True)
row("SKIP_GRAM", [SENTENCE], [object], ngram_size=6, include_all_ngrams=True)
row("LSH_PROJECTION", [w(3, 4), ints(0, 9999, 5, 2), w(5)], [I32], type="DENSE")
row("LSH_PROJECTION", [w(3, 4), ints(0, 9999, 5)], [I32], type="SPARSE")

# Detection and signals

CORNERS = r(20, 2) / 2
BOXES = np.hstack([CORNERS, CORNERS + 1 + abs(r(20, 2))])
HALVES = F([[0, 0, 2, 1], [0, 0, 1, 1], [5, 5, 6, 6]])
row("NON_MAX_SUPPRESSION_V4", [BOXES, r(20), 12, 0.3, -0.5], [I32, I32])
row("NON_MAX_SUPPRESSION_V4", [HALVES, F([3, 2, 1]), 3, 0.5, 0.0], [I32, I32])
row("NON_MAX_SUPPRESSION_V4", [HALVES, F([3, 2, 1]), 3, 0.0, 0.0], [I32, I32])
row("NON_MAX_SUPPRESSION_V5", [BOXES, abs(r(20)), 12, 0.3, 0.1, 0.0], [I32, F, I32])
row("NON_MAX_SUPPRESSION_V5", [BOXES, abs(r(20)), 12, 0.5, 0.1, 0.4], [I32, F, I32])

SSD = {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0, "num_classes": 3, "max_detections": 6}
SSD |= {"nms_score_threshold": 0.25, "nms_iou_threshold": 0.4, "max_classes_per_detection": 1}
SSD_INPUTS = [r(1, 20, 6), RNG.random((1, 20, 4), F), const(np.hstack([CORNERS, abs(r(20, 2)) + 0.5]))]
for more in ({}, {"max_classes_per_detection": 2}, {"use_regular_nms": True, "detections_per_class": 3}):
    row("TFLite_Detection_PostProcess", SSD_INPUTS, [F] * 4, custom=flexbuffers.Dumps(SSD | more))
FEW = SSD | {"use_regular_nms": True, "nms_score_threshold": 0.97}
row("TFLite_Detection_PostProcess", SSD_INPUTS, [F] * 4, custom=flexbuffers.Dumps(FEW))

row("REAL IMAG COMPLEX_ABS", [(r(4) + 1j * r(4)).astype(np.complex64)])
row("RFFT2D", [r(2, 5, 6), [4, 8]], [np.complex64])
row("AudioSpectrogram", [r(40, 2)], custom=flexbuffers.Dumps({"window_size": 12, "stride": 5}))
MELS = {"lower_frequency_limit": 20, "upper_frequency_limit": 4000, "filterbank_channel_count": 10}
row("Mfcc", [abs(r(1, 2, 129)), [16000]], custom=flexbuffers.Dumps(MELS | {"dct_coefficient_count": 5}))


@pytest.mark.parametrize(("name", "inputs", "outputs", "options"), ROWS)
def test_an_operator_computes_what_litert_does(name, inputs, outputs, options):
    check(one_op(name, inputs, outputs, **options), runs=3 if name.endswith(("RNN", "LSTM", "SVDF")) else 1)


def test_random_numbers_have_their_distributions():
    def drawn(name, inputs, dtype=F):
        (numbers,) = gp.Session(load(one_op(name, inputs, [dtype], seed=1, seed2=2).bytes())).run({}).values()
        return numbers

    uniform = drawn("RANDOM_UNIFORM", [[4000]])
    normal = drawn("RANDOM_STANDARD_NORMAL", [[4000]])
    classes = drawn("MULTINOMIAL", [np.log([[0.2, 0.8]]).tolist(), 4000], I64)
    moments = [uniform.mean(), uniform.var(), normal.mean(), normal.var(), classes.mean()]
    np.testing.assert_allclose(moments, [0.5, 1 / 12, 0, 1, 0.8], atol=0.05)


def test_a_negative_index_fails_as_in_litert():
    net = one_op("GATHER", [r(3), I32([1, -1])])
    with pytest.raises(gp.InvalidInput, match="indices must not be negative"):
        gp.Session(load(net.bytes())).run(net.feeds)
