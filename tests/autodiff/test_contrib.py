"""The expansions of onnxruntime's fused ops against its kernels, and their gradients against finite differences."""

import numpy as np
import onnx
import pytest
from onnx import helper

import graphport as gp
from graphport.passes.contrib import EXPANSIONS, expand_contrib, quantized
from tests.autodiff.helper import check_differences
from tests.models import stock

X, VECTOR = (2, 3, 8), (8,)
FLAGS = np.int32([[1, 1, 0], [1, 1, 1]])
IDS = np.int32([[0, 4, 4], [2, 1, 3]])
HEADS = {"num_heads": 2}
GROUPS = {"num_heads": 4, "kv_num_heads": 2}
GROUPED = [(2, 3, 64), (2, 3, 32), (2, 3, 32)]

# The op, its inputs (a shape for random floats), the outputs in use, and its attributes.
ROWS = [
    ("Gelu", [X], [0], {}),
    ("BiasGelu", [X, VECTOR], [0], {}),
    ("FastGelu", [X, VECTOR], [0], {}),
    ("QuickGelu", [X], [0], {"alpha": 1.5}),
    ("SimplifiedLayerNormalization", [X, VECTOR], [0], {"epsilon": 0.1}),
    ("SkipLayerNormalization", [X, (1, 3, 8), VECTOR, VECTOR, VECTOR], [0, 3], {}),
    ("SkipSimplifiedLayerNormalization", [X, X, VECTOR], [0, 3], {"epsilon": 0.1}),
    ("EmbedLayerNormalization", [IDS, FLAGS, (5, 8), (6, 8), (2, 8), VECTOR, VECTOR, FLAGS], [0, 1, 2], {}),
    ("EmbedLayerNormalization", [IDS, None, (5, 8), (6, 8), None, VECTOR, VECTOR, None, IDS[:1]], [0, 1], {}),
    ("FusedMatMul", [(3, 2, 4), (2, 5, 3)], [0], {"transA": 1, "transB": 1, "transBatchA": 1, "alpha": 0.5}),
    ("TransposeMatMul", [(3, 2), (3, 4)], [0], {"transA": 1}),
    ("FusedGemm", [(2, 3), (4, 3), (4,)], [0], {"transB": 1, "activation": "LeakyRelu", "activation_alpha": 0.2}),
    ("FusedConv", [(1, 2, 4, 4), (3, 2, 2, 2), (3,), (1, 3, 3, 3)], [0], {"activation": "Tanh"}),
    ("FusedConv", [(1, 2, 3, 3), (2, 2, 2, 2)], [0], {"activation": "Clip", "activation_params": [0.0, 1.0]}),
    ("Attention", [X, (8, 24), (24,), np.int32([2, 3])], [0], HEADS),
    ("Attention", [X, (8, 24), (24,), np.int32([3, 2, 1, 0])], [0], HEADS),
    ("Attention", [X, (8, 20), (20,), FLAGS, None, (1, 2, 3, 3)], [0], HEADS | {"qkv_hidden_sizes": [8, 8, 4]}),
    ("Attention", [X, (8, 24), (24,), None, (2, 2, 2, 4, 4)], [0, 1], HEADS | {"unidirectional": 1, "scale": 0.3}),
    ("MultiHeadAttention", [X, X, (2, 3, 4), (20,), FLAGS], [0], HEADS),
    ("MultiHeadAttention", [X, (2, 2, 5, 4), (2, 2, 5, 4), (24,)], [0], HEADS),
    (
        "MultiHeadAttention",
        [X, X, X, None, None, (2, 1, 3, 5), *[(2, 2, 2, 4)] * 2],
        [0, 1, 2],
        HEADS | {"unidirectional": 1},
    ),
    ("RotaryEmbedding", [X, np.int64([2]), (6, 2), (6, 2)], [0], {}),
    (
        "RotaryEmbedding",
        [(2, 2, 3, 8), np.int64(IDS), (6, 2), (6, 2)],
        [0],
        HEADS | {"interleaved": 1, "rotary_embedding_dim": 4},
    ),
    (
        "GroupQueryAttention",
        [*GROUPED, None, None, np.int32([2, 2]), np.int32(3)],
        [0, 1, 2],
        GROUPS | {"softcap": 2.0},
    ),
    (
        "GroupQueryAttention",
        [(1, 2, 128), None, None, *[(1, 2, 4, 16)] * 2, np.int32([5]), np.int32(6), (8, 8), (8, 8)],
        [0, 1, 2],
        GROUPS | {"do_rotary": 1, "local_window_size": 3},
    ),
    (
        "GroupQueryAttention",
        [(2, 1, 64), *[(2, 1, 32)] * 2, *[(2, 2, 4, 16)] * 2, np.int32([4, 2]), np.int32(5), (8, 8), (8, 8)],
        [0, 1, 2],
        GROUPS | {"do_rotary": 1, "rotary_interleaved": 1},
    ),
]

