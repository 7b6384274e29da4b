"""The options of the builtin operators, under the schema's names and with its defaults.

An operator has two unions for its options, since the first ran out of tags. Operators without options are left out.
"""

from typing import NamedTuple

from graphport.schemas.flatbuffer import (
    BOOL,
    FLOAT32,
    INT8,
    INT32,
    INT64,
    TEXT,
    UINT32,
    Block,
    Choice,
    Kind,
    Numbers,
    OneOf,
    Record,
)
from graphport.schemas.tflite.dtypes import TENSOR_TYPE


class Options(NamedTuple):
    union: str  # the field of `Operator` that holds them
    tag: int
    record: Record


OPTIONS: dict[str, Options] = {}  # by the operator's name


def _first(tag: int, operators: str, **fields: Kind) -> None:
    OPTIONS.update(dict.fromkeys(operators.split(), Options("builtin_options", tag, Record(**fields))))


def _second(tag: int, operators: str, **fields: Kind) -> None:
    OPTIONS.update(dict.fromkeys(operators.split(), Options("builtin_options_2", tag, Record(**fields))))


_INTS = Numbers(INT32)
_LONGS = Numbers(INT64)
_BYTES = Block("uint8")
_ONE = INT32.defaulting(1)
_TRUE = BOOL.defaulting(True)
_PADDING = Choice(["SAME", "VALID"])
_ACTIVATION = Choice(["NONE", "RELU", "RELU_N1_TO_1", "RELU6", "TANH", "SIGN_BIT"])

# Runs of fields that several tables share.
_STRIDED = {"padding": _PADDING, "stride_w": INT32, "stride_h": INT32}
_DILATED = {"dilation_w_factor": _ONE, "dilation_h_factor": _ONE}
_FUSED = {"fused_activation_function": _ACTIVATION}
_HYBRID = {"asymmetric_quantize_inputs": BOOL}
_CELL = {**_FUSED, "cell_clip": FLOAT32, "proj_clip": FLOAT32}

