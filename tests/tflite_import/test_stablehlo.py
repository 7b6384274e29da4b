"""StableHLO's operators. LiteRT runs few of them, so the others are compared with NumPy and JAX."""

import numpy as np
import pytest

import graphport as gp
from graphport.importer.tflite import supported_ops
from graphport.schemas.tflite.operators import BUILTINS
from tests.tflite_import.files import Net, assert_same, check, const, load, one_op, out
from tests.tflite_import.test_programs import inner

F, I32, I64, B = np.float32, np.int32, np.int64, np.bool_
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 4, 5)).astype(F)
WHOLE = I32([-7, 9, 12, 1])
SPECIAL = F([-np.nan, -np.inf, -1, -0.0, 0, 2, np.nan])


def assert_gives(net, *expected):
    results = gp.Session(load(net.bytes())).run(net.feeds)
    assert_same(results, dict(zip(results, map(np.asarray, expected), strict=True)))


NUMPY_ROWS = [
    ("ABS", [X], abs(X), {}),
    ("ADD", [X, Y], X + Y, {}),
    ("AND", [WHOLE, WHOLE[::-1].copy()], WHOLE & WHOLE[::-1], {}),
    ("BROADCAST_IN_DIM", [X], np.broadcast_to(X.T[:, None], (5, 2, 4)), {"broadcast_dimensions": [2, 0]}),
    ("CBRT", [X], np.cbrt(X), {}),
    ("CLAMP", [-0.5, X, Y], np.minimum(np.maximum(X, -0.5), Y), {}),
    ("COMPARE", [X, Y], X <= Y, {"comparison_direction": "LE"}),
    (
        "COMPARE",
        [SPECIAL[:-1], SPECIAL[1:]],
        np.ones(6, B),
        {"comparison_direction": "LT", "compare_type": "FLOAT_TOTAL_ORDER"},
    ),
    ("CONCATENATE", [X, Y], np.hstack([X, Y]), {"dimension": 1}),
    ("CONVERT", [X * 9], (X * 9).astype(I32), {}),
    ("CONVERT", [F([np.nan, 3e9, -np.inf])], I32([0, 2**31 - 1, -(2**31)]), {}),
    ("COSINE", [X], np.cos(X), {}),
    ("DIVIDE", [WHOLE, 2], I32([-3, 4, 6, 0]), {}),
    (
        "DOT_GENERAL",
        [X, Y],
        (X * Y).sum(0),
        {
            f"{side}_{kind}_dimensions": [axis]
            for side in ("lhs", "rhs")
            for kind, axis in (("batching", 1), ("contracting", 0))
        },
    ),
    ("DYNAMIC_SLICE", [X, I32(9)[...], 1], X[2:, 1:4], {"slice_sizes": [2, 3]}),
    ("DYNAMIC_UPDATE_SLICE", [WHOLE, [0, 0], I32(3)[...]], I32([-7, 9, 0, 0]), {}),
    ("EXPONENTIAL", [X], np.exp(X), {}),
    ("FLOOR", [X], np.floor(X), {}),
    ("IOTA", [], F([[0, 0], [1, 1], [2, 2]]), {"iota_dimension": 0}),
    ("LOG", [abs(X)], np.log(abs(X)), {}),
    ("LOGISTIC", [X], 1 / (1 + np.exp(-X)), {}),
    ("MAXIMUM", [X, Y], np.maximum(X, Y), {}),
    ("MINIMUM", [X, Y], np.minimum(X, Y), {}),
    ("MULTIPLY", [X, Y], X * Y, {}),
    ("NEGATE", [X], -X, {}),
    ("OR", [X > 0, Y > 0], (X > 0) | (Y > 0), {}),
    ("POWER", [abs(X), Y], abs(X) ** Y, {}),
    ("POWER", [I32([3, 2, -1]), I32([19, -1, -3])], I32([3**19, 0, -1]), {}),
    ("REMAINDER", [WHOLE, 4], np.fmod(WHOLE, 4), {}),
    ("RESHAPE", [X], X.reshape(2, 10), {}),
    ("RSQRT", [abs(X)], abs(X) ** -0.5, {}),
    ("SELECT", [X > 0, X, Y], np.where(X > 0, X, Y), {}),
    ("SHIFT_LEFT", [WHOLE, I32([1, 32, -1, 31])], I32([-14, 0, 0, -(2**31)]), {}),
    ("SLICE", [X], X[1:3, ::2], {"start_indices": [1, 0], "limit_indices": [3, 5], "strides": [1, 2]}),
    ("SUBTRACT", [X, Y], X - Y, {}),
    ("TANH", [X], np.tanh(X), {}),
    ("TRANSPOSE", [X], X.T, {"permutation": [1, 0]}),
]


@pytest.mark.parametrize(("name", "inputs", "expected", "options"), NUMPY_ROWS, ids=[row[0] for row in NUMPY_ROWS])
def test_an_operator_computes_what_numpy_does(name, inputs, expected, options):
    assert_gives(one_op(f"STABLEHLO_{name}", inputs, [out(expected.dtype, shape=expected.shape)], **options), expected)