# onnxruntime has these only for GPUs, so they are checked against PyTorch.
GPU_ROWS = [
    ("BiasAdd", [X, VECTOR, X], {}, lambda F, x, bias, skip: x + bias + skip),
    ("BiasSplitGelu", [X, VECTOR], {}, lambda F, x, bias: (x + bias)[..., :4] * F.gelu((x + bias)[..., 4:])),
    ("GemmFastGelu", [X, (8, 4), (4,)], {}, lambda F, x, w, bias: F.gelu(x @ w + bias, approximate="tanh")),
    (
        "GroupNorm",
        [(2, 3, 2, 8), VECTOR, VECTOR],
        {"groups": 2, "activation": 1},
        lambda F, x, gamma, beta: F.silu(F.group_norm(x.movedim(3, 1), 2, gamma, beta)).movedim(1, 3),
    ),
    (
        "NhwcConv",
        [(1, 4, 5, 2), (3, 2, 2, 2)],
        {"strides": [2, 1]},
        lambda F, x, w: F.conv2d(x.movedim(3, 1), w.movedim(3, 1), stride=(2, 1)).movedim(1, 3),
    ),
]


def model_of(op_type, inputs, used, attributes, rng):
    """At opset 17, as published models are. The sum of the first output's sines is the further output "y"."""
    arrays = [rng.normal(size=x).astype(np.float32) / 2 if isinstance(x, tuple) else x for x in inputs]
    feeds = {f"x{i}": np.asarray(x) for i, x in enumerate(arrays) if x is not None}
    names = [f"out{i}" if i in used else "" for i in range(max(used) + 1)]
    domain = "" if op_type == "SimplifiedLayerNormalization" else "com.microsoft"
    given = ["" if x is None else f"x{i}" for i, x in enumerate(arrays)]
    nodes = [
        helper.make_node(op_type, given, names, domain=domain, **attributes),
        helper.make_node("Sin", ["out0"], ["y"]),
    ]
    ports = [
        helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for k, x in feeds.items()
    ]
    graph = helper.make_graph(nodes, "g", ports, [onnx.ValueInfoProto(name=name) for name in [*names, "y"] if name])
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8), feeds


def expanded(model):
    graph = gp.load(model)
    expand_contrib(graph)
    assert {node.domain for node in graph.nodes()} == {""}
    return graph


@pytest.mark.parametrize(("op_type", "inputs", "used", "attributes"), ROWS, ids=[row[0] for row in ROWS])
def test_expansion_matches_the_kernel(op_type, inputs, used, attributes, rng):
    model, feeds = model_of(op_type, inputs, used, attributes, rng)
    found = gp.Session(expanded(model), threads=1).run(feeds)
    for name, expected in stock(model, feeds).items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-4, atol=1e-5, strict=True, err_msg=name)
    floats = [name for name, x in feeds.items() if x.dtype == np.float32]
    check_differences(gp.load(model), feeds, floats, rng, step=2e-3, tolerance=5e-3)


@pytest.mark.parametrize(("op_type", "inputs", "attributes", "oracle"), GPU_ROWS, ids=[row[0] for row in GPU_ROWS])
def test_expansion_matches_pytorch(op_type, inputs, attributes, oracle, rng):
    torch = pytest.importorskip("torch")
    model, feeds = model_of(op_type, inputs, [0], attributes, rng)
    expected = oracle(torch.nn.functional, *map(torch.from_numpy, feeds.values()))
    np.testing.assert_allclose(gp.Session(expanded(model)).run(feeds)["out0"], expected, rtol=1e-4, atol=1e-5)


def test_every_expansion_has_a_row():
    """The quantized ops have no gradients, and their rows are in tests/passes."""
    assert set(EXPANSIONS) - set(quantized.EXPANSIONS) == {row[0] for row in [*ROWS, *GPU_ROWS]}


def test_a_variant_without_an_expansion_is_refused(rng):
    model, _ = model_of("Attention", [X, (8, 24), (24,)], [0], HEADS | {"do_rotary": 1}, rng)
    with pytest.raises(gp.NotDifferentiable, match="Attention"):
        gp.grad(gp.load(model), of="y", wrt=["x0"])