_first(1, "CONV_2D", **_STRIDED, **_FUSED, **_DILATED, quantized_bias_type=TENSOR_TYPE)
_first(2, "DEPTHWISE_CONV_2D", **_STRIDED, depth_multiplier=INT32, **_FUSED, **_DILATED)
_first(3, "CONCAT_EMBEDDINGS", num_channels=INT32, num_columns_per_channel=_INTS, embedding_dim_per_channel=_INTS)
_first(4, "LSH_PROJECTION", type=Choice(["UNKNOWN", "SPARSE", "DENSE"]))
_first(5, "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D", **_STRIDED, filter_width=INT32, filter_height=INT32, **_FUSED)
_first(6, "SVDF", rank=INT32, **_FUSED, **_HYBRID)
_first(7, "RNN", **_FUSED, **_HYBRID)
_first(
    8,
    "FULLY_CONNECTED",
    **_FUSED,
    weights_format=Choice(["DEFAULT", "SHUFFLED4x16INT8"]),
    keep_num_dims=BOOL,
    **_HYBRID,
    quantized_bias_type=TENSOR_TYPE,
    quant_spec=Numbers(INT8),
)
_first(9, "SOFTMAX", beta=FLOAT32)
_first(10, "CONCATENATION", axis=INT32, **_FUSED)
_first(11, "ADD", **_FUSED, pot_scale_int16=_TRUE)
_first(12, "L2_NORMALIZATION", **_FUSED)
_first(13, "LOCAL_RESPONSE_NORMALIZATION", radius=INT32, bias=FLOAT32, alpha=FLOAT32, beta=FLOAT32)
_first(14, "LSTM", **_CELL, kernel_type=Choice(["FULL", "BASIC"]), **_HYBRID)
_first(15, "RESIZE_BILINEAR", new_height=INT32, new_width=INT32, align_corners=BOOL, half_pixel_centers=BOOL)
_first(16, "CALL", subgraph=UINT32)
_first(17, "RESHAPE", new_shape=_INTS)
_first(18, "SKIP_GRAM", ngram_size=INT32, max_skip_size=INT32, include_all_ngrams=BOOL)
_first(19, "SPACE_TO_DEPTH", block_size=INT32)
_first(20, "EMBEDDING_LOOKUP_SPARSE", combiner=Choice(["SUM", "MEAN", "SQRTN"]))
_first(21, "MUL", **_FUSED)
_first(23, "GATHER", axis=INT32, batch_dims=INT32)
_first(27, "MEAN SUM REDUCE_PROD REDUCE_MAX REDUCE_MIN REDUCE_ANY REDUCE_ALL", keep_dims=BOOL)
_first(28, "SUB", **_FUSED, pot_scale_int16=_TRUE)
_first(29, "DIV", **_FUSED)
_first(30, "SQUEEZE", squeeze_dims=_INTS)
_first(31, "UNIDIRECTIONAL_SEQUENCE_RNN", time_major=BOOL, **_FUSED, **_HYBRID)
_first(
    32,
    "STRIDED_SLICE",
    begin_mask=INT32,
    end_mask=INT32,
    ellipsis_mask=INT32,
    new_axis_mask=INT32,
    shrink_axis_mask=INT32,
    offset=BOOL,
)
_first(35, "SPLIT", num_splits=INT32)
_first(37, "CAST", in_data_type=TENSOR_TYPE, out_data_type=TENSOR_TYPE)
_first(40, "ARG_MAX", output_type=TENSOR_TYPE)
_first(49, "TRANSPOSE_CONV", **_STRIDED, **_FUSED, quantized_bias_type=TENSOR_TYPE)
_first(50, "SPARSE_TO_DENSE", validate_indices=BOOL)
_first(55, "SHAPE", out_type=TENSOR_TYPE)
_first(57, "ARG_MIN", output_type=TENSOR_TYPE)
_first(58, "FAKE_QUANT", min=FLOAT32, max=FLOAT32, num_bits=INT32, narrow_range=BOOL)
_first(59, "PACK", values_count=INT32, axis=INT32)
_first(61, "ONE_HOT", axis=INT32)
_first(64, "UNPACK", num=INT32, axis=INT32)
_first(69, "BIDIRECTIONAL_SEQUENCE_LSTM", **_CELL, merge_outputs=BOOL, time_major=_TRUE, **_HYBRID)
_first(70, "BIDIRECTIONAL_SEQUENCE_RNN", time_major=BOOL, **_FUSED, merge_outputs=BOOL, **_HYBRID)
_first(71, "UNIDIRECTIONAL_SEQUENCE_LSTM", **_CELL, time_major=BOOL, **_HYBRID, diagonal_recurrent_tensors=BOOL)
_first(74, "RESIZE_NEAREST_NEIGHBOR", align_corners=BOOL, half_pixel_centers=BOOL)
_first(75, "LEAKY_RELU", alpha=FLOAT32)
_first(77, "MIRROR_PAD", mode=Choice(["REFLECT", "SYMMETRIC"]))
_first(79, "SPLIT_V", num_splits=INT32)
_first(80, "UNIQUE", idx_out_type=Choice(TENSOR_TYPE.names, default="INT32"))
_first(87, "REVERSE_SEQUENCE", seq_dim=INT32, batch_dim=INT32)
_first(92, "IF", then_subgraph_index=INT32, else_subgraph_index=INT32)
_first(93, "WHILE", cond_subgraph_index=INT32, body_subgraph_index=INT32)
_first(94, "DEPTH_TO_SPACE", block_size=INT32)
_first(101, "BATCH_MATMUL", adj_x=BOOL, adj_y=BOOL, **_HYBRID)
_first(102, "CUMSUM", exclusive=BOOL, reverse=BOOL)
_first(103, "CALL_ONCE", init_subgraph_index=INT32)
_first(
    106,
    "CONV_3D CONV_3D_TRANSPOSE",
    padding=_PADDING,
    stride_d=INT32,
    stride_w=INT32,
    stride_h=INT32,
    **_FUSED,
    dilation_d_factor=_ONE,
    **_DILATED,
)
_first(107, "HASHTABLE", table_id=INT32, key_dtype=TENSOR_TYPE, value_dtype=TENSOR_TYPE)
_first(111, "VAR_HANDLE", container=TEXT, shared_name=TEXT)
_first(114, "RANDOM_UNIFORM RANDOM_STANDARD_NORMAL MULTINOMIAL", seed=INT64, seed2=INT64)
_first(115, "BUCKETIZE", boundaries=Numbers(FLOAT32))
_first(116, "GELU", approximate=BOOL)