GATHER = {"offset_dims": [1], "collapsed_slice_dims": [0], "start_index_map": [0, 1], "index_vector_dim": 1}
LITERT_ROWS = [
    ("STABLEHLO_GATHER", [X, I32([[1, 0], [3, 9]])], [out(shape=(2, 3))], {**GATHER, "slice_sizes": [1, 3]}),
    (
        "STABLEHLO_PAD",
        [X, 7.0],
        [F],
        {"edge_padding_low": [1, -2], "edge_padding_high": [0, 1], "interior_padding": [0, 2]},
    ),
    ("DYNAMIC_UPDATE_SLICE", [X, Y[:2, :3].copy(), I32([1, 4])], [F], {}),
    ("DILATE", [X, [2, 3], 7.0], [F], {}),
    ("REDUCE_WINDOW", [X, 0.5, *map(const, I64([[2, 2], [1, 2], [2, 1]]))], [F], {"reduce_function": "MAXIMUM"}),
    (
        "STABLEHLO_RNG_BIT_GENERATOR",
        [np.uint64([5, 9, 2])],
        [out(np.uint64, shape=3), out(np.uint32, shape=(2, 3))],
        {},
    ),
    ("STABLEHLO_RNG_BIT_GENERATOR", [np.uint64([5, 9])], [out(np.uint64, shape=2), out(np.uint64, shape=3)], {}),
]


@pytest.mark.parametrize(("name", "inputs", "outputs", "options"), LITERT_ROWS, ids=[row[0] for row in LITERT_ROWS])
def test_an_operator_computes_what_litert_does(name, inputs, outputs, options):
    check(one_op(name, inputs, outputs, **options), atol=0)


def of_two(net, name, dtype=F, **options):
    body, a, b = inner(net, F(0), F(0))
    return body.returning(b if name is None else body.op(name, [a, b], [dtype], **options)).index


@pytest.mark.parametrize("name", [None, "STABLEHLO_ADD", "STABLEHLO_MAXIMUM"])
def test_a_scatter_combines_as_litert_does(name):
    net = Net()
    options = {"update_window_dims": [1], "inserted_window_dims": [0], "scatter_dims_to_operand_dims": [0]}
    options |= {"index_vector_dim": 1, "update_computation_subgraph_index": of_two(net, name)}
    check(net.returning(net.op("STABLEHLO_SCATTER", [X, I32([[2], [0], [7]]), Y[:3]], **options)))


def test_a_window_is_reduced_as_in_litert():
    net = Net()
    options = {"window_dimensions": [2, 3], "window_strides": [2, 1], "base_dilations": [1, 2]}
    options |= {
        "window_dilations": [1, 1],
        "padding": [1, 0, 0, 2],
        "body_subgraph_index": of_two(net, "STABLEHLO_ADD"),
    }
    check(net.returning(net.op("STABLEHLO_REDUCE_WINDOW", [X, 0.0], **options)))


def test_any_function_reduces():
    net = Net()
    body, a, b = inner(net, F(0), F(0))
    body.returning(body.op("MAXIMUM", [body.op("ABS", [a]), body.op("ABS", [b])]))
    largest = net.op("STABLEHLO_REDUCE", [X, 0.0], dimensions=[1], body_subgraph_index=body.index)
    total = net.op("STABLEHLO_REDUCE", [X, 1.0], dimensions=[0], body_subgraph_index=of_two(net, "STABLEHLO_ADD"))
    assert_gives(net.returning(largest, total), abs(X).max(1), X.sum(0) + 1)


def test_a_comparator_sorts():
    net = Net()
    greater = of_two(net, "STABLEHLO_COMPARE", B, comparison_direction="GT")
    net.returning(net.op("STABLEHLO_SORT", [X], dimension=1, comparator_subgraph_index=greater))
    assert_gives(net, -np.sort(-X))


def test_a_convolution_is_jax_s():
    lax = pytest.importorskip("jax.lax")
    x = RNG.normal(size=(2, 6, 4)).astype(F)
    w = RNG.normal(size=(3, 2, 6)).astype(F)
    options = {"window_strides": [2], "padding": [1, 2], "lhs_dilation": [2], "rhs_dilation": [1]}
    options |= {"input_feature_dimension": 2, "input_spatial_dimensions": [1], "batch_group_count": 1}
    options |= {"kernel_input_feature_dimension": 1, "kernel_output_feature_dimension": 2}
    options |= {"kernel_spatial_dimensions": [0], "feature_group_count": 2}
    options |= {"output_feature_dimension": 1, "output_spatial_dimensions": [2]}
    expected = lax.conv_general_dilated(x, w, [2], [(1, 2)], [2], [1], ("NWC", "WIO", "NCW"), 2)
    assert_gives(one_op("STABLEHLO_CONVOLUTION", [x, w], **options), expected)


def test_every_builtin_has_a_rule_or_a_reason():
    not_operators = {"CUSTOM", "DELEGATE", "PLACEHOLDER_FOR_GREATER_OP_CODES"}
    without_kernels = {"CALL", "CONCAT_EMBEDDINGS", "STABLEHLO_CUSTOM_CALL"}
    assert set(BUILTINS) - set(supported_ops()) == not_operators | without_kernels