_second(1, "STABLEHLO_CONCATENATE", dimension=INT64)
_second(2, "STABLEHLO_BROADCAST_IN_DIM", broadcast_dimensions=_LONGS)
_second(3, "STABLEHLO_SLICE", start_indices=_LONGS, limit_indices=_LONGS, strides=_LONGS)
_second(
    4,
    "STABLEHLO_CONVOLUTION",
    window_strides=_LONGS,
    padding=_LONGS,
    lhs_dilation=_LONGS,
    rhs_dilation=_LONGS,
    window_reversal=Numbers(BOOL),
    input_batch_dimension=INT64,
    input_feature_dimension=INT64,
    input_spatial_dimensions=_LONGS,
    kernel_input_feature_dimension=INT64,
    kernel_output_feature_dimension=INT64,
    kernel_spatial_dimensions=_LONGS,
    output_batch_dimension=INT64,
    output_feature_dimension=INT64,
    output_spatial_dimensions=_LONGS,
    feature_group_count=INT64,
    batch_group_count=INT64,
    precision_config=Numbers(UINT32),
)
_second(
    5,
    "STABLEHLO_CUSTOM_CALL",
    call_target_name=TEXT,
    has_side_effect=BOOL,
    backend_config=TEXT,
    api_version=INT32,
    called_computations=_INTS,
    custom_attributes=_BYTES,
)
_second(6, "STABLEHLO_REDUCE", dimensions=_LONGS, body_subgraph_index=INT32)
_second(
    7,
    "STABLEHLO_SCATTER",
    indices_are_sorted=BOOL,
    update_window_dims=_LONGS,
    inserted_window_dims=_LONGS,
    scatter_dims_to_operand_dims=_LONGS,
    index_vector_dim=INT64,
    unique_indices=BOOL,
    update_computation_subgraph_index=INT32,
)
_second(
    8,
    "STABLEHLO_COMPARE",
    comparison_direction=Choice(["EQ", "NE", "GE", "GT", "LE", "LT"], UINT32),
    compare_type=Choice(["NOTYPE", "FLOAT", "FLOAT_TOTAL_ORDER", "SIGNED", "UNSIGNED"], UINT32),
)
_second(9, "STABLEHLO_DYNAMIC_SLICE", slice_sizes=_LONGS)
_second(10, "STABLEHLO_PAD", edge_padding_low=_LONGS, edge_padding_high=_LONGS, interior_padding=_LONGS)
_second(11, "STABLEHLO_IOTA", iota_dimension=INT64)
_second(
    12,
    "STABLEHLO_DOT_GENERAL",
    lhs_batching_dimensions=_LONGS,
    rhs_batching_dimensions=_LONGS,
    lhs_contracting_dimensions=_LONGS,
    rhs_contracting_dimensions=_LONGS,
    precision_config=Numbers(UINT32),
)
_second(
    13,
    "STABLEHLO_REDUCE_WINDOW",
    window_dimensions=_LONGS,
    window_strides=_LONGS,
    base_dilations=_LONGS,
    window_dilations=_LONGS,
    padding=_LONGS,
    body_subgraph_index=INT32,
)
_second(14, "STABLEHLO_SORT", dimension=INT64, is_stable=BOOL, comparator_subgraph_index=INT32)
_second(15, "STABLEHLO_WHILE", cond_subgraph_index=INT32, body_subgraph_index=INT32)
_second(
    16,
    "STABLEHLO_GATHER",
    offset_dims=_LONGS,
    collapsed_slice_dims=_LONGS,
    start_index_map=_LONGS,
    index_vector_dim=INT64,
    slice_sizes=_LONGS,
    indices_are_sorted=BOOL,
)
_second(17, "STABLEHLO_TRANSPOSE", permutation=_LONGS)
_second(19, "STABLEHLO_RNG_BIT_GENERATOR", algorithm=Choice(["DEFAULT", "PHILOX", "THREEFRY"]))
_second(
    20,
    "REDUCE_WINDOW",
    reduce_function=Choice(["UNSUPPORTED", "ADD", "MUL", "MINIMUM", "MAXIMUM", "ALL", "ANY"], INT32),
)
_second(
    21,
    "STABLEHLO_COMPOSITE",
    name=TEXT,
    decomposition_subgraph_index=INT32,
    composite_attributes=_BYTES,
    composite_attributes_format=INT8,
    version=INT32,
)
_second(23, "STABLEHLO_CASE", branch_subgraph_indices=_INTS)


def union(name: str) -> OneOf:
    return OneOf({options.tag: options.record for options in OPTIONS.values() if options.union == name})
